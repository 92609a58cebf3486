"""The entry types that applications append and read."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Final, Literal, TypeAlias, TypeVar, overload

import msgspec

from tidelog._models import decode_fields, decode_json
from tidelog.errors import JsonError, MissingJsonError
from tidelog.ids import EntryId, IdLike

T = TypeVar("T")

Name: TypeAlias = str | bytes
Value: TypeAlias = str | bytes | int | float
#: A mapping, a list of (name, value) pairs, an entry that was read, or a model to store as JSON.
Fields: TypeAlias = Mapping[Any, Value] | Iterable[tuple[Name, Value]] | object
NackMode: TypeAlias = Literal["fail", "silent", "fatal"]

JSON_FIELD: Final = b"json"


def as_json(value: object, **other_fields: Value) -> dict[str, Value]:
    """Return fields with `value` encoded as JSON in the field `json`, plus `other_fields`."""
    dump = getattr(value, "model_dump_json", None)
    return {"json": dump() if dump else msgspec.json.encode(value), **other_fields}


@dataclass(frozen=True)
class NewEntry:
    """An entry for `append_many` with an explicit ID or an idempotency key."""

    fields: Fields
    #: An explicit ID, or `"ms-*"` to let the cluster choose the sequence number.
    id: IdLike | None = None
    #: Identifies the entry among those of the same `producer`, for deduplication.
    idempotency_key: Name | None = None


class Entry(msgspec.Struct, frozen=True, gc=False):
    """A stream entry. `entry["name"]` is a field's value, or its last value if the name repeats."""

    stream: str
    id: EntryId
    #: Alternating field names and values.
    words: tuple[bytes, ...]

    @property
    def fields(self) -> list[tuple[bytes, bytes]]:
        """All (name, value) pairs, in the order in which they were written."""
        return list(zip(self.words[::2], self.words[1::2], strict=True))

    @property
    def deleted(self) -> bool:
        """True for a pending entry that was deleted from its stream. It has no fields."""
        return not self.words

    def __getitem__(self, name: Name) -> bytes:
        encoded_name = name.encode("utf-8", "surrogateescape") if isinstance(name, str) else name
        strings = self.words
        index = len(strings)
        while index:
            index -= 2
            if strings[index] == encoded_name:
                return strings[index + 1]
        raise KeyError(name)

    def __contains__(self, name: Name) -> bool:
        return bool(self.get_all(name))

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> list[str]:
        """Return the distinct field names. Bytes that are not UTF-8 become surrogate escapes."""
        return [name.decode(errors="surrogateescape") for name in dict.fromkeys(self.words[::2])]

    def items(self) -> list[tuple[str, bytes]]:
        """Return each distinct field name with its last value, as `dict(entry)` has them."""
        return list(zip(self.keys(), dict(self.fields).values(), strict=True))

    @overload
    def get(self, name: Name) -> bytes | None: ...
    @overload
    def get(self, name: Name, default: T) -> bytes | T: ...
    def get(self, name: Name, default: Any = None) -> Any:
        """Return the last value of the field `name`, or `default` if it is missing."""
        values = self.get_all(name)
        return values[-1] if values else default

    def get_all(self, name: Name) -> list[bytes]:
        """Return all values of the field `name`, in order."""
        encoded_name = name.encode("utf-8", "surrogateescape") if isinstance(name, str) else name
        return [value for field_name, value in self.fields if field_name == encoded_name]

    def text(self, name: Name) -> str:
        """Return the value of the field `name`, decoded as UTF-8."""
        return self[name].decode()

    @overload
    def json(self, model: type[T]) -> T: ...
    @overload
    def json(self, model: Any = ...) -> Any: ...
    def json(self, model: Any = Any) -> Any:
        """Decode the `json` field as `model`, a dataclass or any other type. JSON null is None.

        Raises `MissingJsonError` if the field is missing, and `JsonError` if it is invalid.
        """
        values = self.get_all(JSON_FIELD)
        if not values:
            reason = "it was deleted" if self.deleted else "it has no json field"
            raise MissingJsonError(self.stream, self.id, reason)
        if len(values) > 1:
            raise JsonError(self.stream, self.id, f"it has {len(values)} json fields")
        if values[0].strip() == b"null":
            return None
        try:
            return decode_json(values[0], model)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise JsonError(self.stream, self.id, str(error)) from error

    def decode(self, model: type[T]) -> T:
        """Decode the fields as the attributes of `model`, such as a line from `tidelog add`.

        Each value is read as text or as JSON, as the attribute's type requires. Raises `JsonError`
        if the fields do not match `model`.
        """
        if self.deleted:
            raise MissingJsonError(self.stream, self.id, "it was deleted")
        try:
            result: T = decode_fields(self.fields, model)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            raise JsonError(self.stream, self.id, str(error)) from error
        return result

    def __repr__(self) -> str:
        body = "deleted" if self.deleted else repr(self.fields)
        return f"<{type(self).__name__} {self.id} of {self.stream!r}: {body}>"
