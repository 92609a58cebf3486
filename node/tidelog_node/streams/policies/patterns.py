"""The patterns of policies, and an index that finds those that match a name."""

import re
from typing import Final

from tidelog_node.keyspace.slots import find_hash_tag, get_slot
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.glob import Glob

_SPECIAL_CHARACTER: Final = re.compile(rb"[*?\[\\]")
_MAX_GRAM_BYTES: Final = 8
# A compiled glob takes hundreds of bytes for each wildcard. A glob with more is compiled on each
# use.
_MAX_CACHED_WILDCARDS: Final = 16


class PolicyPattern:
    """A policy's glob pattern for keys or group names, with its precedence."""

    def __init__(self, text: bytes) -> None:
        glob = Glob(text)
        wildcard_count = glob.count_wildcards()
        literals = glob.get_literals()
        self.text = text
        # The only name that matches; None if the pattern has wildcards.
        self.exact_name = None if wildcard_count else literals
        self.literal_count = len(literals)
        # Among the patterns that match a name, the lowest rank takes precedence.
        self.rank = (-len(literals), wildcard_count, text)
        self._glob = glob if wildcard_count <= _MAX_CACHED_WILDCARDS else None

    def get_glob(self) -> Glob:
        return self._glob or Glob(self.text)

    def find_common_slot(self) -> int:
        """Return the slot of all names that match, or -1 if the pattern does not determine it."""
        if self.exact_name is not None:
            return get_slot(self.exact_name)
        literal_prefix = _SPECIAL_CHARACTER.split(self.text, 1)[0]
        tag = find_hash_tag(literal_prefix)
        return get_slot(literal_prefix) if tag else -1


def _get_rank(pattern: PolicyPattern) -> tuple[int, int, bytes]:
    return pattern.rank


class PatternIndex:
    """A set of patterns. A lookup tests only those that share a gram with the name.

    A gram is a short substring of a pattern's literal text, so every match contains it. Each
    pattern is indexed under the gram that it shares with the fewest other patterns.
    """

    def __init__(self, preemption: Preemption) -> None:
        self._preemption = preemption
        self._by_exact_name: dict[bytes, dict[bytes, PolicyPattern]] = {}
        self._by_gram: dict[bytes, dict[bytes, PolicyPattern]] = {}
        self._gram_by_text: dict[bytes, bytes] = {}
        # The number of keys in `_by_gram` of each length.
        self._gram_counts = [0] * (_MAX_GRAM_BYTES + 1)

    def add(self, pattern: PolicyPattern) -> None:
        self._preemption.add_work(10 + len(pattern.text))
        if pattern.exact_name is not None:
            self._by_exact_name.setdefault(pattern.exact_name, {})[pattern.text] = pattern
            return
        gram = self._gram_by_text[pattern.text] = self._choose_gram(pattern)
        if gram not in self._by_gram:
            self._by_gram[gram] = {}
            self._gram_counts[len(gram)] += 1
        self._by_gram[gram][pattern.text] = pattern

    def remove(self, pattern: PolicyPattern) -> None:
        if pattern.exact_name is not None:
            _remove_from_bucket(self._by_exact_name, pattern.exact_name, pattern.text)
            return
        gram = self._gram_by_text.pop(pattern.text)
        _remove_from_bucket(self._by_gram, gram, pattern.text)
        if gram not in self._by_gram:
            self._gram_counts[len(gram)] -= 1

    def find_exact(self, name: bytes) -> list[PolicyPattern]:
        """Return the patterns without wildcards that match `name`, lowest rank first."""
        bucket = self._by_exact_name.get(name)
        return [] if bucket is None else sorted(bucket.values(), key=_get_rank)

    def find_matches(self, name: bytes) -> list[PolicyPattern]:
        """Return the patterns that match `name`, lowest rank first."""
        matches: list[PolicyPattern] = []
        for gram in self._find_grams(name):
            for pattern in self._by_gram[gram].values():
                if len(name) < pattern.literal_count:
                    self._preemption.add_work()
                    continue
                self._preemption.add_work(1 + pattern.rank[1])
                if pattern.get_glob().matches(name, self._preemption):
                    matches.append(pattern)
        matches.sort(key=_get_rank)
        return self.find_exact(name) + matches

    def _find_grams(self, name: bytes) -> set[bytes]:
        if len(self._by_gram) <= len(name):
            return set(self._by_gram)
        self._preemption.add_work(len(name))
        grams: set[bytes] = set()
        for length, count in enumerate(self._gram_counts):
            if count:
                for start in range(len(name) - length + 1):
                    gram = name[start : start + length]
                    if gram in self._by_gram:
                        grams.add(gram)
        return grams

    def _choose_gram(self, pattern: PolicyPattern) -> bytes:
        """Return b"", which every name contains, if the pattern has no literal text."""
        best_gram = b""
        best_count = -1
        for literal in pattern.get_glob().get_literal_runs():
            for start in range(max(len(literal) - _MAX_GRAM_BYTES, 0) + 1):
                gram = literal[start : start + _MAX_GRAM_BYTES]
                count = len(self._by_gram[gram]) if gram in self._by_gram else 0
                if best_count < 0 or count < best_count:
                    best_gram, best_count = gram, count
        return best_gram


def _remove_from_bucket(
    buckets: dict[bytes, dict[bytes, PolicyPattern]], key: bytes, text: bytes
) -> None:
    del buckets[key][text]
    if not buckets[key]:
        del buckets[key]
