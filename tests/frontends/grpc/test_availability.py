"""An unavailable node fails its gRPC calls, and the Python client fails over to another."""

import queue

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

import tidelog
from tests.support.cluster import wait_until
from tests.support.load import assert_success
from tidelog.v1 import groups_pb2 as groups
from tidelog.v1 import streams_pb2 as streams
from tidelog.v1.service_pb2_grpc import StreamsStub


def test_grpc_calls_fail_on_removed_node_and_client_fails_over(cluster):
    removed, other = cluster.get_followers()
    other.connect_redis().xgroup_create("s", "g", mkstream=True)
    requests, no_requests = queue.SimpleQueue(), queue.SimpleQueue()
    with (
        grpc.insecure_channel(removed.grpc_address) as channel,
        tidelog.connect(removed.grpc_address, timeout=60) as client,
    ):
        client.stream("s").append({"n": 0})
        tail = client.stream("s").tail("beginning")
        assert next(tail)["n"] == b"0"
        stub, position = StreamsStub(channel), streams.Position(stream=b"s", only_new=True)
        start = groups.ConsumeRequest.Start(stream=b"s", group=b"g", consumer=b"c")
        requests.put(groups.ConsumeRequest(start=start, credit=0))
        calls = [
            stub.Consume(iter(requests.get, None), timeout=60),
            stub.AppendStream(iter(no_requests.get, None), timeout=60),
            stub.Read(streams.ReadRequest(streams=[position], block_ms=0), timeout=60),
        ]
        wait_until(lambda: removed.connect_redis().info("clients")["blocked_clients"])

        assert_success(cluster.run_cli("members", "remove", removed.id))

        assert [call.code() for call in calls] == [grpc.StatusCode.UNAVAILABLE] * len(calls)
        requests.put(None)
        no_requests.put(None)
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.NOT_SERVING
        other.connect_redis().xadd("s", {"n": 1})
        assert next(tail)["n"] == b"1"
        assert client.address != removed.grpc_address
