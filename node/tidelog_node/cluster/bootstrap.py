"""Decides which cluster a node belongs to, and reports why a node cannot join."""

from typing import Final

from tidelog_node.cluster.config import UNASSIGNED_REPLICA_ID, ClusterConfig, MemberConfig
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.messages import PeerStatus
from tidelog_node.cluster.timeouts import STATUS_INTERVAL_TICKS
from tidelog_node.errors import StartError
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.settings import Settings

# A node with no configured peers may be the wiped first member of a cluster that has since grown.
# It waits this long before it bootstraps, so that the other members can connect to it.
_SINGLE_NODE_WAIT_TICKS: Final = 3 * STATUS_INTERVAL_TICKS


def find_initial_config(
    settings: Settings, replica_id: int, statuses: list[PeerStatus], uptime_ticks: int
) -> ClusterConfig | None:
    """Return the initial configuration of the cluster that a new replica can join or bootstrap."""
    for status in statuses:
        is_member = status.config.get_node_id(replica_id) == settings.node_id
        if is_member and status.initial_config is not None:
            return status.initial_config
    if len(settings.peers) == 1 and (
        uptime_ticks < _SINGLE_NODE_WAIT_TICKS
        or any(settings.node_id in status.config.members for status in statuses)
    ):
        return None
    # Bootstrap requires every configured node, each with a new data directory. A wiped node can
    # therefore neither bootstrap a second cluster nor replace its former replica.
    replica_ids = {
        status.node_id: status.replica_id
        for status in statuses
        if status.initial_config is None and status.configured_node_ids == sorted(settings.peers)
    } | {settings.node_id: replica_id}
    if replica_ids.keys() != settings.peers.keys():
        return None
    return ClusterConfig(
        {
            node_id: MemberConfig(str(settings.peers[node_id]), replica_ids[node_id])
            for node_id in replica_ids
        }
    )


def check_cluster_id(
    settings: Settings, directory: DataDirectory, statuses: list[PeerStatus]
) -> None:
    """Raise StartError if a majority of the configured peers belong to another cluster."""
    other_cluster_node_ids = {
        status.node_id
        for status in statuses
        if status.node_id in settings.peers and status.cluster_id not in ("", directory.cluster_id)
    }
    if directory.cluster_id and 2 * len(other_cluster_node_ids) > len(settings.peers):
        raise StartError(
            f"the data directory {directory.path} belongs to another cluster than nodes "
            f"{', '.join(map(str, sorted(other_cluster_node_ids)))} do"
        )


def get_latest_config(
    cluster_id: str, own_config: ClusterConfig, statuses: list[PeerStatus]
) -> ClusterConfig:
    """Return the configuration with the highest version. Peers report only committed ones."""
    peer_configs = [status.config for status in statuses if status.cluster_id == cluster_id]
    return max([own_config, *peer_configs], key=lambda config: config.version)


def log_config_warnings(
    log: RateLimitedLogger,
    settings: Settings,
    directory: DataDirectory,
    config: ClusterConfig,
    statuses: list[PeerStatus],
) -> None:
    """Log why this node or a reachable peer cannot join the cluster, and how to fix it."""
    cluster_id = directory.cluster_id
    if not cluster_id:
        _log_join_warnings(log, settings, statuses)
        return
    config = get_latest_config(cluster_id, config, statuses)
    # A node that joins a restored cluster starts from a configuration that does not list it yet.
    is_unlisted = not config.get_node_id(directory.identity.replica_id)
    if (
        is_unlisted
        and not config.is_bootstrapping
        and any(status.cluster_id == cluster_id and status.config == config for status in statuses)
    ):
        log.warn("this node was removed from the cluster; to rejoin, empty its data directory")
    for status in statuses:
        _log_peer_warnings(
            log,
            directory,
            config,
            status,
            _format_cli_options(settings, directory.cluster_id, statuses),
        )
    if len(config.members) > 1 and len(settings.peers) == 1:
        log.warn("this node now has peers; list them all in --peers before its next start")
    if config.is_bootstrapping:
        for node_id, member in config.members.items():
            if member.replica_id == UNASSIGNED_REPLICA_ID:
                log.warn("waiting for a node to start on an empty data directory", node_id=node_id)


def _log_peer_warnings(
    log: RateLimitedLogger,
    directory: DataDirectory,
    config: ClusterConfig,
    status: PeerStatus,
    cli_options: str,
) -> None:
    if status.cluster_id:
        if status.cluster_id != directory.cluster_id:
            log.warn(
                "a node is refused: its data belongs to another cluster", node_id=status.node_id
            )
    elif status.max_version < directory.identity.cluster_version:
        log.warn(
            "a node is refused: it does not support the cluster version",
            node_id=status.node_id,
            max_version=status.max_version,
            cluster_version=directory.identity.cluster_version,
        )
    elif not config.get_node_id(status.replica_id):
        _log_non_member_warning(log, config, status.node_id, "HOST:PORT", cli_options)


def _log_join_warnings(
    log: RateLimitedLogger, settings: Settings, statuses: list[PeerStatus]
) -> None:
    """Log why this node, whose data directory is new, has not joined a cluster."""
    for status in statuses:
        if status.cluster_version > settings.max_cluster_version:
            log.warn(
                "this node cannot join the cluster; remove --max-cluster-version",
                cluster_version=status.cluster_version,
                max_version=settings.max_cluster_version,
            )
            return
        if status.cluster_id:
            config = get_latest_config(status.cluster_id, status.config, statuses)
            address = str(settings.peers[settings.node_id])
            cli_options = _format_cli_options(settings, status.cluster_id, statuses)
            _log_non_member_warning(log, config, settings.node_id, address, cli_options)
            return
        if status.configured_node_ids != sorted(settings.peers):
            log.warn(
                "a node has other node IDs in --peers; give all nodes the same list",
                node_id=status.node_id,
            )
            return
    reachable_node_ids = {settings.node_id, *(status.node_id for status in statuses)}
    for node_id in sorted(settings.peers.keys() - reachable_node_ids):
        log.warn(
            "waiting for a node: the first start needs every node",
            node_id=node_id,
            address=str(settings.peers[node_id]),
        )


def _format_cli_options(settings: Settings, cluster_id: str, statuses: list[PeerStatus]) -> str:
    """Return the options that send a `tidelog` command to the peers that are in the cluster.

    The default address may be that of a node which is not a member, and so has no quorum.
    """
    addresses = sorted(
        status.endpoints["grpc"]
        for status in statuses
        if status.cluster_id == cluster_id and "grpc" in status.endpoints
    )
    options = f" --address {','.join(addresses)}" if addresses else ""
    return options + (f" --shard {settings.shard_id}" if settings.shard_id else "")


def _log_non_member_warning(
    log: RateLimitedLogger, config: ClusterConfig, node_id: int, address: str, cli_options: str
) -> None:
    member = config.members.get(node_id)
    if member is None:
        log.warn(
            "a node is not a member; to add it, run the command",
            node_id=node_id,
            command=f"tidelog members add {node_id}={address}{cli_options}",
        )
    elif member.replica_id != UNASSIGNED_REPLICA_ID:
        log.warn(
            "a node is refused: it has an unknown replica ID; if it was wiped, run the command",
            node_id=node_id,
            command=f"tidelog members replace {node_id}{cli_options}",
        )
