"""Recurring schedules: their occurrences, outages, time zones and clock corrections."""

import random
from datetime import UTC, datetime, timedelta
from itertools import islice
from zoneinfo import ZoneInfo

import pytest
from cronsim import CronSim

from tests.support.machine import START_MS, LocalMachine, build_args
from tidelog_node.commands.stream import recurring
from tidelog_node.commands.stream.cron import resolve_cron
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.streams.recurrence import CronTable
from tidelog_node.streams.recurring import get_recurring_totals
from tidelog_node.versions import VERSION_2

HOUR_MS = 3_600_000
DAY_MS = 24 * HOUR_MS


def read_occurrences(machine):
    """Return the occurrence of each entry, relative to START_MS."""
    return [int(fields[-1]) - START_MS for _, fields in machine("XRANGE s - +")]


def set_interval(machine, interval_ms, options=""):
    return machine(f"XRECUR SET s n EVERY {interval_ms} START {START_MS} {options} FIELDS f v")


def compute_occurrences(expression, zone_name, start, count):
    table = resolve_cron(expression.encode(), zone_name.encode(), Arguments([]))
    cron_table = CronTable(table, Preemption())
    time_ms, times = int(start.timestamp()) * 1000, []
    for _ in range(count):
        time_ms = cron_table.find_occurrence_ms(time_ms + 1)
        times.append(datetime.fromtimestamp(time_ms // 1000, UTC))
    return times


def test_interval_appends_each_occurrence_once_across_restarts(machine):
    assert set_interval(machine, 1000) == 1
    for _ in range(5):
        machine.advance_time(700)
        machine.reopen()
        assert set_interval(machine, 1000) == 0
    assert read_occurrences(machine) == [1000, 2000, 3000]
    origin = ["tidelog-schedule", "n", "tidelog-time", str(START_MS + 1000)]
    assert machine("XRANGE s - + COUNT 1")[0][1] == ["f", "v", *origin]
    (row,) = machine("XRECUR LIST s")
    assert (row["last-time"], row["next-time"]) == (START_MS + 3000, START_MS + 4000)


@pytest.mark.parametrize(
    ("options", "expected", "skip_count"),
    [
        ("", [1000, 2000, 3000, 4000, 5000, 6000], 0),
        ("CATCHUP 2000", [1000, 5000, 6000], 1),
        ("CATCHUP 0", [1000], 1),
    ],
)
def test_outage_appends_first_missed_occurrence_and_those_within_catch_up(
    machine, options, expected, skip_count
):
    set_interval(machine, 1000, options)
    machine.advance_time(6500)
    assert read_occurrences(machine) == expected
    machine.advance_time(500)
    assert read_occurrences(machine) == [*expected, 7000]
    assert get_recurring_totals(machine.state.records) == (len(expected) + 1, skip_count)


@pytest.mark.parametrize("command", ["XRECUR DEL s n", "FLUSHDB"])
def test_deleted_schedule_appends_nothing(machine, command):
    set_interval(machine, 1000)
    machine(command)
    machine.advance_time(5000)
    assert (machine("XLEN s"), machine("XRECUR LIST s"), machine("XRECUR DEL s n")) == (0, [], 0)
    assert machine.state.streams.recurring[0].get_count() == 0
    assert machine.machine.get_next_due_ms() == 0


def test_replaced_schedule_follows_only_the_new_rule(machine):
    set_interval(machine, 1000)
    machine.advance_time(1000)
    set_interval(machine, 2500)
    machine.advance_time(4000)
    assert read_occurrences(machine) == [1000, 2500, 5000]


def test_occurrence_waits_while_key_has_another_type_or_disk_is_full(machine):
    set_interval(machine, 1000)
    machine("SET s text")
    machine.advance_time(1500)
    machine("DEL s")
    machine.is_disk_full = True
    machine.advance_time(1000)
    assert machine("XLEN s") == 0
    machine.is_disk_full = False
    set_interval(machine, 1000)
    machine.advance_time(1000)
    assert read_occurrences(machine) == [1000, 2000, 3000]


def test_small_clock_correction_repeats_no_occurrence(machine):
    set_interval(machine, HOUR_MS)
    machine.advance_time(2 * HOUR_MS)
    machine.state.clock_steps.correct_clock(2 * HOUR_MS)
    machine.advance_time(3 * HOUR_MS - 1)
    assert read_occurrences(machine) == [HOUR_MS, 2 * HOUR_MS]
    machine.advance_time(1)
    assert read_occurrences(machine)[2:] == [3 * HOUR_MS]


def test_large_clock_correction_restarts_schedule_at_corrected_time(machine):
    set_interval(machine, HOUR_MS)
    machine.advance_time(365 * DAY_MS)
    machine("DEL s")
    machine.state.clock_steps.correct_clock(365 * DAY_MS)
    machine.advance_time(2 * HOUR_MS)
    assert read_occurrences(machine) == [HOUR_MS, 2 * HOUR_MS]


def test_forward_clock_correction_keeps_unix_time_of_occurrence(machine):
    machine.begin_entry()
    machine.state.clock_steps.correct_clock(HOUR_MS)
    set_interval(machine, 2 * HOUR_MS)
    machine.advance_time(HOUR_MS)
    machine("DEL s")
    machine.state.clock_steps.correct_clock(0)
    machine.advance_time(HOUR_MS)
    assert read_occurrences(machine) == [2 * HOUR_MS]


def test_replica_needs_no_cron_parser_or_time_zone_data(machine, tmp_path, monkeypatch):
    args = build_args("XRECUR", "SET", "s", "n", "CRON", "0 9 * * *", "TZ", "Asia/Tokyo")
    request = parse_request(0, [*args, b"FIELDS", b"f", b"v"])
    machine.submit(request)
    monkeypatch.delattr(recurring, "resolve_cron")
    with LocalMachine(tmp_path / "follower") as follower:
        follower.apply_as_follower(request)
        for replica in (machine, follower):
            replica.advance_time(DAY_MS)
        assert follower.compute_digest() == machine.compute_digest()
    midnight_ms = int(datetime(2023, 11, 15, tzinfo=UTC).timestamp()) * 1000
    assert read_occurrences(machine) == [midnight_ms - START_MS]
    with pytest.raises(CommandError, match="syntax error"):
        parse_request(0, request.args).check_proposal(VERSION_2)


@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "2030-03-10T00:00", ["03-10 03:00 EDT", "03-11 02:30 EDT"]),
        ("0,30 2,3 * * *", "2030-03-10T00:00", ["03-10 03:00 EDT", "03-10 03:30 EDT"]),
        ("30 * * * *", "2030-03-10T01:00", ["03-10 01:30 EST", "03-10 03:30 EDT"]),
        ("30 1 * * *", "2030-11-03T00:00", ["11-03 01:30 EDT", "11-04 01:30 EST"]),
        ("30 * * * *", "2030-11-03T01:00", ["11-03 01:30 EDT", "11-03 01:30 EST"]),
        ("*/30 1 3 11 *", "2030-11-03T01:45", ["11-03 01:00 EST", "11-03 01:30 EST"]),
    ],
)
def test_cron_follows_debian_rules_for_gaps_and_repeated_hours(expression, start, expected):
    zone = ZoneInfo("America/New_York")
    start_time = datetime.fromisoformat(start).replace(tzinfo=zone)
    times = compute_occurrences(expression, zone.key, start_time, len(expected))
    assert [time.astimezone(zone).strftime("%m-%d %H:%M %Z") for time in times] == expected


