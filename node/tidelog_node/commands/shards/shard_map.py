"""The commands that create a shard, and that change and copy the shard map."""

from typing import Final

from msgspec.structs import replace

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import INTERNAL, LOGGED
from tidelog_node.commands.request import CommandSpec
from tidelog_node.format_constants import MAX_REMOVED_SHARD_TOKENS
from tidelog_node.keyspace.slots import SLOT_COUNT
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import OK, CommandError, Status
from tidelog_node.sharding.planner import plan_targets
from tidelog_node.sharding.records import (
    ACTIVE,
    DRAINING,
    FIRST_SHARD_ID,
    STANDBY,
    ShardEntry,
    ShardMap,
    ShardReport,
    ShardState,
    SlotSpan,
    decode_record,
    encode_record,
)
from tidelog_node.sharding.spans import get_shard_ranges
from tidelog_node.sharding.store import merge_owners
from tidelog_node.versions import VERSION_2

_ID_IN_USE: Final = b"ERR the cluster has another shard %d; start empty nodes with another --shard"


@command("SHARDSTATE", "Return the shard's record.", "", INTERNAL, since=VERSION_2)
def execute_shardstate(context: Context, args: Arguments) -> bytes:
    return encode_record(context.shards.require_state())


@command(
    "SHARDINIT shard token", "Make this cluster a shard.", "", LOGGED | INTERNAL, since=VERSION_2
)
def execute_shardinit(context: Context, args: Arguments) -> Status:
    shard_id, token = args.read_int(), args.read_bytes().decode()
    if context.shards.state is not None:
        return OK
    for db in range(1 if shard_id == FIRST_SHARD_ID else 0, DATABASE_COUNT):
        _check_database_is_empty(context, db)
    if shard_id != FIRST_SHARD_ID:
        context.shards.save(ShardState(shard_id, token, ShardMap()))
        return OK
    for policy in context.streams.policies[0].list_sorted():
        policy.check_dead_letter_slot()
    spans = [SlotSpan(0, SLOT_COUNT, shard_id)]
    revision = context.now_ms
    shard_map = ShardMap(token, revision, {shard_id: ShardEntry(token, ACTIVE, [])}, spans, spans)
    context.shards.save(ShardState(shard_id, token, shard_map, revision))
    return OK


def _check_database_is_empty(context: Context, db: int) -> None:
    streams = context.streams
    if (
        context.keyspace.get_key_count(db)
        or streams.policies[db].list_sorted()
        or not streams.schedules[db].is_empty()
        or streams.recurring[db].get_count()
    ):
        reason = b"shards have only database 0" if db else b"only shard 1 can start with data"
        raise CommandError(
            b"ERR database %d has keys, policies or schedules, and %b; restart the nodes without "
            b"--shard, and delete them" % (db, reason)
        )


