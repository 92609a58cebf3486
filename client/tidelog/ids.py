"""Entry IDs."""

from typing import Final, TypeAlias

import msgspec

MAX_PART: Final = 2**64 - 1


class EntryId(msgspec.Struct, frozen=True, order=True, gc=False):
    """An entry's ID. IDs compare in stream order, and print as `ms-seq`."""

    ms: int
    seq: int = 0

    @classmethod
    def parse(cls, text: str | bytes, missing_seq: int = 0) -> "EntryId":
        """Parse `ms-seq`, or `ms` alone with `missing_seq` as the sequence number."""
        parts = (text.encode(errors="replace") if isinstance(text, str) else text).split(b"-")
        if len(parts) > 2 or not all(part.isdigit() and int(part) <= MAX_PART for part in parts):
            raise ValueError(f"{text!r} is not an entry ID, such as '1700000000000-0'")
        return cls(int(parts[0]), int(parts[1]) if len(parts) == 2 else missing_seq)

    def __str__(self) -> str:
        return f"{self.ms}-{self.seq}"

    def __repr__(self) -> str:
        return f"EntryId({self.ms}, {self.seq})"


IdLike: TypeAlias = EntryId | str | bytes


def coerce_id(value: IdLike, missing_seq: int = 0) -> EntryId:
    if isinstance(value, EntryId):
        return value
    if isinstance(value, str | bytes):
        return EntryId.parse(value, missing_seq)
    raise TypeError(f"an ID must be an EntryId, str or bytes, not {type(value).__name__}")
