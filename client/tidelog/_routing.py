"""The shard map, and the choice of a shard for each request.

The map is only a hint, because a shard rejects a slot that it does not serve with MOVED. It arrives
in the status by which a node is selected, so learning that there are no shards costs no call.
"""

import contextlib
import random
import threading
import time
from bisect import bisect_right
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Final

from tidelog._calls import InterruptedCallError, collect_responses
from tidelog._failover import Deadline, NodeSelector, RetryState
from tidelog._op import GLOBAL_SLOT
from tidelog._transport import Transport
from tidelog.errors import CommandError, CrossSlotError, NotFoundError
from tidelog.v1.cluster_pb2 import StatusRequest, StatusResponse
from tidelog.v1.service_pb2 import Once

_GLOBAL_SHARD_ID: Final = 1
_REFRESH_TIMEOUT_SECONDS: Final = 0.5
# How often the other shards are asked whether they have taken over from an unavailable one.
_UNAVAILABLE_REFRESH_SECONDS: Final = 0.25


class StaleRouteError(Exception):
    """The shard map changed before a request could take effect, so it must be routed again."""


@dataclass(eq=False)
class ShardConnection:
    """The client's state for one shard, or for a cluster without shards."""

    nodes: NodeSelector
    #: Each session carries one batch at a time, so its sequence numbers arrive in order.
    idle_sessions: list[Once] = field(default_factory=list)


