"""Encodes replies as RESP2 or RESP3, without I/O.

Small replies are encoded immediately. Large values, long arrays and entry ranges are deferred until
`take_chunk` reaches them, so time and memory are proportional to what the client has read.
"""

from collections import deque
from typing import Final

from librt.strings import BytesWriter, write_u16_le, write_u32_le
from mypy_extensions import i64

from tidelog_node.frontends.error_counts import ERROR_COUNTS
from tidelog_node.frontends.resp.lazy_encoding import (
    CHUNK_BYTES,
    LAZY_ENTRIES_BYTES,
    MIN_SHARED_BYTES,
    PAIR_HEADER,
    PART_BYTES,
    ROW_RANGE_BYTES,
    BytesPart,
    DeferredPart,
    EntriesPart,
    IdRangePart,
    RowsPart,
    write_ids,
    write_integer,
)
from tidelog_node.frontends.resp.memory_budget import SharedBuffers
from tidelog_node.frontends.resp.replies import PushReply, ReplySequence, VerbatimReply
from tidelog_node.protocol.digits import CRLF, DOLLAR, STAR, write_header
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    AppendBatchReply,
    CommandError,
    Double,
    Entries,
    EntriesByStream,
    EntryFields,
    IdRange,
    IdRows,
    Map,
    Pairs,
    Reply,
    SetReply,
    Status,
    StructuredReply,
)
from tidelog_node.protocol.resp3_replies import Resp3Scalar

_MAX_REUSED_BUFFER_BYTES: Final = 8 * 1024
_MAX_INLINE_IDS: Final = 16
# One `add_reply` encodes about this many array items, at any depth, and defers the rest.
_ITEMS_PER_STEP: Final = 4096
# Arrays up to this length are never deferred: a `DeferredPart` would cost more than their items.
_MAX_INLINE_ITEMS: Final = 16
# The estimated memory overhead of an array item.
_ITEM_BYTES: Final = 48

_STATUS_PREFIX: Final = 43
_MAP_PREFIX: Final = 37
_PUSH_PREFIX: Final = 62
_SET_PREFIX: Final = 126


class _ItemsPart(DeferredPart):
    """The items of an array from index `start`. Each item is freed once it is encoded."""

    def __init__(
        self, items: list[Reply], start: i64, is_resp3: bool, is_paired: bool = False
    ) -> None:
        super().__init__(0)
        # True to encode every two items as an array.
        self._is_paired = is_paired
        self._items = items[start:]
        self._items.reverse()
        self._add_sizes(self._items)
        # This part already accounts for the items, so their encoder gets a separate
        # `SharedBuffers`.
        self._encoder = Encoder(SharedBuffers())
        self._encoder.is_resp3 = is_resp3

    def write_chunk(self, writer: BytesWriter) -> bool:
        encoder = self._encoder
        while len(writer) < CHUNK_BYTES:
            while self._items and encoder.get_pending_bytes() < MIN_SHARED_BYTES:
                item = self._items.pop()
                encoder.add_reply([item, self._items.pop()] if self._is_paired else item)
            if encoder.get_pending_bytes() == 0:
                return True
            writer.write(encoder.take_chunk())
        return False

    def get_loaded_buffer(self) -> bytes:
        return self._encoder.loaded_buffer

    def _add_sizes(self, items: list[Reply]) -> None:
        self.private_bytes += len(items) * _ITEM_BYTES
        for item in items:
            if isinstance(item, bytes):
                self.add_buffer(item)
            elif isinstance(item, list):
                self._add_sizes(item)
            elif not isinstance(item, int):
                self._add_object_size(item)

    def _add_object_size(self, item: Reply) -> None:
        if isinstance(item, (Map, Pairs, SetReply, PushReply)):
            self._add_sizes(item.items)
        elif isinstance(item, Entries):
            self.is_lazy = self.is_lazy or item.is_lazy
            self.private_bytes += LAZY_ENTRIES_BYTES if item.is_lazy else PART_BYTES
            for buffer in item.get_buffers():
                self.add_buffer(buffer)
        elif isinstance(item, EntriesByStream):
            self._add_sizes([entries for _, entries in item.streams])
        elif isinstance(item, IdRows):
            self.private_bytes += len(item.ranges) * ROW_RANGE_BYTES
        elif isinstance(item, EntryFields):
            self.add_buffer(item.body)
        elif isinstance(item, StructuredReply):
            self._add_sizes([item.to_generic()])


