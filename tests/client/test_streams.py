"""The client's operations on streams, against real nodes."""

import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pydantic
import pytest

import tidelog
from tests.support.cluster import allocate_ports, wait_until
from tests.support.numbered_entries import generate_entries, get_numbers
from tidelog import Deletion, EntryId, NewEntry, Policy
from tidelog._append import MAX_ENTRY_BYTES
from tidelog_node import limits

MAX_ID_PART = 2**64 - 1


@dataclass
class Order:
    item: str
    count: int


def test_client_import_does_not_import_node_package():
    code = "import sys, tidelog; sys.exit(any('tidelog_node' in name for name in sys.modules))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_entry_id_orders_formats_and_parses():
    assert EntryId(9, 10) > EntryId(9, 9) > EntryId(8, MAX_ID_PART)
    assert f"{EntryId(MAX_ID_PART, 1)}" == f"{MAX_ID_PART}-1"
    assert EntryId.parse(b"5") == EntryId.parse("5-0") == pickle.loads(pickle.dumps(EntryId(5)))
    for invalid in [
        "",
        "1-",
        "-1",
        "1-2-3",
        "1-x",
        " 1",
        "\N{SUPERSCRIPT TWO}",
        f"{MAX_ID_PART + 1}",
    ]:
        with pytest.raises(ValueError, match="not an entry ID"):
            EntryId.parse(invalid)


def test_append_preserves_field_order_repeats_and_binary_values(stream):
    fields = [(b"z", b"1"), (b"", b""), (b"z", b"\r\n$3\r\n\x00\xff"), (b"a", b"")]
    entry_id = stream.append(fields)
    (entry,) = stream.range()
    assert (entry.id, entry.fields, entry.stream) == (entry_id, fields, stream.name)
    assert (entry["z"], entry.get("nope"), "a" in entry) == (fields[2][1], None, True)
    assert entry.get_all("z") == [b"1", fields[2][1]]
    with pytest.raises(KeyError):
        entry["1"]


def test_streams_round_trips_non_utf8_name(client, key):
    client.stream(key.encode() + b"\xff").append({"n": 1})
    (name,) = client.streams(f"{key}*", page_size=7)
    assert client.stream(name).length() == 1


def test_append_and_range_handle_maximum_id(stream):
    assert stream.append({"n": 0}, id=f"{MAX_ID_PART}-*") == EntryId(MAX_ID_PART, 0)
    assert stream.append({"n": 1}, id=EntryId(MAX_ID_PART, MAX_ID_PART)) == EntryId(
        MAX_ID_PART, MAX_ID_PART
    )
    assert get_numbers(stream.range(page_size=1)) == [0, 1]
    assert get_numbers(stream.range(page_size=1, reverse=True)) == [1, 0]
    group = stream.group("g", create=True)
    assert group.ack(group.read("c")) == 2


def test_range_paginates_in_both_directions(stream):
    ids = stream.append_many(generate_entries(25), batch_size=4)
    assert [entry.id for entry in stream.range(page_size=5)] == ids
    assert get_numbers(stream.range(ids[3], ids[9], page_size=2)) == [*range(3, 10)]
    backwards = stream.range(after=ids[3], before=ids[9], reverse=True, page_size=2, limit=3)
    assert get_numbers(backwards) == [8, 7, 6]
    assert list(stream.range(limit=0)) == []


def test_info_reflects_trim_delete_and_set_last_id(stream):
    with pytest.raises(tidelog.NotFoundError):
        stream.info()
    with pytest.raises(tidelog.NotFoundError):
        stream.append({"n": 0}, must_exist=True)
    ids = stream.append_many(generate_entries(10), maxlen=8)
    assert stream.trim(min_id=ids[4]) == 2
    assert stream.delete_entries([ids[5], ids[0]]) == [Deletion.DELETED, Deletion.NOT_FOUND]
    stream.set_last_id(EntryId(MAX_ID_PART, 5), entries_added=50)
    info = stream.info()
    assert (info.length, info.entries_added, info.last_id) == (5, 50, EntryId(MAX_ID_PART, 5))
    assert (info.first_entry_id, info.last_entry_id) == (ids[4], ids[9])
    assert info.max_deleted_id == ids[5]
    assert stream.trim(maxlen=0) == 5
    assert stream.info().first_entry_id is None
    assert (stream.delete(), stream.delete()) == (True, False)


def test_approximate_trim_keeps_at_least_maxlen(stream):
    stream.append_many(generate_entries(5000), maxlen=1000, approximate=True)
    assert 1000 <= stream.length() < 5000


def test_append_deduplicates_by_producer(stream):
    first = stream.append({"n": 1}, producer="p", idempotency_key="k")
    assert stream.append({"n": 2}, producer="p", idempotency_key="k") == first
    repeated_ids = stream.append_many([{"n": 3}, {"n": 3}], producer="p")
    assert repeated_ids[0] == repeated_ids[1]
    stream.configure_idempotency(duration_seconds=60, max_keys=5)
    stream.record_idempotency_key("q", "k", first)
    assert stream.append({"n": 4}, producer="q", idempotency_key="k") == first
    assert (stream.length(), stream.info().idempotency.max_keys) == (2, 5)


