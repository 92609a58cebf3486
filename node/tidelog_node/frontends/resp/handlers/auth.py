"""HELLO, AUTH, and the read-only ACL subcommands."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Final

from tidelog_node.acl.accounts import (
    DEFAULT_USER,
    decode_account,
    hash_password,
    load_account,
    read_account_records,
)
from tidelog_node.acl.rule_subjects import CATEGORIES
from tidelog_node.acl.user import User
from tidelog_node.commands.admin import ADMIN_CALLS
from tidelog_node.frontends.auth.catch_up import wait_for_read_barrier
from tidelog_node.frontends.auth.client_address import ClientAddress
from tidelog_node.frontends.auth.credentials import Credentials
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.handlers.client import build_subcommand_error, validate_name
from tidelog_node.frontends.resp.handlers.cluster import find_primary_address
from tidelog_node.frontends.resp.handlers.info import REDIS_VERSION, get_server_mode
from tidelog_node.frontends.resp.replies import DeferredReply
from tidelog_node.frontends.resp.session import UnconfirmedLogin
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments, format_argument
from tidelog_node.protocol.replies import OK, CommandError, Map, Reply, SetReply
from tidelog_node.state_machine.command_table import SPECS

# A newly partitioned node still reports that it is ready. This timeout limits how long AUTH, and so
# a health check's PING, waits for the read barrier.
_BARRIER_TIMEOUT_SECONDS: Final = 1.0
_NO_PASSWORD_SET_ERROR: Final = (
    b"ERR AUTH <password> called without any password configured for the default user. Are you "
    b"sure your configuration is correct?"
)
_INVALID_PROTOCOL_VERSION_ERROR: Final = b"ERR Protocol version is not an integer or out of range"
_HELLO_NO_AUTH_ERROR: Final = (
    b"NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO "
    b"<proto> AUTH <user> <pass> option can be used to authenticate the client and select the RESP "
    b"protocol version at the same time"
)


async def _log_in(connection: Connection, name: bytes | None, password: bytes) -> Reply:
    """Without a quorum, use the local ACL users and verify the login again after catching up."""
    context = connection.context
    access_controller = context.access_controller
    port_name = "sentinel" if context.is_sentinel else "resp"
    client = ClientAddress(port_name, connection.socket.get_address("peername").decode())
    credentials = Credentials(
        DEFAULT_USER if name is None else name, hash_password(password), client
    )
    acl_is_current = False
    if context.node.is_ready and not context.is_sentinel:
        with suppress(CommandError, TimeoutError):
            async with asyncio.timeout(_BARRIER_TIMEOUT_SECONDS):
                await wait_for_read_barrier(context.node)
            acl_is_current = True
    if name is None and acl_is_current:
        _require_password(access_controller.users.find_user(DEFAULT_USER))
    user = await access_controller.authenticator.log_in(
        credentials, retry_after_barrier=not acl_is_current
    )
    if name is None:
        _require_password(user)
    connection.session.log_in(user, None if acl_is_current else UnconfirmedLogin(credentials))
    return OK


def _require_password(default_user: User | None) -> None:
    if default_user is not None and not default_user.account.needs_password:
        raise CommandError(_NO_PASSWORD_SET_ERROR)


def _execute_auth(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 3:
        raise CommandError(SYNTAX_ERROR)
    return DeferredReply(_log_in(connection, args[1] if len(args) == 3 else None, args[-1]))


def _execute_hello(connection: Connection, args: list[bytes]) -> Reply:
    arguments = Arguments(args, 1)
    protocol_version = 3 if connection.encoder.is_resp3 else 2
    if arguments.has_more():
        protocol_version = arguments.read_int(_INVALID_PROTOCOL_VERSION_ERROR)
        if protocol_version not in (2, 3):
            raise CommandError(b"NOPROTO unsupported protocol version")
    credentials: list[bytes] = []
    name = connection.session.name
    while arguments.has_more():
        if arguments.accept_option(b"AUTH", value_count=2):
            credentials = arguments.read_list(2)
        elif arguments.accept_option(b"SETNAME", value_count=1):
            name = validate_name(arguments.read_bytes())
        else:
            option = format_argument(arguments.peek())
            raise CommandError(b"ERR Syntax error in HELLO option '%b'" % option)
    if not credentials:
        return _complete_handshake(connection, protocol_version, name)

    async def log_in_and_complete_handshake() -> Reply:
        await _log_in(connection, *credentials)
        return _complete_handshake(connection, protocol_version, name)

    return DeferredReply(log_in_and_complete_handshake())


def _complete_handshake(connection: Connection, protocol_version: int, name: bytes) -> Reply:
    if connection.session.user is None:
        raise CommandError(_HELLO_NO_AUTH_ERROR)
    connection.session.name = name
    connection.encoder.is_resp3 = protocol_version == 3
    items: list[Reply] = [b"server", b"redis", b"version", REDIS_VERSION.encode()]
    items += [b"proto", protocol_version, b"id", connection.id]
    items += [b"mode", get_server_mode(connection).encode()]
    if not connection.context.is_sentinel:
        node = connection.context.node
        is_primary = node.is_available and find_primary_address(node) is None
        items += [b"role", b"master" if is_primary else b"replica"]
    return Map([*items, b"modules", []])


def _execute_acl_whoami(connection: Connection, args: list[bytes]) -> Reply:
    assert connection.session.user is not None
    return connection.session.user.name


def _execute_acl_cat(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 3:
        raise build_subcommand_error(args)
    if len(args) == 2:
        return list(CATEGORIES)
    category = args[2].lower()
    if category not in CATEGORIES:
        raise CommandError(b"ERR Unknown category '%b'" % format_argument(args[2]))
    return [
        spec.name.encode()
        for spec in [*SPECS, *ADMIN_CALLS.values()]
        if category.decode() in spec.categories and not spec.is_internal
    ]


async def _execute_acl_getuser(context: RespContext, args: list[bytes]) -> Reply:
    account = load_account(await context.node.get_idle_state(), args[2])
    if account is None:
        return None
    await context.access_controller.users.add_node_password(account)
    items: list[Reply] = [
        b"flags",
        SetReply(list(account.get_flags())),
        b"passwords",
        list(account.password_hashes),
    ]
    items += [
        b"commands",
        b" ".join(account.command_rules),
        b"keys",
        b" ".join(account.get_key_rules()),
    ]
    return Map([*items, b"channels", b" ".join(account.get_channel_rules()), b"selectors", []])


async def _execute_acl_list(context: RespContext, args: list[bytes]) -> Reply:
    state = await context.node.get_idle_state()
    cluster_version = state.execution.cluster_version
    lines: list[Reply] = []
    for name, record in sorted(read_account_records(state).items()):
        account = decode_account(name, record, cluster_version)
        await context.access_controller.users.add_node_password(account)
        lines.append(b" ".join([b"user", name, *account.get_rules()]))
        await asyncio.sleep(0)  # Yield to the event loop, as there may be many users.
    return lines


async def _execute_acl_users(context: RespContext, args: list[bytes]) -> Reply:
    return sorted(read_account_records(await context.node.get_idle_state()))


def create_barrier_handler(
    execute: Callable[[RespContext, list[bytes]], Awaitable[Reply]],
) -> Handler:
    """Create a handler that runs `execute` after a read barrier, so that it is linearizable."""

    async def execute_after_barrier(context: RespContext, args: list[bytes]) -> Reply:
        await wait_for_read_barrier(context.node)
        return await execute(context, args)

    return Handler(
        lambda connection, args: DeferredReply(execute_after_barrier(connection.context, args)),
        needs_current_acl=True,
    )


HANDLERS: Final = {
    "auth": Handler(_execute_auth),
    "hello": Handler(_execute_hello),
    "acl|whoami": Handler(_execute_acl_whoami, can_overlap=True),
    "acl|cat": Handler(_execute_acl_cat),
    "acl|getuser": create_barrier_handler(_execute_acl_getuser),
    "acl|list": create_barrier_handler(_execute_acl_list),
    "acl|users": create_barrier_handler(_execute_acl_users),
}
