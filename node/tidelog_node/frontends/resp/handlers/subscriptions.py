"""The commands that subscribe to and unsubscribe from channels, patterns and shard channels."""

from contextlib import suppress
from functools import partial
from typing import Final

from tidelog_node.frontends.auth.catch_up import wait_for_read_barrier
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.connection import Connection
from tidelog_node.frontends.resp.replies import DeferredReply, PushReply, ReplySequence
from tidelog_node.frontends.resp.time_slices import SlicedCommand, create_sliced_handler
from tidelog_node.frontends.resp.unsubscriptions import Unsubscription
from tidelog_node.keyspace.slots import CROSS_SLOT, get_slot
from tidelog_node.protocol.glob import check_pattern
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.pubsub.subscriptions import CHANNEL, PATTERN, SHARD_CHANNEL


def _execute_subscribe(kind: bytes, connection: Connection, args: list[bytes]) -> SlicedCommand:
    names = args[1:]
    if kind == PATTERN:
        for name in names:
            check_pattern(name)
            yield
    router = connection.context.router
    is_routed = kind == SHARD_CHANNEL and router.is_enabled
    if is_routed:  # Dispatch checks only the first channels of a very large command.
        slot = get_slot(names[0])
        for name in names:
            if get_slot(name) != slot:
                raise CommandError(CROSS_SLOT)
            yield
    command_name = args[0].lower()
    replies: list[Reply] = []
    for name in names:
        connection.context.subscriptions.subscribe(connection, kind, name)
        replies.append(PushReply([command_name, name, _count_subscriptions(connection, kind)]))
        yield
    if is_routed and not router.serves_keys(names[:1]):  # The slot has left since dispatch.
        connection.context.subscriptions.remove_unserved_channels(router.states)
    # Until the subscriptions are committed, other nodes may not log the messages for them.
    return _reply_after_replication(connection, replies)


def _execute_unsubscribe(kind: bytes, connection: Connection, args: list[bytes]) -> SlicedCommand:
    subscriptions = connection.context.subscriptions
    was_subscribed = connection.session.subscription_count > 0
    unsubscription: Unsubscription | None = None
    # In a transaction, the messages were delivered when its request ran.
    if was_subscribed and not (connection.context.is_sentinel or connection.session.is_in_exec):
        unsubscription = connection.unsubscriptions.start_command()
    command_name = args[0].lower()
    replies: list[Reply] = []
    for name in args[1:] or subscriptions.get_names(connection, kind):
        subscriptions.unsubscribe(connection, kind, name, unsubscription)
        replies.append(PushReply([command_name, name, _count_subscriptions(connection, kind)]))
        yield
    if not replies:
        replies.append(PushReply([command_name, None, _count_subscriptions(connection, kind)]))
    if not was_subscribed:
        return ReplySequence(replies)
    return _reply_after_replication(connection, replies, unsubscription)


def _count_subscriptions(connection: Connection, kind: bytes) -> int:
    """Shard channels are counted apart from channels and patterns."""
    session = connection.session
    shard_count = session.shard_channel_count
    return shard_count if kind == SHARD_CHANNEL else session.subscription_count - shard_count


def _reply_after_replication(
    connection: Connection, replies: list[Reply], unsubscription: Unsubscription | None = None
) -> Reply:
    """Report the new subscriber counts, and reply once they are committed."""
    context = connection.context
    if not (context.is_sentinel or connection.session.is_in_exec):
        connection.submit_subscription_barrier(unsubscription)
        return ReplySequence(replies)
    context.subscriptions.report_counts()
    if context.is_sentinel:
        return ReplySequence(replies)
    return DeferredReply(_reply_after_barrier(context.node, replies))


async def _reply_after_barrier(node: Node, replies: list[Reply]) -> Reply:
    with suppress(CommandError):
        await wait_for_read_barrier(node)
    return ReplySequence(replies)


HANDLERS: Final = {
    "subscribe": create_sliced_handler(
        partial(_execute_subscribe, CHANNEL), needs_current_acl=True
    ),
    "psubscribe": create_sliced_handler(
        partial(_execute_subscribe, PATTERN), needs_current_acl=True
    ),
    "ssubscribe": create_sliced_handler(
        partial(_execute_subscribe, SHARD_CHANNEL), needs_current_acl=True
    ),
    "sunsubscribe": create_sliced_handler(partial(_execute_unsubscribe, SHARD_CHANNEL)),
    "unsubscribe": create_sliced_handler(partial(_execute_unsubscribe, CHANNEL)),
    "punsubscribe": create_sliced_handler(partial(_execute_unsubscribe, PATTERN)),
}
