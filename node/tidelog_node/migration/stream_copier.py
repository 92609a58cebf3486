"""Brings the copy of one stream up to date, and verifies it.

The source is live, so the copy targets the metadata that was read first. Its last ID bounds the
entries to copy, and no group's position can be beyond it.
"""

from collections.abc import Callable, Sequence

from tidelog_node.limits import MAX_ARGUMENTS, MAX_ENTRY_BYTES, MIB
from tidelog_node.migration.connection import KeyRejectedError, RedisCommand, RedisConnection
from tidelog_node.migration.key_reader import (
    PAGE_BYTES,
    PAGE_ROWS,
    KeyChangedError,
    convert_expiry_to_ttl_ms,
    estimate_size_bytes,
    read_clock_ms,
)
from tidelog_node.migration.key_writer import ChangeExecutor, Origin, StreamWriter
from tidelog_node.migration.results import CopyStats, ImportOutcome
from tidelog_node.migration.stream_reader import GroupDigest, RawEntry, StreamMetadata, StreamReader
from tidelog_node.protocol.entry_id import format_id
from tidelog_node.streams.producers import DEFAULT_DURATION_S

# The command name, the key and the ID precede the fields.
_MAX_FIELD_ARGUMENTS = MAX_ARGUMENTS - 3


def _convert_timestamp_to_idle_ms(timestamp_ms: int | None) -> int:
    return -1 if timestamp_ms is None else read_clock_ms() - timestamp_ms


