"""Transactions and exactly-once batches, on the proposing node and on another replica."""

import pytest

from tests.support.machine import START_MS, LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.format_constants import (
    MAX_CACHED_BATCHES,
    MAX_CACHED_ENTRY_BYTES,
    SESSION_IDLE_MS,
)
from tidelog_node.keyspace.layout import SESSIONS
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.sessions import (
    build_close_session,
    build_idempotent_batch,
    build_open_session,
)
from tidelog_node.state_machine.transaction import (
    PrecomputedReply,
    WatchBarrier,
    build_transaction,
)


class Replicas:
    """Two machines with different segment sizes. They swap roles after every write."""

    def __init__(self, first_machine, second_machine):
        self.machines = [first_machine, second_machine]
        self.session = self.submit(build_open_session()).encode("latin-1")

    def submit(self, request):
        self.machines.reverse()
        self.machines[1].apply_as_follower(request)
        return to_plain(self.machines[0].submit(request))

    def submit_batch(self, sequence, *steps, confirmed=0):
        return self.submit(
            build_idempotent_batch(
                0, self.session, sequence, confirmed, list(map(parse_step, steps))
            )
        )

    def apply_to_both(self, action):
        results = [action(machine) for machine in self.machines]
        assert results[0] == results[1]
        return results[0]

    def set_disk_full(self, is_full):
        for machine in self.machines:
            machine.is_disk_full = is_full

    def __call__(self, *command):
        return self.apply_to_both(lambda machine: machine(*command))

    def count_session_records(self):
        return self.apply_to_both(lambda machine: len(machine.state.records.scan_prefix(SESSIONS)))


def parse_step(command):
    return (
        command_table.parse_request(0, build_args(command)) if isinstance(command, str) else command
    )


def build_append_batch(*keys):
    batch = AppendBatch(0, [])
    for key in keys:
        batch.add_entry(key.encode(), encode_body([b"f", b"v"]))
    return batch


def get_error_kind(error):
    return error.split()[0]


@pytest.fixture
def replicas(tmp_path):
    with (
        LocalMachine(tmp_path / "a", 64) as first_machine,
        LocalMachine(tmp_path / "b", 65536) as second_machine,
    ):
        replicas = Replicas(first_machine, second_machine)
        yield replicas
        replicas.apply_to_both(LocalMachine.compute_digest)


def test_transaction_returns_one_reply_per_command_of_append_batch(replicas):
    replicas("SET text 1")
    steps = [
        build_append_batch("s", "s", "text", "s"),
        PrecomputedReply(CommandError(b"ERR no")),
        parse_step("XLEN s"),
    ]
    first, second, wrong_type, third, *rest = replicas.submit(build_transaction(0, steps))
    assert [first, second, third] == [f"{START_MS}-{seq}" for seq in range(3)]
    assert (get_error_kind(wrong_type), rest) == ("WRONGTYPE", ["ERR no", 3])


def test_transaction_without_writes_is_not_logged():
    assert not build_transaction(0, [parse_step("XLEN s")]).is_write
    assert build_transaction(0, [parse_step("XLEN s"), parse_step("DEL s")]).is_write


def test_transaction_fails_if_watched_key_expires(replicas):
    replicas("SET k v PX 10")
    [version] = replicas.machines[0].submit(WatchBarrier(0, [b"k"]))
    replicas.apply_to_both(lambda machine: machine.advance_time(11))
    assert (
        replicas.submit(build_transaction(0, [parse_step("SET k new")], [(0, b"k", version)]))
        is None
    )
    assert replicas("GET k") is None


def test_batch_is_rejected_entirely_when_disk_is_full(replicas):
    replicas("XADD s 1-1 f v")
    replicas.set_disk_full(True)
    commands = ["XDEL s 1-1", "XADD t * f v"]
    assert (
        get_error_kind(replicas.submit(build_transaction(0, list(map(parse_step, commands)))))
        == "NOSPACE"
    )
    assert list(map(get_error_kind, replicas.submit_batch(1, *commands))) == ["NOSPACE"] * 2
    assert replicas.submit_batch(2, "XDEL s 1-1") == [1]
    replicas.set_disk_full(False)
    assert list(map(get_error_kind, replicas.submit_batch(1, *commands))) == ["NOSPACE"] * 2


