"""One member of a Raft group, and its interface to the driver that performs the I/O.

The driver calls `tick`, `step`, `propose` and `request_read_index`. After any of these, and after
`end_write`, it collects the pending work, in any order:

- `take_messages`: send them at once. No message acknowledges more than is already on disk.
- `begin_write`: make the batch durable, then call `end_write`. Only one batch is in flight at a
  time, and all other calls may continue meanwhile.
- `take_committed_entries`: apply them to the state machine.
- `take_snapshot_requests`: send each of these members a snapshot, then call `end_snapshot`.
- `confirmed_read_round`: reads up to this round may run once `commit_index` is applied.
"""

from enum import StrEnum
from random import Random
from typing import Final, final

from tidelog_node.raft.config import RaftConfig
from tidelog_node.raft.election import Election
from tidelog_node.raft.entries import COMMAND, MEMBERSHIP, Entry, SnapshotMetadata
from tidelog_node.raft.follower import Follower
from tidelog_node.raft.leader import Leader
from tidelog_node.raft.log import RaftLog
from tidelog_node.raft.membership import NO_NODE_ID, Membership
from tidelog_node.raft.messages import (
    NO_READ_ROUND,
    AppendEntries,
    Heartbeat,
    HeartbeatResponse,
    LeaderSynced,
    RaftMessage,
    TimeoutNow,
    VotePurpose,
    VoteRequest,
    VoteResponse,
)
from tidelog_node.raft.progress import FollowerProgress
from tidelog_node.raft.storage import EntryReader, PersistentState, WriteBatch

_DEFAULT_CONFIG: Final = RaftConfig()


class RaftRole(StrEnum):
    """A member's role. The values appear in status reports. A pre-candidate is a CANDIDATE."""

    LEADER = "leader"
    CANDIDATE = "candidate"
    FOLLOWER = "follower"
    LEARNER = "learner"


