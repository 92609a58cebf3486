"""A group of real Raft cores with in-memory storage, run one step at a time.

Nothing happens on its own: a test or a seeded schedule delivers each message and completes each
write. Raft's invariants are checked after every step.
"""

from random import Random

from librt.strings import BytesWriter

from tests.support.raft_invariants import RaftInvariantChecker
from tidelog_node.raft.codec import decode_message, encode_message
from tidelog_node.raft.config import CHECK_QUORUM_TIMEOUT_TICKS, RaftConfig
from tidelog_node.raft.core import Raft
from tidelog_node.raft.entries import MEMBERSHIP, SnapshotMetadata
from tidelog_node.raft.membership import EMPTY_MEMBERSHIP, Membership
from tidelog_node.raft.storage import LogMetadata, PersistentState


def get_entry_fields(entry):
    return entry.index, entry.term, entry.time_ms, entry.kind, entry.data


def advance_snapshot(snapshot, entry):
    """Return the metadata of the state that results from applying `entry` to `snapshot`."""
    is_membership = entry.kind == MEMBERSHIP
    membership = Membership.decode(entry.data) if is_membership else snapshot.membership
    return SnapshotMetadata(entry.index, entry.term, entry.time_ms, membership)


class MemoryStorage:
    """The state that survives a crash: the term, the vote, the log and a checkpoint."""

    def __init__(self, snapshot):
        self.term = self.voted_for = 0
        self.checkpoint = snapshot
        self.prev_index, self.prev_term = snapshot.index, snapshot.term
        self.entries = []

    def read_entries(self, first_index, last_index, max_bytes):
        assert self.prev_index < first_index <= last_index <= self.prev_index + len(self.entries)
        return self.entries[first_index - self.prev_index - 1 : last_index - self.prev_index][:3]

    def write(self, batch, entry_count=None):
        self.term, self.voted_for = batch.term, batch.voted_for
        if batch.reset_snapshot:
            self._reset(batch.reset_snapshot)
        while self.prev_index < batch.compact_index:
            dropped = self.entries.pop(0)
            self.prev_index, self.prev_term = dropped.index, dropped.term
        if batch.entries:
            position = batch.entries[0].index - self.prev_index - 1
            assert 0 <= position <= len(self.entries)
            self.entries[position:] = batch.entries[:entry_count]

    def build_log_metadata(self):
        snapshot = self.checkpoint
        metadata = LogMetadata(
            SnapshotMetadata(self.prev_index, self.prev_term, snapshot.time_ms, snapshot.membership)
        )
        for entry in self.entries:
            metadata.record_entry(entry)
        return (
            metadata if metadata.has_entry(snapshot.index, snapshot.term) else LogMetadata(snapshot)
        )

    def load(self):
        metadata = self.build_log_metadata()
        if metadata.base_index != self.prev_index:
            self._reset(self.checkpoint)
        return PersistentState(self.term, self.voted_for, metadata, self.checkpoint.index)

    def _reset(self, snapshot):
        self.prev_index, self.prev_term, self.entries = snapshot.index, snapshot.term, []


class RaftMember:
    """One member's storage and volatile state. `raft` is None while the member is stopped."""

    def __init__(self, snapshot):
        self.storage = MemoryStorage(snapshot)
        self.raft = None
        self.applied = snapshot
        self.batch = None
        # For each pending read: its round, and the group's commit index when it arrived.
        self.reads = []


