"""Policies and schedules on one state machine, with a simulated clock."""

import pytest

from tests.support.machine import ErrorText, build_args
from tidelog_node.state_machine import command_table

READ_COMMAND = "XREADGROUP GROUP g c STREAMS s >"


def create_stream(machine, count, groups=("g",), key="s"):
    for group in groups:
        machine(f"XGROUP CREATE {key} {group} 0 MKSTREAM")
    for number in range(1, count + 1):
        machine(f"XADD {key} 1-{number} n {number}")


def read_ids(machine, command=READ_COMMAND):
    return [entry[0] for _, entries in machine(command) or [] for entry in entries]


def get_entry_ids(machine, key="s"):
    return [entry_id for entry_id, _ in machine(f"XRANGE {key} - +")]


def has_no_timers(machine):
    return machine.machine.get_next_due_ms() == 0


class TestPolicyLookup:
    def test_xpolicy_get_prefers_most_literal_pattern_in_any_order(self, machine):
        for length, pattern in enumerate(["orders*", "orders", "*", "o*s", "o?ders"], 1):
            assert machine(f"XPOLICY SET {pattern} MAXLEN {length}") == "OK"
        machine.reopen()
        for expected_pattern in ["orders", "orders*", "o?ders", "o*s", "*"]:
            assert machine("XPOLICY GET orders")["pattern"] == expected_pattern
            assert machine(f"XPOLICY DEL {expected_pattern}") == 1
        assert machine("XPOLICY GET orders") is None
        assert machine("XPOLICY DEL orders") == 0

    def test_xpolicy_get_ranks_key_pattern_before_group_pattern(self, machine):
        machine("XPOLICY SET * GROUP billing REDELIVER 1")
        machine("XPOLICY SET s GROUP * REDELIVER 2 BACKOFF 1.50 9")
        assert machine("XPOLICY GET s GROUP billing") == {
            "pattern": "s",
            "group": "*",
            "redeliver": 2,
            "backoff-factor": "1.5",
            "backoff-max": 9,
            "maxdeliveries": None,
            "deadletter": None,
            "consumerttl": None,
        }
        assert machine("XPOLICY GET t GROUP billing")["redeliver"] == 1
        assert machine("XPOLICY GET t GROUP other") is None

    def test_policy_belongs_to_one_database_and_survives_flush(self, machine):
        machine("XPOLICY SET * MAXLEN 1", db=2)
        machine("FLUSHALL")
        assert machine("XPOLICY LIST") == []
        assert len(machine("XPOLICY LIST", db=2)) == 1

    @pytest.mark.parametrize(
        ("options", "expected_error"),
        [
            ("", "at least one of MAXAGE"),
            ("MAXLEN", "MAXLEN needs a value"),
            ("MAXLEN 0", "MAXLEN takes an integer from 1"),
            ("MAXAGE soon", "MAXAGE takes an integer"),
            ("MAXLEN 1 maxlen 2", "given twice"),
            ("REDELIVER 5", "applies to groups"),
            ("GROUP g ACKED", "applies to streams"),
            ("ACKED GROUP g", "right after the key pattern"),
            ("GROUP g SOMETIMES", "unknown XPOLICY option 'SOMETIMES'"),
            ("GROUP g BACKOFF 2 9", "needs REDELIVER"),
            ("GROUP g REDELIVER 10 BACKOFF 2 9", "less than REDELIVER"),
            ("GROUP g REDELIVER 1 BACKOFF 0.5 9", "factor of BACKOFF"),
            ("GROUP g REDELIVER 1 BACKOFF nan 9", "factor of BACKOFF"),
            ("GROUP g MAXDELIVERIES 3", "needs DEADLETTER"),
            ("GROUP g MAXDELIVERIES 3 DEADLETTER s", "would loop"),
        ],
    )
    def test_xpolicy_set_names_invalid_option_and_changes_nothing(
        self, machine, options, expected_error
    ):
        machine("XPOLICY SET s MAXLEN 7")
        initial_reply = machine("XPOLICY LIST")
        reply = machine(f"XPOLICY SET s {options}")
        assert isinstance(reply, ErrorText) and expected_error in reply
        assert machine("XPOLICY LIST") == initial_reply


