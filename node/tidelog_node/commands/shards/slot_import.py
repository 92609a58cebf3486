"""The steps of a slot move that its target logs. The target alone decides the outcome."""

from typing import Final

from msgspec.structs import replace

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, INTERNAL, LOGGED
from tidelog_node.commands.request import CommandSpec
from tidelog_node.commands.shards.slot_export import ATTEMPT_ENDED
from tidelog_node.format_constants import MAX_SHARD_CLOCK_DIFFERENCE_MS
from tidelog_node.keyspace.slots import FOREIGN, SLOT_COUNT, list_slots
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.sharding.records import (
    MoveOutcome,
    ShardState,
    SlotExport,
    SlotImport,
    decode_record,
)
from tidelog_node.sharding.spans import get_slot_ranges
from tidelog_node.sharding.store import merge_owners, schedule_purge
from tidelog_node.sharding.transfer.importer import SlotImporter
from tidelog_node.versions import VERSION_2

_NO_OUTCOME: Final = MoveOutcome(0, False)


@command(
    "SLOTIMPORTBEGIN source move log-ms offset-ms",
    "Begin to receive the slots of a move.",
    "",
    LOGGED | INTERNAL | DENY_OOM,
    since=VERSION_2,
)
def execute_slotimportbegin(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    source_id, move = args.read_int(), decode_record(args.read_bytes(), SlotExport)
    if move.attempt <= state.import_outcomes.get(source_id, _NO_OUTCOME).attempt:
        raise CommandError(ATTEMPT_ENDED)
    current = state.slot_import
    if current is not None and current.source_id == source_id:
        if current.attempt == move.attempt:
            return OK
        if current.attempt < move.attempt:
            abort_import(context)
    entry = state.shard_map.shards.get(state.shard_id)
    if state.is_retired or entry is None or not entry.token == state.token == move.target_token:
        raise CommandError(b"TRYAGAIN shard %d has not joined the cluster" % state.shard_id)
    slot_ranges, slot_states = get_slot_ranges(move.spans), context.keyspace.slots.states
    if current is not None or any(slot_states[slot] != FOREIGN for slot in list_slots(slot_ranges)):
        raise CommandError(b"TRYAGAIN shard %d is busy with another move" % state.shard_id)
    _align_clock(context, args.read_int(), args.read_int())
    slot_import = SlotImport(source_id, move.attempt, move.spans)
    context.shards.save(replace(state, slot_import=slot_import))
    _create_importer(context).begin(slot_ranges)
    return OK


@command(
    "SLOTIMPORTBATCH source attempt index batch",
    "Store one batch of a move's records.",
    "",
    LOGGED | INTERNAL | DENY_OOM,
    since=VERSION_2,
)
def execute_slotimportbatch(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    slot_import = _require_import(state, args.read_int(), args.read_int())
    # The source sends a batch only after the previous one has succeeded. Any other is a duplicate.
    if args.read_int() == slot_import.batch_count:
        _create_importer(context).apply_batch(args.read_bytes())
        slot_import = replace(slot_import, batch_count=slot_import.batch_count + 1)
        context.shards.save(replace(state, slot_import=slot_import))
    return OK


@command(
    "SLOTPREPARE source attempt",
    "Hold the commands for a move's slots, as the source is about to release them.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotprepare(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    slot_import = _require_import(state, args.read_int(), args.read_int())
    context.shards.save(replace(state, slot_import=replace(slot_import, is_prepared=True)))
    return OK


@command(
    "SLOTADOPT source attempt log-ms offset-ms",
    "Serve the slots of a move.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotadopt(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    slot_import = _require_import(state, args.read_int(), args.read_int())
    log_ms = args.read_int()
    # A time in the past shows only that this step was delayed, for example by an election.
    _check_clock(context, max(log_ms, context.now_ms), args.read_int())
    # A key that had expired on the source must not return.
    context.execution.advance_log_time(log_ms)
    state = _end_import(state, slot_import.source_id, MoveOutcome(slot_import.attempt, True))
    context.shards.save(merge_owners(state, slot_import.spans))
    _create_importer(context).adopt()
    return OK


@command(
    "SLOTIMPORTEND source attempt",
    "Return the outcome of a move. One that has none yet is aborted, and can never be adopted.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotimportend(context: Context, args: Arguments) -> bytes:
    source_id, attempt = args.read_int(), args.read_int()
    current = context.shards.require_state().slot_import
    if current is not None and current.source_id == source_id and current.attempt <= attempt:
        abort_import(context)
    state = context.shards.require_state()
    outcome = state.import_outcomes.get(source_id, _NO_OUTCOME)
    if attempt < outcome.attempt:
        raise CommandError(ATTEMPT_ENDED)
    if attempt > outcome.attempt:
        outcome = MoveOutcome(attempt, False)
        outcomes = state.import_outcomes | {source_id: outcome}
        context.shards.save(replace(state, import_outcomes=outcomes))
    return b"adopted" if outcome.is_adopted else b"aborted"


def abort_import(context: Context) -> None:
    """Abort the import that is in progress, if there is one."""
    state = context.shards.state
    if state is not None and state.slot_import is not None:
        slot_import = state.slot_import
        state = _end_import(state, slot_import.source_id, MoveOutcome(slot_import.attempt, False))
        context.shards.save(schedule_purge(state, get_slot_ranges(slot_import.spans)))
        _create_importer(context).discard()


def _require_import(state: ShardState, source_id: int, attempt: int) -> SlotImport:
    slot_import = state.slot_import
    if slot_import is None or (slot_import.source_id, slot_import.attempt) != (source_id, attempt):
        raise CommandError(ATTEMPT_ENDED)
    return slot_import


def _end_import(state: ShardState, source_id: int, outcome: MoveOutcome) -> ShardState:
    outcomes = state.import_outcomes | {source_id: outcome}
    return replace(state, slot_import=None, import_outcomes=outcomes)


def _align_clock(context: Context, log_ms: int, offset_ms: int) -> None:
    """Records hold log times, so an empty shard takes over the source's clock corrections."""
    clock = context.clock
    is_empty = context.keyspace.slots.states.count(FOREIGN) == SLOT_COUNT
    if is_empty and offset_ms > clock.offset_ms + MAX_SHARD_CLOCK_DIFFERENCE_MS:
        context.execution.advance_log_time(context.now_ms + offset_ms - clock.offset_ms)
        clock.set_offset(offset_ms, context.now_ms)
    _check_clock(context, log_ms, offset_ms)


def _check_clock(context: Context, log_ms: int, offset_ms: int) -> None:
    correction_ms = abs(offset_ms - context.clock.offset_ms)
    if correction_ms > MAX_SHARD_CLOCK_DIFFERENCE_MS:
        raise CommandError(
            b"ERR the clock corrections of the two shards differ by %d ms, and a move allows %d; "
            b"only an empty shard can receive these slots"
            % (correction_ms, MAX_SHARD_CLOCK_DIFFERENCE_MS)
        )
    difference_ms = abs(log_ms - context.now_ms)
    if difference_ms > MAX_SHARD_CLOCK_DIFFERENCE_MS:
        raise CommandError(
            b"ERR the clocks of the two shards differ by %d ms, and a move allows %d; synchronize "
            b"the machines' clocks" % (difference_ms, MAX_SHARD_CLOCK_DIFFERENCE_MS)
        )


def _create_importer(context: Context) -> SlotImporter:
    return SlotImporter(context.keyspace, context.streams)


SPECS: Final[list[CommandSpec]] = [
    execute_slotimportbegin,
    execute_slotimportbatch,
    execute_slotprepare,
    execute_slotadopt,
    execute_slotimportend,
]
