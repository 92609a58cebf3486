"""A consumer group: its position, its consumers and its pending entries."""

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, Unpack

from tidelog import _wire as wire
from tidelog._abandoned import generate_consumer_name
from tidelog._acks import DirectAcknowledger, get_fence
from tidelog._cross_slot_read import CrossSlotRead
from tidelog._lost_reads import LostReadRecovery
from tidelog._modes import M, Mode, operation, procedure
from tidelog._op import Op
from tidelog._pending_list import DELIVERY_COUNT_FIELDS, PendingListHandle
from tidelog._subscription import DEFAULT_MAX_PROCESSING_MS, Subscription, SubscriptionOptions
from tidelog._wire import ReadLimits, Start
from tidelog._worker import StopEvent, Worker
from tidelog.consumer import Consumer
from tidelog.entries import Name
from tidelog.errors import CrossSlotError
from tidelog.ids import MAX_PART, IdLike
from tidelog.message import Message
from tidelog.records import (
    ConsumerInfo,
    Policy,
    Redriven,
)
from tidelog.v1 import delivery_pb2 as delivery
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import streams_pb2 as streams
from tidelog.v1.service_pb2 import Operation


def build_create_group_op(
    stream: bytes,
    group: bytes,
    start: Start,
    entries_read: int | None = None,
    create_stream: bool = True,
) -> Op[bool]:
    """Return an operation that creates a group. Its result is False if the group exists."""
    request = groups.GroupPositionRequest(
        stream=stream,
        group=group,
        entries_read=entries_read,
        create_stream=create_stream,
        **wire.encode_start(start),
    )
    return Op(
        Operation(create_group=request), bool, None, is_write=True, ignored_error_kind="BUSYGROUP"
    )


def build_read_group_op(
    mode: Mode,
    template: groups.ReadGroupRequest,
    start_ids: Mapping[bytes, IdLike | None],
    block_ms: int | None,
    timeout: float | None,
) -> Op[list[Message[Any]]]:
    """Return a read of each stream's new entries, or of the pending ones after its given ID."""
    template.packed = template.with_deliveries = True
    acknowledgers = {
        key: DirectAcknowledger(mode, key, template.group, template.consumer) for key in start_ids
    }

    def build_op(keys: Collection[bytes]) -> Op[list[Message[Any]]]:
        operation = Operation(read_group=template)
        for key in keys:
            pending_after = wire.encode_optional_id(start_ids[key])
            operation.read_group.streams.add(stream=key, pending_after=pending_after)
        recovery = LostReadRecovery(mode.engine, {key: acknowledgers[key] for key in keys})
        adds_pending_entries = not template.no_ack and any(start_ids[key] is None for key in keys)
        return Op(
            operation,
            recovery.decode_reply,
            timeout,
            is_write=True,
            block_ms=block_ms,
            version_2_fields=DELIVERY_COUNT_FIELDS,
            recover=recovery.release_entries if adds_pending_entries else None,
        )

    async def release_messages(messages: list[Message[Any]]) -> None:
        for key, stream_messages in groupby(messages, lambda item: wire.encode_name(item.stream)):
            # An entry that was read from the pending list stays there.
            if start_ids[key] is None:
                await acknowledgers[key].release(
                    (message.id, get_fence(message)) for message in stream_messages
                )

    op = build_op(start_ids)
    if len(start_ids) == 1:
        return op
    release = None if template.no_ack else release_messages
    return replace(op, run_across_slots=CrossSlotRead(mode.engine, op, build_op, release).run)


def build_consume_start(
    stream_names: list[Name],
    group: Name,
    consumer: Name,
    claim_idle_ms: int | None,
    skip_pending: bool = False,
) -> groups.ConsumeRequest.Start:
    """`stream_names` is in order of priority."""
    first_key, *other_keys = map(wire.encode_name, stream_names)
    return groups.ConsumeRequest.Start(
        stream=first_key,
        lower_priority_streams=other_keys,
        group=wire.encode_name(group),
        consumer=wire.encode_name(consumer),
        claim_idle_ms=claim_idle_ms,
        skip_pending=skip_pending,
        packed=True,
    )


