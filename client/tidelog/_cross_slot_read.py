"""Reads streams in several slots, with one XREAD or XREADGROUP for each slot."""

import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, Generic, TypeVar

from tidelog._engine import Engine
from tidelog._op import Op, get_request, list_keys
from tidelog._wire import decode_name
from tidelog.entries import Entry
from tidelog.errors import CommandError, TidelogError
from tidelog.slots import get_slot

E = TypeVar("E", bound=Entry)


class CrossSlotRead(Generic[E]):
    """The replacement for `op`. `build_op` returns the same read for only some of its streams.

    For a group read, `release` returns surplus entries to the group. Without it, they are kept.
    """

    def __init__(
        self,
        engine: Engine,
        op: Op[list[E]],
        build_op: Callable[[list[bytes]], Op[list[E]]],
        release: Callable[[list[E]], Awaitable[None]] | None = None,
    ) -> None:
        self._engine = engine
        self._op = op
        self._build_op = build_op
        self._release = release
        self._limits = get_request(op.operation).limits

    async def run(self) -> list[E]:
        keys = list_keys(self._op)
        outcomes = await self._read_slots(keys)
        errors = [outcome for outcome in outcomes if isinstance(outcome, TidelogError)]
        entries = [entry for outcome in outcomes if isinstance(outcome, list) for entry in outcome]
        index_by_stream = {decode_name(key): index for index, key in enumerate(keys)}
        entries.sort(key=lambda entry: index_by_stream[entry.stream])
        # An unavailable shard does not withhold the entries of the others, but a rejection does.
        rejection = next((error for error in errors if isinstance(error, CommandError)), None)
        kept_count = 0 if rejection else self._count_within_limits(entries)
        if not self._op.is_write:
            del entries[kept_count:]
        elif kept_count < len(entries) and self._release is not None:
            # Entries that cannot be released are returned, so that they are not lost.
            with contextlib.suppress(TidelogError):
                await self._release(entries[kept_count:])
                del entries[kept_count:]
        if errors and not entries:
            raise rejection or errors[0]
        return entries

    async def _read_slots(self, keys: list[bytes]) -> list[Any]:
        engine, timeout, block_ms = self._engine, self._op.timeout, self._op.block_ms
        keys_by_slot = defaultdict(list)
        for key in keys:
            keys_by_slot[get_slot(key)].append(key)
        if self._op.is_write and (self._limits.total_count or self._limits.total_bytes):
            outcomes = await self._read_in_order(list(map(self._build_op, keys_by_slot.values())))
            if block_ms is None or any(outcomes):
                return outcomes
        ops = list(map(self._build_op, keys_by_slot.values()))
        if block_ms is None:
            return await engine.create_batch_call(ops, timeout, is_atomic=False).finish()
        return await engine.create_blocking_read(ops, timeout, block_ms).finish()

    async def _read_in_order(self, ops: list[Op[list[E]]]) -> list[Any]:
        """Read one slot at a time, so that the group delivers no more than the limits allow."""
        outcomes: list[Any] = []
        total_count, total_bytes = self._limits.total_count, self._limits.total_bytes
        entry_count = size_bytes = 0
        for op in ops:
            if 0 < total_count <= entry_count or 0 < total_bytes <= size_bytes:
                break
            limits = get_request(op.operation).limits
            limits.total_count = total_count and total_count - entry_count
            limits.total_bytes = total_bytes and total_bytes - size_bytes
            try:
                entries = await self._engine.perform(replace(op, block_ms=None))
            except TidelogError as error:
                return [*outcomes, error]
            outcomes.append(entries)
            entry_count += len(entries)
            size_bytes += sum(map(_get_size_bytes, entries))
        return outcomes

    def _count_within_limits(self, entries: list[E]) -> int:
        max_count = min(self._limits.total_count or len(entries), len(entries))
        size_bytes = 0
        for index in range(max_count if self._limits.total_bytes else 0):
            size_bytes += _get_size_bytes(entries[index])
            if size_bytes >= self._limits.total_bytes:
                return index + 1
        return max_count


def _get_size_bytes(entry: Entry) -> int:
    return sum(map(len, entry.words))
