"""Notifications from the state machine to blocked reads and to its own node."""

from collections.abc import Callable
from typing import final

from tidelog_node.keyspace.delivery_counters import DeliveryCounters
from tidelog_node.limits import DATABASE_COUNT


@final
class KeyWatch:
    """A set of keys on which reads are blocked, and those of them that have changed."""

    def __init__(self) -> None:
        # By database.
        self.keys: list[set[bytes]] = [set() for _ in range(DATABASE_COUNT)]
        # The (db, key) pairs that changed since their readers were last served, in order. Each maps
        # to the names of the groups that changed, or to None if any reader is affected.
        self.ready: dict[tuple[int, bytes], dict[bytes, None] | None] = {}

    def mark_key(self, db: int, key: bytes) -> None:
        keys = self.keys[db]
        if len(keys) and key in keys:
            self.ready[db, key] = None

    def mark_group(self, db: int, key: bytes, group_name: bytes) -> None:
        if key in self.keys[db]:
            group_names = self.ready.setdefault((db, key), {})
            if group_names is not None:
                group_names[group_name] = None

    def mark_database(self, db: int) -> None:
        for key in sorted(self.keys[db]):
            self.ready[db, key] = None

    def take_ready(self) -> dict[tuple[int, bytes], dict[bytes, None] | None]:
        ready, self.ready = self.ready, {}
        return ready

    def clear(self) -> None:
        self.ready.clear()
        for keys in self.keys:
            keys.clear()


class KeyChangeListener:
    """Receives every change to a key. It runs during a command, so it must not access the state."""

    def handle_key_changed(self, key: bytes) -> None:
        raise NotImplementedError

    def handle_flush(self) -> None:
        raise NotImplementedError


class EventBus:
    """Collects the key changes that wake blocked reads, and calls this node's topic listeners.

    The `notify` methods decide when waiters are served, so every replica must make the same calls.
    """

    def __init__(self) -> None:
        # The keys of the reads that only this node knows of, and the keys of the waiters.
        self.local_watch = KeyWatch()
        self.waiter_watch = KeyWatch()
        # True while listeners run. They are front-end code, which must not be suspended.
        self.is_emitting = False
        # Set by `emit`, so that the other nodes apply the event without delay.
        self.has_emitted = False
        # The front end that has pub/sub subscribers replaces it.
        self.has_subscribers: Callable[[], bool] = lambda: False
        # Set only while a client tracks keys, so that other writes do not pay for it.
        self.key_listener: KeyChangeListener | None = None
        # The receiver of the reply to the running command, if that is on this node.
        self.current_handler: object = None
        # Here because the bus outlives the state, which a snapshot replaces.
        self.delivery_counters = DeliveryCounters()
        self._listeners: dict[str, list[Callable[[list[bytes]], None]]] = {}

    def notify_key_changed(self, db: int, key: bytes) -> None:
        """Record a change that may unblock any reader of `key`."""
        self.local_watch.mark_key(db, key)
        self.waiter_watch.mark_key(db, key)

    def notify_group_changed(self, db: int, key: bytes, group_name: bytes) -> None:
        """Record a change that may unblock only the readers of one consumer group."""
        self.local_watch.mark_group(db, key, group_name)
        self.waiter_watch.mark_group(db, key, group_name)

    def notify_database_changed(self, db: int) -> None:
        self.local_watch.mark_database(db)
        self.waiter_watch.mark_database(db)

    def add_listener(self, topic: str, listener: Callable[[list[bytes]], None]) -> None:
        """`listener` runs during a command, so it must not access the replicated state."""
        self._listeners.setdefault(topic, []).append(listener)

    def emit(self, topic: str, details: list[bytes]) -> None:
        self.has_emitted = True
        self.call_listeners(topic, details)

    def call_listeners(self, topic: str, details: list[bytes]) -> None:
        """Like `emit`, for a published message. A node with subscribers is never deferred."""
        listeners = self._listeners.get(topic)
        if listeners is not None:
            was_emitting, self.is_emitting = self.is_emitting, True
            for listener in listeners:
                listener(details)
            self.is_emitting = was_emitting
