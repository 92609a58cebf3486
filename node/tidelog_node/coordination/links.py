"""The links to the nodes of other shards. Of two nodes, the one with the higher shard ID dials."""

from collections.abc import Callable
from typing import Final, final

from tidelog_node.cluster.frames import SHARD_MESSAGE
from tidelog_node.cluster.host import Host
from tidelog_node.coordination.messages import (
    ShardMessage,
    ShardNodeStatus,
    decode_shard_message,
    encode_shard_message,
)
from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.settings import Address
from tidelog_node.sharding.records import FIRST_SHARD_ID, ShardMap
from tidelog_node.transport.link import Link
from tidelog_node.transport.link_handler import LinkHandler
from tidelog_node.versions import VERSION_2

LINK_TICK_MS: Final = 50
_STATUS_INTERVAL_TICKS: Final = 20
_DIAL_INTERVAL_TICKS: Final = 5
_LINK_TIMEOUT_TICKS: Final = 70


@final
class ShardPeer:
    """The other end of one link. `status` is None until its first status arrives."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.status: ShardNodeStatus | None = None
        self.silent_ticks = 0


@final
class ShardLinks(LinkHandler):
    """Keeps a link to every node of every other shard, and exchanges statuses over it."""

    def __init__(self, host: Host, join_addresses: list[Address], log: RateLimitedLogger) -> None:
        # The receiver of calls and replies. A message of None means that the link has closed.
        self.on_message: Callable[[Link, ShardMessage | None], None] | None = None
        self._host = host
        self._join_addresses = join_addresses
        self._log = log
        self._peers: dict[Link, ShardPeer] = {}
        self._own_status: ShardNodeStatus | None = None
        self._shard_map = ShardMap()
        self._ticks = 0

    def tick(self, own_status: ShardNodeStatus, shard_map: ShardMap) -> None:
        is_status_due = own_status != self._own_status or self._ticks % _STATUS_INTERVAL_TICKS == 0
        self._own_status, self._shard_map = own_status, shard_map
        frame = encode_shard_message(own_status) if is_status_due else b""
        for peer in list(self._peers.values()):
            peer.silent_ticks += 1
            if peer.silent_ticks >= _LINK_TIMEOUT_TICKS:
                self._close_link(peer.link)
            elif is_status_due:
                peer.link.send(frame, True)
        if self._ticks % _DIAL_INTERVAL_TICKS == 0:
            self._dial_missing_nodes(own_status.shard_id)
        self._ticks += 1

    def list_nodes(self, shard_id: int) -> list[tuple[ShardNodeStatus, Link]]:
        """Return the connected nodes of a shard, with the one to prefer for requests first."""
        entry = self._shard_map.shards.get(shard_id)
        nodes: dict[int, tuple[ShardNodeStatus, Link]] = {}
        for peer in self._peers.values():
            status = peer.status
            if status is None or status.shard_id != shard_id:
                continue
            # Another token is a removed or a wiped shard. A joining shard has no map yet.
            if status.token == entry.token if entry else not self._shard_map.shards:
                nodes[status.node_id] = (status, peer.link)
        return sorted(nodes.values(), key=_get_preference)

    def get_cluster_version(self) -> int:
        return VERSION_2

    def accepts_empty_secret(self) -> bool:
        return False

    def on_link_opened(self, link: Link) -> None:
        if link in self._peers:
            return
        if self._own_status is None:
            link.close()
        else:
            self._peers[link] = ShardPeer(link)
            link.send(encode_shard_message(self._own_status), True)

    def on_frame(self, link: Link, frame: bytes) -> None:
        peer = self._peers.get(link)
        # The listener sends the status for its own Raft group before it knows what the link is for.
        if peer is None or frame[0] != SHARD_MESSAGE:
            return
        peer.silent_ticks = 0
        message = decode_shard_message(frame)
        if isinstance(message, ShardNodeStatus):
            self._handle_status(peer, message)
        elif peer.status is not None and self.on_message is not None:
            self.on_message(link, message)

    def on_link_closed(self, link: Link) -> None:
        if self._peers.pop(link, None) is not None and self.on_message is not None:
            self.on_message(link, None)

    def _handle_status(self, peer: ShardPeer, status: ShardNodeStatus) -> None:
        assert self._own_status is not None
        own_cluster_id = self._own_status.cluster_id
        if status.cluster_id and own_cluster_id and status.cluster_id != own_cluster_id:
            self._log.warn("a shard of another cluster is refused", shard_id=status.shard_id)
            self._close_link(peer.link)
            return
        if peer.status is None and peer.link.is_outbound:
            for other in list(self._peers.values()):
                if other.link.is_outbound and _is_same_node(other.status, status):
                    self._close_link(peer.link)
                    return
        peer.status = status

    def _close_link(self, link: Link) -> None:
        self.on_link_closed(link)
        link.close()

    def _dial_missing_nodes(self, own_shard_id: int) -> None:
        for shard_id, entry in self._shard_map.shards.items():
            if shard_id < own_shard_id:
                node_ids = {status.node_id for status, _ in self.list_nodes(shard_id)}
                for member in entry.members:
                    if member.node_id not in node_ids:
                        self._host.dial(member.peer_address, self)
        # A node that shard 1 has removed keeps its link, but cannot provide the map.
        is_joined = any(status.is_available for status, _ in self.list_nodes(FIRST_SHARD_ID))
        if own_shard_id != FIRST_SHARD_ID and not is_joined:
            for address in self._join_addresses:
                self._host.dial(str(address), self)


def _get_preference(node: tuple[ShardNodeStatus, Link]) -> tuple[bool, int, bool, int]:
    status = node[0]
    return not status.is_available, -status.term, not status.is_leader, status.node_id


def _is_same_node(status: ShardNodeStatus | None, other: ShardNodeStatus) -> bool:
    return status is not None and (status.token, status.node_id) == (other.token, other.node_id)
