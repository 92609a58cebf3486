"""The operations on a group's pending entries: acks, nacks, claims and listings."""

from typing import Any, Final

import msgspec

from tidelog import _wire as wire
from tidelog._acks import DirectAcknowledger, build_ack_op, build_nack_op
from tidelog._message_pages import decode_messages
from tidelog._modes import Handle, M, Pages, operation, paged
from tidelog._op import Op
from tidelog._wire import Ids, References
from tidelog.entries import NackMode, Name
from tidelog.ids import EntryId, IdLike, coerce_id
from tidelog.message import Message
from tidelog.records import (
    Deletion,
    LockedKey,
    PendingEntry,
    PendingSummary,
)
from tidelog.times import BoundLike
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1.entries_pb2 import Bound
from tidelog.v1.service_pb2 import Operation

DELIVERY_COUNT_FIELDS: Final = ("with_deliveries",)
_MAX_LOCKED_KEYS_PAGE: Final = 10_000


class PendingListHandle(Handle[M]):
    """The base class of `Group`, with the methods that concern its pending list."""

    def __init__(self, mode: M, stream: bytes, name: Name) -> None:
        super().__init__(mode)
        self.stream = wire.decode_name(stream)
        self.name = wire.decode_name(name)
        self._key = stream
        self._group = wire.encode_name(name)
        self._name_fields: dict[str, Any] = {"stream": stream, "group": self._group}

    @operation
    def ack(self, ids: Ids, *, timeout: float | None = None) -> Op[int]:
        """Acknowledge entries or IDs. Return the number that were pending."""
        return build_ack_op(self._key, self._group, wire.to_id_list(ids), timeout)

    @operation
    def ack_and_delete(
        self, ids: Ids, *, references: References = "keep", timeout: float | None = None
    ) -> Op[list[Deletion]]:
        """Acknowledge entries and delete them. See `Stream.delete_entries` for `references`."""
        request = groups.AckAndDeleteRequest(
            **self._name_fields,
            ids=wire.encode_ids(ids),
            references=wire.encode_references(references),
        )
        return Op(Operation(ack_and_delete=request), wire.decode_deletions, timeout, is_write=True)

    @operation
    def nack(
        self,
        ids: Ids,
        mode: NackMode = "fail",
        *,
        delay_ms: int | None = None,
        reason: str | None = None,
        deliveries: int | None = None,
        force: bool = False,
        timeout: float | None = None,
    ) -> Op[int]:
        """Release pending entries for a claim or a redelivery. Return the number released.

        `mode` "fail" counts the delivery, "silent" does not, and "fatal" requests dead-lettering.
        `delay_ms` overrides the policy's retry delay. `reason` becomes the field `tidelog-error` of
        a dead letter.
        """
        request = groups.NackRequest(**self._name_fields, deliveries=deliveries, force=force)
        return build_nack_op(request, ids, mode, delay_ms, reason, timeout)

    @operation
    def pending_summary(self, *, timeout: float | None = None) -> Op[PendingSummary]:
        """Return the count and ID range of the pending entries, and each consumer's count."""

        def decode_responses(responses: list[groups.PendingSummary]) -> PendingSummary:
            owners = (owner for response in responses for owner in response.consumers)
            counts = {wire.decode_name(owner.name): owner.count for owner in owners}
            return wire.decode_record(PendingSummary, responses[0], consumers=counts)

        return Op(
            Operation(summarize_pending=groups.GroupRequest(**self._name_fields)),
            decode_responses,
            timeout,
        )

    @paged
    def pending(
        self,
        start: BoundLike | None = None,
        end: BoundLike | None = None,
        *,
        consumer: Name | None = None,
        min_idle_ms: int = 0,
        limit: int | None = None,
        page_size: int = 1000,
        timeout: float | None = None,
    ) -> Pages[PendingEntry]:
        """Iterate over the entries that were delivered and not acknowledged, in ID order."""

        def fetch_page(cursor: Bound, count: int) -> Op[tuple[list[PendingEntry], Bound | None]]:
            request = groups.ListPendingRequest(
                **self._name_fields,
                start=cursor,
                end=wire.encode_bound(end, None, upper=True),
                count=count,
                consumer=wire.encode_optional_name(consumer),
                min_idle_ms=min_idle_ms,
            )

            def decode_responses(responses: list[Any]) -> tuple[list[PendingEntry], Bound | None]:
                rows = wire.create_records_decoder(PendingEntry, "entries")(responses)
                return rows, wire.get_next_cursor(rows, count)

            return Op(Operation(list_pending=request), decode_responses, timeout)

        return Pages(fetch_page, wire.encode_bound(start, None, upper=False), limit, page_size)

    @operation
    def claim(
        self,
        consumer: Name,
        ids: Ids,
        *,
        min_idle_ms: int,
        idle_ms: int | None = None,
        at_unix_ms: int | None = None,
        deliveries: int | None = None,
        force: bool = False,
        last_id: IdLike | None = None,
        timeout: float | None = None,
    ) -> Op[list[Message[M]]]:
        """XCLAIM: claim the entries in `ids` that have been idle for at least `min_idle_ms`."""
        request = groups.ClaimRequest(
            **self._build_claim_fields(consumer, min_idle_ms),
            ids=wire.encode_ids(ids),
            **wire.select_exclusive_option(idle_ms=idle_ms, at_unix_ms=at_unix_ms),
            deliveries=deliveries,
            force=force,
            last_id=wire.encode_optional_id(last_id),
            with_deliveries=True,
        )

        def decode_responses(responses: list[groups.ClaimResponse]) -> list[Message[M]]:
            messages = self._decode_claimed_messages(consumer, responses)
            if deliveries is None:
                return messages
            # `delivery_count` must be the count that the claim set.
            return [
                msgspec.structs.replace(message, earlier_deliveries=deliveries - 1)
                for message in messages
            ]

        return Op(
            Operation(claim=request),
            decode_responses,
            timeout,
            is_write=True,
            version_2_fields=DELIVERY_COUNT_FIELDS,
        )

    @operation
    def claim_ids(
        self, consumer: Name, ids: Ids, *, min_idle_ms: int = 0, timeout: float | None = None
    ) -> Op[list[EntryId]]:
        """Claim entries without counting a delivery, and return only their IDs.

        This resets their idle time, so a worker can use it to extend its processing time.
        """
        request = groups.ClaimRequest(
            **self._build_claim_fields(consumer, min_idle_ms),
            ids=wire.encode_ids(ids),
            ids_only=True,
        )
        return Op(Operation(claim=request), wire.decode_ids, timeout, is_write=True)

    @paged
    def auto_claim(
        self,
        consumer: Name,
        *,
        min_idle_ms: int,
        start: IdLike = "0",
        limit: int | None = None,
        page_size: int = 100,
        timeout: float | None = None,
    ) -> Pages[Message[M]]:
        """Claim every entry that has been idle for at least `min_idle_ms`, one page at a time.

        Entries that were deleted from the stream are removed from the pending list, and are yielded
        with `deleted` set.
        """

        def decode_responses(responses: list[groups.ClaimResponse]) -> tuple[list[Message[M]], Any]:
            acknowledger = self._create_acknowledger(consumer)
            deleted_messages: list[Message[M]] = [
                Message(self.stream, wire.decode_id(entry_id), (), acknowledger)
                for response in responses
                for entry_id in response.deleted_ids
            ]
            last_response = responses[-1]
            cursor = (
                wire.decode_id(last_response.next_start)
                if last_response.HasField("next_start")
                else None
            )
            return sorted(
                self._decode_claimed_messages(consumer, responses) + deleted_messages,
                key=lambda message: message.id,
            ), cursor

        def fetch_page(cursor: EntryId, count: int) -> Op[tuple[list[Message[M]], Any]]:
            request = groups.AutoClaimRequest(
                **self._build_claim_fields(consumer, min_idle_ms),
                start=wire.encode_id(cursor),
                count=count,
                with_deliveries=True,
            )
            return Op(
                Operation(auto_claim=request),
                decode_responses,
                timeout,
                is_write=True,
                version_2_fields=DELIVERY_COUNT_FIELDS,
            )

        return Pages(fetch_page, coerce_id(start), limit, page_size)

    def _build_claim_fields(self, consumer: Name, min_idle_ms: int) -> dict[str, Any]:
        claim_fields = {"consumer": wire.encode_name(consumer), "min_idle_ms": min_idle_ms}
        return self._name_fields | claim_fields | {"packed": True}

    def _create_acknowledger(self, consumer: Name) -> DirectAcknowledger:
        return DirectAcknowledger(self._mode, self._key, self._group, wire.encode_name(consumer))

    def _decode_claimed_messages(
        self, consumer: Name, responses: list[groups.ClaimResponse]
    ) -> list[Message[M]]:
        pages = (response.page for response in responses if response.HasField("page"))
        return decode_messages(pages, {self._key: self._create_acknowledger(consumer)})

    @paged
    def locked_keys(
        self, *, limit: int | None = None, page_size: int = 1000, timeout: float | None = None
    ) -> Pages[LockedKey]:
        """Iterate over the keys of an ordered group that a pending entry locks, in byte order."""
        decode_rows = wire.create_records_decoder(LockedKey, "keys")

        def fetch_page(cursor: dict[str, Any], count: int) -> Op[tuple[list[LockedKey], Any]]:
            request = groups.ListLockedKeysRequest(**self._name_fields, **cursor, count=count)

            def decode_responses(responses: list[Any]) -> tuple[list[LockedKey], Any]:
                rows = decode_rows(responses)
                is_page_full = len(rows) == count
                return rows, {"after": wire.encode_name(rows[-1].key)} if is_page_full else None

            return Op(Operation(list_locked_keys=request), decode_responses, timeout)

        return Pages(fetch_page, {}, limit, min(page_size, _MAX_LOCKED_KEYS_PAGE))
