"""Leases, releases, retries and transactions of `consume`."""

import asyncio
import logging
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

import tidelog
from tests.support.cluster import Cluster, wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog import Policy
from tidelog._calls import InterruptedCallError
from tidelog._consume_call import ConsumeCall
from tidelog._leases import LeaseKeeper

# A lease is first extended within half of this, so it survives a stall or an election of 1 s.
LEASE_MS = 2000


@pytest.fixture
def group(stream):
    return stream.group("g", create=True)


def get_deliveries(group):
    return [(row.consumer, row.deliveries) for row in group.pending()]


def test_slow_jobs_behind_fast_ones_run_once_and_are_shared(client, stream, group, key):
    # Shorter than the slow jobs together, which take 4.8 s.
    client.set_policy(
        Policy(key, "g", redeliver_ms=3000, max_deliveries=3, dead_letter_stream=f"{key}:dead")
    )
    stream.append_many(generate_entries(1000))
    slow_numbers, runs = range(600, 624), []

    def consume_jobs(consumer, name):
        for message in consumer:
            (number,) = get_numbers([message])
            runs.append((number, name, message.delivery_count))
            time.sleep(0.2 if number in slow_numbers else 0)
            message.ack()

    consumers = {name: group.consume(name) for name in "abc"}
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(consume_jobs, item, name) for name, item in consumers.items()]
        try:
            wait_until(lambda: [(item.lag, item.pending) for item in stream.groups()] == [(0, 0)])
        finally:
            for consumer in consumers.values():
                consumer.close()
    assert [future.result() for future in futures] == [None] * 3
    assert sorted((number, count) for number, _, count in runs) == [(n, 1) for n in range(1000)]
    assert client.stream(f"{key}:dead").length() == 0
    assert {name for number, name, _ in runs if number in slow_numbers} == set("abc")


def test_single_consumer_receives_entries_in_order_across_stalls(stream, group):
    stream.append_many(generate_entries(600))
    received = []
    for message in group.consume("c", limit=600):
        received.append(message)
        if len(received) in (200, 210):
            wait_until(lambda: group.pending_summary().consumers == {"c": 1})
        message.ack()
    assert get_numbers(received) == [*range(600)]
    assert {message.delivery_count for message in received} == {1}


def test_leases_of_running_and_buffered_entries_outlast_redelivery_timeout(
    client, stream, group, key
):
    client.set_policy(Policy(key, "g", redeliver_ms=LEASE_MS))
    stream.append_many(generate_entries(3))
    for _ in group.consume("c", batch_size=3):
        assert group.read("other", block_ms=LEASE_MS + 400) == []
        assert get_deliveries(group) == [("c", 1)] * 3
        break


def test_lease_period_is_a_quarter_of_a_short_redelivery_timeout():
    tracker = SimpleNamespace(stream=b"s", extend=AsyncMock(return_value=(600, set())))
    receiver = SimpleNamespace(trackers={b"s": tracker}, was_interrupted=False)
    leases = LeaseKeeper(receiver, claim_idle_ms=None, max_processing_ms=60_000)
    start_time = time.monotonic()
    asyncio.run(leases.renew_leases([], []))
    assert start_time + 0.15 <= leases.due_time <= time.monotonic() + 0.15


def test_lease_ends_after_max_processing_ms(client, stream, group, key, caplog):
    client.set_policy(Policy(key, "g", redeliver_ms=200))
    stream.append({"n": 0})
    for message in group.consume("c", max_processing_ms=100, limit=1):
        wait_until(lambda: "exceeded max_processing_ms=100" in caplog.text)
        assert [item.delivery_count for item in group.read("other", block_ms=10_000)] == [2]
        message.nack()
    assert get_deliveries(group) == [("other", 2)]


def test_skipped_message_is_redelivered_by_policy(client, stream, group, key):
    client.set_policy(Policy(key, "g", redeliver_ms=100))
    stream.append({"n": 0})
    assert [message.delivery_count for message in group.consume("c", limit=2)] == [1, 2]