def test_cron_table_agrees_with_cronsim():
    generator = random.Random(1)
    choices_by_field = [
        ["0", "*/20", "15,45", "59"],
        ["*", "0", "2", "1-3", "23", "*/5"],
        ["*", "*", "1", "L", "LW", "25-31", "*/10"],
        ["*", "*", "2,3", "MAR,OCT,NOV"],
        ["*", "*", "SUN", "1-5", "5L", "0#2"],
    ]
    for _ in range(150):
        expression = " ".join(map(generator.choice, choices_by_field))
        zone = ZoneInfo(generator.choice(["UTC", "Europe/London", "Australia/Sydney"]))
        start = datetime(2025, 1, 1, 12, tzinfo=zone) + timedelta(generator.randrange(30_000))
        expected = [time.astimezone(UTC) for time in islice(CronSim(expression, start), 12)]
        # Offsets are resolved until 2130.
        expected = [time for time in expected if time.year < 2130]
        actual = compute_occurrences(expression, zone.key, start, len(expected))
        assert actual == expected, (expression, start)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        (["EVERY", 99], "EVERY takes milliseconds, from 100"),
        (["EVERY", 100, "CRON", "@daily"], "either EVERY or CRON"),
        (["START", 5], "either EVERY or CRON"),
        (["EVERY", 100, "TZ", "UTC"], "TZ applies only to CRON"),
        (["EVERY", 100, "EVERY", 100], "syntax error"),
        (["CRON", "* * *"], "wrong number of fields"),
        (["CRON", "61 * * * *"], "bad minute"),
        (["CRON", b"\xff * * * *"], "bad minute"),
        (["CRON", "0 0 30,31 2 *"], "bad day-of-month"),
        (["CRON", "0 0 */31 * 1#2"], "matches no date"),
        (["CRON", "1," * 200], "at most 256 bytes"),
        (["CRON", "@daily", "TZ", "Europe"], "unknown time zone"),
        (["CRON", "@daily", "TZ", "localtime"], "unknown time zone"),
        (["EVERY", 100, "FIELDS", "f", "v", "g"], "wrong number of arguments"),
        (["EVERY", 100, "FIELDS", "f", "v" * 300_000], "at most 262144 bytes"),
    ],
)
def test_xrecur_set_rejects_invalid_schedule(machine, options, error):
    fields = [] if "FIELDS" in options else ["FIELDS", "f", "v"]
    assert error in machine("XRECUR", "SET", "s", "n", *options, *fields)
    assert machine("XRECUR LIST s") == []
