"""Keeps a Consume call open, across failovers and outages, and buffers its messages."""

import contextlib
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Final

from tidelog._acks import get_fence
from tidelog._buffer import Batch, MessageBuffer
from tidelog._calls import InterruptedCallError
from tidelog._consume_call import ConsumeCall
from tidelog._deliveries import DeliveryTracker, get_tracker
from tidelog._message_pages import decode_page_messages
from tidelog._modes import Mode
from tidelog._op import get_common_slot
from tidelog._outage import OutageBackoff, OutageLog, logger
from tidelog._routing import Route, StaleRouteError
from tidelog.errors import (
    AccessError,
    CommandError,
    TidelogError,
    UnavailableError,
    UncertainError,
)
from tidelog.message import Message
from tidelog.v1.groups_pb2 import ConsumeRequest, ConsumeResponse

_METHOD: Final = "Streams/Consume"
# Long enough to probe several nodes that do not respond.
_SELECT_TIMEOUT_SECONDS: Final = 2.5
# A call that lasted this long ends an outage, even if the group had no entry to deliver.
_STABLE_CALL_SECONDS: Final = 0.5


class Receiver:
    """One call of a consumer. `on_change` runs, with `lock` held, when it has news."""

    def __init__(
        self,
        mode: Mode,
        start: ConsumeRequest.Start,
        buffer: MessageBuffer,
        timeout: float | None,
        on_change: Callable[[], None],
        outage_log: OutageLog,
        has_idle_timeout: bool,
    ) -> None:
        self.lock = buffer.lock
        self.trackers = {
            stream: DeliveryTracker(mode, stream, start, timeout, self._flush_acks, outage_log)
            for stream in (start.stream, *start.lower_priority_streams)
        }
        self.description = self.trackers[start.stream].description
        self.call: ConsumeCall | None = None
        self.call_start_time = 0.0
        #: True if entries can be extended and released, which needs cluster version 2.
        self.has_leases = False
        #: True once a call has failed. Its node may have delivered entries that never arrived.
        self.was_interrupted = False
        self._engine = mode.engine
        self._start = start
        self._has_idle_timeout = has_idle_timeout
        self._buffer = buffer
        self._on_change = on_change
        self._backoff = OutageBackoff(self._engine, outage_log, timeout)
        self._select_timeout = min(timeout or _SELECT_TIMEOUT_SECONDS, _SELECT_TIMEOUT_SECONDS)
        self._may_use_leases = not start.no_ack
        self._is_closed = False
        # True while entries that were pending before the consumer started may remain unread.
        self._is_reading_history = not start.skip_pending
        self._has_unknown_entries = False
        self._unreleased: list[Message[Any]] = []

    def has_received(self, message: Message[Any]) -> bool:
        return get_tracker(message).stream in self.trackers

    def _flush_acks(self) -> None:
        with self.lock:
            if self.call is not None:
                self.call.send_update()

    def remove_messages(self, predicate: Callable[[Message[Any]], bool]) -> list[Message[Any]]:
        """Remove and return the buffered messages that satisfy `predicate`."""
        with self.lock:
            messages = self._buffer.remove_messages(predicate)
            self._on_change()
            return messages

    def recall_messages(self) -> None:
        """Release the buffered messages and revoke the credit, by replacing the call."""
        with self.lock:
            if self.call is not None:
                self.call.half_close()
            self._unreleased += self.remove_messages(self.has_received)

    def disable_leases(self, error: AccessError) -> None:
        if self._may_use_leases and not self._is_closed:
            logger.warning("%s: cannot extend or release entries: %s", self.description, error)
        self._may_use_leases = self.has_leases = False

    async def check_upgrade(self) -> None:
        """Replace a call that has no leases if the cluster now supports them."""
        with contextlib.suppress(StaleRouteError):
            await self._select_address(self._select_route())
        with self.lock:
            if self.call is not None and not self.has_leases and self._can_use_leases():
                self._has_unknown_entries = True
                self.recall_messages()

    def _can_use_leases(self) -> bool:
        return self._may_use_leases and self._engine.router.cluster_version >= 2

    def record_progress(self) -> None:
        with self.lock:
            if self.call and time.monotonic() - self.call_start_time > _STABLE_CALL_SECONDS:
                self._backoff.record_success()

    async def run(self) -> None:
        """Receive until `begin_close`. Raises any error that a retry cannot fix."""
        while not self._is_closed:
            route = self._select_route()
            try:
                await self._run_call(route)
            except StaleRouteError:
                pass
            except (InterruptedCallError, TidelogError) as error:
                if route.is_redirect(error):
                    await self._engine.router.refresh_after_redirect(route)
                elif not isinstance(
                    error, InterruptedCallError | UnavailableError | UncertainError
                ):
                    raise
                if not self._is_closed and not await self._backoff.wait_for_retry(error):
                    raise UnavailableError(str(error)) from None

    def _select_route(self) -> Route:
        route = Route(self._engine.router)
        if route.is_sharded:
            route.shard = self._engine.router.get_owner(get_common_slot(self.trackers))
        return route

    async def _select_address(self, route: Route) -> str:
        deadline = time.monotonic() + self._select_timeout
        address = await route.shard.nodes.select_address(deadline, needs_quorum=True, route=route)
        route.check()
        return address

    async def _run_call(self, route: Route) -> None:
        await self._engine.run_setup_operations(self.trackers)
        address = await self._select_address(route)
        self.has_leases = self._can_use_leases()
        if self._start.skip_pending and not self._start.no_ack and not self.call_start_time:
            for tracker in self.trackers.values():
                await tracker.record_skipped_ids()
        await self.release_messages()
        await self._engine.transport.prepare_connection(address, _METHOD)
        with self.lock:
            if self._is_closed:
                return
            call = self.call = self._open_call(address)
            call.send_update()
            self._on_change()
        is_drained = False
        try:
            while (response := await call.stream.receive()) is not None:
                with self.lock:
                    if self.call is call:
                        self._process_response(call, response)
            if not (is_drained := call.is_half_closed):
                raise InterruptedCallError("the node ended the call")
        except InterruptedCallError:
            if not self._is_closed:
                route.shard.nodes.mark_failed(address)
            raise
        finally:
            self._end_call(is_drained)

    def _open_call(self, address: str) -> ConsumeCall:
        start = ConsumeRequest.Start()
        start.CopyFrom(self._start)
        start.with_deliveries = self._engine.router.cluster_version >= 2
        # Below cluster version 2, the node may be a build that never sends the report.
        start.report_empty = self._has_idle_timeout and self._engine.router.cluster_version >= 2
        if start.lower_priority_streams and not start.with_deliveries:
            raise CommandError("ERR lower_priority_streams needs cluster version 2")
        if self.call_start_time and not start.no_ack:
            # Reading the pending list counts as a delivery of every entry in it. Without leases,
            # it is the only way to recover the entries that were in flight.
            start.skip_pending = self.has_leases
        self.call_start_time = time.monotonic()
        stream = self._engine.transport.open_stream(address, _METHOD, ConsumeResponse)
        return ConsumeCall(stream, start, self.trackers.values())

    def _end_call(self, is_drained: bool) -> None:
        with self.lock:
            if self.call is None:
                return
            self.call.cancel()
            self.call = None
            self.was_interrupted |= not is_drained
            # The next call skips the pending list, so what remains of it must be released.
            has_unread_history = self._is_reading_history and not self._is_closed
            self._has_unknown_entries |= not is_drained or has_unread_history
            self._is_reading_history = False

    def _process_response(self, call: ConsumeCall, response: ConsumeResponse) -> None:
        self._backoff.record_success()
        if (page := call.extract_page(response)) is not None:
            tracker = self.trackers[page.stream]
            messages = decode_page_messages(page, tracker, call.with_deliveries)
            call.spend_credit(len(messages))
            self._is_reading_history &= response.was_pending
            if response.was_pending:
                # After a failover without leases, the application may already have some of them.
                messages = [item for item in messages if not tracker.is_known(item.id)]
            has_duplicates = not self._start.no_ack and tracker.add_messages(messages)
            if call.is_half_closed:
                self._unreleased += messages
            elif surplus := self._buffer.add_batch(
                Batch(deque(messages), page.ByteSize(), has_duplicates)
            ):
                self._unreleased += surplus
                call.half_close()
            self._on_change()
        call.confirm_acks(response)
        if response.empty:
            call.record_empty_read()
            self._on_change()

    async def release_messages(self) -> None:
        """Release the recalled messages, and the entries that an interrupted call lost."""
        messages = self._unreleased.copy()
        for message in messages:
            get_tracker(message).discard_message(message)
        try:
            for tracker in self.trackers.values() if self.has_leases else ():
                await tracker.release(
                    (message.id, get_fence(message))
                    for message in messages
                    if get_tracker(message) is tracker
                )
                if self._has_unknown_entries:
                    await tracker.release_unknown(0)
        except AccessError as error:
            self.disable_leases(error)
        released_ids = set(map(id, messages))
        with self.lock:
            self._unreleased = [item for item in self._unreleased if id(item) not in released_ids]
        self._has_unknown_entries = False

    def begin_close(self) -> bool:
        """Stop receiving. Return True if `run` must first drain the call."""
        with self.lock:
            self._is_closed = True
            self.recall_messages()
            return self.call is not None and self.has_leases

    async def finish_close(self) -> None:
        """Commit the acks, and release what was never handed over."""
        self._end_call(is_drained=False)
        for tracker in self.trackers.values():
            await tracker.commit_acks()
        try:
            await self.release_messages()
        except CommandError:
            pass  # The group or its stream no longer exists.
        except (UnavailableError, UncertainError) as error:
            logger.warning("%s: unprocessed entries stay pending: %s", self.description, error)
