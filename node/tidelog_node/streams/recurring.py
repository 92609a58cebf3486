"""Named schedules that append an entry at each occurrence. The records are, after SCHEDULE_STATE:

    database generation c                ->  the number of schedules
    database generation d key-hash name  ->  the definition
    database generation p key-hash name  ->  the next occurrence | the last appended occurrence

The log entry that appends an occurrence also advances the schedule, so it is appended exactly once.
A schedule's timer is a SCHEDULE_TIMER with an absolute deadline, so it follows clock corrections.
"""

from struct import Struct
from typing import Final, final

from librt.strings import read_u64_be

from tidelog_node.format_constants import MAX_RECURRING_PAUSE_MS, RECURRING_TIMER_UNITS
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import COUNTERS, pack_u64
from tidelog_node.keyspace.timers import SCHEDULE_TIMER
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.protocol.entry_id import ID_BYTES, create_id, pack_id
from tidelog_node.protocol.replies import CommandError
from tidelog_node.storage.overlay import Overlay, get_prefix_end
from tidelog_node.streams.recurrence import NO_OCCURRENCE, CronTable
from tidelog_node.streams.schedules import OWNER_BYTES, ScheduledEntries, get_owner_hash

# A timer's payload is the owner, the occurrence in the form of a handle, and the name.
NAME_OFFSET: Final = OWNER_BYTES + ID_BYTES

DEFINITIONS: Final = b"d"
POSITIONS: Final = b"p"

_COUNT: Final = b"c"
_APPENDED_COUNTER: Final = COUNTERS + b"recurring-appended"
_SKIP_COUNTER: Final = COUNTERS + b"recurring-skips"
_TIMES: Final = Struct("<QQQ")


@final
class RecurringSchedule:
    """A schedule's definition. It has either `interval_ms` or the three values of a cron rule."""

    def __init__(self, key: bytes, name: bytes) -> None:
        self.key = key
        self.name = name
        self.interval_ms = 0
        self.cron = b""
        self.time_zone = b""
        # The encoded `CronTable`.
        self.cron_table = b""
        # No occurrence is earlier, and intervals are counted from this Unix time.
        self.start_ms = 0
        self.catch_up_ms = 0
        self.fields: list[bytes] = []

    def find_occurrence_ms(self, earliest_ms: int, preemption: Preemption) -> int:
        """Return the first occurrence at or after the Unix time `earliest_ms`, or NO_OCCURRENCE."""
        earliest_ms = max(earliest_ms, self.start_ms)
        if self.interval_ms:
            return earliest_ms + (self.start_ms - earliest_ms) % self.interval_ms
        return CronTable(self.cron_table, preemption).find_occurrence_ms(earliest_ms)

    def encode(self) -> bytes:
        times = _TIMES.pack(self.interval_ms, self.start_ms, self.catch_up_ms)
        strings = [self.key, self.name, self.cron, self.time_zone, self.cron_table]
        return times + encode_body(strings + self.fields)


def decode_schedule(record: bytes) -> RecurringSchedule:
    strings = decode_body(record, _TIMES.size)
    schedule = RecurringSchedule(strings[0], strings[1])
    schedule.cron, schedule.time_zone, schedule.cron_table = strings[2], strings[3], strings[4]
    schedule.fields = strings[5:]
    times = _TIMES.unpack_from(record)
    schedule.interval_ms, schedule.start_ms, schedule.catch_up_ms = times[0], times[1], times[2]
    return schedule


@final
class SchedulePosition:
    """The Unix times of a schedule's next and last appended occurrence, or NO_OCCURRENCE."""

    def __init__(self, next_ms: int, last_ms: int) -> None:
        self.next_ms = next_ms
        self.last_ms = last_ms


