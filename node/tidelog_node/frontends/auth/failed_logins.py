"""Rate-limited logging of failed logins."""

import asyncio
from typing import Final

import structlog

from tidelog_node.acl.accounts import MAX_NAME_BYTES
from tidelog_node.frontends.auth.client_address import ClientAddress
from tidelog_node.text import escape_unprintable

_LOG_INTERVAL_SECONDS: Final = 10.0
_MAX_EVENTS_PER_INTERVAL: Final = 10
_MAX_TRACKED_CLIENTS: Final = 32_768

log = structlog.get_logger()


class FailedLoginTracker:
    """Logs failed logins at a bounded rate, and records which connections had one."""

    def __init__(self, log_interval_seconds: float = _LOG_INTERVAL_SECONDS) -> None:
        self.total_count = 0
        self._log_interval_seconds = log_interval_seconds
        self._failed_clients: dict[ClientAddress, None] = {}
        # The (port name, host, user name) of each event logged in the current interval.
        self._logged_events: set[tuple[str, str, str]] = set()
        self._suppressed_count = 0

    def has_failed(self, client: ClientAddress) -> bool:
        return client in self._failed_clients

    def record_failure(self, client: ClientAddress, user_name: bytes) -> None:
        self.total_count += 1
        if len(self._failed_clients) == _MAX_TRACKED_CLIENTS:
            self._failed_clients.clear()
        self._failed_clients[client] = None
        if not self._logged_events:
            asyncio.get_running_loop().call_later(self._log_interval_seconds, self._end_interval)
        printable_name = escape_unprintable(user_name[:MAX_NAME_BYTES])
        event = (client.port_name, client.host, printable_name)
        if event in self._logged_events or len(self._logged_events) == _MAX_EVENTS_PER_INTERVAL:
            self._suppressed_count += 1
        else:
            self._logged_events.add(event)
            log.warning(
                "login failed", user=printable_name, port=client.port_name, client=client.address
            )

    def _end_interval(self) -> None:
        if self._suppressed_count:
            log.warning(
                "more logins failed",
                count=self._suppressed_count,
                seconds=self._log_interval_seconds,
            )
        self._logged_events.clear()
        self._suppressed_count = 0
