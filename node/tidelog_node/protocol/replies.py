"""What commands return. Front ends encode these values as RESP or protobuf.

A reply is None, an int, bytes, a list of replies, a `CommandError` or a `ReplyObject`.
"""

from collections.abc import Iterator
from typing import Final, Protocol, TypeAlias

from mypy_extensions import i64, mypyc_attr


class CommandError(Exception):
    """An error that follows deterministically from the command and the replicated state.

    A command raises it before modifying anything, and it becomes the reply. `text` starts with
    Redis's error kind, such as `ERR` or `NOGROUP`.
    """

    def __init__(self, text: bytes) -> None:
        super().__init__(text)
        self.text = text


@mypyc_attr(allow_interpreted_subclasses=True)
class ReplyObject:
    """The base class of every reply that is neither a built-in value nor an error."""


class ReplyList(Protocol):
    """A list of replies. Unlike `list[Reply]` it is covariant, so `list[bytes]` is a reply too."""

    def __iter__(self) -> Iterator["Reply"]: ...

    # Excludes str, tuple, dict and set, which cannot be encoded.
    def reverse(self) -> None: ...


# mypy checks this union, but compiled code does not: mypyc treats a union with a protocol as
# `object`, so passing a reply costs no type check.
Reply: TypeAlias = ReplyList | ReplyObject | CommandError | bytes | int | None


class StructuredReply(ReplyObject):
    """A result with named fields, which gRPC reads directly."""

    def to_generic(self) -> Reply:
        """Return the result in Redis's reply format, for RESP and the reply cache."""
        raise NotImplementedError


class ReplyExpiredError(Exception):
    """A client read a long reply so slowly that its pinned entries were freed."""


class Status(ReplyObject):
    """A RESP simple string, such as OK."""

    def __init__(self, text: bytes) -> None:
        self.text = text


class ReplyMarker(ReplyObject):
    """A singleton reply without content."""

    def __init__(self, name: str) -> None:
        self.name = name


OK: Final = Status(b"OK")
NULL_ARRAY: Final = ReplyMarker("null array")
# A blocking read found no data, so the replica blocks the client. Front ends never see it.
WOULD_BLOCK: Final = ReplyMarker("would block")


class Map(ReplyObject):
    """Alternating names and values. RESP2 encodes them as one flat array."""

    def __init__(self, items: list[Reply]) -> None:
        self.items = items


class SetReply(ReplyObject):
    """A RESP3 set. RESP2 encodes it as an array."""

    def __init__(self, items: list[Reply]) -> None:
        self.items = items


class Pairs(ReplyObject):
    """Alternating members and values. RESP3 encodes an array of pairs, and RESP2 a flat array."""

    def __init__(self, items: list[Reply]) -> None:
        self.items = items


class Double(ReplyObject):
    """A RESP3 double, already formatted. RESP2 encodes it as a bulk string."""

    def __init__(self, text: bytes) -> None:
        self.text = text


class EntriesByStream(ReplyObject):
    """The entries of each stream in a multi-stream read. RESP2 encodes an array of pairs."""

    def __init__(self, streams: list[tuple[bytes, Reply]]) -> None:
        self.streams = streams


class EntryFields(ReplyObject):
    """One entry's body: alternating names and values, framed as a RESP array of bulk strings."""

    def __init__(self, body: bytes) -> None:
        self.body = body


class IdRange(ReplyObject):
    """The IDs `ms-seq` to `ms-(seq + count - 1)`, one for each of `count` appends."""

    def __init__(self, ms: int, seq: int, count: int) -> None:
        self.ms = ms
        self.seq = seq
        self.count = count


class IdRows(ReplyObject):
    """An array of rows, each an ID and its details. The IDs of a range share their details."""

    def __init__(self) -> None:
        self.count = 0
        self.ranges: list[tuple[int, int, list[bytes | int]]] = []

    def add_range(self, first_id: int, count: int, details: list[bytes | int]) -> None:
        self.count += count
        self.ranges.append((first_id, count, details))

    def iterate_rows(self) -> Iterator[tuple[int, list[bytes | int]]]:
        for first_id, count, details in self.ranges:
            for step in range(count):
                yield first_id + step, details


class AppendBatchReply(ReplyObject):
    """The replies to a batch of XADDs. Each part is one reply, or an `IdRange` of several."""

    def __init__(self, parts: list[Reply]) -> None:
        self.parts = parts


def format_delivery_token(token: int) -> bytes:
    """Return the argument form of `Entries.delivery_token`, which is also its form in RESP."""
    return b"@%d" % token


class EntryBlock:
    """The entries `start` to `stop - 1` of three packed columns.

    `ids` holds 16 bytes per entry (ms then seq, big-endian), and `ends` the offset in `bodies` at
    which each body ends (32 bits, little-endian). Bodies are framed as in `EntryFields`. An empty
    body represents a pending entry that was deleted.
    """

    def __init__(self, ids: bytes, ends: bytes, bodies: bytes, start: i64, stop: i64) -> None:
        self.ids = ids
        self.ends = ends
        self.bodies = bodies
        self.start = start
        self.stop = stop


@mypyc_attr(allow_interpreted_subclasses=True)
class Entries(ReplyObject):
    """An array of `count` entries, as they were when the command ran, to be read once.

    If `is_reversed`, blocks come newest first and each is read from its end.
    """

    def __init__(self, count: int, is_reversed: bool, blocks: list[EntryBlock]) -> None:
        self.count = count
        self.is_reversed = is_reversed
        # Only for a read with CLAIM: the idle time and delivery count of each claimed entry. Those
        # come first, and the other entries report 0 for both.
        self.claim_history: list[tuple[int, int]] | None = None
        # Only with WITHDELIVERIES, and otherwise 0: the fencing token of these deliveries.
        self.delivery_token = 0
        # Whether `read_block` may load entries from the store.
        self.is_lazy = False
        # While this object is alive, the loaded blocks count in `PinRegistry.loaded_bytes`.
        self.lease: set[None] | None = None
        self._blocks = blocks
        self._next_block_index = 0

    def get_buffers(self) -> list[bytes]:
        """Return the body buffers that this reply keeps in memory."""
        buffers: list[bytes] = []
        for block in self._blocks:
            if not buffers or buffers[-1] is not block.bodies:
                buffers.append(block.bodies)
        return buffers

    def read_block(self) -> EntryBlock | None:
        """Return the next block, or None. A lazy subclass may raise `ReplyExpiredError`."""
        if self._next_block_index == len(self._blocks):
            return None
        self._next_block_index += 1
        return self._blocks[self._next_block_index - 1]


class StructuredEntriesReply(StructuredReply):
    """A write's structured result that contains entries.

    Entries can be read only once, so the reply cache replaces `entries` when it copies them.
    """

    def __init__(self, entries: Entries) -> None:
        self.entries = entries
