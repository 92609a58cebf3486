"""Dispatches a command: rejects it, queues it, executes it locally or submits it to the cluster."""

from functools import partial
from typing import Final

from mypy_extensions import i64

from tidelog_node.commands.connection import SELECT, parse_selected_database
from tidelog_node.commands.flags import (
    CHANGES_USERS,
    GLOBAL,
    NO_AUTH,
    NO_QUEUE,
    SLOW_PARSER,
    SUBSCRIBER_MODE,
)
from tidelog_node.commands.pubsub import PublishRequest, SubscriberCountRequest
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.commands.script_calls import ScriptRequest
from tidelog_node.frontends.auth.acl_log import IN_SCRIPT, IN_TRANSACTION, TOP_LEVEL
from tidelog_node.frontends.auth.controller import NO_AUTH_ERROR
from tidelog_node.frontends.preemptible_call import LARGE_REQUEST_ARGUMENT_COUNT, call_preemptibly
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.handlers.client import log_if_denied
from tidelog_node.frontends.resp.pipelined_pops import submit_pop_sequence
from tidelog_node.frontends.resp.replies import DeferredReply, ReplySequence
from tidelog_node.frontends.resp.routing import NO_SLOT, find_command_slot
from tidelog_node.frontends.resp.session import ConnectionSession, TransactionQueue
from tidelog_node.keyspace.slots import CROSS_SLOT, get_slot
from tidelog_node.limits import MAX_REQUEST_BYTES
from tidelog_node.protocol.replies import CommandError, Reply, Status
from tidelog_node.replication.quorum_errors import NOT_EXECUTED
from tidelog_node.state_machine.command_table import find_spec
from tidelog_node.state_machine.transaction import PrecomputedReply

_QUEUED: Final = Status(b"QUEUED")
_SUBSCRIBER_MODE_ERROR: Final = (
    b"ERR Can't execute '%b': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are "
    b"allowed in this context"
)
_ROUTING_ERROR_KINDS: Final = (b"MOVED ", b"CROSSSLOT ", b"CLUSTERDOWN ")
_TRANSACTION_TOO_LARGE_ERROR: Final = (
    b"ERR a transaction can be at most %d bytes" % MAX_REQUEST_BYTES
)


def dispatch_next_command(connection: Connection, acl_is_current: bool) -> None:
    """Dispatch the next command, or the next batch of XADDs.

    `acl_is_current` is True if this node has caught up, so that its ACL users are up to date.
    """
    session = connection.session
    if acl_is_current and session.unconfirmed_login is not None:
        connection.add_reply(DeferredReply(_confirm_login(session)))
        return
    parser = connection.parser
    parser.is_authenticated = session.user is not None
    args = connection.postponed_args
    if args is not None:
        connection.postponed_args = None
    elif (
        acl_is_current
        and parser.remaining_argument_count == 0
        and _dispatch_append_batch(connection)
    ):
        return
    else:
        args = parser.parse_command()
        if args is None:
            return
        connection.begin_command()
    try:
        _dispatch_command(connection, args, acl_is_current)
    except CommandError as error:
        connection.add_reply(_reject_command(connection, args, error))


def _dispatch_append_batch(connection: Connection) -> bool:
    """The XADD fast path. Return False if the input must be parsed one command at a time."""
    session = connection.session
    parser = connection.parser
    context = connection.context
    user = session.user
    if user is None or context.is_sentinel or _is_in_subscriber_mode(connection):
        return False
    if connection.is_confirming_subscriptions:
        return False
    if parser.get_parsed_bytes() < connection.slow_path_end_offset or connection.skips_next_reply:
        return False
    if context.monitor_feed.is_active:  # MONITOR needs the arguments of each command.
        return False
    queue = session.transaction
    scanner = context.append_scanner
    batch = scanner.scan_batch(
        parser.data, parser.position, session.db if queue is None else queue.db
    )
    if batch is None:
        return False
    end_offset = parser.get_parsed_bytes() + scanner.end_offset - parser.position
    if context.router.is_enabled and not context.router.serves_keys(batch.span_keys):
        connection.slow_path_end_offset = end_offset
        return False
    try:
        if not session.is_unrestricted:
            context.access_controller.check_request(user, batch)
        if queue is not None and end_offset - queue.start_offset > MAX_REQUEST_BYTES:
            raise CommandError(_TRANSACTION_TOO_LARGE_ERROR)
    except CommandError:
        connection.slow_path_end_offset = end_offset
        return False
    parser.skip_to(scanner.end_offset)
    connection.begin_command()
    session.last_command = "xadd"
    if queue is None:
        connection.submit_request(batch)
        return True
    if context.router.is_enabled:
        for key in batch.span_keys:
            queue.add_slot(get_slot(key))
    connection.add_reply(_enqueue_step(queue, batch))
    return True


