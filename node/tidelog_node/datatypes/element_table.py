"""A map on disk from members to short payloads: the storage of large hashes and sets.

    prefix  m  position  member-ID   ->  the payload
    prefix  n  member-ID             ->  the member, if it is too long to be part of its ID

A position is the start of the member's hash. It spreads the members evenly, so it serves as a scan
cursor and as the target of random sampling. The hash is cryptographic, so a client cannot create
many members with one position.
"""

from hashlib import blake2s
from typing import Final, TypeAlias, final

from tidelog_node.keyspace.random_source import RandomSource
from tidelog_node.keyspace.values import ValueCache
from tidelog_node.limits import MIB
from tidelog_node.storage.overlay import get_prefix_end

# A member and its payload.
Element: TypeAlias = tuple[bytes, bytes]

# The memory that a new or deleted record takes until the next checkpoint, excluding its data.
RECORD_OVERHEAD_BYTES: Final = 192

# The following constants are part of the format.
# With 40 bits, a cursor survives conversion to a number in Lua and JavaScript.
_POSITION_BYTES: Final = 5
_POSITION_COUNT: Final = 1 << 40
_MAX_LITERAL_MEMBER_BYTES: Final = 200
_LITERAL_ID: Final = b"\0"
_HASHED_ID: Final = b"\1"
# A random member is one of this many neighbours, which evens out the gaps between positions.
_SAMPLE_WINDOW: Final = 8
# Sampling more than one member in this many is slower than scanning them all.
SPARSE_SAMPLE_RATIO: Final = 16
PAGE_ELEMENT_COUNT: Final = 512
MAX_PAGE_BYTES: Final = 4 * MIB

_HASHED_BYTES_PER_UNIT: Final = 512


def get_member_id(member: bytes) -> bytes:
    """Return a unique identifier of `member` that is short enough for a record key."""
    if len(member) <= _MAX_LITERAL_MEMBER_BYTES:
        return _LITERAL_ID + member
    return _HASHED_ID + blake2s(member).digest()


def get_literal_member(member_id: bytes) -> bytes | None:
    """Return the member that `member_id` contains, or None if it contains only a hash."""
    return member_id[1:] if member_id.startswith(_LITERAL_ID) else None


