"""Partitioned streams, on a cluster without shards."""

import asyncio
import pickle
import time
import zlib
from collections import Counter

import pytest

import tidelog


def test_names_and_key_hash_are_as_documented(client):
    stream = client.partitioned_stream("orders", 4)
    names = [partition.name for partition in stream.partitions]
    assert names == ["orders:0:{48576}", "orders:1:{1296}", "orders:2:{2821}", "orders:3:{16248}"]
    assert list(map(tidelog.get_slot, names)) == [2048, 6144, 10240, 14336]
    for key in ("ada", b"ada", 17):
        key_bytes = key if isinstance(key, bytes) else str(key).encode()
        assert stream.get_partition(key).name == names[zlib.crc32(key_bytes) % 4]


@pytest.mark.parametrize(
    ("name", "partition_count", "error_type"),
    [("s", 0, ValueError), ("s", 257, ValueError), ("s", 2.0, TypeError), ("{s}", 2, ValueError)],
)
def test_invalid_arguments_are_rejected(client, name, partition_count, error_type):
    with pytest.raises(error_type):
        client.partitioned_stream(name, partition_count)


def test_entries_go_to_the_partition_of_their_key_in_order(client, key):
    stream = client.partitioned_stream(f"{key}[*]", 3)
    ids = stream.append_many(((n % 7, {"n": n}) for n in range(100)), batch_size=30)
    ids.append(stream.append(100 % 7, {"n": 100}))
    assert stream.length() == 101
    for partition in stream.partitions:
        expected = [(ids[n], n) for n in range(101) if stream.get_partition(n % 7) is partition]
        assert [(entry.id, int(entry["n"])) for entry in partition.range()] == expected
    stream.group("g", create=True)
    assert set(client.streams(stream.pattern)) == {item.name for item in stream.partitions}


def test_different_partition_count_is_rejected(shared_cluster, client, key):
    async def append_with_other_count():
        async with tidelog.connect_async(shared_cluster.grpc_addresses) as async_client:
            other = async_client.partitioned_stream(key, 3)
            other.group("g", create=True)
            await other.append("a", {"n": 1})

    stream = client.partitioned_stream(key, 2)
    stream.create()
    with pytest.raises(tidelog.PartitionCountError, match="has 2 partitions"):
        asyncio.run(append_with_other_count())
    with pytest.raises(tidelog.PartitionCountError):
        next(iter(client.partitioned_stream(key, 3).group("g").consume("c")))
    assert list(client.streams(f"{key}*")) == [f"{key}:partitions"]
    stream.delete()
    asyncio.run(append_with_other_count())


def test_failed_bulk_append_reports_each_entry(client, key):
    stream = client.partitioned_stream(key, 2)
    assert stream.get_partition("a") is not stream.get_partition("d")
    too_old = tidelog.NewEntry({"n": 0}, id="1-1")
    items = [("a", {"n": 0})] * 3 + [("a", too_old), ("d", {"n": 1}), ("a", {"n": 2})]
    with pytest.raises(tidelog.PartitionedAppendError) as failure:
        stream.append_many([*items, ("a", {"n": 3})], batch_size=3)
    error = pickle.loads(pickle.dumps(failure.value))
    assert (len(error.confirmed), error.uncertain, stream.length()) == (3, 3, 5)
    assert list(map(type, error.outcomes)) == [tidelog.CommandError, *[tidelog.EntryId] * 2]
    with pytest.raises(tidelog.PartitionedAppendError, match=r"\(key, entry\) pair"):
        stream.append_many([{"n": 1}])


def test_limit_holds_when_all_partitions_deliver_at_once(client, key):
    stream = client.partitioned_stream(key, 4)
    group = stream.group("g", create=True)
    messages = []
    stream.append("first", {"n": -1})
    for message in group.consume("c", limit=2, batch_size=1):
        if not messages:
            stream.append_many((n, {"n": n}) for n in range(40))
        messages.append(message)
        message.ack()
    assert len(messages) == 2
    messages += group.consume("other", idle_timeout_ms=1500)
    assert sorted(int(message["n"]) for message in messages) == list(range(-1, 40))
    assert {message.delivery_count for message in messages} == {1}
    assert group.destroy()


def test_slow_worker_takes_partitions_in_turn(client, key):
    def handle_message(message):
        time.sleep(0.06)
        job_counts[message.stream] += 1

    stream = client.partitioned_stream(key, 4)
    group = stream.group("g", create=True)
    stream.append_many((n, {"n": n}) for n in range(400))
    job_counts = Counter()
    group.run_worker(handle_message, limit=12)
    assert set(job_counts) == {partition.name for partition in stream.partitions}
