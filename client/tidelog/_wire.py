"""Encodes arguments as protobuf messages, and decodes messages into results."""

import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import fields as dataclass_fields
from io import BytesIO
from itertools import accumulate, chain, repeat
from typing import Any, Final, Literal, TypeAlias, TypedDict, TypeVar

from msgspec.structs import astuple

from tidelog.entries import Entry, NackMode, Name
from tidelog.ids import MAX_PART, EntryId, IdLike, coerce_id
from tidelog.records import Deletion, Member, NodeStatus, Policy, Shard, ShardNode
from tidelog.times import BoundLike, resolve_bound, resolve_start
from tidelog.v1 import cluster_pb2, entries_pb2, groups_pb2, streams_pb2

T = TypeVar("T")

References: TypeAlias = Literal["keep", "delete", "acked"]
#: Where a read starts: after an ID, at a time, at the `"beginning"`, or with `"new"` entries.
Start: TypeAlias = Literal["beginning", "new"] | BoundLike
Ids: TypeAlias = IdLike | Entry | Iterable[IdLike | Entry]

_REFERENCES: Final = {
    "keep": entries_pb2.REFERENCES_KEEP,
    "delete": entries_pb2.REFERENCES_DELETE,
    "acked": entries_pb2.REFERENCES_ACKED,
}
_NACK_MODES: Final = {
    "fail": groups_pb2.NACK_MODE_FAIL,
    "silent": groups_pb2.NACK_MODE_SILENT,
    "fatal": groups_pb2.NACK_MODE_FATAL,
}


class TrimOptions(TypedDict, total=False):
    """The keyword arguments that trim a stream."""

    #: Keep the newest `maxlen` entries, or the entries from `min_id` on.
    maxlen: int | None
    min_id: BoundLike | None
    #: A cheaper trim that may keep more entries, never fewer. `limit` caps the entries it removes.
    approximate: bool
    limit: int | None
    references: References


class ReadLimits(TypedDict, total=False):
    """The keyword arguments that limit the size of a read."""

    #: The maximum entries for each stream, entries in total, and approximate bytes in total.
    count: int
    total_count: int
    total_bytes: int


def select_exclusive_option(**options: object) -> dict[str, Any]:
    """Return the options that are not None. Raises ValueError if there is more than one."""
    present_options = {name: value for name, value in options.items() if value is not None}
    if len(present_options) > 1:
        raise ValueError(f"give only one of {' and '.join(present_options)}")
    return present_options


def encode_name(name: Name) -> bytes:
    """Encode `name` with surrogateescape, so that names that are not UTF-8 round-trip."""
    if not isinstance(name, str | bytes):
        raise TypeError(f"a name must be str or bytes, not {type(name).__name__}")
    return name.encode(errors="surrogateescape") if isinstance(name, str) else name


def encode_optional_name(name: Name | None) -> bytes | None:
    return None if name is None else encode_name(name)


def decode_name(name: Name) -> str:
    return encode_name(name).decode(errors="surrogateescape")


def encode_id(value: IdLike, missing_seq: int = 0) -> entries_pb2.EntryId:
    entry_id = coerce_id(value, missing_seq)
    return entries_pb2.EntryId(ms=entry_id.ms, seq=entry_id.seq)


def encode_optional_id(value: IdLike | None, missing_seq: int = 0) -> entries_pb2.EntryId | None:
    return None if value is None else encode_id(value, missing_seq)


def encode_optional_bound(
    value: BoundLike | None, missing_seq: int = 0
) -> entries_pb2.EntryId | None:
    return None if value is None else encode_id(resolve_bound(value, missing_seq))


def to_id_list(ids: Ids) -> list[EntryId]:
    items = [ids] if isinstance(ids, EntryId | str | bytes | Entry) else ids
    return [item.id if isinstance(item, Entry) else coerce_id(item) for item in items]


def encode_ids(ids: Ids) -> list[entries_pb2.EntryId]:
    return [encode_id(entry_id) for entry_id in to_id_list(ids)]


def pack_ids(ids: list[EntryId]) -> bytes:
    return struct.pack(f">{2 * len(ids)}Q", *chain.from_iterable(map(astuple, ids)))


def unpack_ids(packed_ids: bytes) -> Iterable[EntryId]:
    id_parts = struct.unpack(f">{len(packed_ids) // 8}Q", packed_ids)
    return map(EntryId, id_parts[::2], id_parts[1::2])


def decode_id(message: entries_pb2.EntryId | entries_pb2.IdRun) -> EntryId:
    return EntryId(message.ms, message.seq)


def encode_bound(
    included: BoundLike | None, excluded: BoundLike | None, upper: bool
) -> entries_pb2.Bound:
    """Encode a range bound. A time, or an ID without a sequence number, covers a millisecond."""
    if included is not None and excluded is not None:
        raise ValueError(f"give only one of {'end and before' if upper else 'start and after'}")
    if excluded is None:
        return entries_pb2.Bound(id=encode_optional_bound(included, MAX_PART if upper else 0))
    return entries_pb2.Bound(
        id=encode_optional_bound(excluded, 0 if upper else MAX_PART), exclusive=True
    )


def encode_start(start: Start) -> dict[str, Any]:
    if start == "new":
        return {"only_new": True}
    return {} if start == "beginning" else {"after": encode_id(resolve_start(start))}


def _look_up_choice(choices: Mapping[str, T], name: str) -> T:
    if name not in choices:
        raise ValueError(f"{name!r} is not one of {', '.join(map(repr, choices))}")
    return choices[name]


