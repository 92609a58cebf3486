"""The typed results of the group, policy and schedule commands.

Front ends may call `to_generic` several times and cannot suspend it, so it must take constant time.
A result with many rows therefore holds a list of replies, each of which is converted separately.
"""

from collections.abc import Iterator
from typing import Final, NamedTuple

from tidelog_node.protocol.digits import format_int
from tidelog_node.protocol.entry_id import EntryIdReply, format_id, parse_id
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    CommandError,
    Entries,
    EntryFields,
    IdRows,
    Map,
    Reply,
    StructuredEntriesReply,
    StructuredReply,
)
from tidelog_node.streams.groups.group import UNKNOWN_ENTRIES_READ, ConsumerGroup
from tidelog_node.streams.groups.health import compute_redis_lag
from tidelog_node.streams.policies.rules import UNSET, Policy
from tidelog_node.streams.producers import ProducerTable
from tidelog_node.streams.stream import Stream

# There is no radix tree. Its statistics are estimated from Redis's default node size.
_ENTRIES_PER_RADIX_NODE: Final = 100
_CACHED_REPLY_MISMATCH: Final = b"ERR this sequence was used for a different batch"
_GROUP_FIELDS: Final = (
    b"name consumers pending last-delivered-id entries-read lag deferred locked-keys".split()
)
_CONSUMER_FIELDS: Final = b"name pending idle inactive".split()
_STREAM_FIELDS: Final = (
    b"length radix-tree-keys radix-tree-nodes last-generated-id max-deleted-entry-id entries-added "
    b"recorded-first-entry-id idmp-duration idmp-maxsize pids-tracked iids-tracked iids-added "
    b"iids-duplicates"
).split()


class StreamEntry(StructuredReply):
    """An entry's ID and encoded body."""

    def __init__(self, entry_id: int, body: bytes) -> None:
        self.entry_id = entry_id
        self.body = body

    def to_generic(self) -> Reply:
        return [format_id(self.entry_id), EntryFields(self.body)]


