"""The Python client's guarantees while slots move, leaders are killed and shards come and go."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count, takewhile

import pytest

import tidelog
from tests.support.cluster import Cluster, wait_until
from tests.support.shard_names import find_stream_names
from tests.support.sharded_cluster import ShardedCluster
from tidelog._transport import InterruptedCallError

PARTITION_COUNT = 4
KEY_COUNT = 12


def list_numbers(entries):
    return [int(entry["n"]) for entry in entries]


def check_seed_without_quorum(cluster):
    """A new client reaches shard 2 through the last node of shard 1. Then restart the others."""
    seed, other = cluster.shards[1].get_live_nodes()
    other.kill()
    wait_until(lambda: not seed.is_ready())
    with tidelog.connect(seed.grpc_address) as client:
        (name,) = find_stream_names(client, "reachable", [2])
    with tidelog.connect(seed.grpc_address) as client:
        assert client.stream(name).append({"n": 1}, id="1-1") == tidelog.EntryId(1, 1)
    cluster.shards[1].start()


def test_appends_and_workers_are_exactly_once_while_slots_move_and_a_leader_dies(tmp_path):
    def iterate_numbers():
        return takewhile(lambda _: not is_produced.is_set(), count())

    def limit_rate(*_):
        is_produced.wait(0.1)

    async def append_by_key():
        """One task for each key, so their appends share batches. Return each task's count."""

        async def append_numbers(key):
            numbers = []
            for number in iterate_numbers():
                await stream.append(key, {"key": key, "n": number})
                numbers.append(number)
                await asyncio.sleep(0.2)
            return numbers

        async with tidelog.connect_async(address, timeout=60) as async_client:
            stream = async_client.partitioned_stream("jobs", PARTITION_COUNT)
            return await asyncio.gather(*map(append_numbers, range(KEY_COUNT)))

    def copy_job(message):
        with message.transaction() as transaction:
            transaction.stream(f"{message.stream}:done").append(message)

    def list_streams_repeatedly():
        for _ in iterate_numbers():
            assert sorted(client.streams("idle-*", page_size=20)) == idle_names
            limit_rate()

    def count_done():
        return sum(client.stream(f"{item.name}:done").length() for item in jobs.partitions)

    def wait_for_progress():
        done_count = count_done()
        wait_until(lambda: count_done() > done_count + KEY_COUNT, timeout=60, interval=0.2)

    is_produced, is_consumed = threading.Event(), threading.Event()
    with ShardedCluster(tmp_path, shard_count=1) as cluster, ThreadPoolExecutor(5) as executor:
        address = cluster.shards[1].nodes[0].grpc_address
        with tidelog.connect(address, timeout=60) as client:
            jobs = client.partitioned_stream("jobs", PARTITION_COUNT)
            bulk = client.partitioned_stream("bulk", PARTITION_COUNT)
            client.set_policy(tidelog.Policy(jobs.pattern, "g", order_by="key"))
            group = jobs.group("g", create=True)
            idle_names = sorted(f"idle-{number}" for number in range(50))
            pipeline = client.pipeline(atomic=False)
            for name in idle_names:
                pipeline.stream(name).append({"n": 0})
            pipeline.execute()
            cluster.start_shard(2)
            items = ((number % KEY_COUNT, {"n": number}) for number in iterate_numbers())
            try:
                producer = executor.submit(asyncio.run, append_by_key())
                bulk_producer = executor.submit(
                    bulk.append_many, items, batch_size=20, on_progress=limit_rate
                )
                lister = executor.submit(list_streams_repeatedly)
                worker = executor.submit(
                    group.run_worker, copy_job, concurrency=4, stop_event=is_consumed
                )
                wait_for_progress()
                source_leader = cluster.shards[1].get_leader()
                cluster.plan("add", 2)
                wait_until(lambda: client.shards()[1].slot_count, timeout=60)
                source_leader.kill()
                cluster.wait_until_balanced()
                wait_for_progress()
                check_seed_without_quorum(cluster)
                wait_for_progress()
                target_leader = cluster.shards[2].get_leader()
                cluster.plan("remove", 2)
                wait_until(lambda: client.shards()[0].slot_count > 8192, timeout=60)
                target_leader.kill()
                cluster.wait_until_balanced()
                wait_for_progress()
                is_produced.set()
                expected_by_key = dict(enumerate(producer.result()))
                wait_until(lambda: count_done() >= jobs.length() or worker.done(), timeout=60)
            finally:
                is_produced.set()
                is_consumed.set()
            worker.result()
            lister.result()

            for suffix in ("", ":done"):
                numbers_by_key = defaultdict(list)
                for partition in jobs.partitions:
                    for entry in client.stream(partition.name + suffix).range():
                        numbers_by_key[int(entry["key"])].append(int(entry["n"]))
                assert numbers_by_key == expected_by_key
            assert [info.pending for info in group.info()] == [0] * PARTITION_COUNT
            bulk_ids = bulk_producer.result()
            for partition in bulk.partitions:
                assert [(entry.id, int(entry["n"])) for entry in partition.range()] == [
                    (entry_id, number)
                    for number, entry_id in enumerate(bulk_ids)
                    if bulk.get_partition(number % KEY_COUNT) is partition
                ]


