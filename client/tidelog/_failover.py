"""Node discovery, failover and retries."""

import math
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Final, Protocol

from google.protobuf.message import Message

from tidelog._calls import InterruptedCallError, ResponseStream, collect_responses
from tidelog._transport import Transport
from tidelog.errors import AccessError, TidelogError, UnavailableError, UncertainError
from tidelog.v1.cluster_pb2 import StatusRequest, StatusResponse

DEFAULT_PORT: Final = 7379

# The first probe is short, so that an address that drops packets costs little. The timeout doubles
# after each expiry, so that a slow node is still found.
_INITIAL_PROBE_TIMEOUT_SECONDS: Final = 0.5
_MAX_PROBE_TIMEOUT_SECONDS: Final = 4.0
_RETRY_DELAY_SECONDS: Final = 0.05
_MIN_WRITE_TIME_FRACTION: Final = 0.1
_INITIAL_POLL_INTERVAL_SECONDS: Final = 0.002
_DISCOVERY_INTERVAL_SECONDS: Final = 60.0
_INCOMPLETE_DISCOVERY_INTERVAL_SECONDS: Final = 0.25
_UPGRADE_DISCOVERY_INTERVAL_SECONDS: Final = 2.0


def parse_addresses(addresses: str | Iterable[str]) -> list[str]:
    items = addresses.split(",") if isinstance(addresses, str) else addresses
    parsed = []
    for address in filter(None, map(str.strip, items)):
        if ":" not in address or address.endswith("]"):
            address = f"{address}:{DEFAULT_PORT}"
        host, _, port = address.rpartition(":")
        if not host or "/" in host or not (port.isdecimal() and 0 < int(port) < 65536):
            raise ValueError(f"{address!r} is not HOST:PORT")
        parsed.append(address)
    if not parsed:
        raise ValueError("addresses must contain at least one node")
    return parsed


def validate_timeout(timeout: float) -> float:
    if not 0 < timeout < math.inf:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    return timeout