def test_extension_and_release_leave_entries_with_newer_owner(client, stream, group, key):
    client.set_policy(Policy(key, "g", redeliver_ms=60_000))
    ids = stream.append_many(generate_entries(4))
    received = []
    for message in group.consume("c", batch_size=4, claim_idle_ms=400):
        received.append(message)
        if len(received) == 2:
            group.claim("other", ids[3], min_idle_ms=0)
            break
        group.claim("other", ids[1], min_idle_ms=0)
        # An extension has run once the idle time of the running entry has been reset twice.
        for _ in range(2):
            wait_until(lambda: next(group.pending()).idle_ms > 50, interval=0.005)
            wait_until(lambda: next(group.pending()).idle_ms < 50, interval=0.005)
    assert get_numbers(received) == [0, 2]
    assert get_deliveries(group) == [("c", 1), ("other", 2), ("c", 1), ("other", 2)]


def test_leaving_releases_unprocessed_entries_uncounted(stream, group):
    stream.append_many(generate_entries(4000))
    for message in group.consume("c"):
        message.ack()
        if message["n"] == b"1500":
            break
    assert set(get_deliveries(group)) == {(None, 0)}
    remaining = group.read("other")
    assert get_numbers(remaining) == [*range(1501, 4000)]
    assert {message.delivery_count for message in remaining} == {1}


def test_nack_without_policy_redelivers_entry(stream, group):
    stream.append({"n": 0})
    messages = []
    for message in group.consume("c", limit=3):
        messages.append(message)
        message.nack()
    assert [message.delivery_count for message in messages] == [1, 2, 3]


def test_nack_delay_overrides_policy_and_reason_reaches_dead_letter(client, stream, group, key):
    dead_letters = client.stream(f"{key}:dead")
    client.set_policy(
        Policy(
            key, "g", retry_delay_ms=60_000, max_deliveries=2, dead_letter_stream=dead_letters.name
        )
    )
    assert group.policy().retry_delay_ms == 60_000
    stream.append({"n": 0})
    for message in group.consume("c", limit=2):
        with pytest.raises(ValueError, match="delay_ms must not be negative"):
            message.nack(delay_ms=-1)
        message.nack(delay_ms=10, reason=f"attempt {message.delivery_count}")
    assert [entry.text("tidelog-error") for entry in dead_letters.range()] == ["attempt 2"]


def test_delivery_count_is_set_by_every_read_and_claim(stream, group):
    entry_id = stream.append({"n": 0})
    messages = [
        *group.read("a"),
        *group.read("a", pending_after="0"),
        *group.claim("b", entry_id, min_idle_ms=0),
        *group.auto_claim("c", min_idle_ms=0),
        *group.consume("c", limit=1),
        *group.claim("d", entry_id, min_idle_ms=0, deliveries=9),
    ]
    assert [message.delivery_count for message in messages] == [1, 2, 3, 4, 5, 9]
    for message in messages[:-1]:
        message.nack()
    assert get_deliveries(group) == [("d", 9)]
    messages[-1].nack()
    assert get_deliveries(group) == [(None, 9)]


def test_transaction_commits_one_output_for_three_deliveries(client, stream, group, key):
    entry_id, output = stream.append({"n": 0}), client.stream(f"{key}:output")
    deliveries = [*group.consume("a", limit=1)]
    deliveries += [group.claim(name, entry_id, min_idle_ms=0)[0] for name in "ba"]
    outcomes = Counter()
    for message in [*deliveries, deliveries[-1]]:
        try:
            with message.transaction() as transaction:
                transaction.stream(output.name).append({"delivery": message.delivery_count})
            outcomes["committed"] += 1
            assert transaction.ids == [entry.id for entry in output.range()]
        except tidelog.NotOwnerError:
            outcomes["rejected"] += 1
    assert outcomes == {"committed": 1, "rejected": 3}
    assert [entry["delivery"] for entry in output.range()] == [b"3"]
    assert get_deliveries(group) == []


