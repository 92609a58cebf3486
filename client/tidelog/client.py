"""Clients, pipelines, and the operations that are not specific to one stream."""

from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any, Final, Generic, Literal, Self, TypeVar, Unpack, overload

from google.protobuf.message import Message as ProtobufMessage

from tidelog import _wire as wire
from tidelog._calls import InterruptedCallError
from tidelog._cross_slot_read import CrossSlotRead
from tidelog._engine import Engine
from tidelog._failover import DEFAULT_PORT, RetryState, parse_addresses
from tidelog._modes import (
    AnyCoroutine,
    Async,
    Handle,
    M,
    Pages,
    Queued,
    Sync,
    operation,
    paged,
    procedure,
)
from tidelog._op import Op, list_keys
from tidelog._stream_listing import StreamListing
from tidelog._transport import AsyncioTransport, BlockingTransport, Tls
from tidelog._wire import ReadLimits, Start
from tidelog.entries import Entry, Name
from tidelog.errors import TidelogError, UnavailableError
from tidelog.group import build_read_group_op
from tidelog.ids import IdLike
from tidelog.message import Message
from tidelog.partitioned import PartitionedStream
from tidelog.records import NodeStatus, Policy, Shard
from tidelog.stream import Stream
from tidelog.v1 import delivery_pb2 as delivery
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import streams_pb2
from tidelog.v1.service_pb2 import Operation

R = TypeVar("R", bound=ProtobufMessage)

_DEFAULT_ADDRESS: Final = f"127.0.0.1:{DEFAULT_PORT}"


class Database(Handle[M]):
    """The operations that clients and pipelines share."""

    def stream(self, name: Name) -> Stream[M]:
        return Stream(self._mode, name)

    @paged
    def streams(
        self,
        pattern: Name = "*",
        *,
        limit: int | None = None,
        page_size: int = 1000,
        timeout: float | None = None,
    ) -> Pages[str]:
        """Iterate over the names of the streams that match the glob `pattern`, in any order."""

        def decode_responses(
            responses: list[streams_pb2.ListStreamsResponse],
        ) -> tuple[list[str], Any]:
            names = [wire.decode_name(name) for response in responses for name in response.streams]
            return names, responses[0].cursor or None

        def fetch_page(cursor: int, count: int) -> Op[tuple[list[str], Any]]:
            request = streams_pb2.ListStreamsRequest(
                pattern=wire.encode_name(pattern), cursor=cursor, count=max(count, page_size)
            )
            return Op(Operation(list_streams=request), decode_responses, timeout)

        return StreamListing(fetch_page, 0, limit, page_size, timeout)

    @operation
    def read(
        self,
        starts: Mapping[Any, Start | Literal["last"]],
        *,
        block_ms: int | None = None,
        timeout: float | None = None,
        **limits: Unpack[ReadLimits],
    ) -> Op[list[Entry]]:
        """XREAD: return the entries after each stream's start, grouped by stream.

        `block_ms` is the maximum time to wait for an entry; 0 means no limit. A start of "last"
        returns the last entry.
        """
        positions = {
            wire.encode_name(name): {"last": True} if start == "last" else wire.encode_start(start)
            for name, start in starts.items()
        }

        def build_op(keys: Iterable[bytes]) -> Op[list[Entry]]:
            request = streams_pb2.ReadRequest(limits=streams_pb2.ReadLimits(**limits), packed=True)
            for key in keys:
                request.streams.add(stream=key, **positions[key])
            return Op(Operation(read=request), wire.decode_entries, timeout, block_ms=block_ms)

        op = build_op(positions)
        return replace(op, run_across_slots=CrossSlotRead(self._mode.engine, op, build_op).run)

    @operation
    def read_group(
        self,
        group: Name,
        consumer: Name,
        streams: Iterable[Name] | Mapping[Any, IdLike | None],
        *,
        block_ms: int | None = None,
        no_ack: bool = False,
        claim_idle_ms: int | None = None,
        timeout: float | None = None,
        **limits: Unpack[ReadLimits],
    ) -> Op[list[Message[M]]]:
        """Like `Group.read`, for several streams. A mapping sets `pending_after` for each one."""
        if isinstance(streams, str | bytes):
            raise TypeError("streams must be a list or a mapping, not a single name")
        start_ids = streams if isinstance(streams, Mapping) else dict.fromkeys(streams)
        request = groups.ReadGroupRequest(
            no_ack=no_ack, claim_idle_ms=claim_idle_ms, limits=streams_pb2.ReadLimits(**limits)
        )
        request.group, request.consumer = wire.encode_name(group), wire.encode_name(consumer)
        sources = {wire.encode_name(name): after for name, after in start_ids.items()}
        return build_read_group_op(self._mode, request, sources, block_ms, timeout)

    @operation
    def set_policy(self, policy: Policy, *, timeout: float | None = None) -> Op[None]:
        """Create or replace the policy for `policy.pattern` and `policy.group_pattern`."""
        rules: dict[str, Any] = {
            name: wire.encode_name(value) if isinstance(value, str) else value
            for name, value in asdict(policy).items()
        }
        request = Operation(set_policy=delivery.Policy(**rules))
        return Op(request, wire.decode_none, timeout, is_write=True)

    @operation
    def policies(self, *, timeout: float | None = None) -> Op[list[Policy]]:
        """Return all policies."""
        request = Operation(list_policies=delivery.ListPoliciesRequest())
        return Op(request, wire.create_records_decoder(Policy, "policies"), timeout)

    @operation
    def delete_policy(
        self, pattern: Name, group_pattern: Name | None = None, *, timeout: float | None = None
    ) -> Op[bool]:
        """Delete a policy. Return True if it existed."""
        request = delivery.DeletePolicyRequest(
            pattern=wire.encode_name(pattern),
            group_pattern=wire.encode_optional_name(group_pattern),
        )
        return Op(Operation(delete_policy=request), wire.decode_bool, timeout, is_write=True)


