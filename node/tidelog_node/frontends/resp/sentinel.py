"""The Sentinel port, through which unmodified Redis clients discover the leader and failovers."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Final

from tidelog_node.cluster.status import NodeStatus
from tidelog_node.commands.declaration import declare_local
from tidelog_node.commands.flags import FAST
from tidelog_node.commands.request import CommandSpec
from tidelog_node.frontends.auth.acl_log import TOP_LEVEL
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.handlers import HANDLERS
from tidelog_node.frontends.resp.handlers.client import log_if_denied
from tidelog_node.frontends.resp.handlers.command_info import format_help
from tidelog_node.frontends.resp.handlers.info import (
    build_server_section,
    render_info,
)
from tidelog_node.frontends.resp.replies import DeferredReply
from tidelog_node.frontends.resp.sentinel_replies import (
    SERVICE_NAME,
    build_sentinel_section,
    check_quorum,
    describe_master,
    describe_master_address,
    describe_masters,
    describe_replicas,
    describe_sentinels,
    find_master_address,
    get_run_id,
)
from tidelog_node.frontends.resp.server import RespListener, get_connection_limit
from tidelog_node.protocol.arguments import create_arity_error, format_argument
from tidelog_node.protocol.replies import NULL_ARRAY, OK, CommandError, Reply
from tidelog_node.replication.admin import AdminError
from tidelog_node.settings import Address
from tidelog_node.state_machine.command_table import find_spec

_POLL_INTERVAL_SECONDS: Final = 0.02
_ELECTION_WAIT_SECONDS: Final = 1.0
_UNKNOWN_MASTER_ERROR: Final = b"ERR No such master with that name"
_SHARED_COMMANDS: Final = (
    *("hello", "auth", "ping", "echo", "quit", "reset", "acl|whoami"),
    *("subscribe", "psubscribe", "unsubscribe", "punsubscribe"),
    *("client|id", "client|setname", "client|getname", "client|setinfo", "client|info"),
)


def _get_help(status: NodeStatus) -> Reply:
    return format_help("sentinel", list(_SPECS.values()))


_SUBCOMMANDS: Final[list[tuple[str, str, Callable[[NodeStatus], Reply]]]] = [
    ("GET-MASTER-ADDR-BY-NAME name", "Return the leader's host and port.", describe_master_address),
    ("MASTER name", "Describe the leader.", describe_master),
    ("MASTERS", "Describe the leader, in a list.", describe_masters),
    ("REPLICAS name", "Describe the followers.", describe_replicas),
    ("SLAVES name", "The older name of REPLICAS.", describe_replicas),
    ("SENTINELS name", "Describe the Sentinel ports of the other nodes.", describe_sentinels),
    ("CKQUORUM name", "Check that a majority of the voters is reachable.", check_quorum),
    ("MYID", "Return this node's run ID.", get_run_id),
    ("HELP", "List the subcommands.", _get_help),
]
_SPECS: Final = {
    syntax.split()[0].lower().encode(): declare_local(
        f"SENTINEL {syntax}", summary, flags=FAST, is_subcommand=True
    )
    for syntax, summary in [
        *(subcommand[:2] for subcommand in _SUBCOMMANDS),
        ("FAILOVER name", "Transfer leadership."),
    ]
}


async def _get_status_after_election(node: Node) -> NodeStatus:
    """Wait briefly for a leader, because many clients fail if no Sentinel reports a master."""
    deadline = asyncio.get_running_loop().time() + _ELECTION_WAIT_SECONDS
    while find_master_address(status := node.get_status()) is None and node.is_available:
        if asyncio.get_running_loop().time() > deadline:
            break
        await asyncio.sleep(_POLL_INTERVAL_SECONDS)
    return status


def _execute_subcommand(
    build_reply: Callable[[NodeStatus], Reply], connection: Connection, args: list[bytes]
) -> Reply:
    if args[2:] not in ([], [SERVICE_NAME]):
        if build_reply is describe_master_address:
            return NULL_ARRAY
        raise CommandError(_UNKNOWN_MASTER_ERROR)

    async def build_reply_after_election() -> Reply:
        return build_reply(await _get_status_after_election(connection.context.node))

    return DeferredReply(build_reply_after_election())


def _execute_failover(connection: Connection, args: list[bytes]) -> Reply:
    context, user = connection.context, connection.session.user
    assert user is not None
    try:
        context.access_controller.check_admin_call(user, "failover")
    except CommandError as error:
        log_if_denied(connection, error, TOP_LEVEL)
        raise
    if args[2] != SERVICE_NAME:
        raise CommandError(_UNKNOWN_MASTER_ERROR)
    if not describe_replicas(context.node.get_status()):
        raise CommandError(b"NOGOODSLAVE No suitable replica to promote")
    return DeferredReply(_transfer_leadership(context.node))


async def _transfer_leadership(node: Node) -> Reply:
    try:
        await node.admin.transfer_leader()
    except AdminError as error:
        raise CommandError(f"ERR {error}".encode()) from None
    return OK


_HANDLERS: Final = {
    "sentinel|failover": Handler(_execute_failover, needs_current_acl=True),
    # No other handler may need a quorum, because clients query Sentinel precisely during failures.
    **{name: Handler(HANDLERS[name].execute) for name in _SHARED_COMMANDS},
    **{
        spec.name: Handler(partial(_execute_subcommand, build_reply))
        for spec, (_, _, build_reply) in zip(_SPECS.values(), _SUBCOMMANDS, strict=False)
    },
    "info": Handler(
        partial(render_info, {"Server": build_server_section, "Sentinel": build_sentinel_section})
    ),
    "role": Handler(lambda connection, args: [b"sentinel", [SERVICE_NAME]]),
}


def _find_spec(args: list[bytes]) -> CommandSpec:
    if args[0].lower() != b"sentinel":
        spec = find_spec(args)
        if spec.name not in _HANDLERS:
            raise CommandError(
                b"ERR unknown command '%b': this is the Sentinel port" % format_argument(args[0])
            )
        return spec
    if len(args) == 1:
        raise create_arity_error("sentinel")
    if args[1].lower() not in _SPECS:
        raise CommandError(
            b"ERR unknown subcommand '%b'. Try SENTINEL HELP." % format_argument(args[1])
        )
    spec = _SPECS[args[1].lower()]
    if not spec.accepts_argument_count(len(args)):
        raise create_arity_error(spec.name)
    return spec


class SentinelServer(RespListener):
    """The port that serves Sentinel commands and publishes `+switch-master`."""

    def __init__(self, node: Node, access_controller: AccessController) -> None:
        assert node.settings.sentinel is not None
        max_connections = max(16, get_connection_limit(node) // 8)
        metrics = CommandMetrics(node.settings.slowlog_threshold_ms)
        context = RespContext(
            node, access_controller, metrics, _find_spec, max_connections, is_sentinel=True
        )
        super().__init__(context, _HANDLERS, node.settings.sentinel, "Sentinel")
        self._master_address: Address | None = None
        self._announce_handle: asyncio.Handle | None = None
        node.events.add_listener("leader", self._schedule_announcement)
        node.events.add_listener("availability", self._schedule_announcement)
        self._schedule_announcement([])

    def _schedule_announcement(self, event_args: list[bytes]) -> None:
        if self._announce_handle is not None:
            self._announce_handle.cancel()
        self._announce_handle = asyncio.get_running_loop().call_soon(self._announce_master)

    def _announce_master(self) -> None:
        if not self._context.node.is_available:
            return
        master_address = find_master_address(self._context.node.get_status())
        if master_address is None:
            self._announce_handle = asyncio.get_running_loop().call_later(
                _POLL_INTERVAL_SECONDS, self._announce_master
            )
            return
        if self._master_address not in (None, master_address):
            fields = [SERVICE_NAME.decode(), *(self._master_address or ()), *master_address]
            message = " ".join(map(str, fields)).encode()
            self._context.subscriptions.deliver_message([b"+switch-master", message])
        self._master_address = master_address