class TestRetention:
    def test_maxlen_and_maxbytes_apply_to_existing_and_new_entries(self, machine):
        create_stream(machine, 5)
        machine("XPOLICY SET s MAXLEN 3")
        assert get_entry_ids(machine) == ["1-3", "1-4", "1-5"]
        machine("XADD s 1-6 n 6")
        assert get_entry_ids(machine) == ["1-4", "1-5", "1-6"]
        machine("XPOLICY SET s MAXBYTES 40")
        assert get_entry_ids(machine) == ["1-5", "1-6"]
        assert has_no_timers(machine)

    def test_maxage_empties_idle_stream_across_restart(self, machine):
        machine("XPOLICY SET s* MAXAGE 1000")
        machine("XADD s * n 1")
        machine.advance_time(500)
        recent_id = machine("XADD s * n 2")
        machine.reopen()
        machine.advance_time(500)
        assert len(get_entry_ids(machine)) == 2
        machine.advance_time(50)
        assert get_entry_ids(machine) == [recent_id]
        machine.advance_time(500)
        assert get_entry_ids(machine) == [] and has_no_timers(machine)

    def test_maxage_applies_after_xsetid_lowers_future_id(self, machine):
        machine("XPOLICY SET s MAXAGE 1000")
        machine(f"XADD s {machine.now_ms * 2}-0 n 1")
        machine("XTRIM s MAXLEN 0")
        assert machine("XSETID s 1-0") == "OK"
        entry_id = machine(f"XADD s {machine.now_ms}-0 n 2")
        machine.advance_time(900)
        assert get_entry_ids(machine) == [entry_id]
        machine.advance_time(200)
        assert get_entry_ids(machine) == []

    def test_xpolicy_acked_removes_only_entries_of_deleted_consumer(self, machine):
        machine("XPOLICY SET s ACKED")
        create_stream(machine, 0)
        for number in range(1, 401):
            machine(f"XADD s {number}-0 n {number}")
        machine(READ_COMMAND)
        machine("XCLAIM s g other 0 200-0 JUSTID")
        machine.advance_time(50)
        assert machine("XGROUP DELCONSUMER s g c") == 399
        machine.advance_time(50)
        assert get_entry_ids(machine) == ["200-0"]

    def test_rename_applies_policy_of_new_key(self, machine):
        machine("XPOLICY SET old MAXAGE 1000")
        machine("XPOLICY SET new MAXLEN 1")
        for _ in range(3):
            machine("XADD old * n 1")
        machine("RENAME old new")
        machine.advance_time(5000)
        assert machine("XLEN new") == 1

    def test_xpolicy_acked_waits_for_every_group_and_skips_pending_entry(self, machine):
        machine("XPOLICY SET s ACKED MAXLEN 1 MAXAGE 1")
        create_stream(machine, 5, "gh")
        machine(READ_COMMAND)
        machine("XACK s g 1-2 1-3 1-4 1-5")
        machine.advance_time(50)
        assert len(get_entry_ids(machine)) == 5
        machine("XREADGROUP GROUP h c NOACK COUNT 3 STREAMS s >")
        machine.reopen()
        machine.advance_time(50)
        assert get_entry_ids(machine) == ["1-1", "1-4", "1-5"]
        machine("XGROUP DESTROY s h")
        machine.advance_time(50)
        assert get_entry_ids(machine) == ["1-1"] and has_no_timers(machine)

    def test_xpolicy_acked_applies_other_limits_to_stream_without_groups(self, machine):
        machine("XPOLICY SET s ACKED MAXLEN 4")
        create_stream(machine, 5, ())
        machine.advance_time(1000)
        assert len(get_entry_ids(machine)) == 4

    def test_xpolicy_acked_removes_thousands_of_scattered_entries(self, machine):
        machine("XPOLICY SET s ACKED")
        create_stream(machine, 3000)
        machine(READ_COMMAND)
        machine("XACK s g " + " ".join(f"1-{number}" for number in range(3000, 0, -2)))
        machine.advance_time(50)
        assert get_entry_ids(machine) == [f"1-{number}" for number in range(1, 3000, 2)]

    def test_xpolicy_set_reconciles_many_streams_in_steps(self, machine):
        keys = [f"s{number}" for number in range(600)]
        for key in keys:
            create_stream(machine, 2, (), key)
        machine("XPOLICY SET s* MAXLEN 1")
        assert sum(machine(f"XLEN {key}") for key in keys) > 900
        machine.reopen()
        while not has_no_timers(machine):
            machine.advance_time(1)
        assert sum(machine(f"XLEN {key}") for key in keys) == 600