class Deadline:
    """The time at which a request stops retrying."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.reset()

    def reset(self) -> None:
        self.time = time.monotonic() + self.timeout

    def get_remaining_seconds(self) -> float:
        return max(self.time - time.monotonic(), 0.0)


class RouteValidator(Protocol):
    """Ends the selection of a node, by raising, if the request may belong to another shard."""

    def check(self) -> None:
        """Called once a node is selected."""

    async def handle_unavailable(self) -> None:
        """Called repeatedly while no node is ready."""


class NodeSelector:
    """Discovers the nodes of one shard, or of a cluster without shards, and selects the one to use.

    Threads and tasks share it. One probes at a time, and the others poll for its result: a probe
    for each waiting request would overload a slow node until every probe timed out.
    """

    def __init__(
        self,
        transport: Transport,
        seed_addresses: list[str],
        on_status: Callable[[StatusResponse], None] = lambda status: None,
    ) -> None:
        self.transport = transport
        #: The node in use, or None until a probe finds a ready one.
        self.current_address: str | None = None
        #: Empty until a node has responded.
        self.cluster_id = ""
        #: 0 until a node reports a shard. From then on, nodes of other shards are rejected.
        self.shard_id = 0
        #: The cluster version that the node in use reported. A node of version 0.1.0 reports 0.
        self.cluster_version = 0
        self.advertised_addresses: list[str] = []
        #: True if the seed addresses are tried before the advertised ones.
        self.prefers_seeds = True
        self._seed_addresses = seed_addresses
        self._on_status = on_status
        self._next_discovery_time = 0.0
        # The time of each address's last failure. The most recent failure is tried last.
        self._failure_times: dict[str, float] = {}
        # The next probe timeout of each address whose last probe timed out.
        self._probe_timeouts: dict[str, float] = {}
        # Only acquired without blocking, so that asyncio tasks can use it too.
        self._probe_lock = threading.Lock()
        # Why each address was rejected, in the latest selection that probed.
        self._latest_reasons: dict[str, str] = {}

    def mark_failed(self, address: str) -> None:
        self._failure_times[address] = time.monotonic()
        self.transport.close_idle_connections(address)
        if self.current_address == address:
            self.current_address = None

    async def select_address(
        self, deadline: float, needs_quorum: bool, route: RouteValidator | None = None
    ) -> str:
        """Return the address of a ready node, or of any reachable one if not `needs_quorum`.

        Raises UnavailableError, with the reason for each address, if none is found by `deadline`.
        """
        if self.current_address and time.monotonic() < self._next_discovery_time:
            return self.current_address
        if not needs_quorum:
            # The lock's holder probes until a node is ready, which this request does not need.
            return await self._probe_nodes(deadline, needs_quorum, route, {})
        poll_seconds = _INITIAL_POLL_INTERVAL_SECONDS
        while not self._probe_lock.acquire(blocking=False):
            # During a periodic discovery, the node in use keeps serving the other requests.
            if address := self.current_address:
                return address
            if time.monotonic() + poll_seconds >= deadline:
                raise self._build_unavailable_error(self._latest_reasons.copy())
            if route is not None:
                await route.handle_unavailable()
            await self.transport.sleep(poll_seconds)
            poll_seconds = min(2 * poll_seconds, _RETRY_DELAY_SECONDS)
            if address := self.current_address:
                return address
        try:
            self._latest_reasons = {}
            return await self._probe_nodes(deadline, needs_quorum, route, self._latest_reasons)
        finally:
            self._probe_lock.release()

    async def _probe_nodes(
        self,
        deadline: float,
        needs_quorum: bool,
        route: RouteValidator | None,
        reasons: dict[str, str],
    ) -> str:
        """Probe the addresses in turn, and record in `reasons` why each is rejected."""
        while True:
            should_retry, unready_addresses = bool(self.cluster_id), []
            for address in self._list_candidates():
                if (remaining_seconds := deadline - time.monotonic()) <= 0:
                    break
                try:
                    if await self._probe_node(address, remaining_seconds):
                        return address
                    unready_addresses.append(address)
                    reasons[address], should_retry = "has no quorum", True
                except InterruptedCallError as error:
                    self.transport.check_open()
                    if error.is_timeout:
                        # The deadline can cut the last probe short, so keep an earlier reason.
                        reasons.setdefault(address, "does not respond")
                        should_retry = True
                    else:
                        reasons[address] = _get_root_cause(error)
                self.mark_failed(address)
            if unready_addresses and not needs_quorum:
                return unready_addresses[0]
            # Fail fast if no node has ever listened at these addresses: they are probably wrong.
            if not should_retry or time.monotonic() + _RETRY_DELAY_SECONDS >= deadline:
                raise self._build_unavailable_error(reasons)
            if route is not None:
                await route.handle_unavailable()
            await self.transport.sleep(_RETRY_DELAY_SECONDS)

    def _list_candidates(self) -> list[str]:
        first, second = self._seed_addresses, self.advertised_addresses
        if not self.prefers_seeds:
            first, second = second, first
        addresses = dict.fromkeys(filter(None, [self.current_address, *first, *second]))
        return sorted(
            addresses,
            key=lambda address: (
                address != self.current_address,
                self._failure_times.get(address, 0.0),
            ),
        )

    async def _probe_node(self, address: str, remaining_seconds: float) -> bool:
        """Return True if the node at `address` is ready, and make it the node in use."""
        probe_timeout = self._probe_timeouts.pop(address, _INITIAL_PROBE_TIMEOUT_SECONDS)
        timeout = min(probe_timeout, remaining_seconds)
        call = self.transport.call(
            address, "Cluster/Status", StatusRequest(), StatusResponse, timeout
        )
        try:
            status: StatusResponse = (await collect_responses(call))[0]
        except InterruptedCallError as error:
            # After any node has responded, keep the timeout for unresponsive ones short.
            if error.is_timeout:
                max_timeout = (
                    2 * _INITIAL_PROBE_TIMEOUT_SECONDS
                    if self.cluster_id
                    else _MAX_PROBE_TIMEOUT_SECONDS
                )
                self._probe_timeouts[address] = min(2 * probe_timeout, max_timeout)
            raise
        except TidelogError as error:
            if address in self._seed_addresses and (
                isinstance(error, AccessError) or not self.cluster_id
            ):
                raise
            self.transport.check_open()
            raise InterruptedCallError(str(error)) from None
        if not self.is_same_cluster(address, status):
            raise InterruptedCallError("belongs to another cluster")
        if self.shard_id not in (0, status.shard_id):
            raise InterruptedCallError(f"is not in shard {self.shard_id}")
        self.shard_id = status.shard_id
        self.transport.register_node(address, status)
        endpoints = [member.endpoints.get("grpc", "") for member in status.members]
        if status.ready or not self.advertised_addresses:
            self.cluster_id = status.sharded_cluster_id or status.cluster_id
            self.advertised_addresses = [endpoint for endpoint in endpoints if endpoint]
        # This comes first, so that no request uses the node without knowing about shards.
        self._on_status(status)
        if status.ready:
            self.cluster_version = status.cluster_version
            self.current_address = address
            # A node that has just started may not know the endpoints of all its peers yet.
            interval = (
                _DISCOVERY_INTERVAL_SECONDS
                if all(endpoints)
                else _INCOMPLETE_DISCOVERY_INTERVAL_SECONDS
            )
            if status.cluster_version < 2:
                interval = min(interval, _UPGRADE_DISCOVERY_INTERVAL_SECONDS)
            self._next_discovery_time = time.monotonic() + interval
        return status.ready

    def is_same_cluster(self, address: str, status: StatusResponse) -> bool:
        """An advertised address such as 127.0.0.1 may reach a different cluster from this host."""
        return address in self._seed_addresses or self.cluster_id in (
            status.cluster_id,
            status.sharded_cluster_id or None,
        )

    def _build_unavailable_error(self, reasons: dict[str, str]) -> UnavailableError:
        details = "; ".join(f"{address}: {reason}" for address, reason in reasons.items())
        subject = f"node of shard {self.shard_id}" if self.shard_id else "node"
        return UnavailableError(f"no {subject} is available ({details or 'timed out'})")


def _get_root_cause(error: InterruptedCallError) -> str:
    """Return the root cause, which is the last part of gRPC's connection error text."""
    return str(error).rpartition("last error: ")[2].split(": ", 2)[-1]