def test_transaction_sends_nothing_if_block_raises(stream, group):
    stream.append({"n": 0})
    (message,) = group.read("c")
    with pytest.raises(KeyError), message.transaction() as transaction:
        transaction.stream(stream.name).append({"n": 1})
        message["missing"]
    with pytest.raises(RuntimeError, match="only inside"):
        transaction.stream(stream.name).append({"n": 2})
    assert (stream.length(), get_deliveries(group)) == (1, [("c", 1)])


def test_ordered_group_reports_locked_keys(client, stream, group, key):
    client.set_policy(Policy(key, "g", order_by="customer"))
    ids = stream.append_many({"customer": name} for name in "aaabc")
    assert len(group.read("c")) == 3
    assert list(group.locked_keys(page_size=2)) == [
        tidelog.LockedKey("a", ids[0], "c", 2),
        tidelog.LockedKey("b", ids[3], "c", 0),
        tidelog.LockedKey("c", ids[4], "c", 0),
    ]
    assert [(item.deferred, item.locked_keys) for item in stream.groups()] == [(2, 3)]


def drop_next_page(monkeypatch, client, method_name):
    """Interrupt the call that next receives entries, as a connection lost at that moment would."""
    transport, dropped_responses = client._mode.engine.transport, []
    start_call = getattr(transport, method_name)

    def start_lossy_call(*args):
        call = start_call(*args)
        receive = call.receive

        async def receive_or_drop():
            response = await receive()
            if not dropped_responses and "packed {" in str(response):
                dropped_responses.append(response)
                raise InterruptedCallError("connection reset")
            return response

        call.receive = receive_or_drop
        return call

    monkeypatch.setattr(transport, method_name, start_lossy_call)
    return dropped_responses


def test_blocking_read_recovers_entries_of_lost_reply(monkeypatch, client, stream, group):
    stream.append_many(generate_entries(5))
    group.read("c", count=2)
    dropped_responses = drop_next_page(monkeypatch, client, "call")
    assert get_numbers(group.read("c", block_ms=5000)) == [2, 3, 4]
    assert (len(dropped_responses), get_deliveries(group)) == (1, [("c", 1)] * 5)


def test_consume_recovers_entries_of_lost_reply_uncounted(monkeypatch, client, stream, group):
    stream.append_many(generate_entries(5))
    dropped_responses = drop_next_page(monkeypatch, client, "open_stream")
    assert get_numbers(group.consume("c", limit=5)) == [*range(5)]
    assert (len(dropped_responses), get_deliveries(group)) == (1, [("c", 1)] * 5)


def test_skip_pending_keeps_earlier_entries_after_lost_reply(monkeypatch, client, stream, group):
    stream.append_many(generate_entries(5))
    group.read("c", count=2)
    dropped_responses = drop_next_page(monkeypatch, client, "open_stream")
    assert get_numbers(group.consume("c", skip_pending=True, limit=3)) == [2, 3, 4]
    assert (len(dropped_responses), get_deliveries(group)) == (1, [("c", 1)] * 5)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_fast_consumer_holds_at_most_two_batches(stream, group, monkeypatch, batch_size):
    stream.append_many(generate_entries(500))
    numbers, held_counts, send_update = [], [], ConsumeCall.send_update

    def send_and_record(call, *args):
        send_update(call, *args)
        buffer = consumer._subscription._buffer
        held_counts.append(call.credit + buffer.get_message_count())

    monkeypatch.setattr(ConsumeCall, "send_update", send_and_record)
    consumer = group.consume("c", batch_size=batch_size, limit=400)
    for message in consumer:
        numbers += get_numbers([message])
        message.ack()
    assert numbers == [*range(400)]
    assert max(held_counts) <= 2 * batch_size
    assert get_numbers(group.read("other", count=500)) == [*range(400, 500)]


