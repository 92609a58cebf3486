"""The copiers of strings and lists, which are read by index.

A pass stops at the length that it read first, so it ends even if the source keeps growing.
"""

from tidelog_node.format_constants import MAX_STRING_BYTES
from tidelog_node.limits import MIB
from tidelog_node.migration.batching import split_by_weight
from tidelog_node.migration.connection import KeyRejectedError
from tidelog_node.migration.key_reader import (
    FIRST_PAGE_ROWS,
    PAGE_BYTES,
    compute_next_page_rows,
)
from tidelog_node.migration.value_copier import ValueCopier, check_element_size

# In progress reports and batch sizes, this much of a string counts as one entry.
STRING_BYTES_PER_ENTRY = 1024
_STRING_PAGE_BYTES = MIB


class StringCopier(ValueCopier):
    """Rewrites the pages of a string that differ."""

    type_name = "string"

    async def _repair_content(self, source_length: int, target_length: int | None) -> bool:
        key = self._key
        if source_length > MAX_STRING_BYTES:
            raise KeyRejectedError(f"it is over Tidelog's limit of {MAX_STRING_BYTES // MIB} MiB")
        # Only SET can create an empty string or shorten one.
        needs_set = target_length is None or target_length > source_length
        is_same = not needs_set
        for offset in range(0, max(source_length, 1), _STRING_PAGE_BYTES):
            command = ("GETRANGE", key, offset, offset + _STRING_PAGE_BYTES - 1)
            page = await self._source.call_command(*command)
            if needs_set or page != await self._target.call_command(*command):
                is_same = False
                is_whole = offset == 0 and (needs_set or source_length <= _STRING_PAGE_BYTES)
                await self._writer.write(
                    [("SET", key, page, "KEEPTTL") if is_whole else ("SETRANGE", key, offset, page)]
                )
                self.stats.entries_copied = 1
            self._on_progress(len(page) // STRING_BYTES_PER_ENTRY)
        return is_same


class ListCopier(ValueCopier):
    """Keeps the elements before the first difference, and replaces the others."""

    type_name = "list"

    async def _repair_content(self, source_length: int, target_length: int | None) -> bool:
        target_length = target_length or 0
        is_same = source_length == target_length
        index, row_count = 0, FIRST_PAGE_ROWS
        while index < source_length:
            command = ("LRANGE", self._key, index, min(index + row_count, source_length) - 1)
            page = await self._source.call_command(*command)
            if not page:
                return False
            copied_page = await self._target.call_command(*command) if index < target_length else []
            if page != copied_page:
                is_same = False
                equal_count = _count_equal_prefix(page, copied_page)
                if index + equal_count < target_length:
                    target_length = index + equal_count
                    await self._truncate_copy(target_length)
                await self._append_elements(page[equal_count:])
            index += len(page)
            row_count = compute_next_page_rows(row_count, map(len, page))
            self._on_progress(len(page))
        if target_length > source_length:
            await self._truncate_copy(source_length)
        return is_same

    async def _truncate_copy(self, length: int) -> None:
        await self._writer.write(
            [("LTRIM", self._key, 0, length - 1) if length else ("DEL", self._key)]
        )

    async def _append_elements(self, elements: list[bytes]) -> None:
        for batch in split_by_weight(elements, len, PAGE_BYTES):
            check_element_size(max(map(len, batch)))
            await self._writer.write([("RPUSH", self._key, *batch)])
            self.stats.entries_copied += len(batch)


def _count_equal_prefix(elements: list[bytes], other_elements: list[bytes]) -> int:
    for index, (element, other_element) in enumerate(zip(elements, other_elements, strict=False)):
        if element != other_element:
            return index
    return min(len(elements), len(other_elements))
