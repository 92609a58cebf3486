"""Mutation testing: each mutation adds a known bug to a copy of the source.

The simulation must fail for every mutation, which shows that it can detect such bugs.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "node" / "tidelog_node"


class Mutation(NamedTuple):
    """Replaces `original`, which must occur exactly once in `file`, with `replacement`."""

    name: str
    file: str
    original: str
    replacement: str
    # The simulation that detects it: "nodes", "shards", or "core" with its finer steps.
    simulation: str = "nodes"

    def mutate_source(self):
        source = (SOURCE / self.file).read_text()
        match_count = source.count(self.original)
        assert match_count == 1, f"mutation {self.name} matches {self.file} {match_count} times"
        return source.replace(self.original, self.replacement)


MUTATIONS = [
    Mutation(
        "ack-before-sync",
        "raft/follower.py",
        "synced_index = min(self._matched_index, self._log.synced_index)",
        "synced_index = self._matched_index",
    ),
    Mutation(
        "leader-counts-unsynced",
        "raft/leader.py",
        "_find_quorum_value(log.synced_index,",
        "_find_quorum_value(log.metadata.last_index,",
        simulation="core",
    ),
    Mutation(
        "never-sync",
        "wal/log.py",
        "        segment.file.sync()\n        for entry",
        "        for entry",
    ),
    Mutation(
        "forget-vote",
        "raft/election.py",
        "self.voted_for = voted_for",
        "self.voted_for = NO_NODE_ID",
        simulation="core",
    ),
    Mutation(
        "vote-before-sync",
        "raft/election.py",
        "out if is_pre_vote or self.is_vote_synced else self._messages_awaiting_sync",
        "out",
        simulation="core",
    ),
    Mutation("elect-stale-log", "raft/election.py", " or is_log_stale", ""),
    Mutation(
        "commit-old-term-by-counting",
        "raft/leader.py",
        " or index < self._term_start_index:",
        ":",
        simulation="core",
    ),
    Mutation(
        "commit-unmatched-entries",
        "raft/follower.py",
        "quorum_index), self._matched_index)",
        "quorum_index), log.metadata.last_index)",
    ),
    Mutation(
        "commit-announced-before-sync",
        "raft/follower.py",
        "min(self._leader_synced_index, log.synced_index)",
        "self._leader_synced_index",
        simulation="core",
    ),
    Mutation(
        "announce-without-quorum",
        "raft/leader.py",
        "membership.quorum_size == 2",
        "True",
        simulation="core",
    ),
    Mutation(
        "confirm-read-of-later-term",
        "raft/leader.py",
        "term == self._term and is_commit",
        "is_commit",
        simulation="core",
    ),
    Mutation(
        "confirm-read-before-announced-commit",
        "raft/leader.py",
        " and is_commit_index_current",
        "",
        simulation="core",
    ),
    Mutation(
        "read-before-announced-commit",
        "raft/leader.py",
        "if self._announced_index > log.commit_index:",
        "if False:",
        simulation="core",
    ),
    Mutation(
        "overlap-membership-changes",
        "raft/core.py",
        "and self.log.metadata.membership_index <= self.log.commit_index",
        "",
        simulation="core",
    ),
    Mutation(
        "read-without-barrier",
        "replication/pipeline.py",
        "batch.has_writes or index is None or index > machine.get_applied_index()",
        "batch.has_writes",
    ),
    Mutation(
        "trust-predicted-no-op",
        "replication/pipeline.py",
        "if batch.is_speculative and not self._confirm_no_ops(machine, batch):",
        "if False:",
    ),
    Mutation(
        "overtake-speculative-batch",
        "replication/pipeline.py",
        "                self._propose_speculative_batches()\n                self._propose_batch",
        "                self._propose_batch",
    ),
    Mutation(
        "read-without-quorum",
        "raft/leader.py",
        "= self._find_quorum_value(self.read_round, rounds)",
        "= self.read_round",
    ),
    Mutation(
        "read-before-first-commit", "raft/leader.py", "if self.has_committed_in_term():", "if True:"
    ),
    Mutation(
        "resubmit-without-dedup",
        "cluster/applied_state.py",
        "if sequence != (last_sequence + 1",
        "if sequence > (last_sequence + 1",
    ),
    Mutation(
        "unknown-as-not-executed",
        "replication/batch_executor.py",
        "OUTCOME_UNKNOWN if was_proposed else NOT_EXECUTED",
        "NOT_EXECUTED",
    ),
    Mutation(
        "compact-before-checkpoint",
        "replication/checkpointer.py",
        "        self.is_checkpointing = True\n",
        "        self.is_checkpointing = True\n        self.checkpoint_index = "
        "applier.applied_state.index\n",
    ),
    Mutation(
        "no-wake-after-snapshot",
        "replication/blocked_clients.py",
        "        self._wake_queues.recheck_all()\n",
        "",
    ),
    Mutation(
        "time-out-before-unregistering",
        "replication/blocked_clients.py",
        "                self._submit(client, WaiterControl(action, waiter_id))\n",
        "                self._submit(client, WaiterControl(action, waiter_id))\n"
        "                self._finish_wait(client, reply)\n",
    ),
    Mutation(
        "serve-without-confirmation",
        "state_machine/waiters.py",
        "waiter.read.needs_confirmation() and not is_confirmed",
        "False",
    ),
    Mutation(
        "keep-waiters-of-dead-node",
        "replication/replica.py",
        "            self._leader_tasks.evict_dead_waiters(self.pipeline.incarnation)\n",
        "",
    ),
    Mutation(
        "raise-version-without-all-members",
        "replication/leader_tasks.py",
        "version = min([supported.get(",
        "version = max([supported.get(",
    ),
    Mutation(
        "reply-overtakes-long-read",
        "replication/outbox.py",
        "        if handler.pending_replies is None:\n            self._deliver_now",
        "        if True:\n            self._deliver_now",
    ),
    Mutation(
        "ignore-order-lock",
        "streams/ordered_reader.py",
        "if lock is not None:",
        "if lock is not None and lock.get_queue_length() <= 1:",
    ),
    Mutation(
        "skip-lock-adoption",
        "streams/ordered_reader.py",
        "if value is not None and not locks.is_holder(entry_id):",
        "if False:",
    ),
    Mutation(
        "lose-changed-lock",
        "streams/groups/key_locks.py",
        "is not None and lock.is_dirty:",
        "is not None and not lock.is_stored:",
    ),
    Mutation("ignore-nack-delay", "commands/stream/nack.py", "now_ms + self.delay_ms", "now_ms"),
    Mutation(
        "keep-first-nack-reason",
        "streams/groups/nack_reasons.py",
        "            self.count += 1\n        self._records.put",
        "            self.count += 1\n            self._records.put",
    ),
    Mutation(
        "ignore-owner-delivery-count",
        "commands/stream/delivery_owner.py",
        "int(pending_range.delivery_count) == self._number",
        "True",
    ),
    Mutation(
        "extend-without-restart",
        "streams/groups/group.py",
        "pending_range.owner,\n            self.execution.now_ms,",
        "pending_range.owner,\n            pending_range.time_ms,",
    ),
    Mutation(
        "commit-without-ack",
        "commands/stream/lease.py",
        "    group.discard_pending(entry_id, entry_id)\n",
        "",
    ),
    Mutation(
        "retain-expired-key",
        "streams/retained_keys.py",
        " or int(read_u64_be(record, 0)) <= now_ms:",
        ":",
    ),
    Mutation(
        "repeat-occurrence",
        "streams/recurring.py",
        "find_occurrence_ms(cutoff_ms, ",
        "find_occurrence_ms(cutoff_ms - 500, ",
    ),
    Mutation(
        "shift-replaced-schedule",
        "streams/recurring.py",
        "earliest_ms = min(earliest_ms, position.next_ms)",
        "earliest_ms = position.next_ms + 1",
    ),
    Mutation(
        "keep-replaced-field-timer",
        "datatypes/hash.py",
        "timers.cancel(old_expires_ms + 1, FIELD_EXPIRY_TIMER, timer_payload, has_siblings)",
        "pass",
    ),
    Mutation(
        "lose-deleted-element",
        "datatypes/element_map.py",
        "        self.mark_modified()\n        self.count -= 1",
        "        self.count -= 1",
    ),
    Mutation(
        "lose-changed-tree-node",
        "datatypes/counted_tree.py",
        "self._load_for_change(node, index)\n        items =",
        "self.nodes.load_node(node.get_child_id(index))\n        items =",
    ),
    Mutation(
        "keep-old-score-record",
        "datatypes/sorted_set.py",
        "self.table.update(member, score)",
        "pass",
    ),
    Mutation(
        "serve-after-release",
        "sharding/store.py",
        "if slot_export is not None and slot_export.is_released:",
        "if False:",
        simulation="shards",
    ),
    Mutation(
        "serve-before-adoption",
        "sharding/store.py",
        "import_state = INCOMING if",
        "import_state = SERVED if",
        simulation="shards",
    ),
    Mutation(
        "adopt-without-last-changes",
        "coordination/mover.py",
        "        await self._send_batches(source_id, move, reader, batch_count, True)\n",
        "        await caller.execute(reader)\n",
        simulation="shards",
    ),
    Mutation(
        "adopt-aborted-attempt",
        "commands/shards/slot_import.py",
        "if current is not None and current.source_id == source_id and current.attempt <= attempt:",
        "if current is not None and not current.is_prepared:",
        simulation="shards",
    ),
    Mutation(
        "reclaim-without-asking",
        "commands/shards/slot_export.py",
        'slot_export.target_token else b"unknown"',
        'slot_export.target_token else b"aborted"',
        simulation="shards",
    ),
    Mutation(
        "reclaim-after-timeout",
        "coordination/mover.py",
        'outcome = b"unknown"',
        'outcome = b"aborted"',
        simulation="shards",
    ),
    Mutation(
        "repeat-import-batch",
        "commands/shards/slot_import.py",
        "args.read_int() == slot_import.batch_count",
        "args.read_int() <= slot_import.batch_count",
        simulation="shards",
    ),
    Mutation(
        "overtake-redirected-batch",
        "state_machine/sessions.py",
        "batch.confirmed_sequence < session.redirected_sequence",
        "False",
        simulation="shards",
    ),
    Mutation(
        "repeat-session-batch",
        "state_machine/sessions.py",
        "if sequence <= session.last_sequence:",
        "if False:",
        simulation="shards",
    ),
    Mutation(
        "keep-waiters-after-release",
        "state_machine/machine.py",
        "        self._scheduler.redirect_waiters()\n",
        "",
        simulation="shards",
    ),
    Mutation(
        "keep-readers-after-release",
        "state_machine/machine.py",
        "self.state.events.local_watch.mark_database(db)",
        "pass",
        simulation="shards",
    ),
    Mutation(
        "fire-inert-timer",
        "keyspace/timers.py",
        "                if self.is_inert(kind, payload):\n                    self._remaining",
        "                if False:\n                    self._remaining",
        simulation="shards",
    ),
    Mutation(
        "keep-timers-parked",
        "sharding/transfer/importer.py",
        '        keyspace.timers.unpark_batch(b"")\n',
        "",
        simulation="shards",
    ),
    Mutation(
        "adopt-at-earlier-time",
        "commands/shards/slot_import.py",
        "    context.execution.advance_log_time(log_ms)\n",
        "",
        simulation="shards",
    ),
    Mutation(
        "skip-unsaved-groups",
        "sharding/transfer/exporter.py",
        "self._streams.groups.save_matching_groups(has_key, limit)",
        "0",
        simulation="shards",
    ),
    Mutation(
        "skip-purge",
        "commands/shards/slot_export.py",
        "schedule_purge(merge_owners(state, slot_export.spans), slot_ranges)",
        "merge_owners(state, slot_export.spans)",
        simulation="shards",
    ),
    Mutation(
        "keep-deleted-definition",
        "commands/shards/definitions.py",
        "changes | dict.fromkeys(digests, _DELETED)",
        "changes",
        simulation="shards",
    ),
]


def run_until_failure(mutation, seed_count):
    """Simulate the mutated source. Return the first failure, or None if all seeds pass."""
    with tempfile.TemporaryDirectory() as directory:
        source_copy = Path(directory) / SOURCE.name
        shutil.copytree(SOURCE, source_copy, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
        (source_copy / mutation.file).write_text(mutation.mutate_source())
        command = [sys.executable, "-m", "tests.simulation", "run", f"--seeds={seed_count}"]
        result = subprocess.run(
            [*command, f"--{mutation.simulation}"],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": directory},
            capture_output=True,
            text=True,
        )
    if result.returncode == 0:
        return None
    assert result.stdout.startswith("Seed "), f"the simulation did not run:\n{result.stderr}"
    return result.stdout.splitlines()[0]