class RetryState:
    """Tracks the attempts of one request, on successive nodes, until its deadline."""

    def __init__(
        self,
        nodes: NodeSelector,
        deadline: Deadline,
        *,
        is_write: bool = False,
        needs_quorum: bool = True,
        route: RouteValidator | None = None,
    ) -> None:
        #: True if a failed attempt may have taken effect.
        self.is_uncertain = False
        self._nodes = nodes
        self._deadline = deadline
        self._route = route
        self._is_write = is_write
        self._needs_quorum = needs_quorum
        self._address = ""
        self._failure_count = 0
        self._last_failure = ""

    async def select_next_address(self) -> str:
        nodes, deadline = self._nodes, self._deadline
        nodes.transport.check_open()
        if self._failure_count > 1:
            await nodes.transport.sleep(min(_RETRY_DELAY_SECONDS, deadline.get_remaining_seconds()))
        # Only the shard that received a write knows its outcome.
        route = None if self.is_uncertain else self._route
        try:
            if self._failure_count and not deadline.get_remaining_seconds():
                raise UnavailableError(
                    f"no response in {deadline.timeout:g} s ({self._last_failure})"
                )
            self._address = await nodes.select_address(deadline.time, self._needs_quorum, route)
        except UnavailableError as error:
            if self.is_uncertain:
                raise UncertainError(f"the request may have taken effect: {error}") from None
            raise
        if route is not None:
            route.check()
        # A write that is sent just before its deadline would probably have an unknown outcome.
        is_late = deadline.get_remaining_seconds() < _MIN_WRITE_TIME_FRACTION * deadline.timeout
        if is_late and self._is_write and not self.is_uncertain:
            raise UnavailableError(f"the write could not be sent within {deadline.timeout:g} s")
        return self._address

    async def start_call(self, method: str, request: Message, response_type: Any) -> ResponseStream:
        address = await self.select_next_address()
        return self._nodes.transport.call(
            address, method, request, response_type, self._deadline.get_remaining_seconds()
        )

    async def fetch_status(self) -> StatusResponse:
        responses: list[StatusResponse] = await self.call_with_retries(
            "Cluster/Status", StatusRequest(), StatusResponse
        )
        return responses[0]

    def record_failure(self, error: InterruptedCallError) -> None:
        self._nodes.mark_failed(self._address)
        self.is_uncertain |= self._is_write and error.may_have_run
        self._failure_count += 1
        self._last_failure = f"{self._address}: {_get_root_cause(error)}"

    async def call_with_retries(
        self, method: str, request: Message, response_type: Any
    ) -> list[Any]:
        """Make a call, retrying on other nodes, and return its response messages.

        A write that may have run is not retried, because only batches are deduplicated.
        """
        while True:
            try:
                return await collect_responses(
                    await self.start_call(method, request, response_type)
                )
            except InterruptedCallError as error:
                self.record_failure(error)
                if self.is_uncertain:
                    raise UncertainError(f"no response from {self._last_failure}") from None
