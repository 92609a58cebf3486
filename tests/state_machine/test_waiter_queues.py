"""Waiters in the replicated state: their order, confirmations, timers, storage and cost."""

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.format_constants import CONFIRMATION_TIMEOUT_MS, CONFIRMATION_TTL_MS
from tidelog_node.keyspace.layout import WAITERS
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import WOULD_BLOCK
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.interface import CONFIRMATION_REQUESTED, UNREGISTERED
from tidelog_node.state_machine.pop_sequence import build_pop_sequence
from tidelog_node.state_machine.waiter_control import (
    CANCEL_WAITER,
    CONFIRM_WAITER,
    EXPIRE_WAITER,
    WaiterControl,
)
from tidelog_node.streams.log_entry_budget import LogEntryBudget

NODE_A, NODE_B, NODE_C = 1, 2, 3
GROUP_READ = "XREADGROUP GROUP g c COUNT 1 BLOCK 0 STREAMS s >"
WAITER_COUNT = 1000


class WaiterMachine(LocalMachine):
    """Applies each request as a proposal of a given node, and sees the events of all nodes."""

    def propose(self, replica_id, request, incarnation=1):
        if isinstance(request, str):
            request = parse_request(0, build_args(request))
        self.begin_entry()
        self.machine.waiters.begin_proposal(replica_id, incarnation)
        return to_plain(self.machine.execute(request, True))

    def add_waiter(self, replica_id, command):
        read = parse_request(0, build_args(command))
        assert self.propose(replica_id, read) is WOULD_BLOCK
        return read.waiter_id

    def confirm_waiter(self, replica_id, waiter_id):
        self.propose(replica_id, WaiterControl(CONFIRM_WAITER, waiter_id))

    def take_events(self):
        waiters = self.machine.waiters
        events, waiters.events = waiters.events, []
        return [(event.waiter_id, to_plain(event.outcome)) for event in events]

    def reopen(self):
        super().reopen()
        for replica_id in (NODE_A, NODE_B, NODE_C):
            self.machine.waiters.subscribe(replica_id)


@pytest.fixture
def machine(tmp_path):
    with WaiterMachine(tmp_path) as machine:
        machine("XGROUP CREATE s g 0 MKSTREAM")
        yield machine


def build_read_reply(entry_id, key="s"):
    return [[key, [[entry_id, ["f", "v"]]]]]


def build_append_batch(keys):
    batch = AppendBatch(0, [])
    for key in keys:
        batch.add_entry(key.encode(), encode_body([b"f", b"v"], 0))
    return batch


def test_xadd_serves_queues_of_one_key_in_order_of_arrival_after_reopen(machine):
    claiming_read = GROUP_READ.replace("BLOCK", "CLAIM 5000 BLOCK")
    ids = [machine.add_waiter(NODE_A, read) for read in (GROUP_READ, claiming_read, GROUP_READ)]
    machine.reopen()
    for seq, waiter_id in enumerate(ids, 1):
        machine.propose(NODE_B, f"XADD s 1-{seq} f v")
        [(served_id, [[_, [[entry_id, *_]]]])] = machine.take_events()
        assert (served_id, entry_id) == (waiter_id, f"1-{seq}")
    assert machine.state.records.scan_prefix(WAITERS) == []


def test_append_batch_serves_waiters_between_its_entries(machine):
    read = "XREADGROUP GROUP g c BLOCK 0 STREAMS s >"
    first_id, second_id = (machine.add_waiter(NODE_A, read) for _ in range(2))
    ids = machine.propose(NODE_B, build_append_batch("ttsssts"))
    assert machine.take_events() == [
        (first_id, build_read_reply(ids[2])),
        (second_id, build_read_reply(ids[3])),
    ]
    for key, indexes in [("s", (2, 3, 4, 6)), ("t", (0, 1, 5))]:
        assert machine(f"XRANGE {key} - +") == [[ids[index], ["f", "v"]] for index in indexes]


def test_redelivery_timer_passes_to_next_waiter(machine):
    machine("XPOLICY SET s GROUP g REDELIVER 100")
    first_id, second_id, third_id = (machine.add_waiter(NODE_A, GROUP_READ) for _ in range(3))
    machine.propose(NODE_B, "XADD s 1-1 f v")
    machine.propose(NODE_A, WaiterControl(CANCEL_WAITER, second_id))
    assert machine.take_events() == [(first_id, build_read_reply("1-1")), (second_id, UNREGISTERED)]
    machine.reopen()
    assert machine.machine.get_next_due_ms() == machine.now_ms + 100
    machine.advance_time(100)
    assert machine.take_events() == [(third_id, build_read_reply("1-1"))]


