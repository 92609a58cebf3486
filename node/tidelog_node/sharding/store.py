"""Stores the shard's record, and derives the state of each slot from it."""

from typing import Final, final

from msgspec.structs import replace

from tidelog_node.keyspace.keyspace import Keyspace
from tidelog_node.keyspace.layout import SHARD
from tidelog_node.keyspace.slots import (
    FOREIGN,
    IMPORTING,
    INCOMING,
    PURGING,
    RELEASED,
    SERVED,
    SLOT_COUNT,
    SlotRanges,
)
from tidelog_node.protocol.replies import CommandError
from tidelog_node.sharding.records import (
    FIRST_SHARD_ID,
    ShardState,
    SlotSpan,
    decode_record,
    encode_record,
)
from tidelog_node.sharding.spans import (
    fill_ranges,
    get_shard_ranges,
    get_slot_ranges,
    join_ranges,
    merge_spans,
    subtract_ranges,
)

# The event for a change to the state of any slot.
SLOTS_CHANGED: Final = "slots"


@final
class ShardStore:
    """`state` is None in a cluster without shards. It is immutable, so others may keep it."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self.slots = keyspace.slots
        record = keyspace.records.get(SHARD)
        self.state = None if record is None else decode_record(record, ShardState)
        # Set when blocked reads may have to be redirected. The state machine clears it.
        self.has_changed_slots = False
        if self.state is not None:
            keyspace.slots.is_sharded = True
            keyspace.slots.states = compute_slot_states(self.state)

    def require_state(self) -> ShardState:
        if self.state is None:
            raise CommandError(b"ERR this cluster has no shards; start its nodes with --shard")
        return self.state

    def save(self, state: ShardState) -> None:
        keyspace, slots = self._keyspace, self.slots
        old_state = self.state
        if (
            old_state
            and state.shard_id == FIRST_SHARD_ID
            and old_state.shard_map != state.shard_map
        ):
            revision = self._get_next_revision(old_state.shard_map.revision)
            state = replace(state, shard_map=replace(state.shard_map, revision=revision))
        keyspace.records.put(SHARD, encode_record(state))
        self.state = state
        slot_states = compute_slot_states(state)
        if slot_states != slots.states or not slots.is_sharded:
            slots.is_sharded = self.has_changed_slots = True
            slots.states = slot_states
            keyspace.events.emit(SLOTS_CHANGED, [])

    def record_definitions_change(self) -> None:
        """Call before a command changes users, policies or functions."""
        state = self.require_state()
        if state.shard_id != FIRST_SHARD_ID:
            raise CommandError(
                b"ERR in a transaction, batch or script, only shard 1 can change users, policies "
                b"or functions; send this command alone"
            )
        revision = self._get_next_revision(state.definitions_revision)
        self.save(replace(state, definitions_revision=revision))

    def _get_next_revision(self, revision: int) -> int:
        """It follows log time, so that a shard that is restored from a backup reuses none."""
        return max(revision + 1, self._keyspace.execution.log_ms)


def merge_owners(state: ShardState, spans: list[SlotSpan]) -> ShardState:
    """Return `state` with the claims of `spans` that are newer than its own."""
    old_owners = state.shard_map.owners
    owners = merge_spans(old_owners, spans)
    if owners == old_owners:
        return state
    lost_ranges = subtract_ranges(
        get_shard_ranges(old_owners, state.shard_id), get_shard_ranges(owners, state.shard_id)
    )
    if state.slot_export is not None and state.slot_export.is_released:
        lost_ranges = subtract_ranges(lost_ranges, get_slot_ranges(state.slot_export.spans))
    # Any other slot is lost only if `tidelog recover` discarded the log entries of its move.
    state = schedule_purge(state, lost_ranges)
    return replace(state, shard_map=replace(state.shard_map, owners=owners))


def schedule_purge(state: ShardState, slot_ranges: SlotRanges) -> ShardState:
    if not slot_ranges:
        return state
    purged_ranges = join_ranges(state.purged_ranges, slot_ranges)
    return replace(state, purged_ranges=purged_ranges, purge_cursor=b"")


def compute_slot_states(state: ShardState) -> bytes:
    slot_states = bytearray([FOREIGN]) * SLOT_COUNT
    fill_ranges(slot_states, get_shard_ranges(state.shard_map.owners, state.shard_id), SERVED)
    slot_export, slot_import = state.slot_export, state.slot_import
    if slot_export is not None and slot_export.is_released:
        fill_ranges(slot_states, get_slot_ranges(slot_export.spans), RELEASED)
    if slot_import is not None:
        import_state = INCOMING if slot_import.is_prepared else IMPORTING
        fill_ranges(slot_states, get_slot_ranges(slot_import.spans), import_state)
    fill_ranges(slot_states, state.purged_ranges, PURGING)
    return bytes(slot_states)
