"""A jump of log time and its correction lose no acknowledged entry."""

import pytest

from tests.support.clock_steps import correct_clock, restart_after_jump
from tests.support.machine import ErrorText, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.format_constants import DELETION_DELAY_MS, MAX_LAG_WINDOWS
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.sessions import build_idempotent_batch, build_open_session

HOUR_MS = 3_600_000
YEAR_MS = 365 * 24 * HOUR_MS


def hide_stream(machine):
    machine("XADD s * f old")
    machine("XGROUP CREATE s g 0")
    machine("EXPIRE s 3600")
    restart_after_jump(machine, YEAR_MS)
    assert machine("EXISTS s") == 0


def read_values(machine):
    return [fields[1] for _, fields in machine("XRANGE s - +")]


@pytest.mark.parametrize("command", ["XADD s * f new", "XGROUP CREATE s other $ MKSTREAM"])
def test_create_stream_is_rejected_until_correction_reveals_hidden_stream(machine, command):
    hide_stream(machine)
    machine.advance_time(1000)
    error = machine(command)
    assert error.startswith("TRYAGAIN stream 's' expired")
    assert f" {DELETION_DELAY_MS - 1000} ms " in error
    correct_clock(machine, YEAR_MS)
    assert read_values(machine) == ["old"]
    assert [group["name"] for group in machine("XINFO GROUPS s")] == ["g"]
    assert not isinstance(machine(command), ErrorText)
    assert 3500 < machine("TTL s") <= 3600


def test_copy_with_replace_overwrites_hidden_stream(machine):
    hide_stream(machine)
    machine("XADD source * f new")
    assert machine("COPY source s").startswith("TRYAGAIN stream 's' expired")
    assert machine("COPY source s REPLACE") == 1
    correct_clock(machine, YEAR_MS)
    assert read_values(machine) == ["new"]


def test_rejection_of_first_write_is_not_a_redirection_of_its_batch(machine):
    hide_stream(machine)
    commands = ["XGROUP CREATE s other $ MKSTREAM", "XADD other * f new"]
    steps = [parse_request(0, build_args(command)) for command in commands]
    batch = build_idempotent_batch(0, machine.submit(build_open_session()), 1, 0, steps)
    replies = machine.submit(batch)
    assert to_plain(replies[0]).startswith("TRYAGAIN")
    assert machine("XLEN other") == 1
    batch.check_redirection(replies)


def test_xadd_replaces_hidden_stream_once_deletion_resumes(machine):
    hide_stream(machine)
    machine.advance_time(DELETION_DELAY_MS - 1)
    assert machine("XADD s * f rejected").startswith("TRYAGAIN")
    machine.advance_time(1)
    machine("XADD s * f new")
    machine.advance_time(DELETION_DELAY_MS)
    assert read_values(machine) == ["new"]


def test_xadd_replaces_hidden_stream_without_entries(machine):
    machine("XGROUP CREATE s g 0 MKSTREAM")
    machine("EXPIRE s 3600")
    restart_after_jump(machine, YEAR_MS)
    machine("XADD s * f new")
    assert read_values(machine) == ["new"]


def test_xadd_batch_rejects_only_entries_of_hidden_stream(machine):
    hide_stream(machine)
    batch = AppendBatch(0, [])
    for key in (b"before", b"s", b"s", b"after"):
        batch.add_entry(key, encode_body([b"f", b"v"]))
    replies = to_plain(machine.submit(batch))
    assert [reply.startswith("TRYAGAIN") for reply in replies] == [False, True, True, False]
    assert [machine(f"XLEN {key}") for key in ("before", "s", "after")] == [1, 0, 1]


@pytest.mark.parametrize("is_clock_wrong", [True, False])
@pytest.mark.parametrize("timer", ["schedule", "dead letter"])
def test_timer_retries_append_to_hidden_stream(machine, timer, is_clock_wrong):
    hide_stream(machine)
    if timer == "schedule":
        machine("XSCHEDULE s DELAY 10 f new")
    else:
        machine("XPOLICY SET jobs GROUP g REDELIVER 10 MAXDELIVERIES 1 DEADLETTER s")
        machine("XADD jobs * f new")
        machine("XGROUP CREATE jobs g 0")
        machine("XREADGROUP GROUP g c STREAMS jobs >")
    machine.advance_time(5000)
    assert machine("EXISTS s") == 0
    if is_clock_wrong:
        correct_clock(machine, YEAR_MS)
    machine.advance_time(2 * DELETION_DELAY_MS)
    assert read_values(machine) == (["old", "new"] if is_clock_wrong else ["new"])


def test_del_destroys_stream_hidden_by_jump(machine):
    hide_stream(machine)
    assert machine("DEL s") == 0
    machine("XADD s * f new")
    assert read_values(machine) == ["new"]


def test_xadd_replaces_stream_that_expired_after_jump(machine):
    hide_stream(machine)
    machine("DEL s")
    machine("XADD s * f expired")
    machine("PEXPIRE s 10")
    machine.advance_time(20)
    machine("XADD s * f new")
    assert read_values(machine) == ["new"]


@pytest.mark.parametrize("correction_count", [2, MAX_LAG_WINDOWS + 2])
def test_maxage_keeps_fresh_entries_after_forward_corrections(machine, correction_count):
    correct_clock(machine, YEAR_MS)
    machine("XADD s * f v")
    for remaining_count in reversed(range(correction_count)):
        correct_clock(machine, remaining_count * HOUR_MS)
    machine.reopen()
    machine(f"XPOLICY SET s MAXAGE {HOUR_MS}")
    machine.advance_time(HOUR_MS // 2)
    assert machine("XLEN s") == 1
    machine.advance_time(HOUR_MS)
    assert machine("XLEN s") == 0