def _dispatch_command(connection: Connection, args: list[bytes], acl_is_current: bool) -> None:
    """Raise the errors that abort a transaction, and reply with any other."""
    session = connection.session
    context = connection.context
    spec = context.find_spec(args) if context.is_sentinel else find_spec(args)
    session.last_command = spec.name
    handler = connection.handlers[spec.name] if spec.is_local() else None
    queue = session.transaction
    if queue is not None and spec.has_flag(NO_QUEUE):
        queue = None
    uses_cluster = handler is None or handler.needs_current_acl
    needs_routing = context.router.is_enabled and uses_cluster and session.user is not None
    if not acl_is_current and uses_cluster and not _is_stale_read(session, spec):
        # A redirection needs no quorum, and reveals nothing that current users might forbid.
        if not needs_routing or _route_command(connection, queue, spec, args):
            _postpone_until_caught_up(connection, args)
        return
    if not session.is_unrestricted:
        _check_permissions(connection, spec, args)
    if needs_routing and not _route_command(connection, queue, spec, args):
        return
    if _is_in_subscriber_mode(connection) and not spec.has_flag(SUBSCRIBER_MODE):
        raise CommandError(_SUBSCRIBER_MODE_ERROR % spec.name.encode())

    if queue is not None:
        if connection.parser.get_parsed_bytes() - queue.start_offset > MAX_REQUEST_BYTES:
            raise CommandError(_TRANSACTION_TOO_LARGE_ERROR)
        queue.argument_count += len(args)
    if queue is None and connection.pending_count and not _can_overlap(connection, spec, handler):
        connection.postponed_args = args
        return
    if session.subscription_count and queue is None and _must_await_messages(connection, spec):
        connection.postponed_args = args
        connection.submit_subscription_barrier()
        return
    if context.monitor_feed.is_active:
        address = connection.socket.get_address("peername")
        context.monitor_feed.publish_command(
            spec, session.db if queue is None else queue.db, args, address
        )
    if handler is None:
        if len(args) > LARGE_REQUEST_ARGUMENT_COUNT or _needs_task(connection, spec):
            connection.add_reply(
                DeferredReply(_dispatch_asynchronously(connection, queue, spec, args))
            )
        else:
            try:
                request = spec.create_request(session.db if queue is None else queue.db, args)
            except CommandError as syntax_error:
                connection.add_reply(_handle_syntax_error(queue, syntax_error))
                return
            _prepare_request(connection, request)
            _submit_or_enqueue(connection, queue, request)
    elif queue is not None:
        connection.add_reply(_enqueue_step(queue, _build_local_step(connection, queue, spec, args)))
    else:
        context.metrics.record_latency(spec.name, 1, 0.0)
        try:
            reply = handler.execute(connection, args)
        except CommandError as error:
            reply = error.with_traceback(None)
        if isinstance(reply, Request):
            connection.submit_request(reply)
        else:
            connection.add_reply(reply)


def _can_overlap(connection: Connection, spec: CommandSpec, handler: Handler | None) -> bool:
    """Whether the command may start while earlier requests of the connection are pending."""
    if connection.is_confirming_subscriptions:
        # Celery does not wait for confirmations, so one commit for each would delay its results.
        return spec.name.endswith("subscribe")
    if connection.session.subscription_count and spec.has_flag(SUBSCRIBER_MODE):
        return False  # It submits a subscription barrier.
    if connection.session.watches is not None and spec.name == "exec":
        return False  # It needs the versions that a pending WATCH has yet to read.
    return handler is None or handler.can_overlap


