"""Executes a command on any shard, and executes the commands that other shards send."""

from collections.abc import Callable
from functools import partial
from typing import Final, NamedTuple, TypeAlias

from tidelog_node.cluster.host import Host, TimerHandle
from tidelog_node.commands.request import Request
from tidelog_node.coordination.links import ShardLinks
from tidelog_node.coordination.messages import (
    ShardCall,
    ShardMessage,
    ShardReply,
    encode_shard_message,
)
from tidelog_node.coordination.tasks import CallbackResult
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.replication.replica import Replica
from tidelog_node.sharding.records import NO_SHARD_ID, ShardState, decode_record
from tidelog_node.sharding.store import ShardStore
from tidelog_node.state_machine.command_table import COMMAND_TABLE, find_spec
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.state_machine.reply_cache import ReplyCacheWriter, decode_cached_replies
from tidelog_node.transport.link import Link
from tidelog_node.versions import VERSION_2

ReplyCallback: TypeAlias = Callable[[Reply], None]

# Longer than the time after which a node without a quorum fails a request.
_CALL_TIMEOUT_MS: Final = 5000
_UNREACHABLE: Final = b"CLUSTERDOWN shard %d is unreachable; the command was not executed"
_NO_REPLY: Final = b"UNCERTAIN shard %d did not reply; the command may have taken effect"


class _CallbackHandler(ReplyHandler):
    def __init__(self, callback: ReplyCallback) -> None:
        super().__init__()
        self._callback = callback

    def on_reply(self, request: Request, reply: Reply) -> None:
        self._callback(reply)


class _PendingCall(NamedTuple):
    shard_id: int
    link: Link
    on_reply: ReplyCallback
    timer: TimerHandle


def get_shard_store(replica: Replica) -> ShardStore:
    """Do not keep the result: a snapshot replaces it."""
    machine = replica.applier.machine
    assert isinstance(machine, CommandStateMachine)
    return machine.state.shards


class ShardCaller:
    """Sends each call at most once, to any node of its shard. No ACL applies between nodes."""

    def __init__(self, host: Host, replica: Replica, links: ShardLinks) -> None:
        self._host = host
        self._replica = replica
        self._links = links
        self._pending_calls: dict[int, _PendingCall] = {}
        self._last_call_id = 0
        links.on_message = self._handle_message

    def start_call(self, shard_id: int, args: list[bytes], on_reply: ReplyCallback) -> None:
        """NO_SHARD_ID is this node's own cluster, which need not be a shard yet."""
        state = get_shard_store(self._replica).state
        if shard_id == NO_SHARD_ID or (state is not None and shard_id == state.shard_id):
            self._execute_locally(args, on_reply)
            return
        nodes = self._links.list_nodes(shard_id)
        if not nodes:
            self._host.call_soon(partial(on_reply, CommandError(_UNREACHABLE % shard_id)))
            return
        self._last_call_id += 1
        call_id, link = self._last_call_id, nodes[0][1]
        timer = self._host.call_later(_CALL_TIMEOUT_MS, partial(self._fail_call, call_id))
        self._pending_calls[call_id] = _PendingCall(shard_id, link, on_reply, timer)
        link.send(encode_shard_message(ShardCall(call_id, args)), False)

    async def call(self, shard_id: int, *args: bytes | int) -> Reply:
        """Like `start_call`, for a task. It raises an error reply."""
        encoded_args = [arg if isinstance(arg, bytes) else b"%d" % arg for arg in args]
        return _raise_error(await CallbackResult(partial(self.start_call, shard_id, encoded_args)))

    async def call_for_bytes(self, shard_id: int, *args: bytes | int) -> bytes:
        reply = await self.call(shard_id, *args)
        assert isinstance(reply, bytes)
        return reply

    async def read_state(self, shard_id: int) -> ShardState:
        """Return a shard's current record. The read is linearizable."""
        return decode_record(await self.call_for_bytes(shard_id, b"shardstate"), ShardState)

    async def execute(self, request: Request) -> Reply:
        """Execute `request` on this node, and raise an error reply."""
        return _raise_error(await CallbackResult(partial(self._submit_request, request)))

    def _execute_locally(self, args: list[bytes], on_reply: ReplyCallback) -> None:
        try:
            spec = COMMAND_TABLE.get(args[0])
            if spec is None or not spec.is_internal:
                spec = find_spec(args)
            self._submit_request(spec.create_request(0, args), on_reply)
        except CommandError as error:
            self._host.call_soon(partial(on_reply, error.with_traceback(None)))

    def _submit_request(self, request: Request, on_reply: ReplyCallback) -> None:
        self._replica.pipeline.submit(_CallbackHandler(on_reply), request)

    def _handle_message(self, link: Link, message: ShardMessage | None) -> None:
        if isinstance(message, ShardCall):
            self._execute_locally(message.args, partial(_send_reply, link, message.call_id))
        elif isinstance(message, ShardReply):
            self._finish_call(message.call_id, decode_cached_replies(message.data)[0])
        else:
            for call_id in [key for key, call in self._pending_calls.items() if call.link is link]:
                self._fail_call(call_id)

    def _fail_call(self, call_id: int) -> None:
        self._finish_call(call_id, CommandError(_NO_REPLY % self._pending_calls[call_id].shard_id))

    def _finish_call(self, call_id: int, reply: Reply) -> None:
        call = self._pending_calls.pop(call_id, None)
        if call is not None:
            call.timer.cancel()
            call.on_reply(reply)


def _send_reply(link: Link, call_id: int, reply: Reply) -> None:
    writer = ReplyCacheWriter(Preemption(), VERSION_2)
    writer.add_reply(reply)
    link.send(encode_shard_message(ShardReply(call_id, writer.encode())), False)


def _raise_error(reply: Reply) -> Reply:
    if isinstance(reply, CommandError):
        raise CommandError(reply.text)  # Some errors are shared, and must gain no traceback.
    return reply
