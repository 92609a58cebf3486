"""The messages between the members of a group. Any may be lost, duplicated or reordered."""

from enum import Enum
from typing import Final, final

from tidelog_node.raft.entries import Entry

# The read round of a heartbeat that only announces a commit index and needs no response.
NO_READ_ROUND: Final = 0


class VotePurpose(Enum):
    """Why a vote is requested. The values are part of the wire format."""

    # §9.6: asks whether the vote would be granted, and changes no term or vote.
    PRE_VOTE = 0
    ELECTION = 1
    # §3.10: an election after TimeoutNow, in which members vote despite an active leader.
    TRANSFER = 2


class RaftMessage:
    """The fields that all messages share. `sender` and `recipient` are member IDs."""

    def __init__(self, sender: int, recipient: int, term: int) -> None:
        self.sender = sender
        self.recipient = recipient
        self.term = term


@final
class AppendEntries(RaftMessage):
    """The entries after (`prev_index`, `prev_term`). Without entries, it probes for that entry."""

    def __init__(
        self,
        sender: int,
        recipient: int,
        term: int,
        prev_index: int,
        prev_term: int,
        commit_index: int,
        entries: list[Entry],
    ) -> None:
        super().__init__(sender, recipient, term)
        self.prev_index = prev_index
        self.prev_term = prev_term
        self.commit_index = commit_index
        self.entries = entries


@final
class AppendAccepted(RaftMessage):
    """The sender's log matches the leader's up to `matched_index`, durably up to `synced_index`."""

    def __init__(
        self, sender: int, recipient: int, term: int, matched_index: int, synced_index: int
    ) -> None:
        super().__init__(sender, recipient, term)
        self.matched_index = matched_index
        self.synced_index = synced_index


@final
class AppendRejected(RaftMessage):
    """The sender has no matching entry at `prev_index`, and none after `hint_index` can match.

    The hint lets the leader skip a whole conflicting term in one round trip.
    """

    def __init__(
        self,
        sender: int,
        recipient: int,
        term: int,
        prev_index: int,
        hint_index: int,
        hint_term: int,
    ) -> None:
        super().__init__(sender, recipient, term)
        self.prev_index = prev_index
        self.hint_index = hint_index
        self.hint_term = hint_term


@final
class LeaderSynced(RaftMessage):
    """The leader has synced up to `index`, and forms a quorum with the recipient.

    So each of those entries is committed as soon as the recipient has synced it too.
    """

    def __init__(self, sender: int, recipient: int, term: int, index: int) -> None:
        super().__init__(sender, recipient, term)
        self.index = index


@final
class Heartbeat(RaftMessage):
    """Maintains leadership, and carries the commit index and the ReadIndex round (§6.4).

    `match_index` tells a restarted follower which entries it had acknowledged.
    """

    def __init__(
        self,
        sender: int,
        recipient: int,
        term: int,
        match_index: int,
        commit_index: int,
        read_round: int,
    ) -> None:
        super().__init__(sender, recipient, term)
        self.match_index = match_index
        self.commit_index = commit_index
        self.read_round = read_round


@final
class HeartbeatResponse(RaftMessage):
    """Confirms that the sender still followed the leader when it received `read_round`."""

    def __init__(self, sender: int, recipient: int, term: int, read_round: int) -> None:
        super().__init__(sender, recipient, term)
        self.read_round = read_round


@final
class VoteRequest(RaftMessage):
    """The dissertation's RequestVote. In a PreVote, `term` is the sender's current term plus 1."""

    def __init__(
        self,
        sender: int,
        recipient: int,
        term: int,
        purpose: VotePurpose,
        last_index: int,
        last_term: int,
    ) -> None:
        super().__init__(sender, recipient, term)
        self.purpose = purpose
        self.last_index = last_index
        self.last_term = last_term


@final
class VoteResponse(RaftMessage):
    """Carries the sender's term, except that a granted PreVote carries the request's term."""

    def __init__(
        self, sender: int, recipient: int, term: int, is_pre_vote: bool, is_granted: bool
    ) -> None:
        super().__init__(sender, recipient, term)
        self.is_pre_vote = is_pre_vote
        self.is_granted = is_granted


@final
class TimeoutNow(RaftMessage):
    """Tells the transferee of a leadership transfer to start an election at once (§3.10)."""
