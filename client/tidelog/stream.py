"""A stream: its entries and its settings."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Unpack

from tidelog import _wire as wire
from tidelog._append import (
    BulkAppend,
    build_append_template,
    create_single_entry_batch,
    decode_appended_ids,
    encode_idempotency_options,
)
from tidelog._modes import M, Pages, operation, paged, procedure, require_positive
from tidelog._op import Op
from tidelog._schedules import StreamSchedules
from tidelog._wire import Ids, References, Start, TrimOptions
from tidelog.entries import Entry, Fields, Name, NewEntry
from tidelog.group import Group, build_create_group_op
from tidelog.ids import EntryId, IdLike
from tidelog.records import Deletion, GroupInfo, IdempotencyInfo, Policy, StreamInfo
from tidelog.times import BoundLike, resolve_start
from tidelog.v1 import delivery_pb2 as delivery
from tidelog.v1 import streams_pb2 as streams
from tidelog.v1.entries_pb2 import Bound, Page
from tidelog.v1.service_pb2 import Operation


class Stream(StreamSchedules[M]):
    """A handle to a stream, which need not exist yet. Get one from `client.stream(name)`."""

    def __init__(self, mode: M, name: Name) -> None:
        super().__init__(mode, name)
        self.name = wire.decode_name(name)

    def __repr__(self) -> str:
        return f"<Stream {self.name!r}>"

    def group(self, name: Name, *, create: bool = False, start: Start = "beginning") -> Group[M]:
        """Return a group's handle. With `create`, create the group and the stream if missing.

        Under asyncio and in a pipeline, they are created just before the client's next operation.
        """
        if create:
            self._mode.add_setup_operation(
                build_create_group_op(self._key, wire.encode_name(name), start)
            )
        return Group(self._mode, self._key, name)

    @operation
    def append(
        self,
        fields: Fields,
        *,
        id: IdLike | None = None,
        producer: Name | None = None,
        idempotency_key: Name | None = None,
        idempotency_ttl: timedelta | None = None,
        must_exist: bool = False,
        timeout: float | None = None,
        **trim: Unpack[TrimOptions],
    ) -> Op[EntryId]:
        """Append one entry, exactly once, and return its ID.

        A repeated `idempotency_key` returns the original ID and stores nothing, for
        `idempotency_ttl`: by default the stream's configured duration, or else a day. This
        deduplicates the application's own retries. `producer` is a namespace for keys. With
        `producer` and no key, an entry is a duplicate if its fields equal those of a recent one.
        """
        template = build_append_template(self._key, producer, idempotency_ttl, must_exist, trim)
        has_options = id is not None or idempotency_key is not None
        entry = NewEntry(fields, id, idempotency_key) if has_options else fields
        append = create_single_entry_batch(entry).build_operation(template)
        return Op(
            append, lambda responses: decode_appended_ids(responses)[0], timeout, is_write=True
        )

    @procedure
    async def append_many(
        self,
        entries: Iterable[Fields | NewEntry],
        *,
        batch_size: int = 2000,
        producer: Name | None = None,
        idempotency_ttl: timedelta | None = None,
        must_exist: bool = False,
        on_progress: Callable[[int], object] | None = None,
        timeout: float | None = None,
        **trim: Unpack[TrimOptions],
    ) -> list[EntryId]:
        """Append entries in order, each exactly once, and return their IDs.

        `entries` is consumed one batch at a time, and `timeout` applies to each batch. After each
        batch, `on_progress` is called with the number of confirmed entries. Any failure raises
        `BulkAppendError`.
        """
        template = build_append_template(self._key, producer, idempotency_ttl, must_exist, trim)
        bulk_append = BulkAppend(self._mode.engine, template, timeout, on_progress)
        return await bulk_append.run(iter(entries), require_positive("batch_size", batch_size))

    @operation
    def length(self, *, timeout: float | None = None) -> Op[int]:
        """Return the number of entries, or 0 if the stream does not exist."""
        return Op(
            Operation(length=streams.StreamRequest(stream=self._key)), wire.decode_count, timeout
        )

    @paged
    def range(
        self,
        start: BoundLike | None = None,
        end: BoundLike | None = None,
        *,
        after: BoundLike | None = None,
        before: BoundLike | None = None,
        reverse: bool = False,
        limit: int | None = None,
        page_size: int = 1000,
        timeout: float | None = None,
    ) -> Pages[Entry]:
        """Iterate from `start` to `end` inclusive, or from `after` to `before` exclusive.

        A bound is an ID, a datetime, ISO 8601 text, or a timedelta that means that long ago.
        With `reverse`, the newest entries come first, and `start` is still the lower bound.
        """
        lower, upper = (
            wire.encode_bound(start, after, upper=False),
            wire.encode_bound(end, before, upper=True),
        )

        def fetch_page(cursor: Bound, count: int) -> Op[tuple[list[Entry], Bound | None]]:
            request = streams.RangeRequest(
                stream=self._key,
                start=lower if reverse else cursor,
                end=cursor if reverse else upper,
                count=count,
                reverse=reverse,
                packed=True,
            )
            return Op(
                Operation(range=request), wire.create_entry_page_decoder(count, reverse), timeout
            )

        return Pages(fetch_page, upper if reverse else lower, limit, page_size)

    @paged
    def tail(
        self,
        start: Start = "new",
        *,
        limit: int | None = None,
        idle_timeout_ms: int | None = None,
        page_size: int = 1000,
        timeout: float | None = None,
    ) -> Pages[Entry]:
        """Iterate over entries as they are appended. A failover skips none.

        The iteration ends after `limit` entries, or after `idle_timeout_ms` without an entry. "new"
        starts after the entry that is last when the iteration begins.
        """
        block_ms = (
            0 if idle_timeout_ms is None else require_positive("idle_timeout_ms", idle_timeout_ms)
        )

        def decode_last_id(pages: list[Page]) -> tuple[list[Entry], EntryId]:
            return [], next((entry.id for entry in wire.decode_entries(pages)), EntryId(0))

        def decode_responses(pages: list[Page]) -> tuple[list[Entry], EntryId | None]:
            entries = wire.decode_entries(pages)
            return entries, entries[-1].id if entries else None

        def fetch_page(cursor: Any, count: int) -> Op[tuple[list[Entry], Any]]:
            if cursor == "new":
                last_entry_request = streams.RangeRequest(
                    stream=self._key, count=1, reverse=True, packed=True
                )
                return Op(Operation(range=last_entry_request), decode_last_id, timeout)
            position = streams.Position(stream=self._key, **wire.encode_start(cursor))
            limits = streams.ReadLimits(count=count)
            read = streams.ReadRequest(streams=[position], limits=limits, packed=True)
            return Op(Operation(read=read), decode_responses, timeout, block_ms=block_ms)

        if self._mode.get_direct_mode() is not self._mode:
            raise ValueError("a read in a pipeline cannot block")
        return Pages(
            fetch_page,
            start if start in ("new", "beginning") else resolve_start(start),
            limit,
            page_size,
        )

    @operation
    def trim(self, *, timeout: float | None = None, **trim: Unpack[TrimOptions]) -> Op[int]:
        """Remove the oldest entries, down to `maxlen` or `min_id`. Return the number removed."""
        request = streams.TrimRequest(stream=self._key, trim=wire.encode_trim(**trim))
        if not request.HasField("trim"):
            raise ValueError("maxlen or min_id is required")
        return Op(Operation(trim=request), wire.decode_count, timeout, is_write=True)

    @operation
    def delete_entries(
        self, ids: Ids, *, references: References = "keep", timeout: float | None = None
    ) -> Op[list[Deletion]]:
        """Delete entries, and return the outcome for each ID.

        `references` controls entries that groups still reference: "keep" leaves them in the pending
        lists, "delete" removes them from those too, and "acked" deletes only entries that all
        groups have acknowledged.
        """
        request = streams.DeleteEntriesRequest(
            stream=self._key,
            ids=wire.encode_ids(ids),
            references=wire.encode_references(references),
        )
        return Op(Operation(delete_entries=request), wire.decode_deletions, timeout, is_write=True)

    @operation
    def delete(self, *, timeout: float | None = None) -> Op[bool]:
        """Delete the stream and its groups. Return True if it existed."""
        request = streams.DeleteStreamsRequest(streams=[self._key])
        return Op(Operation(delete_streams=request), wire.decode_bool, timeout, is_write=True)

    @operation
    def set_last_id(
        self,
        last_id: IdLike,
        *,
        entries_added: int | None = None,
        max_deleted_id: IdLike | None = None,
        timeout: float | None = None,
    ) -> Op[None]:
        """XSETID: new entries get IDs greater than `last_id`."""
        request = streams.SetLastIdRequest(
            stream=self._key,
            last_id=wire.encode_id(last_id),
            entries_added=entries_added,
            max_deleted_id=wire.encode_optional_id(max_deleted_id),
        )
        return Op(Operation(set_last_id=request), wire.decode_none, timeout, is_write=True)

    @operation
    def info(self, *, timeout: float | None = None) -> Op[StreamInfo]:
        """Return the stream's metadata. Raises `NotFoundError` if it does not exist."""

        def decode_responses(responses: list[streams.StreamInfo]) -> StreamInfo:
            idempotency = wire.decode_record(IdempotencyInfo, responses[0].idempotency)
            return wire.decode_record(StreamInfo, responses[0], idempotency=idempotency)

        request = streams.StreamRequest(stream=self._key)
        return Op(Operation(describe_stream=request), decode_responses, timeout)

    @operation
    def groups(self, *, timeout: float | None = None) -> Op[list[GroupInfo]]:
        """Return the stream's consumer groups."""
        request = Operation(list_groups=streams.StreamRequest(stream=self._key))
        return Op(request, wire.create_records_decoder(GroupInfo, "groups"), timeout)

    @operation
    def configure_idempotency(
        self,
        *,
        duration_seconds: int | None = None,
        max_keys: int | None = None,
        timeout: float | None = None,
    ) -> Op[None]:
        """Set the default TTL of new keys, and the limits on entries deduplicated by fields."""
        request = streams.ConfigureIdempotencyRequest(
            stream=self._key, duration_seconds=duration_seconds, max_keys=max_keys
        )
        return Op(
            Operation(configure_idempotency=request), wire.decode_none, timeout, is_write=True
        )

    @operation
    def record_idempotency_key(
        self,
        producer: Name,
        idempotency_key: Name,
        id: IdLike,
        *,
        idempotency_ttl: timedelta | None = None,
        timeout: float | None = None,
    ) -> Op[None]:
        """Record an existing entry as appended with `producer` and `idempotency_key`."""
        request = streams.RecordIdempotencyKeyRequest(
            stream=self._key,
            idempotency_key=wire.encode_name(idempotency_key),
            id=wire.encode_id(id),
            **encode_idempotency_options(producer, idempotency_ttl),
        )
        return Op(
            Operation(record_idempotency_key=request), wire.decode_none, timeout, is_write=True
        )

    @operation
    def policy(self, *, timeout: float | None = None) -> Op[Policy | None]:
        """Return the retention policy that applies to the stream, or None."""
        request = delivery.GetPolicyRequest(stream=self._key)
        return Op(Operation(get_policy=request), wire.decode_policy, timeout)
