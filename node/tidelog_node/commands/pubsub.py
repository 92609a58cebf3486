"""The pub/sub commands. A message is logged, and each node delivers it to its own subscribers.

A message that no other node has a subscriber for is delivered after a read barrier instead.
"""

from collections.abc import Callable
from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help, declare_local
from tidelog_node.commands.flags import (
    FAST,
    INTERNAL,
    LOGGED,
    NO_KEY_ACCESS,
    SUBSCRIBER_MODE,
    TAKES_CHANNEL,
    TAKES_CHANNEL_PATTERNS,
    TAKES_CHANNELS,
)
from tidelog_node.commands.request import CommandSpec, Request, TypedRequest
from tidelog_node.keyspace.slots import SlotTable
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.glob import check_pattern, compile_glob
from tidelog_node.protocol.replies import OK, Status
from tidelog_node.pubsub.relay import RELAY_REQUESTED, get_relayed_position, set_relayed_position
from tidelog_node.pubsub.subscriptions import (
    CHANNEL,
    PATTERN,
    PUBLISHED,
    SHARD_CHANNEL,
    SHARD_PUBLISHED,
    count_subscribers,
)
from tidelog_node.versions import VERSION_2

_NO_NODE_IDS: Final[set[int]] = set()


class SubscriberCountRequest(TypedRequest):
    """A command whose reply counts subscribers. `operands` are the arguments after its name."""

    def __init__(self, operands: list[bytes]) -> None:
        super().__init__()
        self.operands = operands
        # The nodes whose subscribers are counted. The front end sets those that it can reach.
        # None selects every node, which gives a script the same count on all replicas.
        self.node_ids: set[int] | None = _NO_NODE_IDS


class PublishRequest(SubscriberCountRequest):
    """PUBLISH, or with the `kind` SHARD_CHANNEL, SPUBLISH."""

    def __init__(self, operands: list[bytes], kind: bytes) -> None:
        super().__init__(operands)
        self.may_be_no_op = True
        self.kind = kind
        # The front end sets it to the ID of its node.
        self.local_node_id = 0
        # Called on that node, just before subscribers receive the message.
        self.on_publish: Callable[[], None] | None = None
        # The reply, as of the last `is_no_op`.
        self._local_count = 0

    def check_slots(self, slots: SlotTable, preemption: Preemption) -> None:
        """Only the shard that serves the channel's slot executes SPUBLISH."""
        slots.check_keys(0, self.operands[:1] if self.kind == SHARD_CHANNEL else [])

    def is_no_op(self, context: Context) -> bool:
        self._local_count = 0
        for row in context.subscribers.find_receiver_rows(self.kind, self.operands[0]):
            if row.node_id != self.local_node_id:
                return False
            self._local_count += row.count
        return not self.needs_relay(context)

    def execute_no_op(self, context: Context) -> int:
        self.deliver_message(context)
        return self._local_count

    def needs_relay(self, context: Context) -> bool:
        state = context.shards.state
        return state is not None and self.kind == CHANNEL and len(state.shard_map.shards) > 1

    def deliver_message(self, context: Context) -> None:
        if self.on_publish is not None:
            self.on_publish()
        topic = PUBLISHED if self.kind == CHANNEL else SHARD_PUBLISHED
        context.events.call_listeners(topic, self.operands)


def parse_spublish(args: Arguments) -> PublishRequest:
    return PublishRequest(args.read_remaining(), SHARD_CHANNEL)


def parse_publish(args: Arguments) -> PublishRequest:
    return PublishRequest(args.read_remaining(), CHANNEL)


def parse_pubsub(args: Arguments) -> SubscriberCountRequest:
    return SubscriberCountRequest(args.read_remaining())


@command(
    "PUBLISH channel message",
    "Send a message to the subscribers on every node, and count them.",
    "pubsub",
    LOGGED | FAST | TAKES_CHANNEL,
    access=NO_KEY_ACCESS,
    parse=parse_publish,
)
def execute_publish(context: Context, request: PublishRequest) -> int:
    return _publish_message(context, request)


@command(
    "SPUBLISH channel message",
    "Like PUBLISH, for the subscribers of a shard channel.",
    "pubsub",
    LOGGED | FAST | TAKES_CHANNEL,
    access=NO_KEY_ACCESS,
    parse=parse_spublish,
    since=VERSION_2,
)
def execute_spublish(context: Context, request: PublishRequest) -> int:
    return _publish_message(context, request)


def _publish_message(context: Context, request: PublishRequest) -> int:
    request.deliver_message(context)
    if request.needs_relay(context):
        context.events.call_listeners(RELAY_REQUESTED, request.operands)
    if request.node_ids is not None and len(request.node_ids) == 0:
        return 0
    rows = context.subscribers.find_receiver_rows(request.kind, request.operands[0])
    return count_subscribers(rows, request.node_ids)


@command(
    "PUBSUB NUMSUB [channel ...]",
    "Count the subscribers of channels, on every node.",
    "pubsub",
    0,
    parse=parse_pubsub,
)
def execute_pubsub_numsub(context: Context, request: SubscriberCountRequest) -> list[bytes | int]:
    return _count_subscribers(context, request, CHANNEL)


