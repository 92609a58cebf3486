"""Pub/sub subscriptions of this node's clients."""

import asyncio
from collections import deque
from typing import Final

from mypy_extensions import i64

from tidelog_node.commands.pubsub import build_subscription_update
from tidelog_node.commands.request import Request
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.replies import PushReply, ReplySequence
from tidelog_node.frontends.resp.session import ITEM_BYTES, ConnectionSession
from tidelog_node.frontends.resp.unsubscriptions import (
    Subscription,
    Unsubscription,
    UnsubscriptionQueue,
)
from tidelog_node.keyspace.slots import SERVED, get_slot
from tidelog_node.monotonic_clock import read_monotonic_seconds
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.glob import Glob
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.pubsub.subscriptions import (
    CHANNEL,
    PATTERN,
    PUBLISHED,
    SHARD_CHANNEL,
    SHARD_PUBLISHED,
    has_subscribers,
)
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.state_machine.transaction import PrecomputedReply

_RESYNC_DELAY_SECONDS: Final = 0.1
_REACHABLE_CACHE_SECONDS: Final = 0.1
_MESSAGE_OVERHEAD_BYTES: Final = 256
# How many subscriptions one report carries, and one iteration of the event loop removes.
_BATCH_SIZE: Final = 4096
_BYTES_PER_WORK_UNIT: Final = 256


class Subscriber(ReplyHandler):
    """The part of a connection that `SubscriptionRegistry` depends on."""

    def __init__(self, session: ConnectionSession) -> None:
        super().__init__()
        self.session = session
        self.unsubscriptions = UnsubscriptionQueue()
        self.may_have_missed_messages = False
        # The calls of `_remove_subscriptions` that are scheduled for it.
        self.scheduled_removal_count = 0

    def close_after_missed_messages(self) -> None:
        """Redis clients detect lost messages by a disconnect, so confirm nothing further."""
        self.may_have_missed_messages = True
        self.close_when_done()

    def uses_resp3(self) -> bool:
        raise NotImplementedError

    def push_message(
        self, message: Reply, size_bytes: i64, subscription: Subscription | None = None
    ) -> None:
        """Send a push. `size_bytes` is an estimate of its memory."""
        raise NotImplementedError

    def close_when_done(self) -> None:
        """Accept no more commands, and close once the commands in progress have replies."""
        raise NotImplementedError


class PushBuffer:
    """Holds a subscriber's messages until the reply that must precede them is ready."""

    def __init__(self) -> None:
        self.size_bytes: i64 = 0
        self._messages: list[Reply] = []

    def add_message(self, message: Reply, size_bytes: i64) -> None:
        self._messages.append(message)
        self.size_bytes += size_bytes

    def take_messages(self) -> ReplySequence:
        messages = ReplySequence(self._messages)
        self._messages = []
        self.size_bytes = 0
        return messages


class _Topic:
    """The subscriptions to one channel or pattern, in order of arrival."""

    def __init__(self) -> None:
        self.subscriptions: dict[Subscriber, Subscription] = {}
        # Excludes those that an UNSUBSCRIBE has ended.
        self.active_count = 0


