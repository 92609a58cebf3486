"""The replicated state of the cluster layer, which each checkpoint stores next to the data."""

from typing import Final, NamedTuple

import msgspec

from tidelog_node.raft.entries import SnapshotMetadata
from tidelog_node.raft.membership import Membership

_MAX_TERM_STARTS: Final = 16


class TermStart(NamedTuple):
    """The first applied entry of a term. Its time distinguishes two leaders of the same term."""

    term: int
    log_index: int
    time_ms: int


class AppliedState:
    """The log position, membership and proposal counters as of the last applied entry."""

    def __init__(self, metadata: SnapshotMetadata) -> None:
        self.index = metadata.index
        self.term = metadata.term
        self.time_ms = metadata.time_ms
        self.membership: Membership = metadata.membership
        self.is_out_of_space = False
        self.digest_nonce = 0
        # By replica ID: the incarnation and sequence number of its last applied proposal.
        self.last_proposals: dict[int, tuple[int, int]] = {}
        # The most recent ones, in order. A build of version 1 records none.
        self.term_starts: list[TermStart] = []

    def record_term_start(self, term_start: TermStart) -> None:
        self.term_starts = [*self.term_starts, term_start][-_MAX_TERM_STARTS:]

    def find_divergence(self, other_starts: list[TermStart], other_index: int) -> int | None:
        """Return a log index at which this replica and another applied different entries, if any.

        Raft rules that out, unless an old copy of a data directory has voted. Two logs can diverge
        only at the start of a term, so this compares the term starts that both replicas have
        recorded.
        """
        if not self.term_starts or not other_starts:
            return None
        first_index = max(self.term_starts[0].log_index, other_starts[0].log_index)
        last_index = min(self.index, other_index)
        indexes = [start.log_index for start in set(self.term_starts) ^ set(other_starts)]
        return min([index for index in indexes if first_index <= index <= last_index], default=None)

    def get_snapshot_metadata(self) -> SnapshotMetadata:
        return SnapshotMetadata(self.index, self.term, self.time_ms, self.membership)

    def accept_proposal(self, replica_id: int, incarnation: int, sequence: int) -> bool:
        """Return True only for a replica's next proposal, so that resending one is safe."""
        last_incarnation, last_sequence = self.last_proposals.get(replica_id, (0, 0))
        if incarnation < last_incarnation:
            return False
        if sequence != (last_sequence + 1 if incarnation == last_incarnation else 1):
            return False
        self.last_proposals[replica_id] = (incarnation, sequence)
        return True

    def get_last_sequence(self, replica_id: int, incarnation: int) -> int:
        last_incarnation, last_sequence = self.last_proposals.get(replica_id, (0, 0))
        return last_sequence if last_incarnation == incarnation else 0

    def encode(self) -> bytes:
        fields: dict[str, object] = {
            "base": self.get_snapshot_metadata().encode(),
            "no_space": self.is_out_of_space,
            "digest_nonce": self.digest_nonce,
            "proposers": self.last_proposals,
        }
        if self.term_starts:
            fields["term_starts"] = self.term_starts
        return msgspec.msgpack.encode(fields)


def decode_applied_state(data: bytes) -> AppliedState:
    fields = msgspec.msgpack.decode(data)
    applied_state = AppliedState(SnapshotMetadata.decode(fields["base"]))
    applied_state.is_out_of_space = fields["no_space"]
    applied_state.digest_nonce = fields["digest_nonce"]
    applied_state.last_proposals = {
        key: (last[0], last[1]) for key, last in fields["proposers"].items()
    }
    applied_state.term_starts = [TermStart(*row) for row in fields.get("term_starts", [])]
    return applied_state
