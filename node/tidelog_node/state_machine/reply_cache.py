"""Serializes the replies of a session's batch, identically on all replicas.

The record is MessagePack. None, integers and bytes are stored natively, and any other reply as an
array that starts with its kind.
"""

from typing import Any, Final

import msgspec
from librt.strings import BytesWriter, read_u32_le, write_u32_le
from mypy_extensions import i64, u32

from tidelog_node.format_constants import (
    CACHED_STRING_OVERHEAD_BYTES,
    MAX_CACHED_ENTRY_BYTES,
    MAX_CACHED_STRING_BYTES,
    MAX_OVERSIZED_REPLIES,
)
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_id import ID_BYTES
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    OK,
    AppendBatchReply,
    CommandError,
    Entries,
    EntriesByStream,
    EntryBlock,
    EntryFields,
    IdRange,
    Map,
    Reply,
    Status,
    StructuredEntriesReply,
    StructuredReply,
)
from tidelog_node.versions import VERSION_2

# Reply kinds. They are stored, so a number must never be reused.
_LIST: Final = 0
_ID_RANGE: Final = 1
_APPEND_BATCH: Final = 2
_STATUS: Final = 3
_ERROR: Final = 4
_NULL_ARRAY: Final = 5
_MAP: Final = 6
_BY_STREAM: Final = 7
_FIELDS: Final = 8
_ENTRIES: Final = 9

REPLY_TOO_LARGE: Final = b"UNCERTAIN this command took effect, but its reply was too large to keep"


class _BufferedEntries(Entries):
    """Entries that the cache can read ahead without consuming them."""

    def __init__(self, source: Entries) -> None:
        super().__init__(source.count, source.is_reversed, [])
        self.claim_history = source.claim_history
        self.delivery_token = source.delivery_token
        self.is_lazy = source.is_lazy
        self._source = source

    def prefetch_block(self) -> EntryBlock | None:
        block = self._source.read_block()
        if block is not None:
            self._blocks.append(block)
        return block

    def read_block(self) -> EntryBlock | None:
        block = super().read_block()
        return self._source.read_block() if block is None else block


