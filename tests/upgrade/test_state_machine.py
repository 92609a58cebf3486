"""At cluster version 1, a log produces the same replies and digests as in the released build.

TIDELOG_UPGRADE_SEEDS=100:200 runs that range of seeds instead of the default.
"""

import os
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from librt.strings import BytesWriter

from tests.support.machine import ErrorText, LocalMachine, build_args, to_plain
from tests.support.resp_client import format_command
from tests.upgrade.released_replica import start_released_replica
from tests.upgrade.workload import UpgradeGenerator
from tidelog_node.protocol.replies import WOULD_BLOCK, CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.command_table import decode_requests
from tidelog_node.state_machine.log_codec import encode_request
from tidelog_node.versions import VERSION_1

FIRST_SEED, STOP_SEED = map(int, os.environ.get("TIDELOG_UPGRADE_SEEDS", "0:3").split(":"))
ROUND_COUNT = 1000
# Exceeds the timer budget of one log entry.
BULK_SIZE = 700
DIGEST_INTERVAL = 50


class DivergenceError(AssertionError):
    pass


class DigestDivergenceError(DivergenceError):
    pass


class BuildComparison:
    """Applies one log to a released replica, and to a current proposer and follower."""

    def __init__(self, released_replica, proposer, follower, seed, digest_interval):
        self._released_replica = released_replica
        self._proposer = proposer
        self._follower = follower
        self._generator = UpgradeGenerator(seed, BULK_SIZE)
        self._digest_interval = digest_interval
        self._db = 0
        self._session_id = None
        self._sequence = 0
        self._step_description = ""

    def run_random_workload(self):
        generator = self._generator
        for round_index in range(1, ROUND_COUNT + 1):
            commands = generator.generate_round()
            if commands[0] == [b"MULTI"]:
                self.execute_transaction(commands)
            elif generator.draw_bool(0.05):
                self._apply_session_batch(commands)
            else:
                for command in commands:
                    self.execute(command)
            if generator.draw_bool(0.03):
                self._apply_append_batch()
            if round_index % self._digest_interval == 0:
                self._compare_digests()
            if generator.draw_bool(0.3):
                elapsed_ms = generator.choose(*[1, 10, 100] * 10, *[1000] * 5, 30_000, 700_000)
                self.advance_time(elapsed_ms, is_disk_full=generator.draw_bool(0.02))
            if generator.draw_bool(0.01):
                self._db = generator.choose(0, 0, 0, 15)
                # Caches and checkpoints are local to a replica, so they must not affect results.
                generator.choose(self._proposer, self._follower).reopen()
        self._compare_digests()

    def _compare(self, subject, expected, actual, error_type=DivergenceError):
        if actual != expected:
            raise error_type(
                f"{subject} differs after: {self._step_description[:1000]}\n"
                f"  released: {str(expected)[:1000]}\n  current:  {str(actual)[:1000]}"
            )

    def execute(self, command):
        self._step_description = format_command(command)
        expected_data, expected_reply = self._released_replica.call("execute", self._db, command)
        self._generator.observe_reply(command, expected_reply)
        out = BytesWriter()
        try:
            request = command_table.parse_request(self._db, command)
            if request.is_write:
                request.check_proposal(VERSION_1)
                encode_request(request, out)
            reply = self._proposer.submit(request)
        except CommandError as error:
            reply = error
        reply = "WOULD_BLOCK" if reply is WOULD_BLOCK else to_plain(reply)
        # MEMORY USAGE is an estimate, and no logged command depends on it.
        if command[0].upper() != b"MEMORY":
            self._compare("the reply", expected_reply, reply)
        self._compare("the log encoding", expected_data, out.getvalue() or None)
        if expected_data:
            self._apply_to_follower(expected_data)
        return reply

    def execute_transaction(self, commands):
        self._apply(self._released_replica.call("encode_transaction", self._db, commands), commands)

    def execute_chunked_read(self, command):
        """Apply the log entries into which a released node splits a read. Return their count."""
        chunks = self._released_replica.call("execute_chunked_read", self._db, command)
        for index, (data, expected_digest) in enumerate(chunks):
            self._step_description = f"chunk {index} of {format_command(command)}"
            for machine in (self._proposer, self._follower):
                machine.submit(decode_requests(data, 0)[0], wants_reply=False)
                self._compare("the digest", expected_digest.hex(), machine.compute_digest().hex())
        return len(chunks)

    def _apply(self, data, commands):
        """Apply a request that the released build encoded."""
        self._step_description = "a batch of " + "; ".join(map(format_command, commands))
        expected_reply = self._released_replica.call("apply", data)
        [request] = decode_requests(data, 0)
        self._compare("the reply", expected_reply, to_plain(self._proposer.submit(request)))
        self._apply_to_follower(data)
        return expected_reply

    def _apply_to_follower(self, data):
        [request] = decode_requests(data, 0)
        self._follower.submit(request, wants_reply=False)

    def _apply_session_batch(self, commands):
        if self._session_id is None or self._generator.draw_bool(0.1):
            reply = self._apply(
                self._released_replica.call("encode_session_start"), [[b"OPENSESSION"]]
            )
            self._session_id, self._sequence = reply.encode("latin-1"), 0
        self._sequence += 1
        data = self._released_replica.call(
            "encode_session_batch", self._db, self._session_id, self._sequence, commands
        )
        for _ in range(self._generator.choose(1, 1, 2)):
            self._apply(data, commands)

    def _apply_append_batch(self):
        generator = self._generator
        options = generator.choose("", "", "MAXLEN 50", "ACKED MAXLEN ~ 10", "DELREF MAXLEN ~ 10")
        option_args = options.encode().split()
        keys = [generator.choose_key().encode() for _ in range(generator.choose(2, 10, 300))]
        data = self._released_replica.call("encode_append_batch", self._db, option_args, keys)
        self._apply(data, [[b"XADD", key, *option_args] for key in keys])

    def advance_time(self, elapsed_ms, is_disk_full=False):
        now_ms = self._proposer.now_ms + elapsed_ms
        self._step_description = f"{elapsed_ms} ms, with is_disk_full={is_disk_full}"
        expected_due_ms = self._released_replica.call("tick", now_ms, is_disk_full)
        for machine in (self._proposer, self._follower):
            machine.now_ms, machine.is_disk_full = now_ms, is_disk_full
            machine.begin_entry()
            self._compare(
                "the next timer's time", expected_due_ms, machine.machine.get_next_due_ms()
            )
        if self._digest_interval == 1:
            self._compare_digests()

    def _compare_digests(self):
        expected = self._released_replica.call("get_digest").hex()
        for role, machine in (("proposer", self._proposer), ("follower", self._follower)):
            actual = machine.compute_digest().hex()
            self._compare(f"the {role}'s digest", expected, actual, DigestDivergenceError)