@final
class ElementTable:
    """The elements under `prefix`. Their owner counts them, and drops `prefix` to delete them all.

    Writes go straight to the records, so there is nothing to save. Lookups are cached, so a table
    must have only one instance in use: keep it in its `Value`.
    """

    def __init__(self, cache: ValueCache, prefix: bytes) -> None:
        self._records = cache.records
        self._preemption = cache.preemption
        self._cache = cache
        self._payloads: dict[bytes, bytes] = {}
        # By record key. The replies that repeat a long member share one copy.
        self._long_members: dict[bytes, bytes] = {}
        self._start = prefix + b"m"
        self._long_member_prefix = prefix + b"n"
        self._stop = get_prefix_end(self._start)
        # A write usually follows a lookup of the same member, and reuses its hash.
        self._last_member: bytes | None = None
        self._last_record_key = b""

    def get(self, member: bytes) -> bytes | None:
        payload = self._payloads.get(member)
        if payload is None:
            payload = self._records.get(self._get_record_key(member))
            if payload is not None:
                self._cache_payload(member, payload)
        return payload

    def insert(self, member: bytes, payload: bytes) -> None:
        """Add `member`, which must be missing."""
        self._records.insert(self._get_record_key(member), payload)
        if len(member) > _MAX_LITERAL_MEMBER_BYTES:
            self._records.insert(self._long_member_prefix + get_member_id(member), member)

    def update(self, member: bytes, payload: bytes) -> None:
        """Replace the payload of `member`, which must exist."""
        self._records.put(self._get_record_key(member), payload)
        self._cache_payload(member, payload)

    def delete(self, member: bytes) -> None:
        self._records.delete(self._get_record_key(member))
        if len(member) > _MAX_LITERAL_MEMBER_BYTES:
            member_key = self._long_member_prefix + get_member_id(member)
            self._records.delete(member_key)
            self._long_members.pop(member_key, None)
        self._payloads.pop(member, None)

    def find_long_member(self, member_id: bytes) -> bytes | None:
        """Return the member whose ID is the hash `member_id`, or None if it is missing."""
        member_key = self._long_member_prefix + member_id
        return self._cache.read_cached_record(self._long_members, member_key)

    def scan(self, cursor: int, count: int = PAGE_ELEMENT_COUNT) -> tuple[int, list[Element]]:
        """Return the next cursor and about `count` elements. Cursor 0 starts and ends a scan.

        A member that exists throughout a scan is listed exactly once. Long members end a page
        early.
        """
        elements: list[Element] = []
        if cursor >= _POSITION_COUNT:
            return 0, elements
        start = self._start + cursor.to_bytes(_POSITION_BYTES, "big")
        id_offset = len(start)
        size_bytes = 0
        previous_key = start
        while True:
            rows = self._records.scan(start, self._stop, count + 1)
            for record_key, payload in rows:
                is_full = len(elements) >= count or size_bytes > MAX_PAGE_BYTES
                # A cursor cannot point between two members with the same position.
                if is_full and record_key[:id_offset] != previous_key[:id_offset]:
                    return int.from_bytes(record_key[len(self._start) : id_offset], "big"), elements
                member = self._read_member(record_key)
                elements.append((member, payload))
                size_bytes += len(member) + len(payload)
                previous_key = record_key
            if len(rows) <= count:
                return 0, elements
            start = previous_key + b"\0"

    def pick_member(self, random: RandomSource) -> bytes:
        """Return a random member, with nearly equal probabilities. The table must not be empty."""
        position = random.draw_below(_POSITION_COUNT)
        start = self._start + position.to_bytes(_POSITION_BYTES, "big")
        index = random.draw_below(_SAMPLE_WINDOW)
        record_keys = self._records.scan_keys(start, self._stop, index + 1)
        if len(record_keys) <= index:
            record_keys += self._records.scan_keys(self._start, start, index + 1 - len(record_keys))
        return self._read_member(record_keys[index % len(record_keys)])

    def _get_record_key(self, member: bytes) -> bytes:
        if member is self._last_member:
            return self._last_record_key
        self._preemption.add_work(1 + len(member) // _HASHED_BYTES_PER_UNIT)
        digest = blake2s(member).digest()
        position = digest[:_POSITION_BYTES]
        if len(member) > _MAX_LITERAL_MEMBER_BYTES:
            return b"".join([self._start, position, _HASHED_ID, digest])
        self._last_member = member
        self._last_record_key = b"".join([self._start, position, _LITERAL_ID, member])
        return self._last_record_key

    def _read_member(self, record_key: bytes) -> bytes:
        id_offset = len(self._start) + _POSITION_BYTES
        if record_key[id_offset] == _LITERAL_ID[0]:
            return record_key[id_offset + 1 :]
        member = self.find_long_member(record_key[id_offset:])
        if member is None:
            raise self._records.build_corruption_error(
                f"a long member is missing (record key {record_key.hex()})"
            )
        return member

    def _cache_payload(self, member: bytes, payload: bytes) -> None:
        if len(member) <= _MAX_LITERAL_MEMBER_BYTES:
            self._cache.lookup_caches.put(self._payloads, member, payload)


@final
class MemberSample:
    """`count` distinct random members of the `total_count` in `table`.

    They are read in batches, so that the caller can bound their size.
    """

    def __init__(
        self, table: ElementTable, random: RandomSource, count: int, total_count: int
    ) -> None:
        self._table = table
        self._random = random
        self._missing_count = count
        self._chosen_members: set[bytes] = set()
        # A small fraction is picked member by member. A scan selects whatever is then missing.
        self._remaining_picks = 2 * count if count * SPARSE_SAMPLE_RATIO <= total_count else 0
        self._candidate_count = total_count
        self._cursor = 0

    def read_batch(self) -> list[bytes]:
        """Return the next members, or an empty list at the end. The table must not change."""
        members: list[bytes] = []
        while self._missing_count and not members:
            if self._remaining_picks:
                self._pick_member(members)
            else:
                self._select_from_page(members)
        return members

    def _pick_member(self, members: list[bytes]) -> None:
        self._remaining_picks -= 1
        member = self._table.pick_member(self._random)
        if member not in self._chosen_members:
            self._chosen_members.add(member)
            members.append(member)
            self._missing_count -= 1
            self._candidate_count -= 1

    def _select_from_page(self, members: list[bytes]) -> None:
        self._cursor, elements = self._table.scan(self._cursor)
        for member, _ in elements:
            if member not in self._chosen_members:
                if self._random.draw_below(self._candidate_count) < self._missing_count:
                    members.append(member)
                    self._missing_count -= 1
                self._candidate_count -= 1
