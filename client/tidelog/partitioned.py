"""A partitioned stream: one topic that several streams, and so several shards, share by key."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar, Unpack

from tidelog import _wire as wire
from tidelog._abandoned import generate_consumer_name
from tidelog._append import build_append_template
from tidelog._modes import Handle, Later, M, Queued, Sync, procedure, require_positive
from tidelog._partitioned_append import PartitionedAppend
from tidelog._partitions import (
    MAX_PARTITION_COUNT,
    build_partition_names,
    build_partition_pattern,
    build_record_name,
    check_partition_count,
    get_partition_index,
)
from tidelog._subscription import DEFAULT_MAX_PROCESSING_MS, Subscription, SubscriptionOptions
from tidelog._wire import Start, TrimOptions
from tidelog._worker import StopEvent, Worker
from tidelog.consumer import Consumer
from tidelog.entries import Fields, Name, NewEntry, Value
from tidelog.errors import CommandError, NotFoundError
from tidelog.group import build_consume_start
from tidelog.ids import EntryId
from tidelog.message import Message
from tidelog.records import GroupInfo
from tidelog.stream import Stream

T = TypeVar("T")


class PartitionedStream(Handle[M]):
    """A handle to a partitioned stream. Get one from `client.partitioned_stream(name, count)`.

    The first operation records the partition count in the cluster, or raises `PartitionCountError`
    if another program has recorded a different one.
    """

    def __init__(self, mode: M, name: Name, partition_count: int) -> None:
        super().__init__(mode)
        self.name = wire.decode_name(name)
        if "{" in self.name:
            raise ValueError(f"name must not contain '{{', which starts a hash tag: {self.name!r}")
        if type(partition_count) is not int:
            raise TypeError(f"partition_count must be int, not {type(partition_count).__name__}")
        if not 1 <= partition_count <= MAX_PARTITION_COUNT:
            raise ValueError(
                f"partition_count must be from 1 to {MAX_PARTITION_COUNT}, not {partition_count}"
            )
        #: The ordinary streams that hold the entries.
        self.partitions = [
            Stream(mode, partition_name)
            for partition_name in build_partition_names(self.name, partition_count)
        ]
        #: A glob that matches the names of the partitions, for a `Policy`.
        self.pattern = build_partition_pattern(self.name)
        # The start of each group that `group(create=True)` has yet to create.
        self._missing_groups: dict[Name, Start] = {}

    def __repr__(self) -> str:
        return f"<PartitionedStream {self.name!r} with {len(self.partitions)} partitions>"

    def get_partition(self, key: Value) -> Stream[M]:
        """Return the partition for `key`: its CRC-32 modulo the partition count."""
        return self.partitions[get_partition_index(key, len(self.partitions))]

    def group(
        self, name: Name, *, create: bool = False, start: Start = "beginning"
    ) -> "PartitionedGroup[M]":
        """Return a group's handle. With `create`, create the group in each partition if missing.

        Under asyncio, it is created just before the next operation of this handle or its groups.
        """
        group = PartitionedGroup(self._mode, self, name)
        if create:
            wire.encode_start(start)  # Raises now if it is invalid.
            self._missing_groups[name] = start
            if isinstance(self._mode, Sync):
                self._mode.run(self._prepare(None))
        return group

    @procedure
    async def create(self, *, timeout: float | None = None) -> None:
        """Record or check the partition count, which the methods of a single partition do not."""
        await self._prepare(timeout)

    @procedure
    async def append(
        self,
        key: Value,
        fields: Fields,
        *,
        producer: Name | None = None,
        idempotency_key: Name | None = None,
        idempotency_ttl: timedelta | None = None,
        timeout: float | None = None,
        **trim: Unpack[TrimOptions],
    ) -> EntryId:
        """Like `Stream.append`, to the partition for `key`. The key itself is not stored."""
        later = Stream(Queued(self._mode), self.get_partition(key).name).append(
            fields,
            producer=producer,
            idempotency_key=idempotency_key,
            idempotency_ttl=idempotency_ttl,
            timeout=timeout,
            **trim,
        )
        await self._prepare(timeout)
        return await self._mode.engine.perform(later.op)

    @procedure
    async def append_many(
        self,
        items: Iterable[tuple[Value, Fields | NewEntry]],
        *,
        batch_size: int = 10_000,
        producer: Name | None = None,
        idempotency_ttl: timedelta | None = None,
        on_progress: Callable[[int], object] | None = None,
        timeout: float | None = None,
        **trim: Unpack[TrimOptions],
    ) -> list[EntryId]:
        """Append (key, entry) pairs, each exactly once and in order for its key. Return their IDs.

        A failed append raises `PartitionedAppendError`. The other arguments are as in
        `Stream.append_many`.
        """
        require_positive("batch_size", batch_size)
        templates = [
            build_append_template(partition.name, producer, idempotency_ttl, False, trim)
            for partition in self.partitions
        ]
        await self._prepare(timeout)
        bulk_append = PartitionedAppend(self._mode.engine, templates, timeout, on_progress)
        return await bulk_append.run(iter(items), batch_size)

    @procedure
    async def length(self, *, timeout: float | None = None) -> int:
        """Return the number of entries in all partitions."""
        return sum(await self._perform_on_all(lambda partition: partition.length(), timeout))

    @procedure
    async def delete(self, *, timeout: float | None = None) -> None:
        """Delete the partitions and the record of their count. Stop other users of them first."""
        await self._perform_on_all(lambda partition: partition.delete(), timeout)
        self._mode.engine.partition_counts.pop(self.name, None)
        record = Stream(Queued(self._mode), build_record_name(self.name))
        await self._mode.engine.perform(record.delete(timeout=timeout).op)

    async def _prepare(self, timeout: float | None) -> None:
        """Check the partition count, and then create the missing groups."""
        engine = self._mode.engine
        await check_partition_count(engine, self.name, len(self.partitions), timeout)
        for name, start in list(self._missing_groups.items()):
            ops = [
                partition.group(name).create(start, exist_ok=True).op
                for partition in self._list_queued_partitions()
            ]
            try:
                await engine.perform_all(ops, timeout, is_atomic=False)
            except CommandError:
                self._missing_groups.pop(name, None)
                raise
            self._missing_groups.pop(name, None)

    def _list_queued_partitions(self) -> list[Stream[Queued]]:
        """Return handles whose methods only build their operation."""
        mode = Queued(self._mode)
        return [Stream(mode, partition.name) for partition in self.partitions]

    async def _perform_on_all(
        self, build_operation: Callable[[Stream[Queued]], Later[T]], timeout: float | None
    ) -> list[T]:
        ops = [build_operation(partition).op for partition in self._list_queued_partitions()]
        await self._prepare(timeout)
        return await self._mode.engine.perform_all(ops, timeout, is_atomic=False)


class PartitionedGroup(Handle[M]):
    """The groups of one name in all partitions. Get one from `partitioned_stream.group(name)`."""

    def __init__(self, mode: M, stream: PartitionedStream[Any], name: Name) -> None:
        super().__init__(mode)
        self.name = wire.decode_name(name)
        self._stream = stream

    def __repr__(self) -> str:
        return f"<PartitionedGroup {self.name!r} of {self._stream.name!r}>"

    def consume(
        self,
        consumer: Name,
        *,
        batch_size: int | None = None,
        prefetch: bool = True,
        claim_idle_ms: int | None = None,
        skip_pending: bool = False,
        limit: int | None = None,
        idle_timeout_ms: int | None = None,
        max_processing_ms: int = DEFAULT_MAX_PROCESSING_MS,
        timeout: float | None = None,
    ) -> Consumer[M]:
        """Like `Group.consume`, for all partitions in turn."""
        options = SubscriptionOptions(
            limit, idle_timeout_ms, max_processing_ms, timeout, batch_size, prefetch
        )
        subscription = self._create_subscription(consumer, claim_idle_ms, skip_pending, options)
        return Consumer(self._mode, subscription)

    @procedure
    async def run_worker(
        self,
        handler: Callable[[Message[M]], object],
        *,
        concurrency: int = 1,
        consumer: Name | None = None,
        claim_idle_ms: int | None = None,
        limit: int | None = None,
        idle_timeout_ms: int | None = None,
        stop_event: StopEvent | None = None,
        max_processing_ms: int = DEFAULT_MAX_PROCESSING_MS,
        timeout: float | None = None,
    ) -> None:
        """Like `Group.run_worker`, for all partitions in turn."""
        options = SubscriptionOptions(
            limit, idle_timeout_ms, max_processing_ms, timeout, concurrency=concurrency
        )
        consumer = generate_consumer_name() if consumer is None else consumer
        subscription = self._create_subscription(consumer, claim_idle_ms, False, options)
        await Worker(self._mode, subscription, handler, stop_event).run()

    def _create_subscription(
        self,
        consumer: Name,
        claim_idle_ms: int | None,
        skip_pending: bool,
        options: SubscriptionOptions,
    ) -> Subscription:
        starts = [
            build_consume_start([partition.name], self.name, consumer, claim_idle_ms, skip_pending)
            for partition in self._stream.partitions
        ]
        return Subscription(
            self._mode, starts, options, prepare=lambda: self._stream._prepare(options.timeout)
        )

    @procedure
    async def info(self, *, timeout: float | None = None) -> list[GroupInfo]:
        """Return the group's position and counters in each partition."""
        infos = []
        listings = await self._stream._perform_on_all(lambda stream: stream.groups(), timeout)
        for partition, listing in zip(self._stream.partitions, listings, strict=True):
            if (info := next((info for info in listing if info.name == self.name), None)) is None:
                raise NotFoundError(f"NOGROUP {partition.name!r} has no group {self.name!r}")
            infos.append(info)
        return infos

    @procedure
    async def destroy(self, *, timeout: float | None = None) -> bool:
        """Delete the group in all partitions. Return True if it existed in any."""
        return any(
            await self._stream._perform_on_all(
                lambda partition: partition.group(self.name).destroy(), timeout
            )
        )
