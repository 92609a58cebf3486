"""The wait after a failure, its reason, and the commands that one delivery fences."""

import re

import pytest

from tests.support.machine import LocalMachine, build_args
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_1

READ = "XREADGROUP GROUP g c STREAMS s >"


def deliver_entry(machine, policy=None):
    machine("XGROUP CREATE s g 0 MKSTREAM")
    machine("XADD s 1-0 job 1")
    if policy:
        assert machine(f"XPOLICY SET s GROUP g {policy}") == "OK"
    assert machine(READ)


def assert_redelivered_after(machine, delay_ms):
    if delay_ms:
        machine.advance_time(delay_ms - 1)
        assert machine(READ) is None
        assert machine("XREADGROUP GROUP g c CLAIM 0 STREAMS s >") is None
        assert machine("XAUTOCLAIM s g c 0 0")[1] == machine("XCLAIM s g c 0 1") == []
        machine.advance_time(1)
    assert machine(READ) == [["s", [["1-0", ["job", "1"]]]]]


@pytest.mark.parametrize(
    ("policy", "delays_ms"),
    [
        ("REDELIVER 1000", [0, 0]),
        ("REDELIVER 1000 BACKOFF 2 5000", [1000, 2000, 4000, 5000]),
        ("REDELIVER 1000 RETRYDELAY 0 BACKOFF 2 5000", [0, 0]),
        ("REDELIVER 30000 RETRYDELAY 100 BACKOFF 3 500", [100, 300, 500]),
        ("RETRYDELAY 70", [70, 70]),
    ],
)
def test_failed_entry_waits_for_retry_delay(machine, policy, delays_ms):
    deliver_entry(machine, policy)
    for delay_ms in delays_ms:
        machine("XNACK s g FAIL IDS 1 1")
        machine.reopen()
        assert_redelivered_after(machine, delay_ms)


@pytest.mark.parametrize("policy", [None, "REDELIVER 1000 BACKOFF 2 5000"])
@pytest.mark.parametrize("delay_ms", [0, 40, 9000])
def test_explicit_delay_overrides_policy(machine, policy, delay_ms):
    deliver_entry(machine, policy)
    machine(f"XNACK s g FAIL IDS 1 1 DELAY {delay_ms}")
    assert_redelivered_after(machine, delay_ms)


def test_silent_nack_does_not_wait(machine):
    deliver_entry(machine, "RETRYDELAY 1000")
    machine("XNACK s g SILENT IDS 1 1")
    assert_redelivered_after(machine, 0)


def test_released_entry_does_not_hide_delayed_entry(machine):
    deliver_entry(machine)
    machine("XADD s 2-0 job 2")
    machine(READ)
    machine("XNACK s g FAIL IDS 1 2")
    machine("XNACK s g FAIL IDS 1 1 DELAY 10")
    machine.advance_time(10)
    assert_redelivered_after(machine, 0)


@pytest.mark.parametrize(
    ("last_command", "reason"),
    [("XNACK s g FAIL IDS 1 1 REASON second", "second"), ("XLEN s", "first")],
)
def test_dead_letter_has_last_reason_and_redrive_removes_it(machine, last_command, reason):
    deliver_entry(machine, "REDELIVER 100 MAXDELIVERIES 2 DEADLETTER dead")
    machine("XNACK s g FAIL IDS 1 1 REASON first")
    machine.reopen()
    machine(READ)
    machine(last_command)
    machine.advance_time(100)
    [[_, fields]] = machine("XRANGE dead - +")
    assert fields[-4:] == ["tidelog-deliveries", "2", "tidelog-error", reason]
    machine("XREDRIVE dead s g")
    assert_redelivered_after(machine, 0)
    machine("XNACK s g FATAL IDS 1 1")
    assert "tidelog-error" not in machine("XRANGE dead - +")[0][1]


