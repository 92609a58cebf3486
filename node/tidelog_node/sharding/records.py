"""The shard's record, which is MessagePack. Field names are part of the format."""

from typing import Final, TypeVar

import msgspec

from tidelog_node.keyspace.slots import SlotRanges

_RecordT = TypeVar("_RecordT")

# It holds the authoritative shard map, users, policies and functions.
FIRST_SHARD_ID: Final = 1
NO_SHARD_ID: Final = 0

# The states of a shard in the map. Only an active shard is assigned slots.
STANDBY: Final = "standby"
ACTIVE: Final = "active"
DRAINING: Final = "draining"


class SlotSpan(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive slots of one shard. `stop` is exclusive."""

    start: int
    stop: int
    shard_id: int
    # Every move increments it, so of two claims to a slot the higher epoch is the newer.
    epoch: int = 0


class ShardMember(msgspec.Struct, frozen=True):
    """One node of a shard."""

    node_id: int
    peer_address: str
    # Advertised addresses, by front end.
    endpoints: dict[str, str]


class ShardEntry(msgspec.Struct, frozen=True):
    """One shard in the map."""

    # Random. It distinguishes the shard from an earlier or a wiped one with the same ID.
    token: str
    state: str
    members: list[ShardMember]


class ShardMap(msgspec.Struct, frozen=True):
    """The shards and their slots. Shard 1's map is the original, and the others copy it."""

    # Empty until a new shard has first copied the map.
    cluster_id: str = ""
    revision: int = 0
    shards: dict[int, ShardEntry] = {}
    # Every shard merges this with what its own log knows, so a copy may be ahead of the original.
    owners: list[SlotSpan] = []
    # The plan: the shard that should own each slot.
    targets: list[SlotSpan] = []
    # The tokens of the shards that were removed last. Those cannot register again.
    removed_tokens: list[str] = []


class ShardReport(msgspec.Struct, frozen=True):
    """What a shard tells shard 1 about itself."""

    cluster_id: str
    shard_id: int
    token: str
    members: list[ShardMember]
    owners: list[SlotSpan]
    is_retired: bool


class SlotExport(msgspec.Struct, frozen=True):
    """A move of slots, on its source. Every attempt has a higher number than the previous one."""

    attempt: int
    target_id: int
    target_token: str
    # The slots, with their epochs after the move.
    spans: list[SlotSpan]
    is_released: bool = False


class SlotImport(msgspec.Struct, frozen=True):
    """A move of slots, on its target."""

    source_id: int
    attempt: int
    spans: list[SlotSpan]
    batch_count: int = 0
    is_prepared: bool = False


class MoveOutcome(msgspec.Struct, frozen=True, array_like=True):
    """The last attempt of one source that has ended. No attempt up to it can begin or continue."""

    attempt: int
    is_adopted: bool


class ShardState(msgspec.Struct, frozen=True):
    """All that a shard's log has decided about sharding."""

    shard_id: int
    token: str
    shard_map: ShardMap
    # The revision of shard 1's users, policies and functions that this shard has.
    definitions_revision: int = 0
    # The number of updates copied from shard 1. An update names it, so a delayed one has no effect.
    sync_count: int = 0
    last_attempt: int = 0
    slot_export: SlotExport | None = None
    slot_import: SlotImport | None = None
    # By the ID of the source.
    import_outcomes: dict[int, MoveOutcome] = {}
    purged_ranges: SlotRanges = []
    purge_cursor: bytes = b""
    # True once it has been drained. It then imports nothing.
    is_retired: bool = False


def encode_record(record: object) -> bytes:
    return msgspec.msgpack.encode(record)


def decode_record(data: bytes, record_type: type[_RecordT]) -> _RecordT:
    return msgspec.msgpack.decode(data, type=record_type)
