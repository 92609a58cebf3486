"""The interface through which front ends use the cluster."""

import asyncio
import os
import time
from collections.abc import Callable
from functools import partial

from tidelog_node.archive.archiver import Archiver
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.source import ArchiveSource
from tidelog_node.cluster.data_directory import DataDirectory
from tidelog_node.cluster.directory_lock import DirectoryLock
from tidelog_node.cluster.status import NodeStatus
from tidelog_node.commands.flags import GLOBAL
from tidelog_node.commands.request import Request
from tidelog_node.coordination.coordinator import ShardCoordinator
from tidelog_node.errors import StartError
from tidelog_node.protocol.replies import NULL_ARRAY, CommandError, Reply
from tidelog_node.replication.admin import ClusterAdmin
from tidelog_node.replication.event_loop_host import EventLoopHost
from tidelog_node.replication.outbox import ReplyHandler
from tidelog_node.replication.replica import Replica
from tidelog_node.replication.status_report import build_node_status
from tidelog_node.settings import Settings
from tidelog_node.sharding.records import FIRST_SHARD_ID, NO_SHARD_ID
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.state_machine.state import ReplicatedState
from tidelog_node.transport.listener import get_descriptor_budget
from tidelog_node.transport.peer_transport import PeerTransport
from tidelog_node.transport.tls import TlsContexts, TlsHolder, load_tls_contexts

LEADERSHIP_TRANSFER_TIMEOUT_SECONDS = 3.0
_IDLE_POLL_SECONDS = 0.001


