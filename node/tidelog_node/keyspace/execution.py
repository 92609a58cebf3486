"""The inputs of the running command that come from the log rather than from its arguments."""

from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.random_source import RandomSource


class ExecutionState:
    """The current log position, time and flags. All parts of the state share one instance."""

    def __init__(self, index: int, log_ms: int, cluster_version: int, last_object_id: int) -> None:
        # The index and log time of the entry being applied, or else of the last applied entry.
        self.index = index
        self.log_ms = log_ms
        # Equal to `log_ms`, except that it may be later during a read between entries.
        self.now_ms = log_ms
        # Selects the behaviour of logged commands.
        self.cluster_version = cluster_version
        self.last_object_id = last_object_id
        # True while any voter's disk is nearly full.
        self.is_disk_full = False
        # False if no client on this node will receive the reply. It is not replicated.
        self.needs_reply = True
        # While a logged script runs: its index among those of its entry. Otherwise -1.
        self._script_index = -1
        self._script_random: RandomSource | None = None
        self._write_random: RandomSource | None = None
        self._write_random_index = 0
        self._read_random: RandomSource | None = None

    def advance_log_time(self, time_ms: int) -> None:
        self.log_ms = self.now_ms = max(self.log_ms, time_ms)

    def allocate_id(self) -> int:
        """Return an object ID that is equal on all replicas and never reused. Only for writes."""
        self.last_object_id += 1
        return self.last_object_id

    def get_write_random(self) -> RandomSource:
        """Return the current log entry's random source, which is equal on all replicas."""
        if self._write_random is None or self._write_random_index != self.index:
            self._write_random = self._create_random(b"write")
            self._write_random_index = self.index
        return self._write_random

    def set_script_index(self, script_index: int) -> None:
        """Call it as a logged script starts, and with -1 as it ends."""
        self._script_index, self._script_random = script_index, None

    def get_read_random(self) -> RandomSource:
        """Return the random source of reads. They run on one node, so writes have their own.

        So does each logged script, whose reads may decide a write but may also be skipped.
        """
        if self._script_index >= 0:
            if self._script_random is None:
                self._script_random = self._create_random(b"script" + pack_u64(self._script_index))
            return self._script_random
        if self._read_random is None:
            self._read_random = self._create_random(b"read")
        return self._read_random

    def _create_random(self, label: bytes) -> RandomSource:
        return RandomSource(label + pack_u64(self.index) + pack_u64(self.now_ms))

    def is_expired(self, expires_ms: int) -> bool:
        """Return whether a key with this expiry is hidden, even if its timer has yet to fire."""
        return 0 < expires_ms < self.now_ms