class StreamStats:
    """The fields that XINFO STREAM reports with and without FULL."""

    def __init__(self, stream: Stream) -> None:
        self.length = int(stream.length)
        self.last_id = stream.last_id
        self.max_deleted_id = stream.max_deleted_id
        self.entries_added = stream.entries_added
        self.first_id = stream.get_first_id()
        producers = stream.producers or ProducerTable(stream.cache.records, stream.prefix, b"")
        self.idempotency_duration_seconds = producers.duration_s
        self.idempotency_max_size = producers.max_size
        self.producer_count = producers.producer_count
        self.tracked_request_count = (
            producers.tracked_request_count + producers.retained_keys.key_count
        )
        self.added_request_count = producers.added_request_count
        self.duplicate_count = producers.duplicate_count

    def build_map(self) -> Map:
        node_count = -(-self.length // _ENTRIES_PER_RADIX_NODE)
        values: list[Reply] = [
            self.length,
            node_count,
            node_count + 1,
            format_id(self.last_id),
            format_id(self.max_deleted_id),
            self.entries_added,
            format_id(self.first_id),
            self.idempotency_duration_seconds,
            self.idempotency_max_size,
            self.producer_count,
            self.tracked_request_count,
            self.added_request_count,
            self.duplicate_count,
        ]
        return _zip_map(_STREAM_FIELDS, values)


class StreamInfo(StructuredReply):
    """The result of XINFO STREAM without FULL."""

    def __init__(self, stream: Stream) -> None:
        self.stats = StreamStats(stream)
        self.group_count = stream.group_count
        self.first_entry = _load_entry(stream, stream.get_first_id())
        self.last_entry = _load_entry(stream, stream.get_last_entry_id())

    def to_generic(self) -> Reply:
        reply = self.stats.build_map()
        reply.items += [b"groups", self.group_count]
        reply.items += [b"first-entry", self.first_entry, b"last-entry", self.last_entry]
        return reply


class GroupInfo(StructuredReply):
    """One row of XINFO GROUPS. `entries_read` and `lag` are None if unknown."""

    def __init__(self, stream: Stream, group: ConsumerGroup) -> None:
        self.name = group.name
        self.consumer_count = group.consumers.count
        self.pending_count = group.pending_count
        self.last_delivered_id = group.last_id
        self.entries_read: int | None = None
        if group.entries_read != UNKNOWN_ENTRIES_READ:
            self.entries_read = group.entries_read
        self.lag = compute_redis_lag(stream, group)
        self.deferred_count = group.get_deferred_count()
        self.locked_key_count = 0 if group.ordering is None else group.ordering.locks.key_count
        self._is_ordered = group.get_rules().order_field is not None or self.deferred_count > 0

    def to_generic(self) -> Reply:
        values: list[Reply] = [
            self.name,
            self.consumer_count,
            self.pending_count,
            format_id(self.last_delivered_id),
            self.entries_read,
            self.lag,
        ]
        if self._is_ordered:
            values += [self.deferred_count, self.locked_key_count]
        return _zip_map(_GROUP_FIELDS, values)


class LockedKeyInfo(StructuredReply):
    """One row of XINFO LOCKS. `consumer` is None while the holder awaits a delivery."""

    def __init__(
        self, key: bytes, entry_id: int, consumer: bytes | None, queue_length: int
    ) -> None:
        self.key = key
        self.entry_id = entry_id
        self.consumer = consumer
        self.queue_length = queue_length

    def to_generic(self) -> Reply:
        return build_map(
            {
                b"key": self.key,
                b"id": format_id(self.entry_id),
                b"consumer": self.consumer,
                b"deferred": self.queue_length,
            }
        )


class ExtendResult(StructuredReply):
    """The result of XEXTEND: the group's REDELIVER, if any, and the IDs that were not extended."""

    def __init__(self, redeliver_ms: int | None, lost_ids: list[EntryIdReply]) -> None:
        self.redeliver_ms = redeliver_ms
        self.lost_ids = lost_ids

    def to_generic(self) -> Reply:
        return [self.redeliver_ms, self.lost_ids]


class ConsumerInfo(StructuredReply):
    """One row of XINFO CONSUMERS. `inactive_ms` is None if it has never received an entry."""

    def __init__(
        self, name: bytes, pending_count: int, idle_ms: int, inactive_ms: int | None
    ) -> None:
        self.name = name
        self.pending_count = pending_count
        self.idle_ms = idle_ms
        self.inactive_ms = inactive_ms

    def to_generic(self) -> Reply:
        inactive_ms = -1 if self.inactive_ms is None else self.inactive_ms
        return _zip_map(
            _CONSUMER_FIELDS, [self.name, self.pending_count, self.idle_ms, inactive_ms]
        )


class ConsumerPendingCount(StructuredReply):
    """One consumer in a `PendingSummary`."""

    def __init__(self, name: bytes, count: int) -> None:
        self.name = name
        self.count = count

    def to_generic(self) -> Reply:
        return [self.name, format_int(self.count)]


class PendingSummary(StructuredReply):
    """The result of XPENDING without a range. The IDs are meaningless if `count` is 0."""

    def __init__(
        self, count: int, first_id: int, last_id: int, consumers: list[ConsumerPendingCount]
    ) -> None:
        self.count = count
        self.first_id = first_id
        self.last_id = last_id
        self.consumers = consumers

    def to_generic(self) -> Reply:
        if self.count == 0:
            return [0, None, None, NULL_ARRAY]
        return [self.count, format_id(self.first_id), format_id(self.last_id), self.consumers]


class PendingEntry(NamedTuple):
    """One row of a `PendingList`. `consumer` and `idle_ms` are None for a released entry."""

    entry_id: int
    consumer: bytes | None
    idle_ms: int | None
    delivery_count: int


class PendingEntriesPage(StructuredReply):
    """The result of XPENDING with a range."""

    def __init__(self, rows: IdRows) -> None:
        self._rows = rows

    def iterate_entries(self) -> Iterator[PendingEntry]:
        for entry_id, details in self._rows.iterate_rows():
            consumer, idle_ms, delivery_count = details
            assert isinstance(consumer, bytes)
            assert isinstance(idle_ms, int)
            assert isinstance(delivery_count, int)
            if idle_ms < 0:
                yield PendingEntry(entry_id, None, None, delivery_count)
            else:
                yield PendingEntry(entry_id, consumer, idle_ms, delivery_count)

    def to_generic(self) -> Reply:
        return self._rows


class ClaimResult(StructuredEntriesReply):
    """The result of XCLAIM: `ids` with JUSTID, and otherwise `entries`, while `ids` is None."""

    def __init__(self, entries: Entries, ids: list[EntryIdReply] | None) -> None:
        super().__init__(entries)
        self.ids = ids

    def to_generic(self) -> Reply:
        return self.entries if self.ids is None else self.ids


class AutoClaimResult(StructuredReply):
    """The result of XAUTOCLAIM. `cursor` is the next start ID, or 0 at the end of the list."""

    def __init__(self, cursor: int, claimed: ClaimResult, deleted_ids: list[EntryIdReply]) -> None:
        self.cursor = cursor
        self.claimed = claimed
        self.deleted_ids = deleted_ids

    def to_generic(self) -> Reply:
        return [format_id(self.cursor), self.claimed, self.deleted_ids]


class PolicyInfo(StructuredReply):
    """A policy as XPOLICY GET and XPOLICY LIST report it. An option that is not set is None."""

    def __init__(self, policy: Policy, dead_letter_key: bytes | None) -> None:
        self.pattern = policy.pattern
        self.group_pattern = policy.group_pattern
        self.max_age_ms = _convert_unset(policy.max_age_ms)
        self.max_length = _convert_unset(policy.max_length)
        self.max_bytes = _convert_unset(policy.max_bytes)
        self.is_acked = policy.is_acked
        self.redeliver_ms = _convert_unset(policy.redeliver_ms)
        self.backoff_max_ms = _convert_unset(policy.backoff_max_ms)
        self.max_deliveries = _convert_unset(policy.max_deliveries)
        self.dead_letter_key = dead_letter_key
        self.dead_letter_suffix = policy.dead_letter_suffix
        self.consumer_ttl_ms = _convert_unset(policy.consumer_ttl_ms)
        self.retry_delay_ms = _convert_unset(policy.retry_delay_ms)
        self.order_field = policy.order_field
        self._backoff_factor_text = policy.format_backoff_factor()

    def get_backoff_factor(self) -> float | None:
        return None if self._backoff_factor_text is None else float(self._backoff_factor_text)

    def to_generic(self) -> Reply:
        fields: dict[bytes, Reply] = {b"pattern": self.pattern, b"group": self.group_pattern}
        if self.group_pattern is None:
            fields[b"maxage"] = self.max_age_ms
            fields[b"maxlen"] = self.max_length
            fields[b"maxbytes"] = self.max_bytes
            fields[b"acked"] = 1 if self.is_acked else 0
        else:
            fields[b"redeliver"] = self.redeliver_ms
            fields[b"backoff-factor"] = self._backoff_factor_text
            fields[b"backoff-max"] = self.backoff_max_ms
            fields[b"maxdeliveries"] = self.max_deliveries
            fields[b"deadletter"] = self.dead_letter_key
            fields[b"consumerttl"] = self.consumer_ttl_ms
            # These appear only when set, so that the reply for any other policy keeps its shape.
            if self.dead_letter_suffix is not None:
                fields[b"deadlettersuffix"] = self.dead_letter_suffix
            if self.retry_delay_ms is not None:
                fields[b"retrydelay"] = self.retry_delay_ms
            if self.order_field is not None:
                fields[b"orderby"] = self.order_field
        return build_map(fields)


class RedriveResult(StructuredReply):
    """The result of XREDRIVE. `cursor` is the next start ID, or 0 at the end of the range."""

    def __init__(self, cursor: int, redriven_count: int, skipped_count: int) -> None:
        self.cursor = cursor
        self.redriven_count = redriven_count
        self.skipped_count = skipped_count

    def to_generic(self) -> Reply:
        return [format_id(self.cursor), self.redriven_count, self.skipped_count]


class ScheduledEntry(StructuredReply):
    """One row of XSCHEDULED. The first part of `handle` is the due time."""

    def __init__(self, handle: int, body: bytes) -> None:
        self.handle = handle
        self.body = body

    def to_generic(self) -> Reply:
        return [format_id(self.handle), self.handle >> 64, EntryFields(self.body)]


def build_map(fields: dict[bytes, Reply]) -> Map:
    items: list[Reply] = []
    for name, value in fields.items():
        items.append(name)
        items.append(value)
    return Map(items)


def _zip_map(names: list[bytes], values: list[Reply]) -> Map:
    """A faster `build_map` for frequent replies. `names` may be longer than `values`."""
    items: list[Reply] = [None] * (2 * len(values))
    for index in range(len(values)):
        items[2 * index] = names[index]
        items[2 * index + 1] = values[index]
    return Map(items)


# The `restore_*` functions rebuild a result from the reply cache. A client that reuses a sequence
# number for another command gets that command's cached reply, so they validate its shape.


def restore_entry_id(cached_reply: Reply) -> EntryIdReply:
    if not isinstance(cached_reply, bytes):
        raise CommandError(_CACHED_REPLY_MISMATCH)
    return EntryIdReply(parse_id(cached_reply))


def restore_claim_result(cached_reply: Reply) -> ClaimResult:
    if isinstance(cached_reply, Entries):
        return ClaimResult(cached_reply, None)
    return ClaimResult(Entries(0, False, []), restore_entry_ids(cached_reply))


def restore_auto_claim_result(cached_reply: Reply) -> AutoClaimResult:
    cursor, claimed, deleted = _unpack_triple(cached_reply)
    return AutoClaimResult(
        restore_entry_id(cursor).entry_id,
        restore_claim_result(claimed),
        restore_entry_ids(deleted),
    )


def restore_redrive_result(cached_reply: Reply) -> RedriveResult:
    cursor, redriven_count, skipped_count = _unpack_triple(cached_reply)
    if not isinstance(redriven_count, int) or not isinstance(skipped_count, int):
        raise CommandError(_CACHED_REPLY_MISMATCH)
    return RedriveResult(restore_entry_id(cursor).entry_id, redriven_count, skipped_count)


def restore_extend_result(cached_reply: Reply) -> ExtendResult:
    if not isinstance(cached_reply, list) or len(cached_reply) != 2:
        raise CommandError(_CACHED_REPLY_MISMATCH)
    redeliver_ms = cached_reply[0] if isinstance(cached_reply[0], int) else None
    return ExtendResult(redeliver_ms, restore_entry_ids(cached_reply[1]))


def restore_entry_ids(cached_reply: Reply) -> list[EntryIdReply]:
    if not isinstance(cached_reply, list):
        raise CommandError(_CACHED_REPLY_MISMATCH)
    return [restore_entry_id(item) for item in cached_reply]


def _unpack_triple(cached_reply: Reply) -> tuple[Reply, Reply, Reply]:
    if not isinstance(cached_reply, list) or len(cached_reply) != 3:
        raise CommandError(_CACHED_REPLY_MISMATCH)
    return cached_reply[0], cached_reply[1], cached_reply[2]


def _load_entry(stream: Stream, entry_id: int) -> StreamEntry | None:
    body = stream.get_body(entry_id)
    return None if body is None else StreamEntry(entry_id, body)


def _convert_unset(value: int) -> int | None:
    return None if value == UNSET else value
