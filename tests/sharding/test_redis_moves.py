"""What Redis clients see at one step of a move or a relay. The nodes run in this process."""

import asyncio
import threading
from contextlib import ExitStack

import pytest
from redis.crc import key_slot

from tests.support.cluster import HOST, allocate_ports, wait_until
from tests.support.resp_client import RespClient
from tidelog_node.coordination import publisher
from tidelog_node.coordination.mover import SlotMover
from tidelog_node.coordination.tasks import sleep
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp import routing
from tidelog_node.frontends.resp.routing import SlotRouter
from tidelog_node.frontends.resp.server import RespServer
from tidelog_node.keyspace.slots import RELEASED, SLOT_COUNT
from tidelog_node.protocol.replies import CommandError
from tidelog_node.settings import Address, Settings

# Adding shard 2 moves the slot of the hash tag {a}, and not that of {b}.
MOVING_SLOT = key_slot(b"a")


class ShardPair:
    """Shard 1 with all slots and shard 2 as a standby, each one node, on a background thread."""

    def __init__(self, path):
        self.nodes = {}
        self._path = path
        self._servers = []
        self._clients = ExitStack()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._clients.close()
        try:
            self.run(self._stop_nodes())
        finally:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    def connect(self, shard_id):
        return self._clients.enter_context(RespClient(self.nodes[shard_id].settings.resp.port, 3))

    async def start_node(self, shard_id):
        resp, peer = (Address(HOST, port) for port in allocate_ports(2))
        settings = Settings(
            self._path / str(shard_id),
            peers={1: peer},
            shard_id=shard_id,
            join_addresses=tuple(node.settings.peers[1] for node in self.nodes.values()),
            resp=resp,
            advertised_addresses={"resp": resp},
            peer_secret="the secret of the test's two nodes",
        )
        node = self.nodes[shard_id] = await Node.start(settings)
        node.shards.mover.max_slots_per_move = SLOT_COUNT
        self._servers.append(
            RespServer(node, AccessController(node), CommandMetrics(slow_threshold_ms=25))
        )
        await self._servers[-1].start()

    async def _stop_nodes(self):
        for component in [*self._servers, *self.nodes.values()]:
            await component.stop()
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def pair(tmp_path):
    with ShardPair(tmp_path) as pair:
        for shard_id in (1, 2):
            pair.run(pair.start_node(shard_id))
        client = pair.connect(2)
        wait_until(lambda: b"cluster_known_nodes:2" in client.call("CLUSTER INFO"))
        wait_until(lambda: b"cluster_slots_ok:16384" in client.call("CLUSTER INFO"))
        yield pair


@pytest.fixture
def adoption_gate(monkeypatch):
    """Until this event is set, a move stops after the source has released its slots."""
    gate, send_batches = threading.Event(), SlotMover._send_batches

    async def send_after_gate(mover, *args):
        is_final = args[-1]
        while is_final and not gate.is_set():
            await sleep(mover._host, 5)
        return await send_batches(mover, *args)

    monkeypatch.setattr(SlotMover, "_send_batches", send_after_gate)
    return gate


def release_slots(pair):
    """Add shard 2, and return the redirection of shard 1 once it has released the slots."""
    pair.run(pair.nodes[1].plan_slots("add", [2]))
    wait_until(lambda: pair.nodes[1].shards.slots.states[MOVING_SLOT] == RELEASED)
    return f"-MOVED {MOVING_SLOT} {pair.nodes[2].settings.resp}"


def call_pipeline(client, *commands):
    client.send(*commands)
    return [client.read() for _ in commands]