@contextmanager
def start_comparison(released, parent_directory, seed=0, digest_interval=1):
    directory = Path(tempfile.mkdtemp(dir=parent_directory))
    with ExitStack() as stack:
        released_replica = stack.enter_context(
            start_released_replica(released, directory / "released")
        )
        proposer, follower = (
            stack.enter_context(LocalMachine(directory / name, cluster_version=VERSION_1))
            for name in ("proposer", "follower")
        )
        yield BuildComparison(released_replica, proposer, follower, seed, digest_interval)


@pytest.mark.parametrize("seed", range(FIRST_SEED, STOP_SEED))
def test_apply_at_version_1_matches_released_build(released, tmp_path, seed):
    try:
        with start_comparison(released, tmp_path, seed, DIGEST_INTERVAL) as comparison:
            comparison.run_random_workload()
    except DigestDivergenceError:
        # Comparing after every round is slower, and names the step that diverged.
        with start_comparison(released, tmp_path, seed, digest_interval=1) as comparison:
            comparison.run_random_workload()
        raise


def test_work_limits_at_version_1_match_released_build(released, tmp_path):
    # IDs that are not consecutive cost the most work, and exceed every limit of one log entry.
    ids = [f"{ms}-0" for ms in range(1, 12_001)]
    with start_comparison(released, tmp_path) as comparison:

        def run_commands(*lines):
            for line in lines:
                reply = comparison.execute(build_args(line))
                assert not isinstance(reply, ErrorText), (line[:100], reply)
                comparison.advance_time(400)

        comparison.execute_transaction([build_args(f"XADD s {entry_id} f v") for entry_id in ids])
        run_commands("XGROUP CREATE s g 0")
        for position in (">", "0"):
            command = build_args(f"XREADGROUP GROUP g c STREAMS s {position}")
            assert comparison.execute_chunked_read(command) > 1
        run_commands(
            "XADD s ACKED MAXLEN ~ 10 * f v",
            "XAUTOCLAIM s g other 0 0 COUNT 11000 JUSTID",
            "XPOLICY SET s GROUP g REDELIVER 100 MAXDELIVERIES 3 DEADLETTER dead",
            "XREADGROUP GROUP g c STREAMS s >",
            f"XNACK s g FATAL IDS 1200 {' '.join(ids[-1200:])}",
            "XREADGROUP GROUP g c CLAIM 0 STREAMS s >",
            "XREDRIVE dead s g COUNT 700",
            f"XDEL s {' '.join(ids[::7])}",
            "XAUTOCLAIM s g other 0 0 COUNT 2000",
            "XPOLICY SET s ACKED",
            "XTRIM s ACKED MAXLEN 9000",
            "XTRIM s DELREF MAXLEN 5000",
            "XGROUP DELCONSUMER s g c",
            "XINFO STREAM s FULL COUNT 0",
        )
