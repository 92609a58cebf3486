"""A hash of the replicated state that is independent of how a replica has stored it."""

from collections.abc import Callable
from typing import Final

from librt.strings import read_u64_be
from xxhash import xxh3_128

from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.key_records import KEY_HEADER_BYTES, Database, get_record_name
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import ENTRIES, KEYS, VALUE_DATA, VALUE_PREFIX_BYTES, pack_u64
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.storage.overlay import GARBAGE_PREFIX, Overlay, get_prefix_end

_KEY_BATCH_SIZE: Final = 256


def compute_digest(
    records: Overlay, release: Callable[[], None], is_cancelled: Callable[[], bool] | None
) -> bytes:
    """Hash `records`, and then call `release`. Return b"" once `is_cancelled` returns True."""
    try:
        return _hash_records(records, is_cancelled)
    finally:
        release()


def _hash_records(records: Overlay, is_cancelled: Callable[[], bool] | None) -> bytes:
    hasher = xxh3_128()
    keyspace = ReplicatedState(records, EventBus(), 0, 0).keyspace
    # The dropped ranges, in descending order. Replicas free them at different times.
    dropped_ranges = [(key[1:], stop) for key, stop in records.scan_prefix(GARBAGE_PREFIX)[::-1]]
    skip_to = start = b"\1"
    while keys := records.scan_keys(start, GARBAGE_PREFIX, _KEY_BATCH_SIZE):
        for key in keys:
            if is_cancelled is not None and is_cancelled():
                return b""
            while dropped_ranges and dropped_ranges[-1][0] <= key:
                skip_to = max(skip_to, dropped_ranges.pop()[1])
            if key.startswith(VALUE_DATA) and key[VALUE_PREFIX_BYTES:].startswith(ENTRIES):
                skip_to = max(skip_to, get_prefix_end(key[: VALUE_PREFIX_BYTES + 1]))
            if key >= skip_to:
                for part in (key, _get_canonical_content(keyspace, key)):
                    hasher.update(pack_u64(len(part)) + part)
        start = max(skip_to, keys[-1] + b"\0")
    return hasher.digest()


def _get_canonical_content(keyspace: Keyspace, record_key: bytes) -> bytes:
    record = keyspace.records.get(record_key)
    if record is None:
        raise keyspace.records.build_corruption_error(
            f"a record is listed but cannot be found (record key {record_key.hex()})"
        )
    if not record_key.startswith(KEYS):
        return record
    key = get_record_name(record)
    if keyspace.slots.is_key_inert(key):
        # Its other records may be incomplete, and a stream's payload differs between replicas.
        return record[:KEY_HEADER_BYTES] + key
    database = Database(0, int(read_u64_be(record_key, len(KEYS))))
    return keyspace.store.decode(database, record).get_digest_content(record)