@final
class Raft:
    """Routes the driver's calls to the `Election`, and to the current `Leader` or `Follower`."""

    def __init__(
        self,
        own_id: int,
        state: PersistentState,
        reader: EntryReader,
        random: Random,
        config: RaftConfig = _DEFAULT_CONFIG,
    ) -> None:
        self.id = own_id
        # Set by the driver. A leader timestamps entries with it, unless log time would decrease.
        self.clock_ms = 0
        # Set by the driver: members on which no client waits, so their replication may be deferred.
        self.deferred_follower_ids: set[int] = set()
        # Set by the driver once every member can decode `LeaderSynced`.
        self.can_announce_syncs = False
        self.log = RaftLog(state, reader)
        self._config = config
        self._election = Election(own_id, state.term, state.voted_for, self.log, random)
        self._leader: Leader | None = None
        self._follower: Follower | None = None
        # Read rounds keep increasing across terms, so a later term never reuses a round.
        self._last_read_round = NO_READ_ROUND
        self._outbox: list[RaftMessage] = []
        self._is_writing = False
        # A snapshot can reach the disk before its term does.
        self._advance_term(self.log.metadata.last_term)
        self._campaign_if_sole_voter()

    @property
    def term(self) -> int:
        return self._election.term

    @property
    def leader_id(self) -> int:
        """The leader that this member recognizes, or NO_NODE_ID."""
        return self._election.leader_id

    @property
    def is_leader(self) -> bool:
        return self._leader is not None

    @property
    def role(self) -> RaftRole:
        if self._leader is not None:
            return RaftRole.LEADER
        if self._election.is_campaigning():
            return RaftRole.CANDIDATE
        return RaftRole.FOLLOWER if self.id in self.membership.voters else RaftRole.LEARNER

    @property
    def membership(self) -> Membership:
        """The latest membership in the log, which may be uncommitted."""
        return self.log.metadata.membership

    @property
    def commit_index(self) -> int:
        return self.log.commit_index

    @property
    def last_index(self) -> int:
        return self.log.metadata.last_index

    @property
    def followers(self) -> dict[int, FollowerProgress]:
        """The progress of every other member, by ID. Empty unless this member is the leader."""
        return {} if self._leader is None else self._leader.followers

    @property
    def can_propose(self) -> bool:
        """True on a leader, except during a leadership transfer."""
        return self._leader is not None and self._leader.transferee_id is None

    @property
    def can_change_membership(self) -> bool:
        # Until it commits in its own term, a leader may be unaware of an earlier leader's change,
        # and the two memberships could have disjoint quorums.
        return (
            self._leader is not None
            and self.can_propose
            and self._leader.has_committed_in_term()
            and self.log.metadata.membership_index <= self.log.commit_index
        )

    @property
    def confirmed_read_round(self) -> int:
        return NO_READ_ROUND if self._leader is None else self._leader.confirmed_read_round

    def bootstrap(self, membership: Membership) -> None:
        """Set the initial membership of a member that has no term and no entries yet."""
        assert self.term == 0 and self.last_index == 0
        self.log.reset(SnapshotMetadata(0, 0, 0, membership))
        self._campaign_if_sole_voter()

    def tick(self) -> None:
        self._evict_entries()
        if self._leader is None:
            self._election.tick(self._outbox)
        else:
            self._leader.tick()
            if not self._leader.is_quorum_active():
                self._election.step_down()
        self._update_role()

    def step(self, message: RaftMessage) -> None:
        """Process a message from another member."""
        out = self._outbox
        if isinstance(message, VoteRequest):
            self._election.handle_vote_request(message, out)
            self._update_role()
        elif isinstance(message, VoteResponse):
            self._election.handle_vote_response(message, out)
            self._update_role()
        elif message.term < self.term:
            if isinstance(message, Heartbeat):  # The newer term makes a stale leader step down.
                out.append(HeartbeatResponse(self.id, message.sender, self.term, NO_READ_ROUND))
        else:
            self._advance_term(message.term)
            if isinstance(message, AppendEntries):
                self._become_follower(message.sender).handle_append_entries(message, out)
            elif isinstance(message, Heartbeat):
                self._become_follower(message.sender).handle_heartbeat(message, out)
            elif isinstance(message, LeaderSynced):
                self._become_follower(message.sender).handle_leader_synced(message)
            elif isinstance(message, TimeoutNow):
                if self._election.can_campaign():
                    self._election.start_campaign(VotePurpose.TRANSFER, out)
                    self._update_role()
            elif self._leader is not None:
                self._leader.step(message)
                self._step_down_if_removed(self._leader)

    def propose(self, data: bytes) -> int:
        """Append a command and return its index. Return 0 if `can_propose` is false."""
        return self._append_entry(COMMAND, data) if self.can_propose else 0

    def propose_membership(self, membership: Membership) -> int:
        """Append `membership` and return its index. Return 0 unless `can_change_membership`."""
        if self._leader is None or not self.can_change_membership:
            return 0
        self.membership.validate_change(membership)
        index = self._append_entry(MEMBERSHIP, membership.encode())
        self._leader.update_followers()
        return index

    def request_read_index(self) -> int:
        """Return the ReadIndex round (§6.4) that a new read must wait for.

        Return NO_READ_ROUND if this member is not the leader.
        """
        if self._leader is None:
            return NO_READ_ROUND
        self._leader.is_read_round_requested = True
        return self._leader.read_round + 1

    def confirms_read(self, member_id: int, term: int) -> bool:
        """Return True if a read of another member may run at `commit_index`, without a round.

        That member must have been in `term` at some time after the read arrived.
        """
        return self._leader is not None and self._leader.confirms_read(member_id, term)

    def transfer_leadership(self, transferee_id: int = NO_NODE_ID) -> int:
        """Start a leadership transfer (§3.10), by default to the most up-to-date active voter.

        Return the transferee's ID, or NO_NODE_ID if no transfer was started.
        """
        if self._leader is None:
            return NO_NODE_ID
        target_id = transferee_id or self._leader.choose_transferee()
        if target_id is None or target_id == self.id or target_id not in self.membership.voters:
            return NO_NODE_ID
        self._leader.begin_transfer(target_id)
        return target_id

    def report_unreachable(self, member_id: int) -> None:
        """Report a broken connection. If `member_id` is the leader, an election starts early.

        A false report is harmless: PreVote fails while a quorum still receives heartbeats.
        """
        self._election.report_unreachable(member_id)

    def take_messages(self) -> list[RaftMessage]:
        out = self._outbox
        self._outbox = []
        if self._leader is not None:
            self._leader.collect_messages(out, self.deferred_follower_ids)
            if self.can_announce_syncs:
                self._leader.announce_sync(out)
        elif self._follower is not None and self._election.is_vote_synced:
            self._follower.collect_messages(out)
        return out

    def begin_write(self) -> WriteBatch | None:
        """Return the next batch to make durable, or None if there is none or one is in flight."""
        election = self._election
        if self._is_writing or (election.is_vote_synced and not self.log.has_unwritten_changes()):
            return None
        self._is_writing = True
        return self.log.begin_write(election.term, election.voted_for)

    def end_write(self, batch: WriteBatch) -> None:
        assert self._is_writing
        self._is_writing = False
        self.log.end_write()
        if self.log.tail_bytes > self._config.max_tail_bytes:
            self._evict_entries()
        if self._leader is not None:
            self._leader.advance_commit_index()
            self._step_down_if_removed(self._leader)
        else:
            self._election.record_synced_vote(batch.term, batch.voted_for, self._outbox)
            self._update_role()
            if self._follower is not None:
                self._follower.advance_commit_index()

    def has_committed_entries(self) -> bool:
        # Applying waits until the term is synced, so no checkpoint has a later term than the log.
        return self.log.applied_index < self.log.commit_index and self._election.is_vote_synced

    def take_committed_entries(self, max_bytes: int) -> list[Entry]:
        """Return the next entries to apply. They may not be on this member's disk yet."""
        if not self.has_committed_entries():
            return []
        log = self.log
        entries = log.read_entries(log.applied_index + 1, log.commit_index, max_bytes)
        log.applied_index = entries[-1].index
        return entries

    def rewind_applied_index(self, applied_index: int) -> None:
        """Make `take_committed_entries` return the entries after `applied_index` again."""
        assert self.log.metadata.base_index <= applied_index <= self.log.applied_index
        self.log.applied_index = applied_index

    def compact_log(self, index: int) -> None:
        """Discard the entries up to `index`, which a durable checkpoint must cover."""
        self.log.compact(index)

    def take_snapshot_requests(self) -> list[int]:
        """Return the IDs of the followers that need a snapshot."""
        if self._leader is None:
            return []
        member_ids = self._leader.snapshot_requests
        self._leader.snapshot_requests = []
        return member_ids

    def end_snapshot(self, member_id: int, index: int) -> None:
        """Report that the member installed or did not need the snapshot at `index`.

        An `index` of 0 means that the transfer failed.
        """
        if self._leader is not None:
            self._leader.end_snapshot(member_id, index)

    def needs_snapshot(self, index: int, term: int) -> bool:
        return index > self.log.commit_index and not self.log.metadata.has_entry(index, term)

    def restore_snapshot(self, snapshot: SnapshotMetadata) -> None:
        """Report that `snapshot` is durably installed. Applying continues after its index."""
        log = self.log
        assert snapshot.index >= log.metadata.base_index
        self._advance_term(snapshot.term)
        if log.metadata.has_entry(snapshot.index, snapshot.term):
            # Keep the later entries: this member may have acknowledged them.
            log.commit_index = max(log.commit_index, snapshot.index)
            log.applied_index = snapshot.index
        else:
            if self._follower is None:
                self._step_down()
            log.reset(snapshot)
        if self._follower is not None:
            self._follower.acknowledge_committed(snapshot.index)

    def _append_entry(self, kind: int, data: bytes) -> int:
        metadata = self.log.metadata
        time_ms = max(metadata.last_time_ms, self.clock_ms)
        self.log.append(Entry(metadata.last_index + 1, self.term, time_ms, kind, data))
        return metadata.last_index

    def _evict_entries(self) -> None:
        needed_index = self.log.applied_index + 1
        if self._leader is not None:
            needed_index = min(needed_index, self._leader.get_oldest_unsent_index())
        self.log.evict_entries(needed_index, self._config.max_tail_bytes)

    def _campaign_if_sole_voter(self) -> None:
        if self.membership.voters == (self.id,):
            self._election.start_campaign(VotePurpose.ELECTION, self._outbox)
            self._update_role()

    def _advance_term(self, term: int) -> None:
        if term > self.term:
            self._election.enter_term(term)
            self._update_role()

    def _update_role(self) -> None:
        """Create or drop the `Leader` and the `Follower` after the `Election` may have changed."""
        if self._follower is not None and self._follower.term != self.term:
            self._follower = None
        if self._election.is_leader():
            if self._leader is None:
                self._become_leader()
        elif self._leader is not None:
            self._last_read_round = self._leader.read_round + 1
            self._leader = None

    def _become_leader(self) -> None:
        self._leader = Leader(self.id, self.term, self.log, self._config, self._last_read_round + 1)
        if self.last_index == 0:
            # The first entry is the initial membership, so a new member learns it from the log.
            self._append_entry(MEMBERSHIP, self.membership.encode())
        else:
            # §6.4: committing a no-op also commits the entries of earlier terms.
            self._append_entry(COMMAND, b"")

    def _become_follower(self, leader_id: int) -> Follower:
        assert self._leader is None, f"two leaders in term {self.term}"
        if self._follower is None:
            self._follower = Follower(self.id, self.term, leader_id, self.log)
        assert self._follower.leader_id == leader_id, f"two leaders in term {self.term}"
        self._election.record_leader_contact(leader_id)
        return self._follower

    def _step_down(self) -> None:
        self._election.step_down()
        self._update_role()

    def _step_down_if_removed(self, leader: Leader) -> None:
        """§4.2.2: once its own removal is committed, a leader transfers leadership and leaves."""
        if leader.is_voter or self.log.metadata.membership_index > self.log.commit_index:
            return
        leader.collect_messages(self._outbox, set())
        transferee_id = leader.choose_transferee()
        if transferee_id is not None:
            self._outbox.append(TimeoutNow(self.id, transferee_id, self.term))
        self._step_down()
