"""Extracts a part of an append batch, so that blocked readers can be served between its XADDs."""

from librt.strings import BytesWriter, read_u32_le, write_u32_le
from mypy_extensions import i64, u32

from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.streams.segment import get_body_offset


def get_span_stop(batch: AppendBatch, span_index: i64) -> i64:
    return i64(read_u32_le(batch.span_stops, span_index * 4))


def slice_append_batch(batch: AppendBatch, first_span: i64, start: i64, stop: i64) -> AppendBatch:
    """Return the entries `start` to `stop - 1`. `first_span` is the span that holds `start`."""
    span_keys: list[bytes] = []
    span_stops = BytesWriter()
    span_stop = start
    while span_stop < stop:
        span_index = first_span + len(span_keys)
        span_keys.append(batch.span_keys[span_index])
        span_stop = min(get_span_stop(batch, span_index), stop)
        write_u32_le(span_stops, u32(span_stop - start))
    start_offset = get_body_offset(batch.ends, start)
    ends = BytesWriter()
    for index in range(start, stop):
        write_u32_le(ends, u32(get_body_offset(batch.ends, index + 1) - start_offset))
    bodies = batch.bodies[start_offset : get_body_offset(batch.ends, stop)]
    part = AppendBatch(batch.db, batch.options)
    part.set_columns(span_keys, span_stops.getvalue(), ends.getvalue(), bodies)
    return part
