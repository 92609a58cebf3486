"""Tracks what a running consumer has received from one stream, and batches its acks."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import repeat
from operator import attrgetter
from typing import Any, Final, TypeVar, cast

from tidelog import _wire as wire
from tidelog._abandoned import is_generated_name, requeue_abandoned_entries
from tidelog._acks import DirectAcknowledger, Fence, build_ack_op
from tidelog._modes import Mode
from tidelog._op import Op
from tidelog._outage import OutageBackoff, OutageLog
from tidelog.entries import NackMode
from tidelog.errors import (
    AccessError,
    CommandError,
    NotOwnerError,
    UnavailableError,
    UncertainError,
)
from tidelog.ids import EntryId
from tidelog.message import Message
from tidelog.v1.delivery_pb2 import GetPolicyRequest
from tidelog.v1.groups_pb2 import ConsumeRequest
from tidelog.v1.service_pb2 import Operation

T = TypeVar("T")

_ACK_DELAY_SECONDS: Final = 0.01
_MAX_ACKS_PER_REQUEST: Final = 100_000
# Bounds the memory of a consumer that never acks. Dropping IDs only risks a duplicate delivery.
_MAX_OUTSTANDING_COUNT: Final = 200_000
_POLICY_CACHE_SECONDS: Final = 1.0
# The retry delay after a failure if no policy sets one. It doubles with each delivery.
_INITIAL_RETRY_DELAY_MS: Final = 100
_MAX_RETRY_DELAY_MS: Final = 30_000

_get_id: Final = attrgetter("id")


def describe_consumer(start: ConsumeRequest.Start, stream: bytes) -> str:
    """Return the consumer's name for log messages."""
    names = map(wire.decode_name, (start.consumer, start.group, stream))
    return "consumer {!r} of group {!r} of {!r}".format(*names)


def get_tracker(message: Message[Any]) -> "DeliveryTracker":
    """Return the tracker of a message from a running consumer."""
    return cast(DeliveryTracker, message._acknowledger)


