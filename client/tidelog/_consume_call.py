"""One Consume call: its credit, its ack batches and its pages."""

import time
from collections import deque
from collections.abc import Iterable

from tidelog import _wire as wire
from tidelog._calls import BidiStream
from tidelog._deliveries import DeliveryTracker
from tidelog.v1.entries_pb2 import Page
from tidelog.v1.groups_pb2 import ConsumeRequest, ConsumeResponse


class ConsumeCall:
    """The client's state of one call. Its methods need the subscription's lock."""

    def __init__(
        self, stream: BidiStream, start: ConsumeRequest.Start, trackers: Iterable[DeliveryTracker]
    ) -> None:
        self.stream = stream
        self.with_deliveries = start.with_deliveries
        #: The number of entries requested and not yet received.
        self.credit = 0
        #: True once the node has been asked to send what it has read, and end the call.
        self.is_half_closed = False
        #: True if the last page was full, so the group probably has more entries.
        self.has_backlog = False
        self.page_count = 0
        #: When the node last confirmed acks, or first reported an empty read after a page.
        self.confirmation_time = 0.0
        #: The time from a grant to its first page. The reader resets it to None.
        self.response_seconds: float | None = None
        self._batch_count: int | None = None
        self._last_grant_had_acks = False
        self._grant_time: float | None = None
        self._trackers = list(trackers)
        # The tracker of each ack batch that is sent and not yet committed.
        self._ack_senders: deque[DeliveryTracker] = deque()
        self._committed_count = 0
        self._reports_empty = start.report_empty
        self._may_have_entries = start.report_empty
        self._repeat_read_time = 0.0
        self._is_repeating_read = False
        self._page_fragments: list[Page] = []
        stream.send(ConsumeRequest(start=start))

    def request_entries(self, count: int, pipelined_count: int) -> None:
        """Raise the credit to `count`, for a handler that is about to need entries.

        With a backlog, the acks wait for the next credit, so that one commit covers both. Without
        one they are sent now, because in an ordered group the read may be waiting for them.

        The node takes no message while it commits acks. So after a grant with acks, more credit, up
        to `pipelined_count`, starts a separate read as soon as that commit ends.
        """
        self._batch_count = count
        if count > self.credit or not self.has_backlog:
            self.send_update(count)
        elif pipelined_count > self.credit and self._last_grant_had_acks:
            self.send_update(pipelined_count)

    def spend_credit(self, entry_count: int) -> None:
        self.credit -= entry_count
        self.has_backlog = self.credit == 0 or entry_count == self._batch_count

    def send_update(self, target_credit: int = 0) -> None:
        """Send the unsent acks, and raise the credit to `target_credit`."""
        if self.is_half_closed:
            return
        requests = []
        for tracker in self._trackers:
            while ids := tracker.take_ack_batch():
                requests.append(ConsumeRequest())
                ack = requests[-1].ack
                ack.stream, ack.packed_ids = tracker.stream, wire.pack_ids(ids)
                self._ack_senders.append(tracker)
        if target_credit > self.credit:
            if not self.credit:
                self._grant_time = time.monotonic()
            self._last_grant_had_acks = bool(requests)
            requests = requests or [ConsumeRequest()]
            requests[-1].credit = target_credit - self.credit
            self.credit = target_credit
        for request in requests:
            self.stream.send(request)

    def half_close(self) -> None:
        if not self.is_half_closed:
            self.send_update()
            self.is_half_closed = True
            self.stream.send(None)

    def extract_page(self, response: ConsumeResponse) -> Page | None:
        """Return the page that `response` completes, if any."""
        if not response.HasField("page"):
            return None
        self._may_have_entries = self._reports_empty
        self._page_fragments.append(page := response.page)
        if page.unfinished:
            return None
        page, self._page_fragments = wire.join_pages(self._page_fragments), []
        self.page_count += 1
        if self._grant_time is not None:
            self.response_seconds, self._grant_time = time.monotonic() - self._grant_time, None
        return page

    def confirm_acks(self, response: ConsumeResponse) -> None:
        while self._committed_count < response.settled:
            self._ack_senders.popleft().confirm_ack_batch()
            self._committed_count += 1
            self.confirmation_time = time.monotonic()

    def record_empty_read(self) -> None:
        if self._may_have_entries:
            self.confirmation_time = time.monotonic()
        self._may_have_entries = self._is_repeating_read = False

    def confirm_empty(self, min_time: float) -> bool:
        """Return True if a read requested at `min_time` or later was empty. Request one if needed.

        A call without `report_empty` has nothing to wait for, so it returns True.
        """
        if self._reports_empty and self._repeat_read_time < min_time:
            self._repeat_read_time, self._is_repeating_read = time.monotonic(), True
            self.stream.send(ConsumeRequest(repeat_read=True))
        return not self._is_repeating_read

    def is_waiting_for_node(self) -> bool:
        """Return True if the node owes a response, so its silence does not show an empty group."""
        return self.is_half_closed or bool(self._ack_senders) or self._may_have_entries

    def cancel(self) -> None:
        """End the call. Its unconfirmed acks become unsent."""
        self.stream.cancel()
        for tracker in self._trackers:
            tracker.requeue_ack_batches()
