"""The interface through which the keyspace handles data types without importing them.

To add a type, subclass `Value` and `ValueType` in one module, and add the `ValueType` to the list
in `ReplicatedState`.
"""

from tidelog_node.keyspace.key_records import Database
from tidelog_node.keyspace.values import Value
from tidelog_node.storage.overlay import Overlay


class ValueType:
    """The decoder and the lifecycle hooks of one data type. The hooks default to doing nothing."""

    def __init__(self, name: bytes, tags: list[int], has_cache: bool = False) -> None:
        self.name = name
        self.has_cache = has_cache
        # One for each encoding. Tags are stored, so they are never reassigned.
        self.tags = tags

    def decode(
        self, database: Database, key: bytes, object_id: int, tag: int, payload: bytes
    ) -> Value:
        """Rebuild a value from the `payload` that `Value.save` returned."""
        raise NotImplementedError

    def prepare_rewrite(self, value: Value) -> None:
        """Called before a command changes the key or expiry of `value`. May raise CommandError."""

    def handle_delete(self, value: Value) -> None:
        """Free the records and timers of `value`, which is deleted, expired or replaced."""

    def handle_rename(self, value: Value) -> None:
        """Called once `value` has its new key."""

    def handle_flush(self, db: int) -> None:
        """Called before `db` is flushed. The keyspace frees the records under value prefixes."""

    def estimate_overhead_bytes(self, value: Value) -> int:
        """Return what MEMORY USAGE adds to `value.get_size_bytes()`."""
        return 0

    def evict_cached(self) -> None:
        """Bound the caches of a type with `has_cache`. No caller holds a value."""

    def save(self) -> None:
        """Write the type's own changes to the records. It runs before the values are saved."""


class TypeRegistry:
    """The value types, by tag."""

    def __init__(self, records: Overlay) -> None:
        self.value_types: list[ValueType] = []
        self.caching_types: list[ValueType] = []
        self._records = records
        self._types_by_tag: list[ValueType | None] = [None] * 256

    def register(self, value_types: list[ValueType]) -> None:
        for value_type in value_types:
            self.value_types.append(value_type)
            if value_type.has_cache:
                self.caching_types.append(value_type)
            for tag in value_type.tags:
                assert self._types_by_tag[tag] is None, f"type tag {tag} is registered twice"
                self._types_by_tag[tag] = value_type

    def get_by_tag(self, tag: int) -> ValueType:
        value_type = self._types_by_tag[tag]
        if value_type is None:
            raise self._records.build_corruption_error(f"a key has the unknown type tag {tag}")
        return value_type

    def get_by_value(self, value: Value) -> ValueType:
        return self.get_by_tag(value.get_type_tag())
