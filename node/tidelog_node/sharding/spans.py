"""Operations on sorted lists of `SlotSpan`."""

from tidelog_node.keyspace.slots import SLOT_COUNT, SlotRanges, build_slot_ranges
from tidelog_node.sharding.records import NO_SHARD_ID, SlotSpan


def expand_spans(spans: list[SlotSpan]) -> list[tuple[int, int]]:
    """Return the shard ID and the epoch of each slot."""
    claims = [(NO_SHARD_ID, -1)] * SLOT_COUNT
    for span in spans:
        claims[span.start : span.stop] = [(span.shard_id, span.epoch)] * (span.stop - span.start)
    return claims


def build_spans(claims: list[tuple[int, int]]) -> list[SlotSpan]:
    """The inverse of `expand_spans`."""
    spans: list[SlotSpan] = []
    start = 0
    for stop in range(1, SLOT_COUNT + 1):
        if stop == SLOT_COUNT or claims[stop] != claims[start]:
            shard_id, epoch = claims[start]
            if shard_id != NO_SHARD_ID:
                spans.append(SlotSpan(start, stop, shard_id, epoch))
            start = stop
    return spans


def merge_spans(spans: list[SlotSpan], other_spans: list[SlotSpan]) -> list[SlotSpan]:
    """Return for each slot the claim with the higher epoch."""
    if spans == other_spans:
        return spans
    pairs = zip(expand_spans(spans), expand_spans(other_spans), strict=True)
    return build_spans([other if other[1] > own[1] else own for own, other in pairs])


def find_shard_id(spans: list[SlotSpan], slot: int) -> int:
    for span in spans:
        if span.start <= slot < span.stop:
            return span.shard_id
    return NO_SHARD_ID


def get_slot_ranges(spans: list[SlotSpan]) -> SlotRanges:
    """Return the slots of `spans`, with adjacent ranges joined."""
    slot_ranges: SlotRanges = []
    for span in spans:
        is_adjacent = bool(slot_ranges) and slot_ranges[-1][1] == span.start
        slot_ranges.append((slot_ranges.pop()[0] if is_adjacent else span.start, span.stop))
    return slot_ranges


def get_shard_ranges(spans: list[SlotSpan], shard_id: int) -> SlotRanges:
    return get_slot_ranges([span for span in spans if span.shard_id == shard_id])


def subtract_ranges(slot_ranges: SlotRanges, removed_ranges: SlotRanges) -> SlotRanges:
    return _select_slots(slot_ranges, removed_ranges, 0)


def join_ranges(slot_ranges: SlotRanges, added_ranges: SlotRanges) -> SlotRanges:
    return _select_slots(slot_ranges, added_ranges, 1)


def fill_ranges(table: bytearray, slot_ranges: SlotRanges, value: int) -> None:
    for start, stop in slot_ranges:
        table[start:stop] = bytes([value]) * (stop - start)


def _select_slots(slot_ranges: SlotRanges, other_ranges: SlotRanges, other_flag: int) -> SlotRanges:
    flags = bytearray(SLOT_COUNT)
    fill_ranges(flags, slot_ranges, 1)
    fill_ranges(flags, other_ranges, other_flag)
    return build_slot_ranges([slot for slot, flag in enumerate(flags) if flag])
