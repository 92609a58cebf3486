"""The records of client sessions.

SESSIONS session-ID            the fields of `ClientSession`
SESSIONS session-ID sequence   the cached replies of one batch
"""

from struct import Struct
from typing import Final

from tidelog_node.format_constants import SESSION_IDLE_MS
from tidelog_node.keyspace.execution import ExecutionState
from tidelog_node.keyspace.layout import SESSIONS, pack_u64
from tidelog_node.keyspace.timers import SESSION_TIMER, Timers
from tidelog_node.storage.overlay import Overlay

SESSION_ID_BYTES: Final = 16
_SESSION: Final = Struct("<QQQQ")


class ClientSession:
    """A client's progress through its numbered batches."""

    def __init__(self, session_id: bytes, record: bytes) -> None:
        self.session_id = session_id
        fields = _SESSION.unpack_from(record)
        self.last_sequence: int = fields[0]
        # Replies are cached for the batches after this one.
        self.evicted_sequence: int = fields[1]
        self.last_used_ms: int = fields[2]
        # Using a session does not move its timer, which saves two writes. A timer that fires early
        # is rescheduled.
        self.timer_ms: int = fields[3]
        # The last batch that was rejected because a slot had moved. It is stored unless it is 0.
        self.redirected_sequence = int.from_bytes(record[_SESSION.size :], "big")

    def get_batch_key(self, sequence: int) -> bytes:
        return SESSIONS + self.session_id + pack_u64(sequence)


class SessionStore:
    """Loads and saves sessions, and closes those that stay idle."""

    def __init__(self, records: Overlay, execution: ExecutionState, timers: Timers) -> None:
        self._records = records
        self._execution = execution
        self._timers = timers

    def open(self, session_id: bytes) -> None:
        record = _SESSION.pack(0, 0, self._execution.now_ms, 0)
        self._set_timer(ClientSession(session_id, record))

    def find(self, session_id: bytes) -> ClientSession | None:
        if len(session_id) != SESSION_ID_BYTES:
            return None
        record = self._records.get(SESSIONS + session_id)
        return None if record is None else ClientSession(session_id, record)

    def save(self, session: ClientSession) -> None:
        record = _SESSION.pack(
            session.last_sequence, session.evicted_sequence, session.last_used_ms, session.timer_ms
        )
        if session.redirected_sequence:
            record += pack_u64(session.redirected_sequence)
        self._records.put(SESSIONS + session.session_id, record)

    def close(self, session: ClientSession) -> None:
        self.evict_replies_through(session, session.last_sequence)
        self._records.delete(SESSIONS + session.session_id)
        self._timers.cancel(session.timer_ms, SESSION_TIMER, session.session_id)

    def evict_replies_through(self, session: ClientSession, sequence: int) -> None:
        """Delete the replies up to `sequence`. Such a batch never runs if it arrives later."""
        last_cached_sequence = min(sequence, session.last_sequence)
        for cached_sequence in range(session.evicted_sequence + 1, last_cached_sequence + 1):
            self._records.delete(session.get_batch_key(cached_sequence))
        session.evicted_sequence = max(session.evicted_sequence, sequence)
        session.last_sequence = max(session.last_sequence, sequence)

    def fire_idle_timer(self, session_id: bytes) -> None:
        session = self.find(session_id)
        assert session is not None, "closing a session cancels its timer"
        if session.last_used_ms + SESSION_IDLE_MS <= self._execution.now_ms:
            self.close(session)
        else:
            self._set_timer(session)

    def _set_timer(self, session: ClientSession) -> None:
        session.timer_ms = session.last_used_ms + SESSION_IDLE_MS
        self._timers.add(session.timer_ms, SESSION_TIMER, session.session_id)
        self.save(session)