@pytest.mark.parametrize("command", ["XACK s g 1 2", "XGROUP DELCONSUMER s g c"])
def test_reason_is_deleted_with_its_pending_entry(machine, command):
    deliver_entry(machine)
    machine("XNACK s g FAIL IDS 1 1 DELAY 0 REASON text")
    machine(READ)
    machine(command)
    group = machine.state.streams.get_group(machine.state.keyspace.get(0, b"s"), b"g")
    assert group.records.get_all(b"e") == []


@pytest.mark.parametrize(
    "command",
    [
        "XREADGROUP GROUP g c WITHDELIVERIES STREAMS s 0",
        "XCLAIM s g c 0 1 WITHDELIVERIES",
        "XAUTOCLAIM s g c 0 0 WITHDELIVERIES",
    ],
)
def test_withdeliveries_reports_idle_time_and_earlier_count(machine, command):
    deliver_entry(machine)
    machine.advance_time(7)
    [token] = re.findall(r"\['1-0', \['job', '1'\], 7, 1, '(@\d+)'\]", str(machine(command)))
    assert machine(f"XEXTEND s g c {token} 1") == [None, []]


def test_xextend_restarts_timeout_without_counting_delivery(machine):
    deliver_entry(machine, "REDELIVER 100")
    machine.advance_time(90)
    assert machine("XEXTEND s g c 1 1 2") == [100, ["2-0"]]
    machine.advance_time(99)
    assert machine(READ) is None
    assert machine("XPENDING s g - + 1") == [["1-0", "c", 99, 1]]


@pytest.mark.parametrize("new_owner", ["c", "d"])
def test_stale_delivery_cannot_extend_nack_or_commit(machine, new_owner):
    deliver_entry(machine)
    machine(f"XCLAIM s g {new_owner} 0 1")
    machine.advance_time(5)
    assert machine("XEXTEND s g c 1 1") == [None, ["1-0"]]
    assert machine("XNACK s g FATAL IDS 1 1 OWNER c 1") == 0
    assert machine("XCOMMIT s g c 1 1 APPEND out 1 f v").startswith("NOTOWNER")
    assert machine("XPENDING s g - + 1") == [["1-0", new_owner, 5, 2]]
    assert machine("EXISTS out") == 0


@pytest.mark.parametrize(
    "commands",
    [
        ["XNACK s g SILENT IDS 1 1 DELAY 0"],
        ["XNACK s g FAIL IDS 1 1 RETRYCOUNT 0 DELAY 0"],
        ["XNACK s g FATAL IDS 1 1", "XREDRIVE dead s g"],
        ["XGROUP SETID s g 0"],
        ["XGROUP DELCONSUMER s g c", "XGROUP SETID s g 0"],
        ["XGROUP DESTROY s g", "XGROUP CREATE s g 0"],
        ["DEL s", "XGROUP CREATE s g 0 MKSTREAM", "XADD s 1-0 job 2"],
    ],
)
def test_token_fences_earlier_delivery_with_same_consumer_and_count(machine, commands):
    def read_token():
        [[_, [[*_, earlier_count, token]]]] = machine(
            "XREADGROUP GROUP g c WITHDELIVERIES STREAMS s >"
        )
        assert earlier_count == 0
        return token

    machine("XGROUP CREATE s g 0 MKSTREAM")
    machine("XPOLICY SET s GROUP g DEADLETTER dead")
    machine("XADD s 1-0 job 1")
    stale_token = read_token()
    for command in commands:
        machine(command)
    token = read_token()
    machine.reopen()
    assert machine(f"XEXTEND s g c {stale_token} 1") == [None, ["1-0"]]
    assert machine(f"XNACK s g FAIL IDS 1 1 OWNER c {stale_token}") == 0
    assert machine(f"XCOMMIT s g c {stale_token} 1 APPEND out 1 f v").startswith("NOTOWNER")
    assert machine(f"XCOMMIT s g d {token} 1").startswith("NOTOWNER")
    assert machine(f"XEXTEND s g c {token} 1") == [None, []]
    assert len(machine(f"XCOMMIT s g c {token} 1 APPEND out 1 f v")) == machine("XLEN out") == 1