class TestRedelivery:
    def test_backoff_grows_to_maximum_without_timer(self, machine):
        create_stream(machine, 1)
        machine(READ_COMMAND)
        machine("XPOLICY SET s GROUP g REDELIVER 100 BACKOFF 1.5 300")
        for timeout_ms in [100, 150, 225, 300, 300]:
            machine.advance_time(timeout_ms - 1)
            assert machine(READ_COMMAND) is None and has_no_timers(machine)
            machine.advance_time(1)
            assert machine(READ_COMMAND) == [["s", [["1-1", ["n", "1"]]]]]

    def test_xclaim_justid_extends_redelivery_timeout(self, machine):
        machine("XPOLICY SET s GROUP g REDELIVER 100 MAXDELIVERIES 1 DEADLETTER dead")
        create_stream(machine, 1)
        machine(READ_COMMAND)
        for _ in range(3):
            machine.advance_time(90)
            assert machine("XCLAIM s g c 0 1-1 JUSTID") == ["1-1"]
        assert machine("XACK s g 1-1") == 1
        assert machine("EXISTS dead") == 0 and has_no_timers(machine)

    def test_blocked_reader_is_notified_when_entry_is_due(self, machine):
        machine("XPOLICY SET s GROUP g REDELIVER 100")
        create_stream(machine, 2)
        machine(READ_COMMAND)
        read = command_table.parse_request(
            0, build_args("XREADGROUP GROUP g d BLOCK 0 STREAMS s >")
        )
        assert machine.machine.get_claim_due_ms(read, b"s") == machine.now_ms + 100
        machine.events.local_watch.keys[0].add(b"s")
        machine("XNACK s g FAIL IDS 1 1-2")
        assert (0, b"s") in machine.events.local_watch.ready
        assert machine.machine.count_deliverable(read, b"s", 9) == 1

    def test_xnack_fatal_entry_stays_pending_until_deadletter_is_set(self, machine):
        machine("XPOLICY SET s GROUP g REDELIVER 100")
        create_stream(machine, 1)
        machine(READ_COMMAND)
        machine("XNACK s g FATAL IDS 1 1-1")
        machine.advance_time(10_000)
        assert machine(READ_COMMAND) is None and machine("XPENDING s g")[0] == 1
        machine("XPOLICY SET s GROUP g DEADLETTER dead")
        machine.advance_time(0)
        assert machine("XLEN dead") == 1 and machine("XPENDING s g")[0] == 0


