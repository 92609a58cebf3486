"""The links to other nodes, and the last status of each node."""

from typing import Final

from librt.strings import BytesWriter

from tidelog_node.cluster.messages import PeerMessage, PeerStatus, encode_message
from tidelog_node.cluster.timeouts import PEER_TIMEOUT_TICKS, STATUS_INTERVAL_TICKS
from tidelog_node.limits import MIB
from tidelog_node.raft import codec
from tidelog_node.raft.membership import NO_NODE_ID
from tidelog_node.raft.messages import AppendEntries, Heartbeat, RaftMessage
from tidelog_node.transport.link import Link

_REACHABLE_TICKS: Final = 5 * STATUS_INTERVAL_TICKS
_EAGER_REPLICATION_TICKS: Final = 5 * STATUS_INTERVAL_TICKS
_MAX_PREFIX_BYTES: Final = MIB
_MAX_COMMIT_DELAY_TICKS: Final = 4


class Peer:
    """The other end of one link. `status` is None until its first status arrives."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.status: PeerStatus | None = None
        self.replica_id = NO_NODE_ID
        self.silent_ticks = 0
        # Only a peer in this cluster may send anything other than its status.
        self.is_in_cluster = False
        self.eager_ticks = 0
        # The frames to send before the next Raft message.
        self.prefix: BytesWriter | None = None


def _limit_commit_index(message: RaftMessage, max_index: int) -> None:
    """Raft allows this, because a follower keeps the highest commit index that it receives."""
    if isinstance(message, (AppendEntries, Heartbeat)) and message.commit_index > max_index:
        message.commit_index = max_index


class PeerTable:
    """Keeps one link for each peer, closes silent links, and sends messages by replica ID."""

    def __init__(self, replica_id: int, deferred_follower_ids: set[int]) -> None:
        self.by_link: dict[Link, Peer] = {}
        # The peers that have sent a status.
        self.by_replica_id: dict[int, Peer] = {}
        # By replica ID, for members of this cluster. Kept after their links close.
        self.last_statuses: dict[int, PeerStatus] = {}
        self._replica_id = replica_id
        self._deferred_follower_ids = deferred_follower_ids
        # While any of these ticks remain, a deferred follower is told of no higher commit index.
        self._commit_delay_ticks = 0
        self._max_reported_commit_index = 0

    def record_status(self, peer: Peer, status: PeerStatus, is_in_cluster: bool) -> None:
        previous_peer = self.by_replica_id.get(status.replica_id)
        peer.status = status
        peer.replica_id = status.replica_id
        peer.is_in_cluster = is_in_cluster
        if peer.is_in_cluster:
            self.last_statuses[status.replica_id] = status
        if status.has_waiting_clients:
            self.request_eager_replication(peer)
        if previous_peer is not None and previous_peer is not peer:
            if self._should_keep_old_link(previous_peer, peer):
                self.close_link(peer.link)
                return
            self.close_link(previous_peer.link)
        self.by_replica_id[status.replica_id] = peer

    def close_link(self, link: Link) -> None:
        self.remove_link(link)
        link.close()

    def remove_link(self, link: Link) -> int:
        """Remove `link`. Return the replica ID that is now unreachable, or NO_NODE_ID."""
        peer = self.by_link.pop(link, None)
        if peer is None or self.by_replica_id.get(peer.replica_id) is not peer:
            return NO_NODE_ID
        del self.by_replica_id[peer.replica_id]
        self._deferred_follower_ids.add(peer.replica_id)
        return peer.replica_id

    def tick(self) -> None:
        self._commit_delay_ticks = max(self._commit_delay_ticks - 1, 0)
        for peer in list(self.by_link.values()):
            peer.silent_ticks += 1
            if peer.eager_ticks:
                peer.eager_ticks -= 1
            elif peer.is_in_cluster:
                self._deferred_follower_ids.add(peer.replica_id)
            if peer.silent_ticks >= PEER_TIMEOUT_TICKS:
                self.close_link(peer.link)

    def get_link(self, replica_id: int) -> Link | None:
        peer = self.by_replica_id.get(replica_id)
        return peer.link if peer is not None and peer.is_in_cluster else None

    def get_status(self, replica_id: int) -> PeerStatus | None:
        """Return the last status of a connected peer."""
        peer = self.by_replica_id.get(replica_id)
        return None if peer is None else peer.status

    def request_eager_replication(self, peer: Peer) -> None:
        """Stop deferring replication to `peer` for a second, as a client may be waiting there."""
        peer.eager_ticks = _EAGER_REPLICATION_TICKS
        self._deferred_follower_ids.discard(peer.replica_id)

    def request_eager_replication_for_all(self) -> None:
        for peer in self.by_replica_id.values():
            self.request_eager_replication(peer)

    def send_raft_message(self, message: RaftMessage) -> None:
        peer = self.by_replica_id.get(message.recipient)
        if peer is None or not peer.is_in_cluster:
            return
        if self._commit_delay_ticks and message.recipient in self._deferred_follower_ids:
            _limit_commit_index(message, self._max_reported_commit_index)
        prefix = b"" if peer.prefix is None else peer.prefix.getvalue()
        peer.prefix = None
        if isinstance(message, AppendEntries):
            peer.link.send(codec.gather_append_entries(message).join(prefix), False)
            return
        if prefix:
            peer.link.send(prefix, False)
        writer = BytesWriter()
        codec.encode_message(message, writer)
        peer.link.send(writer.getvalue(), True)

    def delay_commit(self, index: int) -> None:
        """Briefly keep the commit of `index` from the followers on which no client waits."""
        self._commit_delay_ticks = _MAX_COMMIT_DELAY_TICKS
        self._max_reported_commit_index = index - 1

    def end_commit_delay(self) -> None:
        self._commit_delay_ticks = 0

    def queue_prefix(self, frame: bytes, excluded_id: int) -> None:
        """Send an optional `frame` to each peer with its next Raft message, unless it is behind."""
        for peer in self.by_replica_id.values():
            if peer.replica_id == excluded_id or peer.link.is_send_buffer_full():
                continue
            prefix = peer.prefix
            if prefix is None:
                prefix = peer.prefix = BytesWriter()
            if len(prefix) < _MAX_PREFIX_BYTES:
                prefix.write(frame)

    def send_message(self, replica_id: int, message: PeerMessage, is_urgent: bool = True) -> None:
        link = self.get_link(replica_id)
        if link is not None:
            link.send(encode_message(message), is_urgent)

    def get_applied_index(self, replica_id: int) -> int:
        """Return the applied index that a member last reported, or 0 if it never has."""
        status = self.last_statuses.get(replica_id)
        return 0 if status is None else status.applied_index

    def get_reachable_statuses(self) -> list[PeerStatus]:
        """Return the last status of every reachable node, including nodes of other clusters."""
        return [
            peer.status
            for peer in self.by_replica_id.values()
            if peer.status is not None and peer.silent_ticks < _REACHABLE_TICKS
        ]

    def is_running(self, replica_id: int, incarnation: int) -> bool:
        """Return True if a peer is reachable, and has not moved on from `incarnation`."""
        peer = self.by_replica_id.get(replica_id)
        if peer is None or peer.status is None:
            return False
        return peer.silent_ticks < _REACHABLE_TICKS and peer.status.incarnation <= incarnation

    def _should_keep_old_link(self, old_peer: Peer, new_peer: Peer) -> bool:
        """Break the tie when both nodes dial at once, so that both keep the same link."""
        assert old_peer.status is not None and new_peer.status is not None
        if old_peer.status.incarnation != new_peer.status.incarnation:
            return old_peer.status.incarnation > new_peer.status.incarnation
        prefers_outbound = self._replica_id < new_peer.replica_id
        return (
            old_peer.link.is_outbound == prefers_outbound
            and new_peer.link.is_outbound != prefers_outbound
        )
