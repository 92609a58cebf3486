"""Times, idempotency keys and recurring schedules through the client, against real nodes."""

from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from urllib.request import urlopen
from zoneinfo import ZoneInfo

import pytest

import tidelog
from tests.support.cluster import HOST, Cluster, wait_until
from tidelog import EntryId, NewEntry


def test_range_and_tail_take_times(stream):
    old_ids = [stream.append({"n": 1}, id=text) for text in ("999-0", "1000-0", "1000-1")]
    new_id = stream.append({"n": 2})
    second = datetime.fromtimestamp(1, UTC)
    assert [entry.id for entry in stream.range(second, "1970-01-01T00:00:01Z")] == old_ids[1:]
    assert [entry.id for entry in stream.range(after=second)] == [new_id]
    assert [entry.id for entry in stream.range(timedelta(hours=1))] == [new_id]
    assert [entry.id for entry in stream.tail(second, limit=1)] == [EntryId(1000)]
    assert stream.trim(min_id=timedelta(hours=1)) == 3


def test_schedule_takes_times_and_an_idempotency_key(stream):
    handle = stream.schedule({"n": 1}, at="2100-01-01T00:00Z", idempotency_key="k")
    assert handle.ms == 4102444800000
    assert stream.schedule({"n": 1}, delay=timedelta(hours=1), idempotency_key="k") == handle
    assert stream.unschedule([entry.id for entry in stream.scheduled()]) == 1


def test_idempotency_key_outlasts_redis_window(stream):
    ids = stream.append_many(NewEntry({"n": n}, idempotency_key=f"order-{n}") for n in range(102))
    assert stream.append({"n": 0}, idempotency_key="order-0") == ids[0]
    assert (stream.length(), stream.info().idempotency.keys) == (102, 102)


def test_idempotency_ttl_expires_key(stream):
    stream.append({"n": 1}, idempotency_key="k", idempotency_ttl=timedelta(milliseconds=1))
    wait_until(lambda: stream.append({"n": 1}, idempotency_key="k") and stream.length() == 2)


def test_recurring_lists_every_page(client, stream):
    names = [f"{index:03}" for index in range(101)]
    pipeline = client.pipeline()
    for name in names:
        pipeline.stream(stream.name).set_recurring(
            name, {"n": 1}, cron="@yearly", time_zone=ZoneInfo("Europe/Oslo")
        )
    pipeline.execute()
    schedules = list(stream.recurring())
    assert [schedule.name for schedule in schedules] == names
    assert (schedules[0].time_zone, schedules[0].fields) == ("Europe/Oslo", [(b"n", b"1")])
    assert [stream.delete_recurring("000") for _ in range(2)] == [True, False]


def test_recurring_appends_each_occurrence_once_across_failover(recovered_cluster, key):
    with tidelog.connect(recovered_cluster.grpc_addresses) as client:
        stream = client.stream(key)
        assert stream.set_recurring("tick", {"n": 1}, every=timedelta(milliseconds=100))
        tail = iter(stream.tail("beginning"))
        entries = list(islice(tail, 2))
        recovered_cluster.get_leader().kill()
        entries += islice(tail, 8)
    times_ms = [int(entry["tidelog-time"]) for entry in entries]
    assert {later - earlier for earlier, later in pairwise(times_ms)} == {100}
    node = recovered_cluster.get_leader()
    with urlopen(f"http://{HOST}:{node.http_port}/metrics") as response:
        metrics = response.read().decode()
    assert "\ntidelog_recurring_schedules 1.0\n" in metrics
    assert "\ntidelog_recurring_skips_total 0.0\n" in metrics


def test_idempotency_key_works_before_and_after_version_rise(tmp_path):
    with (
        Cluster(tmp_path, 1, ["--max-cluster-version", 1]) as cluster,
        tidelog.connect(cluster.grpc_addresses) as client,
    ):
        stream = client.stream("s")
        original_id = stream.append({"n": 1}, idempotency_key="k")
        with pytest.raises(tidelog.TidelogError, match="needs cluster version 2"):
            stream.append({"n": 1}, idempotency_key="k", idempotency_ttl=timedelta(1))
        cluster.nodes[0].stop()
        cluster.options = []
        cluster.nodes[0].start(wait=True)
        wait_until(lambda: client.status().cluster_version == 2)
        assert stream.append({"n": 1}, idempotency_key="k") == original_id
