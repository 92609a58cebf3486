"""A node's data directory: its identity, its Raft log and its state.

A directory is *new* until it bootstraps or joins a cluster, and holds no data until then. A
*restored* directory holds the state from a backup or a surviving node, and bootstraps a new cluster
at its next start.
"""

from pathlib import Path
from random import Random
from typing import NoReturn

import msgspec
from msgspec.structs import replace

from tidelog_node.cluster.applied_state import AppliedState, decode_applied_state
from tidelog_node.cluster.config import ClusterConfig, MemberConfig
from tidelog_node.cluster.host import Host
from tidelog_node.errors import CorruptionError, DivergenceError, StartError
from tidelog_node.keyspace.events import EventBus
from tidelog_node.raft.entries import SnapshotMetadata
from tidelog_node.raft.membership import EMPTY_MEMBERSHIP
from tidelog_node.settings import Settings
from tidelog_node.state_machine.interface import StateMachine
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.store import Store
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1
from tidelog_node.wal.disk import Disk
from tidelog_node.wal.log import create_log
from tidelog_node.wal.records import read_versioned_record, write_record

IDENTITY_FILE = "identity"
STATE_DIRECTORY = "state"


class Identity(
    msgspec.Struct,
    frozen=True,
    rename={
        "replica_id": "folder_id",
        "initial_config": "founding",
        "is_restored": "seed",
        "is_recovering": "recovering",
    },
):
    """The contents of the `identity` file."""

    replica_id: int
    # 0 in a restored directory, which may start under any node ID.
    node_id: int
    # Incremented at each start, and whenever the node abandons its proposals.
    incarnation: int = 0
    initial_config: ClusterConfig | None = None
    is_restored: bool = False
    is_recovering: bool = False
    # The highest version that the cluster is known to have reached. It is also the file's format
    # version, so that an older build rejects the directory before it reads anything else.
    cluster_version: int = VERSION_1
    # Why this directory was found to be an old copy, if it was. It can then only be recovered.
    old_copy_evidence: str | None = None
    # Where its log was found to differ from the leader's, if it was. It then stays stopped too.
    divergence_evidence: str | None = None


def generate_replica_id(random: Random) -> int:
    return random.randrange(1, 2**62)


def read_identity(disk: Disk) -> Identity:
    _, payload = read_versioned_record(disk, IDENTITY_FILE, MAX_CLUSTER_VERSION)
    return msgspec.msgpack.decode(payload, type=Identity)


def write_identity(disk: Disk, identity: Identity) -> None:
    write_record(disk, IDENTITY_FILE, msgspec.msgpack.encode(identity), identity.cluster_version)


def read_applied_state(store: Store, identity: Identity) -> AppliedState:
    if store.cluster_state:
        return decode_applied_state(store.cluster_state)
    initial_config = identity.initial_config
    return AppliedState(
        SnapshotMetadata(
            0,
            0,
            0,
            initial_config.build_initial_membership() if initial_config else EMPTY_MEMBERSHIP,
        )
    )


def write_checkpoint_now(machine: StateMachine, applied_state: AppliedState) -> None:
    checkpoint = machine.begin_checkpoint(applied_state.encode())
    checkpoint.write()
    machine.end_checkpoint(checkpoint)


