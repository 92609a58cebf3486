"""Builds the operations that ack, nack, extend and release one consumer's deliveries."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Final, NamedTuple, TypeVar

from tidelog import _wire as wire
from tidelog._modes import Mode
from tidelog._op import Op
from tidelog.entries import NackMode
from tidelog.ids import EntryId
from tidelog.message import Message
from tidelog.records import PendingEntry
from tidelog.transaction import Transaction
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1.entries_pb2 import Bound
from tidelog.v1.service_pb2 import Operation

T = TypeVar("T")

_PENDING_PAGE_SIZE: Final = 5000
# The cluster stores no more, and this keeps a huge exception text within the request limit.
_MAX_REASON_BYTES: Final = 4096


def build_ack_op(stream: bytes, group: bytes, ids: list[EntryId], timeout: float | None) -> Op[int]:
    # XACK requires at least one ID. 0-0 matches no entry.
    packed = wire.pack_ids(ids or [EntryId(0)])
    request = groups.AckRequest(stream=stream, group=group, packed_ids=packed)
    return Op(Operation(ack=request), wire.decode_count, timeout, is_write=True)


def build_nack_op(
    request: groups.NackRequest,
    ids: wire.Ids,
    mode: NackMode,
    delay_ms: int | None,
    reason: str | None,
    timeout: float | None,
) -> Op[int]:
    request.ids.extend(wire.encode_ids(ids) or [wire.encode_id(EntryId(0))])
    request.mode = wire.encode_nack_mode(mode)
    if delay_ms is not None:
        if delay_ms < 0:
            raise ValueError(f"delay_ms must not be negative, not {delay_ms}")
        request.delay_ms = delay_ms
    if reason is not None:
        if not isinstance(reason, str):
            raise TypeError(f"reason must be str, not {type(reason).__name__}")
        encoded_reason = reason.encode(errors="backslashreplace")[:_MAX_REASON_BYTES]
        request.reason = encoded_reason.decode(errors="ignore").encode()
    return Op(
        Operation(nack=request),
        wire.decode_count,
        timeout,
        is_write=True,
        version_2_fields=("delay_ms", "reason", "owner"),
    )


class Fence(NamedTuple):
    """Identifies a delivery to a known consumer: by its token, or else by its delivery count."""

    delivery_count: int = 0
    token: int = 0


def get_fence(message: Message[Any]) -> Fence:
    token = message.delivery_token
    return Fence(token=token) if token else Fence(message.delivery_count)


def _group_by_fence(deliveries: Iterable[tuple[EntryId, Fence]]) -> dict[Fence, list[EntryId]]:
    ids_by_fence = defaultdict(list)
    for entry_id, fence in deliveries:
        ids_by_fence[fence].append(entry_id)
    return ids_by_fence


class DirectAcknowledger:
    """Performs each ack, nack and commit of one consumer in one stream as its own operation.

    Everything but an ack is fenced: it names the consumer and the delivery, so it has no effect
    on a later delivery.
    """

    def __init__(
        self, mode: Mode, stream: bytes, group: bytes, consumer: bytes, timeout: float | None = None
    ) -> None:
        self.stream = stream
        self._mode = mode.get_direct_mode()
        self._engine = mode.engine
        self._group = group
        self._consumer = consumer
        self._timeout = timeout
        self._name_fields: dict[str, Any] = {"stream": stream, "group": group}

    def ack(self, message: Message[Any]) -> Any:
        op: Op[Any] = build_ack_op(self.stream, self._group, [message.id], self._timeout)
        return self._mode.perform(replace(op, decode=wire.decode_none))

    def nack(
        self, message: Message[Any], mode: NackMode, delay_ms: int | None, reason: str | None
    ) -> Any:
        return self._mode.run(self.send_nack(message, mode, delay_ms, reason))

    def create_transaction(self, message: Message[Any]) -> Transaction[Any]:
        return Transaction(self._mode, partial(self._send_commit, message))

    async def send_nack(
        self, message: Message[Any], mode: NackMode, delay_ms: int | None, reason: str | None
    ) -> None:
        request = groups.NackRequest(**self._name_fields)
        if message.earlier_deliveries is not None:
            request.owner.CopyFrom(self._build_owner(get_fence(message)))
        op = build_nack_op(request, message.id, mode, delay_ms, reason, self._timeout)
        await self._end_delivery(message, op)

    async def _send_commit(
        self, message: Message[Any], appends: list[groups.CommitRequest.Append]
    ) -> list[EntryId]:
        request = groups.CommitRequest(
            **self._name_fields,
            owner=self._build_owner(get_fence(message)),
            id=wire.encode_id(message.id),
            appends=appends,
        )
        op = Op(Operation(commit=request), wire.decode_ids, self._timeout, is_write=True)
        return await self._end_delivery(message, op)

    async def _end_delivery(self, message: Message[Any], op: Op[T]) -> T:
        """Perform `op`, which ends the delivery of `message`."""
        return await self._engine.perform(op)

    async def extend(self, messages: list[Message[Any]]) -> tuple[int | None, set[EntryId]]:
        """Restart the timeouts of `messages`. Return the group's REDELIVER and the lost IDs."""
        redeliver_ms = None
        lost_ids: set[EntryId] = set()
        ids_by_fence = _group_by_fence((message.id, get_fence(message)) for message in messages)
        # An extension is idempotent, so it needs no session. With no IDs it is only a query.
        ops: list[Op[Any]] = []
        for fence, ids in (ids_by_fence or {Fence(): []}).items():
            request = groups.ExtendRequest(
                **self._name_fields,
                owner=self._build_owner(fence),
                packed_ids=wire.pack_ids(ids),
            )
            ops.append(Op(Operation(extend=request), list, None))
        for response in chain.from_iterable(await self._engine.perform_all(ops, self._timeout)):
            lost_ids.update(map(wire.decode_id, response.lost_ids))
            if response.HasField("redeliver_ms"):
                redeliver_ms = response.redeliver_ms
        return redeliver_ms, lost_ids

    async def release(
        self, deliveries: Iterable[tuple[EntryId, Fence]], mode: NackMode = "silent"
    ) -> None:
        """Return `deliveries` to the group. By default they are not counted."""
        ops = []
        for fence, ids in _group_by_fence(deliveries).items():
            owner = self._build_owner(fence)
            request = groups.NackRequest(**self._name_fields, owner=owner)
            ops.append(build_nack_op(request, ids, mode, 0, None, None))
        await self._engine.perform_all(ops, self._timeout)

    async def list_pending(self, min_idle_ms: int = 0) -> list[PendingEntry]:
        """Return the entries that the cluster has delivered to this consumer."""
        rows: list[PendingEntry] = []
        cursor: Bound | None = Bound()
        decode = wire.create_records_decoder(PendingEntry, "entries")
        while cursor is not None:
            request = groups.ListPendingRequest(
                **self._name_fields,
                start=cursor,
                count=_PENDING_PAGE_SIZE,
                consumer=self._consumer,
                min_idle_ms=min_idle_ms,
            )
            op = Op(Operation(list_pending=request), decode, self._timeout)
            page = await self._engine.perform(op)
            rows += page
            cursor = wire.get_next_cursor(page, _PENDING_PAGE_SIZE)
        return rows

    def _build_owner(self, fence: Fence) -> groups.Owner:
        return groups.Owner(
            consumer=self._consumer, deliveries=fence.delivery_count, delivery_token=fence.token
        )
