"""INFO, ROLE and CONFIG GET, which describe this node in Redis's format and need no quorum."""

import os
import platform
import time
from collections.abc import Callable
from functools import lru_cache
from hashlib import sha1
from importlib.metadata import version
from typing import Final

import psutil

from tidelog_node.cluster.status import NodeStatus
from tidelog_node.frontends.auth import acl_log
from tidelog_node.frontends.diagnosis import slow_log
from tidelog_node.frontends.error_counts import ERROR_COUNTS
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.handlers.cluster import find_primary_address
from tidelog_node.frontends.resp.replies import VerbatimReply
from tidelog_node.frontends.resp.time_slices import SlicedCommand, create_sliced_handler
from tidelog_node.limits import DATABASE_COUNT, MAX_ENTRY_BYTES, MAX_REQUEST_BYTES
from tidelog_node.protocol.glob import Glob, check_pattern
from tidelog_node.protocol.replies import Map, Reply
from tidelog_node.pubsub.subscriptions import CHANNEL, PATTERN

REDIS_VERSION: Final = "8.8.0"

_TIDELOG_VERSION: Final = version("tidelog")
_OPERATING_SYSTEM: Final = f"{platform.system()} {platform.release()} {platform.machine()}"
# Like Redis, INFO samples the figures that take system calls, such as memory and disk usage.
_SAMPLES_PER_SECOND: Final = 10

SectionBuilder = Callable[[Connection, NodeStatus], dict[str, object]]


def compute_run_id(status: NodeStatus, node_id: int) -> str:
    """Return a Redis run ID (40 hex digits) for `node_id` that every node computes identically."""
    return sha1(f"{status.cluster_id}/{node_id}".encode(), usedforsecurity=False).hexdigest()


def _get_sample_number() -> int:
    return int(time.monotonic() * _SAMPLES_PER_SECOND)


@lru_cache(maxsize=1)
def _sample_status(node: Node, cache_key: object) -> NodeStatus:
    return node.get_status()


def _get_status(node: Node) -> NodeStatus:
    """Reuse the status within one sampling period, unless Raft or the state has advanced."""
    replica, raft = node.replica, node.replica.raft
    progress = (raft.term, raft.leader_id, raft.last_index, raft.commit_index, replica.is_ready())
    applied_index = replica.applier.applied_state.index
    return _sample_status(node, (_get_sample_number(), progress, applied_index))


def get_server_mode(connection: Connection) -> str:
    if connection.context.is_sentinel:
        return "sentinel"
    return "cluster" if connection.context.router.is_enabled else "standalone"


def build_server_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    settings = connection.context.node.settings
    address = (
        settings.sentinel if connection.context.is_sentinel and settings.sentinel else settings.resp
    )
    uptime_seconds = int(time.monotonic() - connection.context.node.started_at)
    return {
        "redis_version": REDIS_VERSION,
        "tidelog_version": _TIDELOG_VERSION,
        "redis_mode": get_server_mode(connection),
        "os": _OPERATING_SYSTEM,
        "arch_bits": 64,
        "process_id": os.getpid(),
        "run_id": connection.context.node.run_id,
        "tcp_port": address.port,
        "server_time_usec": time.time_ns() // 1000,
        "uptime_in_seconds": uptime_seconds,
        "uptime_in_days": uptime_seconds // 86_400,
    }


def _build_clients_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    sessions = [other.session for other in connection.port_connections.values()]
    return {
        "connected_clients": len(sessions),
        "maxclients": connection.context.max_connections,
        "blocked_clients": connection.context.node.get_blocked_count(),
        "pubsub_clients": sum(session.subscription_count > 0 for session in sessions),
        "watching_clients": sum(session.count_watched_keys() > 0 for session in sessions),
    }


def _format_size(size_bytes: float) -> str:
    for unit in "BKMG":
        if size_bytes < 1024:
            return f"{size_bytes:.0f}B" if unit == "B" else f"{size_bytes:.2f}{unit}"
        size_bytes /= 1024
    return f"{size_bytes:.2f}T"


