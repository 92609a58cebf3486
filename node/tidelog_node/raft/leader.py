"""The leader's side of Raft: replication, commitment, ReadIndex and leadership transfer.

Deferred replication departs from the dissertation, where every follower receives each entry at
once. Here a follower that the quorum does not need, and on which no client waits, receives entries
once per tick. It then syncs many small entries together, which saves messages, syncs and CPU time.
If a follower in the quorum stalls, a commit is delayed by one tick at most: the deferred follower
then overtakes it and replaces it in the quorum. The commit rule is unchanged.

Where two voters are a quorum, the leader also announces each of its syncs to the followers on which
clients wait. They commit those entries once they have synced them too, a round trip before the
leader could tell them. A client may then see an entry that the leader has yet to commit, so a read
barrier waits for the announced entries. Such a follower's request for a barrier also confirms the
leader, as a response to a heartbeat would.
"""

from collections import deque
from typing import final

from librt.vecs import append, vec
from mypy_extensions import i64

from tidelog_node.raft.config import (
    CHECK_QUORUM_TIMEOUT_TICKS,
    ELECTION_TIMEOUT_TICKS,
    HEARTBEAT_INTERVAL_TICKS,
    TRANSFER_TIMEOUT_TICKS,
    RaftConfig,
)
from tidelog_node.raft.log import RaftLog
from tidelog_node.raft.messages import (
    NO_READ_ROUND,
    AppendAccepted,
    AppendEntries,
    AppendRejected,
    Heartbeat,
    HeartbeatResponse,
    LeaderSynced,
    RaftMessage,
    TimeoutNow,
)
from tidelog_node.raft.progress import FollowerProgress, ProgressState


