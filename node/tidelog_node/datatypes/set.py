"""The set type: an `ElementMap` whose payloads are empty."""

import re
from typing import Final, final

from tidelog_node.datatypes.element_map import ElementMap
from tidelog_node.datatypes.element_table import PAGE_ELEMENT_COUNT, Element
from tidelog_node.datatypes.packed_map import pack_elements
from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.value_types import ValueType
from tidelog_node.keyspace.values import Value
from tidelog_node.protocol.arguments import is_int64
from tidelog_node.protocol.digits import ZERO

_TYPE_NAME: Final = b"set"
_TYPE_TAG: Final = 11
_INTEGER: Final = re.compile(rb"0|-?[1-9]\d{0,18}")


@final
class SetValue(ElementMap):
    """A set. As in Redis, a small one is in numeric order while it has only ever held integers."""

    def __init__(self, keyspace: Keyspace, database: Database, key: bytes, object_id: int) -> None:
        super().__init__(keyspace, database, key, object_id)
        self.is_integer_set = True
        # Sorting waits until the order is observed or stored.
        self._needs_sorting = False

    def add_member(self, member: bytes) -> bool:
        """Return whether `member` is new."""
        if self.get_payload(member) is not None:
            return False
        if self.is_integer_set:
            if is_integer(member):
                self._needs_sorting = True
            else:
                self._sort_integers()
                self.is_integer_set = False
        self.insert_element(member, b"")
        if self.table is not None:
            self.is_integer_set = self._needs_sorting = False
        return True

    def remove_member(self, member: bytes) -> bool:
        """Return whether `member` existed."""
        if self.get_payload(member) is None:
            return False
        self.delete_element(member, b"")
        return True

    def read_page(self, cursor: int, count: int = PAGE_ELEMENT_COUNT) -> tuple[int, list[Element]]:
        self._sort_integers()
        return super().read_page(cursor, count)

    def export_batch(self, cursor: int) -> tuple[int, list[bytes]]:
        """Return the next cursor and a bounded batch of members. Cursor 0 starts and ends."""
        if self.table is None:
            self._sort_integers()
            return 0, self.list_inline_members()
        cursor, elements = self.read_page(cursor)
        return cursor, [member for member, _ in elements]

    def import_batch(self, members: list[bytes]) -> int:
        """Add `members`, and return how many are new."""
        added_count = 0
        for member in members:
            self.cache.preemption.add_work()
            added_count += self.add_member(member)
        return added_count

    def get_type_tag(self) -> int:
        return _TYPE_TAG

    def get_type_name(self) -> bytes:
        return _TYPE_NAME

    def save(self) -> bytes:
        self._sort_integers()
        return (b"\1" if self.is_integer_set else b"\0") + self.encode_elements()

    def _sort_integers(self) -> None:
        if self._needs_sorting:
            members = sorted(self.list_inline_members(), key=int)
            self.packed_elements = pack_elements([(member, b"") for member in members])
            self._needs_sorting = False


class SetType(ValueType):
    """Decodes sets, and frees the records of large ones."""

    def __init__(self, keyspace: Keyspace) -> None:
        super().__init__(_TYPE_NAME, [_TYPE_TAG])
        self._keyspace = keyspace

    def decode(
        self, database: Database, key: bytes, object_id: int, tag: int, payload: bytes
    ) -> Value:
        value = SetValue(self._keyspace, database, key, object_id)
        value.is_integer_set = payload[0] == 1
        value.decode_elements(payload, 1)
        return value

    def handle_delete(self, value: Value) -> None:
        assert isinstance(value, SetValue)
        if value.table is not None:
            self._keyspace.records.drop_prefix(value.get_prefix())


def create_set(keyspace: Keyspace, db: int, key: bytes) -> SetValue:
    """Replace any value of `key` with an empty set, to which the caller must add a member."""
    value = SetValue(keyspace, keyspace.get_database(db), key, keyspace.execution.allocate_id())
    keyspace.insert(value)
    return value


def is_integer(member: bytes) -> bool:
    """Return whether `member` is a signed 64-bit integer in canonical form."""
    if not member or member[0] > ZERO + 9:
        return False
    return _INTEGER.fullmatch(member) is not None and is_int64(int(member))