def test_consume_waits_out_outage_longer_than_client_timeout(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "tidelog")
    with (
        Cluster(tmp_path / "cluster", size=1) as cluster,
        tidelog.connect(cluster.grpc_addresses, timeout=2) as client,
    ):

        def restart_node():
            # This is logged only once the outage has lasted 2 s.
            wait_until(lambda: "waiting for the cluster" in caplog.text)
            cluster.start()

        group = client.stream("jobs").group("g", create=True)
        client.stream("jobs").append_many(generate_entries(3))
        restart_thread, received = threading.Thread(target=restart_node), []
        for message in group.consume("c", limit=4, idle_timeout_ms=1500):
            received.append(message)
            if len(received) == 1:
                cluster.nodes[0].kill()
                restart_thread.start()
                message.nack(delay_ms=0)
            else:
                message.ack()
        restart_thread.join()
        assert sorted(get_numbers(received)) == [0, 0, 1, 2]
        assert get_deliveries(group) == []
    assert "consumer 'c' of group 'g' of 'jobs': resumed after" in caplog.text


def test_outage_is_logged_once_for_all_waiting_transactions(tmp_path, caplog):
    caplog.set_level(logging.WARNING, "tidelog")
    with (
        Cluster(tmp_path / "cluster", size=1) as cluster,
        tidelog.connect(cluster.grpc_addresses, timeout=3) as client,
        ThreadPoolExecutor(4) as executor,
    ):

        def commit_message(message):
            with message.transaction() as transaction:
                transaction.stream("out").append({"n": message["n"]})

        group = client.stream("jobs").group("g", create=True)
        client.stream("jobs").append_many(generate_entries(4))
        with group.consume("c") as consumer:
            messages = iter(consumer)
            received = [next(messages) for _ in range(4)]
            cluster.nodes[0].kill()
            # A commit that is sent on the broken connection has an unknown outcome, and raises.
            wait_until(lambda: client.address is None)
            commits = executor.map(commit_message, received)
            outage_log = received[0]._acknowledger._outage_log
            wait_until(lambda: len(outage_log._waiters) == 5)
            cluster.start()
            assert len(list(commits)) == 4
            wait_until(lambda: "resumed after" in caplog.text)
    assert caplog.text.count("waiting for the cluster") == caplog.text.count("resumed after") == 1


def test_silently_nacked_message_cannot_commit_next_delivery(stream, group):
    stream.append_many(generate_entries(1))
    [stale_message] = group.read("c")
    stale_message.nack("silent", delay_ms=0)
    with group.consume("c") as consumer:
        messages = iter(consumer)
        message = next(messages)
        assert message.delivery_count == stale_message.delivery_count
        with pytest.raises(tidelog.NotOwnerError), stale_message.transaction():
            pass
        with message.transaction():
            pass
    assert get_deliveries(group) == []


def test_consume_raises_if_no_node_has_ever_responded(tmp_path):
    cluster = Cluster(tmp_path / "never-started", size=1)
    with tidelog.connect(cluster.grpc_addresses) as client, pytest.raises(tidelog.UnavailableError):
        list(client.stream("jobs").group("g").consume("c"))


def test_async_consume_extends_commits_and_releases(shared_cluster, client, stream, group, key):
    client.set_policy(Policy(key, "g", redeliver_ms=LEASE_MS))
    stream.append_many(generate_entries(3))

    async def run_scenario():
        async with tidelog.connect_async(shared_cluster.grpc_addresses) as async_client:
            async_group = async_client.stream(key).group("g")
            async with async_group.consume("c", batch_size=3) as messages:
                async for message in messages:
                    assert await async_group.read("other", block_ms=LEASE_MS + 400) == []
                    async with message.transaction() as transaction:
                        transaction.stream(f"{key}:output").append(message)
                    break

    asyncio.run(run_scenario())
    assert get_numbers(client.stream(f"{key}:output").range()) == [0]
    assert get_deliveries(group) == [(None, 0)] * 2


def test_wait_for_a_stalled_node_does_not_count_as_idle_time(tmp_path):
    with Cluster(tmp_path, size=1) as cluster, tidelog.connect(cluster.grpc_addresses) as client:
        [node] = cluster.nodes
        stream = client.stream("s")
        stream.append_many(generate_entries(2))
        group, messages = stream.group("g", create=True), []
        for message in group.consume("c", batch_size=1, prefetch=False, idle_timeout_ms=1200):
            if not messages:
                node.pause()
                threading.Timer(2, node.resume).start()
            messages.append(message)
            message.ack()
        assert get_numbers(messages) == [0, 1]