def encode_references(references: References) -> entries_pb2.References.ValueType:
    return _look_up_choice(_REFERENCES, references)


def encode_nack_mode(mode: NackMode) -> groups_pb2.NackMode.ValueType:
    return _look_up_choice(_NACK_MODES, mode)


def encode_trim(
    maxlen: int | None = None,
    min_id: BoundLike | None = None,
    approximate: bool = False,
    limit: int | None = None,
    references: References = "keep",
) -> streams_pb2.Trim | None:
    if not select_exclusive_option(maxlen=maxlen, min_id=min_id):
        return None
    return streams_pb2.Trim(
        **select_exclusive_option(max_length=maxlen, min_id=encode_optional_bound(min_id)),
        approximate=approximate,
        limit=limit,
        references=encode_references(references),
    )


def decode_record(record_type: type[T], message: Any, **values: Any) -> T:
    """Build a dataclass from the fields of `message` with the same names, or from `values`."""
    descriptors = message.DESCRIPTOR.fields_by_name
    for field in dataclass_fields(record_type):  # type: ignore[arg-type]
        if field.name in values:
            continue
        value = getattr(message, field.name)
        if descriptors[field.name].has_presence and not message.HasField(field.name):
            value = None
        elif isinstance(value, entries_pb2.EntryId):
            value = decode_id(value)
        elif isinstance(value, bytes):
            value = decode_name(value)
        values[field.name] = value
    return record_type(**values)


def create_records_decoder(record_type: type[T], field_name: str) -> Callable[[list[Any]], list[T]]:
    """Return a decoder for responses that have a list of records in `field_name`."""
    return lambda responses: [
        decode_record(record_type, row)
        for response in responses
        for row in getattr(response, field_name)
    ]


def decode_policy(responses: list[Any]) -> Policy | None:
    return next(iter(create_records_decoder(Policy, "policies")(responses)), None)


def decode_status(status: cluster_pb2.StatusResponse) -> NodeStatus:
    members = [decode_record(Member, row, endpoints=dict(row.endpoints)) for row in status.members]
    shards = list(map(_decode_shard, status.shards))
    return decode_record(NodeStatus, status, members=members, shards=shards)


def _decode_shard(shard: cluster_pb2.Shard) -> Shard:
    nodes = [decode_record(ShardNode, row, endpoints=dict(row.endpoints)) for row in shard.nodes]
    slot_ranges = [(row.start, row.stop) for row in shard.slot_ranges]
    return decode_record(Shard, shard, nodes=nodes, slot_ranges=slot_ranges)


def get_next_cursor(
    rows: list[Any], requested_count: int, reverse: bool = False
) -> entries_pb2.Bound | None:
    """Return the bound after the last of `rows`, or None if the listing is complete."""
    if len(rows) < requested_count or (rows[-1].id == EntryId(MAX_PART, MAX_PART) and not reverse):
        return None
    return entries_pb2.Bound(id=encode_id(rows[-1].id), exclusive=True)


def create_entry_page_decoder(
    requested_count: int, reverse: bool = False
) -> Callable[[list[Any]], tuple[list[Entry], entries_pb2.Bound | None]]:
    return lambda pages: (
        entries := decode_entries(pages),
        get_next_cursor(entries, requested_count, reverse),
    )


def decode_count(responses: list[streams_pb2.CountResponse]) -> int:
    return responses[0].count


def decode_ids(responses: list[Any]) -> list[EntryId]:
    return [decode_id(entry_id) for response in responses for entry_id in response.ids]


def decode_bool(responses: list[streams_pb2.CountResponse]) -> bool:
    return responses[0].count > 0


def decode_none(responses: list[Any]) -> None:
    return None


def decode_deletions(responses: list[streams_pb2.DeletionsResponse]) -> list[Deletion]:
    return [Deletion(code) for code in responses[0].deletions]


def join_pages(fragments: list[entries_pb2.Page]) -> entries_pb2.Page:
    """Join the fragments of a page whose entry was too large for one message."""
    page = fragments[0]
    if len(fragments) > 1:
        page.packed.sizes = b"".join(fragment.packed.sizes for fragment in fragments)
        page.packed.data = b"".join(fragment.packed.data for fragment in fragments)
    return page


def reassemble_pages(pages: Iterable[entries_pb2.Page]) -> Iterable[entries_pb2.Page]:
    fragments = []
    for page in pages:
        fragments.append(page)
        if not page.unfinished:
            yield join_pages(fragments)
            fragments = []


def decode_columns(page: entries_pb2.Page) -> list[Iterable[Any]]:
    """Return one iterable for each argument of `Entry`.

    The iterables are built-ins, so no Python bytecode runs for each entry or field.
    """
    packed = page.packed
    ids, sizes = packed.ids, packed.sizes
    count = len(ids) // 16
    read = BytesIO(packed.data).read
    strings = tuple(map(read, struct.unpack(f"<{len(sizes) // 4}I", sizes)))
    field_counts = struct.unpack(f"<{count}I", packed.field_counts)
    entry_offsets = list(accumulate(map(int.__add__, field_counts, field_counts), initial=0))
    return [
        repeat(decode_name(page.stream)),
        unpack_ids(ids),
        map(strings.__getitem__, map(slice, entry_offsets, entry_offsets[1:])),
    ]


def decode_entries(pages: Iterable[entries_pb2.Page]) -> list[Entry]:
    entries: list[Entry] = []
    for page in reassemble_pages(pages):
        entries += map(Entry, *decode_columns(page))
    return entries