def test_read_returns_entries_of_several_streams(client, key):
    first_stream, second_stream = client.stream(f"{key}1"), client.stream(f"{key}2")
    ids = first_stream.append_many(generate_entries(3))
    second_stream.append_many(generate_entries(3))
    entries = client.read({first_stream.name: ids[0], second_stream.name: "last"})
    assert [(entry.stream[-1], entry["n"]) for entry in entries] == [
        ("1", b"1"),
        ("1", b"2"),
        ("2", b"2"),
    ]
    starts = {first_stream.name: "beginning", second_stream.name: "beginning"}
    assert get_numbers(client.read(starts, count=2, total_count=3)) == [0, 1, 0]
    assert client.read({first_stream.name: "new"}, block_ms=20) == []


def test_tail_follows_appends_through_another_node(shared_cluster, stream):
    stream.append({"n": -1})
    with ThreadPoolExecutor() as pool, shared_cluster.nodes[0].connect_redis() as redis_client:
        blocked_count = redis_client.info("clients")["blocked_clients"]
        tailed = pool.submit(list, stream.tail(limit=3))
        wait_until(lambda: redis_client.info("clients")["blocked_clients"] > blocked_count)
        for n in range(3):
            shared_cluster.nodes[1].connect_redis().xadd(stream.name, {"n": n})
        assert get_numbers(tailed.result()) == [0, 1, 2]
    assert get_numbers(stream.tail("beginning", idle_timeout_ms=20)) == [-1, 0, 1, 2]


def test_append_many_reads_lazily_and_copies_each_entry(stream):
    lengths = []

    def generate_with_reused_dict():
        fields = {}
        for fields["n"] in range(40):
            lengths.append(stream.length())
            yield fields

    progress = []
    stream.append_many(generate_with_reused_dict(), batch_size=10, on_progress=progress.append)
    assert lengths[-1] >= 20
    assert progress == [10, 20, 30, 40]
    assert get_numbers(stream.range()) == [*range(40)]


def test_append_many_sends_nothing_for_empty_input():
    with tidelog.connect(f"127.0.0.1:{allocate_ports(1)[0]}") as client:
        assert client.stream("s").append_many([]) == []
        with pytest.raises(tidelog.UnavailableError, match="refused"):
            client.stream("s").append({"n": 1})


@pytest.mark.parametrize("invalid", [{}, {"n": None}, {"n": True}, "ab", ["ab"], {"n": "\ud800"}])
def test_append_many_does_not_send_batch_with_invalid_entry(stream, invalid):
    with pytest.raises(tidelog.BulkAppendError) as raised:
        stream.append_many([*generate_entries(7), invalid, {"n": 8}], batch_size=3)
    assert raised.value.confirmed == [entry.id for entry in stream.range()]
    assert (len(raised.value.confirmed), raised.value.uncertain) == (6, 0)
    assert isinstance(raised.value.__cause__, TypeError | ValueError)
    assert raised.value.__cause__.__notes__ == ["At entry 7 of the input."]


def test_append_many_reports_index_of_stale_id(stream):
    entries = [NewEntry({"n": n}, id=f"{n}-0") for n in (1, 2, 3, 5, 4, 6, 7)]
    with pytest.raises(tidelog.BulkAppendError, match="equal or smaller") as raised:
        stream.append_many(entries, batch_size=3)
    assert [entry_id.ms for entry_id in raised.value.confirmed] == [1, 2, 3, 5, 6]
    assert (raised.value.refused, stream.length()) == ([4], 5)


