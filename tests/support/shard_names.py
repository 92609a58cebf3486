"""Finds stream names that belong to given shards."""

from itertools import count

import tidelog


def get_shard_id(shards, name):
    slot = tidelog.get_slot(name)
    return next(
        shard.shard_id
        for shard in shards
        if any(start <= slot < stop for start, stop in shard.slot_ranges)
    )


def find_stream_names(client, prefix, shard_ids):
    """Return a name for each of `shard_ids`. Their slots differ."""
    shards, names_by_slot = client.shards(), {}
    candidates = (f"{prefix}-{number}" for number in count())
    for shard_id in shard_ids:
        for name in candidates:
            slot = tidelog.get_slot(name)
            if slot not in names_by_slot and get_shard_id(shards, name) == shard_id:
                names_by_slot[slot] = name
                break
    return list(names_by_slot.values())
