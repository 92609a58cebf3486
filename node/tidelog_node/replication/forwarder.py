"""Sends proposals and read barriers from any node to the leader, and accepts them there."""

from collections import deque

from tidelog_node.cluster.clock import ClusterClock
from tidelog_node.cluster.frames import (
    BARRIER_REPLY,
    BARRIER_REQUEST,
    encode_frame,
    read_frame_field,
    read_optional_frame_field,
)
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.raft.core import Raft
from tidelog_node.raft.messages import NO_READ_ROUND
from tidelog_node.transport.link import Link


class ReadBarrier:
    """A read-index request. `index` and `time_ms` are set once a majority confirms the leader."""

    def __init__(
        self, read_round: int, origin_id: int, incarnation: int, batch_number: int
    ) -> None:
        self.read_round = read_round
        self.origin_id = origin_id
        self.incarnation = incarnation
        self.batch_number = batch_number
        self.index = 0
        self.time_ms = 0


class Forwarder:
    """Tracks the route to the leader: a link, this node's own Raft, or None."""

    def __init__(self, raft: Raft, peers: PeerTable, clock: ClusterClock) -> None:
        self._raft = raft
        self._peers = peers
        self._clock = clock
        self._route_term = 0
        self._route: object = None
        self._barriers: deque[ReadBarrier] = deque()
        # By origin: its incarnation, and the first and last of the consecutive sequence numbers
        # that this leader has appended. Duplicates in that range are dropped before they enter the
        # log.
        self._appended: dict[int, tuple[int, int, int]] = {}

    def has_route(self) -> bool:
        return self._route is not None

    def refresh_route(self, can_serve: bool) -> bool:
        """Return True if the route or the term changed, so that earlier frames may be lost.

        There is no route unless `can_serve`, since this node could not apply its own proposals.
        """
        raft = self._raft
        route: object = None
        if can_serve:
            route = raft if raft.can_propose else self._get_leader_link()
        if route is self._route and raft.term == self._route_term:
            return False
        if raft.term != self._route_term:
            self._appended.clear()
            self._barriers.clear()
        self._route = route
        self._route_term = raft.term
        return True

    def is_send_buffer_full(self) -> bool:
        link = self._get_leader_link()
        return link is not None and link.is_send_buffer_full()

    def propose(self, proposal: bytes) -> None:
        link = self._get_leader_link()
        if link is None:
            self.accept_proposal(proposal)
        else:
            link.send(proposal, False)

    def request_barrier(self, incarnation: int, batch_number: int) -> None:
        link = self._get_leader_link()
        if link is None:
            self._queue_barrier(self._raft.id, incarnation, batch_number)
        else:
            fields = [incarnation, batch_number, self._raft.term]
            link.send(encode_frame(BARRIER_REQUEST, fields), True)

    def accept_proposal(self, proposal: bytes) -> None:
        raft = self._raft
        if not raft.can_propose or raft.term != self._route_term:
            return
        origin_id = read_frame_field(proposal, 0)
        incarnation = read_frame_field(proposal, 1)
        sequence = read_frame_field(proposal, 2)
        known_incarnation, first_sequence, last_sequence = self._appended.get(origin_id, (0, 0, 0))
        if incarnation != known_incarnation or not first_sequence <= sequence <= last_sequence + 1:
            first_sequence = sequence
        elif sequence <= last_sequence:
            return
        self._appended[origin_id] = (incarnation, first_sequence, sequence)
        raft.clock_ms = self._clock.read_log_time_ms()
        raft.propose(proposal)

    def accept_barrier_request(self, origin_id: int, frame: bytes) -> None:
        incarnation, batch_number = read_frame_field(frame, 0), read_frame_field(frame, 1)
        if self._raft.confirms_read(origin_id, read_optional_frame_field(frame, 2)):
            self._answer_barrier(ReadBarrier(NO_READ_ROUND, origin_id, incarnation, batch_number))
        else:
            self._queue_barrier(origin_id, incarnation, batch_number)

    def answer_barriers(self) -> ReadBarrier | None:
        """Reply to the confirmed barriers. Return the latest that this node itself requested."""
        own_barrier: ReadBarrier | None = None
        while self._barriers and self._barriers[0].read_round <= self._raft.confirmed_read_round:
            barrier = self._barriers.popleft()
            self._answer_barrier(barrier)
            if barrier.origin_id == self._raft.id:
                own_barrier = barrier
        return own_barrier

    def _queue_barrier(self, origin_id: int, incarnation: int, batch_number: int) -> None:
        if self._raft.is_leader and self._raft.term == self._route_term:
            self._barriers.append(
                ReadBarrier(self._raft.request_read_index(), origin_id, incarnation, batch_number)
            )

    def _answer_barrier(self, barrier: ReadBarrier) -> None:
        barrier.index = self._raft.commit_index
        barrier.time_ms = self._clock.read_log_time_ms()
        link = self._peers.get_link(barrier.origin_id)
        if link is not None:
            fields = [barrier.incarnation, barrier.batch_number, barrier.index, barrier.time_ms]
            link.send(encode_frame(BARRIER_REPLY, fields), True)

    def _get_leader_link(self) -> Link | None:
        return self._peers.get_link(self._raft.leader_id)