def test_append_round_trips_entry_of_maximum_size(stream):
    assert MAX_ENTRY_BYTES == limits.MAX_ENTRY_BYTES
    value = bytes(range(256)) * (MAX_ENTRY_BYTES // 256)
    stream.append_many([{"n": 0}, {"": value}, {"n": 2}])
    with pytest.raises(ValueError, match="may hold"):
        stream.append({"x": value})
    expected = [[(b"n", b"0")], [(b"", value)], [(b"n", b"2")]]
    assert [entry.fields for entry in stream.range()] == expected
    messages = stream.group("g", create=True).consume("c", limit=3)
    assert [message.fields for message in messages] == expected
    stream.delete()


def test_entry_json_decodes_dataclass_and_reports_errors(stream):
    stream.append_many(
        [
            Order("rope", 2),
            tidelog.as_json(None, trace="t1"),
            {"other": "x"},
            {"json": "{"},
            {"json": '{"item": 5, "count": 1}'},
            [("json", "1"), ("json", "2")],
        ]
    )
    order, null, missing, *invalid = stream.range()
    assert order.fields == [(b"json", b'{"item":"rope","count":2}')]
    assert (order.json(Order), order.json()) == (Order("rope", 2), {"item": "rope", "count": 2})
    assert (null.json(Order), null.text("trace")) == (None, "t1")
    with pytest.raises(tidelog.MissingJsonError):
        missing.json()
    for entry in invalid:
        with pytest.raises(tidelog.JsonError, match=f"entry {entry.id} of") as raised:
            entry.json(Order)
        assert type(raised.value) is tidelog.JsonError


def test_entry_json_decodes_pydantic_model(stream):
    model = pydantic.create_model("Model", count=(int, ...))
    stream.append_many([model(count=3), {"json": '{"count": "many"}'}])
    valid, invalid = stream.range()
    assert valid.json(model) == model(count=3)
    with pytest.raises(tidelog.JsonError):
        invalid.json(model)


def test_pipeline_mixes_reads_writes_and_errors(client, key):
    pipeline = client.pipeline()
    stream = pipeline.stream(key)
    added = stream.append({"n": 1})
    failed = stream.group("missing").pending_summary()
    stream.append({"n": 2})
    listed = stream.range(limit=5)
    with pytest.raises(RuntimeError):
        added.result()
    results = pipeline.execute(raise_errors=False)
    assert isinstance(results[1], tidelog.NotFoundError)
    assert [entry.id for entry in listed.result()] == [added.result(), results[2]]
    with pytest.raises(tidelog.NotFoundError, match="NOGROUP"):
        failed.result()

    stream.length()
    pipeline.stream(f"{key}-missing").info()
    with pytest.raises(tidelog.NotFoundError):
        pipeline.execute()
    assert pipeline.execute() == []


def test_pipeline_runs_nothing_if_operation_is_malformed(client, stream):
    pipeline = client.pipeline()
    pipeline.stream(stream.name).append({"n": 1})
    pipeline.stream(stream.name).append({"n": 2}, id="0-0")
    with pytest.raises(tidelog.CommandError, match="greater than 0-0"):
        pipeline.execute()
    stream.append({"n": 3})
    assert get_numbers(stream.range()) == [3]


def test_client_selects_database_and_reports_wrong_type(shared_cluster, stream):
    node = shared_cluster.nodes[1]
    node.connect_redis().set(stream.name, "text")
    with pytest.raises(tidelog.WrongTypeError):
        stream.append({"n": 1})
    with tidelog.connect(node.grpc_address, db=3) as other:
        other.stream(stream.name).append({"n": 1})
    assert node.connect_redis(db=3).xlen(stream.name) == 1


def test_client_is_thread_safe(stream):
    def append_entries(thread):
        return [stream.append({"n": thread}) for _ in range(20)]

    with ThreadPoolExecutor(6) as pool:
        ids = [
            entry_id for thread_ids in pool.map(append_entries, range(6)) for entry_id in thread_ids
        ]
    assert sorted(ids) == [entry.id for entry in stream.range()]


def test_client_replaces_expired_session(client, stream):
    stream.append({"n": 0})
    client._mode.engine.router.seed_shard.idle_sessions[0].session = bytes(16)
    stream.append({"n": 1})
    assert get_numbers(stream.range()) == [0, 1]


def test_client_close_ends_blocking_read(shared_cluster, client, stream):
    with ThreadPoolExecutor() as pool, shared_cluster.nodes[0].connect_redis() as redis_client:
        blocked_count = redis_client.info("clients")["blocked_clients"]
        with client:
            read = pool.submit(next, stream.tail())
            wait_until(lambda: redis_client.info("clients")["blocked_clients"] > blocked_count)
        assert isinstance(read.exception(), tidelog.ClosedError)


def test_client_close_ends_the_first_probe():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        client = tidelog.connect(f"127.0.0.1:{server.getsockname()[1]}")
        read = pool.submit(next, client.stream("s").tail())
        with server.accept()[0]:
            client.close()
            assert isinstance(read.exception(), tidelog.ClosedError)


def test_client_manages_policies_and_scheduled_entries(client, stream):
    retention = Policy(stream.name, max_length=2, max_age_ms=10**9, max_bytes=10**6)
    rules = Policy(
        stream.name,
        "g*",
        redeliver_ms=500,
        backoff_factor=1.5,
        backoff_max_ms=9000,
        max_deliveries=3,
        dead_letter_stream=f"dead-{stream.name}",
        consumer_ttl_ms=60_000,
    )
    assert stream.policy() is None
    client.set_policy(retention)
    client.set_policy(rules)
    assert (stream.policy(), stream.group("g1").policy()) == (retention, rules)
    assert {retention, rules} <= set(client.policies())
    assert (client.delete_policy(stream.name), client.delete_policy(stream.name)) == (True, False)
    assert client.delete_policy(stream.name, "g*")

    handles = [stream.schedule({"n": n}, delay_ms=10**8 - 10**6 * n) for n in range(3)]
    assert [entry.id for entry in stream.scheduled(page_size=2)] == handles[::-1]
    assert stream.unschedule(handles[:2]) == 2
    assert get_numbers(stream.scheduled()) == [2]
    stream.schedule({"n": 9}, delay_ms=10)
    assert get_numbers(stream.tail("beginning", limit=1)) == [9]
    assert stream.unschedule(handles) == 1


def test_status_lists_the_members(shared_cluster, client):
    wait_until(lambda: client.status().ready)  # It is False during an election.
    assert [member.endpoints["grpc"] for member in client.status().members] == [
        node.grpc_address for node in shared_cluster.nodes
    ]