@final
class RecurringSchedules:
    """The recurring schedules of one database. A schedule's ID is its key's hash and its name."""

    def __init__(self, keyspace: Keyspace, entries: ScheduledEntries) -> None:
        self._keyspace = keyspace
        self._records = keyspace.records
        self._entries = entries

    def put(self, schedule: RecurringSchedule) -> bool:
        """Create or replace a schedule, and return whether it is new."""
        schedule_id = get_owner_hash(schedule.key) + schedule.name
        old_position = self._load_position(schedule_id)
        position = old_position or SchedulePosition(NO_OCCURRENCE, NO_OCCURRENCE)
        earliest_ms = self._keyspace.get_unix_ms() + 1
        if position.next_ms:
            # An overdue occurrence is not lost by setting the schedule again.
            earliest_ms = min(earliest_ms, position.next_ms)
        next_ms = schedule.find_occurrence_ms(
            max(earliest_ms, position.last_ms + 1), self._records.preemption
        )
        if next_ms == NO_OCCURRENCE:
            raise CommandError(b"ERR the cron expression matches no date")
        self._records.put(self._get_record_key(DEFINITIONS, schedule_id), schedule.encode())
        if next_ms != position.next_ms:
            self._cancel_timer(schedule_id, position.next_ms)
            self._set_position(schedule_id, next_ms, position.last_ms)
        if old_position is None:
            _add_to_counter(self._records, self._get_record_key(_COUNT, b""), 1)
        return old_position is None

    def delete(self, key: bytes, name: bytes) -> bool:
        schedule_id = get_owner_hash(key) + name
        position = self._load_position(schedule_id)
        if position is None:
            return False
        self._cancel_timer(schedule_id, position.next_ms)
        self.delete_records(schedule_id)
        return True

    def put_records(self, schedule_id: bytes, definition: bytes, position: bytes) -> None:
        """Store a schedule of another shard, without its timer."""
        if self._load_position(schedule_id) is None:
            _add_to_counter(self._records, self._get_record_key(_COUNT, b""), 1)
        self._records.put(self._get_record_key(DEFINITIONS, schedule_id), definition)
        self._records.put(self._get_record_key(POSITIONS, schedule_id), position)

    def delete_records(self, schedule_id: bytes) -> None:
        """Delete a schedule, if it exists, but not its timer."""
        if self._load_position(schedule_id) is not None:
            self._records.delete(self._get_record_key(DEFINITIONS, schedule_id))
            self._records.delete(self._get_record_key(POSITIONS, schedule_id))
            _add_to_counter(self._records, self._get_record_key(_COUNT, b""), -1)

    def list_schedules(
        self, key: bytes, after_name: bytes, count: int
    ) -> list[tuple[RecurringSchedule, SchedulePosition]]:
        """Return up to `count` schedules of `key`, in order of name."""
        owner_hash = get_owner_hash(key)
        prefix = self._get_record_key(POSITIONS, owner_hash)
        rows = self._records.scan(prefix + after_name + b"\0", get_prefix_end(prefix), count)
        return [
            (self._load_schedule(owner_hash + record_key[len(prefix) :]), _decode_position(record))
            for record_key, record in rows
        ]

    def get_count(self) -> int:
        return _read_counter(self._records, self._get_record_key(_COUNT, b""))

    def fire_timer(self, payload: bytes) -> None:
        """Append the next occurrence, however late. Skip later ones that exceed the catch-up."""
        schedule_id = get_schedule_id(payload)
        position = self._load_timer_position(payload)
        if position is None:
            return
        keyspace, records = self._keyspace, self._records
        if keyspace.execution.is_disk_full:
            self._entries.retry_timer(payload)
            return
        schedule = self._load_schedule(schedule_id)
        occurrence_ms = position.next_ms
        origin = [b"tidelog-schedule", schedule.name, b"tidelog-time", b"%d" % occurrence_ms]
        body = encode_body(schedule.fields + origin)
        keyspace.timers.charge_budget(RECURRING_TIMER_UNITS + len(schedule.fields) // 128)
        keyspace.timers.charge_bytes(len(schedule.key) + len(body))
        if not self._entries.try_append(schedule.key, body):
            self._entries.retry_timer(payload)
            return
        _add_to_counter(records, _APPENDED_COUNTER, 1)
        next_ms = schedule.find_occurrence_ms(occurrence_ms + 1, records.preemption)
        cutoff_ms = keyspace.get_unix_ms() - schedule.catch_up_ms
        if NO_OCCURRENCE < next_ms < cutoff_ms:
            _add_to_counter(records, _SKIP_COUNTER, 1)
            next_ms = schedule.find_occurrence_ms(cutoff_ms, records.preemption)
        self._set_position(schedule_id, next_ms, occurrence_ms)

    def handle_clock_correction(self, payload: bytes) -> None:
        """Move the next occurrence back if it was computed by a clock that was ahead."""
        position = self._load_timer_position(payload)
        if position is None:
            return
        unix_ms = self._keyspace.get_unix_ms()
        last_ms = position.last_ms
        if last_ms > unix_ms + MAX_RECURRING_PAUSE_MS:
            last_ms = NO_OCCURRENCE
        schedule_id = get_schedule_id(payload)
        next_ms = self._load_schedule(schedule_id).find_occurrence_ms(
            max(unix_ms, last_ms) + 1, self._records.preemption
        )
        if NO_OCCURRENCE < next_ms < position.next_ms:
            self._set_position(schedule_id, next_ms, last_ms)

    def _load_timer_position(self, payload: bytes) -> SchedulePosition | None:
        """Return None for a stale timer. One that a retry has moved cannot be cancelled."""
        schedule_id = get_schedule_id(payload)
        position = self._load_position(schedule_id)
        if position is None or payload != self._encode_payload(schedule_id, position.next_ms):
            return None
        return position

    def _load_position(self, schedule_id: bytes) -> SchedulePosition | None:
        record = self._records.get(self._get_record_key(POSITIONS, schedule_id))
        return None if record is None else _decode_position(record)

    def _load_schedule(self, schedule_id: bytes) -> RecurringSchedule:
        record = self._records.get(self._get_record_key(DEFINITIONS, schedule_id))
        if record is None:
            raise self._records.build_corruption_error(
                f"the definition of recurring schedule {schedule_id.hex()} is missing"
            )
        schedule = decode_schedule(record)
        self._records.preemption.add_work(len(schedule.fields))
        return schedule

    def _set_position(self, schedule_id: bytes, next_ms: int, last_ms: int) -> None:
        record_key = self._get_record_key(POSITIONS, schedule_id)
        self._records.put(record_key, pack_u64(next_ms) + pack_u64(last_ms))
        if next_ms != NO_OCCURRENCE:
            due_ms = self._keyspace.clock.to_log_ms(next_ms)
            payload = self._encode_payload(schedule_id, next_ms)
            self._keyspace.timers.add(due_ms, SCHEDULE_TIMER, payload, True)

    def _cancel_timer(self, schedule_id: bytes, next_ms: int) -> None:
        if next_ms != NO_OCCURRENCE:
            due_ms = self._keyspace.clock.to_log_ms(next_ms)
            payload = self._encode_payload(schedule_id, next_ms)
            self._keyspace.timers.cancel(due_ms, SCHEDULE_TIMER, payload)

    def _encode_payload(self, schedule_id: bytes, occurrence_ms: int) -> bytes:
        handle = pack_id(create_id(occurrence_ms, 0))
        return self._entries.scope + schedule_id[:16] + handle + schedule_id[16:]

    def _get_record_key(self, kind: bytes, schedule_id: bytes) -> bytes:
        return self._entries.get_state_prefix() + kind + schedule_id


def get_recurring_totals(records: Overlay) -> tuple[int, int]:
    """Return the number of appended occurrences, and how often a schedule has skipped some."""
    return _read_counter(records, _APPENDED_COUNTER), _read_counter(records, _SKIP_COUNTER)


def get_schedule_id(payload: bytes) -> bytes:
    return payload[OWNER_BYTES - 16 : OWNER_BYTES] + payload[NAME_OFFSET:]


def _decode_position(record: bytes) -> SchedulePosition:
    return SchedulePosition(int(read_u64_be(record, 0)), int(read_u64_be(record, 8)))


def _read_counter(records: Overlay, record_key: bytes) -> int:
    return int.from_bytes(records.get(record_key) or b"", "big")


def _add_to_counter(records: Overlay, record_key: bytes, amount: int) -> None:
    records.put(record_key, pack_u64(_read_counter(records, record_key) + amount))