class Node:
    """A running replica with its host and transport. It accepts requests and reports status."""

    def __init__(
        self,
        settings: Settings,
        lock: DirectoryLock,
        host: EventLoopHost,
        replica: Replica,
        tls: TlsHolder,
    ) -> None:
        self.settings = settings
        self.tls = tls
        self.started_at = time.monotonic()
        self.run_id = os.urandom(20).hex()
        self.events = replica.events
        self.admin = ClusterAdmin(replica, self.execute)
        self.shards = ShardCoordinator(settings, host, replica)
        self.archiver: Archiver | None = None
        self.replica = replica
        self.submit: Callable[[ReplyHandler, Request], None] = replica.pipeline.submit
        self.submit_local_read = replica.pipeline.executor.local_reads.submit
        self._lock = lock
        self._host = host
        self._backpressure = replica.pipeline.backpressure
        self._blocked_clients = replica.pipeline.executor.blocked_clients

    @classmethod
    async def start(cls, settings: Settings) -> "Node":
        tls = TlsHolder(load_tls_contexts(settings.tls))
        archive_store = settings.archive and ObjectStore(settings.archive.location)
        lock = DirectoryLock(settings.data_directory, create=True)
        host = EventLoopHost(settings)
        create_machine = partial(
            CommandStateMachine,
            segment_bytes=settings.segment_bytes,
            cache_bytes=settings.cache_bytes,
        )
        replica = Replica(settings, host, DataDirectory.open(settings, host), create_machine)
        transport = PeerTransport(replica.link_handler, settings.peer_secrets, tls, host.fail)
        host.transport = transport
        address = settings.peer_listen_address
        try:
            transport.listen(address)
        except OSError as error:
            # Several single nodes may share the default address. Each dials members that are added
            # later.
            if settings.has_peers or len(replica.applier.config.members) > 1:
                replica.close()
                raise StartError(
                    f"cannot listen for peers on {address}: {error.strerror}"
                ) from None
        replica.start()
        node = cls(settings, lock, host, replica, tls)
        node.shards.start()
        if settings.archive and archive_store:
            source = ArchiveSource(replica, node.execute, settings)
            node.archiver = Archiver(settings.archive, archive_store, source, host.fail)
        return node

    def reconfigure(self, settings: Settings, tls_contexts: TlsContexts | None) -> None:
        """Use new secrets and certificates, and close the connections that they forbid."""
        self.settings = self.replica.link_handler.settings = settings
        self.tls.contexts = tls_contexts
        assert self._host.transport is not None
        self._host.transport.set_secrets(settings.peer_secrets)
        if not self.tls.allows_plaintext():
            for listener in get_descriptor_budget().listeners:
                listener.close_plaintext_connections()

    async def wait_for_failure(self) -> BaseException:
        """Wait for an error after which the process must exit, and return it."""
        return await asyncio.shield(self._host.failure)

    def fail(self, error: BaseException) -> None:
        """Stop the node for an error in a front end, such as corruption found in a lazy reply."""
        self._host.fail(error)

    async def stop(self) -> None:
        self.replica.store_tasks.digest_runner.cancel_digest()
        if self.archiver is not None:
            await self.archiver.stop()
        deadline = asyncio.get_running_loop().time() + LEADERSHIP_TRANSFER_TIMEOUT_SECONDS
        while not self._host.failure.done() and not self.replica.prepare_shutdown():
            if asyncio.get_running_loop().time() > deadline:
                break
            await asyncio.sleep(0.01)
        await self._host.close()
        if not self._host.failure.done():
            self.replica.close()
        self._lock.close()

    @property
    def state(self) -> ReplicatedState:
        """This node's state, which may be stale. Do not keep it: a snapshot replaces it.

        A command may be suspended in it, so read only counters and records, and load no values.
        """
        machine = self.replica.applier.machine
        assert isinstance(machine, CommandStateMachine)
        return machine.state

    def get_reusable_bytes(self) -> int:
        return self.replica.directory.store.get_reusable_bytes()

    async def get_idle_state(self) -> ReplicatedState:
        """Return the state once no command is suspended. That holds until the next `await`."""
        while self.replica.pipeline.executor.apply_task.is_suspended:
            await asyncio.sleep(_IDLE_POLL_SECONDS)
        return self.state

    @property
    def incarnation(self) -> int:
        return self.replica.directory.identity.incarnation

    @property
    def cluster_version(self) -> int:
        """The version against which this node checks its proposals."""
        return self.replica.directory.identity.cluster_version

    @property
    def election_count(self) -> int:
        return self.replica.election_count

    @property
    def is_ready(self) -> bool:
        return self.replica.is_ready()

    @property
    def is_available(self) -> bool:
        """False once this node has had no quorum for 3 s, or was removed from the cluster.

        Each change is announced under the topic "availability".
        """
        return self.replica.availability.is_available

    def check_readiness(self) -> bool:
        """Return True if clients, including cluster clients, should be sent to this node."""
        return self.is_ready and self.is_available and self.shards.poll_discovery()

    @property
    def on_sync(self) -> Callable[[float], None] | None:
        """Called with the duration of each sync of the log, in seconds."""
        return self._host.on_sync

    @on_sync.setter
    def on_sync(self, observer: Callable[[float], None] | None) -> None:
        self._host.on_sync = observer

    def get_status(self) -> NodeStatus:
        return build_node_status(self.replica)

    @property
    def is_backpressured(self) -> bool:
        """True while front ends must stop submitting requests, and wait for `on_drain`."""
        return self._backpressure.is_active

    def on_drain(self, callback: Callable[[], None]) -> None:
        self._backpressure.on_drain(callback)

    def disconnect(self, handler: ReplyHandler) -> None:
        handler.is_disconnected = True
        self._blocked_clients.unblock(handler, NULL_ARRAY)

    def unblock(self, handler: ReplyHandler, reply: Reply) -> bool:
        """End the wait of `handler` with `reply`. Return False if it is not blocked."""
        if self.is_available:
            return self._blocked_clients.unblock(handler, reply)
        return self._blocked_clients.abandon(handler, reply)

    def is_blocked(self, handler: ReplyHandler) -> bool:
        return handler in self._blocked_clients.by_handler

    def get_blocked_count(self) -> int:
        return len(self._blocked_clients.by_handler)

    async def execute(self, request: Request, handlers: set[ReplyHandler] | None = None) -> Reply:
        (reply,) = await self.execute_many([request], handlers)
        if isinstance(reply, CommandError):
            raise reply
        return reply

    async def read_locally(self, request: Request) -> Reply:
        """Run a read on this node's committed state, with no barrier. An error is returned."""
        collector = _ReplyCollector(1)
        self.submit_local_read(collector, request)
        try:
            return (await collector.result)[0]
        finally:
            self.disconnect(collector)

    async def call_shard(self, shard_id: int, args: list[bytes]) -> Reply:
        """Execute a command once on any shard, without an ACL check. Raises its error reply."""
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.shards.call(shard_id, args, partial(_resolve_future, future))
        reply = await future
        if isinstance(reply, CommandError):
            raise CommandError(reply.text)
        return reply

    async def plan_slots(self, action: str, shard_ids: list[int]) -> None:
        """`action` is "add", "remove" or "rebalance". The shards then move the slots themselves."""
        args = [b"shardplan", action.encode(), *(b"%d" % shard_id for shard_id in shard_ids)]
        if self.shards.state is None:
            await self.call_shard(NO_SHARD_ID, args)
        else:
            await self._call_first_shard(args)

    async def _call_first_shard(self, args: list[bytes]) -> Reply:
        """Shard 1 trusts this shard's check of the user, so this shard must have its users."""
        state = self.shards.state
        if state is not None and state.shard_id != FIRST_SHARD_ID and state.sync_count == 0:
            raise CommandError(
                b"TRYAGAIN shard %d has not joined shard 1 yet; see this node's log"
                % state.shard_id
            )
        return await self.call_shard(FIRST_SHARD_ID, args)

    async def execute_global(self, request: Request) -> Reply:
        """Execute a request that may be or contain a GLOBAL command, and distribute its changes."""
        if self.shards.state is None:
            return await self.execute(request)
        if request.spec.has_flag(GLOBAL):
            reply = await self._call_first_shard(request.args)
        else:
            reply = await self.execute(request)
        future: asyncio.Future[Reply] = asyncio.get_running_loop().create_future()
        self.shards.distribute_definitions(partial(_resolve_future, future, None))
        await future
        return reply

    async def execute_many(
        self, requests: list[Request], handlers: set[ReplyHandler] | None = None
    ) -> list[Reply]:
        """Run `requests` in order, without waiting between them. Errors are returned as values.

        Meanwhile the call's handler is in `handlers`, so that the owner of that set can `unblock`
        it.
        """
        if not requests:
            return []
        while self.is_backpressured:
            drained = asyncio.Event()
            self.on_drain(drained.set)
            await drained.wait()
        collector = _ReplyCollector(len(requests))
        handlers = set() if handlers is None else handlers
        handlers.add(collector)
        try:
            for request in requests:
                self.submit(collector, request)
            return await collector.result
        finally:
            handlers.remove(collector)
            self.disconnect(collector)


def _resolve_future(future: asyncio.Future[Reply], reply: Reply) -> None:
    if not future.done():
        future.set_result(reply)


class _ReplyCollector(ReplyHandler):
    """Resolves `result` once it has received `expected_count` replies."""

    def __init__(self, expected_count: int) -> None:
        super().__init__()
        self.result: asyncio.Future[list[Reply]] = asyncio.get_running_loop().create_future()
        self._expected_count = expected_count
        self._replies: list[Reply] = []

    def on_reply(self, request: Request, reply: Reply) -> None:
        self._replies.append(reply)
        if len(self._replies) == self._expected_count and not self.result.done():
            self.result.set_result(self._replies)
