"""Decides which shard should own each slot, and which slots a shard moves next."""

from tidelog_node.keyspace.slots import SLOT_COUNT
from tidelog_node.sharding.records import ACTIVE, NO_SHARD_ID, ShardMap, SlotSpan
from tidelog_node.sharding.spans import build_spans, expand_spans


def plan_targets(shard_map: ShardMap) -> list[SlotSpan]:
    """Divide the slots evenly among the active shards, and move as few as possible."""
    slots_by_shard: dict[int, list[int]] = {
        shard_id: []
        for shard_id in sorted(shard_map.shards)
        if shard_map.shards[shard_id].state == ACTIVE
    }
    free_slots: list[int] = []
    for span in shard_map.owners:
        slots_by_shard.get(span.shard_id, free_slots).extend(range(span.start, span.stop))
    base_quota, remainder = divmod(SLOT_COUNT, len(slots_by_shard))
    # The shards that have the most slots keep the remainder.
    ranking = sorted([(-len(slots), shard_id) for shard_id, slots in slots_by_shard.items()])
    quotas = {pair[1]: base_quota + int(rank < remainder) for rank, pair in enumerate(ranking)}
    for shard_id, slots in slots_by_shard.items():
        free_slots += slots[quotas[shard_id] :]
        del slots[quotas[shard_id] :]
    free_slots.sort(reverse=True)
    claims = expand_spans([])
    for shard_id, slots in slots_by_shard.items():
        while len(slots) < quotas[shard_id]:
            slots.append(free_slots.pop())
        for slot in slots:
            claims[slot] = (shard_id, 0)
    return build_spans(claims)


def find_outgoing_slots(shard_map: ShardMap, shard_id: int) -> dict[int, list[int]]:
    """Return the slots that `shard_id` has yet to give away, by the ID of their target."""
    slots_by_target: dict[int, list[int]] = {}
    owned_spans = [span for span in shard_map.owners if span.shard_id == shard_id]
    for target in shard_map.targets:
        if target.shard_id != shard_id:
            for owned in owned_spans:
                slots = range(max(owned.start, target.start), min(owned.stop, target.stop))
                if slots:
                    slots_by_target.setdefault(target.shard_id, []).extend(slots)
    return slots_by_target


def build_moved_spans(owners: list[SlotSpan], slots: list[int], target_id: int) -> list[SlotSpan]:
    """Return the claims that `slots` have once they have moved to `target_id`."""
    old_claims = expand_spans(owners)
    claims = [(NO_SHARD_ID, -1)] * SLOT_COUNT
    for slot in slots:
        claims[slot] = (target_id, old_claims[slot][1] + 1)
    return build_spans(claims)