@lru_cache(maxsize=1)
def _sample_memory(sample_number: int) -> dict[str, object]:
    memory = psutil.Process().memory_info()
    sizes = {
        # Exclude memory-mapped files: they are page cache, which the kernel can reclaim.
        "used_memory": memory.rss - getattr(memory, "shared", 0),
        "used_memory_rss": memory.rss,
        "total_system_memory": psutil.virtual_memory().total,
        "maxmemory": 0,
    }
    fields: dict[str, object] = {}
    for name, size_bytes in sizes.items():
        fields |= {name: size_bytes, f"{name}_human": _format_size(size_bytes)}
    return fields


def _build_memory_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    return _sample_memory(_get_sample_number()) | {
        "maxmemory_policy": "noeviction",
        "mem_clients_normal": connection.context.budget.get_used_bytes(),
    }


def _build_persistence_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    return {
        "loading": 0,
        "async_loading": 0,
        "rdb_bgsave_in_progress": 0,
        "aof_enabled": 1,
        "aof_rewrite_in_progress": 0,
        "aof_last_write_status": "err" if status.no_space else "ok",
        "aof_current_size": status.log_bytes,
        "tidelog_state_bytes": status.state_bytes,
        "tidelog_free_disk_bytes": status.free_bytes,
    }


def _build_stats_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    return {
        "total_connections_received": connection.context.accepted_count,
        "total_commands_processed": connection.context.metrics.total_count,
        "total_net_input_bytes": connection.context.received_bytes,
        "total_net_output_bytes": connection.context.sent_bytes,
        "rejected_connections": connection.context.rejected_count,
        "total_error_replies": ERROR_COUNTS.get_total_count(),
        "evicted_keys": 0,
        "evicted_clients": connection.context.budget.eviction_count,
        "pubsub_channels": connection.context.subscriptions.count_names(CHANNEL),
        "pubsub_patterns": connection.context.subscriptions.count_names(PATTERN),
    }


def _build_replication_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    fields: dict[str, object] = {"role": "master"}
    if not connection.context.node.is_available:
        fields = {
            "role": "slave",
            "master_host": "?",
            "master_port": 0,
            "master_link_status": "down",
        }
    elif (primary := find_primary_address(connection.context.node)) is not None:
        fields = {
            "role": "slave",
            "master_host": primary.host,
            "master_port": primary.port,
            "master_link_status": "up",
            "slave_read_only": 0,
            "slave_repl_offset": status.applied_index,
        }
    return fields | {
        "connected_slaves": 0,
        "master_replid": compute_run_id(status, 0),
        "master_repl_offset": status.applied_index,
    }


def _build_cpu_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    times = os.times()
    return {"used_cpu_sys": f"{times.system:.6f}", "used_cpu_user": f"{times.user:.6f}"}


def _build_commandstats_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, histogram in sorted(connection.context.metrics.histograms.items()):
        usec = histogram.total_seconds * 1e6
        usec_per_call = usec / max(1, histogram.count)
        fields[f"cmdstat_{name}"] = (
            f"calls={histogram.count},usec={usec:.0f},usec_per_call={usec_per_call:.2f}"
        )
    return fields


def _build_errorstats_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    counts = sorted(ERROR_COUNTS.by_kind.items())
    return {f"errorstat_{kind}": f"count={count}" for kind, count in counts if count}


def _build_raft_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    fields: dict[str, object] = {
        "raft_role": status.role,
        "raft_node_id": status.node_id,
        "raft_leader_id": status.leader_id,
        "raft_term": status.term,
        "raft_commit_index": status.commit_index,
        "raft_applied_index": status.applied_index,
        "raft_ready": int(status.ready),
        "raft_members": len(status.members),
        "cluster_version": status.cluster_version,
    }
    for member in status.members:
        fields[f"raft_member{member.node_id}"] = (
            f"address={member.address},role={member.role},reachable={int(member.reachable)},"
            f"applied_index={member.applied_index},max_cluster_version={member.max_cluster_version}"
        )
    return fields


def _build_keyspace_section(connection: Connection, status: NodeStatus) -> dict[str, object]:
    keyspace = connection.context.node.state.keyspace
    return {
        f"db{db}": f"keys={key_count},expires={keyspace.get_expiring_count(db)},avg_ttl=0"
        for db in range(DATABASE_COUNT)
        if (key_count := keyspace.get_key_count(db))
    }