def _must_await_messages(connection: Connection, spec: CommandSpec) -> bool:
    """A subscriber's PING, QUIT or RESET follows the messages that were acknowledged before it."""
    return (
        spec.has_flag(SUBSCRIBER_MODE)
        and not spec.name.endswith("subscribe")
        and not connection.context.is_sentinel
        and connection.parser.get_parsed_bytes() > connection.barrier_end_offset
    )


def _route_command(
    connection: Connection, queue: TransactionQueue | None, spec: CommandSpec, args: list[bytes]
) -> bool:
    """Raise a routing error unless this shard serves the command. Return False if it is held."""
    router, transaction = connection.context.router, connection.session.transaction
    slot: i64
    if spec.name == "exec" and transaction is not None and transaction.slots:
        if len(transaction.slots) > 1:
            raise CommandError(CROSS_SLOT)
        slot = transaction.slots[0]
    else:
        slot = find_command_slot(spec, args)
    if router.must_hold(slot) and connection.parser.get_parsed_bytes() > (
        connection.no_hold_end_offset
    ):
        connection.postponed_args = args
        connection.add_reply(DeferredReply(_wait_for_slot(connection, slot)))
        return False
    router.check_slot(slot)
    if queue is not None and slot != NO_SLOT:
        queue.add_slot(slot)
    return True


async def _wait_for_slot(connection: Connection, slot: int) -> Reply:
    if not await connection.context.router.wait_while_held(slot):
        # Commands that are already buffered have waited as long, so they fail immediately.
        connection.no_hold_end_offset = connection.parser.received_bytes
    return ReplySequence([])


def _needs_task(connection: Connection, spec: CommandSpec) -> bool:
    if spec.has_flag(CHANGES_USERS | SLOW_PARSER):
        return True
    return spec.has_flag(GLOBAL) and connection.context.node.shards.is_enabled


async def _dispatch_asynchronously(
    connection: Connection, queue: TransactionQueue | None, spec: CommandSpec, args: list[bytes]
) -> Reply:
    """Dispatch a command that would block the event loop while it is parsed or hashed."""
    db = connection.session.db if queue is None else queue.db
    try:
        request = await call_preemptibly(partial(spec.create_request, db, args))
    except CommandError as syntax_error:
        return _handle_syntax_error(queue, syntax_error)
    try:
        _prepare_request(connection, request)
        if spec.has_flag(CHANGES_USERS):
            proposer = connection.context.access_controller.user_changes
            prepared = await proposer.prepare_request(
                request, None if queue is None else queue.steps
            )
            if isinstance(prepared, CommandError):
                return _handle_syntax_error(queue, prepared)
            request = prepared
    except CommandError as error:
        return _reject_command(connection, args, error)
    node = connection.context.node
    if queue is None and spec.has_flag(GLOBAL) and node.shards.is_enabled:
        await node.execute(PrecomputedReply(None))  # The connection's earlier commands run first.
        return await node.execute_global(request)
    _submit_or_enqueue(connection, queue, request)
    return ReplySequence([])


async def _confirm_login(session: ConnectionSession) -> Reply:
    await session.confirm_login()
    return ReplySequence([])


def _is_stale_read(session: ConnectionSession, spec: CommandSpec) -> bool:
    """Whether the command only reads this node's state, so equally stale users may allow it."""
    if not session.allows_stale_reads:
        return False
    queue = session.transaction
    if spec.name == "exec" and queue is not None:
        return not any(step.is_write for step in queue.steps)
    return not (spec.is_local() or spec.is_logged)


def _is_in_subscriber_mode(connection: Connection) -> bool:
    return connection.session.subscription_count > 0 and not connection.encoder.is_resp3