@command(
    "SHARDREPORT report",
    "Register a shard, or update its members and slots.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_shardreport(context: Context, args: Arguments) -> Status:
    report = decode_record(args.read_bytes(), ShardReport)
    state = _require_first_shard(context)
    if report.cluster_id not in ("", state.shard_map.cluster_id):
        raise CommandError(b"ERR shard 1 belongs to another cluster; check --join")
    if report.token in state.shard_map.removed_tokens:
        return OK
    entry = state.shard_map.shards.get(report.shard_id) or ShardEntry(report.token, STANDBY, [])
    if entry.token != report.token:
        raise CommandError(_ID_IN_USE % report.shard_id)
    state = merge_owners(state, report.owners)
    shard_map = _set_entry(state.shard_map, report.shard_id, replace(entry, members=report.members))
    # The merged claims cover every slot that it ever adopted, so no source needs to ask it again.
    if report.is_retired:
        shard_map = _remove_shard(shard_map, report.shard_id)
    context.shards.save(replace(state, shard_map=shard_map))
    return OK


@command(
    "SHARDPLAN action [shard ...]",
    "Add or remove shards, and divide the slots evenly.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_shardplan(context: Context, args: Arguments) -> Status:
    state = _require_first_shard(context)
    shard_map, action = state.shard_map, args.read_bytes()
    shard_ids = [int(text) for text in args.read_remaining()]
    if action == b"rebalance":
        shard_ids = [key for key, entry in shard_map.shards.items() if entry.state == STANDBY]
    for shard_id in dict.fromkeys(shard_ids):
        entry = shard_map.shards.get(shard_id)
        if entry is None:
            raise CommandError(
                b"NOSHARD shard %d is not in the cluster; a shard registers once its nodes run "
                b"with --shard %d and --join" % (shard_id, shard_id)
            )
        if action != b"remove":
            shard_map = _set_entry(shard_map, shard_id, replace(entry, state=ACTIVE))
        elif shard_id == FIRST_SHARD_ID:
            raise CommandError(b"ERR shard 1 holds the shard map and the users, so it must stay")
        elif entry.state == STANDBY:
            shard_map = _remove_shard(shard_map, shard_id)
        else:
            shard_map = _set_entry(shard_map, shard_id, replace(entry, state=DRAINING))
    if shard_map != state.shard_map:
        shard_map = replace(shard_map, targets=plan_targets(shard_map))
        context.shards.save(replace(state, shard_map=shard_map))
    return OK


@command(
    "SHARDCOPYMAP sync-count map",
    "Store a copy of shard 1's map. Return 0 if another update came first.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_shardcopymap(context: Context, args: Arguments) -> int:
    state = context.shards.require_state()
    if args.read_int() != state.sync_count:
        return 0
    original = decode_record(args.read_bytes(), ShardMap)
    entry = original.shards.get(state.shard_id)
    if entry is not None and entry.token != state.token:
        raise CommandError(_ID_IN_USE % state.shard_id)
    state = merge_owners(state, original.owners)
    shard_map = replace(original, owners=state.shard_map.owners)
    context.shards.save(replace(state, shard_map=shard_map, sync_count=state.sync_count + 1))
    return 1


@command("SHARDRETIRE", "Stop importing slots, if drained.", "", LOGGED | INTERNAL, since=VERSION_2)
def execute_shardretire(context: Context, args: Arguments) -> Status:
    state = context.shards.require_state()
    if is_drained(state):
        context.shards.save(replace(state, is_retired=True))
    return OK


def is_drained(state: ShardState) -> bool:
    """Return True if the shard is being removed, and has no slots and no move."""
    entry = state.shard_map.shards.get(state.shard_id)
    return (
        entry is not None
        and entry.state == DRAINING
        and state.slot_export is None
        and state.slot_import is None
        and not get_shard_ranges(state.shard_map.owners, state.shard_id)
    )


def _require_first_shard(context: Context) -> ShardState:
    state = context.shards.require_state()
    if state.shard_id != FIRST_SHARD_ID:
        raise CommandError(b"ERR this is shard %d, not shard 1; check --join" % state.shard_id)
    return state


def _set_entry(shard_map: ShardMap, shard_id: int, entry: ShardEntry) -> ShardMap:
    return replace(shard_map, shards=shard_map.shards | {shard_id: entry})


def _remove_shard(shard_map: ShardMap, shard_id: int) -> ShardMap:
    shards = dict(shard_map.shards)
    tokens = [*shard_map.removed_tokens, shards.pop(shard_id).token]
    shard_map = replace(shard_map, shards=shards, removed_tokens=tokens[-MAX_REMOVED_SHARD_TOKENS:])
    # `shards add` may have assigned it slots again just as it retired.
    if get_shard_ranges(shard_map.targets, shard_id):
        return replace(shard_map, targets=plan_targets(shard_map))
    return shard_map


SPECS: Final[list[CommandSpec]] = [
    execute_shardstate,
    execute_shardinit,
    execute_shardreport,
    execute_shardplan,
    execute_shardcopymap,
    execute_shardretire,
]
