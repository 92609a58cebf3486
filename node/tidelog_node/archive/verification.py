"""Verifies every object that a restore could need."""

from collections.abc import AsyncIterator

from tidelog_node.archive.catalog import GroupCatalog, load_catalogs
from tidelog_node.archive.errors import ArchiveError, MissingObjectError
from tidelog_node.archive.object_store import ObjectStore
from tidelog_node.archive.objects import SnapshotKey
from tidelog_node.errors import CorruptionError
from tidelog_node.sharding.records import FIRST_SHARD_ID


class ArchiveReport:
    """The findings of `verify_archive`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.damage: list[CorruptionError] = []
        # Why some moments cannot be restored, although nothing is damaged.
        self.omissions: list[ArchiveError] = []


async def verify_archive(store: ObjectStore) -> ArchiveReport:
    report = ArchiveReport()
    catalogs, report.damage = await load_catalogs(store)
    shards = {(item.head.sharded_cluster_id, item.head.shard_token) for item in catalogs}
    for catalog in catalogs:
        await _verify_group(catalog, report)
        head = catalog.head
        for shard_id, token in head.active_shards.items():
            if head.shard_id == FIRST_SHARD_ID and (head.sharded_cluster_id, token) not in shards:
                report.omissions.append(build_missing_shard_error(shard_id))
    return report


def build_missing_shard_error(shard_id: int) -> ArchiveError:
    return ArchiveError(f"shard {shard_id} is not in the archive; give its nodes --archive too")


async def _verify_group(catalog: GroupCatalog, report: ArchiveReport) -> None:
    group, head = catalog.group, catalog.head
    chains = await catalog.list_chains()
    ranges = catalog.describe_ranges(chains)
    report.lines.append(f"{ranges[0].upper()}{ranges[1:]}.")
    for gap in head.gaps:
        report.lines.append(
            f"  It has a gap after {catalog.format_log_time(gap.last_ms)}: the log entries "
            f"{gap.last_index + 1} to {gap.resume_index} were not uploaded."
        )
    if catalog.head_error is not None:
        report.damage.append(catalog.head_error)
    if not chains or (chains[-1].end_ms < head.log_ms and not chains[-1].is_broken):
        report.omissions.append(
            ArchiveError(f"{catalog.describe()} lacks a snapshot for its latest log")
        )
    if head.gaps:
        report.omissions.append(
            ArchiveError(
                f"{catalog.describe()} cannot be restored to a time in a gap; "
                "raise --log-keep-bytes, so that the nodes keep the log through a longer outage"
            )
        )
    for snapshot in catalog.snapshots:
        await _read_all(catalog, snapshot, group.read_snapshot(snapshot), report)
    for chain in chains:
        await _read_all(catalog, chain.snapshot, group.read_segments(chain.segments), report)
        if chain.is_broken and chain.snapshot in await group.list_snapshots():
            report.damage.append(catalog.build_missing_log_error(chain))


async def _read_all(
    catalog: GroupCatalog,
    snapshot: SnapshotKey,
    objects: AsyncIterator[object],
    report: ArchiveReport,
) -> None:
    """Read `objects`, which belong to `snapshot`. The leader may prune them meanwhile."""
    try:
        async for _ in objects:
            pass
    except MissingObjectError as error:
        if snapshot in await catalog.group.list_snapshots():
            report.damage.append(error)
    except CorruptionError as error:
        report.damage.append(error)