class DataDirectory:
    """An open data directory. Every change to `identity` is durable when the method returns."""

    def __init__(self, path: Path, disk: Disk, identity: Identity, store: Store) -> None:
        self.path = path
        self.disk = disk
        self.identity = identity
        self.store = store
        self.cluster_id = (
            identity.initial_config.compute_cluster_id() if identity.initial_config else ""
        )

    @classmethod
    def open(cls, settings: Settings, host: Host) -> "DataDirectory":
        identity = _load_identity(settings, host)
        state_path = settings.data_directory / STATE_DIRECTORY
        if identity.initial_config is None and not identity.is_restored:
            Store.create(state_path).close()
            create_log(host.disk, SnapshotMetadata(0, 0, 0, EMPTY_MEMBERSHIP))
        directory = cls(settings.data_directory, host.disk, identity, Store.open(state_path))
        if identity.is_restored:
            directory._bootstrap_from_restore(settings)
        directory.increment_incarnation()
        return directory

    def increment_incarnation(self) -> int:
        self._save_identity(replace(self.identity, incarnation=self.identity.incarnation + 1))
        return self.identity.incarnation

    def raise_cluster_version(self, version: int) -> None:
        if version > self.identity.cluster_version:
            self._save_identity(replace(self.identity, cluster_version=version))

    def reject_old_copy(self, evidence: str) -> NoReturn:
        """Stop the node permanently: a later start might not reach the peer that detected it."""
        self._save_identity(replace(self.identity, old_copy_evidence=evidence))
        raise _make_old_copy_error(self.path, evidence)

    def reject_diverged(self, index: int, leader_node_id: int) -> NoReturn:
        """Stop the node permanently, so that it neither serves nor loses its diverged log."""
        evidence = f"its log differs from that of node {leader_node_id} at index {index}"
        self._save_identity(replace(self.identity, divergence_evidence=evidence))
        raise DivergenceError(str(self.path), evidence)

    def join_cluster(self, initial_config: ClusterConfig) -> None:
        self._save_identity(
            replace(self.identity, initial_config=initial_config, is_restored=False)
        )
        self.cluster_id = initial_config.compute_cluster_id()

    def _bootstrap_from_restore(self, settings: Settings) -> None:
        """Bootstrap a cluster with one voter. The other members join when their nodes connect."""
        members = {
            node_id: MemberConfig(str(address)) for node_id, address in settings.peers.items()
        }
        members[settings.node_id] = replace(
            members[settings.node_id], replica_id=self.identity.replica_id
        )
        initial_config = ClusterConfig(members, is_bootstrapping=len(members) > 1)
        # The new cluster's log starts after this checkpoint, so the other members get a snapshot.
        restored_state = read_applied_state(self.store, self.identity)
        metadata = SnapshotMetadata(
            restored_state.index + 1,
            restored_state.term + 1,
            restored_state.time_ms,
            initial_config.build_initial_membership(),
        )
        machine = CommandStateMachine(self.store, EventBus(), settings.segment_bytes)
        machine.begin_entry(metadata.index, metadata.time_ms, False)
        write_checkpoint_now(machine, AppliedState(metadata))
        create_log(self.disk, metadata)
        self.identity = replace(self.identity, node_id=settings.node_id)
        self.join_cluster(initial_config)

    def _save_identity(self, identity: Identity) -> None:
        write_identity(self.disk, identity)
        self.identity = identity


def _make_old_copy_error(path: Path, evidence: str) -> CorruptionError:
    return CorruptionError(
        str(path), f"it is an old copy of this node's data directory, as {evidence}"
    )


def _load_identity(settings: Settings, host: Host) -> Identity:
    names = host.disk.list_names()
    if IDENTITY_FILE not in names:
        if (
            any(name.startswith("log-") for name in names)
            or (settings.data_directory / STATE_DIRECTORY).exists()
        ):
            raise CorruptionError(str(settings.data_directory / IDENTITY_FILE), "it is missing")
        write_identity(host.disk, Identity(generate_replica_id(host.random), settings.node_id))
    identity = read_identity(host.disk)
    if identity.is_recovering:
        raise StartError(f"the recovery of {settings.data_directory} was interrupted; run it again")
    if identity.divergence_evidence is not None:
        raise DivergenceError(str(settings.data_directory), identity.divergence_evidence)
    if identity.old_copy_evidence is not None:
        raise _make_old_copy_error(settings.data_directory, identity.old_copy_evidence)
    if identity.cluster_version > settings.max_cluster_version:
        raise StartError(
            f"{settings.data_directory} is at cluster version {identity.cluster_version}, "
            f"which cannot be lowered; remove --max-cluster-version {settings.max_cluster_version}"
        )
    if not identity.is_restored and identity.node_id != settings.node_id:
        raise StartError(
            f"the data directory {settings.data_directory} belongs to node {identity.node_id}, "
            f"not node {settings.node_id}"
        )
    return identity
