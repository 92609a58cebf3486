"""Moves entries that have had their last delivery to a dead-letter stream, and back."""

from typing import Final

from tidelog_node.format_constants import (
    APPEND_RETRY_MS,
    DEAD_LETTER_OVERHEAD_BYTES,
    DEAD_LETTERS_PER_TIMER,
    MAX_LOG_ENTRY_NACK_BYTES,
)
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.protocol.entry_id import MAX_ID, format_id, parse_id
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.appender import StreamAppender
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.outstanding import is_outstanding, redrive_entry
from tidelog_node.streams.groups.store import GroupStore
from tidelog_node.streams.groups.work_budget import WorkBudget
from tidelog_node.streams.log_entry_budget import LogEntryBudget
from tidelog_node.streams.pending_range import NO_OWNER, RELEASED, PendingRange
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import find_timer_stream
from tidelog_node.versions import VERSION_2

_METADATA_FIELDS: Final = [
    b"tidelog-stream",
    b"tidelog-id",
    b"tidelog-group",
    b"tidelog-deliveries",
]
_METADATA_ITEM_COUNT: Final = 8
# It follows the other fields, if XNACK gave a reason.
_ERROR_FIELD: Final = b"tidelog-error"


class DeadLetter:
    """A parsed dead letter. `fields` are those of the original entry."""

    def __init__(self, items: list[bytes], reason: bytes) -> None:
        self.fields = items[:-_METADATA_ITEM_COUNT]
        self.stream_key, self.entry_id, self.group_name, self.delivery_count = items[
            1 - _METADATA_ITEM_COUNT :: 2
        ]
        self.reason = reason


def parse_dead_letter(items: list[bytes], may_have_reason: bool = True) -> DeadLetter | None:
    """Return None if the entry with these fields and values is not a dead letter."""
    reason = b""
    if may_have_reason and len(items) >= 2 and items[-2] == _ERROR_FIELD:
        items, reason = items[:-2], items[-1]
    is_dead_letter = items[-_METADATA_ITEM_COUNT::2] == _METADATA_FIELDS
    return DeadLetter(items, reason) if is_dead_letter else None


