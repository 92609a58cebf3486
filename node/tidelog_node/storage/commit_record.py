"""The two records that describe a commit, which every write transaction replaces."""

from struct import Struct
from typing import Final, NamedTuple

import lmdb

from tidelog_node.storage.checksum import RecordTotals
from tidelog_node.storage.overlay import RecordView
from tidelog_node.storage.value_encoder import encode_values

COMMIT_KEY: Final = b"\0"
# A digest excludes keys that start with a zero byte. A build of cluster version 1 preserves this
# record without updating it, so it is valid only for the commit whose sequence number it holds.
CHECKSUM_KEY: Final = b"\0checksum"

_COMMIT: Final = Struct("<QQQ")
_CHECKSUM: Final = Struct("<QQ")


class CommitRecord(NamedTuple):
    """The metadata that each write transaction stores under COMMIT_KEY."""

    sequence: int
    applied_index: int
    record_count: int
    cluster_state: bytes


def put_commit(
    txn: lmdb.Transaction,
    sequence: int,
    applied_index: int,
    cluster_state: bytes,
    checksum: int | None,
) -> None:
    """Write the commit and checksum records, as the last change of `txn`.

    `checksum` is None if the checksum of all records is unknown.
    """
    if checksum is not None:
        txn.put(*encode_values([(CHECKSUM_KEY, _CHECKSUM.pack(sequence, checksum))])[0])
    txn.put(COMMIT_KEY, b"")  # The record count must include the commit record.
    value = _COMMIT.pack(sequence, applied_index, txn.stat()["entries"]) + cluster_state
    txn.put(*encode_values([(COMMIT_KEY, value)])[0])


def read_commit(view: RecordView) -> CommitRecord:
    value = view.get(COMMIT_KEY)
    if value is None:
        raise view.build_corruption_error("the record of its last commit is missing")
    sequence, applied_index, record_count = _COMMIT.unpack_from(value)
    return CommitRecord(sequence, applied_index, record_count, value[_COMMIT.size :])


def read_checksum(view: RecordView) -> int | None:
    """Return the checksum of all records, or None if the commit has none."""
    value = view.get(CHECKSUM_KEY)
    if value is None:
        return None
    sequence, checksum = _CHECKSUM.unpack(value)
    return int(checksum) if sequence == read_commit(view).sequence else None


def add_to_totals(totals: RecordTotals, key: bytes, stored: bytes) -> None:
    """Add a record to `totals`, unless it is one of the two that `put_commit` writes."""
    if key not in (COMMIT_KEY, CHECKSUM_KEY):
        totals.add_record(stored)


def check_totals(view: RecordView, totals: RecordTotals, expected_checksum: int | None) -> None:
    """Raise CorruptionError unless `totals` has the expected record count and checksum."""
    # `totals` excludes the commit record and the checksum record.
    record_count = totals.record_count + 1 + int(view.get(CHECKSUM_KEY) is not None)
    expected_count = read_commit(view).record_count
    if record_count != expected_count:
        raise view.build_corruption_error(
            f"it holds {record_count} of its {expected_count} records"
        )
    if expected_checksum not in (None, totals.checksum):
        raise view.build_corruption_error(
            "the checksum of all its records does not match, so some are stale"
        )
