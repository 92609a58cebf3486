"""Runs the bulk append of a partitioned stream."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice, repeat
from typing import Any

from tidelog._append import (
    MAX_BATCH_BYTES,
    MAX_BATCH_ENTRIES,
    MAX_BATCH_STRINGS,
    EntryBatch,
    decode_appended_ids,
)
from tidelog._engine import Engine
from tidelog._op import Op
from tidelog._partitions import get_partition_index
from tidelog._tasks import Task
from tidelog.entries import Fields, Value
from tidelog.errors import PartitionedAppendError, TidelogError, create_error
from tidelog.ids import EntryId
from tidelog.v1.streams_pb2 import AppendRequest, AppendResponse


class PartitionedAppend:
    """Sends one batch at a time, to all shards concurrently, and builds the next meanwhile.

    A batch starts only after the previous one has succeeded, so no key's entries have a gap.
    """

    def __init__(
        self,
        engine: Engine,
        templates: list[AppendRequest],
        timeout: float | None,
        on_progress: Callable[[int], object] | None,
    ) -> None:
        self._engine = engine
        self._templates = templates
        self._timeout = timeout
        self._on_progress = on_progress
        self._confirmed_ids: list[EntryId] = []
        self._in_flight: Task | None = None
        # For each entry of the batch that was last sent and is not confirmed, its ID or error.
        self._outcomes: list[Any] = []

    async def run(self, source: Iterator[tuple[Value, Fields]], batch_size: int) -> list[EntryId]:
        try:
            while await self._send_next_batch(source, batch_size):
                pass
        except Exception as error:
            message = f"stopped with {len(self._confirmed_ids)} entries confirmed: {error}"
            raise PartitionedAppendError(message, self._confirmed_ids, self._outcomes) from error
        finally:
            if self._in_flight is not None:
                self._in_flight.cancel()
        return self._confirmed_ids

    async def _send_next_batch(
        self, source: Iterator[tuple[Value, Fields]], batch_size: int
    ) -> bool:
        """Build a batch, wait for the previous one, and send it. Return False at end of input."""
        partition_indexes: list[int] = []
        try:
            ops = self._build_ops(
                islice(source, min(batch_size, MAX_BATCH_ENTRIES)), partition_indexes
            )
        except Exception as error:
            await self._wait_for_confirmation()
            error.add_note(
                f"At entry {len(self._confirmed_ids) + len(partition_indexes)} of the input."
            )
            raise
        await self._wait_for_confirmation()
        if ops:
            transport = self._engine.transport
            coroutine = self._send_batch(ops, partition_indexes)
            self._in_flight = transport.start_task(coroutine, "tidelog-append")
            await transport.sleep(0)
        return bool(ops)

    def _build_ops(
        self, items: Iterator[tuple[Value, Fields]], partition_indexes: list[int]
    ) -> dict[int, Op[Any]]:
        """Return an append for each partition. Add each entry's partition to the given list."""
        batches: dict[int, EntryBatch] = defaultdict(EntryBatch)
        partition_count = len(self._templates)
        size_bytes = string_count = 0
        for item in items:
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise TypeError(f"each item must be a (key, entry) pair, not {type(item).__name__}")
            partition_index = get_partition_index(item[0], partition_count)
            batch = batches[partition_index]
            size_bytes += batch.fill(iter((item[1],)), 1)
            string_count += 2 * batch.field_counts[-1]
            partition_indexes.append(partition_index)
            if size_bytes > MAX_BATCH_BYTES or string_count > MAX_BATCH_STRINGS:
                break
        return {
            index: Op(batch.build_operation(self._templates[index]), _decode_outcomes, None, True)
            for index, batch in batches.items()
        }

    async def _send_batch(self, ops: dict[int, Op[Any]], partition_indexes: list[int]) -> None:
        try:
            call = self._engine.create_batch_call(
                list(ops.values()), self._timeout, is_atomic=False
            )
            outcomes = await call.finish()
        except Exception as error:
            outcomes = [error] * len(ops)
        outcomes_by_partition = {
            index: repeat(outcome) if isinstance(outcome, Exception) else outcome
            for index, outcome in zip(ops, outcomes, strict=True)
        }
        self._outcomes = list(map(next, map(outcomes_by_partition.__getitem__, partition_indexes)))

    async def _wait_for_confirmation(self) -> None:
        if self._in_flight is None:
            return
        await self._in_flight.wait(None)
        self._in_flight = None
        for outcome in self._outcomes:
            if type(outcome) is not EntryId:
                raise outcome
        self._confirmed_ids += self._outcomes
        self._outcomes = []
        if self._on_progress is not None:
            self._on_progress(len(self._confirmed_ids))


def _decode_outcomes(responses: list[AppendResponse]) -> Iterator[EntryId | TidelogError]:
    """Return the ID or the rejection of each entry of one append."""
    outcomes: list[EntryId | TidelogError] = [*decode_appended_ids(responses)]
    refusal = responses[0].refusal
    for index in responses[0].refused:
        outcomes.insert(index, create_error(refusal.code, refusal.message))
    return iter(outcomes)
