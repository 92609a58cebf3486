"""The nodes of a pending list's B+ tree, and their record formats.

leaf    range count, ranges
branch  child count, and for each child: node ID, lowest ID, owner mask, range count, oldest ranges
range   first ID, entry count - 1, owner, time, delivery sequence, delivery count, has stored body
"""

from typing import Final, final

from librt.strings import BytesWriter, write_u64_be
from mypy_extensions import i64, u64

from tidelog_node.format_constants import OWNER_MASK_BITS
from tidelog_node.protocol.entry_id import ID_BYTES, MAX_ID_PART, create_id, unpack_id
from tidelog_node.protocol.entry_interval import IdInterval, create_interval, is_id_less
from tidelog_node.streams.groups.packing import RecordReader, write_bytes, write_varint
from tidelog_node.streams.pending_range import REDRIVEN, PendingRange

# A leaf with more entries has long ranges, which are cheaper to process one by one.
_MAX_PACKED_IDS: Final = 1024


def get_owner_bit(owner: int) -> int:
    return 1 << (owner % OWNER_MASK_BITS)


@final
class PendingNode:
    """A tree node. A leaf (height 0) holds ranges and a branch holds nodes, both in ID order.

    The summary (`low_id`, `owner_mask` and `oldest_ranges`) is stored in the parent's record, so a
    search can skip a node without loading it.
    """

    def __init__(self, node_id: int, height: int, is_stored: bool) -> None:
        self.node_id = node_id
        self.height = height
        self.is_stored = is_stored
        self.is_loaded = not is_stored
        self.is_dirty = not is_stored
        self.ranges: list[PendingRange] = []
        self.children: list[PendingNode] = []
        self.low_ms: u64 = 0
        self.low_seq: u64 = 0
        self.owner_mask = 0
        # The oldest range of each tier, sorted by tier.
        self.oldest_ranges: list[PendingRange] = []
        # False after a change. The summary is recomputed only when a search or a save needs it.
        self.is_summarized = is_stored

    @property
    def low_id(self) -> int:
        return create_id(int(self.low_ms), int(self.low_seq))

    def starts_after(self, ids: IdInterval) -> bool:
        return is_id_less(ids.last_ms, ids.last_seq, self.low_ms, self.low_seq)

    def get_width(self) -> int:
        return len(self.children) if self.height else len(self.ranges)

    def mark_dirty(self) -> None:
        self.is_dirty = True
        self.is_summarized = False
        self._update_low_id()

    def _update_low_id(self) -> None:
        if self.ranges:
            first_range = self.ranges[0]
            self.low_ms, self.low_seq = first_range.first_ms, first_range.first_seq
        elif self.children:
            first_child = self.children[0]
            self.low_ms, self.low_seq = first_child.low_ms, first_child.low_seq

    def find_child_index(self, ids: IdInterval) -> i64:
        """Return the index of the last child that starts at or below the first of `ids`, or 0."""
        children, ms, seq = self.children, ids.first_ms, ids.first_seq
        low_index: i64 = 0
        high_index: i64 = len(children)
        # New entries and most acknowledgements are at the end.
        middle_index = high_index - 1
        while high_index - low_index > 1:
            child = children[middle_index]
            if is_id_less(ms, seq, child.low_ms, child.low_seq):
                high_index = middle_index
            else:
                low_index = middle_index
            middle_index = (low_index + high_index) >> 1
        return low_index

    def find_range_index(self, ids: IdInterval) -> i64:
        """Return the index of the first range that does not precede `ids`, or the count."""
        ranges = self.ranges
        low_index: i64 = 0
        high_index: i64 = len(ranges)
        while low_index < high_index:
            middle_index = (low_index + high_index) >> 1
            if ranges[middle_index].precedes(ids):
                low_index = middle_index + 1
            else:
                high_index = middle_index
        return low_index

    def summarize(self) -> None:
        """Recompute `owner_mask` and `oldest_ranges` if they are stale."""
        if self.is_summarized:
            return
        owner_mask = 0
        oldest_by_tier: dict[int, PendingRange] = {}
        previous_owner = -1
        for pending_range in self.ranges:
            if pending_range.owner != previous_owner:
                previous_owner = pending_range.owner
                owner_mask |= get_owner_bit(previous_owner)
            _update_oldest(oldest_by_tier, pending_range)
        for child in self.children:
            child.summarize()
            owner_mask |= child.owner_mask
            for pending_range in child.oldest_ranges:
                _update_oldest(oldest_by_tier, pending_range)
        self.owner_mask = owner_mask
        self.oldest_ranges = [oldest_by_tier[tier] for tier in sorted(oldest_by_tier)]
        self.is_summarized = True

    def encode(self) -> bytes:
        writer = BytesWriter()
        if self.height == 0:
            _write_ranges(writer, self.ranges)
            return writer.getvalue()
        write_varint(writer, len(self.children))
        for child in self.children:
            child.summarize()
            write_varint(writer, child.node_id)
            write_varint(writer, int(child.low_ms))
            write_varint(writer, int(child.low_seq))
            write_bytes(
                writer,
                child.owner_mask.to_bytes((child.owner_mask.bit_length() + 7) // 8, "little"),
            )
            _write_ranges(writer, child.oldest_ranges)
        return writer.getvalue()

    def decode(self, record: bytes) -> None:
        reader = RecordReader(record)
        if self.height == 0:
            self.ranges = _read_ranges(reader)
        else:
            for _ in range(reader.read_varint()):
                child = PendingNode(reader.read_varint(), self.height - 1, True)
                child.low_ms, child.low_seq = u64(reader.read_varint()), u64(reader.read_varint())
                child.owner_mask = int.from_bytes(reader.read_bytes(), "little")
                child.oldest_ranges = _read_ranges(reader)
                self.children.append(child)
        self._update_low_id()
        self.is_loaded = True


class LeafContents:
    """The IDs and owners in a leaf's record, which are cheaper to decode than its ranges."""

    def __init__(self, next_leaf_id: int) -> None:
        # The lowest ID of the next leaf; MAX_ID + 1 after the last leaf.
        self.next_leaf_id = next_leaf_id
        # 0 if the IDs were not packed. The fields below then match no ID, and the caller must
        # process the leaf range by range.
        self.entry_count = 0
        self.first_id = -1
        self.last_id = -1
        self.packed_ids = b""
        self.counts_by_owner: dict[int, int] = {}

    def decode(self, record: bytes) -> None:
        reader = RecordReader(record)
        packed_ids = BytesWriter()
        counts_by_owner: dict[int, int] = {}
        entry_count = 0
        for _ in range(reader.read_varint()):
            ms, seq = reader.read_varint(), reader.read_varint()
            range_length = reader.read_varint() + 1
            owner = reader.read_varint()
            reader.skip_varints(3)
            entry_count += range_length
            has_stored_body = reader.read_varint() == 1
            if (
                has_stored_body
                or entry_count > _MAX_PACKED_IDS
                or (range_length > 1 and seq + range_length > MAX_ID_PART)
            ):
                return
            counts_by_owner[owner] = counts_by_owner.get(owner, 0) + range_length
            for offset in range(range_length):
                write_u64_be(packed_ids, u64(ms))
                write_u64_be(packed_ids, u64(seq + offset))
        self.entry_count = entry_count
        self.packed_ids = packed_ids.getvalue()
        self.first_id = unpack_id(self.packed_ids)
        self.last_id = unpack_id(self.packed_ids, (entry_count - 1) * ID_BYTES)
        self.counts_by_owner = counts_by_owner


def may_contain_owner(leaf_record: bytes, owner: int) -> bool:
    """Return False only if `owner` has no range in `leaf_record`. Nothing is decoded."""
    encoded_owner = BytesWriter()
    write_varint(encoded_owner, owner)
    return encoded_owner.getvalue() in leaf_record


def _update_oldest(oldest_by_tier: dict[int, PendingRange], pending_range: PendingRange) -> None:
    tier = pending_range.get_tier()
    oldest_range = oldest_by_tier.get(tier)
    if oldest_range is None or pending_range.is_older(oldest_range):
        oldest_by_tier[tier] = pending_range


def _write_ranges(writer: BytesWriter, ranges: list[PendingRange]) -> None:
    write_varint(writer, len(ranges))
    for pending_range in ranges:
        write_varint(writer, int(pending_range.first_ms))
        write_varint(writer, int(pending_range.first_seq))
        write_varint(writer, pending_range.get_entry_count() - 1)
        write_varint(writer, pending_range.owner)
        write_varint(writer, pending_range.time_ms - REDRIVEN)
        write_varint(writer, pending_range.delivery_sequence)
        write_varint(writer, pending_range.delivery_count)
        writer.append(1 if pending_range.has_stored_body else 0)


def _read_interval(reader: RecordReader) -> IdInterval:
    ms, seq, extra_count = reader.read_varint(), reader.read_varint(), reader.read_varint()
    if extra_count and seq + extra_count > MAX_ID_PART:
        first_id = create_id(ms, seq)
        return create_interval(first_id, first_id + extra_count)
    return IdInterval(u64(ms), u64(seq), u64(ms), u64(seq + extra_count))


def _read_ranges(reader: RecordReader) -> list[PendingRange]:
    ranges = []
    for _ in range(reader.read_varint()):
        ids = _read_interval(reader)
        owner = reader.read_varint()
        time_ms = reader.read_varint() + REDRIVEN
        delivery_sequence = reader.read_varint()
        delivery_count = reader.read_varint()
        ranges.append(
            PendingRange(
                ids,
                owner,
                time_ms,
                delivery_sequence,
                delivery_count,
                reader.read_varint() == 1,
            )
        )
    return ranges