class RaftGroup:
    """The members and the network between them. `group[member_id]` is that member's core."""

    def __init__(self, size=3, seed=0, config=None):
        self.random = Random(seed)
        self.config = config or RaftConfig()
        self.members = {}
        self.network = []
        # The (sender, recipient) pairs whose messages are dropped.
        self.blocked_links = set()
        # Snapshots in transit, as (sender, recipient, metadata).
        self.snapshots = []
        self._checker = RaftInvariantChecker(self.members)
        self.committed = self._checker.committed
        self.served_read_count = 0
        self.restore_count = 0
        initial_voters = range(1, size + 1)
        for member_id in initial_voters:
            self.add_member(member_id, Membership.create(initial_voters))

    def __getitem__(self, member_id):
        return self.members[member_id].raft

    def add_member(self, member_id, membership=EMPTY_MEMBERSHIP):
        self.members[member_id] = RaftMember(SnapshotMetadata(0, 0, 0, membership))
        self.start(member_id)

    def get_running_ids(self):
        return [member_id for member_id, member in self.members.items() if member.raft]

    def get_leader_ids(self):
        return [member_id for member_id in self.get_running_ids() if self[member_id].is_leader]

    def start(self, member_id):
        member = self.members[member_id]
        storage = member.storage
        member.raft = Raft(member_id, storage.load(), storage, self.random, self.config)
        member.raft.can_announce_syncs = True
        member.applied = storage.checkpoint

    def crash(self, member_id):
        member = self.members[member_id]
        member.raft, member.batch, member.reads = None, None, []
        self.snapshots = [transfer for transfer in self.snapshots if transfer[0] != member_id]

    def restart(self, member_id):
        self.crash(member_id)
        self.start(member_id)

    def isolate(self, *isolated_ids):
        other_ids = [member_id for member_id in self.members if member_id not in isolated_ids]
        self.blocked_links |= {
            pair
            for isolated_id in isolated_ids
            for other_id in other_ids
            for pair in ((isolated_id, other_id), (other_id, isolated_id))
        }

    def collect_work(self, member_id):
        """Collect a member's messages, snapshot requests and write, and check the invariants."""
        member, raft = self.members[member_id], self[member_id]
        for message in raft.take_messages():
            self._checker.check_vote(message)
            out = BytesWriter()
            encode_message(message, out)
            self.network.append(decode_message(out.getvalue(), 0, member_id, message.recipient))
        for recipient in raft.take_snapshot_requests():
            self.snapshots.append((member_id, recipient, member.storage.checkpoint))
        member.batch = member.batch or raft.begin_write()
        self._checker.check_leader(raft)
        self._checker.check_commits(raft)
        while member.reads and member.reads[0][0] <= raft.confirmed_read_round:
            assert raft.commit_index >= member.reads.pop(0)[1], f"stale read on member {member_id}"
            self.served_read_count += 1

    def deliver_message(self, message):
        recipient = message.recipient
        if (message.sender, recipient) not in self.blocked_links and self[recipient]:
            self[recipient].step(message)
            self.collect_work(recipient)

    def deliver_snapshot(self, transfer, is_lost=False):
        self.snapshots.remove(transfer)
        sender, recipient, snapshot = transfer
        member = self.members[recipient]
        is_lost = is_lost or (sender, recipient) in self.blocked_links or not member.raft
        if not is_lost and member.raft.needs_snapshot(snapshot.index, snapshot.term):
            member.storage.checkpoint = member.applied = snapshot
            member.raft.restore_snapshot(snapshot)
            self.restore_count += 1
            self.collect_work(recipient)
        self[sender].end_snapshot(recipient, 0 if is_lost else snapshot.index)
        self.collect_work(sender)

    def complete_write(self, member_id):
        member = self.members[member_id]
        if member.batch:
            batch, member.batch = member.batch, None
            member.storage.write(batch)
            member.raft.end_write(batch)
            self.collect_work(member_id)

    def apply_entries(self, member_id):
        member = self.members[member_id]
        for entry in member.raft.take_committed_entries(self.config.max_append_bytes):
            assert entry.index == member.applied.index + 1, f"entry {entry.index} is out of order"
            assert get_entry_fields(entry) == get_entry_fields(self.committed[entry.index - 1]), (
                f"member {member_id} applied a different entry {entry.index}"
            )
            member.applied = advance_snapshot(member.applied, entry)

    def write_checkpoint(self, member_id, retained_count=0):
        member = self.members[member_id]
        member.storage.checkpoint = member.applied
        member.raft.compact_log(member.applied.index - retained_count)
        self.collect_work(member_id)

    def tick(self, member_id):
        self[member_id].tick()
        self.collect_work(member_id)

    def propose(self, member_id, data=b"x"):
        index = self[member_id].propose(data)
        self.collect_work(member_id)
        return index

    def change_membership(self, member_id, voters, learners=()):
        index = self[member_id].propose_membership(Membership.create(voters, learners))
        self.collect_work(member_id)
        return index

    def request_read(self, member_id):
        if read_round := self[member_id].request_read_index():
            self.members[member_id].reads.append((read_round, len(self.committed)))
            self.collect_work(member_id)

    def begin_follower_read(self, member_id):
        """Return the request for a read barrier that `member_id` would send now."""
        return member_id, self[member_id].term, len(self.committed)

    def confirm_follower_read(self, recipient, request):
        """Return whether `recipient` answers a request of `begin_follower_read` at once."""
        member_id, term, committed_count = request
        is_confirmed = member_id != recipient and self[recipient].confirms_read(member_id, term)
        if is_confirmed:
            assert self[recipient].commit_index >= committed_count, f"stale read on {member_id}"
        return is_confirmed

    def run_until_idle(self, stalled=(), until=lambda: False):
        """Run all pending work without ticking. Writes of the `stalled` members stay pending."""
        for member_id in self.get_running_ids():
            self.collect_work(member_id)
        for _ in range(100_000):
            writing_ids = [
                member_id
                for member_id in self.get_running_ids()
                if self.members[member_id].batch and member_id not in stalled
            ]
            applying_ids = [
                member_id
                for member_id in self.get_running_ids()
                if self[member_id].has_committed_entries()
            ]
            if until():
                return
            if self.network:
                self.deliver_message(self.network.pop(0))
            elif writing_ids:
                self.complete_write(writing_ids[0])
            elif applying_ids:
                self.apply_entries(applying_ids[0])
            elif self.snapshots:
                self.deliver_snapshot(self.snapshots[0])
            else:
                return
        raise AssertionError("the group is not idle after 100,000 steps")

    def run_ticks(self, tick_count, stalled=()):
        for _ in range(tick_count):
            for member_id in self.get_running_ids():
                self.tick(member_id)
            self.run_until_idle(stalled)

    def elect(self, member_id, should_commit=True):
        """Tick only `member_id` until it is the leader.

        Unless `should_commit`, return as soon as it wins, before it has replicated anything.
        """
        raft = self[member_id]
        for other_id in self.get_running_ids():
            self[other_id].report_unreachable(self[other_id].leader_id)
        for _ in range(10 * CHECK_QUORUM_TIMEOUT_TICKS):
            self.tick(member_id)
            self.run_until_idle(until=lambda: raft.is_leader and not should_commit)
            if raft.is_leader:
                return raft
        raise AssertionError(f"member {member_id} cannot win")
