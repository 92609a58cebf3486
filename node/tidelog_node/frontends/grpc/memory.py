"""Bounds the total size of the large messages that gRPC calls hold at one time."""

import asyncio
import math
import time
from collections import Counter, deque
from typing import Final, Protocol

from tidelog_node.limits import MIB

# While other calls wait for memory, a client must transfer a message within this timeout, plus the
# transfer time of all its connection's messages at the minimum rate.
_STALL_TIMEOUT_SECONDS: Final = 2.0
_MIN_BYTES_PER_SECOND: Final = 4 * MIB
_STALL_CHECK_INTERVAL_SECONDS: Final = 0.25


class EvictableConnection(Protocol):
    """The part of a connection that a budget needs."""

    def evict_stalled(self) -> None: ...


class ReservationBudget:
    """A limit on reserved bytes. Waiters are granted memory alternately, oldest and newest.

    No waiter starves, and a new call does not wait for a whole queue of stalled calls to be
    evicted.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._reserved_bytes = 0
        self._holders: set[Reservation] = set()
        self._waiters: deque[tuple[Reservation, int, asyncio.Future[None]]] = deque()
        self._is_newest_next = False
        self._stall_check: asyncio.TimerHandle | None = None

    async def acquire(self, reservation: "Reservation", byte_count: int) -> None:
        """Wait until `reservation`, which must be empty, holds `byte_count` bytes."""
        if not self._waiters and self._has_capacity(byte_count):
            self._set_size(reservation, byte_count)
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiters.append((reservation, byte_count, granted))
        if self._stall_check is None:
            self._evict_stalled()
        await granted

    def try_acquire(self, reservation: "Reservation", byte_count: int) -> bool:
        """Like `acquire`, but return False instead of waiting or exceeding the limit."""
        if self._reserved_bytes + byte_count > self._max_bytes:
            return False
        self._set_size(reservation, byte_count)
        return True

    def resize(self, reservation: "Reservation", byte_count: int) -> None:
        """Change the size immediately, even above the limit. Zero releases the reservation."""
        self._set_size(reservation, byte_count)
        self._grant_waiters()

    def _has_capacity(self, byte_count: int) -> bool:
        return self._reserved_bytes == 0 or self._reserved_bytes + byte_count <= self._max_bytes

    def _set_size(self, reservation: "Reservation", byte_count: int) -> None:
        self._reserved_bytes += byte_count - reservation.byte_count
        was_empty = reservation.byte_count == 0
        reservation.byte_count = byte_count
        if was_empty:
            reservation.restart_timeout()
        if byte_count:
            self._holders.add(reservation)
        else:
            self._holders.discard(reservation)

    def _grant_waiters(self) -> None:
        while self._waiters:
            index = -1 if self._is_newest_next else 0
            reservation, byte_count, granted = self._waiters[index]
            if not granted.cancelled():
                if not self._has_capacity(byte_count):
                    return
                self._set_size(reservation, byte_count)
                granted.set_result(None)
                self._is_newest_next = not self._is_newest_next
            del self._waiters[index]

    def _evict_stalled(self) -> None:
        self._stall_check = None
        self._grant_waiters()
        if self._waiters:
            for holder in self._find_stalled_holders():
                holder.connection.evict_stalled()
            loop = asyncio.get_running_loop()
            self._stall_check = loop.call_later(_STALL_CHECK_INTERVAL_SECONDS, self._evict_stalled)

    def _find_stalled_holders(self) -> "list[Reservation]":
        """The messages of one connection are interleaved, so each also waits for the others."""
        holders = [holder for holder in self._holders if holder.deadline < math.inf]
        bytes_by_connection: Counter[object] = Counter()
        for holder in holders:
            bytes_by_connection[holder.connection] += holder.byte_count
        for holder in holders:
            other_bytes = bytes_by_connection[holder.connection] - holder.byte_count
            holder.interleaved_bytes = max(holder.interleaved_bytes, other_bytes)
        now = time.monotonic()
        return [
            holder
            for holder in holders
            if now > holder.deadline + holder.interleaved_bytes / _MIN_BYTES_PER_SECOND
        ]


class Reservation:
    """One call's share of a budget.

    Enter it as a context manager around each wait for the client. If that wait passes `deadline`
    while other calls need memory, the budget evicts `connection`.
    """

    def __init__(self, connection: EvictableConnection) -> None:
        self.byte_count = 0
        self.deadline = math.inf
        # The most that the connection's other calls were seen to hold during the current wait.
        self.interleaved_bytes = 0
        self.connection = connection
        self._wait_count = 0

    def __enter__(self) -> None:
        self._wait_count += 1
        self.deadline = min(self.deadline, self._compute_deadline())

    def __exit__(self, *_: object) -> None:
        self._wait_count -= 1
        if self._wait_count == 0:
            self.deadline, self.interleaved_bytes = math.inf, 0

    def restart_timeout(self) -> None:
        """Exclude the part of the current wait during which `byte_count` was 0."""
        if self._wait_count:
            self.deadline = self._compute_deadline()

    def _compute_deadline(self) -> float:
        return time.monotonic() + _STALL_TIMEOUT_SECONDS + self.byte_count / _MIN_BYTES_PER_SECOND