class ReplyCacheWriter:
    """Builds the record of one batch. A reply beyond the size limits is stored as an error."""

    def __init__(self, preemption: Preemption, cluster_version: int) -> None:
        self._preemption = preemption
        self._has_limits = cluster_version >= VERSION_2
        self._records: list[object] = []
        self._remaining_entry_bytes = MAX_CACHED_ENTRY_BYTES
        self._string_bytes = 0
        self._oversized_count = 0

    def add_reply(self, reply: Reply) -> Reply:
        """Store `reply`, and return the reply to use instead, since copying consumes entries."""
        entry_bytes, string_bytes = self._remaining_entry_bytes, self._string_bytes
        holder = [reply]
        flat = self._flatten_reply(holder, 0)
        if self._remaining_entry_bytes < 0 or self._string_bytes > MAX_CACHED_STRING_BYTES:
            self._oversized_count += 1
            is_exhausted = self._has_limits and self._oversized_count >= MAX_OVERSIZED_REPLIES
            self._remaining_entry_bytes = 0 if is_exhausted else entry_bytes
            self._string_bytes = string_bytes
            flat = [_ERROR, REPLY_TOO_LARGE]
        self._records.append(flat)
        return holder[0]

    def encode(self) -> bytes:
        return msgspec.msgpack.encode(self._records)

    def _flatten_reply(self, holder: list[Reply], index: int) -> object:
        """Return the stored form of `holder[index]`, replacing any entries that it consumes."""
        self._preemption.add_work()
        reply = holder[index]
        if self._has_limits and isinstance(reply, bytes):
            self._string_bytes += len(reply) + CACHED_STRING_OVERHEAD_BYTES
        if isinstance(reply, IdRange):
            return (_ID_RANGE, reply.ms, reply.seq, reply.count)
        if reply is None or isinstance(reply, (int, bytes)):
            return reply
        if isinstance(reply, AppendBatchReply):
            return self._flatten_all(_APPEND_BATCH, reply.parts)
        if isinstance(reply, list):
            return self._flatten_all(_LIST, reply)
        if isinstance(reply, Map):
            return self._flatten_all(_MAP, reply.items)
        if isinstance(reply, EntriesByStream):
            keys = [key for key, _ in reply.streams]
            stream_replies = [entries for _, entries in reply.streams]
            flat = self._flatten_all(_LIST, stream_replies)
            reply.streams = list(zip(keys, stream_replies, strict=True))
            return (_BY_STREAM, keys, flat)
        if isinstance(reply, Entries):
            buffered = reply if isinstance(reply, _BufferedEntries) else _BufferedEntries(reply)
            holder[index] = buffered
            return self._flatten_entries(buffered)
        if isinstance(reply, StructuredReply):
            if isinstance(reply, StructuredEntriesReply):
                reply.entries = _BufferedEntries(reply.entries)
            return self._flatten_reply([reply.to_generic()], 0)
        if isinstance(reply, EntryFields):
            self._remaining_entry_bytes -= len(reply.body)
            return (_FIELDS, reply.body)
        if isinstance(reply, Status):
            return (_STATUS, reply.text)
        if isinstance(reply, CommandError):
            return (_ERROR, reply.text)
        assert reply is NULL_ARRAY, f"cannot cache a reply of type {type(reply).__name__}"
        return (_NULL_ARRAY,)

    def _flatten_all(self, kind: int, replies: list[Reply]) -> object:
        return (kind, [self._flatten_reply(replies, index) for index in range(len(replies))])

    def _flatten_entries(self, entries: _BufferedEntries) -> object:
        """Join the blocks into one, because block boundaries can differ between replicas."""
        assert not entries.is_reversed, "no write replies newest first"
        if entries.count * ID_BYTES > self._remaining_entry_bytes:
            self._remaining_entry_bytes = -1
            return None
        ids = BytesWriter()
        ends = BytesWriter()
        bodies = BytesWriter()
        while self._remaining_entry_bytes >= 0 and (block := entries.prefetch_block()) is not None:
            start_offset = _get_body_end(block, block.start - 1)
            for position in range(block.start, block.stop):
                write_u32_le(ends, u32(len(bodies) + _get_body_end(block, position) - start_offset))
            ids.write(block.ids[block.start * ID_BYTES : block.stop * ID_BYTES])
            end_offset = _get_body_end(block, block.stop - 1)
            bodies.write(block.bodies[start_offset:end_offset])
            size = end_offset - start_offset + (block.stop - block.start) * ID_BYTES
            self._remaining_entry_bytes -= size
            self._preemption.add_work(1 + size // 512)
        flat = (_ENTRIES, ids.getvalue(), ends.getvalue(), bodies.getvalue(), entries.claim_history)
        # Cluster version 1 has no tokens, and its records must not change.
        return (*flat, entries.delivery_token) if entries.delivery_token else flat


def _get_body_end(block: EntryBlock, position: i64) -> i64:
    return 0 if position < 0 else i64(read_u32_le(block.ends, position * 4))


def decode_cached_replies(record: bytes) -> list[Reply]:
    return [_decode_reply(flat) for flat in msgspec.msgpack.decode(record)]


def _decode_reply(flat: Any) -> Reply:
    if not isinstance(flat, list):
        scalar: Reply = flat
        return scalar
    kind = flat[0]
    if kind == _ID_RANGE:
        return IdRange(flat[1], flat[2], flat[3])
    if kind == _STATUS:
        return OK if flat[1] == OK.text else Status(flat[1])
    if kind == _ERROR:
        return CommandError(flat[1])
    if kind == _NULL_ARRAY:
        return NULL_ARRAY
    if kind == _FIELDS:
        return EntryFields(flat[1])
    if kind == _BY_STREAM:
        return EntriesByStream(
            list(zip(flat[1], [_decode_reply(item) for item in flat[2][1]], strict=True))
        )
    if kind == _ENTRIES:
        entries = _decode_entries(flat[1], flat[2], flat[3], flat[4])
        entries.delivery_token = flat[5] if len(flat) > 5 else 0
        return entries
    items = [_decode_reply(item) for item in flat[1]]
    if kind == _APPEND_BATCH:
        return AppendBatchReply(items)
    return Map(items) if kind == _MAP else items


def _decode_entries(ids: bytes, ends: bytes, bodies: bytes, history: Any) -> Entries:
    count = len(ids) // ID_BYTES
    entries = Entries(count, False, [EntryBlock(ids, ends, bodies, 0, count)] if count else [])
    if history is not None:
        entries.claim_history = [(idle_ms, delivery_count) for idle_ms, delivery_count in history]
    return entries