class SubscriptionRegistry(ReplyHandler):
    """Delivers published messages to local subscribers, and replicates their counts.

    A subscription is a kind (such as `CHANNEL`) and a name. On the Sentinel port `node` is
    None, and neither messages nor counts leave the process.
    """

    def __init__(self, node: Node | None) -> None:
        super().__init__()
        self._node = node
        self.node_id = 0 if node is None else node.settings.node_id
        # Indexed by kind and then by name.
        self._topics: dict[bytes, dict[bytes, _Topic]] = {
            CHANNEL: {},
            PATTERN: {},
            SHARD_CHANNEL: {},
        }
        # Each subscriber's active subscriptions, by kind and name.
        self._subscriptions: dict[Subscriber, dict[tuple[bytes, bytes], Subscription]] = {}
        self._globs: dict[bytes, Glob] = {}
        self._unreported_names: set[tuple[bytes, bytes]] = set()
        # Those that made a change since the last report, and before each report in flight.
        self._unreported_subscribers: list[Subscriber] = []
        self._reported_subscribers: deque[list[Subscriber]] = deque()
        # A set, in order of arrival: those whose barrier follows the next report.
        self._barrier_subscribers: dict[Subscriber, None] = {}
        self._resync_timer: asyncio.TimerHandle | None = None
        self._reachable_node_ids: set[int] = set()
        self._reachable_expires_at = 0.0
        if node is not None:
            node.events.add_listener(PUBLISHED, self.deliver_message)
            node.events.add_listener(SHARD_PUBLISHED, self._deliver_shard_message)
            node.events.add_listener("restored", self._close_subscribers)
            node.events.has_subscribers = lambda: bool(self._subscriptions)
            self._schedule_resync()

    def get_names(self, subscriber: Subscriber, kind: bytes) -> list[bytes]:
        return [
            name
            for other_kind, name in self._subscriptions.get(subscriber, ())
            if other_kind == kind
        ]

    def count_names(self, kind: bytes) -> int:
        return len(self._topics[kind])

    def subscribe(self, subscriber: Subscriber, kind: bytes, name: bytes) -> None:
        subscriptions = self._subscriptions.setdefault(subscriber, {})
        if (kind, name) not in subscriptions:
            subscriptions[kind, name] = self._add_subscription(subscriber, kind, name)
            subscriber.session.subscription_bytes += ITEM_BYTES + len(name)
            subscriber.session.shard_channel_count += kind == SHARD_CHANNEL
            subscriber.session.subscription_count = len(subscriptions)
        self._record_change(subscriber, kind, name)

    def unsubscribe(
        self,
        subscriber: Subscriber,
        kind: bytes,
        name: bytes,
        unsubscription: Unsubscription | None = None,
    ) -> None:
        """With `unsubscription`, the subscriber's newest, delivery continues until it finishes."""
        if not self._is_subscribed(subscriber, kind, name):
            return
        subscription = self._subscriptions[subscriber].pop((kind, name))
        if unsubscription is None:
            self._remove_subscription(subscriber, subscription)
        else:
            subscription.end_number = subscriber.unsubscriptions.started_count
            unsubscription.subscriptions.append(subscription)
            self._topics[kind][name].active_count -= 1
        subscriber.session.subscription_count -= 1
        subscriber.session.shard_channel_count -= kind == SHARD_CHANNEL
        subscriber.session.subscription_bytes -= ITEM_BYTES + len(name)
        if not subscriber.session.subscription_count:
            del self._subscriptions[subscriber]
        self._record_change(subscriber, kind, name)

    def finish_unsubscriptions(self, subscriber: Subscriber, last_number: i64) -> None:
        """Stop delivery for the subscriber's UNSUBSCRIBE commands up to `last_number`."""
        self._remove_subscriptions(
            subscriber, subscriber.unsubscriptions.finish_commands(last_number)
        )

    def unsubscribe_all(self, subscriber: Subscriber) -> None:
        """Stop delivery to `subscriber` now, and remove its subscriptions in batches."""
        self.finish_unsubscriptions(subscriber, subscriber.unsubscriptions.started_count)
        subscriptions = self._subscriptions.pop(subscriber, None)
        if subscriptions is not None:
            subscriber.session.subscription_count = subscriber.session.shard_channel_count = 0
            subscriber.session.subscription_bytes = 0
            self._remove_subscriptions(subscriber, list(subscriptions.values()))

    def remove_unserved_channels(self, slot_states: bytes) -> None:
        """Call when slots leave this shard. `sunsubscribe` makes a client subscribe elsewhere."""
        names = list(self._topics[SHARD_CHANNEL])
        asyncio.get_running_loop().call_soon(self._remove_channels, names, slot_states)

    def _remove_channels(self, names: list[bytes], slot_states: bytes) -> None:
        work_count = 0
        while names and work_count < _BATCH_SIZE:
            name = names.pop()
            work_count += 1 + len(name) // _BYTES_PER_WORK_UNIT
            if slot_states[get_slot(name)] == SERVED:
                continue
            topic = self._topics[SHARD_CHANNEL].get(name)
            for subscriber in [] if topic is None else list(topic.subscriptions):
                work_count += 1
                if self._is_subscribed(subscriber, SHARD_CHANNEL, name):
                    self.unsubscribe(subscriber, SHARD_CHANNEL, name)
                    push = PushReply(
                        [b"sunsubscribe", name, subscriber.session.shard_channel_count]
                    )
                    subscriber.push_message(push, _MESSAGE_OVERHEAD_BYTES + len(name))
        self.report_counts()
        if names:
            asyncio.get_running_loop().call_soon(self._remove_channels, names, slot_states)

    def _add_subscription(self, subscriber: Subscriber, kind: bytes, name: bytes) -> Subscription:
        topic = self._topics[kind].get(name)
        if topic is None:
            if kind == PATTERN:
                self._globs[name] = Glob(name)
            topic = self._topics[kind][name] = _Topic()
        # It replaces any subscription that has ended, but has yet to be removed.
        previous = topic.subscriptions.get(subscriber)
        if previous is None or previous.end_number:
            topic.active_count += 1
        subscription = Subscription(kind, name, subscriber.unsubscriptions.started_count)
        if previous is not None:
            subscription.predecessor = subscriber.unsubscriptions.find_draining(previous)
        topic.subscriptions[subscriber] = subscription
        return subscription

    def _remove_subscriptions(
        self, subscriber: Subscriber, subscriptions: list[Subscription]
    ) -> None:
        if not subscriptions:
            return
        for _ in range(min(len(subscriptions), _BATCH_SIZE)):
            self._remove_subscription(subscriber, subscriptions.pop())
        loop = asyncio.get_running_loop()
        if self._unreported_names:
            # Deferred, because a connection can be closed while a command is being applied.
            loop.call_soon(self.report_counts)
        if subscriptions:
            subscriber.scheduled_removal_count += 1
            loop.call_soon(self._continue_removal, subscriber, subscriptions)

    def _continue_removal(self, subscriber: Subscriber, subscriptions: list[Subscription]) -> None:
        subscriber.scheduled_removal_count -= 1
        self._remove_subscriptions(subscriber, subscriptions)

    def _remove_subscription(self, subscriber: Subscriber, subscription: Subscription) -> None:
        kind, name = subscription.kind, subscription.name
        topic = self._topics[kind].get(name)
        if topic is None or topic.subscriptions.get(subscriber) is not subscription:
            return
        del topic.subscriptions[subscriber]
        if not subscription.end_number:
            topic.active_count -= 1
            self._unreported_names.add((kind, name))
        if not topic.subscriptions:
            del self._topics[kind][name]
            if kind == PATTERN:
                del self._globs[name]

    def _is_subscribed(self, subscriber: Subscriber, kind: bytes, name: bytes) -> bool:
        subscriptions = self._subscriptions.get(subscriber)
        return subscriptions is not None and (kind, name) in subscriptions

    def _record_change(self, subscriber: Subscriber, kind: bytes, name: bytes) -> None:
        self._unreported_names.add((kind, name))
        self._unreported_subscribers.append(subscriber)
        if max(len(self._unreported_names), len(self._unreported_subscribers)) >= _BATCH_SIZE:
            self.report_counts()

    def deliver_message(self, event_args: list[bytes]) -> None:
        if not (self._topics[CHANNEL] or self._globs):
            return
        channel, message = event_args
        size_bytes = _MESSAGE_OVERHEAD_BYTES + len(channel) + len(message)
        # PUBLISH may be preempted between channels, but not between the subscribers of one channel.
        preemption = Preemption() if self._node is None else self._node.state.preemption
        self._push_to_subscribers(
            CHANNEL, channel, PushReply([b"message", channel, message]), size_bytes, preemption
        )
        if not self._globs:
            return
        for pattern, glob in list(self._globs.items()):
            if glob.matches(channel, preemption):
                push = PushReply([b"pmessage", pattern, channel, message])
                self._push_to_subscribers(PATTERN, pattern, push, size_bytes, preemption)

    def _deliver_shard_message(self, event_args: list[bytes]) -> None:
        assert self._node is not None
        channel, message = event_args
        size_bytes = _MESSAGE_OVERHEAD_BYTES + len(channel) + len(message)
        push, preemption = PushReply([b"smessage", channel, message]), self._node.state.preemption
        self._push_to_subscribers(SHARD_CHANNEL, channel, push, size_bytes, preemption)

    def _push_to_subscribers(
        self, kind: bytes, name: bytes, push: PushReply, size_bytes: int, preemption: Preemption
    ) -> None:
        topic = self._topics[kind].get(name)
        if topic is None:
            return
        subscriptions = list(topic.subscriptions.items())
        for subscriber, subscription in subscriptions:
            draining = subscriber.unsubscriptions.find_draining(subscription)
            if draining is not None or self._is_subscribed(subscriber, kind, name):
                subscriber.push_message(push, size_bytes, draining or subscription)
        preemption.add_work(len(subscriptions))

    def get_reachable_node_ids(self) -> set[int]:
        if self._node is not None and read_monotonic_seconds() > self._reachable_expires_at:
            members = self._node.get_status().members
            self._reachable_node_ids = {member.node_id for member in members if member.reachable}
            self._reachable_expires_at = read_monotonic_seconds() + _REACHABLE_CACHE_SECONDS
        return self._reachable_node_ids

    def report_counts(self, is_complete: bool = False) -> None:
        """Submit the changed counts. With `is_complete`, they replace all of this node's counts."""
        changed_names, self._unreported_names = self._unreported_names, set()
        subscribers, self._unreported_subscribers = self._unreported_subscribers, []
        if self._node is not None and (changed_names or is_complete):
            self._reported_subscribers.append(subscribers)
            counts: list[tuple[bytes, bytes, int]] = []
            for kind, name in changed_names:
                topic = self._topics[kind].get(name)
                counts.append((kind, name, 0 if topic is None else topic.active_count))
            self._node.submit(self, build_subscription_update(self.node_id, counts, is_complete))

    def request_barrier(self, subscriber: Subscriber) -> bool:
        """Report the counts soon, and then submit an empty request for `subscriber`.

        The commands of one iteration of the event loop share a report. Return False if `subscriber`
        already has a barrier that will follow it.
        """
        if subscriber in self._barrier_subscribers:
            return False
        if not self._barrier_subscribers:
            asyncio.get_running_loop().call_soon(self._submit_barriers)
        self._barrier_subscribers[subscriber] = None
        return True

    def _submit_barriers(self) -> None:
        assert self._node is not None
        subscribers, self._barrier_subscribers = self._barrier_subscribers, {}
        self.report_counts()
        for subscriber in subscribers:
            if subscriber.scheduled_removal_count:
                self.request_barrier(subscriber)  # More of its counts have yet to change.
            else:
                self._node.submit(subscriber, PrecomputedReply(None))

    def on_reply(self, request: Request, reply: Reply) -> None:
        subscribers = self._reported_subscribers.popleft()
        if isinstance(reply, CommandError):
            # Other nodes may not know these subscribers, and then do not log their messages.
            for subscriber in subscribers:
                subscriber.close_after_missed_messages()
            self._schedule_resync()

    def _schedule_resync(self) -> None:
        if self._resync_timer is None:
            self._resync_timer = asyncio.get_running_loop().call_later(
                _RESYNC_DELAY_SECONDS, self._resync_counts
            )

    def _resync_counts(self) -> None:
        """Replace counts that are stale after a restart of this node or a failed report."""
        assert self._node is not None
        self._resync_timer = None
        if not self._node.is_ready:
            self._schedule_resync()
        elif self._subscriptions or has_subscribers(self._node.state.records, self.node_id):
            self._unreported_names = {key for keys in self._subscriptions.values() for key in keys}
            self.report_counts(is_complete=True)

    def _close_subscribers(self, event_args: list[bytes]) -> None:
        """A snapshot skips messages."""
        subscribers = [*self._subscriptions, *self._unreported_subscribers]
        for reported_subscribers in self._reported_subscribers:
            subscribers += reported_subscribers
        for subscriber in subscribers:
            subscriber.close_after_missed_messages()
