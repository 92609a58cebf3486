"""The copiers of hashes, sets and sorted sets.

The servers scan in different orders, and a value may not fit in memory. So each page that one
server lists is looked up in the other.
"""

from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, NamedTuple

from tidelog_node.migration.batching import split_by_weight
from tidelog_node.migration.connection import RedisCommand
from tidelog_node.migration.key_reader import (
    FIRST_PAGE_ROWS,
    PAGE_BYTES,
    compute_next_page_rows,
    convert_expiry_to_ttl_ms,
    convert_ttl_to_expiry_ms,
    is_expiring_soon,
    is_same_expiry,
)
from tidelog_node.migration.value_copier import ValueCopier, ValueReader, check_element_size


class Element(NamedTuple):
    """A member of a set, a member and its score, or a field with its value and expiry."""

    member: bytes
    data: bytes = b""
    expiry_ms: int | None = None

    def get_size_bytes(self) -> int:
        return len(self.member) + len(self.data)

    def matches(self, other: "Element | None") -> bool:
        return (
            other is not None
            and self.data == other.data
            and is_same_expiry(self.expiry_ms, other.expiry_ms)
        )


class CollectionCopier(ValueCopier):
    """Writes and deletes only the elements that differ."""

    _scan_command: ClassVar[str]
    # The number of strings for each element in the reply to `_scan_command`.
    _row_length: ClassVar[int]

    async def _repair_content(self, source_length: int, target_length: int | None) -> bool:
        if target_length is None:
            await self._add_missing_elements(has_copy=False)
            return False
        is_same = await self._repair_copied_elements()
        # The source has every element of the copy, so equal lengths imply equal values.
        if is_same and source_length == target_length and not self._has_expiring_elements():
            return True
        return await self._add_missing_elements(has_copy=True) and is_same

    async def _repair_copied_elements(self) -> bool:
        """Update or delete the elements of the copy that differ. Return True if none does."""
        is_same = True
        async for page in self._scan_pages(self._target):
            originals = await self._find_elements(self._source, [row.member for row in page])
            changed: list[Element] = []
            deleted: list[Element] = []
            for element, original in zip(page, originals, strict=True):
                if original is None:
                    deleted.append(element)
                elif not original.matches(element):
                    changed.append(original)
            await self._write_elements(changed)
            if deleted:
                await self._delete_members([element.member for element in deleted])
            is_same = is_same and not changed and _are_all_expiring_soon(deleted)
            self._on_progress(len(page))
        return is_same

    async def _add_missing_elements(self, has_copy: bool) -> bool:
        """Write the elements of the source that the copy lacks. Return True if it lacks none."""
        is_same = True
        async for page in self._scan_pages(self._source):
            missing = page
            if has_copy:
                copies = await self._find_elements(self._target, [row.member for row in page])
                missing = [row for row, copy in zip(page, copies, strict=True) if copy is None]
            await self._write_elements(missing)
            is_same = is_same and _are_all_expiring_soon(missing)
            self._on_progress(len(page))
        return is_same

    async def _scan_pages(self, reader: ValueReader) -> AsyncIterator[list[Element]]:
        """Yield pages that each fit in a request. An element may come more than once."""
        cursor, row_count = b"0", FIRST_PAGE_ROWS
        while True:
            cursor, strings = await reader.call_command(
                self._scan_command, self._key, cursor, "COUNT", row_count
            )
            check_element_size(max(map(len, strings), default=0))
            columns = (strings[index :: self._row_length] for index in range(self._row_length))
            rows = list(map(Element, *columns))
            for batch in split_by_weight(rows, Element.get_size_bytes, PAGE_BYTES):
                if page := await self._complete_elements(reader, batch):
                    yield page
            if cursor == b"0":
                return
            row_count = compute_next_page_rows(row_count, map(Element.get_size_bytes, rows))

    async def _write_elements(self, elements: list[Element]) -> None:
        for batch in split_by_weight(elements, Element.get_size_bytes, PAGE_BYTES):
            check_element_size(max(len(element.data) for element in batch))
            await self._write_batch(batch)
            self.stats.entries_copied += len(batch)

    def _has_expiring_elements(self) -> bool:
        return False

    async def _complete_elements(self, reader: ValueReader, rows: list[Element]) -> list[Element]:
        """Return the elements for the `rows` of a scan."""
        return rows

    @abstractmethod
    async def _find_elements(
        self, reader: ValueReader, members: list[bytes]
    ) -> Sequence[Element | None]:
        """Return the element of each of `members`, or None where it is missing."""

    @abstractmethod
    async def _write_batch(self, elements: list[Element]) -> None: ...

    @abstractmethod
    async def _delete_members(self, members: list[bytes]) -> None: ...