class Pipeline(Database[Queued], Generic[M]):
    """Queues operations, and runs them in one round trip and exactly once."""

    def __init__(self, mode: Queued, is_atomic: bool) -> None:
        super().__init__(mode)
        self._is_atomic = is_atomic

    @overload
    def execute(
        self: "Pipeline[Sync]", *, raise_errors: bool = ..., timeout: float | None = ...
    ) -> list[Any]: ...
    @overload
    def execute(
        self: "Pipeline[Async]", *, raise_errors: bool = ..., timeout: float | None = ...
    ) -> AnyCoroutine[list[Any]]: ...
    def execute(self, *, raise_errors: bool = True, timeout: float | None = None) -> Any:
        """Run the queued operations, empty the pipeline, and return the results in order.

        A failed operation does not roll back the others. The first error is raised; with
        `raise_errors=False`, each error is returned in place of its result.
        """
        return self._mode.get_direct_mode().run(self._execute_queued(raise_errors, timeout))

    async def _execute_queued(self, raise_errors: bool, timeout: float | None) -> list[Any]:
        engine, queued = self._mode.engine, self._mode.queued
        self._mode.queued = []
        ops = [later.op for later in queued]
        await engine.run_setup_operations(key for op in ops for key in list_keys(op))
        try:
            outcomes = await engine.create_batch_call(ops, timeout, self._is_atomic).finish()
        except TidelogError as error:
            outcomes, raise_errors = [error] * len(queued), True
        for later, outcome in zip(queued, outcomes, strict=True):
            later.outcomes = [outcome]
        return [later.result() for later in queued] if raise_errors else outcomes


class _BaseClient(Database[M]):
    """The methods that `Client` and `AsyncClient` share."""

    @property
    def address(self) -> str | None:
        """The node in use in the seed's shard; None before the first operation and in failover."""
        return self._mode.engine.router.seed_shard.nodes.current_address

    def pipeline(self, *, atomic: bool = True) -> Pipeline[M]:
        """Return an empty pipeline. With shards, an `atomic` one must stay in one hash slot.

        Otherwise it may span shards, and only the operations of each slot are atomic and ordered.
        """
        return Pipeline(Queued(self._mode), atomic)

    def partitioned_stream(self, name: Name, partition_count: int) -> PartitionedStream[M]:
        return PartitionedStream(self._mode, name, partition_count)

    @procedure
    async def status(
        self, *, shard_id: int | None = None, timeout: float | None = None
    ) -> NodeStatus:
        """Return one node's view of itself, its members and the shards. This needs no quorum.

        The node is in the shard `shard_id`, or by default in that of the seed address.
        """
        return await self._fetch_status(shard_id, timeout)

    @procedure
    async def shards(self, *, timeout: float | None = None) -> list[Shard]:
        """Return the shard map, which is empty for a cluster without shards."""
        return (await self._fetch_status(None, timeout)).shards

    async def _fetch_status(self, shard_id: int | None, timeout: float | None) -> NodeStatus:
        engine = self._mode.engine
        deadline = engine.create_deadline(timeout)
        shard = await engine.router.find_shard(shard_id, deadline)
        retry_state = RetryState(shard.nodes, deadline, needs_quorum=False)
        return wire.decode_status(await retry_state.fetch_status())

    @procedure
    async def close(self) -> None:
        """Commit the acks of running consumers, and disconnect."""
        await self._mode.engine.close()