class StreamCopier:
    """Copies one stream. `on_progress` gets each page's entry count, and may raise to abort.

    With `quick`, entries from an earlier run are compared only if the lengths differ.
    """

    def __init__(
        self,
        source: RedisConnection,
        executor: ChangeExecutor,
        key: bytes,
        origin: Origin,
        on_progress: Callable[[int], None],
        quick: bool,
    ) -> None:
        self.stats = CopyStats()
        self._quick = quick
        self._key = key
        self._source = StreamReader(source, key)
        self._target = StreamReader(executor.target.bind_key(key), key)
        self._writer = StreamWriter(executor, key, origin)
        self._on_progress = on_progress

    async def run(self) -> ImportOutcome:
        """Copy and verify the stream."""
        try:
            metadata = await self._source.read_metadata()
            if not await self._writer.has_copy_of_type("stream"):
                await self._copy_entries(metadata)
            elif not await self._catch_up(metadata):
                await self._writer.delete()
                await self._copy_entries(metadata)
            target_metadata = await self._target.read_metadata()
            is_complete = (
                not metadata.groups
                and not metadata.has_expiry
                and target_metadata.is_copy_of(metadata)
            )
            digest = (
                GroupDigest()
                if is_complete
                else await self._copy_metadata_and_groups(metadata, target_metadata)
            )
            if await self._has_source_changed(metadata, digest):
                return ImportOutcome.BEHIND
            if not is_complete:
                await self._verify_copy(metadata, digest)
        except KeyChangedError:
            return ImportOutcome.BEHIND
        self.stats.verified_length = metadata.length
        return ImportOutcome.IDENTICAL

    async def _has_source_changed(self, metadata: StreamMetadata, digest: GroupDigest) -> bool:
        if await self._source.read_metadata() != metadata:
            return True
        return not (await self._source.compute_group_digest(metadata)).matches(digest)

    async def _copy_entries(self, metadata: StreamMetadata) -> None:
        if not await self._append_entries(0, metadata.last_id):
            # An empty stream still needs its marker, which creates the key.
            await self._writer.write([])
        if not await self._reconcile_entries(0, metadata.last_id):
            await self._raise_mismatch(metadata, "entries")

    async def _catch_up(self, metadata: StreamMetadata) -> bool:
        """Update an existing copy. Return False if appends and deletes cannot make it match."""
        target_metadata = await self._target.read_metadata()
        if target_metadata.last_id > metadata.last_id:
            return False
        if target_metadata.length and (
            target_metadata.first_id < metadata.first_id or metadata.length == 0
        ):
            trim_args = (
                ("MINID", format_id(metadata.first_id)) if metadata.length else ("MAXLEN", 0)
            )
            await self._writer.write([("XTRIM", self._key, *trim_args)])
        if target_metadata.has_expiry and not target_metadata.has_same_expiry(metadata):
            await self._writer.write([("PERSIST", self._key)])
        last_copied_id = await self._target.read_last_entry_id()
        await self._append_entries(target_metadata.last_id + 1, metadata.last_id)
        can_skip_copied = (
            self._quick and (await self._target.read_metadata()).length == metadata.length
        )
        return await self._reconcile_entries(
            last_copied_id if can_skip_copied else 0, metadata.last_id
        )

    async def _append_entries(self, first_id: int, last_id: int) -> bool:
        """Copy the entries from `first_id` to `last_id`. Return True if there were any."""
        initial_count = self.stats.entries_copied
        async for page in self._source.read_pages(first_id, last_id):
            batch: list[RedisCommand] = []
            batch_bytes = 0
            for entry_id, fields in page:
                entry_bytes = estimate_size_bytes(fields)
                if entry_bytes > PAGE_BYTES:
                    _check_entry_size((entry_id, fields))
                if batch and batch_bytes + entry_bytes > PAGE_BYTES:
                    await self._writer.write(batch)
                    batch, batch_bytes = [], 0
                batch.append((b"XADD", self._key, format_id(entry_id), *fields))
                batch_bytes += entry_bytes + len(self._key)
            await self._writer.write(batch)
            self.stats.entries_copied += len(page)
            self._on_progress(len(page))
        return self.stats.entries_copied > initial_count

    async def _reconcile_entries(self, first_id: int, last_id: int) -> bool:
        """Compare the entries, and delete those not in the source. Return False on a mismatch."""
        source_entries = self._source.read_entries(first_id, last_id)
        source_entry = await anext(source_entries, None)
        async for page in self._target.read_pages(first_id, last_id):
            deleted_ids: list[bytes] = []
            for entry in page:
                if source_entry is None or entry[0] < source_entry[0]:
                    deleted_ids.append(format_id(entry[0]))
                elif entry == source_entry:
                    source_entry = await anext(source_entries, None)
                else:
                    return False
            if deleted_ids:
                await self._writer.write([("XDEL", self._key, *deleted_ids)])
            self._on_progress(len(page))
        return source_entry is None

    async def _copy_metadata_and_groups(
        self, metadata: StreamMetadata, target_metadata: StreamMetadata
    ) -> GroupDigest:
        """Copy the counters, settings, expiry and groups. Return the digest of the groups.

        Groups are recreated instead of updated: they are small, and any part of them may change.
        """
        key = self._key
        digest = GroupDigest()
        commands: list[RedisCommand] = [
            ("XGROUP", "DESTROY", key, group.name) for group in target_metadata.groups
        ]
        counters = (
            format_id(metadata.last_id),
            metadata.entries_added,
            format_id(metadata.max_deleted_id),
        )
        commands.append(("XIMPORT", "COUNTERS", key, *counters))
        commands += [
            ("XGROUP", "CREATE", key, name, last_id, "ENTRIESREAD", entries_read)
            for name, last_id, entries_read in metadata.groups
        ]
        if metadata.idmp is not None:
            duration, max_size = metadata.idmp
            commands.append(("XCFGSET", key, "IDMP-MAXSIZE", max_size))
            # Setting the default would shorten the TTL of the keys that gRPC clients give.
            if duration != DEFAULT_DURATION_S:
                commands.append(("XCFGSET", key, "IDMP-DURATION", duration))
        if metadata.expiry_ms is not None:
            commands.append(("PEXPIRE", key, convert_expiry_to_ttl_ms(metadata.expiry_ms)))
        await self._writer.write(commands)
        for group in metadata.groups:
            async for pending in self._source.read_pending(group.name):
                digest.add_pending(pending)
                rows = [
                    (*row[:2], _convert_timestamp_to_idle_ms(row.delivered_ms), row.delivery_count)
                    for row in pending
                ]
                await self._write_rows("PENDING", group.name, rows)
            consumers = await self._source.read_consumers(group.name)
            digest.add_consumers(consumers)
            for start in range(0, len(consumers), PAGE_ROWS):
                idle_rows = [
                    (
                        row.name,
                        _convert_timestamp_to_idle_ms(row.seen_ms),
                        _convert_timestamp_to_idle_ms(row.active_ms),
                    )
                    for row in consumers[start : start + PAGE_ROWS]
                ]
                await self._write_rows("CONSUMERS", group.name, idle_rows)
        self.stats.pending_copied = digest.pending_count
        return digest

    async def _write_rows(
        self, subcommand: str, group: bytes, rows: Sequence[RedisCommand]
    ) -> None:
        args = [argument for row in rows for argument in row]
        await self._writer.write([("XIMPORT", subcommand, self._key, group, *args)])
        self._on_progress(0)  # Lets the callback abort a long copy of groups.

    async def _verify_copy(self, metadata: StreamMetadata, digest: GroupDigest) -> None:
        if not (await self._target.read_metadata()).is_copy_of(metadata):
            await self._raise_mismatch(metadata, "counters, expiry or groups")
        if not (await self._target.compute_group_digest(metadata)).matches(digest):
            await self._raise_mismatch(metadata, "pending entries or consumers")

    async def _raise_mismatch(self, metadata: StreamMetadata, part: str) -> None:
        """Raise KeyChangedError if the source has changed, and otherwise KeyRejectedError."""
        if await self._source.read_metadata() != metadata:
            raise KeyChangedError
        raise KeyRejectedError(f"the copy's {part} differ from the source's")


def _check_entry_size(entry: RawEntry) -> None:
    entry_id, fields = entry
    if sum(map(len, fields)) > MAX_ENTRY_BYTES or len(fields) > _MAX_FIELD_ARGUMENTS:
        raise KeyRejectedError(
            f"entry {format_id(entry_id).decode()} is over Tidelog's limit of "
            f"{MAX_ENTRY_BYTES // MIB} MiB or {_MAX_FIELD_ARGUMENTS // 2:,} fields"
        )
