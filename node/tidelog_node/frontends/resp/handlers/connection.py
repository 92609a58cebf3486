"""PING, ECHO, SELECT, READONLY, READWRITE, TIME, QUIT and RESET."""

import time
from typing import Final

from tidelog_node.commands.connection import parse_selected_database
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.protocol.arguments import create_arity_error
from tidelog_node.protocol.replies import OK, Reply, Status

_PONG: Final = Status(b"PONG")


def _execute_ping(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 2:
        raise create_arity_error("ping")
    if connection.session.subscription_count and not connection.encoder.is_resp3:
        return [b"pong", b"".join(args[1:])]
    return args[1] if len(args) == 2 else _PONG


def _execute_echo(connection: Connection, args: list[bytes]) -> Reply:
    return args[1]


def _execute_select(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.db = parse_selected_database(args[1], connection.context.router.is_enabled)
    return OK


def _execute_readonly(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.allows_stale_reads = True
    return OK


def _execute_readwrite(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.allows_stale_reads = False
    return OK


def _execute_time(connection: Connection, args: list[bytes]) -> Reply:
    return [b"%d" % part for part in divmod(time.time_ns() // 1000, 1_000_000)]


def _end_subscriptions(connection: Connection) -> None:
    """Delay the reply until no node counts them."""
    if connection.session.subscription_count:
        connection.context.subscriptions.unsubscribe_all(connection)
        if not connection.context.is_sentinel:
            connection.submit_subscription_barrier()


def _execute_quit(connection: Connection, args: list[bytes]) -> Reply:
    _end_subscriptions(connection)
    connection.close_when_done()
    return OK


def _execute_reset(connection: Connection, args: list[bytes]) -> Reply:
    session = connection.session
    _end_subscriptions(connection)
    connection.context.monitor_feed.remove_receiver(connection.id)
    connection.encoder.is_resp3 = False
    connection.stop_tracking()
    connection.is_muted = connection.are_replies_off = False
    session.is_no_evict = session.is_no_touch = session.allows_stale_reads = False
    session.db = 0
    session.name = b""
    session.transaction = None
    session.watches = None
    session.log_out(connection.context.node.is_ready)
    return Status(b"RESET")


HANDLERS: Final = {
    "ping": Handler(_execute_ping, can_overlap=True),
    "echo": Handler(_execute_echo, can_overlap=True),
    "select": Handler(_execute_select, can_overlap=True),
    "readonly": Handler(_execute_readonly, can_overlap=True),
    "readwrite": Handler(_execute_readwrite),
    "time": Handler(_execute_time, can_overlap=True),
    "quit": Handler(_execute_quit, can_overlap=True),
    "reset": Handler(_execute_reset),
}