@command(
    "PUBSUB SHARDNUMSUB [channel ...]",
    "Count the subscribers of shard channels, on every node.",
    "pubsub",
    0,
    parse=parse_pubsub,
    since=VERSION_2,
)
def execute_pubsub_shardnumsub(
    context: Context, request: SubscriberCountRequest
) -> list[bytes | int]:
    return _count_subscribers(context, request, SHARD_CHANNEL)


def _count_subscribers(
    context: Context, request: SubscriberCountRequest, kind: bytes
) -> list[bytes | int]:
    reply: list[bytes | int] = []
    for channel in request.operands:
        rows = context.subscribers.find_channel_rows(kind, channel)
        reply += [channel, count_subscribers(rows, request.node_ids)]
    return reply


@command(
    "PUBSUB NUMPAT", "Count the patterns that have subscribers.", "pubsub", 0, parse=parse_pubsub
)
def execute_pubsub_numpat(context: Context, request: SubscriberCountRequest) -> int:
    return len(context.subscribers.find_names(PATTERN, request.node_ids))


@command(
    "PUBSUB CHANNELS [pattern]",
    "List the channels that have subscribers.",
    "pubsub",
    0,
    parse=parse_pubsub,
)
def execute_pubsub_channels(context: Context, request: SubscriberCountRequest) -> list[bytes]:
    return _list_channels(context, request, CHANNEL)


@command(
    "PUBSUB SHARDCHANNELS [pattern]",
    "List the shard channels that have subscribers.",
    "pubsub",
    0,
    parse=parse_pubsub,
    since=VERSION_2,
)
def execute_pubsub_shardchannels(context: Context, request: SubscriberCountRequest) -> list[bytes]:
    return _list_channels(context, request, SHARD_CHANNEL)


def _list_channels(context: Context, request: SubscriberCountRequest, kind: bytes) -> list[bytes]:
    glob = compile_glob(check_pattern(request.operands[0]) if request.operands else b"*")
    channels = sorted(context.subscribers.find_names(kind, request.node_ids))
    return [channel for channel in channels if glob.matches(channel, context.preemption)]


@command(
    "SUBSCRIPTIONS node all|some [kind name count ...]",
    "Record a node's subscriber counts.",
    "pubsub",
    LOGGED | INTERNAL,
)
def execute_subscriptions(context: Context, args: Arguments) -> Status:
    node_id = args.read_int()
    if args.read_bytes() == b"all":
        context.subscribers.clear_node(node_id)
    while args.has_more():
        kind, name, count = args.read_bytes(), args.read_bytes(), args.read_int()
        context.subscribers.set_count(node_id, kind, name, count)
    return OK


@command(
    "RELAYMESSAGES shard [position channel message ...]",
    "Deliver the messages that were published on another shard, except those already delivered.",
    "pubsub",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_relaymessages(context: Context, args: Arguments) -> Status:
    source_id = args.read_int()
    last_position = get_relayed_position(context.records, source_id)
    while args.has_more():
        position, details = args.read_bytes(), args.read_list(2)
        if position > last_position:
            last_position = position
            context.events.call_listeners(PUBLISHED, details)
        context.preemption.add_work(5)
    set_relayed_position(context.records, source_id, last_position)
    return OK


def build_subscription_update(
    node_id: int, counts: list[tuple[bytes, bytes, int]], is_complete: bool
) -> Request:
    """`counts` holds (kind, name, subscriber count). If `is_complete`, the node has no others."""
    args = [b"subscriptions", b"%d" % node_id, b"all" if is_complete else b"some"]
    for kind, name, count in counts:
        args += [kind, name, b"%d" % count]
    return execute_subscriptions.create_request(0, args)


SPECS: Final[list[CommandSpec]] = [
    declare_local(
        "SUBSCRIBE channel [channel ...]",
        "Subscribe to channels.",
        "pubsub",
        SUBSCRIBER_MODE | TAKES_CHANNELS,
    ),
    declare_local(
        "PSUBSCRIBE pattern [pattern ...]",
        "Subscribe to every channel that matches a pattern.",
        "pubsub",
        SUBSCRIBER_MODE | TAKES_CHANNEL_PATTERNS,
    ),
    declare_local(
        "UNSUBSCRIBE [channel ...]",
        "Unsubscribe from these channels, or from all.",
        "pubsub",
        SUBSCRIBER_MODE,
    ),
    declare_local(
        "PUNSUBSCRIBE [pattern ...]",
        "Unsubscribe from these patterns, or from all.",
        "pubsub",
        SUBSCRIBER_MODE,
    ),
    declare_local(
        "SSUBSCRIBE channel [channel ...]",
        "Subscribe to shard channels, which are separate from other channels.",
        "pubsub",
        SUBSCRIBER_MODE | TAKES_CHANNELS,
    ),
    declare_local(
        "SUNSUBSCRIBE [channel ...]",
        "Unsubscribe from these shard channels, or from all.",
        "pubsub",
        SUBSCRIBER_MODE,
    ),
    execute_publish,
    execute_spublish,
    execute_pubsub_shardnumsub,
    execute_pubsub_shardchannels,
    execute_pubsub_numsub,
    execute_pubsub_numpat,
    execute_pubsub_channels,
    declare_help("PUBSUB"),
    execute_subscriptions,
    execute_relaymessages,
]
