"""A seeded run of the Raft core alone: random steps and faults, then a liveness check."""

from collections import deque

from tests.support.raft_group import RaftGroup
from tidelog_node.raft.config import CHECK_QUORUM_TIMEOUT_TICKS, RaftConfig

STEP_COUNT = 2000
MAX_MEMBERS = 7


class RaftSchedule:
    """One run. Each step is a method that takes the ID of a random running member."""

    def __init__(self, seed):
        self.group = group = RaftGroup(size=(1, 2, 3, 3, 3, 4, 5)[seed % 7], seed=seed)
        self.random = random = group.random
        group.config = RaftConfig(*(random.choice((1, 200, 10_000)) for _ in range(4)))
        for member_id in group.get_running_ids():
            group.restart(member_id)
        self.reorder_probability = random.choice((0, 0.05, 0.5))
        self.stalled_member_id = None
        self.follower_reads = deque(maxlen=4)
        # Swarm testing: each run omits some faults and amplifies others, which finds more bugs than
        # a uniform mix.
        self.step_weights = {
            self.deliver_message: 120,
            self.complete_write: 40,
            self.tick: 40,
            self.apply_entries: 15,
        }
        self.step_weights |= {self.start_member: 4, self.send_snapshot: 3}
        for step, weight in {
            self.propose: 6,
            self.request_read: 3,
            self.request_follower_read: 3,
            self.write_checkpoint: 2,
            self.drop_message: 2,
            self.duplicate_message: 2,
            self.change_members: 1,
            self.report_leader_unreachable: 0.5,
            self.transfer_leadership: 0.3,
            self.crash_member: 0.5,
            self.partition_network: 0.4,
            self.stall_disk: 0.3,
            self.defer_followers: 2,
        }.items():
            self.step_weights[step] = weight * random.choice((0, 1, 1, 4))

    def run(self):
        group = self.group
        for step in self.random.choices(
            list(self.step_weights), list(self.step_weights.values()), k=STEP_COUNT
        ):
            if not group.get_running_ids():
                self.start_member(None)
            step(self.random.choice(group.get_running_ids()))
        self.check_liveness()
        return group

    def deliver_message(self, _):
        if network := self.group.network:
            is_reordered = self.random.random() < self.reorder_probability
            self.group.deliver_message(
                network.pop(self.random.randrange(len(network)) * is_reordered)
            )

    def drop_message(self, _):
        if network := self.group.network:
            network.pop(self.random.randrange(len(network)))

    def duplicate_message(self, _):
        if network := self.group.network:
            network.append(self.random.choice(network))

    def send_snapshot(self, _):
        if snapshots := self.group.snapshots:
            self.group.deliver_snapshot(self.random.choice(snapshots), self.random.random() < 0.2)

    def complete_write(self, member_id):
        if member_id != self.stalled_member_id:
            self.group.complete_write(member_id)

    def stall_disk(self, member_id):
        self.stalled_member_id = None if self.stalled_member_id else member_id

    def defer_followers(self, member_id):
        deferred_ids = {member for member in self.group.members if self.random.random() < 0.8}
        self.group[member_id].deferred_follower_ids = deferred_ids

    def tick(self, member_id):
        self.group[member_id].clock_ms = self.random.randrange(10**6)
        for _ in range(self.random.choice((1, 1, 3))):
            self.group.tick(member_id)

    def apply_entries(self, member_id):
        self.group.apply_entries(member_id)

    def write_checkpoint(self, member_id):
        self.group.write_checkpoint(member_id, retained_count=self.random.choice((0, 0, 3)))

    def propose(self, _):
        for leader in self.group.get_leader_ids():
            self.group.propose(leader, self.random.randbytes(self.random.randrange(9)))

    def request_read(self, _):
        for leader in self.group.get_leader_ids():
            self.group.request_read(leader)

    def request_follower_read(self, member_id):
        """Requests arrive late, repeatedly, and at any member that believes that it leads."""
        self.follower_reads.append(self.group.begin_follower_read(member_id))
        for leader in self.group.get_leader_ids():
            for request in self.follower_reads:
                self.group.confirm_follower_read(leader, request)

    def report_leader_unreachable(self, _):
        for member_id in self.group.get_running_ids():
            self.group[member_id].report_unreachable(self.group[member_id].leader_id)

    def transfer_leadership(self, member_id):
        for leader in self.group.get_leader_ids():
            self.group[leader].transfer_leadership(member_id)

    def crash_member(self, member_id):
        member_id = self.random.choice([member_id, *self.group.get_leader_ids()])
        member = self.group.members[member_id]
        if member.batch and self.random.random() < 0.5:
            member.storage.write(member.batch, self.random.randint(0, len(member.batch.entries)))
        self.group.crash(member_id)

    def start_member(self, _):
        stopped_ids = [
            member_id for member_id, member in self.group.members.items() if not member.raft
        ]
        if stopped_ids:
            self.group.start(self.random.choice(stopped_ids))

    def partition_network(self, member_id):
        group, kind = self.group, self.random.randrange(4)
        group.blocked_links = set()
        if kind == 0:
            group.isolate(member_id, *group.get_leader_ids())
        elif kind == 1:
            group.isolate(*group.get_leader_ids())
        elif kind == 2:
            pairs = [(sender, recipient) for sender in group.members for recipient in group.members]
            group.blocked_links = {pair for pair in pairs if self.random.random() < 0.3}

    def change_members(self, member_id):
        group = self.group
        for leader in group.get_leader_ids():
            if not group[leader].can_change_membership:
                continue
            membership = group[leader].membership
            voters, learners = set(membership.voters), set(membership.learners)
            if learners and self.random.random() < 0.7:
                voters.add(learners.pop())
            elif len(group.members) < MAX_MEMBERS and self.random.random() < 0.5:
                learners.add(len(group.members) + 1)
                group.add_member(len(group.members) + 1)
            elif voters != {member_id}:
                voters.discard(member_id)
                learners.discard(member_id)
            group.change_membership(leader, voters, learners)

    def check_liveness(self):
        """Assert progress after all faults end, then with a minority (leader first) stopped."""
        group = self.group
        group.blocked_links = set()
        while len(group.get_running_ids()) < len(group.members):
            self.start_member(None)
        self.commit_on_all_members()
        group.restart(self.random.choice(group.get_running_ids()))
        leader = self.commit_on_all_members(should_propose=False)
        voters = sorted(group[leader].membership.voters, key=lambda voter: voter != leader)
        for voter in voters[: (len(voters) - 1) // 2]:
            group.crash(voter)
        self.commit_on_all_members()

    def commit_on_all_members(self, should_propose=True):
        group = self.group
        marker = self.random.randbytes(16)
        for _ in range(20 * CHECK_QUORUM_TIMEOUT_TICKS):
            group.run_ticks(1)
            for leader in group.get_leader_ids():
                if should_propose and not any(entry.data == marker for entry in group.committed):
                    group.propose(leader, marker)
                    continue
                members = set(group[leader].membership.members).intersection(
                    group.get_running_ids()
                )
                if all(
                    group.members[member_id].applied.index == len(group.committed)
                    for member_id in members
                ):
                    return leader
        raise AssertionError("no progress although a majority is healthy")
