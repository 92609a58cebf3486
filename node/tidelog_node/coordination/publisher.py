"""Relays the messages that are published on this shard to the other shards, which log them.

Every replica keeps the recent messages, and the leader sends them, one batch at a time for each
shard. A message's position in this shard's log identifies it, and the target skips the positions
that it has seen. So a failed call, or a new leader, sends messages again without duplicating any.
"""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple

from tidelog_node.cluster.host import Host
from tidelog_node.coordination.calls import ReplyCallback, get_shard_store
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.pubsub.relay import RELAY_REQUESTED
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.replica import Replica

# A shard that is further behind than either limit misses the oldest messages.
MAX_AGE_MS: Final = 10_000
MAX_BUFFER_BYTES: Final = 32 * MIB

_MESSAGE_OVERHEAD_BYTES: Final = 384
_MAX_BATCH_BYTES: Final = MIB
_TICK_MS: Final = 100


class _Message(NamedTuple):
    log_ms: int
    # Its log time, log index and index within that entry. Later messages compare greater.
    position: bytes
    channel: bytes
    data: bytes

    def get_size_bytes(self) -> int:
        return _MESSAGE_OVERHEAD_BYTES + len(self.channel) + len(self.data)


class ShardPublisher:
    """One buffer serves all targets, so memory does not depend on how many of them are down."""

    def __init__(
        self,
        host: Host,
        replica: Replica,
        call: Callable[[int, list[bytes], ReplyCallback], None],
        log: RateLimitedLogger,
    ) -> None:
        self._host = host
        self._replica = replica
        self._call = call
        self._log = log
        # By a node-local sequence number, from `_first_sequence` up to `_next_sequence`.
        self._messages: dict[int, _Message] = {}
        self._first_sequence = 0
        self._next_sequence = 0
        self._size_bytes = 0
        # The log index of the newest message, and how many messages that entry has published.
        self._entry_index = 0
        self._entry_message_count = 0
        # By shard ID: the first sequence number that it has not acknowledged to this leader.
        self._cursors: dict[int, int] = {}
        self._busy_shard_ids: set[int] = set()
        self._is_send_scheduled = False
        self._is_ticking = False
        replica.events.add_listener(RELAY_REQUESTED, self._add_message)
        replica.events.add_listener("leader", lambda _: self._cursors.clear())

    def _add_message(self, event_args: list[bytes]) -> None:
        applied_state = self._replica.applier.applied_state
        if applied_state.index != self._entry_index:
            self._entry_index, self._entry_message_count = applied_state.index, 0
        self._entry_message_count += 1
        fields = (applied_state.time_ms, applied_state.index, self._entry_message_count)
        message = _Message(applied_state.time_ms, b"".join(map(pack_u64, fields)), *event_args)
        self._messages[self._next_sequence] = message
        self._next_sequence += 1
        self._size_bytes += message.get_size_bytes()
        self._drop_old_messages()
        if self._replica.raft.is_leader and not self._is_send_scheduled:
            self._is_send_scheduled = True
            self._host.call_soon(self._send_batches)
        if not self._is_ticking:
            self._is_ticking = True
            self._host.call_later(_TICK_MS, self._tick)

    def _drop_old_messages(self) -> None:
        min_log_ms = self._replica.raft.clock_ms - MAX_AGE_MS
        while self._messages and (
            self._messages[self._first_sequence].log_ms < min_log_ms
            or (self._size_bytes > MAX_BUFFER_BYTES and len(self._messages) > 1)
        ):
            self._size_bytes -= self._messages.pop(self._first_sequence).get_size_bytes()
            self._first_sequence += 1

    def _tick(self) -> None:
        """Repeat failed calls. It runs only while there are messages."""
        self._drop_old_messages()
        self._send_batches()
        self._is_ticking = bool(self._messages)
        if self._is_ticking:
            self._host.call_later(_TICK_MS, self._tick)

    def _send_batches(self) -> None:
        self._is_send_scheduled = False
        state = get_shard_store(self._replica).state
        if state is not None:
            for target_id in state.shard_map.shards:
                if target_id != state.shard_id:
                    self._send_batch(state.shard_id, target_id)

    def _send_batch(self, source_id: int, target_id: int) -> None:
        if target_id in self._busy_shard_ids or not self._replica.raft.is_leader:
            return
        sequence = self._cursors.setdefault(target_id, self._first_sequence)
        if sequence < self._first_sequence:
            self._log.warn("a shard is missing published messages", shard_id=target_id)
            sequence = self._cursors[target_id] = self._first_sequence
        if sequence == self._next_sequence:
            return
        args, size_bytes = [b"relaymessages", b"%d" % source_id], 0
        while sequence < self._next_sequence and size_bytes < _MAX_BATCH_BYTES:
            message = self._messages[sequence]
            args += [message.position, message.channel, message.data]
            size_bytes += message.get_size_bytes()
            sequence += 1
        self._busy_shard_ids.add(target_id)
        self._call(target_id, args, partial(self._handle_reply, source_id, target_id, sequence))

    def _handle_reply(self, source_id: int, target_id: int, sequence: int, reply: Reply) -> None:
        if isinstance(reply, CommandError):
            self._host.call_later(_TICK_MS, partial(self._busy_shard_ids.discard, target_id))
        else:
            self._busy_shard_ids.discard(target_id)
            self._cursors[target_id] = sequence
            self._send_batch(source_id, target_id)
