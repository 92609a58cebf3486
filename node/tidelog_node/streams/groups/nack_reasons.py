"""The last REASON that XNACK gave for each pending entry."""

from typing import Final, final

from tidelog_node.protocol.entry_id import pack_id
from tidelog_node.streams.groups.records import NACK_REASON, GroupRecords

_SCAN_BATCH_SIZE: Final = 256


@final
class NackReasons:
    """The reasons of one group. While there are none, it never accesses the records."""

    def __init__(self, records: GroupRecords) -> None:
        self.count = 0
        self._records = records

    def get(self, entry_id: int) -> bytes | None:
        return self._records.get(NACK_REASON, pack_id(entry_id)) if self.count else None

    def put(self, entry_id: int, reason: bytes) -> None:
        if self.get(entry_id) is None:
            self.count += 1
        self._records.put(NACK_REASON, pack_id(entry_id), reason)

    def delete_range(self, first_id: int, last_id: int) -> None:
        if first_id == last_id:
            if self.get(first_id) is not None:
                self._delete_reason(pack_id(first_id))
            return
        start, stop = pack_id(first_id), pack_id(last_id) + b"\0"
        while suffixes := self._records.scan_suffixes(NACK_REASON, start, stop, _SCAN_BATCH_SIZE):
            for suffix in suffixes:
                self._delete_reason(suffix)
            start = suffixes[-1] + b"\0"

    def _delete_reason(self, suffix: bytes) -> None:
        self._records.delete(NACK_REASON, suffix)
        self.count -= 1
