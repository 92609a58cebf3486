"""Sends operations to the shards that serve them, and follows redirections."""

from abc import ABC, abstractmethod
from collections import defaultdict
from functools import partial
from typing import Any, ClassVar, Final

from tidelog._failover import Deadline
from tidelog._op import Op, get_batch_slot
from tidelog._routing import Route, Router, ShardConnection, StaleRouteError
from tidelog._tasks import run_concurrently
from tidelog._transport import Transport
from tidelog.errors import TidelogError, UnavailableError

#: The node's limit on the operations of a ParallelRead call.
MAX_PARALLEL_READS: Final = 1000

_INITIAL_REDIRECT_DELAY_SECONDS: Final = 0.002
_MAX_REDIRECT_DELAY_SECONDS: Final = 0.05


class RoutedCall(ABC):
    """Operations, from their first attempt until their outcomes are known.

    If `is_atomic`, they must be in one slot. Otherwise each shard receives its part concurrently,
    and the failure of a part is the outcome of each of its operations.
    """

    _max_ops_per_call: ClassVar[int | None] = None

    def __init__(
        self,
        transport: Transport,
        router: Router,
        ops: list[Op[Any]],
        deadline: Deadline,
        is_atomic: bool = True,
    ) -> None:
        self._transport = transport
        self._router = router
        self._ops = ops
        self._deadline = deadline
        self._is_atomic = is_atomic
        self._outcomes: list[Any] = [None] * len(ops)

    @abstractmethod
    async def _call_shard(self, route: Route, ops: list[Op[Any]]) -> list[Any]:
        """Return the outcomes of `ops` on one shard, whose nodes are tried until the deadline."""

    async def finish(self) -> list[Any]:
        """Wait for the operations, retrying as needed. Return each one's result or error."""
        await self._run_operations(list(range(len(self._ops))))
        return self._outcomes

    def _select_route(self, indexes: list[int]) -> tuple[Route, list[list[int]]]:
        """Divide `indexes` into one part for each call. The route is that of the first part."""
        route, router = Route(self._router), self._router
        if not route.is_sharded:
            return route, [indexes]
        if self._is_atomic:
            route.shard = router.get_owner(get_batch_slot(self._ops))
            return route, [indexes]
        indexes_by_shard: dict[ShardConnection, list[int]] = defaultdict(list)
        for index in indexes:
            indexes_by_shard[router.get_owner(get_batch_slot([self._ops[index]]))].append(index)
        route.shard = next(iter(indexes_by_shard))
        part_size = self._max_ops_per_call or len(indexes)
        return route, [
            shard_indexes[offset : offset + part_size]
            for shard_indexes in indexes_by_shard.values()
            for offset in range(0, len(shard_indexes), part_size)
        ]

    async def _run_operations(self, indexes: list[int]) -> None:
        delay_seconds = 0.0
        while indexes:
            route, parts = self._select_route(indexes)
            if len(parts) > 1:
                functions = [partial(self._run_operations, part) for part in parts]
                return await run_concurrently(self._transport.start_task, functions)
            try:
                outcomes = await self._call_shard(route, [*map(self._ops.__getitem__, indexes)])
            except StaleRouteError:
                continue
            except TidelogError as error:
                # If only the reads of an atomic batch remain, its writes have taken effect.
                is_whole_batch = self._is_atomic and len(indexes) == len(self._ops)
                if is_whole_batch and not route.is_redirect(error):
                    raise
                outcomes = [error] * len(indexes)
            redirected_indexes = []
            for position, index in enumerate(indexes):
                outcome = self._outcomes[index] = outcomes[position]
                if route.is_redirect(outcome):
                    redirected_indexes.append(index)
            if not (indexes := redirected_indexes):
                break
            if not await self._follow_redirect(route, delay_seconds):
                for index in indexes:
                    self._outcomes[index] = UnavailableError(
                        f"no shard served the slot in {self._deadline.timeout:g} s "
                        f"({self._outcomes[index]})"
                    )
                break
            delay_seconds = min(
                2 * delay_seconds or _INITIAL_REDIRECT_DELAY_SECONDS, _MAX_REDIRECT_DELAY_SECONDS
            )
        return None

    async def _follow_redirect(self, route: Route, delay_seconds: float) -> bool:
        """Refresh the map. Return False if too little time remains for another attempt."""
        await self._transport.sleep(delay_seconds)
        await self._router.refresh_after_redirect(route)
        return self._deadline.get_remaining_seconds() > delay_seconds
