"""Finds the slot of an object or a timer, neither of which stores its key."""

from typing import Final, final

from librt.strings import read_u64_be
from mypy_extensions import i64

from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.slots import SERVED, get_slot
from tidelog_node.keyspace.timers import (
    ACKED_TRIM_TIMER,
    CONSUMER_EXPIRY_TIMER,
    DEAD_LETTER_TIMER,
    DEFERRAL_TIMER,
    EXPIRY_TIMER,
    FIELD_EXPIRY_TIMER,
    MAX_AGE_TIMER,
    PRODUCER_TIMER,
    RECONCILE_GROUPS_TIMER,
    SCHEDULE_TIMER,
    STREAM_KEYS_TIMER,
    TREE_CLEANUP_TIMER,
)
from tidelog_node.sharding.transfer.steps import DB, NO_SLOT, StepBudget
from tidelog_node.sharding.transfer.tables import RecurringScheduleTable, ScheduledEntryTable
from tidelog_node.streams.recurring import NAME_OFFSET, get_schedule_id
from tidelog_node.streams.registry import StreamRegistry

# The kinds whose payload starts with a database and an object ID. They and SCHEDULE_TIMER move with
# their slot. All other kinds belong to the shard.
OBJECT_TIMER_KINDS: Final = frozenset(
    [
        ACKED_TRIM_TIMER,
        CONSUMER_EXPIRY_TIMER,
        DEAD_LETTER_TIMER,
        DEFERRAL_TIMER,
        EXPIRY_TIMER,
        FIELD_EXPIRY_TIMER,
        MAX_AGE_TIMER,
        PRODUCER_TIMER,
        RECONCILE_GROUPS_TIMER,
        STREAM_KEYS_TIMER,
        TREE_CLEANUP_TIMER,
    ]
)
# The start of a payload that differs between shards: a database, and an object ID or a generation.
LOCAL_PAYLOAD_BYTES: Final = 9


def get_timer_object_id(payload: bytes) -> int:
    return int(read_u64_be(payload, 1))


@final
class SlotResolver:
    """It charges the records that it reads to `budget`."""

    def __init__(self, keyspace: Keyspace, streams: StreamRegistry) -> None:
        self.budget = StepBudget(keyspace.records)
        self._keyspace = keyspace
        self._schedules = streams.schedules[DB]
        self._scheduled_entries = ScheduledEntryTable(keyspace, streams, self.budget)
        self._recurring_schedules = RecurringScheduleTable(keyspace, streams, self.budget)

    def find_object_key(self, object_id: int) -> bytes | None:
        """A deleted object has none, unless its replacement has inherited its scan position."""
        index_key = self._keyspace.get_database(DB).get_id_index_key(object_id)
        record = self.budget.read_record(index_key)
        return None if record is None else record[1:]

    def find_object_slot(self, object_id: int) -> i64:
        key = self.find_object_key(object_id)
        return NO_SLOT if key is None else get_slot(key)

    def find_timer_slot(self, kind: int, payload: bytes) -> i64:
        """Return NO_SLOT for a timer of the shard, and for one that will have no effect."""
        if kind in OBJECT_TIMER_KINDS:
            return self.find_object_slot(get_timer_object_id(payload))
        if kind != SCHEDULE_TIMER or not payload.startswith(self._schedules.scope):
            return NO_SLOT
        if len(payload) > NAME_OFFSET:
            return self._recurring_schedules.find_slot(get_schedule_id(payload))
        return self._scheduled_entries.find_slot(payload[LOCAL_PAYLOAD_BYTES:])

    def is_timer_inert(self, kind: int, payload: bytes) -> bool:
        slots = self._keyspace.slots
        if not slots.has_inert_slots:
            return False
        slot = self.find_timer_slot(kind, payload)
        return slot != NO_SLOT and slots.states[slot] != SERVED
