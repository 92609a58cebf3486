"""Uploads the committed log during one term of leadership, and maintains the head."""

import structlog
from msgspec.structs import replace

from tidelog_node.archive.errors import ArchiveError
from tidelog_node.archive.group_objects import CONCURRENT_OBJECT_COUNT, GroupObjects
from tidelog_node.archive.objects import HEADS, LOG, ArchiveGap, ArchiveHead
from tidelog_node.archive.source import ArchiveSource
from tidelog_node.errors import CorruptionError

log = structlog.get_logger()


class ArchiveConflictError(ArchiveError):
    """Another history than this node's has been archived under its cluster ID."""

    def __init__(self, url: str) -> None:
        super().__init__(
            f"{url} was written by another cluster with the same ID, as happens when a copy of a "
            "data directory is started; give this cluster another --archive"
        )


class LogUploader:
    """Continues from the head that the previous leader left."""

    def __init__(self, source: ArchiveSource, group: GroupObjects, term: int) -> None:
        self.term = term
        # The last head that this leader has stored.
        self.head: ArchiveHead | None = None
        # The size of the entries that it has uploaded, before compression.
        self.log_bytes = 0
        # Nothing before this index is retained, so earlier gaps are forgotten.
        self.pruned_index = 0
        self._source = source
        self._group = group
        self._previous_head: ArchiveHead | None = None

    async def upload_entries(self) -> bool:
        """Upload some of the new entries, and then the head. Return True if none remain."""
        if self._previous_head is None:
            self._previous_head = await self._load_head()
        old_head = self.head or self._previous_head
        source = self._source
        index, log_ms = await source.confirm_position()
        gaps = [gap for gap in old_head.gaps if gap.resume_index > self.pruned_index]
        head = replace(old_head, term=self.term, gaps=gaps)
        gap = None
        if source.is_compacted(head.index + 1):
            gap = ArchiveGap(head.index, head.log_ms, index)
            head = replace(head, index=index, base_index=index, gaps=[*gaps, gap])
        head = await self._upload_segments(head, index)
        if head.index == index:
            # It can decrease: an idle leader's clock may have been ahead without logging that.
            head = replace(head, log_ms=log_ms)
        head = source.describe_group(head)
        await self._group.write_objects({self._group.format_name(HEADS, (self.term,)): head})
        self.head = head
        if gap is not None:
            log.error(
                "the archive has a gap, as the log was compacted before its upload; it resumes "
                "with a new snapshot. Raise --log-keep-bytes to outlast a longer outage",
                first_index=gap.last_index + 1,
                last_index=gap.resume_index,
            )
        return head.index == index

    async def _upload_segments(self, head: ArchiveHead, max_index: int) -> ArchiveHead:
        segments: dict[str, object] = {}
        size_bytes = 0
        while (
            head.index < max_index
            and len(segments) < CONCURRENT_OBJECT_COUNT
            and not self._source.is_compacted(head.index + 1)
        ):
            key, messages = await self._source.read_segment(head.index + 1, max_index, self.term)
            segments[self._group.format_name(LOG, key)] = messages
            size_bytes += sum(map(len, messages))
            head = replace(head, index=key.last_index, log_ms=key.last_ms)
        await self._group.write_objects(segments)
        self.log_bytes += size_bytes
        return head

    async def _load_head(self) -> ArchiveHead:
        await self._group.store.create_directory()
        try:
            head = await self._group.read_head()
        except CorruptionError as error:
            log.error(f"the archive starts again with a new snapshot: {error}")
            head = None
        index, log_ms = await self._source.confirm_position()
        if head is None:
            return ArchiveHead(self.term, index, log_ms, base_index=index)
        applied_state = self._source.replica.applier.applied_state
        if (
            head.term >= self.term
            or head.index > index
            or applied_state.find_divergence(head.term_starts, head.index) is not None
        ):
            raise ArchiveConflictError(self._group.url)
        return head
