"""Administrative operations, which any node accepts.

Each is validated here, then sent to the leader repeatedly until the nodes' statuses show its
effect.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from tidelog_node.cluster.bootstrap import get_latest_config
from tidelog_node.cluster.config import ClusterConfig, MemberConfig
from tidelog_node.cluster.messages import (
    ChangeMembershipRequest,
    DigestRequest,
    LeaderRequest,
    PeerStatus,
    TransferLeadershipRequest,
)
from tidelog_node.commands.request import Request
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.replication.replica import Replica
from tidelog_node.settings import Address
from tidelog_node.state_machine.transaction import PrecomputedReply
from tidelog_node.storage.snapshot import SnapshotReader

_TIMEOUT_SECONDS = 10.0
_RETRY_INTERVAL_SECONDS = 0.3
_POLL_INTERVAL_SECONDS = 0.01
_MAX_NODE_ID = 2**31 - 1
_LIST_ADVICE = "see `tidelog members list`"


class AdminError(Exception):
    """An operation was rejected or timed out. The message says what to do."""


class _ConcurrentChangeError(AdminError):
    """Another change took the configuration version that this change requested."""


class ClusterAdmin:
    """Changes the membership, transfers leadership, compares replicas and exports backups."""

    def __init__(self, replica: Replica, execute: Callable[[Request], Awaitable[Reply]]) -> None:
        self._replica = replica
        self._execute = execute
        # By replica ID. It is kept while the next digests are computed.
        self._is_differing: dict[int, bool] = {}

    async def add_member(self, node_id: int, address: Address) -> None:
        await _retry_on_concurrent_change(partial(self._add_member, node_id, address))

    async def remove_member(self, node_id: int) -> None:
        await _retry_on_concurrent_change(partial(self._remove_member, node_id))

    async def replace_member(self, node_id: int, address: Address | None = None) -> None:
        """Unassign the member's replica. The next empty node with `node_id` joins as a learner."""
        await _retry_on_concurrent_change(partial(self._replace_member, node_id, address))

    async def _add_member(self, node_id: int, address: Address) -> None:
        config = await self._read_config()
        if not 0 < node_id <= _MAX_NODE_ID:
            raise AdminError(f"a node ID is a number from 1 to {_MAX_NODE_ID}, not {node_id}")
        if node_id in config.members:
            raise AdminError(
                f"node {node_id} is a member already; use another ID, or `tidelog members replace`"
            )
        await self._change_member(config, node_id, MemberConfig(str(address)))

    async def _remove_member(self, node_id: int) -> None:
        await self._change_member(await self._read_config_for_removal(node_id), node_id, None)

    async def _replace_member(self, node_id: int, address: Address | None) -> None:
        config = await self._read_config_for_removal(node_id)
        await self._change_member(
            config, node_id, MemberConfig(str(address or config.members[node_id].address))
        )

    async def transfer_leader(self, node_id: int | None = None) -> None:
        config = await self._read_config()
        raft = self._replica.raft
        old_leader_id = raft.leader_id
        candidate_ids = self._get_reachable_voters() - {old_leader_id}
        if node_id is not None:
            candidate_ids = self._get_reachable_voters() & {_get_member(config, node_id).replica_id}
        if not candidate_ids:
            subject = "no other node is" if node_id is None else f"node {node_id} is not"
            raise AdminError(f"{subject} a voter that can be reached; {_LIST_ADVICE}")
        transferee_id = 0 if node_id is None else min(candidate_ids)
        await self._retry_until(
            lambda: TransferLeadershipRequest(raft.term, transferee_id),
            lambda: raft.leader_id in candidate_ids,
            f"the leader did not transfer leadership; {_LIST_ADVICE} for a follower that lags",
        )

    async def compute_digests(self) -> tuple[int, dict[int, str]]:
        """Return a log index, and each reachable member's state digest at that index."""
        config = await self._read_config()
        nonce = 1 + secrets.randbelow(2**62)

        def get_member_statuses() -> list[PeerStatus]:
            return [
                status for status in self._get_statuses() if config.get_node_id(status.replica_id)
            ]

        await self._retry_until(
            lambda: DigestRequest(nonce),
            lambda: all(status.digest.nonce == nonce for status in get_member_statuses()),
            f"a node did not reach the index to compare at; {_LIST_ADVICE}, and try again",
        )
        while any(
            status.digest.nonce == nonce and status.digest.is_running()
            for status in get_member_statuses()
        ):
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        for status in get_member_statuses():
            if status.digest.is_cancelled:
                raise AdminError(
                    f"node {status.node_id} cancelled its digest, as it is stopping or its disk is "
                    "nearly full; read its log, and try again"
                )
        if any(
            status.digest.nonce != nonce or not status.digest.value
            for status in get_member_statuses()
        ):
            raise AdminError("a restart or another comparison interrupted this one; try again")
        return get_member_statuses()[0].digest.index, {
            status.node_id: status.digest.value for status in get_member_statuses()
        }

    def list_differing_replicas(self) -> list[int]:
        """Return the node IDs whose last completed digest differs from this node's at its index."""
        replica = self._replica
        own_digest = replica.store_tasks.digest_runner.digest
        if own_digest.value:
            for status in replica.peers.last_statuses.values():
                if status.digest.value and status.digest.index == own_digest.index:
                    self._is_differing[status.replica_id] = status.digest.value != own_digest.value
        node_ids = [
            replica.applier.config.get_node_id(replica_id)
            for replica_id, is_differing in self._is_differing.items()
            if is_differing
        ]
        return sorted(node_id for node_id in node_ids if node_id)

    async def export_snapshot(self) -> SnapshotReader:
        await self._read_config()
        index = self._replica.applier.applied_state.index
        checkpointer = self._replica.store_tasks.checkpointer
        while checkpointer.checkpoint_index < index:
            self._replica.apply_loop.run_when_idle(checkpointer.start_checkpoint)
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        return self._replica.directory.store.export_snapshot()

    async def _read_config(self) -> ClusterConfig:
        """Return the configuration, once this node has applied every acknowledged write."""
        try:
            await self._execute(PrecomputedReply(None))
        except CommandError:
            raise AdminError(
                "this node cannot reach a majority of the cluster; start the nodes that are down"
            ) from None
        return self._replica.applier.config

    async def _read_config_for_removal(self, node_id: int) -> ClusterConfig:
        """Return the configuration. Raise AdminError if removing `node_id` leaves no quorum."""
        config = await self._read_config()
        remaining_voters = set(self._replica.raft.membership.voters) - {
            _get_member(config, node_id).replica_id
        }
        if not remaining_voters:
            raise AdminError(f"node {node_id} is the only voter; add another node first")
        if 2 * len(remaining_voters & self._get_reachable_voters()) <= len(remaining_voters):
            raise AdminError(
                f"without node {node_id} too few voters could be reached; "
                "bring back or replace the nodes that are down first"
            )
        return config

    async def _change_member(
        self, config: ClusterConfig, node_id: int, member: MemberConfig | None
    ) -> None:
        other_members = {
            other_id: other_member
            for other_id, other_member in config.members.items()
            if other_id != node_id
        }
        for other_id, other_member in other_members.items():
            if member is not None and other_member.address == member.address:
                raise AdminError(
                    f"node {other_id} has the address {member.address} already; use another address"
                )
        members = other_members if member is None else other_members | {node_id: member}

        def get_latest() -> ClusterConfig:
            return get_latest_config(
                self._replica.directory.cluster_id, config, self._get_statuses()
            )

        await self._retry_until(
            lambda: ChangeMembershipRequest(
                replace(config, members=members, version=config.version + 1)
            ),
            lambda: get_latest().version > config.version,
            f"the change is not confirmed, but may still happen; {_LIST_ADVICE}",
        )
        old_member, new_member = config.members.get(node_id), get_latest().members.get(node_id)
        if (new_member is None) != (member is None) or (new_member == old_member != member):
            raise _ConcurrentChangeError(
                "the members changed meanwhile, and this change was not made; retry"
            )

    async def _retry_until(
        self,
        request: Callable[[], LeaderRequest],
        is_done: Callable[[], bool],
        timeout_message: str,
    ) -> None:
        clock = asyncio.get_running_loop().time
        start_time = retry_time = clock()
        while not is_done():
            if clock() - start_time > _TIMEOUT_SECONDS:
                raise AdminError(timeout_message)
            if clock() >= retry_time:
                self._replica.send_to_leader(request())
                retry_time = clock() + _RETRY_INTERVAL_SECONDS
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _get_statuses(self) -> list[PeerStatus]:
        return [
            self._replica.connector.build_status(),
            *self._replica.peers.get_reachable_statuses(),
        ]

    def _get_reachable_voters(self) -> set[int]:
        return {status.replica_id for status in self._get_statuses()} & set(
            self._replica.raft.membership.voters
        )


async def _retry_on_concurrent_change(change: Callable[[], Awaitable[None]]) -> None:
    """Run `change`, which validates the current configuration, until no other change precedes it.

    The leader makes such a change itself whenever it assigns a replica to a new member.
    """
    clock = asyncio.get_running_loop().time
    deadline = clock() + _TIMEOUT_SECONDS
    while True:
        try:
            return await change()
        except _ConcurrentChangeError:
            if clock() > deadline:
                raise
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)


def _get_member(config: ClusterConfig, node_id: int) -> MemberConfig:
    if node_id not in config.members:
        raise AdminError(f"node {node_id} is not a member; {_LIST_ADVICE}")
    return config.members[node_id]
