"""With `enable_atomic_receive`, kombu's queues behave as they do with BRPOP."""

import uuid

import pytest
from kombu import Connection, Queue
from kombu.transport import redis as redis_transport

from tests.support.cluster import HOST
from tidelog.frameworks.celery import enable_atomic_receive


@pytest.fixture
def key_prefix():
    return f"{uuid.uuid4().hex}:"


@pytest.fixture
def connection(shared_cluster, key_prefix, monkeypatch):
    for transport in (redis_transport.Transport, redis_transport.SentinelTransport):
        monkeypatch.setattr(transport, "Channel", transport.Channel)  # Restores it after the test.
    enable_atomic_receive()
    url = f"redis://{HOST}:{shared_cluster.nodes[0].resp_port}"
    with Connection(url, transport_options={"global_keyprefix": key_prefix}) as connection:
        yield connection


def receive_messages(connection, queue_names, count, no_ack=False):
    messages = []
    queues = [Queue(name) for name in queue_names]
    with connection.Consumer(queues, on_message=messages.append, no_ack=no_ack):
        while len(messages) < count:
            connection.drain_events(timeout=30)
    return messages


def test_receives_by_priority_then_from_each_queue_in_turn(connection):
    producer = connection.Producer()
    for body, priority in [("a-low", 9), ("a-1", 0), ("a-2", 0), ("b-1", 0), ("b-2", 0)]:
        producer.publish(body, routing_key=body[0], priority=priority)
    bodies = [message.payload for message in receive_messages(connection, "ab", 5)]
    assert bodies in (["a-1", "b-1", "a-2", "b-2", "a-low"], ["b-1", "a-1", "b-2", "a-2", "a-low"])


@pytest.mark.parametrize("no_ack", [False, True])
def test_message_is_stored_until_acknowledged(connection, shared_cluster, key_prefix, no_ack):
    client = shared_cluster.nodes[0].connect_redis()
    connection.Producer().publish("body", routing_key="a")
    [message] = receive_messages(connection, "a", 1, no_ack)
    if not no_ack:
        assert client.hkeys(f"{key_prefix}unacked") == [message.delivery_tag.encode()]
        message.ack()
    assert client.exists(*(key_prefix + key for key in ("a", "unacked", "unacked_index"))) == 0
