"""The UNSUBSCRIBE commands of one connection that have yet to be confirmed.

A node may not have applied a message that another node has already acknowledged. So a subscription
keeps receiving messages until the read barrier of its UNSUBSCRIBE, and they precede the
confirmation. The connection's later SUBSCRIBE commands still take effect immediately.
"""

from collections import deque
from typing import final

from mypy_extensions import i64

from tidelog_node.frontends.resp.replies import ReplySequence
from tidelog_node.protocol.replies import Reply


@final
class Subscription:
    """Its numbers identify UNSUBSCRIBE commands, which each connection counts from 1."""

    def __init__(self, kind: bytes, name: bytes, start_number: i64) -> None:
        self.kind = kind
        self.name = name
        # The last command before it was made, and the command that ends it or 0.
        self.start_number = start_number
        self.end_number: i64 = 0
        # An ended subscription to the same name. It takes the messages while it is draining.
        self.predecessor: Subscription | None = None


@final
class Unsubscription:
    """One command: the subscriptions that it ends, and the messages before its confirmation."""

    def __init__(self) -> None:
        self.subscriptions: list[Subscription] = []
        self.messages = ReplySequence([])
        self.size_bytes: i64 = 0


@final
class UnsubscriptionQueue:
    """The unconfirmed commands, oldest first."""

    def __init__(self) -> None:
        self.started_count: i64 = 0
        self.finished_count: i64 = 0
        # The memory of all their messages.
        self.size_bytes: i64 = 0
        self._pending: deque[Unsubscription] | None = None

    def is_draining(self, subscription: Subscription) -> bool:
        """Return True if `subscription` has been ended by a command that is not finished."""
        return subscription.end_number > self.finished_count

    def find_draining(self, subscription: Subscription) -> Subscription | None:
        """Return the older of `subscription` and its predecessor that is draining."""
        predecessor = subscription.predecessor
        if predecessor is not None and self.is_draining(predecessor):
            return predecessor
        subscription.predecessor = None
        return subscription if self.is_draining(subscription) else None

    def start_command(self) -> Unsubscription:
        if self._pending is None:
            self._pending = deque()
        unsubscription = Unsubscription()
        self._pending.append(unsubscription)
        self.started_count += 1
        return unsubscription

    def add_message(self, subscription: Subscription, message: Reply, size_bytes: i64) -> bool:
        """Give `message` to the first command after `subscription`. Return False if none exists."""
        preceding_count = max(subscription.start_number, self.finished_count)
        if self._pending is None or preceding_count == self.started_count:
            return False
        unsubscription = self._pending[preceding_count - self.finished_count]
        unsubscription.messages.replies.append(message)
        unsubscription.size_bytes += size_bytes
        self.size_bytes += size_bytes
        return True

    def finish_commands(self, last_number: i64) -> list[Subscription]:
        """Finish the commands up to `last_number`, and return the subscriptions that they end."""
        subscriptions: list[Subscription] = []
        while self._pending is not None and self.finished_count < last_number:
            unsubscription = self._pending.popleft()
            subscriptions += unsubscription.subscriptions
            self.size_bytes -= unsubscription.size_bytes
            self.finished_count += 1
        return subscriptions
