"""Checks Raft's safety properties (dissertation figure 3.2) while a `RaftGroup` runs."""

from tidelog_node.raft.messages import VotePurpose, VoteRequest, VoteResponse


class RaftInvariantChecker:
    """Records all votes, leaders and commits, and asserts that they are consistent."""

    def __init__(self, members):
        # Every entry that any member has committed, in order.
        self.committed = []
        self._members = members
        # The term in which each entry of `committed` was committed.
        self._commit_terms = []
        self._leaders_by_term = {}
        # Maps (member ID, term) to the candidate that received the vote.
        self._votes = {}

    def check_vote(self, message):
        """Assert that a vote in `message` is durable, and the sender's only vote in that term."""
        if isinstance(message, VoteResponse) and message.is_granted and not message.is_pre_vote:
            candidate_id = message.recipient
        elif isinstance(message, VoteRequest) and message.purpose is not VotePurpose.PRE_VOTE:
            candidate_id = message.sender
        else:
            return
        voter_id, term = message.sender, message.term
        first_vote = self._votes.setdefault((voter_id, term), candidate_id)
        assert first_vote == candidate_id, f"member {voter_id} voted twice in term {term}"
        storage = self._members[voter_id].storage
        assert (storage.term, storage.voted_for) == (term, candidate_id), (
            f"member {voter_id} sent its vote of term {term} before syncing it"
        )

    def check_leader(self, raft):
        """Assert Election Safety and Leader Completeness."""
        if not raft.is_leader or self._leaders_by_term.get(raft.term) is raft:
            return
        assert raft.term not in self._leaders_by_term, f"two leaders in term {raft.term}"
        self._leaders_by_term[raft.term] = raft
        for entry, commit_term in zip(self.committed, self._commit_terms, strict=True):
            assert commit_term > raft.term or _includes_entry(raft.log.metadata, entry), (
                f"leader {raft.id} lacks committed entry {entry.index}"
            )

    def check_commits(self, raft):
        """Record the entries that `raft` is first to commit, or compare with those recorded."""
        if raft.commit_index <= len(self.committed):
            index = raft.commit_index
            assert not index or _includes_entry(raft.log.metadata, self.committed[index - 1])
            return
        while len(self.committed) < raft.commit_index:
            entry = raft.log.read_entries(len(self.committed) + 1, raft.commit_index, 1)[0]
            assert not self.committed or entry.time_ms >= self.committed[-1].time_ms
            self.committed.append(entry)
            self._commit_terms.append(raft.term)
        self._check_durability(self.committed[-1])

    def _check_durability(self, entry):
        """Assert that if all members lost power now, none without `entry` could be elected."""
        logs = {
            member_id: member.storage.build_log_metadata()
            for member_id, member in self._members.items()
        }
        log_ends = {member_id: (log.last_term, log.last_index) for member_id, log in logs.items()}
        for member_id, log in logs.items():
            voters = log.membership.voters
            if member_id in voters and not _includes_entry(log, entry):
                vote_count = sum(log_ends[voter] <= log_ends[member_id] for voter in voters)
                assert 2 * vote_count <= len(voters), (
                    f"committed entry {entry.index} can still be lost"
                )


def _includes_entry(metadata, entry):
    return entry.index < metadata.base_index or metadata.has_entry(entry.index, entry.term)
