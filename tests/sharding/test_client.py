"""gRPC, the Python client and the command line on three shards whose slots do not move."""

import asyncio
import itertools
import json
import queue
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

import tidelog
from tests.support.cluster import Cluster, allocate_ports, run_cli, wait_until
from tests.support.shard_names import find_stream_names, get_shard_id
from tests.support.sharded_cluster import ShardedCluster
from tidelog.v1 import service_pb2, service_pb2_grpc, streams_pb2
from tidelog.v1.groups_pb2 import ConsumeRequest
from tidelog_node.keyspace.slots import get_slot

ENTRIES = [{"fields": [{"name": b"n", "value": b"1"}]}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ShardedCluster(tmp_path_factory.mktemp("shards"), shard_count=3, size=1) as cluster:
        yield cluster


@pytest.fixture
def address(cluster):
    """The address of a node that is not in shard 1."""
    return cluster.shards[2].grpc_addresses


@pytest.fixture
def client(address):
    with tidelog.connect(address) as client:
        yield client


@pytest.fixture
def names(client, key):
    """One stream name in each of the shards 1, 2 and 3."""
    return find_stream_names(client, key, [1, 2, 3])


@pytest.fixture
def stub(address):
    with grpc.insecure_channel(address) as channel:
        yield service_pb2_grpc.StreamsStub(channel)


def list_contents(entries):
    return [(entry.stream, int(entry["n"])) for entry in entries]


def wait_until_blocked(cluster, shard_ids):
    for shard_id in shard_ids:
        with cluster.shards[shard_id].nodes[0].connect_redis() as redis:
            wait_until(lambda: redis.info("clients")["blocked_clients"])


@pytest.mark.parametrize(
    "name", [b"", b"a", b"{a}b", b"{}a", b"a{b", b"}{a}{b}", b"{{a}}", b"\xff"]
)
def test_client_and_node_compute_the_same_slot(name):
    assert tidelog.get_slot(name) == get_slot(name)


def test_status_has_the_shard_map(cluster, client):
    shards = client.shards()
    assert [(shard.shard_id, shard.state) for shard in shards] == [(n, "active") for n in (1, 2, 3)]
    slots = [slot for shard in shards for bounds in shard.slot_ranges for slot in range(*bounds)]
    assert sorted(slots) == list(range(16384))
    for shard in shards:
        assert shard.slot_count == shard.target_slot_count
        assert shard.nodes[0].endpoints["grpc"] == cluster.shards[shard.shard_id].grpc_addresses
    assert (client.status().shard_id, client.status(shard_id=3).shard_id) == (2, 3)
    with pytest.raises(tidelog.NotFoundError, match="no shard 9"):
        client.status(shard_id=9)


def test_grpc_calls_fail_with_moved(stub, names):
    foreign = names[0].encode()
    append = streams_pb2.AppendRequest(stream=foreign, entries=ENTRIES)
    once = {"session": stub.OpenSession(service_pb2.OpenSessionRequest()).id, "sequence": 1}
    batch = service_pb2.BatchRequest(operations=[{"append": append}], once=once)
    start = {"stream": foreign, "group": b"g", "consumer": b"c"}
    requests = queue.SimpleQueue()
    requests.put(ConsumeRequest(start=start, credit=1))
    for call in (
        lambda: stub.Append(append),
        lambda: stub.Length(streams_pb2.StreamRequest(stream=foreign)),
        lambda: list(stub.Batch(batch)),
        lambda: list(stub.Batch(batch)),
        lambda: list(stub.Tail(streams_pb2.TailRequest(position={"stream": foreign}))),
        lambda: list(stub.Consume(iter(requests.get, None))),
    ):
        with pytest.raises(grpc.RpcError) as failure:
            call()
        assert failure.value.code() is grpc.StatusCode.FAILED_PRECONDITION
        assert failure.value.details() == f"MOVED {get_slot(foreign)}"
    requests.put(None)

    batch.once.sequence, batch.operations[0].append.stream = 2, names[1].encode()
    with pytest.raises(grpc.RpcError, match="TRYAGAIN") as failure:
        list(stub.Batch(batch))
    assert failure.value.code() is grpc.StatusCode.UNAVAILABLE


def test_grpc_rejects_cross_slot_and_invalid_parallel_reads(stub, names):
    read = streams_pb2.ReadRequest(streams=[{"stream": name.encode()} for name in names])
    with pytest.raises(grpc.RpcError, match="CROSSSLOT"):
        list(stub.Read(read))
    for operations in ([], [{"length": {}}], [{"read": read}] * 1001):
        with pytest.raises(grpc.RpcError, match="1 to 1000 read"):
            list(stub.ParallelRead(iter([service_pb2.BatchRequest(operations=operations)])))


def test_other_database_is_an_error(address):
    with (
        tidelog.connect(address, db=1) as client,
        pytest.raises(tidelog.CommandError, match="only database 0"),
    ):
        client.stream("s").append({"n": 1})


def test_node_that_cannot_become_a_shard_accepts_no_data(tmp_path):
    options = ["--shard", 2, "--join", f"127.0.0.1:{allocate_ports(1)[0]}"]
    with Cluster(
        tmp_path, size=1, options=[*options, "--max-cluster-version", 1], start=False
    ) as cluster:
        cluster.nodes[0].start()
        wait_until(cluster.nodes[0].get_raft_info)
        with grpc.insecure_channel(cluster.grpc_addresses) as channel:
            append = streams_pb2.AppendRequest(stream=b"s", entries=ENTRIES)
            with pytest.raises(grpc.RpcError, match=r"TRYAGAIN .* not a shard yet"):
                service_pb2_grpc.StreamsStub(channel).Append(append, wait_for_ready=True)


def test_operations_reach_the_shard_of_their_stream(cluster, client, key, names):
    for shard_id, name in enumerate(names, start=1):
        client.stream(name).append_many({"n": n} for n in range(shard_id))
        with cluster.shards[shard_id].nodes[0].connect_redis() as redis:
            assert redis.xlen(name) == client.stream(name).length() == shard_id
    assert sorted(client.streams(f"{key}*", page_size=2)) == sorted(names)
    assert len(list(client.streams(f"{key}*", limit=2))) == 2

    policy = tidelog.Policy(f"{key}*", "*", max_deliveries=1, dead_letter_suffix=":dead")
    client.set_policy(policy)
    assert policy in client.policies()
    group = client.stream(names[2]).group("g", create=True)
    assert group.policy().max_deliveries == 1
    group.read("c", count=1)[0].nack("fatal")
    assert group.redrive(f"{{{names[2]}}}:dead").redriven == 1
    assert client.delete_policy(f"{key}*", "*")


def test_atomic_operations_over_several_slots_name_hash_tags(client, key):
    first, second = find_stream_names(client, key, [3, 3])
    pipeline = client.pipeline()
    for name in (first, second):
        pipeline.stream(name).append({"n": 1})
    with pytest.raises(tidelog.CrossSlotError, match="hash tag"):
        pipeline.execute()
    assert client.stream(first).length() == 0
    pipeline.streams(limit=1)
    with pytest.raises(tidelog.CrossSlotError, match="cannot list streams"):
        pipeline.execute()

    client.stream(first).append({"n": 1})
    (message,) = client.stream(first).group("g", create=True).read("c")
    with pytest.raises(tidelog.CrossSlotError, match="hash tag"), message.transaction() as commit:
        commit.stream(second).append({"n": 2})
    with message.transaction() as commit:
        commit.stream(f"{{{first}}}:results").append({"n": 2})
    assert len(commit.ids) == 1


def test_non_atomic_pipeline_spans_shards(client, key):
    names = find_stream_names(client, key, [1, 2, 3, 1, 2, 3])
    pipeline = client.pipeline(atomic=False)
    for name in names * 2:
        pipeline.stream(name).append({"n": 1})
        pipeline.stream(name).length()
    assert pipeline.execute()[1::2] == [1] * 6 + [2] * 6


def test_read_covers_all_shards(cluster, client, key):
    names = find_stream_names(client, key, [3, 1, 2, 1])
    last_ids = [client.stream(name).append_many([{"n": 1}, {"n": 2}])[-1] for name in names]
    starts = dict.fromkeys(names, "beginning")
    expected = list(itertools.product(names, (1, 2)))
    assert list_contents(client.read(starts)) == expected
    assert list_contents(client.read(starts, total_count=3)) == expected[:3]
    assert list_contents(client.read(starts, total_bytes=1)) == expected[:1]

    client.stream(names[0]).delete_entries(last_ids[0])
    starts = dict.fromkeys(names, "new")
    assert client.read(starts, block_ms=20) == []
    with ThreadPoolExecutor() as executor:
        future = executor.submit(client.read, starts, block_ms=0)
        wait_until_blocked(cluster, [1, 2, 3])
        client.stream(names[3]).append({"n": 3})
        assert list_contents(future.result(30)) == [(names[3], 3)]


def test_group_read_covers_all_shards_and_loses_nothing(cluster, client, names):
    groups = [client.stream(name).group("g", create=True) for name in names]
    with ThreadPoolExecutor() as executor:
        future = executor.submit(client.read_group, "g", "c", names, block_ms=0, total_count=1)
        wait_until_blocked(cluster, [1, 2, 3])
        pipeline = client.pipeline(atomic=False)
        for name, number in itertools.product(names, (1, 2)):
            pipeline.stream(name).append({"n": number})
        pipeline.execute()
        messages = future.result(30)
    assert len(messages) == 1
    with pytest.raises(tidelog.NotFoundError):
        client.read_group("g", "c", [*names, "missing"])
    messages += client.read_group("g", "c", names, total_count=3)
    assert len(messages) == 4
    messages += client.read_group("g", "c", names)
    assert sorted(list_contents(messages)) == sorted(itertools.product(names, (1, 2)))
    assert {message.delivery_count for message in messages} == {1}
    assert [group.pending_summary().consumers for group in groups] == [{"c": 2}] * 3


def test_worker_takes_lower_priority_streams_from_other_shards(client, names):
    for name in names:
        client.stream(name).append_many({"n": n} for n in range(20))
    first_group, *_ = groups = [client.stream(name).group("g", create=True) for name in names]
    messages = []
    first_group.run_worker(messages.append, lower_priority_streams=names[1:], limit=60)
    assert sorted(list_contents(messages)) == sorted(itertools.product(names, range(20)))
    assert [group.pending_summary().count for group in groups] == [0, 0, 0]


def test_partitions_are_spread_over_shards_and_workers_share_them(address, client, key):
    async def run_workers():
        async with tidelog.connect_async(address) as async_client:
            stream = async_client.partitioned_stream(key, 6)
            group = stream.group("g", create=True)
            await stream.append_many((n % 30, {"key": n % 30, "n": n}) for n in range(300))
            stop_event = asyncio.Event()

            async def handle_message(message):
                await asyncio.sleep(0.001)
                numbers_by_key[int(message["key"])].append(int(message["n"]))
                if sum(map(len, numbers_by_key)) == 300:
                    stop_event.set()

            await asyncio.gather(
                *(
                    group.run_worker(handle_message, concurrency=8, stop_event=stop_event)
                    for _ in "ab"
                )
            )

    stream, shards = client.partitioned_stream(key, 6), client.shards()
    shard_ids = Counter(get_shard_id(shards, partition.name) for partition in stream.partitions)
    assert shard_ids == {1: 2, 2: 2, 3: 2}
    client.set_policy(tidelog.Policy(stream.pattern, "g", order_by="key"))
    numbers_by_key = [[] for _ in range(30)]
    asyncio.run(asyncio.wait_for(run_workers(), 60))
    assert numbers_by_key == [list(range(index, 300, 30)) for index in range(30)]
    assert [(info.pending, info.lag) for info in stream.group("g").info()] == [(0, 0)] * 6


def test_command_line_works_from_any_address(address, key, names):
    def run_command(*args, **options):
        result = run_cli(*args, "--address", address, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def read_records(*args):
        return list(map(json.loads, run_command(*args, "--json").splitlines()))

    first, _, last = names
    run_command("add", first, "n=1")
    run_command("add", last, input=run_command("export", first))
    rules = ["--group", "*", "--max-deliveries", 3, "--dead-letter-suffix", ":dead"]
    run_command("policy", "set", f"{key}*", *rules)
    assert "--dead-letter-suffix :dead" in run_command("policy", "get", last, "--group", "g")
    assert "n=1" in run_command("consume", last, "g", "--create", "--count", 1)
    assert [row["name"] for row in read_records("streams", f"{key}*")] == sorted([first, last])
    assert last in [row["stream"] for row in read_records("groups")]


def test_unavailable_shard_delays_only_its_own_slots(cluster, address, client, key, names):
    async def append_after_group_creation():
        async_client = tidelog.connect_async(address, timeout=2)
        async_client.stream(names[2]).group("late", create=True)
        await async_client.stream(names[0]).append({"n": 0})
        with pytest.raises(tidelog.UnavailableError):
            await async_client.close()

    groups = [client.stream(name).group("g", create=True) for name in names]
    client.stream(names[2]).append({"n": 3})
    cluster.shards[3].kill()
    try:
        with pytest.raises(tidelog.UnavailableError, match="no node of shard 3"):
            client.stream(names[2]).length(timeout=0.3)
        asyncio.run(append_after_group_creation())
        starts = dict.fromkeys(names, "beginning")
        assert list_contents(client.read(starts, block_ms=0, timeout=600)) == [(names[0], 0)]
        messages, stop_event = [], threading.Event()
        options = {"lower_priority_streams": names[:2], "stop_event": stop_event}
        worker = threading.Thread(
            target=groups[2].run_worker, args=[messages.append], kwargs=options, daemon=True
        )
        worker.start()
        client.stream(names[1]).append({"n": 2})
        wait_until(lambda: len(messages) == 2)
    finally:
        cluster.shards[3].start()
    wait_until(lambda: len(messages) == 3)
    stop_event.set()
    worker.join()
    assert list_contents(messages[2:]) == [(names[2], 3)]
