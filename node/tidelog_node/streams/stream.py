"""A stream: its entries by ID, and the counters that XINFO STREAM reports.

Ranges of IDs include both ends. A `limit` of 0 is no limit.
"""

from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_u32_le,
    read_u64_le,
    write_u32_le,
    write_u64_be,
    write_u64_le,
)
from mypy_extensions import i64, u32, u64
from xxhash import xxh3_128

from tidelog_node.keyspace.key_records import Database, encode_key_header
from tidelog_node.keyspace.values import Value
from tidelog_node.protocol.entry_id import (
    MAX_ID,
    MAX_ID_PART,
    MAX_PART_U64,
    create_id,
    split_id,
    unpack_id,
)
from tidelog_node.protocol.entry_interval import is_id_less
from tidelog_node.protocol.replies import CommandError, Entries, EntryBlock
from tidelog_node.streams.entry_log import EntryLog
from tidelog_node.streams.producers import ProducerTable
from tidelog_node.streams.reading import EntryCursor, read_entries, read_selected_entries
from tidelog_node.streams.segment import get_body_offset
from tidelog_node.streams.segment_cache import SegmentCache

STREAM_TYPE_NAME: Final = b"stream"
STREAM_TYPE_TAG: Final = 1
# Marks a stream's cached policy as invalid. It is an integer because every append compares it.
NO_POLICY_EPOCH: Final = -1
ID_EXHAUSTED_ERROR: Final = (
    b"ERR The stream has exhausted the last possible ID, unable to add more items"
)

_HEADER_BYTES: Final = 92
_EMPTY_HEADER: Final = bytes(_HEADER_BYTES)
# The approximate memory of a loaded stream, excluding its key and its tail's entries. It is twice
# the size of its objects, which keeps the heap under 256 MB with a million streams.
_STREAM_OVERHEAD_BYTES: Final = 2048


