"""The idle timeout counts only time for which the node has confirmed that it has no entry."""

import asyncio
import threading
import time

import pytest

import tidelog
from tests.support.cluster import Cluster
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog._consume_call import ConsumeCall

IDLE_TIMEOUT_MS = 50
STALL_SECONDS = 0.5


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("idle-timeout"), size=1) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with tidelog.connect(cluster.grpc_addresses) as client:
        yield client


@pytest.fixture
def stall_node(cluster):
    """Return a function that pauses the node for `STALL_SECONDS`, on its first call only."""
    [node] = cluster.nodes
    timer = threading.Timer(STALL_SECONDS, node.resume)

    def pause_once():
        if timer.ident is None:
            node.pause()
            timer.start()

    yield pause_once
    timer.join()


@pytest.fixture
def stall_first_read(monkeypatch, stall_node):
    send_update = ConsumeCall.send_update

    def stall_and_send(call, target_credit=0):
        if target_credit:
            stall_node()
        send_update(call, target_credit)

    monkeypatch.setattr(ConsumeCall, "send_update", stall_and_send)


@pytest.mark.usefixtures("stall_first_read")
@pytest.mark.parametrize(("pending_count", "no_ack"), [(0, False), (2, False), (0, True)])
def test_slow_first_read_delivers_backlog(stream, pending_count, no_ack):
    stream.append_many(generate_entries(3))
    group = stream.group("g", create=True)
    if pending_count:
        group.read("c", count=pending_count)
    messages = group.consume("c", no_ack=no_ack, idle_timeout_ms=IDLE_TIMEOUT_MS)
    assert get_numbers(messages) == [0, 1, 2]


@pytest.mark.usefixtures("stall_first_read")
def test_slow_first_read_delivers_backlog_of_lowest_priority_stream(client, stream, key):
    names = [f"{key}:{index}" for index in range(4)]
    for name in names:
        client.stream(name).group("g").create()
    client.stream(names[-1]).append_many(generate_entries(3))
    messages = []
    stream.group("g", create=True).run_worker(
        messages.append, concurrency=2, lower_priority_streams=names, idle_timeout_ms=1
    )
    assert sorted(get_numbers(messages)) == [0, 1, 2]


@pytest.mark.usefixtures("stall_first_read")
def test_slow_first_read_delivers_backlog_of_partitions_under_asyncio(cluster, client, key):
    client.partitioned_stream(key, 3).append_many(enumerate(generate_entries(6)))

    async def consume_messages():
        async with tidelog.connect_async(cluster.grpc_addresses) as async_client:
            group = async_client.partitioned_stream(key, 3).group("g", create=True)
            return [item async for item in group.consume("c", idle_timeout_ms=IDLE_TIMEOUT_MS)]

    assert sorted(get_numbers(asyncio.run(consume_messages()))) == [*range(6)]


def test_slow_later_read_delivers_backlog(stream, stall_node):
    stream.append_many(generate_entries(2))
    group, messages = stream.group("g", create=True), []
    for message in group.consume("c", batch_size=1, prefetch=False, idle_timeout_ms=1):
        stall_node()
        messages.append(message)
    assert get_numbers(messages) == [0, 1]


@pytest.mark.usefixtures("stall_first_read")
def test_idle_time_starts_after_slow_first_read(stream):
    group, start_time = stream.group("g", create=True), time.monotonic()
    assert list(group.consume("c", idle_timeout_ms=400)) == []
    assert time.monotonic() - start_time >= STALL_SECONDS + 0.4


def test_slow_first_read_of_tail_returns_backlog(stream, stall_node):
    stream.append_many(generate_entries(3))
    stall_node()
    assert get_numbers(stream.tail("beginning", idle_timeout_ms=IDLE_TIMEOUT_MS)) == [0, 1, 2]


def test_entry_appended_while_node_is_stalled_is_delivered(tmp_path, monkeypatch):
    with Cluster(tmp_path) as cluster:
        follower, confirm_empty = cluster.get_followers()[0], ConsumeCall.confirm_empty
        timer = threading.Timer(STALL_SECONDS, follower.resume)

        def append_and_confirm(call, min_time):
            # The first call occurs when the idle timeout has elapsed.
            if timer.ident is None:
                follower.pause()
                producer.stream("s").append_many(generate_entries(1))
                timer.start()
            return confirm_empty(call, min_time)

        monkeypatch.setattr(ConsumeCall, "confirm_empty", append_and_confirm)
        with (
            tidelog.connect(cluster.get_leader().grpc_address) as producer,
            tidelog.connect(follower.grpc_address) as client,
        ):
            group = client.stream("s").group("g", create=True)
            assert get_numbers(group.consume("c", idle_timeout_ms=IDLE_TIMEOUT_MS)) == [0]
        timer.join()


def test_idle_timeout_ends_consumer_of_user_without_xack(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        with cluster.nodes[0].connect_redis() as admin:
            admin.execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+xreadgroup")
            admin.xgroup_create("s", "g", mkstream=True)
        with tidelog.connect(cluster.grpc_addresses, user="reader", password="secret") as client:
            group = client.stream("s").group("g")
            assert list(group.consume("c", no_ack=True, idle_timeout_ms=IDLE_TIMEOUT_MS)) == []


def test_consumer_recovers_a_batch_of_its_abandoned_call_before_it_stops(tmp_path):
    with Cluster(tmp_path, size=1) as cluster, tidelog.connect(cluster.grpc_addresses) as client:
        [node] = cluster.nodes
        redis_client = node.connect_redis()
        redis_client.xgroup_create("jobs", "g", "0", mkstream=True)
        redis_client.xadd("jobs", {"n": 1}, "1-1")
        received_ids = []
        for message in client.stream("jobs").group("g").consume("c", idle_timeout_ms=1):
            entry_id = str(message.id)
            message.ack()
            if entry_id == "1-1" and not received_ids:
                node.kill()
                node.start(wait=True)
                redis_client = node.connect_redis()
                redis_client.xadd("jobs", {"n": 2}, "2-1")
            elif entry_id == "2-1" and entry_id not in received_ids:
                # A paused node that resumes makes this read for the call that it had served.
                transaction = redis_client.pipeline().xadd("jobs", {"n": 3}, "3-1")
                transaction.xreadgroup("g", "c", {"jobs": ">"}).execute()
            received_ids.append(entry_id)
        assert set(received_ids) == {"1-1", "2-1", "3-1"}
