"""What bounds one step of a transfer, and what selects its records."""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.keyspace.slots import SLOT_COUNT, SlotRanges, get_slot
from tidelog_node.storage.overlay import BYTES_PER_WORK_UNIT, Overlay

# A sharded cluster has no other database.
DB: Final = 0
# The slot of a record whose key no longer exists, or that belongs to no key.
NO_SLOT: Final = -1
SCAN_BATCH_SIZE: Final = 128


@final
class StepBudget:
    """Counts the work of a step. A unit is a record that it reads, or 2 KiB of one."""

    def __init__(self, records: Overlay) -> None:
        self.remaining_units: i64 = 0
        self._records = records

    def read_record(self, record_key: bytes) -> bytes | None:
        record = self._records.get(record_key)
        self.remaining_units -= 1 if record is None else 1 + len(record) // BYTES_PER_WORK_UNIT
        return record

    def is_exhausted(self) -> bool:
        return self.remaining_units <= 0


@final
class SlotFilter:
    """A set of slots."""

    def __init__(self, slot_ranges: SlotRanges) -> None:
        flags = bytearray(SLOT_COUNT)
        for start, stop in slot_ranges:
            flags[start:stop] = b"\1" * (stop - start)
        self._flags = bytes(flags)

    def has_slot(self, slot: i64) -> bool:
        return slot != NO_SLOT and self._flags[slot] == 1

    def has_key(self, key: bytes) -> bool:
        return self.has_slot(get_slot(key))