@final
class Stream(Value):
    """Generates entry IDs, and translates operations on IDs to the positions of its `EntryLog`."""

    def __init__(
        self,
        segment_cache: SegmentCache,
        database: Database,
        key: bytes,
        object_id: int,
        saved: bytes,
    ) -> None:
        super().__init__(segment_cache.value_cache, database.index, key, object_id)
        # Records under this prefix are freed with the stream.
        self.prefix = database.get_value_prefix(object_id)
        header = saved or _EMPTY_HEADER
        tail_start = _HEADER_BYTES + i64(read_u32_le(header, 88))
        generation = int(read_u64_le(header, 80))
        entries = EntryLog(segment_cache, self.prefix, generation, saved[tail_start:])
        self.entries = entries
        # The last generated ID, in halves that fit machine words.
        self.last_ms = read_u64_le(header, 0)
        self.last_seq = read_u64_le(header, 8)
        # That ID as one integer, or -1 until `last_id` computes it.
        self._last_id = -1
        self.max_deleted_id = unpack_id(header, 16)
        self.entries_added = int(read_u64_le(header, 32))
        entries.length = i64(read_u64_le(header, 40))
        entries.head = i64(read_u64_le(header, 48))
        entries.tombstone_bytes = i64(read_u64_le(header, 56))
        self.group_count = int(read_u64_le(header, 64))
        self.retention_due_ms = int(read_u64_le(header, 72))
        # The IDMP state; None until the stream first needs it.
        self.producers: ProducerTable | None = None
        if tail_start > _HEADER_BYTES:
            saved_producers = saved[_HEADER_BYTES:tail_start]
            self.producers = ProducerTable(self.cache.records, self.prefix, saved_producers)
        # The cached retention policy of this key, and the policy epoch of that lookup. Not saved.
        self.policy: object = None
        self.policy_epoch = NO_POLICY_EPOCH

    def prefetch(self) -> i64:
        return super().prefetch() + self.group_count + self.entries.length

    @property
    def length(self) -> i64:
        return self.entries.length

    @property
    def last_id(self) -> int:
        """The last generated ID, even if its entry was deleted."""
        if self._last_id == -1:
            self._last_id = create_id(int(self.last_ms), int(self.last_seq))
        return self._last_id

    def get_first_id(self) -> int:
        """Return the ID of the first entry; 0 if there is none."""
        return self.entries.get_first_id()

    def get_last_entry_id(self) -> int:
        """Return the ID of the last entry; 0 if there is none."""
        return self.entries.get_id(self.entries.get_last_position()) if self.length else 0

    def find_next_id(self, first_id: int) -> int:
        """Return the lowest entry ID that is at least `first_id`; -1 if there is none."""
        stop = self.entries.segments.stop
        position = self.entries.get_tombstones().find_next_live(self._find_position(first_id), stop)
        return self.entries.get_id(position) if position < stop else -1

    def contains(self, entry_id: int) -> bool:
        return self.find_entry(entry_id) >= 0

    def get_body(self, entry_id: int) -> bytes | None:
        position = self.find_entry(entry_id)
        if position < 0:
            return None
        return self.entries.segments.get_segment(position).get_bodies(position, position + 1)

    def count_range(self, first_id: int, last_id: int, limit: int = 0) -> int:
        cursor = self.open_cursor(first_id, last_id, limit, False)
        return cursor.tombstones.count_live(cursor.start, cursor.stop)

    def read_range(
        self, first_id: int, last_id: int, limit: int = 0, reverse: bool = False
    ) -> Entries:
        cursor = self.open_cursor(first_id, last_id, limit, reverse)
        self.cache.preemption.add_work(5)
        return read_entries(self.cache, self.entries.segments, self.entries.head, cursor)

    def get_id_ranges(self, first_id: int, last_id: int, limit: int = 0) -> list[tuple[int, int]]:
        """Return the IDs of a range, as the bounds of each maximal range of consecutive IDs."""
        cursor = self.open_cursor(first_id, last_id, limit, False)
        id_ranges: list[tuple[int, int]] = []
        for start, stop, start_id in self.entries.segments.get_id_ranges(cursor.start, cursor.stop):
            for low, high in cursor.tombstones.get_live_spans(start, min(stop, cursor.stop)):
                self.cache.preemption.add_work()
                low_id = start_id + int(low - start)
                if id_ranges and id_ranges[-1][1] + 1 == low_id:
                    low_id = id_ranges.pop()[0]
                id_ranges.append((low_id, start_id + int(high - 1 - start)))
        return id_ranges

    def get_packed_ids(self, first_id: int, last_id: int, limit: int) -> bytes:
        """Return the IDs of up to `limit` entries of a range, each encoded as by `pack_id`."""
        cursor = self.open_cursor(first_id, last_id, limit, False)
        chunks: list[bytes] = []
        while (block := self.read_next_block(cursor)) is not None:
            chunks.append(block.ids[block.start * 16 : block.stop * 16])
        return b"".join(chunks)

    def read_next_block(self, cursor: EntryCursor) -> EntryBlock | None:
        """Advance a cursor from `open_cursor`. Block boundaries can differ between replicas."""
        position = cursor.seek_next_live()
        if position < 0:
            return None
        self.cache.preemption.add_work(2)
        return cursor.read_block(self.entries.segments.get_segment(position))

    def read_by_ids(self, entry_ids: list[int]) -> Entries:
        """Return the entries in the order of `entry_ids`. A missing one has an empty body."""
        positions = [int(self.find_entry(entry_id)) for entry_id in entry_ids]
        return self._read_selection(positions, entry_ids)

    def read_by_positions(self, positions: list[int]) -> Entries:
        """Return the live entries at `positions`, in that order."""
        return self._read_selection(positions, [])

    def generate_id(self, now_ms: int) -> int:
        """Return the ID for an entry that is appended at the Unix time `now_ms`."""
        last_id = self.last_id
        if last_id == MAX_ID:
            raise CommandError(ID_EXHAUSTED_ERROR)
        return max(create_id(now_ms, 0), last_id + 1)

    def append(self, entry_id: int, body: bytes) -> None:
        """Add an entry whose ID exceeds `last_id`. Then call `StreamAppender.notify_appended`."""
        self._assign_last_id(entry_id)
        self.entries.segments.add_entry(self.last_ms, self.last_seq, body)
        self._record_append(1)

    def append_batch(self, now_ms: u64, bodies: bytes, ends: bytes, start: i64, stop: i64) -> bool:
        """Add bodies under new IDs of one millisecond. Return False if it has too few IDs left."""
        if now_ms > self.last_ms:
            self.last_ms = now_ms
            seq: u64 = 0
        elif self.last_seq <= MAX_PART_U64 - u64(stop - start):
            seq = self.last_seq + 1
        else:
            return False
        self.last_seq = seq + u64(stop - start - 1)
        self._last_id = -1
        self.entries.segments.add_batch(self.last_ms, seq, bodies, ends, start, stop)
        self._record_append(stop - start)
        return True

    def delete_entry(self, entry_id: int) -> bool:
        """Delete one entry as XDEL does, and return whether it existed."""
        position = self.find_entry(entry_id)
        if position < 0:
            return False
        self._remove_positions(position, position + 1)
        self.max_deleted_id = max(self.max_deleted_id, entry_id)
        return True

    def remove_range(self, first_id: int, last_id: int, limit: int = 0) -> int:
        """Trim a range, oldest first, and return its entry count. `max_deleted_id` is unchanged."""
        cursor = self.open_cursor(first_id, last_id, limit, False)
        return self._remove_positions(cursor.start, cursor.stop)

    def remove_oldest(self, count: int) -> int:
        if count <= 0:
            return 0
        return self._remove_positions(self.entries.head, self.entries.skip_oldest(count))

    def set_last_id(self, entry_id: int) -> None:
        """`entry_id` may be lower than `last_id`, but not lower than the ID of a live entry."""
        if entry_id < self.last_id:
            self.entries.truncate_deleted_tail()
        self._assign_last_id(entry_id)
        self.mark_dirty()

    def get_or_create_producers(self) -> ProducerTable:
        """Return the IDMP state for a command that may change it."""
        if self.producers is None:
            self.producers = ProducerTable(self.cache.records, self.prefix, b"")
        self.mark_dirty()
        return self.producers

    def encode_header(self) -> bytes:
        """Return the stream's counters, which are equal on all replicas."""
        saved_producers = b"" if self.producers is None else self.producers.encode_header()
        deleted_ms, deleted_seq = split_id(self.max_deleted_id)
        out = BytesWriter()
        write_u64_le(out, self.last_ms)
        write_u64_le(out, self.last_seq)
        write_u64_be(out, deleted_ms)
        write_u64_be(out, deleted_seq)
        write_u64_le(out, u64(self.entries_added & MAX_ID_PART))
        write_u64_le(out, u64(self.entries.length))
        write_u64_le(out, u64(self.entries.head))
        write_u64_le(out, u64(self.entries.tombstone_bytes))
        write_u64_le(out, u64(self.group_count))
        write_u64_le(out, u64(self.retention_due_ms))
        write_u64_le(out, u64(self.entries.generation))
        write_u32_le(out, u32(len(saved_producers)))
        out.write(saved_producers)
        return out.getvalue()

    def get_type_tag(self) -> int:
        return STREAM_TYPE_TAG

    def get_type_name(self) -> bytes:
        return STREAM_TYPE_NAME

    def get_size_bytes(self) -> int:
        return self.entries.get_size_bytes()

    def estimate_cached_bytes(self) -> i64:
        return _STREAM_OVERHEAD_BYTES + self.record_bytes

    def save(self) -> bytes:
        return self.encode_header() + self.entries.save()

    def get_digest_content(self, record: bytes) -> bytes:
        """Hash the live entries, because segment boundaries differ between replicas."""
        id_hasher, body_hasher = xxh3_128(), xxh3_128()
        entries = self.read_range(0, MAX_ID)
        while (block := entries.read_block()) is not None:
            id_hasher.update(block.ids[block.start * 16 : block.stop * 16])
            start = get_body_offset(block.ends, block.start)
            body_hasher.update(block.bodies[start : get_body_offset(block.ends, block.stop)])
        headers = encode_key_header(self) + self.encode_header()
        return headers + id_hasher.digest() + body_hasher.digest()

    def _read_selection(self, positions: list[int], entry_ids: list[int]) -> Entries:
        entries = self.entries
        return read_selected_entries(
            self.cache,
            entries.segments,
            entries.head,
            entries.get_tombstones(),
            entry_ids,
            positions,
        )

    def _assign_last_id(self, entry_id: int) -> None:
        self.last_ms, self.last_seq = split_id(entry_id)
        self._last_id = entry_id

    def _record_append(self, count: i64) -> None:
        self.entries.length += count
        self.entries_added += int(count)
        self.mark_modified()

    def _remove_positions(self, start: i64, stop: i64) -> i64:
        count = self.entries.remove(start, stop)
        if count:
            self.mark_modified()
        return count

    def _find_position(self, entry_id: int) -> i64:
        """Return a position that separates the live entries below `entry_id` from the others."""
        if entry_id > MAX_ID:
            return self.entries.segments.stop
        ms, seq = split_id(entry_id)
        return self._seek_id(ms, seq)

    def _seek_id(self, ms: u64, seq: u64) -> i64:
        self.cache.preemption.add_work()
        entries = self.entries
        if (ms == 0 and seq == 0) or entries.length == 0:
            return entries.head
        if is_id_less(self.last_ms, self.last_seq, ms, seq):
            return entries.segments.stop
        return entries.segments.find_position(ms, seq, entries.head)

    def find_entry(self, entry_id: int) -> i64:
        """Return the position of the live entry `entry_id`; -1 if there is none."""
        ms, seq = split_id(entry_id)
        position = self._seek_id(ms, seq)
        entries = self.entries
        if position == entries.segments.stop or entries.get_tombstones().is_deleted(position):
            return -1
        has_id = entries.segments.get_segment(position).has_id(position, ms, seq)
        return position if has_id else i64(-1)

    def open_cursor(self, first_id: int, last_id: int, limit: int, reverse: bool) -> EntryCursor:
        tombstones = self.entries.get_tombstones()
        start = self._find_position(first_id)
        stop = self.entries.segments.stop
        if last_id != MAX_ID:
            stop = max(start, self._find_position(last_id + 1))
        if 0 < limit < stop - start:
            if reverse:
                start = tombstones.skip_backward(start, stop, limit)
            else:
                stop = tombstones.skip_forward(start, stop, limit)
        self.cache.preemption.add_work(tombstones.estimate_work(start, stop))
        return EntryCursor(tombstones, start, stop, reverse)
