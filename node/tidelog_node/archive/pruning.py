"""Deletes the objects that no restore within the retention window needs."""

from typing import Final

from tidelog_node.archive.group_objects import GroupObjects
from tidelog_node.archive.objects import (
    HEADS,
    LOG,
    PARTS,
    SNAPSHOTS,
    ArchiveHead,
    SnapshotKey,
    parse_name,
)
from tidelog_node.archive.timeline import Timeline

# A deposed leader may still complete its snapshot, so its parts are kept this long.
_ABANDONED_UPLOAD_MS: Final = 3_600_000


def find_oldest_needed(
    snapshots: dict[SnapshotKey, int], head: ArchiveHead, store_now_ms: int, retention_ms: int
) -> SnapshotKey:
    """Return the last snapshot from before the window, or else the first.

    The cluster's clock and the store's must agree that it is that old, so that one clock that
    jumps ahead deletes nothing. `snapshots` has the modification times, oldest snapshot first.
    """
    timeline = Timeline(head.corrections)
    window_start_ms = timeline.to_unix_ms(head.log_ms) - retention_ms
    return max(
        (
            key
            for key, modified_ms in snapshots.items()
            if timeline.to_unix_ms(key.log_ms) <= window_start_ms
            and modified_ms <= store_now_ms - retention_ms
        ),
        default=min(snapshots, default=SnapshotKey(0, 0, 0)),
    )


async def prune_archive(
    group: GroupObjects,
    oldest: SnapshotKey,
    term: int,
    store_now_ms: int,
    pending_key: SnapshotKey | None,
) -> None:
    """Delete what precedes the snapshot `oldest`, and what earlier attempts and leaders left.

    `pending_key` is a snapshot whose manifest may still appear, so its parts are kept.
    """
    store = group.store
    snapshots = await group.list_snapshots()
    # Manifests go first, so that an interruption leaves no snapshot without its parts or its log.
    await store.delete([group.format_name(SNAPSHOTS, key) for key in snapshots if key < oldest])

    parts = [
        (SnapshotKey(*fields), part)
        for part in await store.list_objects(f"{group.cluster_id}/{PARTS}")
        if (fields := parse_name(part.name, len(SnapshotKey._fields)))
    ]
    kept_keys = {pending_key, *(key for key in snapshots if key >= oldest)} | {
        key
        for key, part in parts
        if key >= oldest
        and key.term != term
        and part.modified_ms > store_now_ms - _ABANDONED_UPLOAD_MS
    }
    await store.delete([part.name for key, part in parts if key not in kept_keys])

    segments = [key for key in await group.list_segments() if key.last_index <= oldest.log_index]
    await store.delete([group.format_name(LOG, key) for key in segments])
    old_terms = [old_term for old_term in await group.list_heads() if old_term < term]
    await store.delete([group.format_name(HEADS, (old_term,)) for old_term in old_terms])
