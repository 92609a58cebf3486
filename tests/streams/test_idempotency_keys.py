"""Idempotency keys that are retained for a time, however many there are."""

import pytest

from tests.support.machine import ErrorText, LocalMachine, build_args
from tidelog_node.format_constants import EXPIRED_KEYS_PER_UNIT, TIMER_BUDGET_UNITS
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_1, VERSION_2

DAY_MS = 86_400_000


def append(machine, request, ttl="DEFAULT", key="s"):
    option = f"IDMPTTL {ttl}" if ttl else ""
    entry_id = machine(f"XADD {key} IDMP p {request} {option} * f v")
    assert not isinstance(entry_id, ErrorText), entry_id
    return entry_id


def count_keys(machine):
    return machine("XINFO STREAM s")["iids-tracked"]


def test_key_is_retained_for_a_day_however_many_follow(machine):
    original_id = append(machine, "order-0")
    for index in range(1, 300):
        append(machine, f"order-{index}")
    machine.reopen()
    machine.advance_time(DAY_MS - 1)
    assert append(machine, "order-0") == append(machine, "order-0", ttl=None) == original_id
    assert (machine("XLEN s"), count_keys(machine)) == (300, 300)
    machine.advance_time(1)
    assert count_keys(machine) == 0
    assert machine.machine.get_next_due_ms() == 0
    assert append(machine, "order-0") != original_id


def test_keys_expire_by_their_own_ttl(machine):
    long_id, short_id = append(machine, "long", 60_000), append(machine, "short", 100)
    machine.advance_time(100)
    renewed_id = append(machine, "short", 5000)
    assert renewed_id != short_id
    machine.advance_time(4000)
    assert (append(machine, "short"), count_keys(machine)) == (renewed_id, 2)
    machine.advance_time(2000)
    assert (append(machine, "long"), count_keys(machine)) == (long_id, 1)


def test_expiry_of_many_keys_is_split_over_log_entries(machine):
    for index in range(3000):
        append(machine, index, 1000)
    machine.now_ms += 1000
    machine.begin_entry()
    assert count_keys(machine) == 3000 - TIMER_BUDGET_UNITS * EXPIRED_KEYS_PER_UNIT
    machine.advance_time(0)
    assert count_keys(machine) == 0


def test_keys_survive_trim_rename_and_xcfgset_but_not_del(machine):
    original_id = append(machine, "r")
    machine("XTRIM s MAXLEN 0")
    machine("XCFGSET s IDMP-DURATION 1 IDMP-MAXSIZE 1")
    machine("RENAME s t")
    machine.advance_time(5000)
    assert append(machine, "r", key="t") == original_id
    machine("DEL t")
    assert machine.machine.get_next_due_ms() == 0
    assert append(machine, "r", key="t") != original_id


@pytest.mark.parametrize("duration_seconds", [100, 7 * 86_400])
def test_xcfgset_duration_is_the_default_ttl(machine, duration_seconds):
    machine("XADD s * f v")
    assert machine(f"XCFGSET s IDMP-DURATION {duration_seconds}") == "OK"
    machine.reopen()
    original_id = append(machine, "r")
    machine.advance_time(duration_seconds * 1000 - 1)
    assert append(machine, "r") == original_id
    machine.advance_time(1)
    assert append(machine, "r") != original_id


def test_xcfgset_maxsize_above_redis_limit_retains_plain_idmp_keys(machine):
    machine("XADD s * f v")
    assert machine("XCFGSET s IDMP-DURATION 3600 IDMP-MAXSIZE 1000000") == "OK"
    ids = [append(machine, index, ttl=None) for index in range(200)]
    machine.advance_time(3_599_000)
    assert append(machine, 0, ttl=None) == ids[0]
    machine.advance_time(1000)
    assert count_keys(machine) == 0


def test_retry_across_version_rise_finds_original_entry(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=VERSION_1) as machine:
        original_id = append(machine, "r", ttl=None)
        assert machine("XCFGSET s IDMP-MAXSIZE 10001").endswith("between 1 and 10000 entries")
        machine.state.raise_cluster_version(VERSION_2)
        assert append(machine, "r") == original_id


@pytest.mark.parametrize(
    "line",
    [
        "XADD s IDMP p r IDMPTTL 5 * f v",
        "XADD s IDMPAUTO p IDMPTTL DEFAULT * f v",
        "XIDMPRECORD s p r 1-1 IDMPTTL 5",
        "XSCHEDULE s IDMP p r DELAY 5 f v",
    ],
)
def test_new_options_need_cluster_version_2(line):
    request = parse_request(0, build_args(line))
    request.check_proposal(VERSION_2)
    with pytest.raises(CommandError, match="needs cluster version 2"):
        request.check_proposal(VERSION_1)


@pytest.mark.parametrize("ttl", ["0", "-1", "soon", 2**62])
def test_xadd_rejects_invalid_ttl(machine, ttl):
    assert machine(f"XADD s IDMP p r IDMPTTL {ttl} * f v").startswith("ERR IDMPTTL takes")


def test_digest_does_not_depend_on_when_a_replica_reloads(tmp_path):
    digests = set()
    for should_reopen in (False, True):
        with LocalMachine(tmp_path / str(should_reopen)) as machine:
            for request in "ab":
                append(machine, request, 1000)
                machine.advance_time(2000)
                if should_reopen:
                    machine.reopen()
            append(machine, "c")
            digests.add(machine.compute_digest())
    assert len(digests) == 1


def test_xschedule_key_is_retained_until_a_day_after_due_time(machine):
    line = f"XSCHEDULE s IDMP p r DELAY {7 * DAY_MS} f v"
    handle = machine(line)
    assert machine("XSCHEDULE other IDMP p r DELAY 5 f v") != handle
    machine.reopen()
    machine.advance_time(8 * DAY_MS - 1)
    assert (machine(line), machine("XLEN s"), machine("XSCHEDULED s")) == (handle, 1, [])
    machine.advance_time(1)
    assert machine.state.streams.schedules[0].get_idempotency_key_count() == 0
    assert machine(line) != handle


def test_xschedule_key_survives_cancellation_but_not_flushdb(machine):
    line = "XSCHEDULE s IDMP p r IDMPTTL 5000 DELAY 1000 f v"
    handle = machine(line)
    machine(f"XUNSCHEDULE s {handle}")
    assert (machine(line), machine("XSCHEDULED s")) == (handle, [])
    machine("FLUSHDB")
    assert machine.machine.get_next_due_ms() == 0
    assert machine(line) != handle
