"""The records that belong to a slot but to no value, because they exist without their key.

Each kind is a table of rows. A row's ID is the same on every shard; its table's prefix is not.
"""

from typing import Final, final

from librt.strings import read_u64_be
from mypy_extensions import i64

from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import RETAINED_KEYS, SCHEDULES
from tidelog_node.keyspace.slots import SLOT_BYTES, get_slot
from tidelog_node.protocol.entry_id import unpack_id
from tidelog_node.sharding.transfer.steps import DB, NO_SLOT, StepBudget
from tidelog_node.streams.recurring import DEFINITIONS, POSITIONS, decode_schedule
from tidelog_node.streams.registry import StreamRegistry
from tidelog_node.streams.retained_keys import KEY_RECORDS
from tidelog_node.streams.schedules import get_scheduled_key

_POSITION_BYTES: Final = 16


class RowTable:
    """By default, a row is one record, and its ID starts with its slot."""

    def __init__(self, keyspace: Keyspace, streams: StreamRegistry, budget: StepBudget) -> None:
        self.keyspace = keyspace
        self.streams = streams
        self.budget = budget

    def get_prefix(self) -> bytes:
        """Return the prefix under which each row has a record. A flush changes it."""
        raise NotImplementedError

    def find_row_id(self, record_key: bytes) -> bytes | None:
        """Return None unless `record_key` is part of a row of this table."""
        prefix = self.get_prefix()
        return record_key[len(prefix) :] if record_key.startswith(prefix) else None

    def find_slot(self, row_id: bytes) -> i64:
        """The result may be NO_SLOT if the row is missing."""
        return int.from_bytes(row_id[:SLOT_BYTES], "big")

    def read_row(self, row_id: bytes) -> bytes | None:
        return self.budget.read_record(self.get_prefix() + row_id)

    def put_row(self, row_id: bytes, row: bytes) -> None:
        self.keyspace.records.put(self.get_prefix() + row_id, row)

    def delete_row(self, row_id: bytes) -> None:
        self.keyspace.records.delete(self.get_prefix() + row_id)


@final
class ScheduledEntryTable(RowTable):
    """The entries that XSCHEDULE has stored."""

    def get_prefix(self) -> bytes:
        return SCHEDULES + self.streams.schedules[DB].scope

    def find_slot(self, row_id: bytes) -> i64:
        row = self.read_row(row_id)
        return NO_SLOT if row is None else get_slot(get_scheduled_key(row))


@final
class RecurringScheduleTable(RowTable):
    """A row is a position followed by a definition, because neither is valid without the other."""

    def get_prefix(self) -> bytes:
        return self.streams.schedules[DB].get_state_prefix() + DEFINITIONS

    def find_row_id(self, record_key: bytes) -> bytes | None:
        prefix = self._get_position_prefix()
        if record_key.startswith(prefix):
            return record_key[len(prefix) :]
        return super().find_row_id(record_key)

    def find_slot(self, row_id: bytes) -> i64:
        definition = super().read_row(row_id)
        return NO_SLOT if definition is None else get_slot(decode_schedule(definition).key)

    def read_row(self, row_id: bytes) -> bytes | None:
        position = self.budget.read_record(self._get_position_prefix() + row_id)
        definition = super().read_row(row_id)
        return None if position is None or definition is None else position + definition

    def put_row(self, row_id: bytes, row: bytes) -> None:
        self.streams.recurring[DB].put_records(row_id, row[_POSITION_BYTES:], row[:_POSITION_BYTES])

    def delete_row(self, row_id: bytes) -> None:
        self.streams.recurring[DB].delete_records(row_id)

    def _get_position_prefix(self) -> bytes:
        return self.streams.schedules[DB].get_state_prefix() + POSITIONS


@final
class _ScheduleKeyTable(RowTable):
    """The idempotency keys of scheduled entries. Each shard expires them with its own timer."""

    def get_prefix(self) -> bytes:
        return self.streams.schedules[DB].get_state_prefix() + RETAINED_KEYS + KEY_RECORDS

    def put_row(self, row_id: bytes, row: bytes) -> None:
        expiry_ms = int(read_u64_be(row, 0))
        if expiry_ms > self.keyspace.execution.now_ms:
            self.streams.schedules[DB].record_handle(row_id, unpack_id(row, 8), expiry_ms)

    def delete_row(self, row_id: bytes) -> None:
        self.streams.schedules[DB].delete_handle(row_id)


@final
class _ImportTombstoneTable(RowTable):
    """The tombstones of values that `tidelog import` wrote."""

    def get_prefix(self) -> bytes:
        return self.keyspace.import_markers.get_tombstone_prefix(DB)

    def put_row(self, row_id: bytes, row: bytes) -> None:
        super().put_row(row_id, row)
        self.keyspace.get_database(DB).may_have_tombstones = True


def create_tables(
    keyspace: Keyspace, streams: StreamRegistry, budget: StepBudget
) -> list[RowTable]:
    """A table's index in the result identifies it in batches and cursors, so only append to it."""
    return [
        ScheduledEntryTable(keyspace, streams, budget),
        RecurringScheduleTable(keyspace, streams, budget),
        _ScheduleKeyTable(keyspace, streams, budget),
        _ImportTombstoneTable(keyspace, streams, budget),
    ]
