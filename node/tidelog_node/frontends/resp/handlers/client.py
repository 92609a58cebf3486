"""The CLIENT subcommands. They cover only the connections to this port of this node."""

from collections.abc import Callable
from time import monotonic
from typing import Final

from tidelog_node.acl.accounts import DEFAULT_USER
from tidelog_node.commands.access import AclDeniedError
from tidelog_node.frontends.auth.acl_log import MAX_FIELD_BYTES
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.handlers.client_modes import get_redirect_id
from tidelog_node.frontends.resp.replies import VerbatimReply
from tidelog_node.frontends.resp.time_slices import SlicedCommand, create_sliced_handler
from tidelog_node.limits import MIB
from tidelog_node.protocol.arguments import (
    SYNTAX_ERROR,
    Arguments,
    format_argument,
    parse_int,
    parse_int_at_least,
)
from tidelog_node.protocol.replies import NULL_ARRAY, OK, CommandError, Reply
from tidelog_node.pubsub.subscriptions import CHANNEL, PATTERN

_MAX_LIST_BYTES: Final = 64 * MIB
_PRINTABLE_BYTES: Final = bytes(range(33, 127))
_CLIENT_TYPES: Final = (b"normal", b"pubsub", b"master", b"replica", b"slave")
_UNBLOCKED_ERROR: Final = b"UNBLOCKED client unblocked via CLIENT UNBLOCK"

_ConnectionFilter = Callable[[Connection], bool]


def validate_name(name: bytes, description: bytes = b"Client names") -> bytes:
    if name.translate(None, _PRINTABLE_BYTES):
        raise CommandError(
            b"ERR %b cannot contain spaces, newlines or special characters." % description
        )
    return name


def build_subcommand_error(args: list[bytes]) -> CommandError:
    return CommandError(
        b"ERR unknown subcommand or wrong number of arguments for '%b'. Try %b HELP."
        % (format_argument(args[1]), args[0].upper())
    )


def _execute_client_id(connection: Connection, args: list[bytes]) -> Reply:
    return connection.id


