"""The node's side of the framed protocol, driven through plain sockets."""

import asyncio
import base64
import socket
from contextlib import ExitStack, suppress
from unittest.mock import Mock

import grpc
import pytest

import tidelog
from tests.support.cluster import Cluster, wait_until
from tests.support.memory_growth import assert_memory_growth_below
from tidelog.v1 import streams_pb2 as streams
from tidelog.v1.framed_pb2 import CallHeader, CallStatus
from tidelog.v1.framing import (
    CALL_FRAME,
    END_FRAME,
    FRAME_HEADER,
    HEARTBEAT_FRAME,
    MESSAGE_FRAME,
    PREFACE,
    encode_frame,
)
from tidelog.v1.groups_pb2 import ConsumeRequest
from tidelog_node.frontends.grpc.connections import ConnectionRegistry
from tidelog_node.frontends.grpc.framed_connection import FramedConnection
from tidelog_node.limits import MAX_REQUEST_BYTES, MIB

PASSWORD = "password"
METADATA = {"authorization": "Basic " + base64.b64encode(f":{PASSWORD}".encode()).decode()}
OK = grpc.StatusCode.OK.value[0]
LENGTH_REQUEST = streams.StreamRequest(stream=b"s")
BLOCKING_READ = streams.ReadRequest(streams=[{"stream": b"s", "only_new": True}], block_ms=0)


def start_node(path, *options):
    return Cluster(path, size=1, options=options, env={"TIDELOG_PASSWORD": PASSWORD})


@pytest.fixture
def node(tmp_path):
    with start_node(tmp_path) as cluster:
        assert cluster.nodes[0].connect_redis().ping()
        yield cluster.nodes[0]


def encode_call(method, request=None, metadata=METADATA):
    header = CallHeader(method=method, metadata=metadata)
    frames = encode_frame(CALL_FRAME, header.SerializeToString())
    if request is not None:
        frames += encode_frame(MESSAGE_FRAME, request.SerializeToString())
    return frames