_SECTIONS: Final[dict[str, SectionBuilder]] = {
    "Server": build_server_section,
    "Clients": _build_clients_section,
    "Memory": _build_memory_section,
    "Persistence": _build_persistence_section,
    "Stats": _build_stats_section,
    "Replication": _build_replication_section,
    "CPU": _build_cpu_section,
    "Commandstats": _build_commandstats_section,
    "Errorstats": _build_errorstats_section,
    "Cluster": lambda connection, status: {
        "cluster_enabled": int(connection.context.router.is_enabled)
    },
    "Raft": _build_raft_section,
    "Keyspace": _build_keyspace_section,
}


def render_info(
    sections: dict[str, SectionBuilder], connection: Connection, args: list[bytes]
) -> Reply:
    """Return the reply to INFO, with those of `sections` that `args` select."""
    requested_titles = {argument.lower() for argument in args[1:]} or {b"default"}
    includes_all = bool(requested_titles & {b"all", b"everything"})
    status = _get_status(connection.context.node)
    includes_defaults = b"default" in requested_titles
    lines: list[str] = []
    for title, build_section in sections.items():
        is_default = includes_defaults and title != "Commandstats"
        if includes_all or is_default or title.lower().encode() in requested_titles:
            lines.append(f"# {title}")
            for name, value in build_section(connection, status).items():
                lines.append(f"{name}:{value}")
            lines.append("")
    return VerbatimReply("\r\n".join(lines).encode())


def _execute_info(connection: Connection, args: list[bytes]) -> Reply:
    return render_info(_SECTIONS, connection, args)


def _execute_role(connection: Connection, args: list[bytes]) -> Reply:
    """An unavailable node reports itself as a replica that is disconnected from its master."""
    node = connection.context.node
    if not node.is_available:
        return [b"slave", b"?", 0, b"connect", -1]
    applied_index, primary = node.state.execution.index, find_primary_address(node)
    if primary is not None:
        return [b"slave", primary.host.encode(), primary.port, b"connected", applied_index]
    return [b"master", applied_index, []]


def _execute_config_get(connection: Connection, args: list[bytes]) -> SlicedCommand:
    settings = connection.context.node.settings
    is_sharded = connection.context.router.is_enabled
    values = {
        "acllog-max-len": acl_log.MAX_ENTRY_COUNT,
        "appendfsync": "always",
        "appendonly": "yes",
        "bind": settings.resp.host,
        "client-query-buffer-limit": MAX_REQUEST_BYTES,
        "cluster-enabled": "yes" if is_sharded else "no",
        "cluster-require-full-coverage": "no",
        "databases": 1 if is_sharded else DATABASE_COUNT,
        "dir": settings.data_directory.absolute(),
        "latency-monitor-threshold": settings.slowlog_threshold_ms,
        "maxclients": connection.context.max_connections,
        "maxmemory": 0,
        "maxmemory-clients": connection.context.budget.limit_bytes,
        "maxmemory-policy": "noeviction",
        "notify-keyspace-events": "",
        "port": 0 if settings.tls else settings.resp.port,
        "proto-max-bulk-len": MAX_ENTRY_BYTES,
        "replica-read-only": "yes",
        "save": "",
        "slave-read-only": "yes",
        "slowlog-log-slower-than": settings.slowlog_threshold_ms * 1000,
        "slowlog-max-len": slow_log.MAX_ENTRY_COUNT,
        "timeout": 0,
        "tls-port": settings.resp.port if settings.tls else 0,
    }
    matches: dict[bytes, tuple[bytes, bytes]] = {}
    for pattern in args[2:]:
        yield
        glob = Glob(check_pattern(pattern), ignore_case=True)
        for setting_name, value in values.items():
            name = setting_name.encode()
            if glob.matches(name):
                # For a pattern without wildcards, Redis replies with the client's letter case.
                reply_name = pattern if pattern.lower() == name else name
                matches.setdefault(name, (reply_name, os.fsencode(str(value))))
    return Map([item for pair in matches.values() for item in pair])


HANDLERS: Final = {
    "info": Handler(_execute_info),
    "role": Handler(_execute_role),
    "config|get": create_sliced_handler(_execute_config_get),
}
