"""Brings the replays of all shards to a state in which each slot has exactly one owner.

Shards stamp entries with their own clocks, so at one time a shard can know of a step that another
has not yet logged: the source of a move has purged slots that the target has not adopted, or the
target has adopted slots that the source still serves. That step really happened earlier, so the
shard that is behind replays up to it. A move that is then still undecided is rolled back.
"""

from collections.abc import Awaitable, Callable
from functools import reduce

from msgspec.structs import replace

from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.replay import GroupReplay
from tidelog_node.sharding.records import FIRST_SHARD_ID, STANDBY, ShardState, SlotSpan
from tidelog_node.sharding.spans import (
    get_shard_ranges,
    get_slot_ranges,
    merge_spans,
    subtract_ranges,
)
from tidelog_node.sharding.transfer.purger import SlotPurger


async def align_shards(
    first: GroupReplay, restore_shard: Callable[[int, str], Awaitable[GroupReplay]]
) -> dict[int, GroupReplay]:
    """Return the replay of each shard, by ID. `restore_shard` takes a shard's ID and token."""
    assert first.shard_state is not None
    replays_by_token = {first.shard_state.token: first}
    while True:
        replays = {}
        for shard_id, entry in sorted(first.shard_state.shard_map.shards.items()):
            if entry.state != STANDBY:
                if entry.token not in replays_by_token:
                    replays_by_token[entry.token] = await restore_shard(shard_id, entry.token)
                replays[shard_id] = replays_by_token[entry.token]
        states = [replay.shard_state for replay in replays.values() if replay.shard_state]
        owners = reduce(merge_spans, [state.shard_map.owners for state in states])
        revision = max(state.shard_map.revision for state in states)
        behind_ids = [
            shard_id
            for shard_id, replay in replays.items()
            if _is_behind(replay.shard_state, owners, revision)
        ]
        if not behind_ids:
            break
        if not await replays[behind_ids[0]].advance_to_shard_change():
            raise ArchiveError(
                f"the archive of shard {behind_ids[0]} ends during a move of slots that another "
                "shard has completed; choose an earlier --until"
            )
    for replay in replays.values():
        _roll_back_undecided_move(replay, owners)
    return replays


def _is_behind(state: ShardState | None, owners: list[SlotSpan], map_revision: int) -> bool:
    """`owners` and `map_revision` are the newest that any shard knows."""
    if state is None:
        return True
    if state.shard_id == FIRST_SHARD_ID and state.shard_map.revision < map_revision:
        return True
    known_owners = state.shard_map.owners
    own_spans = [span for span in owners if span.shard_id == state.shard_id]
    if merge_spans(known_owners, own_spans) != known_owners:
        return True
    served_ranges = get_shard_ranges(known_owners, state.shard_id)
    if state.slot_export is not None and state.slot_export.is_released:
        served_ranges = subtract_ranges(served_ranges, get_slot_ranges(state.slot_export.spans))
    return bool(subtract_ranges(served_ranges, get_slot_ranges(own_spans)))


def _roll_back_undecided_move(replay: GroupReplay, owners: list[SlotSpan]) -> None:
    """Serve released slots again if no shard has adopted them. The source still has their keys."""
    context, state = replay.machine.context, replay.shard_state
    if state is None or state.slot_export is None or not state.slot_export.is_released:
        return
    slot_ranges = get_slot_ranges(state.slot_export.spans)
    if not subtract_ranges(slot_ranges, get_shard_ranges(owners, state.shard_id)):
        context.shards.save(replace(state, slot_export=None))
        SlotPurger(context.keyspace, context.streams).handle_reclaim(slot_ranges)