def _check_permissions(connection: Connection, spec: CommandSpec, args: list[bytes]) -> None:
    if spec.has_flag(NO_AUTH):
        return
    user = connection.session.user
    if user is None:
        raise CommandError(NO_AUTH_ERROR)
    if not connection.context.is_sentinel:
        connection.context.access_controller.check_command(user, spec, args)


def _handle_syntax_error(queue: TransactionQueue | None, error: CommandError) -> Reply:
    """Return the reply. The error does not abort a transaction, and is part of EXEC's reply."""
    error = error.with_traceback(None)
    return error if queue is None else _enqueue_step(queue, PrecomputedReply(error))


def _prepare_request(connection: Connection, request: Request) -> None:
    """Check the keys of a parsed request, and set its connection-specific fields."""
    session = connection.session
    if not session.is_unrestricted:
        if session.user is None:
            raise CommandError(NO_AUTH_ERROR)
        if isinstance(request, ScriptRequest):
            request.bind_user(session.user.name)
            request.on_denial = partial(log_if_denied, connection, context=IN_SCRIPT)
        connection.context.access_controller.check_request(session.user, request)
    if isinstance(request, SubscriberCountRequest):
        request.node_ids = connection.context.subscriptions.get_reachable_node_ids()
        if isinstance(request, PublishRequest):
            request.local_node_id = connection.context.subscriptions.node_id
            request.on_publish = connection.hold_pushes


def _submit_or_enqueue(
    connection: Connection, queue: TransactionQueue | None, request: Request
) -> None:
    if queue is not None:
        connection.add_reply(_enqueue_step(queue, request))
    elif request.block_ms < 0 or not submit_pop_sequence(connection, request):
        connection.submit_request(request)


def _build_local_step(
    connection: Connection, queue: TransactionQueue, spec: CommandSpec, args: list[bytes]
) -> Request:
    """Return a placeholder for a command that the connection executes itself during EXEC."""
    if spec is SELECT:
        try:
            queue.db = parse_selected_database(args[1], connection.context.router.is_enabled)
        except CommandError as error:
            return PrecomputedReply(error.with_traceback(None))
    if not queue.is_aborted:
        queue.local_steps.append((queue.command_count, spec, args))
    return PrecomputedReply(None)


def _enqueue_step(queue: TransactionQueue, step: Request) -> Reply:
    count = step.get_command_count()
    if not queue.is_aborted:
        queue.steps.append(step)
    queue.command_count += count
    return _QUEUED if count == 1 else ReplySequence([_QUEUED] * count)


def _reject_command(connection: Connection, args: list[bytes], error: CommandError) -> Reply:
    session = connection.session
    log_if_denied(connection, error, TOP_LEVEL if session.transaction is None else IN_TRANSACTION)
    error = connection.context.router.translate_error(error)
    if len(args[0]) == 4 and args[0].lower() == b"exec":
        session.transaction = None
        session.watches = None
        if error.text.startswith(_ROUTING_ERROR_KINDS):
            return error.with_traceback(None)
        reason = error.text.removeprefix(b"ERR ")
        return CommandError(b"EXECABORT Transaction discarded because of: " + reason)
    if session.transaction is not None:
        session.transaction.is_aborted = True
        session.transaction.steps.clear()
        session.transaction.local_steps.clear()
    return error.with_traceback(None)


def _postpone_until_caught_up(connection: Connection, args: list[bytes]) -> None:
    session = connection.session
    if session.user is None and session.unconfirmed_login is None:
        raise CommandError(NO_AUTH_ERROR)
    if connection.parser.get_parsed_bytes() <= connection.no_quorum_end_offset:
        raise CommandError(NOT_EXECUTED.text)
    connection.postponed_args = args
    connection.add_reply(DeferredReply(_wait_until_caught_up(connection)))


async def _wait_until_caught_up(connection: Connection) -> Reply:
    try:
        await connection.context.access_controller.wait_until_caught_up()
    except CommandError:
        # Commands that are already buffered have waited as long, so they fail immediately.
        connection.no_quorum_end_offset = connection.parser.received_bytes
    return ReplySequence([])
