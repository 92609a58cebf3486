"""Applies the log of a stopped node, without the entries and timers that the operator skips."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Final, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from tidelog_node.cluster.frames import PROPOSAL_HEADER_BYTES
from tidelog_node.errors import ApplyError, CorruptionError, StartError
from tidelog_node.keyspace.timers import Timers
from tidelog_node.raft.entries import Entry
from tidelog_node.replication.applier import Applier
from tidelog_node.server.entry_description import format_bytes
from tidelog_node.wal.disk import Disk
from tidelog_node.wal.records import encode_envelope, read_record, write_record

POSITION_FILE: Final = "recover-position"

# The file is overwritten in place, so its payload is padded to one size.
_POSITION_BYTES: Final = 400


class ReplayPosition(NamedTuple):
    """The entry, and possibly the timer, that a replay is running."""

    entry_index: int
    # Empty unless a timer is being fired. The ID is the same in every run.
    timer_id: str = ""
    timer_description: str = ""

    def describe_failure(self) -> str:
        """Describe what was running, and the option that skips it."""
        index = self.entry_index
        if self.timer_id:
            return (
                f"log entry {index}, in {self.timer_description}. To drop that timer, "
                f"run `tidelog recover` with `--skip-timer {self.timer_id}`"
            )
        return (
            f"log entry {index}. `tidelog check` with `--entry {index}` shows its commands, "
            f"and `tidelog recover` with `--skip-entry {index}` drops them"
        )


def read_replay_position(disk: Disk) -> ReplayPosition | None:
    """Return where the last replay stopped, if it did not finish."""
    with suppress(CorruptionError):  # The file is never synced, and is only a diagnostic.
        return msgspec.json.decode(read_record(disk, POSITION_FILE), type=ReplayPosition)
    return None


class Replayer:
    """Records its position before each step, so that it survives even an out-of-memory kill."""

    def __init__(
        self,
        disk: Disk,
        applier: Applier,
        timers: Timers,
        skipped_indexes: Collection[int],
        skipped_timer_ids: Collection[str],
    ) -> None:
        # By timer ID.
        self.dropped_timers: dict[str, str] = {}
        self._disk = disk
        self._applier = applier
        self._skipped_indexes = skipped_indexes
        self._skipped_timer_ids = skipped_timer_ids
        self._position = ReplayPosition(0)
        write_record(disk, POSITION_FILE, self._encode_position())
        self._file = disk.open(POSITION_FILE)
        timers.interceptor = self._fire_timer

    def apply_entry(self, entry: Entry) -> None:
        if entry.index in self._skipped_indexes:
            # The header stays, or the proposer's later entries would be dropped as out of sequence.
            header = entry.data[:PROPOSAL_HEADER_BYTES]
            entry = Entry(entry.index, entry.term, entry.time_ms, entry.kind, header)
        self._set_position(ReplayPosition(entry.index))
        try:
            self._applier.apply_entry(entry)
        except ApplyError as error:
            failure = self._position.describe_failure()
            raise StartError(f"{error.__cause__!r} at {failure}") from error

    def remove_position(self) -> None:
        self._disk.remove(POSITION_FILE)

    def close(self) -> None:
        self._file.close()

    def _fire_timer(self, kind: int, timer_payload: bytes, fire: Callable[[], None]) -> None:
        timer_id = xxh3_64_hexdigest(timer_payload, kind)
        description = f"a timer of kind {kind} for {format_bytes(timer_payload[:40])}"
        if timer_id in self._skipped_timer_ids:
            self.dropped_timers[timer_id] = description
            return
        index = self._position.entry_index
        self._set_position(ReplayPosition(index, timer_id, description))
        fire()
        self._set_position(ReplayPosition(index))

    def _set_position(self, position: ReplayPosition) -> None:
        self._position = position
        self._file.write(0, encode_envelope(self._encode_position(), 1))

    def _encode_position(self) -> bytes:
        return msgspec.json.encode(self._position).ljust(_POSITION_BYTES)
