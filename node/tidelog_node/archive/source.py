"""What the uploaders read from their replica."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Final

from msgspec.structs import replace

from tidelog_node.archive.group_objects import OBJECT_BYTES
from tidelog_node.archive.objects import ArchiveHead, SegmentKey
from tidelog_node.archive.timeline import ClockCorrection
from tidelog_node.commands.request import Request
from tidelog_node.protocol.replies import Reply
from tidelog_node.raft.codec import gather_append_entries
from tidelog_node.raft.messages import AppendEntries
from tidelog_node.replication.admin import ClusterAdmin
from tidelog_node.replication.replica import Replica
from tidelog_node.settings import Settings
from tidelog_node.sharding.records import STANDBY
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.state_machine.transaction import PrecomputedReply

# The log is read on the event loop, which handles other input after this many bytes.
_READ_BYTES: Final = 128 * 1024


class ArchiveSource:
    """The committed log and the state of one replica."""

    def __init__(
        self, replica: Replica, execute: Callable[[Request], Awaitable[Reply]], settings: Settings
    ) -> None:
        self.replica = replica
        self.export_snapshot = ClusterAdmin(replica, execute).export_snapshot
        self._execute = execute
        self._shard_id = settings.shard_id
        self._corrections: set[ClockCorrection] = set()

    async def confirm_position(self) -> tuple[int, int]:
        """Return an index and a log time: no write after that index was acknowledged before it.

        A read barrier proves that, so a deposed leader cannot report an idle cluster.
        """
        log_ms = self.replica.raft.clock_ms
        await self._execute(PrecomputedReply(None))
        applied_state = self.replica.applier.applied_state
        return applied_state.index, max(log_ms, applied_state.time_ms)

    def record_clock_correction(self) -> None:
        """Call it often, as the state has only the last correction."""
        clock = self._get_state().clock
        if clock.corrected_at_ms:
            self._corrections.add(ClockCorrection(clock.corrected_at_ms, clock.offset_ms))

    def is_compacted(self, index: int) -> bool:
        return index <= self.replica.raft.log.metadata.base_index

    def get_data_file_bytes(self) -> int:
        return self.replica.directory.store.get_file_bytes()

    def is_disk_nearly_low(self) -> bool:
        return self.replica.store_tasks.disk_monitor.is_disk_nearly_low()

    async def read_segment(
        self, first_index: int, max_index: int, term: int
    ) -> tuple[SegmentKey, list[bytes]]:
        """Return at least the entry at `first_index`, which must not be compacted."""
        log = self.replica.raft.log
        messages: list[bytes] = []
        index, size_bytes = first_index - 1, 0
        while True:
            entries = log.read_entries(index + 1, max_index, _READ_BYTES)
            message = AppendEntries(0, 0, term, index, log.metadata.get_term(index), 0, entries)
            messages.append(gather_append_entries(message).join())
            index, size_bytes = entries[-1].index, size_bytes + len(messages[-1])
            await asyncio.sleep(0)
            if index == max_index or size_bytes >= OBJECT_BYTES or self.is_compacted(index + 1):
                return SegmentKey(index, first_index, term, entries[-1].time_ms), messages

    def describe_group(self, head: ArchiveHead) -> ArchiveHead:
        """Return `head` with the group's current identity and clock corrections."""
        self.record_clock_correction()
        corrections = sorted(self._corrections.union(head.corrections))
        head = replace(
            head,
            corrections=[item for item in corrections if item.log_ms <= head.log_ms],
            term_starts=self.replica.applier.applied_state.term_starts,
            shard_id=self._shard_id,
        )
        state = self._get_state().shards.state
        if state is None:
            return head
        entries = state.shard_map.shards.items()
        return replace(
            head,
            shard_id=state.shard_id,
            shard_token=state.token,
            sharded_cluster_id=state.shard_map.cluster_id,
            active_shards={id: entry.token for id, entry in entries if entry.state != STANDBY},
        )

    def _get_state(self) -> ReplicatedState:
        machine = self.replica.applier.machine
        assert isinstance(machine, CommandStateMachine)
        return machine.state