class DeadLetterRouter:
    """Moves exhausted pending entries to the dead-letter stream that their policy names."""

    def __init__(
        self,
        keyspace: Keyspace,
        groups: GroupStore,
        appender: StreamAppender,
        copy_budget: LogEntryBudget,
    ) -> None:
        self._keyspace = keyspace
        self._execution = keyspace.execution
        self._timers = keyspace.timers
        self._groups = groups
        self._appender = appender
        self._copy_budget = copy_budget
        self._nack_budget = LogEntryBudget(keyspace.execution, MAX_LOG_ENTRY_NACK_BYTES)

    def has_target(self, stream: Stream, group: ConsumerGroup) -> bool:
        """Whether `group` has a dead-letter stream that accepts entries now."""
        return self._get_target_key(stream, group) is not None

    def reserve_for_nack(
        self, stream: Stream, group: ConsumerGroup, entries: list[PendingRange]
    ) -> None:
        """Charge the dead letters of `entries` to this log entry, or raise CommandError.

        XNACK copies all of its dead letters itself. If it left some to the timer, a later command
        could delete their bodies first.
        """
        total_bytes = 0
        for entry in entries:
            body_bytes = len(group.get_body(stream, entry) or b"")
            self._keyspace.preemption.add_work(1 + body_bytes // 1024)
            total_bytes += (
                DEAD_LETTER_OVERHEAD_BYTES + len(stream.key) + len(group.name) + body_bytes
            )
            if total_bytes > MAX_LOG_ENTRY_NACK_BYTES:
                raise CommandError(
                    b"ERR the %d dead letters of this XNACK exceed %d MiB; send fewer IDs"
                    % (len(entries), MAX_LOG_ENTRY_NACK_BYTES // MIB)
                )
        if not self._nack_budget.can_charge(total_bytes):
            raise CommandError(
                b"TRYAGAIN the dead letters of this XNACK and earlier ones in its log entry exceed "
                b"%d MiB; this command was not executed" % (MAX_LOG_ENTRY_NACK_BYTES // MIB)
            )
        self._nack_budget.charge(total_bytes)

    def dead_letter_if_exhausted(
        self,
        stream: Stream,
        group: ConsumerGroup,
        pending_range: PendingRange,
        work_budget: WorkBudget,
    ) -> bool:
        """Return True if `pending_range` is dead-lettered instead of being delivered again."""
        if (
            pending_range.delivery_count < group.get_rules().max_delivery_count
            or not self.has_target(stream, group)
        ):
            return False
        budget = self._copy_budget
        entry_id = pending_range.first_id
        while (
            entry_id <= pending_range.last_id
            and work_budget.remaining_dead_letter_count > 0
            and work_budget.can_copy()
            and not budget.is_exhausted()
        ):
            size_bytes = self.move_to_dead_letter(
                stream, group, pending_range.clip(entry_id, entry_id)
            )
            if size_bytes is None:
                break
            work_budget.remaining_dead_letter_count -= 1
            work_budget.charge_copy(size_bytes)
            budget.charge(DEAD_LETTER_OVERHEAD_BYTES + size_bytes)
            entry_id += 1
        if entry_id <= pending_range.last_id:
            # The remaining entries stay pending. Releasing them makes them due for the timer.
            group.update_pending(
                pending_range.clip(entry_id, pending_range.last_id),
                NO_OWNER,
                RELEASED,
                pending_range.delivery_count,
            )
        return True

    def fire_timer(self, payload: bytes) -> None:
        stream = find_timer_stream(self._keyspace, payload)
        group = self._groups.find_timer_group(stream, payload)
        if stream is None or group is None:
            return
        group.dead_letter_due_ms = 0
        group.mark_dirty()
        deadline = group.get_rules().dead_letter_deadline
        due = group.pending.iterate_due(deadline, self._execution.now_ms)
        entries: list[PendingRange] = []
        while (
            len(entries) < DEAD_LETTERS_PER_TIMER and (pending_range := due.pop_next()) is not None
        ):
            count = min(pending_range.get_entry_count(), DEAD_LETTERS_PER_TIMER - len(entries))
            entries += [
                pending_range.clip(pending_range.first_id + offset, pending_range.first_id + offset)
                for offset in range(count)
            ]
        moved_bytes = 0
        for entry in entries:
            size_bytes = self.move_to_dead_letter(stream, group, entry)
            if size_bytes is None:
                group.set_dead_letter_timer(self._execution.now_ms + APPEND_RETRY_MS)
                return
            self._timers.charge_budget(1)
            self._timers.charge_bytes(size_bytes)
            moved_bytes += size_bytes
            if moved_bytes > MIB:
                break
        group.set_dead_letter_timer(group.pending.get_next_due_ms(deadline))

    def _get_target_key(self, stream: Stream, group: ConsumerGroup) -> bytes | None:
        """Return the key of the dead-letter stream, or None if it cannot accept an entry now."""
        key = group.get_rules().dead_letter_key
        if key is None or self._execution.is_disk_full:
            return None
        target = self._keyspace.get(stream.db, key)
        if target is None:
            return key if self._appender.find_creation_error(stream.db, key) is None else None
        return key if isinstance(target, Stream) and target.last_id != MAX_ID else None

    def move_to_dead_letter(
        self, stream: Stream, group: ConsumerGroup, pending_range: PendingRange
    ) -> int | None:
        """Move the first entry of `pending_range`, and return the size of its dead letter.

        Return None, and change nothing, if there is no dead-letter stream to append it to.
        """
        key = self._get_target_key(stream, group)
        if key is None:
            return None
        body = group.get_body(stream, pending_range)
        delivery_count = int(pending_range.delivery_count)
        reason = group.nack_reasons.get(pending_range.first_id)
        group.discard_pending(pending_range.first_id, pending_range.first_id)
        if body is None:
            return 0
        fields: list[bytes] = []
        values = [stream.key, format_id(pending_range.first_id), group.name, b"%d" % delivery_count]
        for name, value in zip(_METADATA_FIELDS, values, strict=True):
            fields += [name, value]
        if reason is not None:
            fields += [_ERROR_FIELD, reason]
        dead_letter = _append_fields(body, fields)
        self._keyspace.preemption.add_work(len(dead_letter) // 1024)
        target = self._keyspace.get_typed(stream.db, key, Stream) or self._appender.create_stream(
            stream.db, key
        )
        self._appender.append_entry(target, dead_letter)
        self._keyspace.events.delivery_counters.record_dead_letter(self._execution.index)
        return len(dead_letter)


class DeadLetterRedriver:
    """Makes dead letters pending again in one group, and counts the outcomes."""

    def __init__(
        self,
        dead_letter_stream: Stream,
        stream: Stream,
        group: ConsumerGroup,
        group_store: GroupStore,
        copy_budget: LogEntryBudget,
    ) -> None:
        self._group_store = group_store
        self._copy_budget = copy_budget
        self._dead_letter_stream = dead_letter_stream
        self._stream = stream
        self._group = group
        self.redriven_count = 0
        self.skipped_count = 0
        self.read_bytes = 0

    def redrive_entry(self, dead_letter_id: int) -> None:
        group = self._group
        body = self._dead_letter_stream.get_body(dead_letter_id)
        assert body is not None
        self.read_bytes += len(body)
        self._copy_budget.charge(len(body))
        fields = decode_body(body)
        group.preemption.add_work(len(fields) // 8 + len(body) // 1024)
        dead_letter = parse_dead_letter(fields, group.execution.cluster_version >= VERSION_2)
        if (
            dead_letter is None
            or dead_letter.stream_key != group.scope.key
            or dead_letter.group_name != group.name
        ):
            return
        try:
            entry_id = parse_id(dead_letter.entry_id)
        except CommandError:
            entry_id = 0
        if not entry_id or not dead_letter.fields or self._awaits_processing(entry_id):
            self.skipped_count += 1
            return
        redrive_entry(group, entry_id, encode_body(dead_letter.fields))
        self._dead_letter_stream.delete_entry(dead_letter_id)
        if self._dead_letter_stream.group_count:
            self._group_store.load(self._dead_letter_stream).discard_pending(
                dead_letter_id, dead_letter_id
            )
        self.redriven_count += 1

    def _awaits_processing(self, entry_id: int) -> bool:
        """Return True if `entry_id` is pending, deferred or unread: a redrive would repeat it."""
        group = self._group
        return is_outstanding(group, entry_id) or (
            entry_id > group.last_id
            and group.execution.cluster_version >= VERSION_2
            and self._stream.contains(entry_id)
        )


def _append_fields(body: bytes, fields: list[bytes]) -> bytes:
    """Return `body` followed by `fields`, without decoding what may be a million fields."""
    suffix = encode_body(fields)
    header_end = body.index(b"\r")
    header = b"*%d" % (int(body[1:header_end]) + len(fields))
    return b"".join([header, body[header_end:], suffix[suffix.index(b"\n") + 1 :]])
