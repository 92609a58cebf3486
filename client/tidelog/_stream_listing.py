"""Lists the streams of all shards, each exactly once, even while slots move."""

from dataclasses import dataclass, field
from typing import Any, Final

from tidelog._batch_call import ShardBatch
from tidelog._engine import Engine
from tidelog._failover import Deadline, RetryState
from tidelog._modes import Pages
from tidelog._op import unwrap_outcome
from tidelog._routing import Route, ShardConnection, StaleRouteError
from tidelog.errors import CrossSlotError, UnavailableError
from tidelog.slots import SLOT_COUNT

_RETRY_DELAY_SECONDS: Final = 0.05


@dataclass
class StreamListing(Pages[str]):
    """Scans one shard after another, until the scans cover every slot.

    A scan covers the slots that its shard served both before and after it.
    """

    timeout: float | None = None
    # None until the cluster turns out to have shards.
    _uncovered_slots: set[int] | None = None
    _listed_names: set[str] = field(default_factory=set)
    # The scan in progress.
    _shard: ShardConnection | None = None
    _scanned_slots: set[int] = field(default_factory=set)
    _scan_cursor: int = 0

    async def _fetch_items(self, engine: Engine, count: int) -> tuple[list[str], Any]:
        if self._uncovered_slots is None:
            try:
                return await super()._fetch_items(engine, count)
            except CrossSlotError:
                self._uncovered_slots = set(range(SLOT_COUNT))
        deadline = engine.create_deadline(self.timeout)
        while True:
            try:
                names = await self._scan_page(engine, self._uncovered_slots, count, deadline)
            except StaleRouteError:
                continue
            new_names = [name for name in names if name not in self._listed_names]
            self._listed_names.update(new_names)
            return new_names, 0 if self._uncovered_slots else None

    async def _scan_page(
        self, engine: Engine, uncovered_slots: set[int], count: int, deadline: Deadline
    ) -> list[str]:
        # A scan continues while slots move, unless its shard has been removed.
        if self._shard not in engine.router.shards_by_id.values():
            await self._start_scan(engine, min(uncovered_slots), deadline)
        route = Route(engine.router, self._shard)
        (outcome,) = await ShardBatch(
            route, [self.fetch(self._scan_cursor, count)], deadline
        ).finish()
        page: tuple[list[str], int] = unwrap_outcome(outcome)
        names, cursor = page
        if not cursor:
            uncovered_slots -= self._scanned_slots & await _fetch_slots(route, deadline)
            self._shard = None
        self._scan_cursor = cursor
        return names

    async def _start_scan(self, engine: Engine, slot: int, deadline: Deadline) -> None:
        while True:
            route = Route(engine.router)
            route.shard = engine.router.get_owner(slot)
            self._scanned_slots, self._scan_cursor = await _fetch_slots(route, deadline), 0
            if slot in self._scanned_slots:
                self._shard = route.shard
                return
            if deadline.get_remaining_seconds() < _RETRY_DELAY_SECONDS:
                raise UnavailableError(f"no shard served slot {slot} in {deadline.timeout:g} s")
            await engine.router.refresh_after_redirect(route)
            route.check()
            await engine.transport.sleep(_RETRY_DELAY_SECONDS)


async def _fetch_slots(route: Route, deadline: Deadline) -> set[int]:
    """Return the slots that the shard of `route` serves, according to that shard."""
    status = await RetryState(route.shard.nodes, deadline, route=route).fetch_status()
    return {
        slot
        for shard in status.shards
        if shard.shard_id == status.shard_id
        for slot_range in shard.slot_ranges
        for slot in range(slot_range.start, slot_range.stop)
    }