class Connection:
    def __init__(self, node, preface=PREFACE):
        self.socket = socket.create_connection((node.host, node.grpc_port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.send = self.socket.sendall
        self._reader = self.socket.makefile("rb")
        self.send(preface)

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self._reader.close()
        self.socket.close()

    def read_frame(self):
        frame_type, length = FRAME_HEADER.unpack(self._reader.read(FRAME_HEADER.size))
        return frame_type, self._reader.read(length)

    def read_call(self):
        """Return the call's status and its encoded responses."""
        messages = []
        while (frame := self.read_frame())[0] != END_FRAME:
            if frame[0] == MESSAGE_FRAME:
                messages.append(frame[1])
        return CallStatus.FromString(frame[1]), messages

    def get_length(self):
        self.send(encode_call("Streams/Length", LENGTH_REQUEST))
        return decode_length(*self.read_call())

    def wait_until_closed(self):
        with suppress(ConnectionResetError):
            self._reader.read()


def decode_length(status, messages):
    assert (status.code, len(messages)) == (OK, 1)
    return streams.CountResponse.FromString(messages[0]).count


def get_blocked_count(node):
    return node.connect_redis().info("clients")["blocked_clients"]


def test_calls_run_in_order_however_input_is_split(node):
    append = streams.AppendRequest(stream=b"s", entries=[{"fields": [{"name": b"f"}]}])
    calls = (
        encode_call("Streams/Append", append)
        + encode_frame(HEARTBEAT_FRAME)
        + encode_call("Streams/AppendStream", append)
        + encode_frame(MESSAGE_FRAME, append.SerializeToString())
        + encode_frame(END_FRAME)
        + encode_call("Streams/Length", LENGTH_REQUEST)
    )
    data = PREFACE + calls
    for run_count, chunk_bytes in enumerate([1, 7, len(data)], start=1):
        with Connection(node, preface=b"") as connection:
            for offset in range(0, len(data), chunk_bytes):
                connection.send(data[offset : offset + chunk_bytes])
            assert [len(connection.read_call()[1]) for _ in range(2)] == [1, 2]
            assert decode_length(*connection.read_call()) == 3 * run_count


def test_rejected_calls_buffer_no_request_and_keep_the_connection(node):
    def send_large_call(method, metadata, mib_count):
        connection.send(encode_call(method, metadata=metadata))
        connection.send(FRAME_HEADER.pack(MESSAGE_FRAME, mib_count * MIB))
        for _ in range(mib_count):
            connection.send(bytes(MIB))
        status, _ = connection.read_call()
        return next(code.name for code in grpc.StatusCode if code.value[0] == status.code)

    with Connection(node) as connection, assert_memory_growth_below(node, 32 * MIB):
        assert send_large_call("Streams/Append", {}, 60) == "UNAUTHENTICATED"
        assert send_large_call("Streams/Missing", METADATA, 60) == "UNIMPLEMENTED"
        oversized_count = MAX_REQUEST_BYTES // MIB + 1
        assert send_large_call("Streams/Append", METADATA, oversized_count) == "RESOURCE_EXHAUSTED"
        assert connection.get_length() == 0
        # A login does not extend to the connection's later calls.
        assert send_large_call("Streams/Append", {}, 1) == "UNAUTHENTICATED"
        assert send_large_call("Streams/Append", METADATA, 1) == "INVALID_ARGUMENT"


def test_invalid_frame_closes_the_connection(node):
    for frame_type, length in [(9, 0), (CALL_FRAME, MIB), (END_FRAME, 1), (HEARTBEAT_FRAME, 1)]:
        with Connection(node) as connection:
            assert connection.get_length() == 0
            connection.send(FRAME_HEADER.pack(frame_type, length))
            connection.wait_until_closed()
    node.wait_for_log("it sent a frame of type 9")
    assert "Traceback" not in node.read_log()


def test_stalled_readers_are_evicted_without_blocking_other_readers(node):
    for _ in range(16):
        node.connect_redis().xadd("s", {"f": bytes(MIB - 1000)})
    with ExitStack() as stack, assert_memory_growth_below(node, 400 * MIB):
        for _ in range(60):
            connection = stack.enter_context(Connection(node))
            connection.send(encode_call("Streams/Range", streams.RangeRequest(stream=b"s")))
        wait_until(lambda: "stalled while other calls waited" in node.read_log())
        with tidelog.connect(node.grpc_address, password=PASSWORD, timeout=60) as client:
            assert len(list(client.stream("s").range())) == 16


def test_stalled_writer_is_evicted_for_a_waiting_request(node):
    entries = [{"fields": [{"name": b"f", "value": bytes(10 * MIB)}]}] * 4
    with Connection(node) as stalled, Connection(node) as waiting:
        stalled.send(encode_call("Streams/Append") + FRAME_HEADER.pack(MESSAGE_FRAME, 60 * MIB))
        # This exceeds the socket buffers, so it completes only once the memory is reserved.
        stalled.send(bytes(30 * MIB))
        waiting.send(
            encode_call("Streams/Append", streams.AppendRequest(stream=b"s", entries=entries))
        )
        assert waiting.read_call()[0].code == OK
        stalled.wait_until_closed()
        assert waiting.get_length() == 4


def test_blocked_read_ends_unless_its_client_answers_heartbeats(node):
    with Connection(node) as answering, Connection(node) as silent:
        with Connection(node) as closing:
            for count, connection in enumerate([answering, silent, closing], start=1):
                connection.send(encode_call("Streams/Read", BLOCKING_READ))
                wait_until(lambda count=count: get_blocked_count(node) == count)
        wait_until(lambda: get_blocked_count(node) < 3)
        while get_blocked_count(node) > 1:
            assert answering.read_frame() == (HEARTBEAT_FRAME, b"")
            answering.send(encode_frame(HEARTBEAT_FRAME))
        silent.wait_until_closed()
        node.connect_redis().xadd("s", {"f": "v"})
        status, messages = answering.read_call()
        assert (status.code, len(messages)) == (OK, 1)


def test_disconnected_consumer_ends_without_an_error(node):
    node.connect_redis().xgroup_create("s", "g", mkstream=True)
    request = ConsumeRequest(start={"stream": b"s", "group": b"g", "consumer": b"c"}, credit=1)
    with Connection(node) as connection:
        connection.send(encode_call("Streams/Consume", request))
        wait_until(lambda: get_blocked_count(node))
    wait_until(lambda: not get_blocked_count(node))
    assert node.stop() == 0
    assert "failed unexpectedly" not in node.read_log()


def test_long_response_lets_the_event_loop_run_between_messages():
    async def write_messages():
        connection = FramedConnection(ConnectionRegistry(1), None)
        transport = Mock(**{"get_extra_info.return_value": None, "is_closing.return_value": False})
        connection.connection_made(transport)
        for message in [bytes(MIB), b"", b""]:
            has_run = asyncio.Event()
            asyncio.get_running_loop().call_soon(has_run.set)
            await connection.write(message)
            assert has_run.is_set()

    asyncio.run(write_messages())


def test_shutdown_ends_blocked_calls_with_a_status_and_closes_idle_connections(node):
    with Connection(node) as idle, Connection(node) as blocked:
        assert idle.get_length() == 0
        blocked.send(encode_call("Streams/Read", BLOCKING_READ))
        wait_until(lambda: get_blocked_count(node))
        assert node.stop() == 0
        assert blocked.read_call()[0].message.startswith("NOQUORUM")
        idle.wait_until_closed()
    assert "Traceback" not in node.read_log()


def test_framed_connections_yield_to_grpc_near_the_connection_limit(tmp_path):
    with start_node(tmp_path, "--max-clients", "8") as cluster, ExitStack() as stack:
        (node,) = cluster.nodes
        idle_connections = [stack.enter_context(Connection(node)) for _ in range(3)]
        assert [connection.get_length() for connection in idle_connections] == [0] * 3

        def connect_client():
            client = tidelog.connect(node.grpc_address, password=PASSWORD, timeout=60)
            assert stack.enter_context(client).status().ready
            return client

        clients = [connect_client() for _ in range(5)]
        for connection in idle_connections:
            connection.wait_until_closed()
        clients += [connect_client() for _ in range(3)]
        assert [client.stream("s").length() for client in clients] == [0] * 8
