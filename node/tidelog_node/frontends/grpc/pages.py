"""Converts the entries of a reply to `Page` messages that fit in gRPC's message limit."""

from collections.abc import Callable, Iterable, Iterator
from io import BytesIO
from itertools import chain, islice, repeat
from struct import iter_unpack, pack
from typing import Any, Final

from tidelog.v1.entries_pb2 import Entry, EntryId, PackedEntries, Page
from tidelog_node.frontends.grpc.columns import PAGE_BYTES, EntryColumns, Paginator
from tidelog_node.protocol.entry_id import ID_BYTES, pack_id, unpack_id
from tidelog_node.protocol.replies import Entries, EntriesByStream, EntryBlock, Reply

# Typed messages are built field by field in Python, so a long page would delay other clients.
_MAX_TYPED_PAGE_ENTRIES: Final = 1000
_MAX_PACKED_PAGE_ENTRIES: Final = 20_000
_FIELD_OVERHEAD_BYTES: Final = 16


def build_multi_stream_pages(reply: Reply, packed: bool) -> Iterator[Page]:
    """Yield the pages of an XREAD or XREADGROUP reply."""
    if isinstance(reply, EntriesByStream):
        for stream, entries in reply.streams:
            yield from build_pages(stream, entries, packed)


def build_pages(stream: bytes, entries: Any, packed: bool) -> Iterator[Page]:
    """Yield the pages of one stream. `entries` is an `Entries` or an empty list."""
    if not entries:
        return
    for page in _paginate_entries(stream, entries, packed):
        page.delivery_token = entries.delivery_token
        yield page


def _paginate_entries(stream: bytes, entries: Entries, packed: bool) -> Iterator[Page]:
    claim_history = (
        None if entries.claim_history is None else chain(entries.claim_history, repeat((0, 0)))
    )
    paginator = Paginator(entries, _MAX_PACKED_PAGE_ENTRIES if packed else _MAX_TYPED_PAGE_ENTRIES)
    while (columns := paginator.read_page()) is not None:
        page = Page(stream=stream)
        histories = [*islice(claim_history, columns.entry_count)] if claim_history else []
        _fill_packed_entries(page.packed, columns, histories)
        is_oversized = columns.entry_count == 1 and columns.estimated_bytes > PAGE_BYTES
        del columns  # Free this copy, which a stalled reader would otherwise retain.
        if not packed:
            yield from _build_typed_pages(stream, page.packed, is_oversized)
        elif is_oversized:
            yield from _split_packed_entry(stream, page.packed)
        else:
            yield page


def count_entries(reply: Reply) -> int:
    """Return the number of entries in an XREAD or XREADGROUP reply."""
    streams: list[tuple[bytes, Any]] = reply.streams if isinstance(reply, EntriesByStream) else []
    return sum(entries.count for _, entries in streams if entries)


def get_last_id(page: Page, default: int) -> int:
    """Return the ID of the last entry in `page`.

    Return `default` if the page has no ID, as in the later parts of a split packed entry.
    """
    if page.entries:
        last_id = page.entries[-1].id
        return last_id.ms << 64 | last_id.seq
    ids = page.packed.ids
    return unpack_id(ids, len(ids) - ID_BYTES) if ids else default


def build_entries(rows: list[tuple[int, bytes]]) -> Entries:
    """Return the entries with the given IDs and bodies."""
    blocks = [
        EntryBlock(pack_id(entry_id), pack("<I", len(body)), body, 0, 1) for entry_id, body in rows
    ]
    return Entries(len(blocks), False, blocks)


def _fill_packed_entries(
    packed: PackedEntries, columns: EntryColumns, claim_history: list[tuple[int, int]]
) -> None:
    packed.ids = columns.ids.getvalue()
    packed.field_counts = columns.field_counts.getvalue()
    packed.sizes = columns.sizes.getvalue()
    packed.data = columns.data.getvalue()
    if claim_history:
        packed.idle_ms.extend([idle_ms for idle_ms, _ in claim_history])
        packed.earlier_deliveries.extend([count for _, count in claim_history])


def _split_packed_entry(stream: bytes, packed: PackedEntries) -> Iterator[Page]:
    """Yield the pages of one packed entry that exceeds PAGE_BYTES."""
    sizes, data = packed.sizes, packed.data
    packed.sizes = packed.data = b""
    yield Page(stream=stream, packed=packed, unfinished=True)
    for name, column in (("sizes", sizes), ("data", data)):
        for offset in range(0, len(column), PAGE_BYTES):
            page = Page(stream=stream, unfinished=True)
            setattr(page.packed, name, column[offset : offset + PAGE_BYTES])
            yield page
    yield Page(stream=stream, packed=PackedEntries())


def _build_typed_pages(stream: bytes, packed: PackedEntries, is_oversized: bool) -> Iterator[Page]:
    page = Page(stream=stream)
    read = BytesIO(packed.data).read
    sizes = iter_unpack("<II", packed.sizes)
    counts = iter_unpack("<I", packed.field_counts)
    for index, (ms, seq) in enumerate(iter_unpack(">QQ", packed.ids)):
        (count,) = next(counts)
        entry = page.entries.add(id=EntryId(ms=ms, seq=seq), deleted=count == 0)
        if packed.idle_ms:
            entry.idle_ms = packed.idle_ms[index]
            entry.earlier_deliveries = packed.earlier_deliveries[index]
        if is_oversized:
            yield from _split_typed_entry(stream, entry, _iterate_fields(read, sizes))
            return
        for _ in range(count):
            name_size, value_size = next(sizes)
            entry.fields.add(name=read(name_size), value=read(value_size))
    yield page


def _iterate_fields(
    read: Callable[[int], bytes], sizes: Iterable[Any]
) -> Iterator[tuple[bytes, bytes]]:
    """mypyc would turn a generator expression into a list, which would copy the whole entry."""
    for name_size, value_size in sizes:
        yield read(name_size), read(value_size)


def _split_typed_entry(
    stream: bytes, entry_header: Entry, fields: Iterable[tuple[bytes, bytes]]
) -> Iterator[Page]:
    """Yield the pages of one oversized entry. `entry_header` has everything but its fields."""
    page = Page(stream=stream)
    part = page.entries.add(
        id=entry_header.id,
        idle_ms=entry_header.idle_ms,
        earlier_deliveries=entry_header.earlier_deliveries,
    )
    remaining_bytes = PAGE_BYTES
    for name, value in fields:
        is_continuation = False
        while name or value or not is_continuation:
            if remaining_bytes <= 0:
                page.unfinished = True
                yield page
                page = Page(stream=stream)
                part, remaining_bytes = page.entries.add(id=entry_header.id), PAGE_BYTES
            max_value_bytes = max(remaining_bytes - len(name), 0)
            part.fields.add(
                name=name[:remaining_bytes],
                value=value[:max_value_bytes],
                continuation=is_continuation,
            )
            size = len(name) + len(value) + _FIELD_OVERHEAD_BYTES
            name, value, is_continuation = name[remaining_bytes:], value[max_value_bytes:], True
            remaining_bytes -= size
    yield page
