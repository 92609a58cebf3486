"""What hashes and sets share: a map from members to short payloads, in one of two encodings.

A small map is inline: a packed map in insertion order, stored in its key's record. A large one is
an `ElementTable`. The encoding changes when an element does, never at a checkpoint, so all replicas
store equal records.
"""

from typing import Final

from librt.strings import BytesWriter, read_u64_le, write_u64_le
from mypy_extensions import i64, u64

from tidelog_node.datatypes.element_table import (
    MAX_PAGE_BYTES,
    PAGE_ELEMENT_COUNT,
    Element,
    ElementTable,
)
from tidelog_node.datatypes.packed_map import (
    append_element,
    find_payload,
    pack_elements,
    replace_element,
    unpack_elements,
    unpack_members,
)
from tidelog_node.format_constants import (
    INLINE_MAP_SHRINK_FACTOR,
    MAX_INLINE_MAP_BYTES,
    MAX_INLINE_MAP_COUNT,
)
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.values import Value
from tidelog_node.storage.byte_ranges import prefetch_bytes

# The element count, the size and the external size precede the inline elements.
_HEADER_BYTES: Final = 24
_DECODED_ELEMENTS_PER_UNIT: Final = 8
_SCANNED_ELEMENTS_PER_UNIT: Final = 128


class ElementMap(Value):
    """The base class of hashes and sets. A command deletes the key of a map that it empties."""

    def __init__(self, keyspace: Keyspace, database: Database, key: bytes, object_id: int) -> None:
        super().__init__(keyspace.cache, database.index, key, object_id)
        self.keyspace = keyspace
        self.database = database
        # It includes elements that have expired and are not yet deleted.
        self.count = 0
        # The size of all members and payloads.
        self.size_bytes = 0
        # The size of the data that payloads refer to.
        self.external_bytes = 0
        # Empty if the elements are in `table`.
        self.packed_elements = b""
        self.table: ElementTable | None = None

    def get_prefix(self) -> bytes:
        return self.database.get_value_prefix(self.object_id)

    def get_length(self) -> int:
        """Return the number of visible elements."""
        return self.count

    def prefetch(self) -> i64:
        return super().prefetch() + prefetch_bytes(self.packed_elements)

    def get_payload(self, member: bytes) -> bytes | None:
        """Return the stored payload, even if it has expired."""
        table = self.table
        if table is not None:
            return table.get(member)
        self.cache.preemption.add_work(self.count // _SCANNED_ELEMENTS_PER_UNIT)
        return find_payload(self.packed_elements, member)

    def has_member(self, member: bytes) -> bool:
        """Return whether `member` is visible."""
        return self.get_payload(member) is not None

    def read_page(self, cursor: int, count: int = PAGE_ELEMENT_COUNT) -> tuple[int, list[Element]]:
        """Like `ElementTable.scan`, for visible elements. An inline map is always one page."""
        table = self.table
        if table is not None:
            return table.scan(cursor, count)
        return 0, self.list_inline_elements()

    def list_inline_elements(self) -> list[Element]:
        """Return the elements of an inline map, even expired ones."""
        elements = unpack_elements(self.packed_elements)
        self.cache.preemption.add_work(len(elements) // _DECODED_ELEMENTS_PER_UNIT)
        return elements

    def list_inline_members(self) -> list[bytes]:
        """Like `list_inline_elements`, without the payloads."""
        self.cache.preemption.add_work(self.count // _DECODED_ELEMENTS_PER_UNIT)
        return unpack_members(self.packed_elements)

    def insert_element(self, member: bytes, payload: bytes) -> None:
        """Add `member`, which must be missing."""
        self.mark_modified()
        self.count += 1
        self.size_bytes += len(member) + len(payload)
        table = self._convert_if_too_large()
        if table is None:
            self._set_packed_elements(append_element(self.packed_elements, member, payload))
        else:
            table.insert(member, payload)
            self._convert_if_small(table)

    def update_element(self, member: bytes, old_payload: bytes, payload: bytes) -> None:
        self.mark_modified()
        self.size_bytes += len(payload) - len(old_payload)
        table = self._convert_if_too_large()
        if table is None:
            self._set_packed_elements(replace_element(self.packed_elements, member, payload))
        else:
            table.update(member, payload)
            self._convert_if_small(table)

    def delete_element(self, member: bytes, payload: bytes) -> None:
        self.mark_modified()
        self.count -= 1
        self.size_bytes -= len(member) + len(payload)
        table = self.table
        if table is None:
            self.packed_elements = replace_element(self.packed_elements, member, None)
        else:
            table.delete(member)
            self._convert_if_small(table)

    def delete_if_empty(self) -> None:
        if self.count == 0:
            self.keyspace.destroy_value(self)

    def get_size_bytes(self) -> int:
        return self.size_bytes + self.external_bytes

    def encode_elements(self) -> bytes:
        writer = BytesWriter()
        write_u64_le(writer, u64(self.count))
        write_u64_le(writer, u64(self.size_bytes))
        write_u64_le(writer, u64(self.external_bytes))
        return writer.getvalue() + self.packed_elements

    def decode_elements(self, data: bytes, offset: i64) -> None:
        """Restore the result of `encode_elements`, which ends `data` and starts at `offset`."""
        self.count = int(read_u64_le(data, offset))
        self.size_bytes = int(read_u64_le(data, offset + 8))
        self.external_bytes = int(read_u64_le(data, offset + 16))
        self.packed_elements = data[offset + _HEADER_BYTES :]
        if self.count and not self.packed_elements:
            self.table = ElementTable(self.cache, self.get_prefix())

    def _set_packed_elements(self, data: bytes) -> None:
        self.cache.dirty_bytes += max(len(data) - len(self.packed_elements), 0)
        self.packed_elements = data

    def _fits_inline(self, factor: int) -> bool:
        """Return whether a map that is `factor` times as large may be inline."""
        return (
            self.count * factor <= MAX_INLINE_MAP_COUNT
            and self.size_bytes * factor <= MAX_INLINE_MAP_BYTES
            and self.external_bytes * factor <= MAX_PAGE_BYTES
        )

    def _convert_if_too_large(self) -> ElementTable | None:
        """Return the table, if the counters require one."""
        if self.table is None and not self._fits_inline(1):
            table = self.table = ElementTable(self.cache, self.get_prefix())
            for member, payload in self.list_inline_elements():
                table.insert(member, payload)
            self.packed_elements = b""
        return self.table

    def _convert_if_small(self, table: ElementTable) -> None:
        if self._fits_inline(INLINE_MAP_SHRINK_FACTOR):
            elements = table.scan(0, MAX_INLINE_MAP_COUNT)[1]
            self.table = None
            self._set_packed_elements(pack_elements(elements))
            for member, _ in elements:
                table.delete(member)
