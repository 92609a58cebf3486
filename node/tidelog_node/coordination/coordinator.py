"""One node's part in a sharded cluster. Without shards it does nothing, and has no timer."""

from collections.abc import Awaitable, Callable
from typing import Final

import structlog

from tidelog_node.cluster.host import Host
from tidelog_node.coordination.calls import ShardCaller, get_shard_store
from tidelog_node.coordination.links import LINK_TICK_MS, ShardLinks
from tidelog_node.coordination.map_sync import MapSynchronizer
from tidelog_node.coordination.messages import ShardNodeStatus
from tidelog_node.coordination.mover import KEEPALIVE_INTERVAL_MS, SlotMover
from tidelog_node.coordination.publisher import ShardPublisher
from tidelog_node.coordination.tasks import sleep, start_task
from tidelog_node.coordination.view import (
    ClusterView,
    build_cluster_view,
    get_routed_owners,
    list_node_views,
)
from tidelog_node.keyspace.slots import SLOT_COUNT, SlotTable
from tidelog_node.protocol.replies import CommandError
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.replication.replica import Replica
from tidelog_node.settings import Settings
from tidelog_node.sharding.records import (
    FIRST_SHARD_ID,
    NO_SHARD_ID,
    ShardState,
    SlotImport,
    SlotSpan,
)
from tidelog_node.sharding.spans import find_shard_id
from tidelog_node.sharding.store import SLOTS_CHANGED
from tidelog_node.text import escape_unprintable

# How long a shard that is down delays the first readiness of the other shards' nodes.
DISCOVERY_TIMEOUT_MS: Final = 10_000

_POLL_INTERVAL_MS: Final = 100
_RETRY_INTERVAL_MS: Final = 250
# A failure that ends sooner, such as a busy target or an election, is not worth reporting.
_PROBLEM_DELAY_MS: Final = 3000
_INITIALIZATION_RETRY_MS: Final = 2000
_IMPORT_TIMEOUT_MS: Final = 10 * KEEPALIVE_INTERVAL_MS