@final
class Leader:
    """The state of a leader during one term."""

    def __init__(
        self, own_id: int, term: int, log: RaftLog, config: RaftConfig, read_round: int
    ) -> None:
        self.followers: dict[int, FollowerProgress] = {}
        # Whether the latest membership has this leader as a voter, and its other voters.
        self.is_voter = False
        self._voting_followers: list[FollowerProgress] = []
        self._all_followers: list[FollowerProgress] = []
        # The target of the leadership transfer in progress.
        self.transferee_id: int | None = None
        # ReadIndex (§6.4): all reads that arrive between two calls of `collect_messages` share one
        # round of heartbeats. These are the latest round sent and the latest a quorum has answered.
        self.read_round = read_round
        self.confirmed_read_round = NO_READ_ROUND
        self.is_read_round_requested = False
        # The IDs of followers that need a snapshot, until the driver takes them.
        self.snapshot_requests: list[int] = []
        self._id = own_id
        self._term = term
        self._log = log
        self._config = config
        self._term_start_index = log.metadata.last_index + 1
        self._elapsed_ticks = 0
        self._is_heartbeat_due = True
        # A broadcast sends to every follower and defers none. The index and the byte count are the
        # log's `last_index` and `appended_bytes` at the last broadcast.
        self._is_broadcast_due = True
        self._broadcast_index = 0
        self._broadcast_bytes = 0
        self._announced_index = 0
        # The read rounds that began with uncommitted announced entries, each with the last index.
        self._waiting_rounds: deque[tuple[int, int]] = deque()
        self._transfer_elapsed_ticks = 0
        self._is_timeout_now_due = False
        # Each removed member receives one last heartbeat, which reports its removal as committed.
        self._removed_followers: list[FollowerProgress] = []
        self.update_followers()

    def has_committed_in_term(self) -> bool:
        """Return True once an entry of this term, and so every earlier entry, is committed."""
        return self._log.commit_index >= self._term_start_index

    def update_followers(self) -> None:
        """Track every member of the latest membership and of the committed membership."""
        self._is_broadcast_due = True
        metadata = self._log.metadata
        committed_membership = metadata.get_membership(self._log.commit_index)
        member_ids = metadata.membership.members + committed_membership.members
        for member_id in member_ids:
            if member_id != self._id and member_id not in self.followers:
                next_index = max(self._term_start_index, metadata.last_index)
                self.followers[member_id] = FollowerProgress(member_id, next_index)
        for member_id in list(self.followers):
            if member_id not in member_ids:
                self._removed_followers.append(self.followers.pop(member_id))
        self._all_followers = list(self.followers.values())
        voters = metadata.membership.voters
        self.is_voter = self._id in voters
        self._voting_followers = [self.followers[voter] for voter in voters if voter != self._id]

    def tick(self) -> None:
        self._elapsed_ticks += 1
        self._is_broadcast_due = True
        if self._elapsed_ticks % HEARTBEAT_INTERVAL_TICKS == 0:
            self._is_heartbeat_due = True
            self._is_timeout_now_due = True
        if self.transferee_id is not None:
            self._transfer_elapsed_ticks += 1
            if self._transfer_elapsed_ticks >= TRANSFER_TIMEOUT_TICKS:
                self.transferee_id = None
        for follower in self.followers.values():
            follower.inactive_ticks += 1
            follower.stalled_ticks += 1
            if follower.snapshot_delay_ticks > 0:
                follower.snapshot_delay_ticks -= 1
            # An AppendEntries message or its response may have been lost. A probe detects that.
            is_behind = follower.match_index < self._log.metadata.last_index
            if is_behind and follower.stalled_ticks > HEARTBEAT_INTERVAL_TICKS:
                follower.is_probe_due = True

    def is_quorum_active(self) -> bool:
        """CheckQuorum (§6.2): return True if a quorum of voters has responded recently."""
        active_count = int(self.is_voter)
        for follower in self._voting_followers:
            if follower.inactive_ticks < CHECK_QUORUM_TIMEOUT_TICKS:
                active_count += 1
        return active_count >= self._log.metadata.membership.quorum_size

    def step(self, message: RaftMessage) -> None:
        """Process a follower's response of the current term."""
        follower = self.followers.get(message.sender)
        if follower is None:
            return
        follower.inactive_ticks = 0
        follower.has_responded = True
        if isinstance(message, AppendAccepted):
            self._handle_accepted(follower, message)
        elif isinstance(message, HeartbeatResponse):
            if message.read_round > follower.read_round:
                follower.read_round = message.read_round
                self._confirm_reads()
        elif isinstance(message, AppendRejected):
            self._handle_rejected(follower, message)

    def advance_commit_index(self) -> None:
        log = self._log
        # §10.2.1: the leader syncs in parallel with its followers, and counts like one of them.
        match_indexes = vec[i64]([follower.match_index for follower in self._voting_followers])
        index = self._find_quorum_value(log.synced_index, match_indexes)
        # §3.6.2: an entry of an earlier term can be overwritten even after a quorum has stored it.
        if index <= log.commit_index or index < self._term_start_index:
            return
        commits_membership = log.commit_index < log.metadata.membership_index <= index
        log.commit_index = index
        if commits_membership:
            self.update_followers()
        if self.confirmed_read_round < self.read_round:
            self._confirm_reads()

    def begin_transfer(self, transferee_id: int) -> None:
        """Send TimeoutNow to `transferee_id` once it has synced the whole log (§3.10)."""
        self.transferee_id = transferee_id
        self._transfer_elapsed_ticks = 0
        self._is_timeout_now_due = True

    def choose_transferee(self) -> int | None:
        """Return the active voter with the highest match index, or None if no voter is active."""
        best: FollowerProgress | None = None
        for voter in self._log.metadata.membership.voters:
            follower = self.followers.get(voter)
            if follower is None or not follower.is_active():
                continue
            if best is None or (follower.match_index, -follower.inactive_ticks) > (
                best.match_index,
                -best.inactive_ticks,
            ):
                best = follower
        return None if best is None else best.member_id

    def end_snapshot(self, member_id: int, index: int) -> None:
        follower = self.followers.get(member_id)
        if follower is not None and follower.state is ProgressState.SNAPSHOT:
            follower.enter_state(ProgressState.PROBE, max(follower.next_index, index + 1))
            follower.snapshot_delay_ticks = 0 if index else ELECTION_TIMEOUT_TICKS

    def get_oldest_unsent_index(self) -> int:
        """Return the lowest index that has not been sent to every active follower."""
        index = self._log.metadata.last_index + 1
        for follower in self.followers.values():
            if follower.is_active():
                index = min(index, follower.next_index)
        return index

    def collect_messages(self, out: list[RaftMessage], deferrable_ids: set[int]) -> None:
        """Append all due messages to `out`. They batch everything since the last call."""
        log = self._log
        if self.is_read_round_requested:
            self.is_read_round_requested = False
            self.read_round += 1
            if self._announced_index > log.commit_index:
                self._waiting_rounds.append((self.read_round, self._announced_index))
            self._confirm_reads()
        if log.appended_bytes - self._broadcast_bytes >= self._config.max_deferred_bytes:
            self._is_broadcast_due = True
        for follower in self._all_followers:
            follower.has_clients = follower.member_id not in deferrable_ids
        for follower in self._all_followers:
            if self._can_defer(follower):
                continue
            if self._is_heartbeat_due or follower.sent_read_round < self.read_round:
                follower.sent_read_round = self.read_round
                out.append(self._build_heartbeat(follower, self.read_round))
            self._replicate_entries(follower, out)
            # A client may be waiting on this follower, so announce a new commit index at once.
            if (
                follower.get_known_commit_index() < log.commit_index
                and follower.state is ProgressState.REPLICATE
                and follower.has_clients
            ):
                out.append(self._build_heartbeat(follower, NO_READ_ROUND))
        if self._is_broadcast_due:
            self._broadcast_index = log.metadata.last_index
            self._broadcast_bytes = log.appended_bytes
        self._is_broadcast_due = self._is_heartbeat_due = False
        while self._removed_followers:
            out.append(self._build_heartbeat(self._removed_followers.pop(), NO_READ_ROUND))
        if self.transferee_id is not None and self._is_timeout_now_due:
            transferee = self.followers.get(self.transferee_id)
            if transferee is not None and transferee.match_index == log.metadata.last_index:
                self._is_timeout_now_due = False
                out.append(TimeoutNow(self._id, transferee.member_id, self._term))

    def announce_sync(self, out: list[RaftMessage]) -> None:
        """Append a `LeaderSynced` for each follower that has clients and completes a quorum.

        Call it after `collect_messages`.
        """
        index = self._log.synced_index
        if index <= self._log.commit_index:
            return
        for follower in self._voting_followers:
            member_id = follower.member_id
            if (
                follower.has_clients
                and follower.state is ProgressState.REPLICATE
                and follower.is_active()
                and follower.sent_synced_index < index < follower.next_index
                and self._forms_quorum_with(member_id)
            ):
                follower.sent_synced_index = self._announced_index = index
                out.append(LeaderSynced(self._id, member_id, self._term, index))

    def confirms_read(self, member_id: int, term: int) -> bool:
        """Return True if a read of `member_id`, which has since been in `term`, needs no round."""
        is_commit_index_current = self._announced_index <= self._log.commit_index
        return term == self._term and is_commit_index_current and self._forms_quorum_with(member_id)

    def _forms_quorum_with(self, member_id: int) -> bool:
        metadata = self._log.metadata
        membership = metadata.membership
        # Until the leader commits in its term, it cannot count replicas (§3.6.2) or trust its
        # commit index (§6.4). An uncommitted membership may not be the one that elects the next.
        return (
            membership.quorum_size == 2
            and member_id in membership.voters
            and self.has_committed_in_term()
            and metadata.membership_index <= self._log.commit_index
        )

    def _can_defer(self, follower: FollowerProgress) -> bool:
        """Return True if a quorum is ahead of `follower`, so it can wait for the next broadcast."""
        if self._is_broadcast_due or self.transferee_id is not None:
            return False
        if follower.has_clients or follower.state is not ProgressState.REPLICATE:
            return False
        if follower.next_index <= self._broadcast_index:  # It is still catching up.
            return False
        ahead_count = int(self.is_voter)
        for voter in self._voting_followers:
            if voter.is_ahead_of(follower):
                ahead_count += 1
        return ahead_count >= self._log.metadata.membership.quorum_size

    def _build_heartbeat(self, follower: FollowerProgress, read_round: int) -> Heartbeat:
        commit_index = follower.sent_commit_index = self._log.commit_index
        return Heartbeat(
            self._id, follower.member_id, self._term, follower.match_index, commit_index, read_round
        )

    def _replicate_entries(self, follower: FollowerProgress, out: list[RaftMessage]) -> None:
        if follower.state is ProgressState.SNAPSHOT:
            return
        metadata = self._log.metadata
        if follower.next_index <= metadata.base_index:
            if follower.is_active() and follower.snapshot_delay_ticks == 0:
                follower.enter_state(ProgressState.SNAPSHOT, follower.next_index)
                self.snapshot_requests.append(follower.member_id)
            return
        if follower.is_probe_due:
            follower.is_probe_due = False
            follower.stalled_ticks = 0
            out.append(self._build_append_entries(follower))
        while (
            follower.state is ProgressState.REPLICATE
            and follower.next_index <= metadata.last_index
            and follower.inflight_bytes < self._config.max_inflight_bytes
        ):
            request = self._build_append_entries(follower)
            request.entries = self._log.read_entries(
                follower.next_index, metadata.last_index, self._config.max_append_bytes
            )
            size_bytes = 0
            for entry in request.entries:
                size_bytes += entry.get_size_bytes()
            follower.record_sent(request.entries[-1].index, size_bytes)
            out.append(request)

    def _build_append_entries(self, follower: FollowerProgress) -> AppendEntries:
        """Return a message without entries, which is a probe unless the caller adds some."""
        log = self._log
        prev_index = follower.next_index - 1
        prev_term = log.metadata.get_term(prev_index)
        follower.sent_commit_index = log.commit_index
        return AppendEntries(
            self._id, follower.member_id, self._term, prev_index, prev_term, log.commit_index, []
        )

    def _handle_accepted(self, follower: FollowerProgress, response: AppendAccepted) -> None:
        metadata = self._log.metadata
        if response.matched_index > metadata.last_index:
            return  # The follower installed a later leader's snapshot, so this term is over.
        is_probe_accepted = (
            follower.state is ProgressState.PROBE
            and response.matched_index == follower.next_index - 1
        )
        # A response ends the SNAPSHOT state only if it shows that the snapshot is unnecessary.
        is_sending_snapshot = follower.state is ProgressState.SNAPSHOT
        min_index = metadata.base_index if is_sending_snapshot else follower.next_index
        if is_probe_accepted or response.matched_index >= min_index:
            follower.enter_state(ProgressState.REPLICATE, response.matched_index + 1)
        if response.synced_index > follower.match_index:
            follower.record_synced(response.synced_index)
            if response.synced_index > self._log.commit_index:
                self.advance_commit_index()

    def _handle_rejected(self, follower: FollowerProgress, response: AppendRejected) -> None:
        if follower.state is ProgressState.SNAPSHOT:
            return
        if follower.state is ProgressState.PROBE and response.prev_index != follower.next_index - 1:
            return  # This is the response to an earlier probe.
        index = self._log.metadata.find_last_possible_match(response.hint_index, response.hint_term)
        index = min(index, response.prev_index - 1)
        # If `index` is below the match index, either the response is stale or the follower
        # discarded a corrupt last batch as a torn write. Lowering the match index is always safe.
        follower.match_index = min(follower.match_index, index)
        follower.enter_state(ProgressState.PROBE, index + 1)

    def _confirm_reads(self) -> None:
        # §6.4: a leader's commit index may be stale until it commits an entry of its own term.
        if self.has_committed_in_term():
            rounds = vec[i64]([follower.read_round for follower in self._voting_followers])
            read_round = self._find_quorum_value(self.read_round, rounds)
            waiting_rounds = self._waiting_rounds
            while waiting_rounds and waiting_rounds[0][1] <= self._log.commit_index:
                waiting_rounds.popleft()
            if waiting_rounds:
                read_round = min(read_round, waiting_rounds[0][0] - 1)
            self.confirmed_read_round = max(self.confirmed_read_round, read_round)

    def _find_quorum_value(self, own_value: int, follower_values: vec[i64]) -> int:
        """Return the highest value that a quorum of the voters has reached."""
        values = append(follower_values, own_value) if self.is_voter else follower_values
        quorum_size: i64 = self._log.metadata.membership.quorum_size
        quorum_value: i64 = 0
        for value in values:
            reached_count: i64 = 0
            for other_value in values:
                reached_count += i64(other_value >= value)
            if reached_count >= quorum_size:
                quorum_value = max(quorum_value, value)
        return quorum_value
