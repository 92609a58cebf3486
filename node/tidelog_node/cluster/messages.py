"""The infrequent peer messages, encoded as MessagePack. `frames` has the frequent ones.

Tags and field names are part of the peer protocol, so some are pinned to their original spelling.
"""

import msgspec

from tidelog_node.cluster.applied_state import TermStart
from tidelog_node.cluster.config import ClusterConfig
from tidelog_node.cluster.frames import MESSAGE
from tidelog_node.versions import VERSION_1


class StateDigest(msgspec.Struct, frozen=True):
    """The hash of a replica's state at `index`, computed for the request with `nonce`."""

    nonce: int = 0
    index: int = 0
    # Empty while it is being computed, and if it is cancelled.
    value: str = ""
    is_cancelled: bool = False

    def is_running(self) -> bool:
        return bool(self.index) and not self.value and not self.is_cancelled


class ReplicaProgress(msgspec.Struct, frozen=True, array_like=True):
    """The progress of one run of a replica. In one data directory, it never decreases."""

    # Random for each start of the process.
    run_id: int
    incarnation: int
    synced_index: int


class ArchiveProgress(msgspec.Struct, frozen=True):
    """The progress of the group's archive. Times are log times, and 0 means unknown."""

    # The last entry that is uploaded.
    index: int = 0
    # The latest time to which the archive can be restored.
    restorable_ms: int = 0
    snapshot_ms: int = 0
    gap_count: int = 0


class PeerStatus(
    msgspec.Struct,
    tag="Hello",
    rename={
        "replica_id": "folder_id",
        "configured_node_ids": "listed",
        "initial_config": "founding",
        "config": "roster",
        "is_disk_low": "low_on_disk",
        "has_waiting_clients": "has_blocked_readers",
    },
):
    """The first message on a connection. It is repeated every `STATUS_INTERVAL_TICKS`."""

    node_id: int
    replica_id: int
    incarnation: int
    # The node IDs in its --peers.
    configured_node_ids: list[int]
    endpoints: dict[str, str]
    # The initial configuration of the sender's cluster. None until it has joined one.
    initial_config: ClusterConfig | None
    cluster_id: str
    config: ClusterConfig
    applied_index: int
    synced_index: int
    wall_ms: int
    is_disk_low: bool
    # Blocked readers or subscribers, which deferred replication would delay.
    has_waiting_clients: bool
    digest: StateDigest
    # A build of version 1 sends none of the following fields, and ignores them.
    max_version: int = VERSION_1
    cluster_version: int = VERSION_1
    is_available: bool = True
    # From a leader: the bytes of log per second that the cluster may write, or 0 for no limit.
    write_limit: int = 0
    # The progress that its data directory held when this run started.
    start_progress: ReplicaProgress | None = None
    # By replica ID: the highest progress that the sender has recorded for each other member.
    peer_progress: dict[int, ReplicaProgress] = {}
    is_leader: bool = False
    term_starts: list[TermStart] = []
    archive: ArchiveProgress | None = None


class ChangeMembershipRequest(msgspec.Struct, tag="Reseat", rename={"config": "roster"}):
    """Asks the leader to adopt `config`, if its version is exactly the next one."""

    config: ClusterConfig


class TransferLeadershipRequest(
    msgspec.Struct, tag="Handover", rename={"transferee_id": "folder_id"}
):
    """Asks the leader of `term` to transfer leadership to `transferee_id` (0 for any voter)."""

    term: int
    transferee_id: int


class DigestRequest(msgspec.Struct, tag="DigestRequest"):
    """Asks the leader to log an entry at which every replica hashes its state."""

    nonce: int


class SnapshotOffer(
    msgspec.Struct,
    tag="SnapshotOffer",
    rename={"transfer_id": "transfer", "applied_state": "ledger", "is_in_progress": "under_way"},
):
    """Offers the leader's last checkpoint to a follower. Repeated until the follower replies."""

    transfer_id: int
    term: int
    # The encoded `AppliedState` of the snapshot.
    applied_state: bytes
    total_bytes: int
    # True if chunks have been sent, so that the offer only asks for the outcome of the transfer.
    is_in_progress: bool = False


class SnapshotPull(
    msgspec.Struct, tag="SnapshotPull", rename={"transfer_id": "transfer", "chunk_index": "number"}
):
    """Requests one chunk of a snapshot."""

    transfer_id: int
    chunk_index: int


class SnapshotChunk(
    msgspec.Struct, tag="SnapshotChunk", rename={"transfer_id": "transfer", "chunk_index": "number"}
):
    """The reply to a `SnapshotPull`."""

    transfer_id: int
    chunk_index: int
    # Empty at the end of the snapshot.
    data: bytes


class SnapshotEnd(
    msgspec.Struct,
    tag="SnapshotEnd",
    rename={"transfer_id": "transfer", "is_installed": "installed"},
):
    """Ends a transfer. `is_installed` is also True if the receiver did not need the snapshot."""

    transfer_id: int
    is_installed: bool


LeaderRequest = ChangeMembershipRequest | TransferLeadershipRequest | DigestRequest
PeerMessage = (
    PeerStatus | LeaderRequest | SnapshotOffer | SnapshotPull | SnapshotChunk | SnapshotEnd
)

_decoder: msgspec.msgpack.Decoder[PeerMessage] = msgspec.msgpack.Decoder(PeerMessage)


def encode_message(message: PeerMessage) -> bytes:
    return bytes([MESSAGE]) + msgspec.msgpack.encode(message)


def decode_message(frame: bytes) -> PeerMessage:
    return _decoder.decode(memoryview(frame)[1:])
