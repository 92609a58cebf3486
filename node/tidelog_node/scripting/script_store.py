"""The replicated sources of scripts. SCRIPT FLUSH starts a new generation of records.

SCRIPTS | "#"                                generation (8) | last sequence number (8)
SCRIPTS | generation (8) | "s" | SHA-1       the source
SCRIPTS | generation (8) | "n" | SHA-1       the sequence number, or 0 if it is never evicted
SCRIPTS | generation (8) | "q" | slot (8)    the SHA-1 that last took this slot of the queue
"""

from typing import Final, final

from tidelog_node.format_constants import MAX_EVAL_CACHED_SCRIPTS
from tidelog_node.keyspace.layout import SCRIPTS, pack_u64
from tidelog_node.storage.overlay import Overlay

_COUNTERS_KEY: Final = SCRIPTS + b"#"
_SOURCE: Final = b"s"
_SEQUENCE: Final = b"n"
_QUEUE: Final = b"q"
_PERMANENT: Final = 0
_MAX_CACHED_SEQUENCES: Final = 4096


@final
class ScriptStore:
    """Scripts by their SHA-1. Those that EVAL added are evicted, least recently used first."""

    def __init__(self, records: Overlay) -> None:
        self._records = records
        counters = records.get(_COUNTERS_KEY) or bytes(16)
        self._generation = int.from_bytes(counters[:8], "big")
        self._last_sequence = int.from_bytes(counters[8:], "big")
        # A cache of the "n" records.
        self._sequences: dict[bytes, int] = {}

    def contains(self, digest: bytes) -> bool:
        return self._get_sequence(digest) is not None

    def is_permanent(self, digest: bytes) -> bool:
        return self._get_sequence(digest) == _PERMANENT

    def get_source(self, digest: bytes) -> bytes | None:
        return self._records.get(self._get_key(_SOURCE, digest))

    def add_script(self, digest: bytes, source: bytes, is_permanent: bool) -> None:
        sequence = self._get_sequence(digest)
        if sequence is None:
            self._records.put(self._get_key(_SOURCE, digest), source)
        if is_permanent:
            self._set_sequence(digest, _PERMANENT)
        elif sequence is None:
            self._enqueue_script(digest)
        else:
            self.record_use(digest)

    def record_use(self, digest: bytes) -> None:
        """Postpone the script's eviction, which takes a write only once it is halfway due."""
        sequence = self._get_sequence(digest)
        if sequence and self._last_sequence - sequence >= MAX_EVAL_CACHED_SCRIPTS // 2:
            self._enqueue_script(digest)

    def flush(self) -> None:
        self._records.drop_prefix(SCRIPTS + pack_u64(self._generation))
        self._generation += 1
        self._last_sequence = 0
        self._sequences.clear()
        self._save_counters()

    def _enqueue_script(self, digest: bytes) -> None:
        self._last_sequence += 1
        self._save_counters()
        slot_key = self._get_key(_QUEUE, pack_u64(self._last_sequence % MAX_EVAL_CACHED_SCRIPTS))
        old_digest = self._records.get(slot_key)
        self._records.put(slot_key, digest)
        self._set_sequence(digest, self._last_sequence)
        evicted_sequence = self._last_sequence - MAX_EVAL_CACHED_SCRIPTS
        if old_digest is not None and self._get_sequence(old_digest) == evicted_sequence:
            self._records.delete(self._get_key(_SOURCE, old_digest))
            self._records.delete(self._get_key(_SEQUENCE, old_digest))
            del self._sequences[old_digest]

    def _get_sequence(self, digest: bytes) -> int | None:
        sequence = self._sequences.get(digest)
        if sequence is None:
            record = self._records.get(self._get_key(_SEQUENCE, digest))
            if record is not None:
                if len(self._sequences) >= _MAX_CACHED_SEQUENCES:
                    self._sequences.clear()
                sequence = self._sequences[digest] = int.from_bytes(record, "big")
        return sequence

    def _set_sequence(self, digest: bytes, sequence: int) -> None:
        self._records.put(self._get_key(_SEQUENCE, digest), pack_u64(sequence))
        self._sequences.pop(digest, None)

    def _save_counters(self) -> None:
        self._records.put(_COUNTERS_KEY, pack_u64(self._generation) + pack_u64(self._last_sequence))

    def _get_key(self, kind: bytes, suffix: bytes) -> bytes:
        return SCRIPTS + pack_u64(self._generation) + kind + suffix