def test_idempotent_batch_retry_returns_cached_replies_on_any_replica_after_restart(replicas):
    def build_steps():
        return [
            build_append_batch(*"sssssssstss"),
            "XADD s 1-1 too small",
            "XGROUP CREATE s g 0",
            "XREADGROUP GROUP g c COUNT 7 STREAMS s >",
            f"XDEL s {START_MS}-2",
            "XREADGROUP GROUP g c STREAMS s 0",
            "XREADGROUP GROUP g c CLAIM 0 STREAMS s >",
            "XREADGROUP GROUP g c BLOCK 0 STREAMS s >",
            "XAUTOCLAIM s g d 0 0",
            "XCLAIM s g d 1 0-1",
            "XADD none NOMKSTREAM * f v",
        ]

    first = replicas.submit_batch(1, *build_steps())
    assert len(first[3][0][1]) == 7
    replicas.apply_to_both(LocalMachine.reopen)
    replicas("DEL s")
    assert (
        replicas.submit_batch(1, *build_steps())
        == replicas.submit_batch(1, *build_steps())
        == first
    )
    assert (replicas("XLEN s"), replicas("XLEN t")) == (0, 1)


def test_idempotent_batch_retry_executes_reads_again(replicas):
    assert replicas.submit_batch(1, "GET n", "INCR n", "GET n") == [None, 1, "1"]
    replicas("INCR n")
    assert replicas.submit_batch(1, "GET n", "INCR n", "GET n") == ["2", 1, "2"]


def test_idempotent_batch_executes_only_in_sequence(replicas):
    assert get_error_kind(replicas.submit_batch(2, "INCR n")) == "OUTOFORDER"
    assert [replicas.submit_batch(sequence, "INCR n") for sequence in (1, 2, 1)] == [[1], [2], [1]]


def test_idempotent_batch_never_executes_after_being_abandoned(replicas):
    assert replicas.submit_batch(3, "INCR n", confirmed=2) == [1]
    assert get_error_kind(replicas.submit_batch(2, "INCR n")) == "UNCERTAIN"
    assert replicas("GET n") == "1"


def test_reply_cache_is_bounded_and_evicts_confirmed_replies(replicas):
    for sequence in range(1, MAX_CACHED_BATCHES + 3):
        replicas.submit_batch(sequence, "INCR n")
    assert replicas.count_session_records() == 1 + MAX_CACHED_BATCHES
    assert (
        get_error_kind(replicas.submit_batch(2, "INCR n")),
        replicas.submit_batch(3, "INCR n"),
    ) == ("UNCERTAIN", [3])
    replicas.submit_batch(sequence + 1, "INCR n", confirmed=sequence)
    assert replicas.count_session_records() == 2


def test_reply_cache_omits_oversized_entries_but_delivers_them(replicas):
    value = "v" * (MAX_CACHED_ENTRY_BYTES // 3)
    for _ in range(6):
        replicas("XADD", "s", "*", "f", value)
    batch = ["XGROUP CREATE s g 0", "XREADGROUP GROUP g c STREAMS s >", "INCR n"]
    _, [[_, entries]], _ = replicas.submit_batch(1, *batch)
    assert [fields for _, fields in entries] == [["f", value]] * 6
    created, read, incremented = replicas.submit_batch(1, *batch)
    assert (created, get_error_kind(read), incremented) == ("OK", "UNCERTAIN", 1)


def test_session_expires_only_when_idle_and_leaves_no_records(replicas):
    for sequence in (1, 2, 3):
        replicas.apply_to_both(lambda machine: machine.advance_time(SESSION_IDLE_MS - 1))
        assert replicas.submit_batch(sequence, "INCR n") == [sequence]
    replicas.apply_to_both(lambda machine: machine.advance_time(SESSION_IDLE_MS))
    assert get_error_kind(replicas.submit_batch(1, "INCR n")) == "NOSESSION"
    assert replicas.count_session_records() == 0
    assert replicas.apply_to_both(lambda machine: machine.machine.get_next_due_ms()) == 0


def test_close_session_leaves_no_records(replicas):
    replicas.submit_batch(1, "INCR n")
    assert replicas.submit(build_close_session(replicas.session)) == "OK"
    assert get_error_kind(replicas.submit_batch(1, "INCR n")) == "NOSESSION"
    assert replicas.count_session_records() == 0
    assert replicas.apply_to_both(lambda machine: machine.machine.get_next_due_ms()) == 0


def test_idempotent_batch_requires_sequence_above_confirmed(replicas):
    with pytest.raises(CommandError, match="sequence"):
        replicas.submit_batch(1, "INCR n", confirmed=1)
