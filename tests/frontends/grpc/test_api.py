"""The gRPC API, through a plain generated client with gRPC's default limits."""

import queue
import struct

import grpc
import pytest
from google.rpc import error_details_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from grpc_status import rpc_status

from tests.support.cluster import wait_until
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import service_pb2 as service
from tidelog.v1 import streams_pb2 as streams
from tidelog.v1.entries_pb2 import EntryId, Field, PackedEntries
from tidelog.v1.service_pb2_grpc import StreamsStub
from tidelog_node.limits import MAX_ENTRY_BYTES, MAX_REQUEST_BYTES

StatusCode = grpc.StatusCode


@pytest.fixture
def channel(shared_cluster):
    with grpc.insecure_channel(shared_cluster.nodes[2].grpc_address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return StreamsStub(channel)


@pytest.fixture
def stream_name(key):
    return key.encode()


def build_entry(*pairs, **options):
    return streams.NewEntry(
        fields=[Field(name=name, value=value) for name, value in pairs], **options
    )


def build_append_request(stream_name, *values):
    return streams.AppendRequest(
        stream=stream_name, entries=[build_entry((b"n", value)) for value in values]
    )


def get_values(page):
    return [entry.fields[0].value for entry in page.entries]


def get_error_status(call):
    with pytest.raises(grpc.RpcError) as exc_info:
        call()
    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(exc_info.value).details[0].Unpack(info)
    assert exc_info.value.details().startswith(info.reason)
    return exc_info.value.code(), info.reason


def test_error_status_has_code_and_redis_error_kind(stub, stream_name, shared_cluster):
    create = groups.GroupPositionRequest(stream=stream_name, group=b"g")
    assert get_error_status(lambda: stub.CreateGroup(create)) == (StatusCode.NOT_FOUND, "ERR")
    stub.Append(build_append_request(stream_name, b"1"))
    stub.CreateGroup(create)
    assert get_error_status(lambda: stub.CreateGroup(create)) == (
        StatusCode.ALREADY_EXISTS,
        "BUSYGROUP",
    )
    long_name = groups.GroupRequest(stream=stream_name, group=b"\xff\n" * 50_000)
    assert get_error_status(lambda: list(stub.SummarizePending(long_name))) == (
        StatusCode.NOT_FOUND,
        "NOGROUP",
    )
    shared_cluster.nodes[0].connect_redis().set(stream_name, "text")
    wrong_type = get_error_status(
        lambda: stub.Append(build_append_request(stream_name, b"1", b"2"))
    )
    assert wrong_type == (StatusCode.FAILED_PRECONDITION, "WRONGTYPE")


def build_packed_entries(counts, sizes, data):
    return PackedEntries(
        field_counts=struct.pack(f"<{len(counts)}I", *counts),
        sizes=struct.pack(f"<{len(sizes)}I", *sizes),
        data=data,
    )


@pytest.mark.parametrize(
    "request_fields",
    [
        {"entries": [build_entry((b"a", b"b")), build_entry()]},
        {"entries": [build_entry((b"a", b"b"), idempotency_key=b"k")], "idempotency_ttl_ms": 2**62},
        {"entries": [build_entry((b"a", b"b"))], "trim": streams.Trim()},
        {"entries": [build_entry((b"a", b"b"))], "trim": streams.Trim(max_length=2**64 - 1)},
        {"entries": [build_entry((b"a", b"b"))], "trim": streams.Trim(max_length=1, references=7)},
        {
            "entries": [build_entry((b"a", b"b"))],
            "packed": build_packed_entries([1], [1, 1], b"ab"),
        },
        {"packed": build_packed_entries([1, 0], [1, 1], b"ab")},
        {"packed": build_packed_entries([2**32 - 1], [1, 1], b"ab")},
        {"packed": build_packed_entries([1], [1, 2**32 - 1], b"ab")},
        {"packed": build_packed_entries([1], [1, 1, 0], b"ab")},
        {"packed": build_packed_entries([1], [1, 1], b"abc")},
        {"packed": PackedEntries(field_counts=b"\x01")},
    ],
)
def test_append_stores_nothing_if_malformed(stub, stream_name, request_fields):
    request = streams.AppendRequest(stream=stream_name, **request_fields)
    assert get_error_status(lambda: stub.Append(request)) == (StatusCode.INVALID_ARGUMENT, "ERR")
    assert stub.Length(streams.StreamRequest(stream=stream_name)).count == 0


def test_grpc_rejects_malformed_calls_with_invalid_argument(stub, channel, stream_name):
    length = streams.StreamRequest(stream=stream_name)
    for call in [
        lambda: channel.unary_unary("/tidelog.v1.Streams/Length")(b"\xff\xff"),
        lambda: stub.Length(length, metadata=[("tidelog-database", "16")]),
        lambda: stub.Ack(groups.AckRequest(stream=stream_name, packed_ids=b"short")),
        lambda: list(stub.Read(streams.ReadRequest())),
        lambda: list(stub.Batch(service.BatchRequest(operations=[service.Operation()]))),
        lambda: list(stub.Consume(iter([groups.ConsumeRequest(credit=1)]))),
        lambda: list(stub.Consume(iter([]))),
    ]:
        assert get_error_status(call) == (StatusCode.INVALID_ARGUMENT, "ERR")


def test_append_rejects_requests_over_size_limits(stub, stream_name):
    oversized_value = bytes(MAX_ENTRY_BYTES)
    for request in [
        build_append_request(stream_name, oversized_value),
        streams.AppendRequest(
            stream=stream_name,
            packed=build_packed_entries([1], [1, len(oversized_value)], b"n" + oversized_value),
        ),
    ]:
        assert get_error_status(lambda r=request: stub.Append(r)) == (
            StatusCode.INVALID_ARGUMENT,
            "ERR",
        )
    with pytest.raises(grpc.RpcError):
        stub.Append(build_append_request(stream_name, bytes(MAX_REQUEST_BYTES)))
    assert stub.Length(streams.StreamRequest(stream=stream_name)).count == 0


def test_range_splits_large_results_to_fit_default_message_limit(stub, stream_name):
    largest = [(b"n" * 3_000_000, b"v" * 2_000_000), (b"", b""), (b"", b"")]
    largest.append((b"x", b"y" * (MAX_ENTRY_BYTES - 5_000_001)))
    written_entries = [[(b"n", b"%d" % index * 20_000)] for index in range(150)] + [
        largest,
        [(b"n", b"last")],
    ]
    stub.Append(
        streams.AppendRequest(
            stream=stream_name, entries=[build_entry(*pairs) for pairs in written_entries]
        )
    )
    read_entries, is_unfinished = [], False
    for page in stub.Range(streams.RangeRequest(stream=stream_name)):
        for entry in page.entries:
            if not is_unfinished:
                read_entries.append([])
            for field in entry.fields:
                previous_field = read_entries[-1].pop() if field.continuation else (b"", b"")
                read_entries[-1].append(
                    (previous_field[0] + field.name, previous_field[1] + field.value)
                )
        is_unfinished = page.unfinished
    assert read_entries == written_entries
    operation = service.Operation(range=streams.RangeRequest(stream=stream_name, packed=True))
    responses = stub.Batch(service.BatchRequest(operations=[operation]))
    data = b"".join(
        result.range.packed.data for response in responses for result in response.results
    )
    assert data == b"".join(
        element for pairs in written_entries for pair in pairs for element in pair
    )
    stub.DeleteStreams(streams.DeleteStreamsRequest(streams=[stream_name]))


def test_append_stream_stops_at_first_failure(stub, stream_name):
    stale_request = streams.AppendRequest(
        stream=stream_name, entries=[build_entry((b"n", b"x"), id=EntryId(ms=1))]
    )
    call = stub.AppendStream(
        iter(
            [
                build_append_request(stream_name, b"1", b"2"),
                stale_request,
                build_append_request(stream_name, b"3"),
            ]
        )
    )
    assert sum(run.count for run in next(call).ids) == 2
    assert get_error_status(lambda: next(call)) == (StatusCode.INVALID_ARGUMENT, "ERR")
    assert stub.Length(streams.StreamRequest(stream=stream_name)).count == 2


@pytest.mark.parametrize(
    ("position", "expected"), [({}, b"012"), ({"last": True}, b"12"), ({"only_new": True}, b"2")]
)
def test_tail_starts_at_requested_position(stub, stream_name, position, expected):
    stub.Append(build_append_request(stream_name, b"0", b"1"))
    call = stub.Tail(streams.TailRequest(position=streams.Position(stream=stream_name, **position)))
    assert get_values(next(call)) == []
    stub.Append(build_append_request(stream_name, b"2"))
    received = b""
    while not received.endswith(b"2"):
        received += b"".join(get_values(next(call)))
    call.cancel()
    assert received == expected


def test_read_group_consumes_nothing_after_deadline(stub, stream_name, shared_cluster):
    stub.CreateGroup(
        groups.GroupPositionRequest(stream=stream_name, group=b"g", create_stream=True)
    )
    source = groups.GroupSource(stream=stream_name)
    read = groups.ReadGroupRequest(group=b"g", consumer=b"gone", streams=[source], block_ms=0)
    with pytest.raises(grpc.RpcError) as exc_info:
        list(stub.ReadGroup(read, timeout=0.2))
    assert exc_info.value.code() == StatusCode.DEADLINE_EXCEEDED
    # If its commit is slow, the read has not blocked yet. This reply follows that commit.
    stub.Length(streams.StreamRequest(stream=stream_name))
    redis = shared_cluster.nodes[2].connect_redis()
    wait_until(lambda: redis.info("clients")["blocked_clients"] == 0)
    stub.Append(build_append_request(stream_name, b"1"))
    assert redis.xinfo_groups(stream_name)[0]["lag"] == 1


def test_consume_sends_no_more_than_its_credit(stub, stream_name, shared_cluster):
    stub.Append(build_append_request(stream_name, *(b"%d" % index for index in range(9))))
    stub.CreateGroup(groups.GroupPositionRequest(stream=stream_name, group=b"g"))
    request_queue = queue.SimpleQueue()
    call = stub.Consume(iter(request_queue.get, None))
    start = groups.ConsumeRequest.Start(stream=stream_name, group=b"g", consumer=b"c")
    request_queue.put(groups.ConsumeRequest(start=start, credit=3))
    page = next(call).page
    assert get_values(page) == [b"0", b"1", b"2"]
    first, second, third = (entry.id for entry in page.entries)
    request_queue.put(groups.ConsumeRequest(ack={"ids": [first]}, nack={"ids": [second]}))
    assert next(call) == groups.ConsumeResponse(settled=1)
    request_queue.put(groups.ConsumeRequest(credit=1))
    assert get_values(next(call).page) == [b"3"]
    request_queue.put(groups.ConsumeRequest(ack={"ids": [third]}))
    request_queue.put(None)
    assert list(call) == [groups.ConsumeResponse(settled=2)]
    pending = shared_cluster.nodes[0].connect_redis().xpending_range(stream_name, "g", "-", "+", 9)
    assert [row["consumer"] for row in pending] == [b"", b"c"]


def test_consume_reports_each_empty_read(stub, stream_name):
    stub.Append(build_append_request(stream_name, b"0"))
    stub.CreateGroup(groups.GroupPositionRequest(stream=stream_name, group=b"g"))
    request_queue, empty_report = queue.SimpleQueue(), groups.ConsumeResponse(empty=True)
    call = stub.Consume(iter(request_queue.get, None), timeout=60)
    start = groups.ConsumeRequest.Start(
        stream=stream_name, group=b"g", consumer=b"c", report_empty=True
    )
    request_queue.put(groups.ConsumeRequest(start=start, credit=2))
    assert get_values(next(call).page) == [b"0"]
    assert next(call) == empty_report
    request_queue.put(groups.ConsumeRequest(repeat_read=True))
    assert next(call) == empty_report
    stub.Append(build_append_request(stream_name, b"1"))
    assert get_values(next(call).page) == [b"1"]
    # The credit is spent, so there is no further read to report.
    request_queue.put(None)
    assert list(call) == []


def test_batch_with_once_executes_once_across_nodes(stub, stream_name, shared_cluster):
    session = stub.OpenSession(service.OpenSessionRequest())

    def build_batch(sequence):
        once = service.Once(session=session.id, sequence=sequence)
        operations = [service.Operation(append=build_append_request(stream_name, b"1", b"2"))]
        return service.BatchRequest(operations=operations, once=once)

    first = list(stub.Batch(build_batch(1)))
    with grpc.insecure_channel(shared_cluster.nodes[0].grpc_address) as other:
        assert list(StreamsStub(other).Batch(build_batch(1))) == first
    assert get_error_status(lambda: list(stub.Batch(build_batch(3)))) == (
        StatusCode.ABORTED,
        "OUTOFORDER",
    )
    stub.CloseSession(session)
    assert get_error_status(lambda: list(stub.Batch(build_batch(2)))) == (
        StatusCode.FAILED_PRECONDITION,
        "NOSESSION",
    )
    assert stub.Length(streams.StreamRequest(stream=stream_name)).count == 2


def test_batch_returns_result_per_operation_and_does_not_block(stub, stream_name):
    end_position = streams.Position(stream=stream_name, only_new=True)
    operations = [
        service.Operation(append=build_append_request(stream_name, b"1", b"2", b"3")),
        service.Operation(read=streams.ReadRequest(streams=[end_position], block_ms=0)),
        service.Operation(list_consumers=groups.GroupRequest(stream=stream_name, group=b"g")),
        service.Operation(length=streams.StreamRequest(stream=stream_name)),
    ]
    (response,) = stub.Batch(service.BatchRequest(operations=operations))
    appended, failed, length = response.results
    assert [result.index for result in response.results] == [0, 2, 3]
    assert [run.count for run in appended.append.ids] == [3]
    assert (failed.error.kind, length.length.count) == ("NOGROUP", 3)


def test_health_and_reflection_describe_services(channel):
    health = health_pb2_grpc.HealthStub(channel)
    request = health_pb2.HealthCheckRequest(service="tidelog.v1.Streams")
    assert health.Check(request).status == health_pb2.HealthCheckResponse.SERVING
    assert next(health.Watch(request)).status == health_pb2.HealthCheckResponse.SERVING
    reflection = ProtoReflectionDescriptorDatabase(channel)
    assert {"tidelog.v1.Streams", "tidelog.v1.Admin"} < set(reflection.get_services())
    assert reflection.FindFileContainingSymbol("tidelog.v1.Page").name.endswith("entries.proto")
    method = reflection.FindFileContainingSymbol("tidelog.v1.Streams.Tail")
    assert method.name.endswith("service.proto")