class Router:
    """Maps slots to shards. Threads and tasks share it."""

    def __init__(self, transport: Transport, seed_addresses: list[str]) -> None:
        #: The shard of the first seed address that responds, or the whole cluster without shards.
        self.seed_shard = ShardConnection(NodeSelector(transport, seed_addresses, self._update_map))
        self.is_sharded = False
        #: Incremented whenever a slot's owner changes.
        self.map_version = 0
        self.shards_by_id: dict[int, ShardConnection] = {}
        self._transport = transport
        self._seed_addresses = seed_addresses
        # The first slot of each range and its owner, sorted by slot.
        self._range_owners: list[tuple[int, ShardConnection]] = []
        self._update_lock = threading.Lock()
        # Only acquired without blocking, so that asyncio tasks can use it too.
        self._refresh_lock = threading.Lock()
        self._next_unavailable_refresh_time = 0.0

    @property
    def has_connected(self) -> bool:
        return bool(self.seed_shard.nodes.cluster_id)

    @property
    def cluster_version(self) -> int:
        # The seed's shard may never have been ready, but shards need version 2.
        return max(self.seed_shard.nodes.cluster_version, 2 if self.is_sharded else 0)

    def get_owner(self, slot: int) -> ShardConnection:
        """Return the shard that serves `slot`. If none is known, any shard will reply MOVED."""
        if slot == GLOBAL_SLOT:
            return self.shards_by_id.get(_GLOBAL_SHARD_ID, self.seed_shard)
        owners = self._range_owners
        if not owners:
            return self.seed_shard
        return owners[bisect_right(owners, slot, key=itemgetter(0)) - 1][1]

    def list_shards(self) -> list[ShardConnection]:
        return list(dict.fromkeys([self.seed_shard, *self.shards_by_id.values()]))

    async def discover_shards(self, deadline: Deadline) -> None:
        """Return once it is known whether the cluster has shards."""
        if not self.is_sharded:
            route = Route(self)
            with contextlib.suppress(StaleRouteError):
                await RetryState(route.shard.nodes, deadline, route=route).select_next_address()

    async def find_shard(self, shard_id: int | None, deadline: Deadline) -> ShardConnection:
        """Return the shard `shard_id`, or for None that of the seed address."""
        if shard_id is None:
            return self.seed_shard
        if shard_id not in self.shards_by_id:
            retry_state = RetryState(self.seed_shard.nodes, deadline, needs_quorum=False)
            self._update_map(await retry_state.fetch_status())
        if (shard := self.shards_by_id.get(shard_id)) is None:
            raise NotFoundError(f"ERR the cluster has no shard {shard_id}")
        return shard

    async def refresh_after_redirect(self, route: "Route") -> None:
        """Fetch the map from the shard that rejected a request, or failing that from another."""
        for address in (route.shard.nodes.current_address, self._choose_other_address(route.shard)):
            if address and route.map_version == self.map_version:
                await self._refresh_map(address)

    async def refresh_while_unavailable(self, shard: ShardConnection) -> None:
        """Ask another shard, because `shard` may have been removed or have new addresses."""
        if time.monotonic() >= self._next_unavailable_refresh_time and (
            address := self._choose_other_address(shard)
        ):
            self._next_unavailable_refresh_time = time.monotonic() + _UNAVAILABLE_REFRESH_SECONDS
            await self._refresh_map(address)

    def _choose_other_address(self, excluded_shard: ShardConnection) -> str | None:
        addresses: list[str] = []
        for shard in self.list_shards():
            if shard is not excluded_shard:
                address = shard.nodes.current_address
                addresses += [address] if address else shard.nodes.advertised_addresses
        return random.choice(addresses) if addresses else None

    async def _refresh_map(self, address: str) -> None:
        """Make one attempt, unless another request is making one. Callers retry."""
        if not self._refresh_lock.acquire(blocking=False):
            return
        try:
            call = self._transport.call(
                address, "Cluster/Status", StatusRequest(), StatusResponse, _REFRESH_TIMEOUT_SECONDS
            )
            with contextlib.suppress(InterruptedCallError, CommandError):
                (status,) = await collect_responses(call)
                if self.seed_shard.nodes.is_same_cluster(address, status):
                    self._update_map(status)
        finally:
            self._refresh_lock.release()

    def _update_map(self, status: StatusResponse) -> None:
        # A node without a quorum may have an old map, which is only better than none.
        if not status.shard_id or (self.is_sharded and not status.ready):
            return
        with self._update_lock:
            if not self.is_sharded:
                self.seed_shard.nodes.shard_id = status.shard_id
                self.seed_shard.nodes.cluster_id = status.sharded_cluster_id
                self.shards_by_id = {status.shard_id: self.seed_shard}
            shards_by_id, range_owners = {}, []
            for row in status.shards:
                shard = self.shards_by_id.get(row.shard_id) or self._create_shard(row.shard_id)
                shard.nodes.cluster_id = status.sharded_cluster_id
                addresses = [
                    node.endpoints["grpc"] for node in row.nodes if "grpc" in node.endpoints
                ]
                shard.nodes.advertised_addresses = addresses or shard.nodes.advertised_addresses
                shards_by_id[row.shard_id] = shard
                range_owners += [(slot_range.start, shard) for slot_range in row.slot_ranges]
            range_owners.sort(key=itemgetter(0))
            has_changed = not self.is_sharded or range_owners != self._range_owners
            self.shards_by_id, self._range_owners = shards_by_id, range_owners
            self.is_sharded = True
            # This comes last, so that a route that was chosen meanwhile is stale.
            self.map_version += has_changed

    def _create_shard(self, shard_id: int) -> ShardConnection:
        nodes = NodeSelector(self._transport, self._seed_addresses, self._update_map)
        nodes.shard_id, nodes.prefers_seeds = shard_id, False
        return ShardConnection(nodes)


class Route:
    """The shard for a request, according to the map at the time of this object's creation."""

    def __init__(self, router: Router, shard: ShardConnection | None = None) -> None:
        self.map_version = router.map_version
        self.is_sharded = router.is_sharded
        #: To choose it by slot, assign it afterwards, so that a concurrent change is detected.
        self.shard = shard or router.seed_shard
        #: If True, the request stops waiting for an unavailable shard.
        self.is_cancelled = False
        self._router = router

    def check(self) -> None:
        if self.map_version != self._router.map_version:
            raise StaleRouteError

    async def handle_unavailable(self) -> None:
        self.check()
        if self.is_cancelled:
            raise StaleRouteError
        await self._router.refresh_while_unavailable(self.shard)
        self.check()

    def is_redirect(self, outcome: object) -> bool:
        """Return True if `outcome` is a rejection that a newer map would have avoided."""
        return isinstance(outcome, CommandError) and (
            outcome.kind == "MOVED" or (isinstance(outcome, CrossSlotError) and not self.is_sharded)
        )