class DeliveryTracker(DirectAcknowledger):
    """The acknowledger of a running consumer's messages from one stream.

    Any thread may ack or nack a message. The methods for ack batches need the subscription's lock.
    """

    def __init__(
        self,
        mode: Mode,
        stream: bytes,
        start: ConsumeRequest.Start,
        timeout: float | None,
        flush_acks: Callable[[], None],
        outage_log: OutageLog,
    ) -> None:
        super().__init__(mode, stream, start.group, start.consumer, timeout)
        self.description = describe_consumer(start, stream)
        #: The latest delivery of each entry that has no nack, release or committed ack yet. The
        #: value is `id(message)`, so that entries that are never acked retain little memory.
        self.outstanding: dict[EntryId, int] = {}
        #: With `skip_pending`, the entries that were pending when the consumer started.
        self.skipped_ids: set[EntryId] = set()
        #: False once the consumer is closed: acks are then sent individually.
        self.is_batching = True
        #: True once the consumer is stopping: an outage then raises.
        self.is_stopping = False
        self._flush_acks = flush_acks
        self._outage_log = outage_log
        self._completed_result = mode.completed_result
        self._unsent_ids: list[EntryId] = []
        self._sent_batches: deque[list[EntryId]] = deque()
        self._is_timer_set = False
        self._ack_due_time = 0.0
        self._has_retry_policy = False
        self._policy_expiry_time = 0.0

    def add_messages(self, messages: list[Message[Any]]) -> bool:
        """Record that `messages` were received. Return False if all of their IDs are new."""
        if len(self.outstanding) > _MAX_OUTSTANDING_COUNT:
            self.outstanding = dict(list(self.outstanding.items())[-_MAX_OUTSTANDING_COUNT // 2 :])
        if self.skipped_ids:
            self.skipped_ids.difference_update(map(_get_id, messages))
        expected_count = len(self.outstanding) + len(messages)
        self.outstanding.update(zip(map(_get_id, messages), map(id, messages), strict=True))
        return len(self.outstanding) < expected_count

    def is_outstanding(self, message: Message[Any]) -> bool:
        return self.outstanding.get(message.id) == id(message)

    def discard_message(self, message: Message[Any]) -> None:
        if self.is_outstanding(message):
            self.outstanding.pop(message.id, None)

    def ack(self, message: Message[Any]) -> Any:
        if self.is_batching:
            if not self._unsent_ids:
                self._ack_due_time = time.monotonic() + _ACK_DELAY_SECONDS
            self._unsent_ids.append(message.id)
        # Check again: another thread may just have stopped batching and taken the last batch.
        if not self.is_batching:
            return super().ack(message)
        if not self._is_timer_set:
            self._is_timer_set = True
            self._engine.transport.start_timer(_ACK_DELAY_SECONDS, self._handle_ack_timer)
        return self._completed_result

    def _handle_ack_timer(self) -> float | None:
        """Send only acks that are due. Recent ones will probably share the next read's commit."""
        if (remaining_seconds := self._ack_due_time - time.monotonic()) > 0:
            return remaining_seconds
        self._is_timer_set = False
        self._flush_acks()
        return None

    def take_ack_batch(self) -> list[EntryId]:
        """Return the next acks to send. They are kept until `confirm_ack_batch`."""
        if ids := self._unsent_ids[:_MAX_ACKS_PER_REQUEST]:
            del self._unsent_ids[: len(ids)]
            self._sent_batches.append(ids)
        return ids

    def confirm_ack_batch(self) -> None:
        """Record that the oldest batch is committed."""
        # A zero-length deque runs the loop without executing bytecode for each ID.
        deque(map(self.outstanding.pop, self._sent_batches.popleft(), repeat(None)), maxlen=0)

    def requeue_ack_batches(self) -> None:
        """Send the unconfirmed batches again, because their call has ended."""
        while self._sent_batches:
            self._unsent_ids[:0] = self._sent_batches.pop()

    def get_uncommitted_ids(self) -> list[EntryId]:
        return [entry_id for ids in (*self._sent_batches, self._unsent_ids) for entry_id in ids]

    async def commit_acks(self) -> None:
        """Commit the remaining acks, once the call has ended. Later acks are sent individually."""
        self.is_batching = False
        remaining_ids = self.get_uncommitted_ids()
        for offset in range(0, len(remaining_ids), _MAX_ACKS_PER_REQUEST):
            ids = remaining_ids[offset : offset + _MAX_ACKS_PER_REQUEST]
            await self._engine.perform(build_ack_op(self.stream, self._group, ids, self._timeout))
        # Clear only after the commit, so that a concurrent call also waits for these acks.
        self._unsent_ids.clear()

    def is_known(self, entry_id: EntryId) -> bool:
        """Return False for a pending entry that must have been lost with an interrupted call."""
        return entry_id in self.outstanding or entry_id in self.skipped_ids

    async def record_skipped_ids(self) -> None:
        # A user who may not list them releases nothing either.
        with suppress(AccessError):
            self.skipped_ids = set(map(_get_id, await self.list_pending()))

    async def release_unknown(self, min_idle_ms: int) -> None:
        """Release the consumer's pending entries that it never received, and did not skip."""
        rows = await self.list_pending(min_idle_ms)
        await self.release(
            (row.id, Fence(row.deliveries)) for row in rows if not self.is_known(row.id)
        )

    async def requeue_abandoned(self, min_idle_ms: int) -> None:
        """If this consumer's name is generated, requeue the entries that dead workers own."""
        if is_generated_name(wire.decode_name(self._consumer)):
            # The user may be allowed leases but not XINFO.
            with suppress(AccessError):
                await requeue_abandoned_entries(self._mode, self.stream, self._group, min_idle_ms)

    async def send_nack(
        self, message: Message[Any], mode: NackMode, delay_ms: int | None, reason: str | None
    ) -> None:
        if delay_ms is None and mode == "silent":
            delay_ms = 0
        elif delay_ms is None and mode == "fail" and not await self._check_retry_policy():
            # Without a policy, only a nack with a delay makes the entry due again.
            exponent = min(max(message.delivery_count - 1, 0), 16)
            delay_ms = min(_INITIAL_RETRY_DELAY_MS << exponent, _MAX_RETRY_DELAY_MS)
        await super().send_nack(message, mode, delay_ms, reason)

    async def _check_retry_policy(self) -> bool:
        """Return True if the group's policy determines when a nacked entry is delivered again."""
        if time.monotonic() >= self._policy_expiry_time:
            if self._policy_expiry_time:
                # Concurrent nacks use the previous result, instead of each sending this request.
                self._policy_expiry_time = time.monotonic() + _POLICY_CACHE_SECONDS
            request = Operation(get_policy=GetPolicyRequest(**self._name_fields))
            try:
                policy = await self._perform_with_retry(
                    Op(request, wire.decode_policy, self._timeout)
                )
            except AccessError:
                # The user may not read policies. A delay would override one that exists.
                self._has_retry_policy = (
                    self._engine.router.cluster_version < 2
                    or (await self.extend([]))[0] is not None
                )
            else:
                self._has_retry_policy = policy is not None and (
                    policy.redeliver_ms is not None or policy.retry_delay_ms is not None
                )
            self._policy_expiry_time = time.monotonic() + _POLICY_CACHE_SECONDS
        return self._has_retry_policy

    async def _end_delivery(self, message: Message[Any], op: Op[T]) -> T:
        try:
            result = await self._perform_with_retry(op)
        except NotOwnerError:
            self.discard_message(message)
            raise
        self.discard_message(message)
        return result

    async def _perform_with_retry(self, op: Op[T]) -> T:
        with closing(OutageBackoff(self._engine, self._outage_log, self._timeout)) as backoff:
            while True:
                try:
                    result = await self._engine.perform(op)
                except (UnavailableError, UncertainError) as error:
                    # A fenced nack may be repeated. A repeated commit would report NOTOWNER.
                    is_fenced_nack = op.operation.nack.HasField("owner")
                    is_repeatable = isinstance(error, UnavailableError) or is_fenced_nack
                    if self.is_stopping or not (
                        is_repeatable and await backoff.wait_for_retry(error)
                    ):
                        raise
                except CommandError:
                    backoff.record_success()
                    raise
                else:
                    backoff.record_success()
                    return result