class Group(PendingListHandle[M]):
    """A handle to a consumer group. Get one from `stream.group(name)`."""

    def __repr__(self) -> str:
        return f"<Group {self.name!r} of {self.stream!r}>"

    def consume(
        self,
        consumer: Name,
        *,
        batch_size: int | None = None,
        prefetch: bool = True,
        claim_idle_ms: int | None = None,
        no_ack: bool = False,
        skip_pending: bool = False,
        limit: int | None = None,
        idle_timeout_ms: int | None = None,
        max_processing_ms: int = DEFAULT_MAX_PROCESSING_MS,
        timeout: float | None = None,
    ) -> Consumer[M]:
        """Iterate over the consumer's pending entries, and then over new entries as they arrive.

        It fetches up to `batch_size` entries at a time: by default, as many as the application
        processes in 50 ms. With `prefetch`, it requests the next batch early while jobs are fast.
        It extends the leases of buffered entries, and for up to `max_processing_ms` that of the
        entry in the loop's body. With `claim_idle_ms`, it also claims entries that have been idle
        that long. The iteration ends after `limit` entries, or after `idle_timeout_ms` without an
        entry. It retries during an outage, unless that lasts longer than an explicit `timeout`.
        """
        start = build_consume_start([self._key], self._group, consumer, claim_idle_ms, skip_pending)
        start.no_ack = no_ack
        options = SubscriptionOptions(
            limit, idle_timeout_ms, max_processing_ms, timeout, batch_size, prefetch
        )
        return Consumer(self._mode, Subscription(self._mode, [start], options))

    @procedure
    async def run_worker(
        self,
        handler: Callable[[Message[M]], object],
        *,
        concurrency: int = 1,
        consumer: Name | None = None,
        lower_priority_streams: Iterable[Name] = (),
        claim_idle_ms: int | None = None,
        limit: int | None = None,
        idle_timeout_ms: int | None = None,
        stop_event: StopEvent | None = None,
        max_processing_ms: int = DEFAULT_MAX_PROCESSING_MS,
        timeout: float | None = None,
    ) -> None:
        """Call `handler` for each message, in up to `concurrency` threads or asyncio tasks.

        A return acks the message, and an exception nacks it with the exception's text. On SIGTERM,
        or when `stop_event` is set, it finishes the running handlers and returns. It reads each of
        `lower_priority_streams`, which need a group of the same name, only when the streams before
        it have no entry to deliver. `consumer` defaults to a unique name. The other arguments are
        as in `consume`.
        """
        if isinstance(lower_priority_streams, str | bytes):
            raise TypeError("lower_priority_streams must be a list, not a single name")
        keys: list[Name] = [self._key, *map(wire.encode_name, lower_priority_streams)]
        if len(set(keys)) < len(keys):
            raise ValueError("lower_priority_streams must not repeat a stream")
        mode, group = self._mode, self._group
        consumer = generate_consumer_name() if consumer is None else consumer
        options = SubscriptionOptions(
            limit, idle_timeout_ms, max_processing_ms, timeout, concurrency=concurrency
        )
        start = build_consume_start(keys, group, consumer, claim_idle_ms)
        subscription = Subscription(mode, [start], options)
        with suppress(CrossSlotError):
            return await Worker(mode, subscription, handler, stop_event).run()
        # The cluster is sharded, possibly since the worker started, so each stream needs a call.
        if limit is not None:
            options = replace(options, limit=limit - subscription.get_accepted_count())
        starts = [build_consume_start([key], group, consumer, claim_idle_ms) for key in keys]
        subscription = Subscription(mode, starts, options, is_prioritized=True)
        return await Worker(mode, subscription, handler, stop_event).run()

    @operation
    def create(
        self,
        start: Start = "beginning",
        *,
        entries_read: int | None = None,
        create_stream: bool = True,
        exist_ok: bool = False,
        timeout: float | None = None,
    ) -> Op[bool]:
        """Create the group, and return True.

        If it exists, raise `AlreadyExistsError`, or with `exist_ok` return False.
        """
        op = build_create_group_op(self._key, self._group, start, entries_read, create_stream)
        return replace(
            op, timeout=timeout, ignored_error_kind=op.ignored_error_kind if exist_ok else ""
        )

    @operation
    def set_position(
        self, start: Start, *, entries_read: int | None = None, timeout: float | None = None
    ) -> Op[None]:
        """XGROUP SETID: continue delivery from `start`."""
        request = groups.GroupPositionRequest(
            **self._name_fields, **wire.encode_start(start), entries_read=entries_read
        )
        return Op(Operation(set_group_position=request), wire.decode_none, timeout, is_write=True)

    @operation
    def destroy(self, *, timeout: float | None = None) -> Op[bool]:
        """Delete the group and its pending list. Return True if it existed."""
        request = groups.GroupRequest(**self._name_fields)
        return Op(Operation(destroy_group=request), wire.decode_bool, timeout, is_write=True)

    @operation
    def consumers(self, *, timeout: float | None = None) -> Op[list[ConsumerInfo]]:
        """Return the group's consumers."""
        request = Operation(list_consumers=groups.GroupRequest(**self._name_fields))
        return Op(request, wire.create_records_decoder(ConsumerInfo, "consumers"), timeout)

    @operation
    def create_consumer(self, consumer: Name, *, timeout: float | None = None) -> Op[bool]:
        """Create a consumer, and return True if it is new. Reads and claims also create one."""
        request = groups.ConsumerRequest(**self._name_fields, consumer=wire.encode_name(consumer))
        return Op(Operation(create_consumer=request), wire.decode_bool, timeout, is_write=True)

    @operation
    def delete_consumer(self, consumer: Name, *, timeout: float | None = None) -> Op[int]:
        """Delete a consumer. Return the number of its pending entries, which are dropped."""
        request = groups.ConsumerRequest(**self._name_fields, consumer=wire.encode_name(consumer))
        return Op(Operation(delete_consumer=request), wire.decode_count, timeout, is_write=True)

    @operation
    def read(
        self,
        consumer: Name,
        *,
        pending_after: IdLike | None = None,
        block_ms: int | None = None,
        no_ack: bool = False,
        claim_idle_ms: int | None = None,
        timeout: float | None = None,
        **limits: Unpack[ReadLimits],
    ) -> Op[list[Message[M]]]:
        """XREADGROUP: return new entries, or the consumer's pending ones after `pending_after`.

        A `pending_after` of "0" starts at the first pending entry. `block_ms` is the maximum time
        to wait for an entry; 0 means no limit.
        """
        request = groups.ReadGroupRequest(
            group=self._group,
            consumer=wire.encode_name(consumer),
            limits=streams.ReadLimits(**limits),
            no_ack=no_ack,
            claim_idle_ms=claim_idle_ms,
        )
        return build_read_group_op(
            self._mode, request, {self._key: pending_after}, block_ms, timeout
        )

    @operation
    def policy(self, *, timeout: float | None = None) -> Op[Policy | None]:
        """Return the delivery policy that applies to the group, or None."""
        request = delivery.GetPolicyRequest(**self._name_fields)
        return Op(Operation(get_policy=request), wire.decode_policy, timeout)

    @operation
    def redrive(
        self,
        dead_letter_stream: Name,
        start: IdLike | None = None,
        end: IdLike | None = None,
        *,
        count: int = 100,
        timeout: float | None = None,
    ) -> Op[Redriven]:
        """Scan up to `count` dead letters, and redrive those that came from this group."""
        request = delivery.RedriveRequest(
            **self._name_fields,
            dead_letter_stream=wire.encode_name(dead_letter_stream),
            start=wire.encode_optional_id(start),
            end=wire.encode_optional_id(end, MAX_PART),
            count=count,
        )
        return Op(
            Operation(redrive=request),
            lambda responses: wire.decode_record(Redriven, responses[0]),
            timeout,
            is_write=True,
        )