def test_clients_of_released_slot_are_redirected_and_held_by_target(
    pair, adoption_gate, monkeypatch
):
    admin, subscriber, cache, broadcast_cache, watcher = (pair.connect(1) for _ in range(5))
    admin.call("XGROUP CREATE {a}s g 0 MKSTREAM")
    admin.call("XGROUP CREATE {b}s g 0 MKSTREAM")
    blocking_commands = [
        "XREADGROUP GROUP g c BLOCK 0 STREAMS {a}s >",
        "XREAD BLOCK 0 STREAMS {a}s 0",
        "BLPOP {a}list 0",
        "XREADGROUP GROUP g c BLOCK 0 STREAMS {b}s >",
    ]
    *readers, unmoved_reader = (pair.connect(1) for _ in blocking_commands)
    for reader, command in zip([*readers, unmoved_reader], blocking_commands, strict=True):
        reader.send(command)
    wait_until(lambda: b"blocked_clients:4" in admin.call("INFO clients"))
    call_pipeline(subscriber, "SSUBSCRIBE a", "SSUBSCRIBE b", "SUBSCRIBE a")
    call_pipeline(cache, "CLIENT TRACKING ON", "GET a", "GET b")
    broadcast_cache.call("CLIENT TRACKING ON BCAST PREFIX unwritten")
    call_pipeline(watcher, "WATCH a", "MULTI", "SET a 1")

    redirect = release_slots(pair)
    assert [reader.read() for reader in readers] == [redirect] * 3
    assert call_pipeline(watcher, "EXEC", "EXEC") == [redirect, "-ERR EXEC without MULTI"]
    assert subscriber.read() == [b"sunsubscribe", b"a", 1]
    assert admin.call("PUBSUB SHARDNUMSUB a b") == [b"a", 0, b"b", 1]
    assert [cache.read(), cache.call("PING")] == [[b"invalidate", [b"a"]], "+PONG"]
    assert broadcast_cache.read() == [b"invalidate", "_"]

    writer = pair.connect(2)
    monkeypatch.setattr(routing, "_HOLD_TIMEOUT_SECONDS", 0.1)
    replies = call_pipeline(writer, "XADD {a}s * f lost", "GET a", "GET b", "PING")
    error = f"-CLUSTERDOWN slot {MOVING_SLOT} is being moved; the command was not executed"
    assert replies[:2] == [error] * 2
    assert [replies[2].split()[0], replies[3]] == ["-MOVED", "+PONG"]

    monkeypatch.setattr(routing, "_HOLD_TIMEOUT_SECONDS", 30)
    readers = [pair.connect(2) for _ in readers]
    for reader, command in zip(readers, blocking_commands, strict=False):
        reader.send(command)
    commands = ["XADD {a}s * f v", "MULTI", "RPUSH {a}list x", "EXEC", "SPUBLISH a m"]
    writer.send(*commands)
    # The node has read their commands once it has answered a later connection.
    assert pair.connect(2).call("PING") == "+PONG"
    assert not any(client.has_input() for client in [*readers, writer])
    adoption_gate.set()
    entry_id, *replies = (writer.read() for _ in commands)
    assert replies == ["+OK", "+QUEUED", [1], 0]
    entries = [b"{a}s", [[entry_id, [b"f", b"v"]]]]
    assert [reader.read() for reader in readers] == [entries, entries, [b"{a}list", b"x"]]
    entry_id = admin.call("XADD {b}s * f v")
    assert unmoved_reader.read() == [b"{b}s", [[entry_id, [b"f", b"v"]]]]


def test_slot_that_leaves_after_dispatch_is_redirected_with_address(
    pair, adoption_gate, monkeypatch
):
    redirect, client = release_slots(pair), pair.connect(1)
    monkeypatch.setattr(SlotRouter, "serves_keys", lambda router, keys: True)
    monkeypatch.setattr(SlotRouter, "check_slot", lambda router, slot: None)
    replies = call_pipeline(client, "XADD a * f v", "XADD b * f v", "XADD a * f v")
    assert replies == [redirect, client.call("XRANGE b - +")[0][0], redirect]
    for command in ("GET a", "SET a 1", "WATCH a", "SPUBLISH a m", "EVAL 'return 1' 1 a"):
        assert client.call(command) == redirect
    for commands in (["SET a 1"], ["GET a"], ["GET a", "PING"], ["XADD a * f v"] * 2):
        assert call_pipeline(client, "MULTI", *commands, "EXEC")[-1] == redirect
    assert call_pipeline(client, "MULTI", "PUBLISH c m", "GET a", "EXEC")[-1] == [0, redirect]
    assert client.call("EVAL \"return {err = 'MOVED 99999'}\" 0") == "-MOVED 99999"


def test_relay_repeats_failed_calls_without_duplicates_and_keeps_newest_messages(pair, monkeypatch):
    subscriber, client = pair.connect(2), pair.connect(1)
    subscriber.call("SUBSCRIBE c")
    shard_publisher, call = pair.nodes[1].shards._publisher, pair.nodes[1].shards.call
    uncertain_calls = []

    def call_and_lose_reply(shard_id, args, on_reply):
        uncertain_calls.append(args)
        call(shard_id, args, lambda reply: on_reply(CommandError(b"UNCERTAIN")))

    def reject_call(shard_id, args, on_reply):
        on_reply(CommandError(b"CLUSTERDOWN"))

    shard_publisher._call = call_and_lose_reply
    call_pipeline(client, "PUBLISH c first", "PUBLISH c second")
    wait_until(lambda: len(uncertain_calls) >= 3)
    shard_publisher._call = reject_call
    assert [subscriber.read()[2] for _ in range(2)] == [b"first", b"second"]

    monkeypatch.setattr(publisher, "MAX_BUFFER_BYTES", 35_000)
    messages = [b"%010000d" % number for number in range(10)]
    call_pipeline(client, *([b"PUBLISH", b"c", message] for message in messages))
    shard_publisher._call = call
    assert [subscriber.read()[2] for _ in range(3)] == messages[-3:]


@pytest.mark.parametrize("iteration_count", range(4))
def test_held_command_is_cancelled_during_slot_change(iteration_count):
    async def cancel_after_change():
        router = SlotRouter(node=None, is_sentinel=True)  # It holds every slot.
        task = asyncio.create_task(router.wait_while_held(MOVING_SLOT))
        await asyncio.sleep(0.001)
        router._changed.set()
        router._changed.clear()
        for _ in range(iteration_count):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    assert asyncio.run(cancel_after_change())