def _are_all_expiring_soon(elements: list[Element]) -> bool:
    """A field that only one server has is no difference if it may have expired in the other."""
    return all(is_expiring_soon(element.expiry_ms) for element in elements)


class SetCopier(CollectionCopier):
    """Copies a set."""

    type_name = "set"
    _scan_command = "SSCAN"
    _row_length = 1

    async def _find_elements(
        self, reader: ValueReader, members: list[bytes]
    ) -> Sequence[Element | None]:
        flags = await reader.call_command("SMISMEMBER", self._key, *members)
        return [
            Element(member) if is_member else None
            for member, is_member in zip(members, flags, strict=True)
        ]

    async def _write_batch(self, elements: list[Element]) -> None:
        await self._writer.write([("SADD", self._key, *(row.member for row in elements))])

    async def _delete_members(self, members: list[bytes]) -> None:
        await self._writer.write([("SREM", self._key, *members)])


class SortedSetCopier(CollectionCopier):
    """Copies a sorted set."""

    type_name = "zset"
    _scan_command = "ZSCAN"
    _row_length = 2

    async def _complete_elements(self, reader: ValueReader, rows: list[Element]) -> list[Element]:
        return [Element(row.member, _normalize_score(row.data)) for row in rows]

    async def _find_elements(
        self, reader: ValueReader, members: list[bytes]
    ) -> Sequence[Element | None]:
        scores = await reader.call_command("ZMSCORE", self._key, *members)
        return [
            None if score is None else Element(member, _normalize_score(score))
            for member, score in zip(members, scores, strict=True)
        ]

    async def _write_batch(self, elements: list[Element]) -> None:
        args = (argument for row in elements for argument in (row.data, row.member))
        await self._writer.write([("ZADD", self._key, *args)])

    async def _delete_members(self, members: list[bytes]) -> None:
        await self._writer.write([("ZREM", self._key, *members)])


def _normalize_score(text: bytes) -> bytes:
    """Versions and encodings of Redis format a score differently. Adding 0 turns -0 into 0."""
    return b"%r" % (float(text) + 0.0)


class HashCopier(CollectionCopier):
    """Copies a hash, with the expiry of each field."""

    type_name = "hash"
    _scan_command = "HSCAN"
    _row_length = 2

    def _has_expiring_elements(self) -> bool:
        return self.stats.first_expiry_ms is not None

    async def _complete_elements(self, reader: ValueReader, rows: list[Element]) -> list[Element]:
        ttls = await reader.read_field_ttls([row.member for row in rows])
        fields = [
            row if ttl_ms == -1 else Element(row.member, row.data, convert_ttl_to_expiry_ms(ttl_ms))
            for row, ttl_ms in zip(rows, ttls, strict=True)
            if ttl_ms != -2
        ]
        expiries = [self.stats.first_expiry_ms, *(field.expiry_ms for field in fields)]
        self.stats.first_expiry_ms = min(filter(None, expiries), default=None)
        return fields

    async def _find_elements(
        self, reader: ValueReader, members: list[bytes]
    ) -> Sequence[Element | None]:
        values = await reader.call_command("HMGET", self._key, *members)
        rows = [Element(*row) for row in zip(members, values, strict=True) if row[1] is not None]
        fields = await self._complete_elements(reader, rows) if rows else []
        return list(map({field.member: field for field in fields}.get, members))

    async def _write_batch(self, elements: list[Element]) -> None:
        rows: list[RedisCommand] = [
            (field, data, -1 if expiry_ms is None else convert_expiry_to_ttl_ms(expiry_ms))
            for field, data, expiry_ms in elements
        ]
        await self._writer.write_fields(rows)

    async def _delete_members(self, members: list[bytes]) -> None:
        await self._writer.write_fields([(field, b"", 0) for field in members])
