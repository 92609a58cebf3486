"""A lookup of names that a client sends, for a fixed set of short names.

Each such name is a new object, so a dictionary would compute its SipHash and then compare it
through a generic call, which together cost as much as a small command's own work.
"""

from typing import Final, Generic, TypeVar, final

from mypy_extensions import i64

_ItemT = TypeVar("_ItemT")

_BUCKET_COUNT: Final = 1024


@final
class NameTable(Generic[_ItemT]):
    """Finds the items of `items_by_name`, whose names are in lower case, in either case."""

    def __init__(self, items_by_name: dict[bytes, _ItemT]) -> None:
        self._buckets: list[list[tuple[bytes, _ItemT]] | None] = [None] * _BUCKET_COUNT
        for name, item in items_by_name.items():
            for spelling in (name.upper(), name):
                index = _find_bucket(spelling)
                self._buckets[index] = [*(self._buckets[index] or []), (spelling, item)]

    def get(self, name: bytes) -> _ItemT | None:
        """Return None for a name in mixed case too."""
        bucket = self._buckets[_find_bucket(name)]
        if bucket is not None:
            for spelling, item in bucket:
                if spelling == name:
                    return item
        return None


def _find_bucket(name: bytes) -> i64:
    size: i64 = len(name)
    if size < 2:
        return 0
    name_hash = (i64(name[0]) * 31 + i64(name[1])) * 13 + i64(name[size // 2]) * 7
    return (name_hash + i64(name[size - 1]) + size * 97) % _BUCKET_COUNT