class TestDeadLetters:
    @pytest.fixture
    def failed_machine(self, machine):
        """A machine with two entries that group g has dead-lettered and group h has read."""
        machine("XPOLICY SET s GROUP g REDELIVER 100 MAXDELIVERIES 1 DEADLETTER dead")
        create_stream(machine, 2, "gh")
        machine(READ_COMMAND)
        machine("XREADGROUP GROUP h c NOACK STREAMS s >")
        machine.advance_time(100)
        return machine

    def test_dead_letter_records_its_origin(self, failed_machine):
        origin = ["tidelog-stream", "s", "tidelog-id", "1-1", "tidelog-group", "g"]
        assert failed_machine("XRANGE dead - +")[0][1] == [
            "n",
            "1",
            *origin,
            "tidelog-deliveries",
            "1",
        ]
        assert failed_machine("XPENDING s g")[0] == 0 and has_no_timers(failed_machine)

    def test_xredrive_targets_one_group_after_trim_and_without_policy(self, failed_machine):
        failed_machine("XPOLICY DEL s GROUP g")
        assert failed_machine("XREDRIVE dead s h") == ["0-0", 0, 0]
        cursor, redriven_count, _ = failed_machine("XREDRIVE dead s g COUNT 1")
        assert redriven_count == 1
        assert failed_machine(f"XREDRIVE dead s g START {cursor}") == ["0-0", 1, 0]
        failed_machine("XTRIM s MAXLEN 0 DELREF")
        failed_machine.reopen()
        assert failed_machine("XLEN dead") == 0
        assert failed_machine("XREADGROUP GROUP h c STREAMS s >") is None
        assert failed_machine(READ_COMMAND) == [["s", [["1-1", ["n", "1"]], ["1-2", ["n", "2"]]]]]
        assert failed_machine(READ_COMMAND) is None
        assert failed_machine("XACK s g 1-1 1-2") == 2

    def test_xredrive_and_second_failure_do_not_duplicate_metadata(self, failed_machine):
        initial_reply = [fields for _, fields in failed_machine("XRANGE dead - +")]
        failed_machine("XREDRIVE dead s g")
        assert read_ids(failed_machine) == ["1-1", "1-2"]
        failed_machine.advance_time(100)
        assert [fields for _, fields in failed_machine("XRANGE dead - +")] == initial_reply

    def test_xredrive_skips_entry_that_is_pending_again(self, failed_machine):
        failed_machine("XCLAIM s g c 0 1-1 FORCE JUSTID")
        assert failed_machine("XREDRIVE dead s g") == ["0-0", 1, 1]
        assert failed_machine("XLEN dead") == 1

    @pytest.mark.parametrize("failure_cause", ["string", "full disk"])
    def test_dead_letter_is_retried_while_append_fails(self, machine, failure_cause):
        machine("XPOLICY SET s GROUP g REDELIVER 100 MAXDELIVERIES 1 DEADLETTER dead")
        create_stream(machine, 1)
        machine(READ_COMMAND)
        if failure_cause == "string":
            machine("SET dead text")
        machine.is_disk_full = failure_cause == "full disk"
        machine.advance_time(5000)
        assert machine("XPENDING s g")[0] == 1 and machine(READ_COMMAND) is None
        machine.is_disk_full = False
        machine("DEL dead")
        machine.advance_time(1000)
        assert machine("XLEN dead") == 1 and machine("XPENDING s g")[0] == 0

    def test_xpolicy_set_rejects_dead_letter_cycle_but_accepts_chain(self, machine):
        assert machine("XPOLICY SET a GROUP * DEADLETTER b") == "OK"
        assert machine("XPOLICY SET b GROUP * DEADLETTER c") == "OK"
        assert "would loop" in machine("XPOLICY SET c GROUP g DEADLETTER a")

    def test_dead_letters_resume_once_new_policy_breaks_cycle(self, machine):
        machine("XPOLICY SET s GROUP * REDELIVER 100 MAXDELIVERIES 1 DEADLETTER dead")
        machine("XPOLICY SET d* GROUP * DEADLETTER s")
        create_stream(machine, 1)
        machine(READ_COMMAND)
        machine.advance_time(100)
        assert machine("XPENDING s g")[0] == 1
        machine("XPOLICY SET dead GROUP * REDELIVER 100")
        machine.advance_time(1)
        assert (machine("XPENDING s g")[0], machine("XLEN dead")) == (0, 1)

    def test_dead_letter_wildcard_policy_does_not_create_cycle(self, machine):
        machine("XPOLICY SET * GROUP * REDELIVER 10 MAXDELIVERIES 1 DEADLETTER dead")
        create_stream(machine, 1)
        machine("XGROUP CREATE dead g 0 MKSTREAM")
        for _ in range(5):
            machine("XREADGROUP GROUP g c STREAMS s dead > >")
            machine.advance_time(100)
        assert machine("XLEN dead") == 1 and machine("XPENDING dead g")[0] == 1
        assert machine("XPOLICY GET dead GROUP g")["deadletter"] is None


