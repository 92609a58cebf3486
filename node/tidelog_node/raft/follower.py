"""The follower's side of log replication (§3.5)."""

from typing import final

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
)


@final
class Follower:
    """Appends the entries of one term's leader, and acknowledges them once they are synced."""

    def __init__(self, own_id: int, term: int, leader_id: int, log: RaftLog) -> None:
        self.term = term
        self.leader_id = leader_id
        # The highest commit index received from the leader. It may be beyond this log's end.
        self.leader_commit_index = 0
        self._id = own_id
        self._log = log
        # This log is known to match the leader's up to this index, whether synced or not.
        self._matched_index = 0
        self._acknowledged_index = 0
        self._leader_synced_index = 0
        # Whether to respond even if no more entries have been synced.
        self._is_ack_due = False

    def handle_append_entries(self, request: AppendEntries, out: list[RaftMessage]) -> None:
        log = self._log
        if request.prev_index < log.metadata.base_index:
            self.acknowledge_committed(log.commit_index)
        elif log.metadata.has_entry(request.prev_index, request.prev_term):
            log.merge_entries(request.entries)
            last_index = request.prev_index + len(request.entries)
            self._matched_index = max(self._matched_index, last_index)
            if last_index <= self._acknowledged_index or not request.entries:
                self._is_ack_due = True
        else:
            out.append(self._build_rejection(request.prev_index, request.prev_term))
        self._update_commit_index(request.commit_index)

    def handle_heartbeat(self, heartbeat: Heartbeat, out: list[RaftMessage]) -> None:
        if heartbeat.match_index <= self._log.metadata.last_index:
            self._matched_index = max(self._matched_index, heartbeat.match_index)
        else:
            out.append(self._build_rejection(heartbeat.match_index, self.term))
        self._update_commit_index(heartbeat.commit_index)
        if heartbeat.read_round != NO_READ_ROUND:
            out.append(HeartbeatResponse(self._id, self.leader_id, self.term, heartbeat.read_round))

    def handle_leader_synced(self, message: LeaderSynced) -> None:
        self._leader_synced_index = max(self._leader_synced_index, message.index)
        self.advance_commit_index()

    def advance_commit_index(self) -> None:
        """Commit what the leader has committed, and what this member and the leader have synced."""
        log = self._log
        quorum_index = min(self._leader_synced_index, log.synced_index)
        # Entries after the matched index may be uncommitted entries of an earlier leader.
        index = min(max(self.leader_commit_index, quorum_index), self._matched_index)
        if index > log.commit_index:
            log.commit_index = index

    def acknowledge_committed(self, committed_index: int) -> None:
        """Acknowledge the log up to `committed_index`. Committed entries match every leader's."""
        self._matched_index = max(self._matched_index, committed_index)
        self._is_ack_due = True

    def collect_messages(self, out: list[RaftMessage]) -> None:
        """Append to `out` one acknowledgement for all entries synced since the last call."""
        synced_index = min(self._matched_index, self._log.synced_index)
        if self._is_ack_due or synced_index > self._acknowledged_index:
            self._is_ack_due = False
            self._acknowledged_index = synced_index
            out.append(
                AppendAccepted(
                    self._id, self.leader_id, self.term, self._matched_index, synced_index
                )
            )

    def _build_rejection(self, index: int, term: int) -> AppendRejected:
        metadata = self._log.metadata
        hint_index = max(metadata.find_last_possible_match(index, term), metadata.base_index)
        hint_term = metadata.get_term(hint_index)
        return AppendRejected(self._id, self.leader_id, self.term, index, hint_index, hint_term)

    def _update_commit_index(self, leader_commit_index: int) -> None:
        self.leader_commit_index = max(self.leader_commit_index, leader_commit_index)
        self.advance_commit_index()
