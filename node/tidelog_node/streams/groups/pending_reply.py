"""Builds replies that contain pending entries."""

from typing import Final, final

from mypy_extensions import mypyc_attr

from tidelog_node.protocol.entry_id import pack_id
from tidelog_node.protocol.replies import Entries, EntryBlock
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.live_entries import LiveEntryCursor
from tidelog_node.streams.groups.work_budget import WorkBudget
from tidelog_node.streams.pending_range import PendingRange
from tidelog_node.streams.stream import Stream

# At least this many adjacent entries are read from the stream's segments as a range. Fewer are
# copied, so that the reply does not retain whole segments.
_MIN_RANGE_READ_COUNT: Final = 16
# The maximum number of IDs that are looked up or generated in one step.
_BATCH_SIZE: Final = 2048


class ChainedEntries(Entries):
    """The concatenation of several `Entries`, read in order."""

    def __init__(self, parts: list[Entries]) -> None:
        super().__init__(sum([part.count for part in parts]), False, [])
        self._parts = parts[::-1]
        self.is_lazy = any(part.is_lazy for part in parts)

    def get_buffers(self) -> list[bytes]:
        return [buffer for part in self._parts for buffer in part.get_buffers()]

    def read_block(self) -> EntryBlock | None:
        while self._parts:
            block = self._parts[-1].read_block()
            if block is not None:
                return block
            self._parts.pop()
        return None


class _DeletedEntries(Entries):
    """Consecutive IDs without bodies, which are generated as the reply is sent."""

    def __init__(self, first_id: int, count: int) -> None:
        super().__init__(count, False, [])
        self._next_id = first_id
        self._remaining_count = count

    def read_block(self) -> EntryBlock | None:
        count = min(self._remaining_count, _BATCH_SIZE)
        if count == 0:
            return None
        ids = b"".join([pack_id(self._next_id + offset) for offset in range(count)])
        self._next_id += count
        self._remaining_count -= count
        return EntryBlock(ids, bytes(4 * count), b"", 0, count)


@final
@mypyc_attr(free_list_len=1)
class PendingReplyBuilder:
    """Collects pending entries, in any order, into a reply. It is empty unless `needs_reply`."""

    def __init__(
        self,
        stream: Stream,
        group: ConsumerGroup,
        work_budget: WorkBudget,
        with_deliveries: bool,
        is_claim_read: bool = False,
    ) -> None:
        self._stream = stream
        self._work_budget = work_budget
        self._group = group
        self.needs_reply: bool = group.execution.needs_reply
        self.live_cursor = LiveEntryCursor(stream)
        # The idle time and the earlier delivery count of each pending entry, if requested.
        self._history: list[tuple[int, int]] | None = (
            [] if with_deliveries or is_claim_read else None
        )
        self._with_deliveries = with_deliveries
        self._parts: list[Entries] = []
        self._single_ids: list[int] = []
        # The stream positions from `add_first_delivery`, which follow `_single_ids` in the reply.
        self._positions: list[int] = []
        # XCLAIM may name one redriven entry any number of times.
        self._stored_bodies: dict[int, bytes] = {}
        # The most recently added entries that are adjacent in the stream.
        self._low_id = 0
        self._high_id = 0
        self._range_start = 0
        self._range_entry_count = 0

    def add_range(self, pending_range: PendingRange, is_live: bool) -> None:
        """Append a result of `live_cursor.split_by_liveness`.

        A stored body is charged to the work budget even if no reply is needed, so that all replicas
        stop at the same entry.
        """
        if self._history is not None and self.needs_reply:
            idle_ms = self._group.execution.now_ms - max(int(pending_range.time_ms), 0)
            row = (idle_ms, int(pending_range.delivery_count))
            self._history += [row] * pending_range.get_entry_count()
        if pending_range.has_stored_body:
            self._add_stored_body(pending_range)
            return
        if not self.needs_reply:
            return
        if not is_live and pending_range.get_entry_count() >= _MIN_RANGE_READ_COUNT:
            self.add_entries(
                _DeletedEntries(pending_range.first_id, pending_range.get_entry_count())
            )
            return
        if not (
            is_live
            and self._range_entry_count
            and self.live_cursor.are_adjacent(self._high_id, pending_range.first_id)
        ):
            self._flush_range()
            self._low_id = pending_range.first_id
        self._high_id = pending_range.last_id
        if is_live:
            self._range_entry_count += pending_range.get_entry_count()
        if self._range_entry_count < _MIN_RANGE_READ_COUNT:
            self._single_ids += [
                pending_range.first_id + offset for offset in range(pending_range.get_entry_count())
            ]

    def add_first_delivery(self, position: int) -> None:
        """Append the live entry at `position`. Only a stored body may follow it in `add_range`.

        It needs no row in the history, in which missing rows are zeros.
        """
        if self.needs_reply:
            self._positions.append(position)

    def add_entries(self, entries: Entries) -> None:
        self._flush_all()
        self._parts.append(entries)

    def build(self) -> Entries:
        self._flush_all()
        entries = self._parts[0] if len(self._parts) == 1 else ChainedEntries(self._parts)
        entries.claim_history = self._history
        if self._with_deliveries:
            entries.delivery_token = self._group.get_delivery_token()
        return entries

    def _add_stored_body(self, pending_range: PendingRange) -> None:
        body = self._stored_bodies.get(pending_range.first_id)
        if body is None:
            body = self._group.get_body(self._stream, pending_range) or b""
            self._work_budget.charge_copy(len(body))
            self._stored_bodies[pending_range.first_id] = body if self.needs_reply else b""
        if self.needs_reply:
            block = EntryBlock(
                pack_id(pending_range.first_id), len(body).to_bytes(4, "little"), body, 0, 1
            )
            self.add_entries(Entries(1, False, [block]))

    def _flush_all(self) -> None:
        self._flush_range()
        self._flush_single_ids()
        if self._positions:
            self._parts.append(self._stream.read_by_positions(self._positions))
            self._positions = []

    def _flush_range(self) -> None:
        if self._range_entry_count >= _MIN_RANGE_READ_COUNT:
            del self._single_ids[self._range_start :]
            self._flush_single_ids()
            self._parts.append(self._stream.read_range(self._low_id, self._high_id))
        elif len(self._single_ids) >= _BATCH_SIZE:
            self._flush_single_ids()
        self._range_entry_count = 0
        self._range_start = len(self._single_ids)

    def _flush_single_ids(self) -> None:
        if self._single_ids:
            self._group.preemption.add_work(len(self._single_ids))
            self._parts.append(self._stream.read_by_ids(self._single_ids))
            self._single_ids = []
