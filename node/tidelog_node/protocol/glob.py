"""Redis's glob patterns: `*`, `?`, `[a-z]`, `[^a]` and the backslash.

Stars split a pattern into fixed-length subpatterns. Each is matched at its leftmost possible offset
and never moved again, so no pattern causes backtracking.
"""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError

# A compiled pattern can take hundreds of times its own size.
MAX_PATTERN_BYTES: Final = 64 * 1024

_STAR: Final = 42
_DASH: Final = 45
_QUESTION_MARK: Final = 63
_OPEN_BRACKET: Final = 91
_BACKSLASH: Final = 92
_CLOSE_BRACKET: Final = 93
_CARET: Final = 94

# A set of bytes is an int with one bit for each byte value.
_ANY_BYTE: Final = (1 << 256) - 1
# After this many failed comparisons, a search switches to the bit-parallel algorithm.
_MAX_FAILED_COMPARISONS: Final = 4096


class _Subpattern:
    """The part of a pattern between two stars: literals and byte sets at fixed offsets."""

    def __init__(self) -> None:
        self.size: i64 = 0
        self.literals: list[tuple[int, bytes]] = []
        self._sets: list[tuple[int, int]] = []
        # The longest literal, which `find` searches for first.
        self._anchor = b""
        self._anchor_offset: i64 = 0

    def add_literal(self, literal: bytes) -> None:
        if len(literal) > len(self._anchor):
            self._anchor = literal
            self._anchor_offset = self.size
        if literal:
            self.literals.append((self.size, literal))
            self.size += len(literal)

    def add_set(self, members: int) -> None:
        if members != _ANY_BYTE:
            self._sets.append((self.size, members))
        self.size += 1

    def matches_at(self, text: bytes, start: i64) -> bool:
        for offset, literal in self.literals:
            if not text.startswith(literal, start + offset):
                return False
        for offset, members in self._sets:  # noqa: SIM110
            if not members >> text[start + offset] & 1:
                return False
        return True

    def count_elements(self) -> int:
        return len(self.literals) + len(self._sets)

    def find(self, text: bytes, start: i64, stop: i64, preemption: Preemption | None) -> i64:
        """Return the offset of the first match in `text[start:stop]`, or -1."""
        for _ in range(1 + _MAX_FAILED_COMPARISONS // (1 + self.count_elements())):
            start = text.find(self._anchor, start + self._anchor_offset) - self._anchor_offset
            if start < 0 or start + self.size > stop:
                return -1
            if self.matches_at(text, start):
                return start
            if preemption is not None:
                preemption.add_work(1 + self.count_elements() // 16)
            start += 1
        return self._find_bit_parallel(text, start, stop, preemption)

    def _find_bit_parallel(
        self, text: bytes, start: i64, stop: i64, preemption: Preemption | None
    ) -> i64:
        """The Shift-And algorithm: bit N of `matched` is set if the last N + 1 bytes match."""
        masks: dict[int, int] = {}
        last_bit = int(self.size - 1)
        matched = 0
        for offset in range(start, stop):
            byte: int = text[offset]
            mask = masks.get(byte)
            if preemption is not None:
                preemption.add_work(1 + self.size // (8 if mask is None else 8192))
            if mask is None:
                mask = masks[byte] = self._build_mask(byte)
            matched = (matched << 1 | 1) & mask
            if matched >> last_bit:
                return offset + 1 - self.size
        return -1

    def _build_mask(self, byte: int) -> int:
        """Return an int whose bit N is set if `byte` is allowed at offset N."""
        digits = ["1"] * int(self.size)
        for offset, literal in self.literals:
            for index in range(len(literal)):
                if literal[index] != byte:
                    digits[offset + index] = "0"
        for offset, members in self._sets:
            if not members >> byte & 1:
                digits[offset] = "0"
        return int("".join(reversed(digits)), 2)


class Glob:
    """A compiled pattern. Any bytes are valid: as in Redis, an unclosed `[` extends to the end."""

    def __init__(self, pattern: bytes, ignore_case: bool = False) -> None:
        self._ignore_case = ignore_case
        self._subpatterns = _split_pattern(pattern.lower() if ignore_case else pattern)
        self._element_count: i64 = sum(
            [subpattern.count_elements() for subpattern in self._subpatterns]
        )

    def get_prefix(self) -> bytes:
        """Return the literal prefix of every match."""
        literals = self._subpatterns[0].literals
        return literals[0][1] if literals and literals[0][0] == 0 else b""

    def get_literals(self) -> bytes:
        """Return all literal characters, without their escapes."""
        return b"".join(self.get_literal_runs())

    def get_literal_runs(self) -> list[bytes]:
        """Return the substrings that every match contains, in order and without their escapes."""
        return [literal for subpattern in self._subpatterns for _, literal in subpattern.literals]

    def count_wildcards(self) -> int:
        """Count the stars, question marks and sets. Consecutive stars count once."""
        count = len(self._subpatterns) - 1 - len(self.get_literals())
        for subpattern in self._subpatterns:
            count += subpattern.size
        return count

    def matches(self, text: bytes, preemption: Preemption | None = None) -> bool:
        """Return whether `text` matches. With `preemption`, a slow match can be suspended."""
        if preemption is not None:
            preemption.add_work(1 + self._element_count // 16 + len(text) // 1024)
        if self is _ANY_TEXT:
            return True
        if self._ignore_case:
            text = text.lower()
        first = self._subpatterns[0]
        if len(self._subpatterns) == 1:
            return len(text) == first.size and first.matches_at(text, 0)
        last = self._subpatterns[-1]
        start = first.size
        stop = len(text) - last.size
        if stop < start or not first.matches_at(text, 0) or not last.matches_at(text, stop):
            return False
        for position in range(1, len(self._subpatterns) - 1):
            subpattern = self._subpatterns[position]
            start = subpattern.find(text, start, stop, preemption)
            if start < 0:
                return False
            start += subpattern.size
        return True


def compile_glob(pattern: bytes) -> Glob:
    """Like the constructor, but faster for `*`, which is the default of many commands."""
    return _ANY_TEXT if pattern == b"*" else Glob(pattern)


def check_pattern(pattern: bytes) -> bytes:
    """Return a client's `pattern`, or raise CommandError if it is too long."""
    if len(pattern) > MAX_PATTERN_BYTES:
        raise CommandError(b"ERR a pattern can be at most %d bytes" % MAX_PATTERN_BYTES)
    return pattern


def _split_pattern(pattern: bytes) -> list[_Subpattern]:
    subpattern = _Subpattern()
    subpatterns = [subpattern]
    literal = BytesWriter()
    position: i64 = 0
    while position < len(pattern):
        byte = pattern[position]
        position += 1
        if byte != _STAR and byte != _QUESTION_MARK and byte != _OPEN_BRACKET:
            if byte == _BACKSLASH and position < len(pattern):
                byte = pattern[position]
                position += 1
            literal.append(byte)
            continue
        subpattern.add_literal(literal.getvalue())
        literal.truncate(0)
        if byte == _QUESTION_MARK:
            subpattern.add_set(_ANY_BYTE)
        elif byte == _OPEN_BRACKET:
            members, position = _read_set(pattern, position)
            subpattern.add_set(members)
        elif subpattern.size or len(subpatterns) == 1:
            subpattern = _Subpattern()
            subpatterns.append(subpattern)
    subpattern.add_literal(literal.getvalue())
    return subpatterns


def _read_set(pattern: bytes, position: i64) -> tuple[int, i64]:
    """Parse the set whose `[` precedes `position`. Return its bitmap and its end position."""
    is_negated = position < len(pattern) and pattern[position] == _CARET
    if is_negated:
        position += 1
    members = 0
    while position < len(pattern):
        byte: int = pattern[position]
        remaining_count = len(pattern) - position
        if byte == _BACKSLASH and remaining_count >= 2:
            members |= _create_byte_range(pattern[position + 1], pattern[position + 1])
            position += 2
        elif byte == _CLOSE_BRACKET:
            position += 1
            break
        elif remaining_count >= 3 and pattern[position + 1] == _DASH:
            members |= _create_byte_range(byte, pattern[position + 2])
            position += 3
        else:
            members |= _create_byte_range(byte, byte)
            position += 1
    return (members ^ _ANY_BYTE if is_negated else members), position


def _create_byte_range(bound: int, other_bound: int) -> int:
    return (2 << max(bound, other_bound)) - (1 << min(bound, other_bound))


_ANY_TEXT: Final = Glob(b"*")
