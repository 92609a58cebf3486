"""A node's memory stays bounded, whatever its clients send or leave unread."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.support.cluster import Cluster, wait_until
from tests.support.resp_client import RespClient
from tidelog_node.limits import MIB

VALUE = bytes(MIB)
# Several times the size of the caches.
ENTRY_COUNT = 150


class MemoryMonitor:
    """Samples the growth of a node's resident memory, excluding memory-mapped files."""

    def __init__(self, node):
        self._process = psutil.Process(node.process.pid)
        self._baseline_mib = self._get_resident_mib()
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._sample_memory)
        self.peak_mib = 0

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exc_info):
        self._stop.set()
        self._thread.join()

    def get_growth_mib(self):
        return self._get_resident_mib() - self._baseline_mib

    def _get_resident_mib(self):
        memory = self._process.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) // MIB

    def _sample_memory(self):
        while not self._stop.wait(0.01):
            # Memory that an earlier test freed may be returned to the system only now.
            self._baseline_mib = min(self._baseline_mib, self._get_resident_mib())
            self.peak_mib = max(self.peak_mib, self.get_growth_mib())


@pytest.fixture(scope="module")
def loaded_node(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("memory"), size=1) as cluster:
        [node] = cluster.nodes
        client = node.connect_redis()
        for index in range(1, ENTRY_COUNT + 1):
            client.xadd("large", {"f": VALUE}, id=f"{index}-0")
            client.set(f"string:{index}", VALUE)
        yield node


@pytest.fixture
def node(loaded_node):
    yield loaded_node
    # The budget must release all memory that it accounted to the test's connections.
    wait_until(lambda: get_info(loaded_node, "mem_clients_normal") < 1024)


def get_info(node, field):
    with node.connect_redis() as client:
        return client.info()[field]


def get_indexes(count, offset=0):
    return [1 + (offset + step) % ENTRY_COUNT for step in range(count)]


def connect_clients(stack, node, count):
    return [stack.enter_context(RespClient(node.resp_port)) for _ in range(count)]


def wait_for_stalled_clients(node, count):
    client = node.connect_redis()
    wait_until(lambda: sum(row["events"] == "rw" for row in client.client_list()) == count)


def send_in_parallel(stack, node, data, count):
    """Each socket sends `data` and stays open, unless the node closes it."""

    def send_data(client):
        with suppress(OSError):
            client.sendall(data)

    address = (node.host, node.resp_port)
    pool = stack.enter_context(ThreadPoolExecutor(count))
    for _ in range(count):
        client = stack.enter_context(socket.create_connection(address, timeout=60))
        stack.callback(shut_down_socket, client)
        pool.submit(send_data, client)


def shut_down_socket(client):
    with suppress(OSError):
        client.shutdown(socket.SHUT_RDWR)


def test_xrange_pipelines_are_bounded_and_memory_is_returned(node):
    commands = [f"xrange large {index} {index}" for index in get_indexes(600)]
    with MemoryMonitor(node) as memory:
        with ExitStack() as stack:
            clients = connect_clients(stack, node, 3)
            for client in clients:
                client.send(*commands)
            wait_for_stalled_clients(node, 3)
            for index in get_indexes(ENTRY_COUNT):
                assert clients[0].read() == [[b"%d-0" % index, [b"f", VALUE]]]
        assert memory.peak_mib < 120
        wait_until(lambda: memory.get_growth_mib() < 40)


def test_get_pipeline_of_distinct_large_strings_is_bounded(node):
    with MemoryMonitor(node) as memory, RespClient(node.resp_port) as client:
        # Small replies to an earlier pipeline must not widen the window for this one.
        client.send(*["get missing"] * 100)
        assert [client.read() for _ in range(100)] == ["$-1"] * 100
        client.send(*[f"get string:{index}" for index in get_indexes(300)])
        wait_for_stalled_clients(node, 1)
        assert all(client.read() == VALUE for _ in range(300))
    assert memory.peak_mib < 150


