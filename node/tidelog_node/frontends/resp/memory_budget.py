"""Bounds the memory that all connections of a port hold in requests and unsent replies.

There are three thresholds. Above half of the limit, large requests are read one at a time. Above
two thirds, lazy replies start loading one at a time. Both are backpressure: a connection is closed
only if it holds memory and has stopped transferring data. Above the limit itself, the connections
that hold the most memory are closed.
"""

import asyncio
from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from tidelog_node.heap import release_free_memory
from tidelog_node.limits import MIB

# A connection at or below this usage is never paused for input and never times out.
SMALL_USAGE_BYTES: Final = 64 * 1024
# While others wait for memory, a connection must transfer this much every `_IDLE_TIMEOUT_TICKS`.
_MIN_PROGRESS_BYTES: Final = 256 * 1024
_IDLE_TIMEOUT_TICKS: Final = 6
# The longer timeout of a connection that is itself waiting for memory.
_WAIT_TIMEOUT_TICKS: Final = 20
_TICK_SECONDS: Final = 0.5
# Free memory is returned to the operating system once usage is this far below its peak.
_RELEASE_THRESHOLD_BYTES: Final = 8 * MIB
_RELEASE_DELAY_SECONDS: Final = 1.0


class SharedBuffers:
    """Counts each large `bytes` object once, however many replies refer to it."""

    def __init__(self) -> None:
        self.total_bytes: i64 = 0
        self._reference_counts: dict[int, int] = {}

    def retain(self, buffer: bytes) -> None:
        """The caller must keep `buffer` alive until it calls `release`."""
        count = self._reference_counts.get(id(buffer), 0)
        self._reference_counts[id(buffer)] = count + 1
        if count == 0:
            self.total_bytes += len(buffer)

    def release(self, buffer: bytes) -> None:
        count = self._reference_counts.pop(id(buffer))
        if count > 1:
            self._reference_counts[id(buffer)] = count - 1
        else:
            self.total_bytes -= len(buffer)


class MemoryAccount:
    """One connection's usage of a `MemoryBudget`.

    `wake` tells the connection to retry `try_acquire`. `evict` receives a reason, and must free the
    connection's buffers and close this account.
    """

    def __init__(self, wake: Callable[[], None], evict: Callable[[str], None]) -> None:
        self.wake = wake
        self.evict = evict
        self.usage_bytes: i64 = 0
        # The part of `usage_bytes` that is not in `SharedBuffers`.
        self.private_bytes: i64 = 0
        self.transferred_bytes: i64 = 0
        # True if the connection is idle because of the cluster, so it must not time out.
        self.is_waiting_for_cluster = False
        self.is_closed = False
        self.idle_ticks = 0
        self.transferred_bytes_at_check: i64 = 0