class ShardCoordinator:
    """Links this node to the other shards, and runs the tasks of a shard's leader."""

    def __init__(self, settings: Settings, host: Host, replica: Replica) -> None:
        self._settings = settings
        self._host = host
        self._replica = replica
        self._log = RateLimitedLogger(host.read_monotonic_ms)
        self._links = links = ShardLinks(host, list(settings.join_addresses), self._log)
        self._caller = caller = ShardCaller(host, replica, links)
        self.call = caller.start_call
        self.mover = SlotMover(host, replica.raft, links, caller)
        self._publisher = ShardPublisher(host, replica, self.call, self._log)
        self._synchronizer = MapSynchronizer(host, replica, links, caller)
        self._is_running = False
        self._is_discovery_done = False
        self._discovery_deadline_ms: int | None = None
        self._routed_state: ShardState | None = None
        self._routed_owners: list[SlotSpan] = []
        # The lasting failure of each leader task, by its description.
        self._problems: dict[str, str] = {}
        # The import as this node last saw it, and since when.
        self._observed_import: tuple[SlotImport | None, int] = (None, 0)
        replica.link_handler.shard_handler = links
        for topic in (SLOTS_CHANGED, "restored"):
            replica.events.add_listener(topic, lambda _: host.call_soon(self.start))

    @property
    def state(self) -> ShardState | None:
        """This node's copy of its shard's record, which may be stale."""
        return get_shard_store(self._replica).state

    @property
    def slots(self) -> SlotTable:
        """Do not keep it: a snapshot replaces it."""
        return get_shard_store(self._replica).slots

    @property
    def is_enabled(self) -> bool:
        """True if this node is in a shard, or is configured to be."""
        return self._settings.shard_id != NO_SHARD_ID or self.state is not None

    def start(self) -> None:
        if self.is_enabled and not self._is_running:
            self._is_running = True
            start_task(self._host, self._run_tasks())

    def get_view(self) -> ClusterView | None:
        state = self.state
        if state is None:
            return None
        owners = self._get_routed_owners(state)
        return build_cluster_view(state, owners, self._replica, self._links, self._get_problem())

    def poll_discovery(self) -> bool:
        """Return True once this node can route every slot, or DISCOVERY_TIMEOUT_MS after the first
        call. It then stays True, so a shard that fails later makes no other shard unready."""
        if not self._is_discovery_done:
            now_ms = self._host.read_monotonic_ms()
            if self._discovery_deadline_ms is None:
                self._discovery_deadline_ms = now_ms + DISCOVERY_TIMEOUT_MS
            if not self.is_enabled or self._count_reachable_slots() == SLOT_COUNT:
                self._is_discovery_done = True
            elif now_ms >= self._discovery_deadline_ms:
                self._is_discovery_done = True
                self._log.warn("some slots have no reachable shard; serving the others")
        return self._is_discovery_done

    def _count_reachable_slots(self) -> int:
        """An available node has sent its current addresses. Those in the map may be outdated."""
        view = self.get_view()
        return sum(
            shard.slot_count
            for shard in ([] if view is None else view.shards)
            if any(node.is_available for node in shard.nodes)
        )

    def _get_routed_owners(self, state: ShardState) -> list[SlotSpan]:
        """During a move this takes milliseconds, and every redirection and view needs it."""
        if state is not self._routed_state:
            self._routed_state, self._routed_owners = state, get_routed_owners(state)
        return self._routed_owners

    def build_redirect(self, slot: int) -> CommandError:
        state = self.state
        if state is not None:
            shard_id = find_shard_id(self._get_routed_owners(state), slot)
            for node in list_node_views(state, self._replica, self._links, shard_id):
                if "resp" in node.endpoints:
                    # Redis writes an IPv6 address without brackets.
                    address = node.endpoints["resp"].replace("[", "").replace("]", "")
                    return CommandError(f"MOVED {slot} {address}".encode())
        return CommandError(b"CLUSTERDOWN Hash slot not served")

    def distribute_definitions(self, on_done: Callable[[], None]) -> None:
        """Copy shard 1's users, policies and functions to every shard that is reachable."""
        shards = {} if self.state is None else self.state.shard_map.shards
        shard_ids = [shard_id for shard_id in shards if shard_id != FIRST_SHARD_ID]
        self._synchronizer.distribute_definitions(shard_ids, on_done)

    async def _run_tasks(self) -> None:
        shard_id = (await self._initialize_shard()).shard_id
        if self._settings.shard_id not in (NO_SHARD_ID, shard_id):
            self._log.warn("--shard is ignored, as the data is another shard's", shard_id=shard_id)
        structlog.get_logger().info("this node is in a shard", shard_id=shard_id)
        self._exchange_statuses()
        for description, step in (
            ("cannot synchronize with shard 1", self._synchronize),
            ("cannot move slots", self.mover.run_next_move),
            ("cannot delete the keys of moved slots", self._clean_up),
        ):
            start_task(self._host, self._repeat_while_leader(description, step))

    async def _initialize_shard(self) -> ShardState:
        while self.state is None:
            await sleep(self._host, _POLL_INTERVAL_MS)
            if self.state is None and self._replica.is_ready():
                token = b"%016x" % self._host.random.getrandbits(64)
                try:
                    await self._caller.call(
                        NO_SHARD_ID, b"shardinit", self._settings.shard_id, token
                    )
                except CommandError as error:
                    self._log.warn("cannot become a shard", error=escape_unprintable(error.text))
                    await sleep(self._host, _INITIALIZATION_RETRY_MS)
        return self.state

    def _exchange_statuses(self) -> None:
        self._host.call_later(LINK_TICK_MS, self._exchange_statuses)
        state, replica, settings = self.state, self._replica, self._settings
        assert state is not None
        status = ShardNodeStatus(
            cluster_id=state.shard_map.cluster_id,
            shard_id=state.shard_id,
            token=state.token,
            node_id=settings.node_id,
            endpoints={name: str(value) for name, value in settings.advertised_addresses.items()},
            term=replica.raft.term,
            is_leader=replica.raft.is_leader,
            is_available=replica.availability.can_serve() and replica.availability.is_available,
            map_revision=state.shard_map.revision,
            definitions_revision=state.definitions_revision,
            problem=self._get_problem(),
        )
        self._links.tick(status, state.shard_map)

    def _get_problem(self) -> str:
        return "; ".join(f"{task}: {error}" for task, error in self._problems.items())

    async def _repeat_while_leader(
        self, description: str, run_step: Callable[[ShardState], Awaitable[bool]]
    ) -> None:
        """`run_step` returns True if it should run again at once."""
        succeeded_at_ms = self._host.read_monotonic_ms()
        while True:
            state, has_more_work = self.state, False
            assert state is not None
            try:
                if self._replica.raft.is_leader and self._replica.is_ready():
                    has_more_work = await run_step(state)
            except CommandError as error:
                if self._host.read_monotonic_ms() - succeeded_at_ms >= _PROBLEM_DELAY_MS:
                    self._problems[description] = escape_unprintable(error.text)
                    self._log.warn(description, error=self._problems[description])
                await sleep(self._host, _RETRY_INTERVAL_MS)
                continue
            succeeded_at_ms = self._host.read_monotonic_ms()
            self._problems.pop(description, None)
            if not has_more_work:
                await sleep(self._host, _POLL_INTERVAL_MS)

    async def _synchronize(self, state: ShardState) -> bool:
        await self._synchronizer.synchronize(state)
        return False

    async def _clean_up(self, state: ShardState) -> bool:
        """Abort an import whose source has gone silent, and delete keys that have moved."""
        slot_import, now_ms = state.slot_import, self._host.read_monotonic_ms()
        if slot_import != self._observed_import[0]:
            self._observed_import = (slot_import, now_ms)
        elif slot_import and now_ms - self._observed_import[1] >= _IMPORT_TIMEOUT_MS:
            await self._caller.call(
                state.shard_id, b"slotimportend", slot_import.source_id, slot_import.attempt
            )
        if state.purged_ranges:
            await self._caller.call(state.shard_id, b"slotpurge")
        return bool(state.purged_ranges)
