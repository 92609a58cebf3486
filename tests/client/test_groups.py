"""Groups and consumers through the client, blocking and under asyncio."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tidelog
from tests.support.cluster import wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog import Deletion, Policy


@pytest.fixture
def group(stream):
    return stream.group("g", create=True)


def test_group_state_is_shared_across_front_ends_and_nodes(shared_cluster, stream, group):
    second, third = (node.connect_redis() for node in shared_cluster.nodes[1:])
    from_grpc = stream.append({"via": "grpc"})
    from_resp = second.xadd(stream.name, {"via": "resp"})

    (message,) = group.read("grpc", count=1)
    assert message.id == from_grpc
    claimed = second.xclaim(stream.name, "g", "resp", 0, [str(from_grpc)])
    assert claimed == [(str(from_grpc).encode(), {b"via": b"grpc"})]
    assert third.xack(stream.name, "g", str(from_grpc)) == 1

    third.xreadgroup("g", "resp", {stream.name: ">"})
    (message,) = group.claim("grpc", from_resp, min_idle_ms=0)
    assert (str(message.id).encode(), message["via"]) == (from_resp, b"resp")
    message.ack()
    assert second.xpending(stream.name, "g")["pending"] == 0


def test_group_creates_and_deletes_groups_and_consumers(stream):
    group = stream.group("g")
    with pytest.raises(tidelog.NotFoundError):
        group.create(create_stream=False)
    ids = stream.append_many(generate_entries(3))
    assert group.create("new")
    with pytest.raises(tidelog.AlreadyExistsError):
        group.create()
    assert not group.create(exist_ok=True)
    assert stream.group("g", create=True).read("c") == []
    group.set_position(ids[0], entries_read=1)
    assert stream.groups() == [tidelog.GroupInfo("g", 1, 0, ids[0], 1, 2)]
    assert (group.create_consumer("d"), group.create_consumer("d")) == (True, False)
    assert get_numbers(group.read("c", count=1, no_ack=True) + group.read("c")) == [1, 2]
    busy, idle = group.consumers()
    assert (busy.name, busy.pending, idle.name, idle.inactive_ms) == ("c", 1, "d", None)
    assert group.delete_consumer("c") == 1
    assert (group.destroy(), group.destroy()) == (True, False)
    with pytest.raises(tidelog.NotFoundError, match="NOGROUP"):
        next(iter(group.consume("c")))


def test_group_lists_claims_and_releases_pending_entries(stream, group):
    assert group.pending_summary() == tidelog.PendingSummary(0, None, None, {})
    ids = stream.append_many(generate_entries(7))
    group.read("a", count=5)
    group.read("b")
    summary = tidelog.PendingSummary(7, ids[0], ids[6], {"a": 5, "b": 2})
    assert group.pending_summary() == summary
    assert [row.id for row in group.pending(consumer="a", page_size=2)] == ids[:5]
    assert list(group.pending(min_idle_ms=10**6)) == []

    assert group.nack(ids[0], "silent") == 1
    assert next(group.pending()) == tidelog.PendingEntry(ids[0], None, None, 0)
    assert group.claim_ids("b", ids[1]) == [ids[1]]
    group.claim("b", ids[2], min_idle_ms=0, idle_ms=10**7, deliveries=9)
    claimed_messages = group.read("c", claim_idle_ms=10**6)
    assert [(message.id, message.earlier_deliveries) for message in claimed_messages] == [
        (ids[0], 0),
        (ids[2], 9),
    ]

    stream.delete_entries(ids[3])
    history = group.read("a", pending_after="0")
    assert [(message.id, message.deleted) for message in history] == [
        (ids[3], True),
        (ids[4], False),
    ]
    claimed = list(group.auto_claim("d", min_idle_ms=0, page_size=2))
    assert [(item.id, item.deleted) for item in claimed] == [(item, item == ids[3]) for item in ids]
    assert group.ack_and_delete(ids[2:4]) == [Deletion.DELETED, Deletion.NOT_FOUND]
    assert (group.ack([]), group.nack([]), group.ack(claimed)) == (0, 0, 5)


def test_read_group_acks_each_message_in_its_own_stream(client, key):
    streams = [client.stream(f"{key}{n}") for n in range(2)]
    groups = [stream.group("g", create=True) for stream in streams]
    for stream in streams:
        stream.append({"n": 1}, id="1-1")
    _, second = client.read_group("g", "c", [stream.name for stream in streams], block_ms=0)
    second.ack()
    assert [group.pending_summary().count for group in groups] == [1, 0]


def test_consume_starts_with_pending_entries_and_commits_acks_on_exit(stream, group):
    stream.append_many(generate_entries(50))
    group.read("c", count=12)
    received = []
    for message in group.consume("c", batch_size=5, prefetch=False):
        received.append(message)
        if len(received) == 18:
            break
        message.ack()
    assert get_numbers(received) == [*range(18)]
    assert next(group.pending()).id == received[-1].id
    remaining = list(group.consume("c", idle_timeout_ms=1500))
    assert get_numbers(remaining) == [*range(17, 50)]
    remaining[0].ack()
    assert group.pending_summary().count == 32


def test_consume_fetches_no_more_than_batch_size_or_limit(stream, group):
    stream.append_many(generate_entries(100))
    with group.consume("slow", batch_size=3, prefetch=False) as consumer:
        messages = iter(consumer)
        next(messages).ack()
        # The ack timer sends it, although the application requests no more messages.
        wait_until(lambda: group.pending_summary().count == 2)
    assert get_numbers(group.consume("other", limit=7, batch_size=5)) == [*range(1, 8)]
    assert group.pending_summary().consumers == {"other": 7}


def test_consume_adapts_batch_size_to_processing_rate(stream, group):
    stream.append_many(generate_entries(1000))
    for message in group.consume("slow"):
        time.sleep(0.06)
        if message["n"] == b"3":
            break
    assert group.pending_summary().count <= 5
    for message in group.consume("quick"):
        if message["n"] == b"500":
            break
    assert group.pending_summary().count > 510


def test_consume_claims_idle_entries(stream, group):
    stream.append_many(generate_entries(2))
    group.read("crashed", count=1)
    earlier_deliveries = {}
    for message in group.consume("c", claim_idle_ms=200, limit=2):
        earlier_deliveries[message["n"]] = message.earlier_deliveries
        message.ack()  # Otherwise the consumer could claim it again.
    assert earlier_deliveries == {b"0": 1, b"1": 0}


def test_consume_skips_claimed_entry_whose_ack_is_in_flight(stream, group):
    stream.append_many(generate_entries(3))
    received = []
    for message in group.consume("c", batch_size=1, claim_idle_ms=0, limit=3):
        received.append(message)
        message.ack()
    assert get_numbers(received) == [0, 1, 2]


def test_consumer_accepts_ack_and_close_from_other_threads(stream, group):
    stream.append_many(generate_entries(2000))
    consumer = group.consume("c")

    def close_when_done():
        wait_until(lambda: [(item.lag, item.pending) for item in stream.groups()] == [(0, 0)])
        consumer.close()

    threading.Thread(target=close_when_done).start()
    with ThreadPoolExecutor(3) as pool:
        assert len([pool.submit(message.ack) for message in consumer]) == 2000


def test_consume_continues_after_invalid_json_and_leaves_it_pending(stream, group):
    ids = stream.append_many([{"json": "1"}, {"json": "{"}, {"json": "3"}])
    values = []
    for message in group.consume("c", limit=3):
        try:
            values.append(message.json(int))
            message.ack()
        except tidelog.JsonError as error:
            values.append(error.id)
    assert values == [1, ids[1], 3]
    assert [row.id for row in group.pending()] == [ids[1]]


def test_redrive_redelivers_dead_letters(client, stream, group):
    dead_letter_stream = client.stream(f"dead-{stream.name}")
    client.set_policy(
        Policy(stream.name, "g", redeliver_ms=60_000, dead_letter_stream=dead_letter_stream.name)
    )
    entry_id = stream.append({"n": 1})
    messages = iter(group.consume("c"))
    next(messages).nack("fatal")
    assert next(dead_letter_stream.tail("beginning")).text("tidelog-id") == str(entry_id)
    assert group.redrive(dead_letter_stream.name) == tidelog.Redriven(1, 0, None)
    assert next(messages).id == entry_id
    client.delete_policy(stream.name, "g")


def test_async_client_supports_same_operations_and_survives_cancellation(shared_cluster, key):
    address = shared_cluster.nodes[1].grpc_address

    async def run_scenario():
        async with tidelog.connect_async(address) as client:
            stream = client.stream(key)
            group = stream.group("g", create=True, start="new")
            ids = await stream.append_many(generate_entries(500), batch_size=64)
            assert [entry.id async for entry in stream.range(page_size=100)] == ids

            async def run_worker():
                async for message in group.consume("c"):
                    await message.ack()
                    received.append(message.id)
                    if len(received) == 500:
                        caught_up.set()

            received, caught_up = [], asyncio.Event()
            worker = asyncio.create_task(run_worker())
            await caught_up.wait()
            worker.cancel()
            with pytest.raises(asyncio.CancelledError):
                await worker
            assert (received, (await group.pending_summary()).count) == (ids, 0)

            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.read({key: "new"}, block_ms=0), 0.05)
            appends = [asyncio.create_task(stream.append({"n": n})) for n in range(20)]
            await asyncio.sleep(0)
            for task in appends[::2]:
                task.cancel()
            assert len(set(await asyncio.gather(*appends[1::2]))) == 10

            pipeline = client.pipeline()
            pipeline.stream(key).append({"n": "last"})
            (last,) = await pipeline.execute()
            # After `break` without `async with`, closing the client commits the acks.
            async for message in group.consume("c"):
                await message.ack()
                if message.id == last:
                    break

    asyncio.run(run_scenario())
    assert shared_cluster.nodes[0].connect_redis().xpending(key, "g")["pending"] == 0
