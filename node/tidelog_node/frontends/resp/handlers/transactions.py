"""MULTI, EXEC, DISCARD, WATCH and UNWATCH."""

from functools import partial
from typing import Final

from tidelog_node.commands.request import Request
from tidelog_node.frontends.auth.acl_log import IN_TRANSACTION
from tidelog_node.frontends.preemptible_call import LARGE_REQUEST_ARGUMENT_COUNT, call_preemptibly
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.handlers.client import log_if_denied
from tidelog_node.frontends.resp.replies import DeferredReply, ReplySequence
from tidelog_node.frontends.resp.session import TransactionQueue
from tidelog_node.frontends.resp.watches import WatchRequest, WatchSet
from tidelog_node.protocol.replies import OK, CommandError, Reply
from tidelog_node.state_machine.transaction import Transaction, build_transaction


def _execute_multi(connection: Connection, args: list[bytes]) -> Reply:
    session = connection.session
    if session.transaction is not None:
        raise CommandError(b"ERR MULTI calls can not be nested")
    session.transaction = TransactionQueue(session.db, connection.parser.get_parsed_bytes())
    return OK


def _execute_discard(connection: Connection, args: list[bytes]) -> Reply:
    if connection.session.transaction is None:
        raise CommandError(b"ERR DISCARD without MULTI")
    connection.session.transaction = None
    return _execute_unwatch(connection, args)


def _execute_exec(connection: Connection, args: list[bytes]) -> Reply | Request:
    session = connection.session
    queue = session.transaction
    if queue is None:
        raise CommandError(b"ERR EXEC without MULTI")
    versions = {} if session.watches is None else session.watches.versions
    watches = [(db, key, version) for (db, key), version in versions.items()]
    _execute_discard(connection, args)
    if queue.is_aborted:
        raise CommandError(b"EXECABORT Transaction discarded because of previous errors.")
    if queue.argument_count > LARGE_REQUEST_ARGUMENT_COUNT:
        return DeferredReply(_execute_large_transaction(connection, queue, watches))
    request = build_transaction(session.db, queue.steps, watches)
    _recheck_permissions(connection, queue, request)
    if queue.local_steps:
        return DeferredReply(_execute_with_local_steps(connection, queue, request))
    return request


async def _execute_large_transaction(
    connection: Connection, queue: TransactionQueue, watches: list[tuple[int, bytes, int]]
) -> Reply:
    """Encode the transaction in time slices, so that it does not block the event loop."""
    db = connection.session.db
    request = await call_preemptibly(partial(build_transaction, db, queue.steps, watches))
    _recheck_permissions(connection, queue, request)
    if queue.local_steps:
        return await _execute_with_local_steps(connection, queue, request)
    connection.submit_request(request)
    return ReplySequence([])


def _recheck_permissions(
    connection: Connection, queue: TransactionQueue, request: Transaction
) -> None:
    """The user's rules may have changed since the commands were queued."""
    if connection.session.is_unrestricted:
        return
    access_controller, user = connection.context.access_controller, connection.session.user
    assert user is not None
    try:
        access_controller.check_request(user, request)
        for _, spec, args in queue.local_steps:
            access_controller.check_command(user, spec, args)
    except CommandError as error:
        log_if_denied(connection, error, IN_TRANSACTION)
        raise CommandError(b"EXECABORT Transaction discarded because of: " + error.text) from None


async def _execute_with_local_steps(
    connection: Connection, queue: TransactionQueue, request: Transaction
) -> Reply:
    """Execute `request` in the cluster, then run the local commands and insert their replies."""
    connection.track_request(request, None)
    node = connection.context.node
    # A subscriber's local commands must follow the messages that other nodes have acknowledged.
    is_local = (
        not connection.session.subscription_count
        and connection.prepare_stale_read(request)
        and not connection.pending_count
    )
    replies = await (node.read_locally(request) if is_local else node.execute(request))
    connection.record_latency(request, connection.last_active_at)
    if connection.context.router.is_enabled:
        replies = connection.context.router.translate_reply(request, replies)
    if not isinstance(replies, list):
        return replies
    connection.session.is_in_exec = True
    connection.hold_pushes()
    for reply_index, spec, args in queue.local_steps:
        try:
            reply = connection.handlers[spec.name].execute(connection, args)
            replies[reply_index] = (
                await reply.coroutine if isinstance(reply, DeferredReply) else reply
            )
        except CommandError as error:
            replies[reply_index] = error
    connection.session.is_in_exec = False
    return replies


def _execute_watch(connection: Connection, args: list[bytes]) -> Request:
    session = connection.session
    if session.transaction is not None:
        raise CommandError(b"ERR WATCH inside MULTI is not allowed")
    if session.watches is None:
        session.watches = WatchSet()
    session.watches.check_capacity(len(args) - 1)
    return WatchRequest(session.db, args[1:], session.watches)


def _execute_unwatch(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.watches = None
    return OK


HANDLERS: Final = {
    "multi": Handler(_execute_multi, can_overlap=True),
    "discard": Handler(_execute_discard, can_overlap=True),
    "exec": Handler(_execute_exec, can_overlap=True, needs_current_acl=True),
    "watch": Handler(_execute_watch, can_overlap=True, needs_current_acl=True),
    "unwatch": Handler(_execute_unwatch, can_overlap=True),
}