class Encoder:
    """The output queue of one connection: replies in, chunks of RESP bytes out."""

    def __init__(self, shared_buffers: SharedBuffers) -> None:
        self.is_resp3 = False
        # True while the transport is full. Replies are then kept unencoded if that is smaller.
        self.is_write_paused = False
        # The segment that the first deferred part has loaded from the store.
        self.loaded_buffer = b""
        self._shared_buffers = shared_buffers
        # In the output, the deferred parts precede the contents of `_buffer`.
        self._parts: deque[DeferredPart] = deque()
        self._buffer = BytesWriter()
        self._private_part_bytes: i64 = 0
        self._shared_bytes: i64 = 0
        self._lazy_part_count: i64 = 0
        self._item_count: i64 = 0

    def get_pending_bytes(self) -> i64:
        """Return the approximate memory held by unsent output. It is 0 only if there is none."""
        return self._private_part_bytes + self._shared_bytes + len(self._buffer)

    def get_private_bytes(self) -> i64:
        """Return the portion of `get_pending_bytes` that `SharedBuffers` does not count."""
        return self._private_part_bytes + len(self._buffer)

    def has_lazy_parts(self) -> bool:
        """Return True if `take_chunk` may load entries from the store."""
        return self._lazy_part_count > 0

    def clear(self) -> None:
        while self._private_part_bytes:
            self._remove_first_part()
        self._set_loaded_buffer(b"")
        self._buffer = BytesWriter()

    def take_chunk(self) -> bytes:
        """Remove and return the next output: all of it if small, otherwise about one chunk."""
        if len(self._buffer) > 2 * CHUNK_BYTES:
            self._defer_buffer()
        if self._private_part_bytes == 0:
            return self._take_buffer()
        writer = BytesWriter()
        loaded_buffer = b""
        while self._private_part_bytes:
            part = self._parts[0]
            if len(writer) >= CHUNK_BYTES or not part.write_chunk(writer):
                loaded_buffer = part.get_loaded_buffer()
                break
            self._remove_first_part()
        self._set_loaded_buffer(loaded_buffer)
        if self._private_part_bytes == 0 and len(writer) + len(self._buffer) <= 2 * CHUNK_BYTES:
            writer.write(self._take_buffer())
        return writer.getvalue()

    def add_reply(self, reply: Reply) -> None:
        self._item_count = 0
        self._encode_reply(reply)
        if len(self._buffer) >= 4 * CHUNK_BYTES:
            self._defer_buffer()

    def _encode_reply(self, reply: Reply) -> None:
        writer = self._buffer
        if isinstance(reply, bytes):
            write_header(writer, DOLLAR, len(reply))
            self._add_bytes(reply)
            write_u16_le(self._buffer, CRLF)
        elif isinstance(reply, int):
            write_integer(writer, reply)
        elif isinstance(reply, list):
            self._encode_aggregate(STAR, reply)
        elif isinstance(reply, AppendBatchReply):
            self._encode_items(reply.parts)
        elif isinstance(reply, IdRange):
            if self.is_write_paused and reply.count > _MAX_INLINE_IDS:
                self._defer_part(IdRangePart(reply))
            else:
                write_ids(writer, reply)
        elif isinstance(reply, Status):
            writer.append(_STATUS_PREFIX)
            writer.write(reply.text)
            write_u16_le(writer, CRLF)
        elif reply is None:
            writer.write(b"_\r\n" if self.is_resp3 else b"$-1\r\n")
        elif reply is NULL_ARRAY:
            writer.write(self._get_null_array())
        elif isinstance(reply, Double):
            if self.is_resp3:
                writer.write(b"," + reply.text + b"\r\n")
            else:
                self._encode_reply(reply.text)
        elif isinstance(reply, EntriesByStream):
            self._encode_by_stream(reply)
        elif isinstance(reply, Entries):
            self._encode_entries(reply)
        else:
            self._encode_uncommon_reply(reply)

    def _add_bytes(self, data: bytes) -> None:
        if len(data) < MIN_SHARED_BYTES:
            self._buffer.write(data)
        else:
            self._defer_part(BytesPart(data))

    def _encode_uncommon_reply(self, reply: Reply) -> None:
        writer = self._buffer
        if isinstance(reply, ReplySequence):
            self._encode_items(reply.replies)
        elif isinstance(reply, IdRows):
            write_header(writer, STAR, reply.count)
            rows = RowsPart(reply)
            if reply.count > _MAX_INLINE_ITEMS or not rows.write_chunk(writer):
                self._defer_part(rows)
        elif isinstance(reply, EntryFields):
            self._add_bytes(reply.body)
        elif isinstance(reply, Resp3Scalar) and self.is_resp3:
            self._add_bytes(reply.resp3_encoding)
        elif isinstance(reply, StructuredReply):
            self._encode_reply(reply.to_generic())
        elif isinstance(reply, CommandError):
            ERROR_COUNTS.record_error(reply.text)
            writer.write(b"-" + reply.text.replace(b"\r", b" ").replace(b"\n", b" ") + b"\r\n")
        elif isinstance(reply, Map):
            item_count = len(reply.items)
            write_header(
                writer,
                _MAP_PREFIX if self.is_resp3 else STAR,
                item_count // 2 if self.is_resp3 else item_count,
            )
            self._encode_items(reply.items)
        elif isinstance(reply, PushReply):
            self._encode_aggregate(_PUSH_PREFIX, reply.items)
        elif isinstance(reply, SetReply):
            self._encode_aggregate(_SET_PREFIX, reply.items)
        elif isinstance(reply, Pairs):
            items = reply.items
            if not self.is_resp3:
                self._encode_aggregate(STAR, items)
            elif len(items) <= _ITEMS_PER_STEP:
                pairs: list[Reply] = [items[index : index + 2] for index in range(0, len(items), 2)]
                self._encode_aggregate(STAR, pairs)
            else:
                write_header(writer, STAR, len(items) // 2)
                self._defer_part(_ItemsPart(items, 0, True, is_paired=True))
        elif not isinstance(reply, VerbatimReply):
            raise TypeError(f"{type(reply).__name__} is not a reply")
        elif self.is_resp3:
            self._add_bytes(b"=%d\r\ntxt:%b\r\n" % (len(reply.text) + 4, reply.text))
        else:
            self._encode_reply(reply.text)

    def _encode_items(self, replies: list[Reply]) -> None:
        count: i64 = len(replies)
        for index in range(count):
            self._item_count += 1
            is_step_done = self._item_count > _ITEMS_PER_STEP or len(self._buffer) > CHUNK_BYTES
            if is_step_done and count - index > _MAX_INLINE_ITEMS:
                self._defer_part(_ItemsPart(replies, index, self.is_resp3))
                return
            self._encode_reply(replies[index])

    def _encode_aggregate(self, resp3_prefix: i64, items: list[Reply]) -> None:
        write_header(self._buffer, resp3_prefix if self.is_resp3 else i64(STAR), len(items))
        self._encode_items(items)

    def _encode_by_stream(self, reply: EntriesByStream) -> None:
        write_header(self._buffer, _MAP_PREFIX if self.is_resp3 else STAR, len(reply.streams))
        if len(reply.streams) > _MAX_INLINE_ITEMS:
            if self.is_resp3:
                self._encode_items([item for pair in reply.streams for item in pair])
            else:
                self._encode_items([[key, entries] for key, entries in reply.streams])
            return
        for key, entries in reply.streams:
            if not self.is_resp3:
                write_u32_le(self._buffer, PAIR_HEADER)
            self._encode_reply(key)
            self._encode_reply(entries)

    def _encode_entries(self, entries: Entries) -> None:
        write_header(self._buffer, STAR, entries.count)
        if entries.count:
            part = EntriesPart(entries, self._get_null_array())
            is_small = not part.shared_buffers and part.private_bytes <= MIN_SHARED_BYTES
            if not is_small or not part.write_chunk(self._buffer):
                self._defer_part(part)

    def _get_null_array(self) -> bytes:
        return b"_\r\n" if self.is_resp3 else b"*-1\r\n"

    def _defer_part(self, part: DeferredPart) -> None:
        self._defer_buffer()
        self._append_part(part)

    def _defer_buffer(self) -> None:
        if len(self._buffer):
            self._append_part(BytesPart(self._take_buffer()))

    def _append_part(self, part: DeferredPart) -> None:
        self._parts.append(part)
        self._private_part_bytes += part.private_bytes
        if part.is_lazy:
            self._lazy_part_count += 1
        for buffer in part.shared_buffers:
            self._retain_buffer(buffer)

    def _remove_first_part(self) -> None:
        part = self._parts.popleft()
        self._private_part_bytes -= part.private_bytes
        if part.is_lazy:
            self._lazy_part_count -= 1
        for buffer in part.shared_buffers:
            self._release_buffer(buffer)

    def _set_loaded_buffer(self, buffer: bytes) -> None:
        if len(buffer):
            self._retain_buffer(buffer)
        if len(self.loaded_buffer):
            self._release_buffer(self.loaded_buffer)
        self.loaded_buffer = buffer

    def _retain_buffer(self, buffer: bytes) -> None:
        self._shared_buffers.retain(buffer)
        self._shared_bytes += len(buffer)

    def _release_buffer(self, buffer: bytes) -> None:
        self._shared_buffers.release(buffer)
        self._shared_bytes -= len(buffer)

    def _take_buffer(self) -> bytes:
        data = self._buffer.getvalue()
        if len(data) > _MAX_REUSED_BUFFER_BYTES:
            self._buffer = BytesWriter()
        else:
            self._buffer.truncate(0)
        return data
