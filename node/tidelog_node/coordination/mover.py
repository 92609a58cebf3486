"""Moves slots from this shard to another. It runs on the source's leader.

    source                             target
    SLOTEXPORTBEGIN
                                       SLOTIMPORTBEGIN
    reads records, then changes        SLOTIMPORTBATCH ...
                                       SLOTPREPARE        it holds the slots' commands
    SLOTRELEASE    it redirects them
    reads the last changes             SLOTIMPORTBATCH ...
                                       SLOTADOPT          it serves the slots
                                       SLOTIMPORTEND      it tells the outcome, which is then final
    SLOTEXPORTEND  it purges the keys, or serves them again

Every step names its attempt, and has no effect once that has ended. So a step may be repeated, and
a deposed leader is harmless. After any failure the last two steps run, and a new attempt begins.
"""

from typing import Final

import structlog

from tidelog_node.cluster.host import Host
from tidelog_node.commands.context import Context
from tidelog_node.commands.request import LOCAL_SPEC, Request
from tidelog_node.commands.shards.slot_export import ATTEMPT_ENDED, require_export
from tidelog_node.coordination.calls import ShardCaller
from tidelog_node.coordination.links import ShardLinks
from tidelog_node.coordination.tasks import sleep
from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.slots import count_slots
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.raft.core import Raft
from tidelog_node.sharding.planner import find_outgoing_slots
from tidelog_node.sharding.records import ShardState, SlotExport, decode_record, encode_record
from tidelog_node.sharding.spans import get_slot_ranges
from tidelog_node.sharding.transfer.exporter import SlotExporter

# Each move scans all keys, as there is no index by slot. But the more slots it has, the more
# changes it must keep up with.
_MAX_SLOTS_PER_MOVE: Final = 1024
# One batch is in flight, so it must exceed what clients write to the slots in one round trip.
_BATCH_BYTES: Final = 4 * MIB
_RETRY_TIMEOUT_MS: Final = 10_000
_RETRY_INTERVAL_MS: Final = 50
# The target aborts an import that has been idle for much longer than this.
KEEPALIVE_INTERVAL_MS: Final = 3000
_TRANSIENT_ERRORS: Final = (b"CLUSTERDOWN", b"NOQUORUM", b"UNCERTAIN", b"TRYAGAIN")


class _BatchReader(Request):
    """A local read, which gives the exporter the state between two commands."""

    def __init__(self, move: SlotExport, batch_bytes: int) -> None:
        super().__init__(LOCAL_SPEC, 0, [])
        self.exporter: SlotExporter | None = None
        # The source's log time and clock offset, as of the last batch.
        self.clock_args = (0, 0)
        self._move = move
        self._batch_bytes = batch_bytes
        self._keyspace: Keyspace | None = None

    def execute(self, context: Context) -> Reply:
        require_export(context.shards.require_state(), self._move.attempt)
        self.clock_args = (context.now_ms, context.clock.offset_ms)
        if self.exporter is None:
            self._keyspace = context.keyspace
            slot_ranges = get_slot_ranges(self._move.spans)
            self.exporter = SlotExporter(context.keyspace, context.streams, slot_ranges)
            return b""
        if self._keyspace is not context.keyspace:  # A snapshot has replaced the state.
            raise CommandError(ATTEMPT_ENDED)
        return self.exporter.read_batch(self._batch_bytes)


