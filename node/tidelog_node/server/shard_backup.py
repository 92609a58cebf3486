"""Checks that the snapshots of shards form one cluster, and turns them into a new cluster.

The snapshots are taken at different moments, so slots may have moved between them. They are usable
if each slot is served in exactly one. Any other copy of a slot is purged after a restore.
"""

import hashlib
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from tidelog_node.cluster.applied_state import decode_applied_state
from tidelog_node.cluster.data_directory import write_checkpoint_now
from tidelog_node.commands.shards.slot_import import abort_import
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.slots import SERVED, SLOT_COUNT
from tidelog_node.settings import Settings
from tidelog_node.sharding.records import (
    FIRST_SHARD_ID,
    STANDBY,
    ShardMap,
    ShardState,
    decode_record,
)
from tidelog_node.sharding.spans import build_spans
from tidelog_node.sharding.store import compute_slot_states, merge_owners
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.backup_file import BackupDescription
from tidelog_node.storage.store import Store


class InconsistentSnapshotsError(Exception):
    """The snapshots do not form one cluster."""


class ShardSnapshots:
    """The shard states in the snapshots of one backup. Raises InconsistentSnapshotsError."""

    def __init__(self, descriptions: list[BackupDescription]) -> None:
        if not all(description.shard_record for description in descriptions):
            raise InconsistentSnapshotsError("a snapshot is not that of a shard")
        self._descriptions = descriptions
        self._states = [decode_record(item.shard_record, ShardState) for item in descriptions]
        # In the order of `descriptions`.
        self.shard_ids = [state.shard_id for state in self._states]
        if FIRST_SHARD_ID not in self.shard_ids:
            raise InconsistentSnapshotsError(f"it lacks shard {FIRST_SHARD_ID}")
        self._shard_map = self._states[self.shard_ids.index(FIRST_SHARD_ID)].shard_map
        self.cluster_id = self._shard_map.cluster_id
        self._check_shards()
        self._owner_ids = self._find_owner_ids()

    def _check_shards(self) -> None:
        entries = self._shard_map.shards
        for shard_id, entry in entries.items():
            if entry.state != STANDBY and shard_id not in self.shard_ids:
                raise InconsistentSnapshotsError(f"it lacks shard {shard_id}")
        for state in self._states:
            if state.shard_id not in entries or entries[state.shard_id].token != state.token:
                raise InconsistentSnapshotsError(f"shard {state.shard_id} is not in shard 1's map")

    def _find_owner_ids(self) -> list[int]:
        owner_ids = []
        for slot, slot_states in enumerate(
            zip(*map(compute_slot_states, self._states), strict=True)
        ):
            if (owner_count := slot_states.count(SERVED)) != 1:
                raise InconsistentSnapshotsError(f"slot {slot} is in {owner_count} snapshots")
            owner_ids.append(self.shard_ids[slot_states.index(SERVED)])
        return owner_ids

    def build_restored_map(self) -> ShardMap:
        """Return the map of the new cluster. It depends only on the backup.

        It has a new cluster ID and no addresses, so no node links to the old cluster.
        """
        identity = repr([(item.cluster_id, item.taken_at_ms) for item in self._descriptions])
        # Above the epoch of any unfinished move, so that its source ends it without the target.
        epoch = 2 + max(span.epoch for state in self._states for span in state.shard_map.owners)
        return replace(
            self._shard_map,
            cluster_id=hashlib.sha256(identity.encode()).hexdigest()[: len(self.cluster_id)],
            shards={
                shard_id: replace(self._shard_map.shards[shard_id], members=[])
                for shard_id in self.shard_ids
            },
            owners=build_spans([(self._owner_ids[slot], epoch) for slot in range(SLOT_COUNT)]),
        )


def install_shard_map(state_directory: Path, shard_map: ShardMap) -> None:
    """Give the restored store of one shard the map of the new cluster."""
    with closing(Store.open(state_directory)) as store:
        machine = CommandStateMachine(store, EventBus(), Settings.segment_bytes)
        # The source's snapshot may predate the import, and would then never end it.
        abort_import(machine.context)
        shards = machine.context.shards
        state = merge_owners(shards.require_state(), shard_map.owners)
        shards.save(replace(state, shard_map=shard_map))
        write_checkpoint_now(machine, decode_applied_state(store.cluster_state))
