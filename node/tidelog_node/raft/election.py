"""Leader election (§3.4), with PreVote (§9.6) and protection from disruptive servers (§4.2.3).

Staggered elections depart from the dissertation, which relies on randomized timeouts alone. When
the connection to the leader breaks, voters campaign one after another in order of ID, starting at
the next tick. A crashed leader is then replaced in a few ticks instead of 12 to 23, without a split
vote. Only timing changes: the rules for granting a vote, and therefore safety, stay the same.
"""

from random import Random
from typing import Final, final

from tidelog_node.raft.config import ELECTION_TIMEOUT_TICKS
from tidelog_node.raft.log import RaftLog
from tidelog_node.raft.membership import NO_NODE_ID
from tidelog_node.raft.messages import RaftMessage, VotePurpose, VoteRequest, VoteResponse

# In a staggered election, the delay between one voter's campaign and the next voter's.
_STAGGER_TICKS: Final = 3
# Two PreVote campaigns count as simultaneous if one is younger than this when the other arrives.
_SIMULTANEOUS_TICKS: Final = 2


@final
class Election:
    """One member's current term, vote and election timer, and the leader that it recognizes.

    Methods append the messages to send to `out`.
    """

    def __init__(
        self, own_id: int, term: int, voted_for: int, log: RaftLog, random: Random
    ) -> None:
        self.term = term
        self.voted_for = voted_for
        self.leader_id = NO_NODE_ID
        # Whether `term` and `voted_for` are on disk.
        self.is_vote_synced = True
        self._id = own_id
        self._log = log
        self._random = random
        # None unless this member is a candidate or a pre-candidate.
        self._granted_votes: set[int] | None = None
        self._is_pre_candidate = False
        self._elapsed_ticks = 0
        self._timeout_ticks = 0
        # Sending a vote before it is on disk would allow a second vote after a restart.
        self._messages_awaiting_sync: list[RaftMessage] = []
        self._reset_timer()

    def is_leader(self) -> bool:
        return self.leader_id == self._id

    def is_campaigning(self) -> bool:
        return self._granted_votes is not None

    def tick(self, out: list[RaftMessage]) -> None:
        """Advance the election timer of a member that is not the leader."""
        self._elapsed_ticks += 1
        if self._elapsed_ticks >= self._timeout_ticks:
            self.leader_id = NO_NODE_ID
            # While the previous vote is being synced, a new one would only queue behind it.
            if self.can_campaign() and self.is_vote_synced:
                self.start_campaign(VotePurpose.PRE_VOTE, out)

    def enter_term(self, term: int) -> None:
        self.step_down()
        self.term = term
        self.voted_for = NO_NODE_ID
        self.is_vote_synced = False
        self._messages_awaiting_sync.clear()

    def step_down(self) -> None:
        """End any leadership or campaign, and forget the leader."""
        if self.is_leader():
            self._reset_timer()
        self._granted_votes = None
        self.leader_id = NO_NODE_ID

    def record_leader_contact(self, leader_id: int) -> None:
        """Record a message from the leader of the current term."""
        if self.leader_id == NO_NODE_ID:
            self.leader_id = leader_id
            self._granted_votes = None
            self._reset_timer()
        self._elapsed_ticks = 0

    def report_unreachable(self, member_id: int) -> None:
        """Schedule a staggered election if `member_id` is the leader that this member follows."""
        if member_id == self.leader_id and member_id != NO_NODE_ID and not self.is_leader():
            self.leader_id = NO_NODE_ID
            self._elapsed_ticks = 0
            voters = self._log.metadata.membership.voters
            earlier_voters = [voter for voter in voters if voter != member_id and voter < self._id]
            self._timeout_ticks = 1 + _STAGGER_TICKS * len(earlier_voters)

    def can_campaign(self) -> bool:
        # §4.2.2: a voter whose removal is uncommitted may be the only member that can win.
        # A restart loses the commit index, but every change before the latest is committed.
        metadata = self._log.metadata
        committed_index = max(self._log.commit_index, metadata.membership_index - 1)
        return (
            self._id in metadata.membership.voters
            or self._id in metadata.get_membership(committed_index).voters
        )

    def start_campaign(self, purpose: VotePurpose, out: list[RaftMessage]) -> None:
        self._is_pre_candidate = purpose is VotePurpose.PRE_VOTE
        if self._is_pre_candidate:
            term, queue = self.term + 1, out
        else:
            self.enter_term(self.term + 1)
            self.voted_for = self._id
            term, queue = self.term, self._messages_awaiting_sync
        self._granted_votes = {self._id}
        self._reset_timer()
        last_index, last_term = self._log.metadata.last_index, self._log.metadata.last_term
        for voter in self._log.metadata.membership.voters:
            if voter != self._id:
                queue.append(VoteRequest(self._id, voter, term, purpose, last_index, last_term))
        self._count_votes(out)

    def handle_vote_request(self, request: VoteRequest, out: list[RaftMessage]) -> None:
        # §4.2.3: while the leader is active, only the leader's own transfer may replace it.
        if self._has_active_leader() and request.purpose is not VotePurpose.TRANSFER:
            return
        is_pre_vote = request.purpose is VotePurpose.PRE_VOTE
        if request.term > self.term and not is_pre_vote:
            self.enter_term(request.term)
        can_vote = request.term > self.term or (
            request.term == self.term and self.voted_for in (NO_NODE_ID, request.sender)
        )
        # §3.6.1: a leader with an older log could overwrite committed entries.
        own_log_end = (self._log.metadata.last_term, self._log.metadata.last_index)
        is_log_stale = (request.last_term, request.last_index) < own_log_end
        if is_log_stale and self._timeout_ticks < ELECTION_TIMEOUT_TICKS:
            # An earlier voter in a staggered election cannot win, so campaign at the next tick.
            self._timeout_ticks = 0
        if not can_vote or is_log_stale or (is_pre_vote and self._has_tie_break_priority(request)):
            out.append(VoteResponse(self._id, request.sender, self.term, is_pre_vote, False))
            return
        if not is_pre_vote:
            self._granted_votes = None
            self._reset_timer()
            if self.voted_for == NO_NODE_ID:
                self.voted_for = request.sender
                self.is_vote_synced = False
        queue = out if is_pre_vote or self.is_vote_synced else self._messages_awaiting_sync
        queue.append(VoteResponse(self._id, request.sender, request.term, is_pre_vote, True))

    def handle_vote_response(self, response: VoteResponse, out: list[RaftMessage]) -> None:
        if not response.is_granted:
            if response.term > self.term:
                self.enter_term(response.term)
            return
        is_for_current_campaign = (
            response.is_pre_vote == self._is_pre_candidate
            and response.term == self.term + int(response.is_pre_vote)
        )
        if is_for_current_campaign and self._granted_votes is not None:
            self._granted_votes.add(response.sender)
            self._count_votes(out)

    def record_synced_vote(self, term: int, voted_for: int, out: list[RaftMessage]) -> None:
        """Record that `term` and `voted_for` are on disk, and release what waited for them."""
        if not self.is_vote_synced and term == self.term and voted_for == self.voted_for:
            self.is_vote_synced = True
            out.extend(self._messages_awaiting_sync)
            self._messages_awaiting_sync.clear()
            self._count_votes(out)

    def _has_active_leader(self) -> bool:
        return self.leader_id != NO_NODE_ID and (
            self.is_leader() or self._elapsed_ticks < ELECTION_TIMEOUT_TICKS
        )

    def _has_tie_break_priority(self, request: VoteRequest) -> bool:
        """Of two simultaneous pre-candidates with equal logs, only the lower ID proceeds.

        Otherwise both would pass PreVote and then split the vote.
        """
        return (
            self._is_pre_candidate
            and self.is_campaigning()
            and self._elapsed_ticks < _SIMULTANEOUS_TICKS
            and request.last_term == self._log.metadata.last_term
            and request.last_index == self._log.metadata.last_index
            and self._id < request.sender
        )

    def _count_votes(self, out: list[RaftMessage]) -> None:
        if self._granted_votes is None:
            return
        membership = self._log.metadata.membership
        if len(self._granted_votes.intersection(membership.voters)) < membership.quorum_size:
            return
        if self._is_pre_candidate:
            self.start_campaign(VotePurpose.ELECTION, out)
        elif self.is_vote_synced:
            self._granted_votes = None
            self.leader_id = self._id

    def _reset_timer(self) -> None:
        self._elapsed_ticks = 0
        jitter_ticks = self._random.randrange(ELECTION_TIMEOUT_TICKS)
        self._timeout_ticks = ELECTION_TIMEOUT_TICKS + jitter_ticks