def test_consumerttl_deletes_idle_consumers_without_pending_entries(machine):
    def get_consumer_names():
        return [row["name"] for row in machine("XINFO CONSUMERS s g")]

    create_stream(machine, 1)
    machine("XREADGROUP GROUP g holder STREAMS s >")
    machine("XGROUP CREATECONSUMER s g idle")
    machine("XPOLICY SET s GROUP * CONSUMERTTL 100")
    machine("XREADGROUP GROUP g polling STREAMS s >")
    machine.advance_time(60)
    machine("XREADGROUP GROUP g polling STREAMS s >")
    machine.reopen()
    machine.advance_time(60)
    assert get_consumer_names() == ["holder", "polling"]
    machine.advance_time(60)
    assert get_consumer_names() == ["holder"] and has_no_timers(machine)
    assert machine("XACK s g 1-1") == 1
    machine.advance_time(0)
    assert get_consumer_names() == []


class TestSchedules:
    def test_xschedule_appends_once_in_order_of_due_time(self, machine):
        late_handle = machine("XSCHEDULE s DELAY 200 n late")
        first_handle = machine(f"XSCHEDULE s AT {machine.now_ms + 100} n first")
        second_handle = machine("XSCHEDULE s DELAY 100 n second")
        machine.reopen()
        assert machine("XSCHEDULED s COUNT 1") == [
            [first_handle, machine.now_ms + 100, ["n", "first"]]
        ]
        assert [row[0] for row in machine(f"XSCHEDULED s AFTER {first_handle}")] == [
            second_handle,
            late_handle,
        ]
        machine.advance_time(99)
        assert machine("EXISTS s") == 0
        machine.advance_time(1)
        assert [fields[1] for _, fields in machine("XRANGE s - +")] == ["first", "second"]
        assert machine(f"XUNSCHEDULE t {late_handle}") == 0
        assert machine(f"XUNSCHEDULE s {first_handle} {late_handle} {late_handle}") == 1
        assert machine("XSCHEDULED s") == [] and has_no_timers(machine)

    def test_xschedule_spreads_large_due_entries_over_log_entries(self, machine):
        for _ in range(12):
            machine("XSCHEDULE", "s", "DELAY", 10, "n", bytes(2**20))
        machine.now_ms += 10
        machine.begin_entry()
        assert 0 < machine("XLEN s") < 6
        machine.advance_time(0)
        assert machine("XLEN s") == 12

    def test_xschedule_is_cancelled_by_flushdb_but_not_by_del(self, machine):
        machine("XSCHEDULE s DELAY 10 n flushed")
        machine("FLUSHDB")
        machine("XADD s * n deleted")
        machine("XSCHEDULE s DELAY 10 n kept")
        machine("DEL s")
        machine.advance_time(10)
        assert [fields[1] for _, fields in machine("XRANGE s - +")] == ["kept"]

    def test_xschedule_is_retried_while_key_holds_string(self, machine):
        machine("XSCHEDULE s DELAY 10 n 1")
        machine("SET s text")
        assert machine("XSCHEDULE s DELAY 10 n 2").startswith("WRONGTYPE")
        machine.advance_time(3000)
        assert len(machine("XSCHEDULED s")) == 1
        machine("DEL s")
        machine.advance_time(1000)
        assert machine("XLEN s") == 1

    @pytest.mark.parametrize(
        "command",
        [
            "XSCHEDULE s SOON 1 n 1",
            "XSCHEDULE s DELAY -1 n 1",
            "XSCHEDULE s DELAY 9223372036854775807 n 1",
            "XSCHEDULE s AT 1 n 1 odd",
            "XSCHEDULED s COUNT 0",
            "XSCHEDULED s COUNT",
            "XUNSCHEDULE s nonsense",
        ],
    )
    def test_schedule_commands_reject_invalid_arguments(self, machine, command):
        assert isinstance(machine(command), ErrorText)
        assert has_no_timers(machine)
