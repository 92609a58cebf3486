"""Reads one stream in pages, from the source or, for verification, from the target."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from xxhash import xxh3_128

from tidelog_node.migration.key_reader import (
    CLOCK_TOLERANCE_MS,
    FIRST_PAGE_ROWS,
    PAGE_ROWS,
    KeyReader,
    compute_next_page_rows,
    convert_ttl_to_expiry_ms,
    estimate_size_bytes,
    is_same_expiry,
    read_clock_ms,
)
from tidelog_node.protocol.entry_id import format_id, parse_id

RawEntry = tuple[int, list[bytes]]


def _convert_idle_to_timestamp_ms(idle_ms: int) -> int | None:
    return None if idle_ms < 0 else read_clock_ms() - idle_ms


class GroupPosition(NamedTuple):
    """A group's last delivered ID and read counter."""

    name: bytes
    last_id: bytes
    # -1 if unknown.
    entries_read: int


@dataclass(frozen=True)
class StreamMetadata:
    """A stream's counters, settings, expiry and group positions at one point in time."""

    length: int
    first_id: int
    last_id: int
    entries_added: int
    max_deleted_id: int
    # IDMP-DURATION and IDMP-MAXSIZE. Redis before 8.6 has neither.
    idmp: tuple[int, int] | None
    groups: list[GroupPosition]
    has_expiry: bool
    expiry_ms: int | None = field(compare=False)

    def has_same_expiry(self, other: "StreamMetadata") -> bool:
        return is_same_expiry(self.expiry_ms, other.expiry_ms)

    def is_copy_of(self, source: "StreamMetadata") -> bool:
        comparable = replace(self, idmp=None) if source.idmp is None else self
        return comparable == source and self.has_same_expiry(source)


class PendingRow(NamedTuple):
    """One entry of a group's pending list."""

    id: bytes
    consumer: bytes
    delivery_count: int
    # None for an entry that was released.
    delivered_ms: int | None


class ConsumerRow(NamedTuple):
    """One consumer of a group, with its last seen and last active times."""

    name: bytes
    seen_ms: int | None
    active_ms: int | None


class GroupDigest:
    """A digest of pending entries and consumers, which may be too many to keep in memory.

    Exact fields are hashed. Timestamps are summed, so that they can be compared with a tolerance.
    """

    def __init__(self) -> None:
        self.pending_count = 0
        self._hash = xxh3_128()
        self._timestamp_count = 0
        self._timestamp_sum_ms = 0

    def add_pending(self, rows: list[PendingRow]) -> None:
        self.pending_count += len(rows)
        for row in rows:
            self._add_row(row[:3], row.delivered_ms)

    def add_consumers(self, rows: list[ConsumerRow]) -> None:
        for row in rows:
            self._add_row(row.name, row.seen_ms)
            self._add_row(row.name, row.active_ms)

    def matches(self, other: "GroupDigest") -> bool:
        drift_ms = abs(self._timestamp_sum_ms - other._timestamp_sum_ms)
        is_same_hash = self._hash.digest() == other._hash.digest()
        return is_same_hash and drift_ms <= CLOCK_TOLERANCE_MS * self._timestamp_count

    def _add_row(self, exact_fields: object, timestamp_ms: int | None) -> None:
        self._hash.update(repr((exact_fields, timestamp_ms is None)).encode())
        if timestamp_ms is not None:
            self._timestamp_count += 1
            self._timestamp_sum_ms += timestamp_ms


def _convert_pairs_to_dict(reply: list[Any]) -> dict[bytes, Any]:
    return dict(zip(reply[::2], reply[1::2], strict=True))


class StreamReader(KeyReader):
    """Reads a stream."""

    async def read_metadata(self) -> StreamMetadata:
        """Read the stream's metadata atomically."""
        key = self._key
        replies = await self._connection.call_batched_atomically(
            [("XINFO", "STREAM", key), ("XINFO", "GROUPS", key), ("PTTL", key)]
        )
        stream, groups, ttl_ms = map(self._check_reply, replies)
        info = _convert_pairs_to_dict(stream)
        # Redis 6.2 has no counters. These are the values that later versions give its streams.
        entries_added = info.get(b"entries-added", info[b"length"])
        positions = []
        for group in map(_convert_pairs_to_dict, groups):
            entries_read = group.get(b"entries-read")
            entries_read = -1 if entries_read is None else min(entries_read, entries_added)
            positions.append(
                GroupPosition(group[b"name"], group[b"last-delivered-id"], entries_read)
            )
        idmp = (info[b"idmp-duration"], info[b"idmp-maxsize"]) if b"idmp-maxsize" in info else None
        return StreamMetadata(
            length=info[b"length"],
            first_id=parse_id(info[b"first-entry"][0]) if info[b"length"] else 0,
            last_id=parse_id(info[b"last-generated-id"]),
            entries_added=entries_added,
            max_deleted_id=parse_id(info.get(b"max-deleted-entry-id", b"0")),
            idmp=idmp,
            groups=positions,
            has_expiry=ttl_ms >= 0,
            expiry_ms=convert_ttl_to_expiry_ms(ttl_ms),
        )

    async def read_last_entry_id(self) -> int:
        """Return the ID of the last entry, or 0 if the stream is empty."""
        rows = await self.call_command("XREVRANGE", self._key, "+", "-", "COUNT", 1)
        return parse_id(rows[0][0]) if rows else 0

    async def read_pages(self, first_id: int, last_id: int) -> AsyncIterator[list[RawEntry]]:
        count = FIRST_PAGE_ROWS
        while first_id <= last_id:
            rows = await self.call_command(
                "XRANGE", self._key, format_id(first_id), format_id(last_id), "COUNT", count
            )
            page = [(parse_id(entry_id), fields) for entry_id, fields in rows]
            if page:
                yield page
            if len(page) < count:
                return
            first_id = page[-1][0] + 1
            count = compute_next_page_rows(count, (estimate_size_bytes(row[1]) for row in page))

    async def read_entries(self, first_id: int, last_id: int) -> AsyncIterator[RawEntry]:
        async for page in self.read_pages(first_id, last_id):
            for entry in page:
                yield entry

    async def read_pending(self, group: bytes) -> AsyncIterator[list[PendingRow]]:
        start = b"-"
        while rows := await self.call_command("XPENDING", self._key, group, start, "+", PAGE_ROWS):
            yield [
                PendingRow(row[0], row[1], row[3], _convert_idle_to_timestamp_ms(row[2]))
                for row in rows
            ]
            if len(rows) < PAGE_ROWS:
                return
            start = b"(" + rows[-1][0]

    async def read_consumers(self, group: bytes) -> list[ConsumerRow]:
        return [
            ConsumerRow(
                row[b"name"],
                _convert_idle_to_timestamp_ms(max(row[b"idle"], 0)),
                # Redis before 7.2 reports only one idle time.
                _convert_idle_to_timestamp_ms(row.get(b"inactive", row[b"idle"])),
            )
            for row in map(
                _convert_pairs_to_dict,
                await self.call_command("XINFO", "CONSUMERS", self._key, group),
            )
        ]

    async def compute_group_digest(self, metadata: StreamMetadata) -> GroupDigest:
        digest = GroupDigest()
        for group in metadata.groups:
            async for rows in self.read_pending(group.name):
                digest.add_pending(rows)
            digest.add_consumers(await self.read_consumers(group.name))
        return digest
