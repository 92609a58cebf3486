"""The locks and deferred queues of an ordered group's keys, behind a write-back cache.

A key has a record only while it is locked. Most locks are released before the next checkpoint, and
then never reach the store. See docs/ordering.md.
"""

from hashlib import sha256
from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from tidelog_node.format_constants import (
    DEFERRED_IDS_PER_CHUNK,
    MAX_CACHED_LOCK_COUNT,
    MAX_LITERAL_ORDER_KEY_BYTES,
)
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.protocol.entry_id import ID_BYTES, MAX_ID_PART, pack_id, unpack_id
from tidelog_node.streams.groups.lock_holders import (
    HolderMap,
    create_compact_id,
    to_compact_id,
    to_entry_id,
)
from tidelog_node.streams.groups.packing import RecordReader, write_bytes, write_id, write_varint
from tidelog_node.streams.groups.records import KEY_LOCK, LOCK_HOLDER, QUEUE_CHUNK, GroupRecords

_NO_ENTRY: Final = -1
_MAX_CACHED_ITEMS: Final = MAX_CACHED_LOCK_COUNT
_SHA256_BYTES: Final = 32


def shorten_order_key(value: bytes) -> bytes:
    """Return `value`, or for a long one a prefix and a hash that fit in a record key."""
    if len(value) < MAX_LITERAL_ORDER_KEY_BYTES:
        return value
    return value[: MAX_LITERAL_ORDER_KEY_BYTES - _SHA256_BYTES] + sha256(value).digest()


@final
class KeyLock:
    """A locked key, and the queue of entries that wait for it."""

    def __init__(self, key: bytes) -> None:
        self.key = key
        # Above 1 only for entries that were already pending when the policy was set.
        self.holder_count: i64 = 1
        # `KeyLockTable.save` sets it if it is _NO_ENTRY.
        self.last_holder_id = _NO_ENTRY
        # The number of IDs ever removed from and added to the queue.
        self.head_position: i64 = 0
        self.tail_position: i64 = 0
        # The packed IDs after the last full chunk. Each full chunk is a record.
        self.tail_ids = b""
        self.is_stored = False
        self.is_dirty = True

    def get_queue_length(self) -> int:
        return self.tail_position - self.head_position

    def encode(self) -> bytes:
        writer = BytesWriter()
        write_varint(writer, self.holder_count)
        write_id(writer, self.last_holder_id)
        write_varint(writer, self.head_position)
        write_varint(writer, self.tail_position)
        write_bytes(writer, self.tail_ids)
        return writer.getvalue()


def _decode_lock(key: bytes, record: bytes) -> KeyLock:
    lock, reader = KeyLock(key), RecordReader(record)
    lock.holder_count = reader.read_varint()
    lock.last_holder_id = reader.read_id()
    lock.head_position = reader.read_varint()
    lock.tail_position = reader.read_varint()
    lock.tail_ids = reader.read_bytes()
    lock.is_stored, lock.is_dirty = True, False
    return lock


