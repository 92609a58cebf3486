"""The steps of a slot move that its source logs. `coordination/mover.py` has their order."""

from typing import Final

from msgspec.structs import replace

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import INTERNAL, LOGGED
from tidelog_node.commands.request import CommandSpec
from tidelog_node.keyspace.slots import SERVED
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.sharding.planner import build_moved_spans, find_outgoing_slots
from tidelog_node.sharding.records import ShardState, SlotExport, encode_record
from tidelog_node.sharding.spans import get_slot_ranges
from tidelog_node.sharding.store import merge_owners, schedule_purge
from tidelog_node.sharding.transfer.purger import SlotPurger
from tidelog_node.versions import VERSION_2

ATTEMPT_ENDED: Final = b"ERR this attempt to move slots has ended"


@command(
    "SLOTEXPORTBEGIN target count",
    "Begin to move up to `count` slots that the plan assigns to `target`. Return the move.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotexportbegin(context: Context, args: Arguments) -> bytes:
    target_id, max_slot_count = args.read_int(), args.read_int()
    state = context.shards.require_state()
    shard_map, slot_states = state.shard_map, context.keyspace.slots.states
    slots = find_outgoing_slots(shard_map, state.shard_id).get(target_id, [])
    slots = [slot for slot in slots if slot_states[slot] == SERVED][:max_slot_count]
    if state.slot_export is not None or not slots:
        raise CommandError(b"TRYAGAIN another move is in progress, or the plan has changed")
    # It follows log time, so that it exceeds the attempts of a removed shard with the same ID.
    attempt = max(state.last_attempt + 1, context.now_ms)
    spans = build_moved_spans(shard_map.owners, slots, target_id)
    slot_export = SlotExport(attempt, target_id, shard_map.shards[target_id].token, spans)
    context.shards.save(replace(state, last_attempt=attempt, slot_export=slot_export))
    return encode_record(slot_export)


@command(
    "SLOTRELEASE attempt",
    "Stop serving the slots of a move.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotrelease(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    slot_export = require_export(state, args.read_int())
    if not slot_export.is_released:
        context.shards.save(replace(state, slot_export=replace(slot_export, is_released=True)))
    return OK


@command(
    "SLOTEXPORTEND attempt adopted|aborted|unknown",
    "End a move, if this shard's log implies its outcome or the target has told it.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotexportend(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    slot_export = require_export(state, args.read_int())
    outcome = _infer_outcome(state, slot_export)
    if outcome == b"unknown":
        outcome = args.read_bytes()
    if outcome == b"unknown":
        raise CommandError(
            b"CLUSTERDOWN shard %d must say whether it has adopted the released slots, and does "
            b"not reply" % slot_export.target_id
        )
    slot_ranges = get_slot_ranges(slot_export.spans)
    if outcome == b"adopted":
        state = schedule_purge(merge_owners(state, slot_export.spans), slot_ranges)
    context.shards.save(replace(state, slot_export=None))
    if outcome == b"aborted" and slot_export.is_released:
        _create_purger(context).handle_reclaim(slot_ranges)
    return OK


@command(
    "SLOTPURGE",
    "Delete some keys of the slots that this shard has given away or failed to import.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_slotpurge(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    if state.purged_ranges:
        cursor = _create_purger(context).purge_step(state.purged_ranges, state.purge_cursor)
        purged_ranges = state.purged_ranges if cursor else []
        context.shards.save(replace(state, purged_ranges=purged_ranges, purge_cursor=cursor))
    return OK


def require_export(state: ShardState, attempt: int) -> SlotExport:
    if state.slot_export is None or state.slot_export.attempt != attempt:
        raise CommandError(ATTEMPT_ENDED)
    return state.slot_export


def _infer_outcome(state: ShardState, slot_export: SlotExport) -> bytes:
    """Return "adopted" or "aborted", or "unknown" if the source must ask the target."""
    if not slot_export.is_released:
        return b"aborted"
    first_span = slot_export.spans[0]
    for owner in state.shard_map.owners:
        if owner.start <= first_span.start < owner.stop and owner.epoch >= first_span.epoch:
            return b"adopted"
    # A shard reports all its claims before it leaves the map.
    entry = state.shard_map.shards.get(slot_export.target_id)
    return b"aborted" if entry is None or entry.token != slot_export.target_token else b"unknown"


def _create_purger(context: Context) -> SlotPurger:
    return SlotPurger(context.keyspace, context.streams)


SPECS: Final[list[CommandSpec]] = [
    execute_slotexportbegin,
    execute_slotrelease,
    execute_slotexportend,
    execute_slotpurge,
]