@pytest.mark.parametrize("kind", ["xread", "xreadgroup", "subscribe"])
def test_fan_out_shares_one_copy(node, kind):
    control = node.connect_redis()
    with ExitStack() as stack:
        clients = connect_clients(stack, node, 200)
        for index, client in enumerate(clients):
            if kind == "subscribe":
                client.call(f"subscribe {kind}")
            elif kind == "xread":
                client.send(f"xread block 0 streams {kind} $")
            else:
                control.xgroup_create(kind, f"g{index}", mkstream=True)
                client.send(f"xreadgroup group g{index} c block 0 streams {kind} >")
        if kind != "subscribe":
            wait_until(lambda: get_info(node, "blocked_clients") == len(clients))
        with MemoryMonitor(node) as memory:
            if kind == "subscribe":
                control.publish(kind, VALUE)
                expected = [b"message", b"subscribe", VALUE]
            else:
                entry_id = control.xadd(kind, {"f": VALUE})
                expected = [[kind.encode(), [[entry_id, [b"f", VALUE]]]]]
            assert all(client.read() == expected for client in clients)
    assert memory.peak_mib < 50


def test_pipeline_written_before_reading_does_not_deadlock(node):
    value = bytes(100_000)
    client = node.connect_redis()
    entry_id = client.xadd("pairs", {"f": value})
    pipeline = client.pipeline(transaction=False)
    for _ in range(600):
        pipeline.xrange("pairs", entry_id, entry_id).xadd("pairs", {"f": value})
    replies = pipeline.execute()
    assert replies[::2] == [[(entry_id, {b"f": value})]] * 600
    assert len(set(replies[1::2])) == 600


def test_pipeline_over_limit_is_closed(node):
    with RespClient(node.resp_port) as client, pytest.raises(ConnectionError):
        for _ in range(250):
            client.send([b"echo", VALUE])
    node.wait_for_log("input buffer full and no output read for 10 s")


def test_resp_answers_all_concurrent_large_requests_over_budget(node):
    value = bytes(16 * MIB)

    def send_request(_):
        with RespClient(node.resp_port) as client:
            return client.call([b"wait", value, value])

    evicted_count = get_info(node, "evicted_clients")
    with MemoryMonitor(node) as memory, ThreadPoolExecutor(16) as pool:
        replies = list(pool.map(send_request, range(16)))
    assert replies == ["-ERR value is not an integer or out of range"] * 16
    assert get_info(node, "evicted_clients") == evicted_count
    assert memory.peak_mib < 384


INCOMPLETE_INPUTS = {
    "request": b"*2\r\n$4\r\necho\r\n$16000000\r\n" + bytes(15_000_000),
    "transaction": b"multi\r\n" + b"*3\r\n$3\r\nset\r\n$1\r\nk\r\n$1048576\r\n%b\r\n" % VALUE * 15,
}


@pytest.mark.parametrize("kind", INCOMPLETE_INPUTS)
def test_resp_limits_incomplete_input_of_many_connections(node, kind):
    evicted_count = get_info(node, "evicted_clients")
    with MemoryMonitor(node) as memory:
        with ExitStack() as stack:
            send_in_parallel(stack, node, INCOMPLETE_INPUTS[kind], 50)
            wait_until(lambda: get_info(node, "evicted_clients") > evicted_count, interval=0.1)
            assert node.connect_redis().set("small", "value")
        assert memory.peak_mib < 300
        wait_until(lambda: memory.get_growth_mib() < 40)


def test_resp_limits_unread_replies_of_many_connections(node):
    evicted_count = get_info(node, "evicted_clients")
    with MemoryMonitor(node) as memory, ExitStack() as stack:
        for offset, client in enumerate(connect_clients(stack, node, 40)):
            client.send(*[f"get string:{index}" for index in get_indexes(100, offset * 53)])
        wait_until(lambda: get_info(node, "evicted_clients") > evicted_count, interval=0.1)
        assert node.connect_redis().xlen("large") == ENTRY_COUNT
    assert memory.peak_mib < 480
