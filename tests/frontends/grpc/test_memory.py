"""The gRPC memory budgets bound a node's resident memory, and do not evict healthy clients."""

import asyncio
import base64
import hashlib
import random
import struct
import threading
import time
from collections import Counter
from contextlib import ExitStack
from unittest.mock import Mock

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tidelog
from tests.support.cluster import Cluster, wait_until
from tests.support.memory_growth import assert_memory_growth_below
from tidelog.v1 import streams_pb2 as streams
from tidelog.v1.service_pb2_grpc import StreamsStub
from tidelog_node.frontends.grpc import memory
from tidelog_node.frontends.grpc.inbound import InboundStream, MessageHeader
from tidelog_node.limits import MIB

PASSWORD = "password"
AUTH_METADATA = [("authorization", "Basic " + base64.b64encode(f":{PASSWORD}".encode()).decode())]
LENGTH_METHOD = "/tidelog.v1.Streams/Length"
REFLECTION_METHOD = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
StatusCode = grpc.StatusCode


@pytest.fixture
def node(tmp_path):
    with Cluster(tmp_path, size=1, env={"TIDELOG_PASSWORD": PASSWORD}) as cluster:
        assert cluster.nodes[0].connect_redis().ping()
        yield cluster.nodes[0]


def open_channel(stack, node):
    """Open a separate connection whose receive window stays small."""
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.http2.bdp_probe", 0)]
    return stack.enter_context(grpc.insecure_channel(node.grpc_address, options))


def encode_unknown_field(byte_count):
    """Return a valid message of any type: only field 2000, which holds `byte_count` bytes."""
    length = bytes(byte_count >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)) + b"\0"
    return b"\x82\x7d" + length + bytes(byte_count)


def test_grpc_does_not_read_large_unauthenticated_requests(node):
    request = encode_unknown_field(60 * MIB)
    expected_codes = {
        "/grpc.health.v1.Health/Check": StatusCode.RESOURCE_EXHAUSTED,
        "/grpc.health.v1.Health/Watch": StatusCode.RESOURCE_EXHAUSTED,
        REFLECTION_METHOD: StatusCode.RESOURCE_EXHAUSTED,
        "/tidelog.v1.Streams/Append": StatusCode.UNAUTHENTICATED,
        "/no.such.Service/Method": StatusCode.UNIMPLEMENTED,
    }
    with ExitStack() as stack, assert_memory_growth_below(node, 32 * MIB):
        for method, code in expected_codes.items():
            call = open_channel(stack, node).unary_unary(method)
            futures = [call.future(request) for _ in range(3)]
            futures.append(call.future(request, compression=grpc.Compression.Gzip))
            assert [future.code() for future in futures] == [code] * 4
        health = health_pb2_grpc.HealthStub(open_channel(stack, node))
        response = health.Check(health_pb2.HealthCheckRequest(), compression=grpc.Compression.Gzip)
        assert response.status == response.SERVING


def test_grpc_limits_unauthenticated_open_calls(node):
    with ExitStack() as stack, assert_memory_growth_below(node, 64 * MIB):
        channels = [open_channel(stack, node) for _ in range(40)]
        method = "/grpc.health.v1.Health/Watch"
        calls = [channel.unary_stream(method)(b"") for channel in channels for _ in range(100)]
        wait_until(lambda: "too many open calls" in node.read_log())
        # The login waits behind the calls that remain, for as long as the node needs for them.
        with tidelog.connect(node.grpc_address, password=PASSWORD, timeout=60) as client:
            assert client.stream("s").append({"f": "v"})
        for call in calls:
            call.cancel()


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_memory_budget_is_shared_by_large_authenticated_requests(node, compression):
    request = encode_unknown_field(34 * MIB)
    with ExitStack() as stack, assert_memory_growth_below(node, 300 * MIB):
        call = open_channel(stack, node).unary_unary(LENGTH_METHOD)
        futures = [
            call.future(request, metadata=AUTH_METADATA, compression=compression) for _ in range(10)
        ]
        assert [future.code() for future in futures] == [StatusCode.OK] * 10


def test_grpc_limits_stalled_readers_without_blocking_other_readers(node):
    for _ in range(4):
        node.connect_redis().xadd("s", {"f": bytes(MIB - 1000)})
    request = streams.RangeRequest(stream=b"s")
    with ExitStack() as stack, assert_memory_growth_below(node, 400 * MIB):
        stubs = [StreamsStub(open_channel(stack, node)) for _ in range(20)]
        calls = [stub.Range(request, metadata=AUTH_METADATA) for stub in stubs for _ in range(10)]
        wait_until(lambda: "stalled while other calls waited" in node.read_log())
        with tidelog.connect(node.grpc_address, password=PASSWORD, timeout=60) as client:
            assert len(list(client.stream("s").range())) == 4
        for call in calls:
            call.cancel()


def test_tail_sends_large_entry_to_many_readers_in_bounded_memory(node):
    request = streams.TailRequest(position=streams.Position(stream=b"s"))
    with ExitStack() as stack, assert_memory_growth_below(node, 400 * MIB):
        stub = StreamsStub(stack.enter_context(grpc.insecure_channel(node.grpc_address)))
        calls = [stub.Tail(request, metadata=AUTH_METADATA) for _ in range(200)]
        sizes = []

        def read_entry(call):
            next(call)
            sizes.append(len(next(call).entries[0].fields[0].value))

        readers = [threading.Thread(target=read_entry, args=[call]) for call in calls]
        for reader in readers:
            reader.start()
        wait_until(lambda: node.connect_redis().info("clients")["blocked_clients"] == len(calls))
        node.connect_redis().xadd("s", {"f": bytes(MIB - 1000)})
        for reader in readers:
            reader.join()
        assert sizes == [MIB - 1000] * len(calls)