@pytest.mark.parametrize("deliveries", ["@", "@-1", "@@1", "-1", "x"])
def test_malformed_delivery_token_is_rejected(machine, deliveries):
    deliver_entry(machine)
    assert machine(f"XCOMMIT s g c {deliveries} 1").startswith("ERR deliveries must be")


def test_xcommit_acknowledges_and_appends_once(machine):
    deliver_entry(machine)
    command = "XCOMMIT s g c 1 1 APPEND out 2 a 1 b 2 APPEND s 1 c 3"
    first_id, _ = machine(command)
    assert machine(command).startswith("NOTOWNER")
    assert machine("XRANGE out - +") == [[first_id, ["a", "1", "b", "2"]]]
    assert (machine("XLEN s"), machine("XPENDING s g")[0]) == (2, 0)


def test_xcommit_with_invalid_target_changes_nothing(machine):
    deliver_entry(machine)
    machine("SET text v")
    assert machine("XCOMMIT s g c 1 1 APPEND out 1 f v APPEND text 1 f v").startswith("WRONGTYPE")
    assert (machine("EXISTS out"), machine("XPENDING s g")[0]) == (0, 1)


@pytest.mark.parametrize(
    "command",
    [
        "XNACK s g FAIL IDS 1 1 DELAY 5",
        "XCLAIM s g d 0 1 WITHDELIVERIES",
        "XREADGROUP GROUP g c WITHDELIVERIES STREAMS s >",
        "XPOLICY SET s GROUP g ORDERBY k",
    ],
)
def test_new_option_is_not_proposed_at_version_1(command):
    with pytest.raises(CommandError, match="needs cluster version 2"):
        parse_request(0, build_args(command)).check_proposal(VERSION_1)


def test_version_1_log_keeps_its_results(tmp_path):
    with LocalMachine(tmp_path, cluster_version=VERSION_1) as machine:
        deliver_entry(machine, "REDELIVER 1000 BACKOFF 2 5000")
        # A released node logs these, and then fails them for their unknown options.
        machine("XNACK s g FAIL IDS 1 1 DELAY 5")
        machine("XCLAIM s g d 0 1 WITHDELIVERIES")
        assert machine("XPENDING s g - + 1") == [["1-0", "c", 0, 1]]
        machine("XNACK s g FAIL IDS 1 1")
        assert_redelivered_after(machine, 0)


@pytest.mark.parametrize(
    ("cluster_version", "policy_option", "redrive_reply", "expected_ids"),
    [
        (1, "", ["0-0", 2, 0], ["1-0", "2-0", "2-0"]),
        (2, "", ["0-0", 1, 1], ["1-0", "2-0"]),
        (2, "ORDERBY k", ["0-0", 1, 1], ["1-0", "2-0"]),
    ],
)
def test_redrive_skips_entry_that_group_has_yet_to_read(
    tmp_path, cluster_version, policy_option, redrive_reply, expected_ids
):
    with LocalMachine(tmp_path, cluster_version=cluster_version) as machine:
        machine("XGROUP CREATE s g 0 MKSTREAM")
        machine(f"XPOLICY SET s GROUP g DEADLETTER dead {policy_option}")
        machine("XADD s 1 k a")
        machine("XADD s 2 k b")
        machine("XREADGROUP GROUP g c STREAMS s >")
        machine("XNACK s g FATAL IDS 2 1 2")
        machine("XDEL s 1")
        machine("XGROUP SETID s g 0")
        assert machine("XREDRIVE dead s g") == redrive_reply
        assert machine("XLEN dead") == redrive_reply[2]
        delivered_ids = []
        while reply := machine("XREADGROUP GROUP g c COUNT 1 STREAMS s >"):
            delivered_ids.append(reply[0][1][0][0])
            machine("XACK", "s", "g", delivered_ids[-1])
        assert delivered_ids == expected_ids
