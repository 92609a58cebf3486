"""Makes Celery's Redis transport receive each task atomically.

Kombu pops a task with BRPOP, and then adds it to its `unacked` hash with a second request. A broken
connection or a crash between the two loses the task. The channels here do both in one script, so
kombu restores the task after its `visibility_timeout`.
"""

import time
import uuid
from queue import Empty
from typing import Any

from kombu.transport import redis as redis_transport
from kombu.utils import json

# KEYS: the unacked hash, its index, and the lists in order of priority.
# ARGV: the delivery tag, the time, and for each list its queue's name in JSON, or "" if the queue's
# messages are not acknowledged. The pop is last, so that a rejected write loses nothing.
_RECEIVE_SCRIPT = """
for i = 3, #KEYS do
    local message = redis.call('lindex', KEYS[i], -1)
    if message then
        if ARGV[i] ~= '' then
            redis.call('zadd', KEYS[2], ARGV[2], ARGV[1])
            redis.call('hset', KEYS[1], ARGV[1], '[' .. message .. ', "", ' .. ARGV[i] .. ']')
        end
        return {i - 3, redis.call('rpop', KEYS[i])}
    end
end
"""


def enable_atomic_receive() -> None:
    """Use the atomic channels for this process's `redis`, `rediss` and `sentinel` broker URLs."""
    # Kombu forgets a `broker_transport` setting when it switches to the next URL of a list.
    redis_transport.Transport.Channel = _AtomicChannel
    redis_transport.SentinelTransport.Channel = _AtomicSentinelChannel


class _AtomicChannel(redis_transport.Channel):
    """Replaces BRPOP with the script, and waits with a BLMOVE that leaves its list unchanged."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._no_ack_queues: set[str] = set()
        self._polled_lists: list[tuple[str, str]] = []  # The queue and key of each list.
        self._last_received_key = ""
        self._delivery_tag = ""
        self._should_wait = False
        super().__init__(*args, **kwargs)

    def basic_consume(self, queue: str, no_ack: bool, *args: Any, **kwargs: Any) -> Any:
        if no_ack or not self.ack_emulation:
            self._no_ack_queues.add(queue)
        else:
            self._no_ack_queues.discard(queue)
        return super().basic_consume(queue, no_ack, *args, **kwargs)

    def _brpop_start(self, timeout: float | None = None) -> None:
        queues = self._queue_cycle.consume(len(self.active_queues))
        if not queues:
            return
        self._polled_lists = [
            (queue, self.global_keyprefix + self._q_for_pri(queue, priority))
            for priority in self.priority_steps
            for queue in queues
        ]
        command = self._build_wait(timeout) if self._should_wait else self._build_receive()
        self._in_poll: Any = self.client.connection
        self._brpop_sent_at: Any = time.monotonic()
        self.client.connection.send_command(*command)

    def _build_wait(self, timeout: float | None) -> list[Any]:
        # BLMOVE waits on one list. The script checks the others after each timeout.
        keys = [key for _, key in self._polled_lists]
        key = self._last_received_key if self._last_received_key in keys else keys[0]
        return ["BLMOVE", key, key, "RIGHT", "RIGHT", timeout or self.brpop_timeout or 1]

    def _build_receive(self) -> list[Any]:
        self._delivery_tag = str(uuid.uuid4())
        keys = [self.global_keyprefix + key for key in (self.unacked_key, self.unacked_index_key)]
        args: list[Any] = [self._delivery_tag, time.time()]
        for queue, key in self._polled_lists:
            keys.append(key)
            args.append("" if queue in self._no_ack_queues else json.dumps(queue))
        return ["EVAL", _RECEIVE_SCRIPT, len(keys), *keys, *args]

    def _brpop_read(self, **options: Any) -> bool:
        try:
            reply = self.client.connection.read_response()
        finally:
            self._in_poll = None
        was_waiting = self._should_wait
        self._should_wait = not was_waiting and reply is None
        if was_waiting or reply is None:
            raise Empty
        list_index, payload = reply
        queue, self._last_received_key = self._polled_lists[list_index]
        message = json.loads(payload)
        # Kombu then overwrites the script's record with its own, and deletes it on acknowledgement.
        message["properties"]["delivery_tag"] = self._delivery_tag
        self._queue_cycle.rotate(queue)
        self.connection._deliver(message, queue)
        return True


class _AtomicSentinelChannel(_AtomicChannel, redis_transport.SentinelChannel):
    pass
