"""A leader's clock and state machine on a fake host, whose wall clock the test steps."""

from types import SimpleNamespace

import pytest
from structlog.testing import capture_logs

from tests.support.machine import START_MS, LocalMachine
from tidelog_node.cluster.clock import STEP_CONFIRMATION_MS, ClusterClock
from tidelog_node.format_constants import DELETION_DELAY_MS
from tidelog_node.raft.membership import Membership
from tidelog_node.versions import VERSION_2

HOUR_MS = 3_600_000
YEAR_MS = 365 * 24 * HOUR_MS
TICK_MS = 250
LASTING_MS = STEP_CONFIRMATION_MS + 2000


class Leader:
    """Does with the clock what a replica does, and is the clock's host."""

    def __init__(self, machine, peer_count=0):
        self.machine = machine
        self.elapsed_ms = 0
        self.skew_ms = 0
        self.peer_skews_ms = [0] * peer_count
        self.restart()

    def __call__(self, command):
        self.machine.now_ms = max(self.machine.now_ms, self.clock.read_log_time_ms())
        if not self.machine.state.timers.is_log_behind(self.machine.now_ms):
            return self.machine(command)
        self.machine.begin_entry()
        return self.machine(command)

    def read_wall_ms(self):
        return self.get_true_ms() + self.skew_ms

    def read_monotonic_ms(self):
        return self.elapsed_ms

    def get_true_ms(self):
        return START_MS + self.elapsed_ms

    def get_id_skew_ms(self):
        self("DEL probe")
        return int(self("XADD probe * f v").split("-")[0]) - self.get_true_ms()

    def restart(self, downtime_ms=0):
        self.elapsed_ms += downtime_ms
        self.machine.reopen()
        self.clock = ClusterClock(self, 1)
        self._adjust_clock()
        self.machine.state.clock_steps.begin_term(self.machine.now_ms)
        self.machine.begin_entry()

    def run_for(self, duration_ms):
        for _ in range(duration_ms // TICK_MS):
            self.elapsed_ms += TICK_MS
            self._adjust_clock()
            state = self.machine.state
            if state.execution.cluster_version >= VERSION_2:
                offset_ms = self.clock.take_correction_ms()
                if offset_ms is not None:
                    self.machine.begin_entry()
                    state.clock_steps.correct_clock(offset_ms)
            while 0 < state.timers.get_next_due_ms() <= self.machine.now_ms:
                self.machine.begin_entry()

    def step_clock(self, skew_ms, duration_ms=LASTING_MS):
        self.skew_ms = skew_ms
        self.run_for(duration_ms)

    def _adjust_clock(self):
        state = self.machine.state
        for peer_id, skew_ms in enumerate(self.peer_skews_ms, start=2):
            self.clock.record_peer_time(peer_id, self.get_true_ms() + skew_ms)
        voters = Membership.create(range(1, len(self.peer_skews_ms) + 2))
        self.clock.update(voters, state.execution.log_ms, state.clock.offset_ms)
        self.machine.now_ms = max(state.execution.log_ms, self.clock.read_log_time_ms())


@pytest.fixture
def leader(machine):
    return Leader(machine)


def add_expiring_data(leader):
    leader(f"XPOLICY SET s MAXAGE {HOUR_MS}")
    leader("XADD s * f v")
    leader(f"SET k v PX {HOUR_MS}")
    return leader.get_true_ms() + HOUR_MS


def assert_data_is_intact(leader, expiry_ms):
    assert leader("XLEN s") == 1
    assert leader("PEXPIRETIME k") == expiry_ms
    assert leader.get_id_skew_ms() == 0


@pytest.mark.parametrize("skew_ms", [YEAR_MS, -YEAR_MS, 2 * HOUR_MS, 500])
def test_clock_ignores_short_step(leader, skew_ms):
    expiry_ms = add_expiring_data(leader)
    leader.step_clock(skew_ms, STEP_CONFIRMATION_MS - 1000)
    assert_data_is_intact(leader, expiry_ms)
    leader.step_clock(0)
    assert_data_is_intact(leader, expiry_ms)


def test_clock_does_not_add_up_short_steps(leader):
    expiry_ms = add_expiring_data(leader)
    for _ in range(4):
        leader.step_clock(YEAR_MS, STEP_CONFIRMATION_MS // 2)
        leader.step_clock(0, TICK_MS)
    assert_data_is_intact(leader, expiry_ms)


def test_clock_accepts_and_logs_lasting_step(leader):
    with capture_logs() as events:
        leader.step_clock(HOUR_MS)
    assert leader.get_id_skew_ms() == HOUR_MS
    assert [event["step_ms"] for event in events] == [HOUR_MS, HOUR_MS]


def test_clock_start_during_step_deletes_nothing(leader):
    expiry_ms = add_expiring_data(leader)
    leader.skew_ms = YEAR_MS
    leader.restart(1000)
    leader.run_for(20_000)
    leader.step_clock(0, 2000)
    assert_data_is_intact(leader, expiry_ms)
    leader.run_for(DELETION_DELAY_MS)
    assert_data_is_intact(leader, expiry_ms)


def test_clock_start_after_long_outage_is_current_and_then_deletes(leader):
    add_expiring_data(leader)
    leader("XSCHEDULE later DELAY 5000 f v")
    leader.restart(2 * HOUR_MS)
    assert leader.get_id_skew_ms() == 0
    assert (leader("GET k"), leader("XLEN later")) == (None, 1)
    leader("SET brief v PX 500")
    leader.run_for(1000)
    assert leader("GET brief") is None
    leader.run_for(DELETION_DELAY_MS)
    assert (leader("XLEN s"), leader("DBSIZE")) == (0, 3)


def test_clock_correction_keeps_durations_set_while_wrong(leader):
    leader.step_clock(YEAR_MS)
    leader("XPOLICY SET s GROUP g REDELIVER 60000")
    leader("XGROUP CREATE s g 0 MKSTREAM")
    wrong_id = leader("XADD s * f v")
    leader("XREADGROUP GROUP g c STREAMS s >")
    leader("SET k v PX 60000")
    leader("XSCHEDULE later DELAY 60000 f v")
    leader.step_clock(0, 59_750)
    assert leader.get_id_skew_ms() == 0
    assert (leader("PTTL k"), leader("XLEN later")) == (250, 0)
    assert leader("XPENDING s g - + 1") == [[wrong_id, "c", 59_750, 1]]
    assert leader("XREADGROUP GROUP g c STREAMS s >") is None
    leader.run_for(500)
    assert (leader("GET k"), leader("XLEN later")) == (None, 1)
    assert leader("XREADGROUP GROUP g c STREAMS s >") == [["s", [[wrong_id, ["f", "v"]]]]]
    assert leader("XADD s * f v") == wrong_id.replace("-0", "-1")


def test_clock_correction_keeps_unix_time_of_earlier_and_absolute_deadlines(leader):
    due_ms = leader.get_true_ms() + 400_000
    for index in range(300):
        leader(f"SET before:{index} v PX 400000")
    leader("XSCHEDULE later DELAY 400000 set before")
    leader.step_clock(200_000)
    leader(f"SET during v PXAT {due_ms}")
    leader(f"XSCHEDULE later AT {due_ms} set during")
    leader.step_clock(0)
    leader.restart(10_000)
    keys = ["during", *[f"before:{index}" for index in range(300)]]
    assert {leader(f"PEXPIRETIME {key}") for key in keys} == {due_ms}
    leader.run_for(due_ms - leader.get_true_ms() - TICK_MS)
    assert (leader("DBSIZE"), leader("XLEN later")) == (301, 0)
    leader.run_for(2 * TICK_MS)
    assert (leader("DBSIZE"), leader("XLEN later")) == (1, 2)


def test_clock_correction_lets_maxage_trim_future_ids(leader):
    leader.step_clock(YEAR_MS)
    leader("XPOLICY SET s MAXAGE 10000")
    leader("XADD s * f v")
    leader.step_clock(0)
    for _ in range(60):
        leader(f"XADD s * added {leader.elapsed_ms}")
        leader.run_for(1000)
    ages_ms = [leader.elapsed_ms - int(fields[1]) for _, fields in leader("XRANGE s - +")]
    assert ages_ms[-10:] == list(range(10_000, 0, -1000))
    assert max(ages_ms) <= 21_000
    leader.run_for(21_000)
    assert leader("XLEN s") == 0


@pytest.mark.parametrize("restarts", [False, True])
def test_clock_that_was_behind_expires_nothing_when_corrected(leader, restarts):
    expiry_ms = add_expiring_data(leader)
    leader.step_clock(-YEAR_MS)
    assert leader.get_id_skew_ms() == -YEAR_MS
    leader.skew_ms = 0
    if restarts:
        leader.restart(5000)
    leader.run_for(LASTING_MS)
    assert_data_is_intact(leader, expiry_ms)


def test_clock_that_was_behind_leaves_ids_that_maxage_keeps_for_their_age(leader):
    leader("XPOLICY SET s MAXAGE 60000")
    leader.step_clock(-YEAR_MS)
    leader("XADD s * added behind")
    leader.step_clock(0)
    leader("XADD s * added after")
    leader("XPOLICY SET s MAXAGE 50000")
    leader.run_for(50_000 - LASTING_MS)
    assert leader("XLEN s") == 2
    leader.run_for(TICK_MS)
    assert leader("XLEN s") == 1
    leader.run_for(LASTING_MS)
    assert leader("XLEN s") == 0


def test_clock_corrects_version_1_data_that_is_a_year_ahead(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=1) as machine:
        machine.now_ms += YEAR_MS
        machine("SET brief v PX 1000")
        machine("SET k v PX 60000")
        leader = Leader(machine)
        leader.run_for(2000)
        assert leader("GET brief") is None
        machine.state.raise_cluster_version(VERSION_2)
        leader.run_for(LASTING_MS)
        assert leader.get_id_skew_ms() == 0
        assert leader("PTTL k") == 58_000 - LASTING_MS


@pytest.mark.parametrize("peer_skews_ms", [[-YEAR_MS, 0], [-YEAR_MS], [YEAR_MS, -YEAR_MS]])
def test_clock_is_not_corrected_by_minority(machine, peer_skews_ms):
    leader = Leader(machine, len(peer_skews_ms))
    leader("SET k v PX 40000")
    leader.run_for(TICK_MS)
    leader.peer_skews_ms = peer_skews_ms
    leader.run_for(41_000)
    assert leader.get_id_skew_ms() == 0
    assert leader("GET k") is None


def test_clock_repeated_starts_during_step_delete_nothing(leader):
    expiry_ms = add_expiring_data(leader)
    for _ in range(3):
        leader.skew_ms = YEAR_MS
        leader.restart(5000)
        leader.run_for(500)
        leader.step_clock(0, 2 * DELETION_DELAY_MS)
        assert_data_is_intact(leader, expiry_ms)


@pytest.mark.parametrize(
    ("own_skew_ms", "peer_skews_ms", "expected_skew_ms"),
    [
        (30, [0, -20], 30),
        (YEAR_MS, [0, 0], 1000),
        (YEAR_MS, [0], 1000),
        (-YEAR_MS, [0, 0], -1000),
        (0, [YEAR_MS, 0], 0),
        (0, [YEAR_MS], 0),
    ],
)
def test_clock_log_time_ignores_one_wrong_clock(own_skew_ms, peer_skews_ms, expected_skew_ms):
    host = SimpleNamespace(
        read_wall_ms=lambda: START_MS + own_skew_ms, read_monotonic_ms=lambda: 5000
    )
    clock = ClusterClock(host, 1)
    for peer, skew_ms in enumerate(peer_skews_ms, start=2):
        clock.record_peer_time(peer, START_MS + skew_ms)
    clock.update(Membership.create([1, 2, 3]), 0, 0)
    assert clock.read_log_time_ms() == START_MS + expected_skew_ms


def test_clock_start_during_step_keeps_expiring_stream_that_is_appended_to(leader):
    leader("XADD s * f v")
    leader("EXPIRE s 3600")
    leader.skew_ms = YEAR_MS
    leader.restart(1000)
    assert leader("XADD s * f w").startswith("TRYAGAIN")
    leader.step_clock(0, 5000)
    leader("XADD s * f w")
    assert leader("XLEN s") == 2


def test_clock_repeated_forward_corrections_keep_fresh_entries(leader):
    leader(f"XPOLICY SET s MAXAGE {HOUR_MS}")
    leader("XADD s * f v")
    leader.run_for(HOUR_MS - 600_000)
    leader.step_clock(-YEAR_MS)
    leader("XADD t * f v")
    leader(f"XPOLICY SET t MAXAGE {HOUR_MS}")
    leader.step_clock(-HOUR_MS)
    leader.step_clock(0)
    leader(f"XPOLICY SET t MAXAGE {HOUR_MS + 1}")
    leader.run_for(2000)
    assert leader("XLEN t") == 1


def test_clock_start_during_second_step_keeps_absolute_deadline(leader):
    leader.step_clock(YEAR_MS)
    leader.step_clock(0)
    leader(f"XPOLICY SET s MAXAGE {HOUR_MS}")
    leader("XADD s * f v")
    leader(f"SET k v PXAT {leader.get_true_ms() + HOUR_MS}")
    leader.skew_ms = 2 * YEAR_MS
    leader.restart(1000)
    leader.run_for(500)
    leader.step_clock(0, 200_000)
    assert (leader("XLEN s"), leader("GET k")) == (1, "v")


def test_clock_repeated_short_restarts_after_step_delete_nothing(leader):
    leader(f"XPOLICY SET s MAXAGE {HOUR_MS}")
    leader("XADD s * f v")
    leader.skew_ms = YEAR_MS
    leader.restart(1000)
    leader.run_for(500)
    leader.skew_ms = 0
    for _ in range(5):
        leader.restart(1000)
        leader.run_for(20_000)
    assert leader("XLEN s") == 1
