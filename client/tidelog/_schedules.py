"""The methods of a stream for entries that are appended later, once or repeatedly."""

from datetime import timedelta
from typing import Final
from zoneinfo import ZoneInfo

from tidelog import _wire as wire
from tidelog._append import create_single_entry_batch, encode_idempotency_options
from tidelog._modes import Handle, M, Pages, operation, paged
from tidelog._op import Op
from tidelog._wire import Ids
from tidelog.entries import Entry, Fields, Name
from tidelog.ids import EntryId
from tidelog.records import RecurringSchedule
from tidelog.times import TimeLike, to_duration_ms, to_unix_ms
from tidelog.v1 import delivery_pb2 as delivery
from tidelog.v1.entries_pb2 import Bound
from tidelog.v1.service_pb2 import Operation

# The node's maximum page sizes. A larger request would mistake a full page for the last one.
_MAX_SCHEDULED_PAGE: Final = 100_000
_MAX_RECURRING_PAGE: Final = 100


class StreamSchedules(Handle[M]):
    """The part of `Stream` that manages delayed and recurring entries."""

    def __init__(self, mode: M, name: Name) -> None:
        super().__init__(mode)
        self._key = wire.encode_name(name)

    @operation
    def schedule(
        self,
        fields: Fields,
        *,
        delay: timedelta | None = None,
        at: TimeLike | None = None,
        delay_ms: int | None = None,
        at_unix_ms: int | None = None,
        producer: Name | None = None,
        idempotency_key: Name | None = None,
        idempotency_ttl: timedelta | None = None,
        timeout: float | None = None,
    ) -> Op[EntryId]:
        """Schedule an entry to be appended once. Return its handle, whose `ms` is the due time.

        A repeated `idempotency_key` returns the original handle and schedules nothing, until
        `idempotency_ttl` (a day by default) after the due time.
        """
        if not wire.select_exclusive_option(
            delay=delay, at=at, delay_ms=delay_ms, at_unix_ms=at_unix_ms
        ):
            raise ValueError("delay, at, delay_ms or at_unix_ms is required")
        if idempotency_key is not None and not idempotency_key:
            raise ValueError("idempotency_key must not be empty")
        request = delivery.ScheduleRequest(
            stream=self._key,
            fields=create_single_entry_batch(fields).build_fields(),
            **wire.select_exclusive_option(
                delay_ms=delay_ms if delay is None else to_duration_ms("delay", delay),
                at_unix_ms=at_unix_ms if at is None else to_unix_ms(at, round_up=True),
            ),
            idempotency_key=wire.encode_name(idempotency_key or b""),
            **encode_idempotency_options(producer, idempotency_ttl),
        )
        return Op(
            Operation(schedule=request),
            lambda responses: wire.decode_id(responses[0].handle),
            timeout,
            is_write=True,
        )

    @paged
    def scheduled(
        self, *, limit: int | None = None, page_size: int = 1000, timeout: float | None = None
    ) -> Pages[Entry]:
        """Iterate over the scheduled entries, earliest first. Their IDs are their handles."""

        def fetch_page(cursor: Bound, count: int) -> Op[tuple[list[Entry], Bound | None]]:
            after = cursor.id if cursor.exclusive else None
            request = delivery.ListScheduledRequest(
                stream=self._key, count=count, after=after, packed=True
            )
            return Op(
                Operation(list_scheduled=request), wire.create_entry_page_decoder(count), timeout
            )

        return Pages(fetch_page, Bound(), limit, min(page_size, _MAX_SCHEDULED_PAGE))

    @operation
    def unschedule(self, handles: Ids, *, timeout: float | None = None) -> Op[int]:
        """Cancel scheduled entries. Return the number that were still scheduled."""
        request = delivery.UnscheduleRequest(stream=self._key, handles=wire.encode_ids(handles))
        return Op(Operation(unschedule=request), wire.decode_count, timeout, is_write=True)

    @operation
    def set_recurring(
        self,
        name: Name,
        fields: Fields,
        *,
        every: timedelta | None = None,
        cron: str | None = None,
        time_zone: str | ZoneInfo | None = None,
        start: TimeLike | None = None,
        catch_up: timedelta | None = None,
        timeout: float | None = None,
    ) -> Op[bool]:
        """Create or replace a schedule that appends `fields` repeatedly. Return True if it is new.

        `every` is counted from `start`, or else from the Unix epoch, so setting a schedule again
        does not shift it. `cron` is evaluated in `time_zone`, which is UTC by default. After an
        outage, the first missed occurrence is appended, and then those that are at most `catch_up`
        late (a day by default).
        """
        rule = wire.select_exclusive_option(every_ms=to_duration_ms("every", every), cron=cron)
        if not rule:
            raise ValueError("every or cron is required")
        request = delivery.RecurringSchedule(
            stream=self._key,
            name=wire.encode_name(name),
            fields=create_single_entry_batch(fields).build_fields(),
            **rule,
            time_zone=None if time_zone is None else str(time_zone),
            start_unix_ms=None if start is None else to_unix_ms(start, round_up=True),
            catch_up_ms=to_duration_ms("catch_up", catch_up),
        )
        return Op(Operation(set_recurring=request), wire.decode_bool, timeout, is_write=True)

    @paged
    def recurring(
        self, *, limit: int | None = None, timeout: float | None = None
    ) -> Pages[RecurringSchedule]:
        """Iterate over the recurring schedules, in order of name."""

        def fetch_page(
            after: bytes, count: int
        ) -> Op[tuple[list[RecurringSchedule], bytes | None]]:
            def decode_responses(
                responses: list[delivery.ListRecurringResponse],
            ) -> tuple[list[RecurringSchedule], bytes | None]:
                rows = [row for response in responses for row in response.schedules]
                cursor = rows[-1].name if len(rows) == count else None
                return list(map(_decode_recurring_schedule, rows)), cursor

            request = delivery.ListRecurringRequest(stream=self._key, count=count, after=after)
            return Op(Operation(list_recurring=request), decode_responses, timeout)

        return Pages(fetch_page, b"", limit, _MAX_RECURRING_PAGE)

    @operation
    def delete_recurring(self, name: Name, *, timeout: float | None = None) -> Op[bool]:
        """Delete a recurring schedule. Return True if it existed."""
        request = delivery.DeleteRecurringRequest(stream=self._key, name=wire.encode_name(name))
        return Op(Operation(delete_recurring=request), wire.decode_bool, timeout, is_write=True)


def _decode_recurring_schedule(row: delivery.RecurringSchedule) -> RecurringSchedule:
    fields = [(field.name, field.value) for field in row.fields]
    return wire.decode_record(RecurringSchedule, row, fields=fields)