def test_xack_serves_waiter_of_ordered_group(machine):
    machine("XPOLICY SET s GROUP g ORDERBY f")
    first_id, second_id = (machine.add_waiter(NODE_A, GROUP_READ) for _ in range(2))
    machine.propose(NODE_B, "XADD s 1-1 f v")
    machine.propose(NODE_B, "XADD s 1-2 f v")
    assert machine.take_events() == [(first_id, build_read_reply("1-1"))]
    machine.propose(NODE_B, "XACK s g 1-1")
    assert machine.take_events() == [(second_id, build_read_reply("1-2"))]


def test_waiter_of_ordered_group_receives_entry_behind_long_backlog(machine):
    machine("XPOLICY SET s GROUP g ORDERBY f")
    machine.state.streams.ordering_budget.deferral = LogEntryBudget(machine.state.execution, 0)
    machine.submit(build_append_batch("s" * 3000))
    entry_id = machine("XADD s * f other")
    machine("XREADGROUP GROUP g c COUNT 1 STREAMS s >")
    waiter_id = machine.add_waiter(NODE_A, GROUP_READ)
    machine.advance_time(0)
    assert machine.take_events() == [(waiter_id, [["s", [[entry_id, ["f", "other"]]]]])]


def test_new_incarnation_evicts_waiters_before_its_first_command(machine):
    waiter_id = machine.add_waiter(NODE_A, "BLPOP list 0")
    machine.propose(NODE_A, "RPUSH list a", incarnation=2)
    assert machine.take_events() == [(waiter_id, UNREGISTERED)]
    assert machine("LLEN list") == 1


def test_push_from_own_node_serves_pops_without_confirmation(machine):
    pop_id = machine.add_waiter(NODE_A, "BLPOP target 0")
    move_id = machine.add_waiter(NODE_A, "BLMOVE list target LEFT LEFT 0")
    machine.propose(NODE_A, "RPUSH list a")
    assert machine.take_events() == [(move_id, "a"), (pop_id, ["target", "a"])]


def test_pops_run_in_order_of_arrival_whatever_the_order_of_confirmations(machine):
    first_id, second_id, _ = (
        machine.add_waiter(node, "BLPOP list 0") for node in (NODE_A, NODE_B, NODE_A)
    )
    machine.propose(NODE_C, "RPUSH list a b")
    assert machine.take_events() == [
        (first_id, CONFIRMATION_REQUESTED),
        (second_id, CONFIRMATION_REQUESTED),
    ]
    machine.confirm_waiter(NODE_B, second_id)
    assert machine.take_events() == []
    machine.reopen()
    machine.confirm_waiter(NODE_A, first_id)
    assert machine.take_events() == [(first_id, ["list", "a"]), (second_id, ["list", "b"])]


def test_new_pop_waits_behind_unconfirmed_pop_until_its_deadline(machine):
    dead_id = machine.add_waiter(NODE_A, "BLPOP list 0")
    machine.propose(NODE_B, "RPUSH list a")
    live_id = machine.add_waiter(NODE_B, "BLPOP list 0")
    machine.take_events()
    machine.advance_time(CONFIRMATION_TIMEOUT_MS)
    assert machine.take_events() == [(dead_id, UNREGISTERED), (live_id, CONFIRMATION_REQUESTED)]
    machine.confirm_waiter(NODE_B, live_id)
    assert machine.take_events() == [(live_id, ["list", "a"])]


def test_new_pop_takes_element_that_no_waiter_needs(machine):
    machine.add_waiter(NODE_A, "BLPOP list 0")
    machine.propose(NODE_B, "RPUSH list a b")
    assert machine.propose(NODE_B, "BLPOP list 0") == ["list", "a"]


def test_expiring_pop_does_not_report_a_non_empty_list_as_empty(machine):
    machine.add_waiter(NODE_A, "BLPOP list 0")
    machine.propose(NODE_B, "RPUSH list a")
    waiter_id = machine.add_waiter(NODE_B, "BLPOP list 0.1")
    machine.take_events()
    machine.propose(NODE_B, WaiterControl(EXPIRE_WAITER, waiter_id))
    assert machine.take_events() == [(waiter_id, ["list", "a"])]


@pytest.mark.parametrize(
    ("delay_ms", "outcome"),
    [(CONFIRMATION_TTL_MS - 1, ["list", "b"]), (CONFIRMATION_TTL_MS, CONFIRMATION_REQUESTED)],
)
def test_confirmation_stays_valid_after_lpop_has_taken_the_element(machine, delay_ms, outcome):
    waiter_id = machine.add_waiter(NODE_A, "BLPOP list 0")
    machine.propose(NODE_B, "RPUSH list a")
    assert machine.propose(NODE_B, "LPOP list") == "a"
    machine.confirm_waiter(NODE_A, waiter_id)
    machine.take_events()
    machine.advance_time(delay_ms)
    machine.propose(NODE_B, "RPUSH list b")
    assert machine.take_events() == [(waiter_id, outcome)]


