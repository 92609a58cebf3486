"""The records that describe streams, groups, policies and nodes. The protos document each field."""

from dataclasses import dataclass, field
from enum import Enum

from tidelog.ids import EntryId


class Deletion(Enum):
    """The outcome of a deletion for one ID. Only DELETED is truthy."""

    NOT_FOUND = 0
    DELETED = 1
    REFERENCED = 2

    def __bool__(self) -> bool:
        return self is Deletion.DELETED


@dataclass(frozen=True)
class IdempotencyInfo:
    """A stream's deduplication settings and counters."""

    duration_seconds: int
    max_keys: int
    producers: int
    keys: int
    keys_added: int
    duplicates: int


@dataclass(frozen=True)
class StreamInfo:
    """A stream's metadata, as in XINFO STREAM."""

    length: int
    last_id: EntryId
    first_entry_id: EntryId | None
    last_entry_id: EntryId | None
    max_deleted_id: EntryId
    entries_added: int
    groups: int
    idempotency: IdempotencyInfo


@dataclass(frozen=True)
class GroupInfo:
    """A consumer group's position and counters, as in XINFO GROUPS."""

    name: str
    consumers: int
    pending: int
    last_delivered_id: EntryId
    entries_read: int | None
    lag: int | None
    #: For an ordered group: the entries that wait for their key, which count in `lag` too.
    deferred: int = 0
    locked_keys: int = 0


@dataclass(frozen=True)
class LockedKey:
    """A key of an ordered group, and the pending entry that locks it."""

    key: str
    id: EntryId
    #: None while the entry awaits a delivery.
    consumer: str | None
    #: The number of entries that wait for this key.
    deferred: int


@dataclass(frozen=True)
class ConsumerInfo:
    """A consumer's pending count and idle times, as in XINFO CONSUMERS."""

    name: str
    pending: int
    idle_ms: int
    inactive_ms: int | None


@dataclass(frozen=True)
class PendingSummary:
    """The size and ID range of a group's pending list, with each consumer's count."""

    count: int
    first_id: EntryId | None
    last_id: EntryId | None
    consumers: dict[str, int]


@dataclass(frozen=True)
class PendingEntry:
    """An entry that was delivered and not acknowledged."""

    id: EntryId
    #: Both are None for an entry that was released by a nack.
    consumer: str | None
    idle_ms: int | None
    deliveries: int


@dataclass(frozen=True)
class Policy:
    """Retention rules for streams that match `pattern`, or with `group_pattern`, delivery rules."""

    pattern: str
    group_pattern: str | None = None

    max_age_ms: int | None = None
    max_length: int | None = None
    max_bytes: int | None = None
    acked: bool = False

    redeliver_ms: int | None = None
    backoff_factor: float | None = None
    backoff_max_ms: int | None = None
    max_deliveries: int | None = None
    dead_letter_stream: str | None = None
    consumer_ttl_ms: int | None = None
    retry_delay_ms: int | None = None
    order_by: str | None = None
    dead_letter_suffix: str | None = None


@dataclass(frozen=True)
class RecurringSchedule:
    """A named schedule. It has either `every_ms`, or `cron` and `time_zone`."""

    name: str
    fields: list[tuple[bytes, bytes]]
    every_ms: int | None
    cron: str | None
    time_zone: str | None
    start_unix_ms: int | None
    catch_up_ms: int
    next_unix_ms: int | None
    #: The last occurrence that was appended.
    last_unix_ms: int | None


@dataclass(frozen=True)
class Redriven:
    """The result of one `Group.redrive` call."""

    redriven: int
    skipped: int
    #: The `start` for the next call, or None if the scan is complete.
    next_start: EntryId | None


@dataclass(frozen=True)
class Member:
    """A cluster member, as seen by the node that reported the status."""

    node_id: int
    address: str
    role: str
    reachable: bool
    applied_index: int
    endpoints: dict[str, str]
    #: The highest cluster version that it supports, or 0 if it has not reported one.
    max_cluster_version: int = 0
    #: True if it is reachable and last reported that it can serve clients.
    is_available: bool = False


@dataclass(frozen=True)
class ShardNode:
    """A node of a shard."""

    node_id: int
    peer_address: str
    endpoints: dict[str, str]
    is_leader: bool
    is_available: bool


@dataclass(frozen=True)
class Shard:
    """A shard, as seen by the node that reported the status."""

    shard_id: int
    state: str
    #: (start, stop) pairs. `stop` is exclusive.
    slot_ranges: list[tuple[int, int]]
    slot_count: int
    target_slot_count: int
    outgoing_slot_count: int
    epoch: int
    problem: str
    nodes: list[ShardNode]


@dataclass(frozen=True)
class NodeStatus:
    """One node's view of itself, the members of its shard, and the shard map."""

    node_id: int
    cluster_id: str
    role: str
    leader_id: int
    term: int
    commit_index: int
    applied_index: int
    ready: bool
    no_space: bool
    free_bytes: int
    state_bytes: int
    log_bytes: int
    members: list[Member]
    #: 0 from a node of version 0.1.0.
    cluster_version: int = 0
    #: 0 without shards. The following fields are then empty.
    shard_id: int = 0
    sharded_cluster_id: str = ""
    shards: list[Shard] = field(default_factory=list)
    is_moving: bool = False
