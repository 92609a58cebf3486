"""Which group reads are no-ops, and what leaving them out of the log does to their consumers."""

import pytest

from tests.support.machine import LocalMachine, build_args
from tidelog_node.format_constants import UNLOGGED_POLL_MS
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_1

POLL = "XREADGROUP GROUP g c STREAMS s >"


@pytest.fixture
def machine(tmp_path):
    """Consumer c of stream s has just polled twice."""
    with LocalMachine(tmp_path / "state") as machine:
        machine("XGROUP CREATE s g 0 MKSTREAM")
        machine(POLL)
        machine(POLL)
        yield machine


def is_no_op(machine, command=POLL):
    request = parse_request(0, build_args(command))
    return request.may_be_no_op and machine.machine.is_no_op(request, machine.now_ms)


def poll_group(machine):
    """Return True if the poll had to be logged."""
    if is_no_op(machine):
        return False
    assert machine(POLL) is None
    return True


def list_idle_times(machine):
    return [consumer["idle"] for consumer in machine("XINFO CONSUMERS s g")]


def test_frequent_polls_are_logged_once_per_interval(machine):
    logged_count = 0
    for _ in range(100):
        machine.advance_time(UNLOGGED_POLL_MS // 10)
        logged_count += poll_group(machine)
        assert list_idle_times(machine)[0] < UNLOGGED_POLL_MS
    assert logged_count == 10


def test_infrequent_polls_are_all_logged(machine):
    machine.advance_time(UNLOGGED_POLL_MS)
    for _ in range(3):
        machine.advance_time(UNLOGGED_POLL_MS)
        assert poll_group(machine)
        assert list_idle_times(machine) == [0]
        assert not is_no_op(machine)


@pytest.mark.parametrize("ttl_ms", [1, 300, 5000])
@pytest.mark.parametrize("last_poll_ms", [0, UNLOGGED_POLL_MS - 1])
def test_consumerttl_is_never_early_and_at_most_one_interval_late(machine, ttl_ms, last_poll_ms):
    machine.advance_time(last_poll_ms)
    assert not poll_group(machine)
    machine(f"XPOLICY SET s GROUP g CONSUMERTTL {ttl_ms}")
    machine.reopen()
    machine.advance_time(ttl_ms - 1)
    assert list_idle_times(machine)
    machine.advance_time(UNLOGGED_POLL_MS + 1)
    assert not list_idle_times(machine)


def test_short_consumerttl_shortens_interval(machine):
    machine("XPOLICY SET s GROUP g CONSUMERTTL 100")
    machine.advance_time(UNLOGGED_POLL_MS)
    assert poll_group(machine)
    machine.advance_time(9)
    assert not poll_group(machine)
    machine.advance_time(100)
    assert list_idle_times(machine) == [109]
    machine.advance_time(1)
    assert not list_idle_times(machine)


@pytest.mark.parametrize(
    "change",
    [
        "XADD s * f v",
        "XGROUP DELCONSUMER s g c",
        "XGROUP DESTROY s g",
        "XIMPORT CONSUMERS s g c 5000 -1",
        "DEL s",
        "SET s text",
    ],
)
def test_change_makes_poll_a_write(machine, change):
    assert is_no_op(machine)
    machine(change)
    assert not is_no_op(machine)


@pytest.mark.parametrize(
    "command",
    [
        "XREADGROUP GROUP g other STREAMS s >",
        "XREADGROUP GROUP g c BLOCK 10 STREAMS s >",
        "XREADGROUP GROUP g c STREAMS s 0",
        "XREADGROUP GROUP g c STREAMS s missing > >",
    ],
)
def test_other_reads_are_writes(machine, command):
    assert not is_no_op(machine, command)


@pytest.mark.parametrize("option", ["", "CLAIM 200"])
def test_poll_is_a_write_once_a_pending_entry_is_due(machine, option):
    if not option:
        machine("XPOLICY SET s GROUP g REDELIVER 200")
    machine("XADD s * f v")
    assert machine("XREADGROUP GROUP g other STREAMS s >")
    command = f"XREADGROUP GROUP g c {option} STREAMS s >"
    # No log entry advances the time.
    machine.now_ms += 199
    assert is_no_op(machine, command)
    machine.now_ms += 1
    assert not is_no_op(machine, command)


def test_poll_of_ordered_group_is_a_write_once_a_deferred_entry_is_ready(machine):
    machine("XPOLICY SET s GROUP g ORDERBY key")
    first_id = machine("XADD s * key a")
    machine("XADD s * key a")
    assert machine(POLL) == [["s", [[first_id, ["key", "a"]]]]]
    assert machine(POLL) is None
    assert is_no_op(machine)
    machine(f"XACK s g {first_id}")
    assert not is_no_op(machine)


def test_check_changes_no_state(machine):
    digest = machine.compute_digest()
    machine.reopen()
    assert is_no_op(machine)
    assert machine.compute_digest() == digest


def test_every_poll_is_logged_at_cluster_version_1(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=VERSION_1) as machine:
        machine("XGROUP CREATE s g 0 MKSTREAM")
        machine("XPOLICY SET s GROUP g CONSUMERTTL 100")
        assert all(poll_group(machine) for _ in range(3))
        machine.advance_time(100)
        assert not list_idle_times(machine)