def test_expired_pops_leave_nothing_to_checkpoint(machine):
    machine.write_checkpoint()
    for _ in range(10):
        waiter_id = machine.add_waiter(NODE_A, "BRPOP high low 0.01")
        machine.propose(NODE_A, WaiterControl(EXPIRE_WAITER, waiter_id))
        assert machine.take_events() == [(waiter_id, UNREGISTERED)]
    assert machine.machine.get_dirty_bytes() == 0


def test_append_batch_serves_group_readers_in_linear_work(machine):
    ids = [machine.add_waiter(NODE_A, GROUP_READ) for _ in range(WAITER_COUNT)]
    machine.propose(NODE_B, build_append_batch("s" * WAITER_COUNT))
    assert [waiter_id for waiter_id, _ in machine.take_events()] == ids
    assert machine.state.preemption.work_units < 150 * WAITER_COUNT


def test_pushes_serve_pops_of_other_nodes_in_linear_work(machine):
    nodes = [NODE_A, NODE_B] * (WAITER_COUNT // 2)
    node_by_id = {machine.add_waiter(node, "BLPOP list 0"): node for node in nodes}
    for index in range(WAITER_COUNT):
        machine.propose(NODE_C, f"RPUSH list {index}")
    elements = []
    while events := machine.take_events():
        for waiter_id, outcome in events:
            if outcome is CONFIRMATION_REQUESTED:
                machine.confirm_waiter(node_by_id[waiter_id], waiter_id)
            else:
                elements.append((waiter_id, int(outcome[1])))
    assert elements == list(zip(node_by_id, range(WAITER_COUNT), strict=True))
    assert machine.state.preemption.work_units < 200 * WAITER_COUNT


def test_claiming_waiters_resume_in_next_entry_after_dead_letter_budget_is_exhausted(machine):
    machine("XPOLICY SET s GROUP * MAXDELIVERIES 1 DEADLETTER dead")
    machine.propose(NODE_A, build_append_batch("sss"))
    machine("XREADGROUP GROUP g c STREAMS s >")
    for idle_ms in (99, 100):
        machine.add_waiter(NODE_A, f"XREADGROUP GROUP g d BLOCK 0 CLAIM {idle_ms} STREAMS s >")
    # One dead letter exhausts it. A read then releases the others, which marks its own key again.
    machine.state.streams.copy_budget._limit = 1
    machine.advance_time(100)
    machine.advance_time(1)
    assert machine("XLEN dead") == 3
    assert machine.take_events() == []


def test_waiter_receives_dead_letter_that_its_own_read_created(machine):
    machine("XGROUP CREATE dead g 0 MKSTREAM")
    machine("XPOLICY SET s GROUP * MAXDELIVERIES 1 DEADLETTER dead")
    machine("XADD s 1-0 f v")
    machine("XREADGROUP GROUP g c STREAMS s >")
    read = "XREADGROUP GROUP g d BLOCK 0 CLAIM 100 STREAMS dead s > >"
    waiter_id = machine.add_waiter(NODE_A, read)
    machine.advance_time(100)
    machine.advance_time(1)
    [(served_id, [[key, _]])] = machine.take_events()
    assert (served_id, key) == (waiter_id, "dead")


def build_pops(*commands):
    return build_pop_sequence([parse_request(0, build_args(command)) for command in commands])


def test_pop_sequence_ends_before_a_pop_that_would_wait(machine):
    machine("RPUSH a 1 2")
    machine("SET text x")
    pops = build_pops("BLPOP a 0", "BLPOP text 0", "BLPOP empty 0", "BLPOP a 0")
    popped, error = machine.propose(NODE_A, pops)
    assert popped == ["a", "1"]
    assert error.startswith("WRONGTYPE")
    assert machine("LLEN a") == 1
    assert machine.machine.waiters.is_empty()


@pytest.mark.parametrize("command", ["BLPOP awaited 0", "BLMOVE a awaited LEFT LEFT 0"])
def test_pop_sequence_ends_before_a_key_that_has_waiters(machine, command):
    machine("RPUSH a 1 2")
    machine.add_waiter(NODE_B, "BLPOP awaited 0")
    machine.propose(NODE_A, "RPUSH awaited reserved")
    assert machine.propose(NODE_A, build_pops("BLPOP a 0", command)) == [["a", "1"]]
    assert machine("LRANGE awaited 0 -1") == ["reserved"]


def test_pop_sequence_ends_after_large_replies_on_every_replica(machine):
    machine("RPUSH", "a", *["x" * 600_000] * 5)
    assert len(machine.propose(NODE_A, build_pops(*["BLPOP a 0"] * 5))) == 2
    machine.apply_as_follower(build_pops(*["BLPOP a 0"] * 3))
    assert machine("LLEN a") == 1