def test_inbound_stream_finds_headers_however_data_is_split():
    generator = random.Random(1)
    headers = [MessageHeader(index % 2 == 1, generator.randrange(20)) for index in range(500)]
    data = b"".join(struct.pack(">?I", *header) + b"\xff" * header.wire_bytes for header in headers)
    changes = []
    stream = InboundStream(changes.append)
    start = 0
    while start < len(data):
        stop = min(len(data), start + generator.randrange(30))
        stream.feed(data, start, stop)
        start = stop
    stream.end()

    async def read_headers():
        received_headers = []
        while header := await stream.wait_for_message():
            stream.mark_requested(header)
            received_headers.append(header)
        return received_headers

    assert asyncio.run(read_headers()) == headers
    assert sum(changes) == 0


def contend_for_request_budget(stack, node):
    """Wait past the stall timeout, then send requests that do not fit in the budget together."""
    time.sleep(2.2)
    call = open_channel(stack, node).unary_unary(LENGTH_METHOD)
    request = encode_unknown_field(50 * MIB)
    futures = [call.future(request, metadata=AUTH_METADATA, timeout=60) for _ in range(2)]
    assert {future.code() for future in futures} == {StatusCode.OK}


def test_memory_budget_keeps_blocked_reads_under_contention(node):
    key = b"tenant:" + b"0" * 64
    tail_request = streams.TailRequest(position={"stream": key})
    keys = [key, *(b"tenant:%064d" % index for index in range(1, 500))]
    read_request = streams.ReadRequest(streams=[{"stream": key} for key in keys], block_ms=0)
    options = {"metadata": AUTH_METADATA, "timeout": 60}
    with ExitStack() as stack:
        tail_stub, read_stub = (StreamsStub(open_channel(stack, node)) for _ in range(2))
        tail = tail_stub.Tail(tail_request, compression=grpc.Compression.Gzip, **options)
        next(tail)
        read = read_stub.Read(read_request, **options)
        wait_until(lambda: node.connect_redis().info("clients")["blocked_clients"] == 2)
        contend_for_request_budget(stack, node)
        node.connect_redis().xadd(key, {"f": "v"})
        assert [next(call).stream for call in (tail, read)] == [key, key]


def test_memory_budget_evicts_oversized_blocked_read_under_contention(node):
    request = streams.ReadRequest(streams=[{"stream": b"s"}], block_ms=0).SerializeToString()
    with ExitStack() as stack:
        method = open_channel(stack, node).unary_stream("/tidelog.v1.Streams/Read")
        read = method(request + encode_unknown_field(50 * MIB), metadata=AUTH_METADATA, timeout=60)
        wait_until(lambda: node.connect_redis().info("clients")["blocked_clients"] == 1)
        contend_for_request_budget(stack, node)
        assert read.code() == StatusCode.UNAVAILABLE


def test_grpc_closes_no_connection_during_concurrent_first_logins(node):
    # The node has not verified this password yet, as after a restart, so it computes a slow hash.
    password_rule = "#" + hashlib.sha256(b"pw").hexdigest()
    node.connect_redis().execute_command("ACL SETUSER app on ~* +@all", password_rule)
    metadata = [("authorization", "Basic " + base64.b64encode(b"app:pw").decode())]
    request = encode_unknown_field(64 * 1024)
    with ExitStack() as stack:
        calls = [open_channel(stack, node).unary_unary(LENGTH_METHOD) for _ in range(40)]
        futures = [call.future(request, metadata=metadata) for call in calls for _ in range(16)]
        assert Counter(future.code() for future in futures) == {StatusCode.OK: len(futures)}


def test_reservation_timeout_starts_when_memory_is_granted(monkeypatch):
    """One task of a Consume call is already waiting when another receives a large ack."""
    monkeypatch.setattr(memory, "_STALL_TIMEOUT_SECONDS", 0.1)
    connection = Mock()

    async def run_scenario():
        budget = memory.ReservationBudget(10_000)
        reservation = memory.Reservation(connection)
        with reservation:
            await asyncio.sleep(0.15)
            await budget.acquire(reservation, 5000)
            waiter = asyncio.create_task(budget.acquire(memory.Reservation(Mock()), 8000))
            await asyncio.sleep(0)
            budget.resize(reservation, 0)
            await waiter

    asyncio.run(run_scenario())
    connection.evict_stalled.assert_not_called()


@pytest.mark.parametrize(("seconds", "expected_evictions"), [(2.4, ""), (2.6, "a"), (4.1, "ab")])
def test_stall_timeout_covers_all_messages_of_a_connection(
    monkeypatch, seconds, expected_evictions
):
    monkeypatch.setattr(memory, "time", clock := Mock())
    clock.monotonic.return_value = 0.0
    connections = {"a": Mock(), "b": Mock()}

    async def run_scenario(stack):
        budget = memory.ReservationBudget(10 * MIB)
        for name in "abbbb":
            await budget.acquire(reservation := memory.Reservation(connections[name]), 2 * MIB)
            stack.enter_context(reservation)
        clock.monotonic.return_value = seconds
        waiter = asyncio.create_task(budget.acquire(memory.Reservation(Mock()), MIB))
        await asyncio.sleep(0)
        waiter.cancel()

    with ExitStack() as stack:
        asyncio.run(run_scenario(stack))
    evicted_names = [name for name in connections if connections[name].evict_stalled.called]
    assert evicted_names == list(expected_evictions)
