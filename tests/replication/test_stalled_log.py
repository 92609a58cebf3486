"""What a node's clients see when their proposals time out, and may yet commit."""

import asyncio
from contextlib import contextmanager

import pytest

from tests.support.in_process_node import run_in_event_loop, run_node, wait_until
from tests.support.machine import build_args
from tidelog_node.frontends.resp.session import ConnectionSession
from tidelog_node.frontends.resp.subscribers import Subscriber, SubscriptionRegistry
from tidelog_node.protocol.replies import NULL_ARRAY
from tidelog_node.pubsub.subscriptions import CHANNEL, PUBLISHED
from tidelog_node.replication.log_writer import LogWriter
from tidelog_node.replication.quorum_errors import OUTCOME_UNKNOWN
from tidelog_node.state_machine.command_table import parse_request


def build_requests(*commands):
    return [parse_request(0, build_args(command)) for command in commands]


@contextmanager
def stall_log():
    """Read barriers still succeed, because they do not wait for the disk."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(LogWriter, "start_write", lambda _: False)
        yield


@pytest.mark.parametrize("empty_reply", [None, NULL_ARRAY])
@run_in_event_loop
async def test_unblocked_group_read_is_uncertain_instead_of_empty(tmp_path, empty_reply):
    async with run_node(tmp_path) as node:
        await node.execute_many(build_requests("XGROUP CREATE s g $ MKSTREAM"))
        handlers, requests = set(), build_requests("XREADGROUP GROUP g c BLOCK 0 STREAMS s >")
        read = asyncio.create_task(node.execute_many(requests, handlers))
        await wait_until(lambda: any(map(node.is_blocked, handlers)))
        with stall_log():
            node.unblock(*handlers, empty_reply)
            assert await read == [OUTCOME_UNKNOWN]


@run_in_event_loop
async def test_message_does_not_overtake_an_uncertain_one(tmp_path):
    async with run_node(tmp_path) as node:
        await node.execute_many(build_requests("SET k 0"))
        await wait_until(lambda: node.state.execution.cluster_version > 1)
        messages = []
        node.events.add_listener(PUBLISHED, lambda details: messages.append(details[1]))
        with stall_log():
            replies = await node.execute_many(build_requests("SET k 1", "PUBLISH news a"))
            assert replies == [OUTCOME_UNKNOWN] * 2
            publish = asyncio.create_task(node.execute_many(build_requests("PUBLISH news b")))
            await asyncio.wait([publish], timeout=0.2)
        await publish
        await node.execute_many(build_requests("SET k 2"))
        assert messages == [b"a", b"b"]


@run_in_event_loop
async def test_only_a_subscriber_with_an_uncertain_subscription_is_disconnected(tmp_path):
    closed_subscribers = []

    class RecordingSubscriber(Subscriber):
        def close_when_done(self):
            closed_subscribers.append(self)

    async with run_node(tmp_path) as node:
        registry = SubscriptionRegistry(node)
        first, second = [RecordingSubscriber(ConnectionSession(None, None)) for _ in range(2)]
        await node.execute_many(build_requests("SET k 0"))
        registry.subscribe(first, CHANNEL, b"news")
        registry.report_counts()
        await node.execute_many(build_requests("SET k 1"))
        with stall_log():
            registry.subscribe(second, CHANNEL, b"news")
            registry.report_counts()
            await wait_until(lambda: closed_subscribers)
        assert closed_subscribers == [second]