@final
class KeyLockTable:
    """The locked keys, and the key of each entry that holds a lock."""

    def __init__(self, records: GroupRecords, key_count: int, holder_count: int) -> None:
        self.key_count = key_count
        self.holder_count = holder_count
        self._records = records
        # None stands for a new `KeyLock`: one holder, no queue and no record. Most locks stay so.
        self._locks: dict[bytes, KeyLock | None] = {}
        # The locks of these keys are always in `_locks`.
        self._unsaved_holders = HolderMap()
        self._miss_count = 0
        # What this table has added to the weight of the group cache.
        self._weight = 0

    def find_lock(self, key: bytes) -> KeyLock | None:
        """Return the lock of `key`, which is valid until the next call of any other lookup."""
        if key in self._locks:
            lock = self._locks[key]
            if lock is None:
                lock = self._locks[key] = KeyLock(key)
            return lock
        if len(self._locks) == self.key_count:
            return None
        record = self._records.get(KEY_LOCK, key)
        if record is None:
            self._record_miss()
            return None
        lock = _decode_lock(key, record)
        self._cache_lock(key, lock)
        return lock

    def is_holder(self, entry_id: int) -> bool:
        return self.find_held_key(entry_id) is not None

    def find_held_key(self, entry_id: int) -> bytes | None:
        return self._find_holder_key(to_compact_id(entry_id))

    def try_lock(self, key: bytes, compact_id: int) -> KeyLock | None:
        """Make an entry the holder of `key`. If that is locked already, return its lock instead."""
        locks = self._locks
        cached_count = len(locks)
        if cached_count == self.key_count and cached_count < _MAX_CACHED_ITEMS:
            # One lookup both tests and takes the lock.
            lock = locks.setdefault(key, None)
            if len(locks) == cached_count:
                return self.find_lock(key) if lock is None else lock
        elif (lock := self.find_lock(key)) is not None:
            return lock
        else:
            self._cache_lock(key, None)
        self.key_count += 1
        self.holder_count += 1
        self._unsaved_holders.add(compact_id, key)
        return None

    def add_holder(self, key: bytes, entry_id: int) -> None:
        """Make `entry_id` a holder of `key`, even if it has others."""
        compact_id = to_compact_id(entry_id)
        lock = self.try_lock(key, compact_id)
        if lock is not None:
            self._add_lock_holder(lock, entry_id, compact_id)

    def release_range(self, first_id: int, last_id: int) -> list[int]:
        """Release the locks of a range of IDs. Return the entries that now hold them."""
        next_ids: list[int] = []
        ms, first_seq = first_id >> 64, first_id & MAX_ID_PART
        for seq in range(first_seq, first_seq + (last_id - first_id) + 1):
            if self.holder_count == 0:
                break
            self._records.preemption.add_work()
            compact_id = create_compact_id(ms, seq)
            key = self._unsaved_holders.pop(compact_id)
            if key is None:
                key = self._load_holder_key(compact_id)
                if key is None:
                    continue
                self._records.delete(LOCK_HOLDER, pack_id(to_entry_id(compact_id)))
            elif self._locks[key] is None:
                del self._locks[key]
                self.holder_count -= 1
                self.key_count -= 1
                continue
            next_id = self._remove_holder(key)
            if next_id != _NO_ENTRY:
                next_ids.append(next_id)
        return next_ids

    def push_queue(self, lock: KeyLock, packed_id: bytes) -> None:
        lock.tail_ids += packed_id
        lock.tail_position += 1
        lock.is_dirty = True
        if lock.tail_position % DEFERRED_IDS_PER_CHUNK == 0:
            suffix = _get_chunk_suffix(lock, lock.tail_position - 1)
            self._records.put(QUEUE_CHUNK, suffix, lock.tail_ids)
            lock.tail_ids = b""

    def list_locks(self, start_key: bytes, count: int) -> list[KeyLock]:
        """Return up to `count` locks in the order of their keys, from `start_key` on."""
        self.save()
        rows = self._records.scan_from(KEY_LOCK, start_key, count)
        return [_decode_lock(key, record) for key, record in rows]

    def get_queued_id(self, lock: KeyLock, position: i64) -> int:
        """Return the ID at `position`, from `lock.head_position` to before `lock.tail_position`."""
        offset = position % DEFERRED_IDS_PER_CHUNK * ID_BYTES
        if position // DEFERRED_IDS_PER_CHUNK == lock.tail_position // DEFERRED_IDS_PER_CHUNK:
            return unpack_id(lock.tail_ids, offset)
        chunk = self._records.require(QUEUE_CHUNK, _get_chunk_suffix(lock, position))
        return unpack_id(chunk, offset)

    def update_cache_weight(self) -> None:
        weight = 2 * (len(self._locks) + self._unsaved_holders.get_block_count())
        self._records.cache_share.add_weight(weight - self._weight)
        self._weight = weight

    def save(self) -> None:
        for entry_id, key in self._unsaved_holders.iterate_items():
            lock = self.find_lock(key)
            assert lock is not None
            if lock.last_holder_id == _NO_ENTRY:
                lock.last_holder_id = entry_id
            self._records.put(LOCK_HOLDER, pack_id(entry_id), key)
        self._unsaved_holders = HolderMap()
        for key, lock in self._locks.items():
            self._records.preemption.add_work()
            if lock is not None and lock.is_dirty:
                self._records.put(KEY_LOCK, key, lock.encode())
                lock.is_stored, lock.is_dirty = True, False

    def _add_lock_holder(self, lock: KeyLock, entry_id: int, compact_id: int) -> None:
        lock.holder_count += 1
        lock.last_holder_id = entry_id
        lock.is_dirty = True
        self.holder_count += 1
        self._unsaved_holders.add(compact_id, lock.key)

    def _remove_holder(self, key: bytes) -> int:
        """Return the entry to which the lock of `key` passes, or _NO_ENTRY."""
        lock = self.find_lock(key)
        assert lock is not None
        self.holder_count -= 1
        lock.holder_count -= 1
        lock.is_dirty = True
        if lock.holder_count:
            return _NO_ENTRY
        while lock.head_position < lock.tail_position:
            next_id = self._pop_queue(lock)
            compact_id = to_compact_id(next_id)
            # XCLAIM FORCE and XREDRIVE can together put an entry in two queues.
            if self._find_holder_key(compact_id) is None:
                self._add_lock_holder(lock, next_id, compact_id)
                return next_id
        del self._locks[key]
        self.key_count -= 1
        if lock.is_stored:
            self._records.delete(KEY_LOCK, key)
        return _NO_ENTRY

    def _record_miss(self) -> None:
        """Load all locks once the failed lookups have cost as much, which ends those lookups."""
        self._miss_count += 1
        if self.key_count <= min(self._miss_count, _MAX_CACHED_ITEMS // 2):
            self._miss_count = 0
            for key, record in self._records.scan_from(KEY_LOCK, b"", self.key_count):
                if key not in self._locks:
                    self._locks[key] = _decode_lock(key, record)

    def _cache_lock(self, key: bytes, lock: KeyLock | None) -> None:
        if len(self._locks) >= _MAX_CACHED_ITEMS:
            self.save()
            self._locks = {}
        self._locks[key] = lock

    def _find_holder_key(self, compact_id: int) -> bytes | None:
        key = self._unsaved_holders.get(compact_id)
        return self._load_holder_key(compact_id) if key is None else key

    def _load_holder_key(self, compact_id: int) -> bytes | None:
        if self._unsaved_holders.count == self.holder_count:
            return None
        return self._records.get(LOCK_HOLDER, pack_id(to_entry_id(compact_id)))

    def _pop_queue(self, lock: KeyLock) -> int:
        position = lock.head_position
        entry_id = self.get_queued_id(lock, position)
        lock.head_position += 1
        if lock.head_position % DEFERRED_IDS_PER_CHUNK == 0:
            self._records.delete(QUEUE_CHUNK, _get_chunk_suffix(lock, position))
        return entry_id


def _get_chunk_suffix(lock: KeyLock, position: i64) -> bytes:
    return lock.key + pack_u64(position // DEFERRED_IDS_PER_CHUNK)