class Client(_BaseClient[Sync]):
    """The blocking client, from `connect`. Threads may share it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def call(
        self,
        method: str,
        request: ProtobufMessage,
        response: type[R],
        timeout: float | None = None,
        *,
        shard_id: int | None = None,
    ) -> R:
        """Call any method of `tidelog.v1`, such as "Admin/Digest". It runs at most once.

        It goes to the shard `shard_id`, or by default to that of the seed address.
        """
        engine, run = self._mode.engine, self._mode.run
        deadline = engine.create_deadline(timeout)
        nodes = run(engine.router.find_shard(shard_id, deadline)).nodes
        retry_state = RetryState(nodes, deadline, is_write=True)
        first_response: R = run(retry_state.call_with_retries(method, request, response))[0]
        return first_response

    def call_stream(
        self,
        method: str,
        request: ProtobufMessage,
        response: type[R],
        *,
        shard_id: int | None = None,
    ) -> Iterator[R]:
        """Like `call`, for a server-streaming method. It has no deadline and is not retried."""
        engine, run = self._mode.engine, self._mode.run
        deadline = engine.create_deadline(None)
        nodes = run(engine.router.find_shard(shard_id, deadline)).nodes
        address = run(RetryState(nodes, deadline).select_next_address())
        call = engine.transport.call(address, method, request, response, None)
        try:
            while (message := run(call.receive())) is not None:
                yield message
        except InterruptedCallError as error:
            nodes.mark_failed(address)
            raise UnavailableError(
                f"the response from {address} was interrupted: {error}"
            ) from None
        finally:
            call.cancel()


class AsyncClient(_BaseClient[Async]):
    """The asyncio client, from `connect_async`. The tasks of one event loop may share it."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


def connect(
    addresses: str | Iterable[str] = _DEFAULT_ADDRESS,
    *,
    db: int = 0,
    user: str | None = None,
    password: str | None = None,
    tls: Tls | None = None,
    timeout: float = 10.0,
) -> Client:
    """Return a client for the cluster at the gRPC `addresses`. It connects on first use.

    One address is enough: the client discovers the other nodes and shards. `timeout` is the default
    for each operation, in seconds, including failover.
    """
    transport = BlockingTransport(_build_metadata(db, user, password), tls)
    return Client(Sync(Engine(transport, parse_addresses(addresses), timeout)))


def connect_async(
    addresses: str | Iterable[str] = _DEFAULT_ADDRESS,
    *,
    db: int = 0,
    user: str | None = None,
    password: str | None = None,
    tls: Tls | None = None,
    timeout: float = 10.0,
) -> AsyncClient:
    """Like `connect`, for asyncio."""
    transport = AsyncioTransport(_build_metadata(db, user, password), tls)
    return AsyncClient(Async(Engine(transport, parse_addresses(addresses), timeout)))


def _build_metadata(db: int, user: str | None, password: str | None) -> list[tuple[str, str]]:
    # Nodes of version 0.1.0 end blocking reads on quorum loss only if "tidelog-fail-over" is set.
    metadata = [("tidelog-fail-over", "1"), ("tidelog-database", f"{db:d}")]
    if user is not None or password is not None:
        if ":" in (user or ""):
            raise ValueError(f"user must not contain a colon: {user!r}")
        credentials = wire.encode_name(f"{user or 'default'}:{password or ''}")
        metadata.append(("authorization", f"Basic {b64encode(credentials).decode()}"))
    return metadata
