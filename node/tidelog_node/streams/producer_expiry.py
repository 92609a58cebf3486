"""The timers that expire IDMP requests.

A timer's payload is the database and the stream's object ID. For a producer's window, the IDMP
epoch and the producer's hash follow.
"""

from typing import Final

from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.timers import PRODUCER_TIMER, STREAM_KEYS_TIMER
from tidelog_node.streams.retained_keys import KeyExpiryTimer
from tidelog_node.streams.stream import Stream
from tidelog_node.streams.timers import find_timer_stream, read_payload_id

_MIN_INTERVAL_MS: Final = 1000
_MAX_DUE_MS: Final = 0x7FFF_FFFF_FFFF_FFFF
_PRODUCER_OFFSET: Final = 17


class ProducerExpiry:
    """Keeps one timer for each producer that has a window, and one for a stream's retained keys."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace

    def record_request(
        self, stream: Stream, producer: bytes, request: bytes, entry_id: int
    ) -> None:
        """Track `request` in `stream`, and start the timer if `producer` is new."""
        producers = stream.get_or_create_producers()
        if producers.record_request(producer, request, entry_id):
            payload = stream.get_timer_payload() + pack_u64(producers.epoch) + producer
            self._set_timer(producers.get_expiry_ms(entry_id), payload)

    def fire_timer(self, payload: bytes) -> None:
        stream = find_timer_stream(self._keyspace, payload)
        if stream is None:
            return
        producers = stream.get_or_create_producers()
        if producers.epoch == read_payload_id(payload, 1):
            unix_ms = self._keyspace.get_unix_ms()
            next_unix_ms = producers.expire_requests(payload[_PRODUCER_OFFSET:], unix_ms)
            if next_unix_ms is not None:
                self._set_timer(next_unix_ms, payload)

    def retain_key(self, stream: Stream, key: bytes, entry_id: int, ttl_ms: int) -> None:
        table = stream.get_or_create_producers().retained_keys
        expiry_ms = self._keyspace.execution.now_ms + ttl_ms
        table.put(key, entry_id, expiry_ms, self._get_key_timer(stream))

    def fire_keys_timer(self, payload: bytes) -> None:
        # This loads an expired stream too, because a clock correction may restore it.
        stream = self._keyspace.store.load_by_id(payload[0], read_payload_id(payload, 0))
        if isinstance(stream, Stream):
            table = stream.get_or_create_producers().retained_keys
            table.expire_keys(self._keyspace.execution.now_ms, self._get_key_timer(stream))

    def handle_delete(self, stream: Stream) -> None:
        if stream.producers is not None:
            stream.producers.retained_keys.cancel_timer(self._get_key_timer(stream))

    def _get_key_timer(self, stream: Stream) -> KeyExpiryTimer:
        payload = stream.get_timer_payload()
        return KeyExpiryTimer(self._keyspace.timers, STREAM_KEYS_TIMER, payload)

    def _set_timer(self, unix_ms: int, payload: bytes) -> None:
        keyspace = self._keyspace
        due_ms = max(
            keyspace.clock.to_log_ms(unix_ms), keyspace.execution.now_ms + _MIN_INTERVAL_MS
        )
        keyspace.timers.add(min(due_ms, _MAX_DUE_MS), PRODUCER_TIMER, payload)