def _execute_client_setname(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.name = validate_name(args[2])
    return OK


def _execute_client_getname(connection: Connection, args: list[bytes]) -> Reply:
    return connection.session.name or None


def _execute_client_setinfo(connection: Connection, args: list[bytes]) -> Reply:
    option = args[2].lower()
    if option == b"lib-name":
        connection.session.library_name = validate_name(args[3], args[2])
    elif option == b"lib-ver":
        connection.session.library_version = validate_name(args[3], args[2])
    else:
        raise CommandError(b"ERR Unrecognized option '%b'" % format_argument(args[2]))
    return OK


def _get_user_name(connection: Connection) -> bytes:
    user = connection.session.user
    return DEFAULT_USER if user is None else user.name


def log_if_denied(connection: Connection, error: CommandError, context: bytes) -> None:
    """Add `error` to the ACL log if it is a denial."""
    if isinstance(error, AclDeniedError):
        client_info = _describe_connection(connection, MAX_FIELD_BYTES).rstrip()
        acl_log = connection.context.access_controller.acl_log
        acl_log.record_denial(error, client_info, context)


def _describe_connection(connection: Connection, max_value_bytes: int | None = None) -> bytes:
    session, subscriptions = connection.session, connection.context.subscriptions
    is_blocked = (
        connection.context.node.is_blocked(connection) or connection.is_waiting_for_replicas()
    )
    flags = (
        b"O" * connection.context.monitor_feed.has_receiver(connection.id)
        + b"P" * bool(session.subscription_count)
        + b"x" * bool(session.transaction)
        + b"b" * is_blocked
        + b"t" * (connection.tracking is not None)
        + b"r" * session.allows_stale_reads
        + b"e" * session.is_no_evict
        + b"T" * session.is_no_touch
    )
    socket = connection.socket.transport.get_extra_info("socket")
    input_bytes, output_bytes = (
        connection.parser.get_unparsed_bytes(),
        connection.encoder.get_pending_bytes(),
    )
    fields: dict[bytes, int | bytes] = {
        b"id": connection.id,
        b"addr": connection.socket.get_address("peername"),
        b"laddr": connection.socket.get_address("sockname"),
        b"fd": socket.fileno() if socket else -1,
        b"name": session.name,
        b"age": int(monotonic() - session.opened_at),
        b"idle": int(monotonic() - connection.last_active_at),
        b"flags": flags or b"N",
        b"db": session.db,
        b"sub": len(subscriptions.get_names(connection, CHANNEL)),
        b"psub": len(subscriptions.get_names(connection, PATTERN)),
        b"ssub": session.shard_channel_count,
        b"multi": session.transaction.command_count if session.transaction else -1,
        b"watch": session.count_watched_keys(),
        b"qbuf": input_bytes,
        b"qbuf-free": 0,
        b"argv-mem": 0,
        b"multi-mem": 0,
        b"obl": 0,
        b"oll": 0,
        b"omem": output_bytes,
        b"tot-mem": input_bytes + output_bytes,
        b"events": b"rw" if connection.encoder.is_write_paused else b"r",
        b"cmd": session.last_command.encode(),
        b"user": _get_user_name(connection),
        b"redir": get_redirect_id(connection),
        b"resp": 3 if connection.encoder.is_resp3 else 2,
        b"lib-name": session.library_name,
        b"lib-ver": session.library_version,
        b"tot-net-in": connection.parser.received_bytes,
    }
    pairs = [
        b"%b=%b" % (name, value[:max_value_bytes] if isinstance(value, bytes) else b"%d" % value)
        for name, value in fields.items()
    ]
    return b" ".join(pairs) + b"\n"


def _execute_client_info(connection: Connection, args: list[bytes]) -> Reply:
    return VerbatimReply(_describe_connection(connection))


def _execute_client_list(connection: Connection, args: list[bytes]) -> SlicedCommand:
    connections = connection.port_connections
    arguments = Arguments(args, 2)
    if not arguments.has_more():
        selected = list(connections.values())
    elif arguments.count_remaining() == 2 and arguments.accept_option(b"TYPE"):
        selected = list(filter(_parse_type_filter(arguments.read_bytes()), connections.values()))
    elif arguments.accept_option(b"ID", value_count=1):
        selected = []
        while arguments.has_more():
            client_id = arguments.read_int(b"ERR Invalid client ID")
            if client_id in connections:
                selected.append(connections[client_id])
            yield
    else:
        raise CommandError(SYNTAX_ERROR)
    lines: list[bytes] = []
    size_bytes = 0
    for other in selected:
        if not other.is_disconnected:
            lines.append(_describe_connection(other))
            size_bytes += len(lines[-1])
            if size_bytes > _MAX_LIST_BYTES:
                raise CommandError(b"ERR the list would exceed %d bytes" % _MAX_LIST_BYTES)
        yield
    return VerbatimReply(b"".join(lines))


def _parse_type_filter(argument: bytes) -> _ConnectionFilter:
    client_type = argument.lower()
    if client_type not in _CLIENT_TYPES:
        raise CommandError(b"ERR Unknown client type '%b'" % format_argument(argument))
    return lambda other: (
        client_type == (b"pubsub" if other.session.subscription_count else b"normal")
    )


def _parse_kill_filter(connection: Connection, option: bytes, value: bytes) -> _ConnectionFilter:
    if option == b"ID":
        client_id = parse_int_at_least(value, 1, b"ERR client-id should be greater than 0")
        return lambda other: other.id == client_id
    if option == b"TYPE":
        return _parse_type_filter(value)
    if option in (b"ADDR", b"LADDR"):
        socket_info_name = "peername" if option == b"ADDR" else "sockname"
        return lambda other: other.socket.get_address(socket_info_name) == value
    if option == b"USER":
        if connection.context.access_controller.users.find_user(value) is None:
            raise CommandError(b"ERR No such user '%b'" % format_argument(value))
        return lambda other: _get_user_name(other) == value
    if option == b"MAXAGE":
        max_age_seconds = parse_int(value, b"ERR maxage is not an integer or out of range")
        if max_age_seconds <= 0:
            raise CommandError(b"ERR maxage should be greater than 0")
        return lambda other: monotonic() - other.session.opened_at >= max_age_seconds
    if option == b"SKIPME" and value.lower() in (b"yes", b"no"):
        return lambda other: other is not connection or value.lower() == b"no"
    raise CommandError(SYNTAX_ERROR)


def _execute_client_kill(connection: Connection, args: list[bytes]) -> SlicedCommand:
    is_legacy_form = len(args) == 3
    # The legacy form, `CLIENT KILL address`, may close the calling connection.
    arguments = Arguments([b"ADDR", args[2]]) if is_legacy_form else Arguments(args, 2)
    filters: dict[bytes, _ConnectionFilter] = {
        b"SKIPME": lambda other: is_legacy_form or other is not connection
    }
    while arguments.has_more():
        option = arguments.read_keyword()
        filters[option] = _parse_kill_filter(connection, option, arguments.read_bytes())
        yield
    targets = [
        other
        for other in connection.port_connections.values()
        if all(matches(other) for matches in filters.values())
    ]
    for target in targets:
        if target is connection:
            target.close_when_done()
        else:
            target.abort()
    if is_legacy_form and not targets:
        raise CommandError(b"ERR No such client")
    return OK if is_legacy_form else len(targets)


def _execute_client_unblock(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 4:
        raise build_subcommand_error(args)
    reason = args[3].lower() if len(args) == 4 else b"timeout"
    if reason not in (b"timeout", b"error"):
        raise CommandError(b"ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")
    other = connection.port_connections.get(parse_int(args[2]))
    reply = NULL_ARRAY if reason == b"timeout" else CommandError(_UNBLOCKED_ERROR)
    return int(other is not None and connection.context.node.unblock(other, reply))


HANDLERS: Final = {
    "client|id": Handler(_execute_client_id, can_overlap=True),
    "client|setname": Handler(_execute_client_setname, can_overlap=True),
    "client|getname": Handler(_execute_client_getname),
    "client|setinfo": Handler(_execute_client_setinfo, can_overlap=True),
    "client|info": Handler(_execute_client_info),
    "client|list": create_sliced_handler(_execute_client_list),
    "client|kill": create_sliced_handler(_execute_client_kill, needs_current_acl=True),
    "client|unblock": Handler(_execute_client_unblock, needs_current_acl=True),
}
