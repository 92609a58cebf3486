"""A node's blocked clients: linear work, suspension, and changes of the state under them."""

from collections import deque

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.protocol.replies import NULL_ARRAY
from tidelog_node.replication.blocked_clients import BlockedClients
from tidelog_node.replication.outbox import Outbox, ReplyHandler
from tidelog_node.replication.preemptible_task import PreemptibleTask
from tidelog_node.state_machine import command_table
from tidelog_node.versions import VERSION_1, VERSION_2

READER_COUNT = 1000
REPLICA_ID = 1


class Client(ReplyHandler):
    def __init__(self):
        super().__init__()
        self.replies = []

    def on_reply(self, request, reply):
        self.replies.append(to_plain(reply))


class SteppingHost:
    """A host whose clock passes every deadline, so that a job is suspended at each check."""

    def __init__(self):
        self.callbacks = deque()
        self._now_ms = 0

    def read_monotonic_ms(self):
        self._now_ms += 1000
        return self._now_ms

    def call_soon(self, callback):
        self.callbacks.append(callback)


class Node:
    """Applies requests in order and serves the blocked readers after each, as a pipeline does."""

    def __init__(self, machine):
        self.machine = machine
        self.host = SteppingHost()
        self.task = PreemptibleTask(self.host, 1000)
        self._queue = deque()
        outbox = Outbox(lambda: None, self.task)
        self.blocked_clients = BlockedClients(self.host, machine.events, outbox, self._submit)

    def execute(self, command):
        client = Client()
        self._submit(client, command_table.parse_request(0, build_args(command)))
        self.apply_queued()
        return client

    def apply_queued(self):
        while self._queue:
            handler, request = self._queue.popleft()
            self.machine.begin_entry()
            self.machine.machine.waiters.begin_proposal(REPLICA_ID, 1)
            reply = self.machine.machine.execute(request, True)
            self.blocked_clients.reply_or_block(handler, request, reply)
            self.blocked_clients.serve_ready_keys(self.machine.machine)

    def get_work_units(self):
        return self.machine.state.preemption.work_units

    def _submit(self, handler, request):
        self._queue.append((handler, request))


@pytest.fixture(params=[VERSION_1, VERSION_2])
def cluster_version(request):
    return request.param


@pytest.fixture
def node(tmp_path, cluster_version):
    with LocalMachine(tmp_path, cluster_version=cluster_version) as machine:
        node = Node(machine)
        yield node
        node.task.close()


def block_group_readers(node, group_names):
    for name in dict.fromkeys(group_names):
        node.execute(f"XGROUP CREATE s {name} 0 MKSTREAM")
    return [
        node.execute(f"XREADGROUP GROUP {name} c COUNT 1 BLOCK 0 STREAMS s >")
        for name in group_names
    ]


def test_xadd_wakes_one_reader_of_each_group_in_linear_work(node):
    readers = block_group_readers(node, [f"g{index}" for index in range(READER_COUNT)])
    node.execute("XADD s 1-1 f v")
    assert all(reader.replies == [[["s", [["1-1", ["f", "v"]]]]]] for reader in readers)
    assert node.get_work_units() < 150 * READER_COUNT


def test_setid_wakes_readers_of_one_group_in_order_in_linear_work(node):
    for seq in range(1, READER_COUNT + 1):
        node.execute(f"XADD s 1-{seq} f v")
    node.execute("XGROUP CREATE s g $")
    readers = block_group_readers(node, ["g"] * (READER_COUNT + 1))
    start_units = node.get_work_units()
    node.execute("XGROUP SETID s g 0")
    assert node.get_work_units() - start_units < 100 * READER_COUNT
    assert readers.pop().replies == []
    assert [reader.replies[0][0][1][0][0] for reader in readers] == [
        f"1-{seq}" for seq in range(1, READER_COUNT + 1)
    ]


def test_serve_reads_once_for_reader_whose_keys_all_changed(node):
    keys = " ".join(f"s{index}" for index in range(500))
    reader = node.execute(f"XREAD BLOCK 0 STREAMS {keys} {'0 ' * 500}")
    start_units = node.get_work_units()
    node.blocked_clients.resume_after_snapshot(node.machine.machine, REPLICA_ID)
    node.blocked_clients.serve_ready_keys(node.machine.machine)
    assert node.get_work_units() - start_units < 20 * 500
    assert reader.replies == []


@pytest.mark.parametrize("command", ["XREAD", "XREADGROUP GROUP g c COUNT 1"])
def test_unblock_during_suspended_serve_answers_each_reader_once(node, command):
    node.execute("XGROUP CREATE s g 0 MKSTREAM")
    start_id = "0" if command == "XREAD" else ">"
    readers = [node.execute(f"{command} BLOCK 0 STREAMS s {start_id}") for _ in range(300)]
    for seq in range(1, 201):
        node.machine(f"XADD s 1-{seq} f v")
    node.task.attach(node.machine.state.preemption)
    node.task.run(lambda: node.blocked_clients.serve_ready_keys(node.machine.machine))
    assert node.task.is_suspended
    for reader in readers:
        node.blocked_clients.unblock(reader, NULL_ARRAY)
    while node.host.callbacks:
        node.host.callbacks.popleft()()
    node.apply_queued()
    assert [len(reader.replies) for reader in readers] == [1] * 300
    served_count = sum(reader.replies != [None] for reader in readers)
    assert served_count == (300 if command == "XREAD" else 200)
    assert not node.blocked_clients.by_handler


@pytest.mark.parametrize("cluster_version", [VERSION_1])
def test_readers_keep_their_order_when_cluster_version_rises(node):
    readers = block_group_readers(node, ["g"] * 2)
    node.machine.machine.raise_cluster_version(VERSION_2)
    node.blocked_clients.register_waiters(node.machine.machine)
    readers += block_group_readers(node, ["g"])
    for seq in range(1, 4):
        node.execute(f"XADD s 1-{seq} f v")
    assert [reader.replies[0][0][1][0][0] for reader in readers] == ["1-1", "1-2", "1-3"]


@pytest.mark.parametrize("cluster_version", [VERSION_2])
def test_snapshot_resolves_each_kind_of_blocked_read(node):
    machine = node.machine
    served_reader, waiting_reader = block_group_readers(node, ["g"] * 2)
    plain_reader = node.execute("XREAD BLOCK 0 STREAMS s 0")
    # The node learns of these two requests only through the snapshot.
    machine("XADD s 1-1 f v")
    machine.machine.execute(command_table.parse_request(0, build_args("BLPOP list 0")), False)
    machine.events.local_watch.ready.clear()
    machine.restore_from(machine)
    node.blocked_clients.resume_after_snapshot(machine.machine, REPLICA_ID)
    node.execute("RPUSH list a")
    assert served_reader.replies[0].startswith("UNCERTAIN")
    assert plain_reader.replies == [[["s", [["1-1", ["f", "v"]]]]]]
    assert machine("LLEN list") == 1
    node.execute("XADD s 1-2 f v")
    assert waiting_reader.replies == [[["s", [["1-2", ["f", "v"]]]]]]


@pytest.mark.parametrize("cluster_version", [VERSION_2])
def test_abandon_replies_uncertain_at_once_and_cancels_waiter(node):
    client = node.execute("BLPOP list 0")
    node.blocked_clients.abandon(client, NULL_ARRAY)
    assert client.replies[0].startswith("UNCERTAIN")
    node.execute("RPUSH list a")
    assert (len(client.replies), node.machine("LLEN list")) == (1, 1)
