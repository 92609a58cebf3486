"""Keeps a shard registered with shard 1, and copies shard 1's map and definitions into its log."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Final

import structlog

from tidelog_node.cluster.host import Host
from tidelog_node.commands.shards.shard_map import is_drained
from tidelog_node.coordination.calls import ShardCaller
from tidelog_node.coordination.links import ShardLinks
from tidelog_node.coordination.tasks import start_task
from tidelog_node.protocol.replies import CommandError
from tidelog_node.replication.replica import Replica
from tidelog_node.replication.status_report import build_node_status
from tidelog_node.sharding.records import (
    FIRST_SHARD_ID,
    ShardMember,
    ShardReport,
    ShardState,
    encode_record,
)

# A shard that is slower than this gets a change later, from its own leader.
_DISTRIBUTION_TIMEOUT_MS: Final = 1000


class MapSynchronizer:
    """Any node may copy to any shard, as each update is conditional on the shard's `sync_count`."""

    def __init__(
        self, host: Host, replica: Replica, links: ShardLinks, caller: ShardCaller
    ) -> None:
        self._host = host
        self._replica = replica
        self._links = links
        self._caller = caller
        # What this node last told shard 1 about its own shard.
        self._reported_facts: object = None

    async def synchronize(self, state: ShardState) -> None:
        """Do what is due for this node's shard. Its leader calls this repeatedly."""
        if is_drained(state) and not state.is_retired:
            await self._caller.call(state.shard_id, b"shardretire")
        await self._send_report(state)
        if state.shard_id == FIRST_SHARD_ID:
            return
        # Definitions come first, as a shard can receive slots once its map lists it.
        for status, _ in self._links.list_nodes(FIRST_SHARD_ID)[:1]:
            if status.definitions_revision != state.definitions_revision:
                await self._copy_definitions(state.shard_id)
            if status.map_revision != state.shard_map.revision:
                await self._copy_map(state.shard_id)

    def distribute_definitions(self, shard_ids: list[int], on_done: Callable[[], None]) -> None:
        """Copy the definitions to each of `shard_ids` that replies in time."""
        remaining_ids = set(shard_ids)

        def finish(finished_ids: list[int]) -> None:
            if remaining_ids:
                remaining_ids.difference_update(finished_ids)
                if not remaining_ids:
                    on_done()

        async def copy_definitions(shard_id: int) -> list[int]:
            with suppress(CommandError):  # The shard's leader copies them once it can.
                await self._copy_definitions(shard_id)
            return [shard_id]

        if not shard_ids:
            on_done()
        self._host.call_later(_DISTRIBUTION_TIMEOUT_MS, partial(finish, shard_ids))
        for shard_id in shard_ids:
            start_task(self._host, copy_definitions(shard_id), finish)

    async def _send_report(self, state: ShardState) -> None:
        shard_map = state.shard_map
        if state.token in shard_map.removed_tokens:
            return
        members = self._list_members(state)
        own_spans = [span for span in shard_map.owners if span.shard_id == state.shard_id]
        facts = (self._replica.raft.term, members, own_spans, state.is_retired)
        if facts != self._reported_facts:
            report = ShardReport(
                shard_map.cluster_id,
                state.shard_id,
                state.token,
                members,
                shard_map.owners,
                state.is_retired,
            )
            await self._caller.call(FIRST_SHARD_ID, b"shardreport", encode_record(report))
            self._reported_facts = facts
            if state.is_retired:
                structlog.get_logger().info("this shard has left the cluster; stop its nodes")

    def _list_members(self, state: ShardState) -> list[ShardMember]:
        entry = state.shard_map.shards.get(state.shard_id)
        known = {member.node_id: member.endpoints for member in entry.members} if entry else {}
        return [
            ShardMember(
                member.node_id, member.address, member.endpoints or known.get(member.node_id, {})
            )
            for member in build_node_status(self._replica).members
        ]

    async def _copy_definitions(self, shard_id: int) -> None:
        """Return once the shard has the definitions that shard 1 had at the start, or newer."""
        caller = self._caller
        revision = (await caller.read_state(FIRST_SHARD_ID)).definitions_revision
        state = await caller.read_state(shard_id)
        # A restored shard 1 may be behind its copies, so any other revision needs one update.
        is_current = state.definitions_revision == revision
        while not is_current:
            digests = await caller.call_for_bytes(shard_id, b"sharddigests")
            update = await caller.call_for_bytes(FIRST_SHARD_ID, b"sharddiff", digests)
            await caller.call(shard_id, b"shardcopydefinitions", state.sync_count, update)
            state = await caller.read_state(shard_id)
            is_current = state.definitions_revision >= revision

    async def _copy_map(self, shard_id: int) -> None:
        caller = self._caller
        state = await caller.read_state(shard_id)
        original = (await caller.read_state(FIRST_SHARD_ID)).shard_map
        if original.revision != state.shard_map.revision:
            await caller.call(shard_id, b"shardcopymap", state.sync_count, encode_record(original))
