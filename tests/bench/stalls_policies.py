"""Stall scenarios for policies, dead letters and timers."""

import time

from tests.bench.stalls import Scenario, send_commands
from tests.support.cluster import wait_until

POLICY_COUNT = 9_999
STREAM_COUNT = 1000
# One XNACK may move at most 128 MiB of dead letters.
LARGE_ENTRY_COUNT = 100
SCHEDULE_COUNT = 1_000_000
MAX_TIMER_DELAY_SECONDS = 1.0


def set_policies(client):
    patterns = (f"tenant:{index}:*" for index in range(POLICY_COUNT))
    send_commands(client, (("XPOLICY", "SET", pattern, "MAXLEN", 10) for pattern in patterns))


def create_streams(client):
    keys = (f"tenant:{index}:events" for index in range(STREAM_COUNT))
    send_commands(client, (("XADD", key, "*", "f", "v") for key in keys))


def set_policies_and_create_streams(client):
    set_policies(client)
    create_streams(client)


def set_last_policy(client):
    client.execute_command("XPOLICY", "SET", "tenant:*", "MAXLEN", 5)
    time.sleep(0.5)  # The policy reaches existing streams in the background.


def list_policies(client):
    assert len(client.execute_command("XPOLICY", "LIST")) == POLICY_COUNT


def add_large_entries(client):
    client.execute_command("XPOLICY", "SET", "s", "GROUP", "g", "DEADLETTER", "dead")
    client.xgroup_create("s", "g", mkstream=True)
    for sequence in range(1, LARGE_ENTRY_COUNT + 1):
        client.xadd("s", {"f": bytes(2**20)}, id=f"1-{sequence}")


def reject_large_entries(client):
    entry_ids = [f"1-{sequence}" for sequence in range(1, LARGE_ENTRY_COUNT + 1)]
    client.execute_command("XNACK", "s", "g", "FATAL", "IDS", len(entry_ids), *entry_ids, "FORCE")
    wait_until(lambda: client.xlen("dead") == LARGE_ENTRY_COUNT, timeout=120)


def schedule_entries(client):
    """All are due at one time, which leaves 0.1 ms to send each."""
    due_ms = int(1000 * time.time()) + SCHEDULE_COUNT // 10
    send_commands(client, [("XSCHEDULE", "big", "AT", due_ms, "f", "v")] * SCHEDULE_COUNT)
    time.sleep(max(0, due_ms / 1000 - time.time()))


def wait_for_other_schedule(client):
    client.execute_command("XSCHEDULE", "small", "DELAY", 1, "f", "v")
    wait_until(lambda: client.xlen("small"), timeout=MAX_TIMER_DELAY_SECONDS)
    wait_until(lambda: client.xlen("big") == SCHEDULE_COUNT, timeout=300, interval=0.5)


SCENARIOS = [
    Scenario("xadd-many-policies", set_policies, create_streams, False),
    Scenario("xpolicy-set", set_policies_and_create_streams, set_last_policy, False),
    Scenario("xpolicy-list", set_policies, list_policies, False),
    Scenario("xnack-large-entries", add_large_entries, reject_large_entries, False),
    Scenario("schedule-backlog", schedule_entries, wait_for_other_schedule, False),
]