class SlotMover:
    """Carries out this shard's part of the plan, one move at a time."""

    def __init__(self, host: Host, raft: Raft, links: ShardLinks, caller: ShardCaller) -> None:
        # The simulation changes these.
        self.max_slots_per_move = _MAX_SLOTS_PER_MOVE
        self.batch_bytes = _BATCH_BYTES
        self._host = host
        self._raft = raft
        self._links = links
        self._caller = caller
        self._last_target_id = 0

    async def run_next_move(self, state: ShardState) -> bool:
        """End any interrupted move, and make one. Return False if there is nothing to do."""
        if state.slot_export is not None:
            await self._end_move(state.shard_id, state.slot_export)
            state = await self._caller.read_state(state.shard_id)
        target_ids = sorted(find_outgoing_slots(state.shard_map, state.shard_id))
        if not target_ids:
            return False
        # Targets take turns, so that one that is down or busy does not stop the others.
        later_ids = [target_id for target_id in target_ids if target_id > self._last_target_id]
        target_id = self._last_target_id = (later_ids or target_ids)[0]
        if not any(status.is_available for status, _ in self._links.list_nodes(target_id)):
            raise CommandError(b"CLUSTERDOWN shard %d is unreachable or has no quorum" % target_id)
        record = await self._caller.call_for_bytes(
            state.shard_id, b"slotexportbegin", target_id, self.max_slots_per_move
        )
        move = decode_record(record, SlotExport)
        reader = _BatchReader(move, self.batch_bytes)
        failure: CommandError | None = None
        try:
            await self._transfer_slots(state.shard_id, move, reader)
        except CommandError as error:
            failure = error
        if reader.exporter is not None:
            reader.exporter.close()
        await self._end_move(state.shard_id, move)
        if failure is not None:
            raise failure
        return True

    async def _transfer_slots(self, source_id: int, move: SlotExport, reader: _BatchReader) -> None:
        caller, target_id, attempt = self._caller, move.target_id, move.attempt
        await caller.execute(reader)
        await caller.call(
            target_id, b"slotimportbegin", source_id, encode_record(move), *reader.clock_args
        )
        batch_count = await self._send_batches(source_id, move, reader, 0, False)
        await self._call_with_retries(target_id, b"slotprepare", source_id, attempt)
        released_at_ms = self._host.read_monotonic_ms()
        await caller.call(source_id, b"slotrelease", attempt)
        await self._send_batches(source_id, move, reader, batch_count, True)
        await self._call_with_retries(
            target_id, b"slotadopt", source_id, attempt, *reader.clock_args
        )
        structlog.get_logger().info(
            "moved slots",
            target_shard_id=target_id,
            slot_count=count_slots(get_slot_ranges(move.spans)),
            pause_ms=self._host.read_monotonic_ms() - released_at_ms,
        )

    async def _send_batches(
        self, source_id: int, move: SlotExport, reader: _BatchReader, index: int, is_final: bool
    ) -> int:
        """Send batches from `index` until few changes remain, or none. Return the next index."""
        sent_at_ms = self._host.read_monotonic_ms()
        while True:
            batch = await self._caller.execute(reader)
            assert isinstance(batch, bytes) and reader.exporter is not None
            if batch or self._host.read_monotonic_ms() - sent_at_ms >= KEEPALIVE_INTERVAL_MS:
                await self._call_with_retries(
                    move.target_id, b"slotimportbatch", source_id, move.attempt, index, batch
                )
                index += 1
                sent_at_ms = self._host.read_monotonic_ms()
            if reader.exporter.is_caught_up if is_final else reader.exporter.is_nearly_caught_up:
                return index
            if not (is_final or self._raft.is_leader):
                raise CommandError(ATTEMPT_ENDED)

    async def _end_move(self, source_id: int, move: SlotExport) -> None:
        caller = self._caller
        try:
            outcome = await caller.call_for_bytes(
                move.target_id, b"slotimportend", source_id, move.attempt
            )
        except CommandError:
            outcome = b"unknown"
        await caller.call(source_id, b"slotexportend", move.attempt, outcome)

    async def _call_with_retries(self, shard_id: int, *args: bytes | int) -> None:
        deadline_ms = self._host.read_monotonic_ms() + _RETRY_TIMEOUT_MS
        while True:
            try:
                await self._caller.call(shard_id, *args)
                return
            except CommandError as error:
                is_transient = error.text.startswith(_TRANSIENT_ERRORS)
                if not is_transient or self._host.read_monotonic_ms() >= deadline_ms:
                    raise
            await sleep(self._host, _RETRY_INTERVAL_MS)