@pytest.fixture(scope="module")
def module_shards(tmp_path_factory):
    with ShardedCluster(tmp_path_factory.mktemp("shards"), shard_count=1, size=1) as cluster:
        yield cluster


@pytest.fixture
def cluster(module_shards):
    """Shard 1 and a new shard, which the test removes."""
    shard_id = max(module_shards.shards) + 1
    module_shards.start_shard(shard_id)
    module_shards.plan("add", shard_id)
    module_shards.wait_until_balanced()
    return module_shards


@pytest.fixture
def client(cluster):
    with tidelog.connect(cluster.shards[1].grpc_addresses, timeout=60) as client:
        yield client


def remove_last_shard(cluster):
    cluster.plan("remove", max(cluster.shards))
    cluster.wait_until_balanced()


def test_lost_replies_are_resolved_on_the_old_shard(monkeypatch, cluster, client, key):
    def start_lossy_call(address, method, request, *args):
        call = start_call(address, method, request, *args)
        receive = call.receive

        async def receive_after_move():
            await receive()
            has_reply.release()
            has_moved.wait(60)
            raise InterruptedCallError("connection reset")

        if method == "Streams/Batch" and not has_moved.is_set():
            call.receive = receive_after_move
        return call

    written, consumed = map(
        client.stream, find_stream_names(client, key, [max(cluster.shards)] * 2)
    )
    consumed.append({"n": 1})
    group = consumed.group("g", create=True)
    pipeline = client.pipeline()
    pipeline.stream(written.name).append({"n": 1})
    pipeline.stream(written.name).length()
    transport = client._mode.engine.transport
    start_call, has_reply, has_moved = transport.call, threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(transport, "call", start_lossy_call)
    with ThreadPoolExecutor() as executor:
        futures = [executor.submit(pipeline.execute), executor.submit(group.read, "c", block_ms=0)]
        assert all(has_reply.acquire(timeout=60) for _ in futures)
        remove_last_shard(cluster)
        has_moved.set()
    assert futures[0].result() == [next(written.range()).id, 1]
    assert written.length() == 1
    assert [(int(item["n"]), item.delivery_count) for item in futures[1].result()] == [(1, 1)]


def test_blocked_readers_and_idle_clients_follow_a_removed_shard(cluster, client, key):
    shard = cluster.shards[max(cluster.shards)]
    name, other_name = find_stream_names(client, key, [max(cluster.shards), 1])
    stream = client.stream(name)
    group = stream.group("g", create=True)
    stream.append({"n": 0})
    (held_message,) = group.read("holder")
    with (
        tidelog.connect(shard.grpc_addresses) as idle_client,
        ThreadPoolExecutor(4) as executor,
        shard.nodes[0].connect_redis() as redis,
    ):
        assert idle_client.stream(name).length() == 1
        tail = executor.submit(list, stream.tail("beginning", limit=2, idle_timeout_ms=60_000))
        readers = [
            executor.submit(client.read, dict.fromkeys(names, "new"), block_ms=60_000)
            for names in ([name], [name, other_name])
        ]
        readers.append(executor.submit(list, group.consume("c", limit=1, idle_timeout_ms=60_000)))
        wait_until(lambda: redis.info("clients")["blocked_clients"] == 4)
        remove_last_shard(cluster)
        shard.kill()
        idle_client.stream(name).append({"n": 1})
        assert list_numbers(tail.result()) == [0, 1]
        assert [list_numbers(reader.result()) for reader in readers] == [[1]] * 3
    with held_message.transaction():
        pass
    assert group.pending_summary().consumers == {"c": 1}


def test_running_client_follows_the_conversion_to_shards(tmp_path):
    names, numbers, stop_event = ["a", "b"], [], threading.Event()
    with (
        Cluster(tmp_path, size=1) as cluster,
        tidelog.connect(cluster.grpc_addresses, timeout=60) as client,
        ThreadPoolExecutor() as executor,
    ):
        group, _ = (client.stream(name).group("g", create=True) for name in names)
        worker = executor.submit(
            group.run_worker,
            lambda message: numbers.append(int(message["n"])),
            lower_priority_streams=names[1:],
            stop_event=stop_event,
        )
        try:
            client.stream("a").append({"n": 1})
            wait_until(lambda: numbers and not group.pending_summary().count)
            assert client.shards() == []
            cluster.kill()
            cluster.options += ["--shard", 1]
            cluster.start()
            client.stream("b").append({"n": 2})
            assert list_numbers(client.read(dict.fromkeys(names, "beginning"))) == [1, 2]
            wait_until(lambda: numbers == [1, 2] or worker.done())
        finally:
            stop_event.set()
        worker.result()