class MemoryBudget:
    """Tracks the accounts of one port, and decides which may grow and which are evicted."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes: i64 = limit_bytes
        self.input_threshold_bytes: i64 = limit_bytes // 2
        self.load_threshold_bytes: i64 = limit_bytes * 2 // 3
        self.shared_buffers = SharedBuffers()
        self.eviction_count = 0
        # The accounts whose usage exceeds `SMALL_USAGE_BYTES`.
        self.large_accounts: set[MemoryAccount] = set()
        self._accounts: set[MemoryAccount] = set()
        self._private_bytes: i64 = 0
        self._peak_bytes: i64 = 0
        # A set in order of arrival.
        self._waiters: dict[MemoryAccount, None] = {}
        # One account may exceed the thresholds until it frees memory, which prevents a deadlock.
        self._priority_account: MemoryAccount | None = None
        self._priority_start_bytes: i64 = 0
        # One reply at a time is excluded from the total, so that any reply can be sent.
        self._exempt_account: MemoryAccount | None = None
        self._exempt_bytes: i64 = 0
        self._tick_timer: asyncio.TimerHandle | None = None
        self._release_timer: asyncio.TimerHandle | None = None

    def get_used_bytes(self) -> i64:
        return self._private_bytes + self.shared_buffers.total_bytes

    def open_account(self, account: MemoryAccount) -> None:
        self._accounts.add(account)

    def close_account(self, account: MemoryAccount) -> None:
        if not account.is_closed:
            self._waiters.pop(account, None)
            self._accounts.discard(account)
            self._set_usage(account, 0, 0)
            account.is_closed = True

    def update_usage(self, account: MemoryAccount, usage_bytes: i64, private_bytes: i64) -> None:
        """Record the usage of `account`. This may evict any account, including `account`."""
        if not account.is_closed:
            self._set_usage(account, usage_bytes, private_bytes)
            if self._get_counted_bytes() > self.limit_bytes:
                self._evict_largest_accounts()

    def exempt_reply(self, account: MemoryAccount, reply_bytes: i64) -> None:
        """Exclude a very large reply from the total, unless another reply is already excluded."""
        is_very_large = reply_bytes > self.limit_bytes // 4
        if is_very_large and self._exempt_account is None and not account.is_closed:
            self._exempt_account = account
            self._exempt_bytes = reply_bytes

    def can_grow(self, account: MemoryAccount, threshold_bytes: i64) -> bool:
        return self._get_counted_bytes() < threshold_bytes or account is self._priority_account

    def try_acquire(self, account: MemoryAccount, threshold_bytes: i64) -> bool:
        """Return True if `account` may use more memory. Otherwise, wake it when it should retry."""
        if self.can_grow(account, threshold_bytes):
            return True
        if self._priority_account is None:
            self._grant_priority(account)
            return True
        self._waiters[account] = None
        if self._tick_timer is None:
            self._tick_timer = asyncio.get_running_loop().call_later(
                _TICK_SECONDS, self._evict_idle_accounts
            )
        return False

    def _get_counted_bytes(self) -> i64:
        return self.get_used_bytes() - self._exempt_bytes

    def _set_usage(self, account: MemoryAccount, usage_bytes: i64, private_bytes: i64) -> None:
        is_large = usage_bytes > SMALL_USAGE_BYTES
        if is_large != (account.usage_bytes > SMALL_USAGE_BYTES):
            account.idle_ticks = 0
            if is_large:
                self.large_accounts.add(account)
            else:
                self.large_accounts.discard(account)
        self._private_bytes += private_bytes - account.private_bytes
        account.private_bytes = private_bytes
        account.usage_bytes = usage_bytes
        if account is self._exempt_account:
            self._exempt_bytes = min(self._exempt_bytes, usage_bytes) if is_large else 0
            if not is_large:
                self._exempt_account = None
        if account is self._priority_account and (
            not is_large or usage_bytes < self._priority_start_bytes
        ):
            self._pass_priority()
        if self._waiters and self._get_counted_bytes() < self.input_threshold_bytes * 3 // 4:
            self._wake_waiters()
        self._schedule_release()

    def _grant_priority(self, account: MemoryAccount) -> None:
        self._waiters.pop(account, None)
        self._priority_account = account
        self._priority_start_bytes = account.usage_bytes
        account.idle_ticks = 0

    def _pass_priority(self) -> None:
        self._priority_account = None
        if self._waiters:
            account = next(iter(self._waiters))
            self._grant_priority(account)
            account.wake()

    def _wake_waiters(self) -> None:
        waiters = self._waiters
        self._waiters = {}
        for account in waiters:
            account.idle_ticks = 0
            account.wake()

    def _evict_idle_accounts(self) -> None:
        """While any account waits for memory, evict those that hold it and make no progress."""
        self._tick_timer = None
        if not self._waiters:
            return
        self._tick_timer = asyncio.get_running_loop().call_later(
            _TICK_SECONDS, self._evict_idle_accounts
        )
        for account in sorted(self.large_accounts, key=self._get_counted_usage, reverse=True):
            progress_bytes = account.transferred_bytes - account.transferred_bytes_at_check
            if progress_bytes >= _MIN_PROGRESS_BYTES or account.is_waiting_for_cluster:
                account.transferred_bytes_at_check = account.transferred_bytes
                account.idle_ticks = 0
                continue
            account.idle_ticks += 1
            timeout_ticks = _WAIT_TIMEOUT_TICKS if account in self._waiters else _IDLE_TIMEOUT_TICKS
            if account.idle_ticks >= timeout_ticks and self._waiters:
                self._evict_account(account, "idle while other clients wait for memory")
        if self._get_counted_bytes() < self.input_threshold_bytes:
            self._wake_waiters()

    def _evict_largest_accounts(self) -> None:
        for account in sorted(self._accounts, key=self._get_counted_usage, reverse=True):
            # Evict down to 7/8 of the limit, so that this sort runs rarely.
            if self._get_counted_bytes() <= self.limit_bytes * 7 // 8:
                return
            self._evict_account(account, f"client buffers exceed {self.limit_bytes // MIB} MiB")

    def _get_counted_usage(self, account: MemoryAccount) -> int:
        return account.usage_bytes - (self._exempt_bytes if account is self._exempt_account else 0)

    def _evict_account(self, account: MemoryAccount, reason: str) -> None:
        self.eviction_count += 1
        account.evict(reason)

    def _schedule_release(self) -> None:
        used_bytes = self.get_used_bytes()
        if used_bytes > self._peak_bytes:
            self._peak_bytes = used_bytes
        elif (
            self._peak_bytes - used_bytes >= _RELEASE_THRESHOLD_BYTES
            and self._release_timer is None
        ):
            loop = asyncio.get_running_loop()
            self._release_timer = loop.call_later(_RELEASE_DELAY_SECONDS, self._release_memory)

    def _release_memory(self) -> None:
        self._release_timer = None
        self._peak_bytes = self.get_used_bytes()
        release_free_memory()
