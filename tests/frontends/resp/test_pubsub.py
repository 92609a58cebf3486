"""Message delivery and subscriber counts across a cluster."""

import itertools
import re
import time
import uuid
from contextlib import ExitStack, suppress
from random import Random

import pytest

from tests.support.cluster import wait_until
from tests.support.in_process_node import run_in_event_loop, run_node
from tests.support.resp_client import RespClient
from tidelog_node.frontends.resp.session import ConnectionSession
from tidelog_node.frontends.resp.subscribers import Subscriber, SubscriptionRegistry
from tidelog_node.pubsub.subscriptions import CHANNEL


@pytest.fixture
def channel():
    return uuid.uuid4().hex.encode()


def test_publish_reaches_and_counts_subscribers_of_every_node(shared_cluster, channel):
    publisher = shared_cluster.get_followers()[0].connect_redis()
    with ExitStack() as stack:
        subscribers = [
            stack.enter_context(RespClient(node.resp_port)) for node in shared_cluster.nodes
        ]
        for subscriber in subscribers:
            subscriber.call([b"subscribe", channel])
        subscribers[0].call([b"psubscribe", channel + b"*"])
        assert publisher.pubsub_numsub(channel) == [(channel, 3)]
        assert publisher.pubsub_channels(channel) == [channel]
        assert publisher.publish(channel, "a") == 4
        for subscriber in subscribers:
            assert subscriber.read() == [b"message", channel, b"a"]
        assert subscribers[0].read() == [b"pmessage", channel + b"*", channel, b"a"]
        subscribers[1].call("unsubscribe")
        assert publisher.pipeline().publish(channel, "b").execute() == [3]
    wait_until(lambda: publisher.publish(channel, "c") == 0)


@pytest.mark.parametrize(
    ("subscribe", "publish", "message_kind"),
    [
        (b"subscribe", b"publish", b"message"),
        (b"psubscribe", b"publish", b"pmessage"),
        (b"ssubscribe", b"spublish", b"smessage"),
    ],
)
def test_message_is_logged_only_for_a_subscriber_of_another_node(
    shared_cluster, channel, subscribe, publish, message_kind
):
    local_node, other_node, _ = shared_cluster.nodes
    messages = [b"%d" % number for number in range(40)]

    def count_log_entries(subscribers):
        start_index = local_node.get_raft_info()["raft_commit_index"]
        for message in messages:
            assert publisher.call([publish, channel, message]) == len(subscribers)
            for subscriber in subscribers:
                push = subscriber.read()
                assert (push[0], push[-1]) == (message_kind, message)
        return local_node.get_raft_info()["raft_commit_index"] - start_index

    with (
        RespClient(local_node.resp_port) as publisher,
        RespClient(local_node.resp_port) as local_subscriber,
        RespClient(other_node.resp_port) as other_subscriber,
    ):
        local_subscriber.call([subscribe, channel])
        # The timers of other tests' keys can add entries.
        assert count_log_entries([local_subscriber]) < len(messages) // 2
        other_subscriber.call([subscribe, channel])
        assert count_log_entries([local_subscriber, other_subscriber]) >= len(messages)


def test_subscriber_of_another_node_misses_no_message_after_its_confirmation(shared_cluster):
    local_node, *other_nodes = shared_cluster.nodes
    numbers = itertools.count()

    def send_messages(channel):
        messages = [b"%d" % next(numbers) for _ in range(20)]
        publisher.send(*[[b"publish", channel, message] for message in messages])
        return messages

    with RespClient(local_node.resp_port) as publisher:
        for node in other_nodes * 20:
            # A new channel, because `node` may have yet to apply the last subscriber's messages.
            channel = uuid.uuid4().hex.encode()
            with RespClient(node.resp_port) as subscriber:
                subscriber.send([b"subscribe", channel])
                messages = send_messages(channel)  # These race with the subscription.
                assert subscriber.read() == [b"subscribe", channel, 1]
                messages += send_messages(channel)
                received = [subscriber.read()[2]]
                while received[-1] != messages[-1]:
                    received.append(subscriber.read()[2])
                assert len(received) >= 20 and received == messages[-len(received) :]
                assert {publisher.read() for _ in messages} <= {0, 1}
                subscriber.call("unsubscribe")


def test_local_publish_needs_a_majority(cluster, channel):
    leader, followers = cluster.get_leader(), cluster.get_followers()
    with RespClient(leader.resp_port) as publisher:
        assert publisher.call([b"publish", channel, b"a"]) == 0
        for follower in followers:
            follower.kill()
        assert publisher.call([b"publish", channel, b"a"]).startswith("-NOQUORUM")


def test_pipelined_subscriptions_share_commits(shared_cluster, channel):
    """Celery sends both commands for each task, and misses a result if they fall behind."""
    leader = shared_cluster.get_leader()
    names = [b"%b-%d" % (channel, number) for number in range(200)]
    commands = [[verb, name] for name in names for verb in (b"subscribe", b"unsubscribe")]
    with RespClient(leader.resp_port, 3) as subscriber:
        start_index = leader.get_raft_info()["raft_commit_index"]
        subscriber.send(*commands, [b"subscribe", channel], [b"publish", channel, b"a"])
        for command in commands:
            assert subscriber.read() == [*command, int(command[0] == b"subscribe")]
        assert subscriber.read() == [b"subscribe", channel, 1]
        assert subscriber.read() == 1
        assert subscriber.read() == [b"message", channel, b"a"]
        assert leader.get_raft_info()["raft_commit_index"] - start_index < len(names) // 2


def test_messages_arrive_only_between_subscribe_and_unsubscribe(shared_node, channel):
    with RespClient(shared_node.resp_port) as subscriber:
        with RespClient(shared_node.resp_port) as publisher:
            for _ in range(50):
                publisher.send([b"publish", channel, b"a"])
                subscriber.send([b"unsubscribe", channel], [b"subscribe", channel])
                time.sleep(0.001)  # Spreads the commands over several commits.
            assert all(publisher.read() in (0, 1) for _ in range(50))
            subscriber.send("ping")
        kinds = b" ".join(iter(lambda: subscriber.read()[0], b"pong")) + b" "
    assert re.fullmatch(rb"(unsubscribe subscribe (message )*){50}", kinds)


@pytest.mark.parametrize(
    ("subscribe", "publish", "last_command"),
    [
        (b"subscribe", b"publish", b"unsubscribe"),
        (b"psubscribe", b"publish", b"punsubscribe"),
        (b"ssubscribe", b"spublish", b"sunsubscribe"),
        (b"subscribe", b"publish", b"ping"),
        (b"subscribe", b"publish", b"quit"),
        (b"subscribe", b"publish", b"reset"),
    ],
)
def test_reply_follows_messages_that_another_node_acknowledged(
    shared_cluster, channel, subscribe, publish, last_command
):
    follower = shared_cluster.get_followers()[0]
    with (
        RespClient(shared_cluster.get_leader().resp_port) as publisher,
        RespClient(follower.resp_port) as subscriber,
    ):
        subscriber.call([subscribe, channel])
        follower.pause()
        try:
            for message in (b"a", b"b"):
                assert publisher.call([publish, channel, message]) == 1
            subscriber.send([last_command])
        finally:
            follower.resume()
        assert [subscriber.read()[-2:] for _ in range(2)] == [[channel, b"a"], [channel, b"b"]]
        assert subscriber.read() in ([last_command, channel, 0], [b"pong", b""], "+OK", "+RESET")


@pytest.mark.parametrize(
    "commands",
    [
        [[b"unsubscribe"], [b"subscribe", b"{channel}"]],
        [[b"multi"], [b"unsubscribe"], [b"exec"]],
        [[b"multi"], [b"ping"], [b"exec"]],
        [[b"readonly"], [b"multi"], [b"unsubscribe"], [b"exec"]],
    ],
)
def test_acknowledged_message_precedes_a_resubscription_or_a_transaction(
    shared_cluster, channel, commands
):
    follower = shared_cluster.get_followers()[0]
    with RespClient(follower.resp_port, 3) as subscriber:
        subscriber.call([b"subscribe", channel])
        follower.pause()
        try:
            assert shared_cluster.get_leader().connect_redis().publish(channel, "a") == 1
            subscriber.send(*[[arg.replace(b"{channel}", channel) for arg in c] for c in commands])
        finally:
            follower.resume()
        replies = [subscriber.read() for _ in range(len(commands) + 1)]
    assert next(reply for reply in replies if isinstance(reply, list)) == [
        b"message",
        channel,
        b"a",
    ]


def test_subscriber_gets_a_disconnect_and_no_reply_without_a_majority(cluster, channel):
    """The first barrier times out about when the node becomes unavailable, or before."""
    node = cluster.get_followers()[0]
    with ExitStack() as stack:
        subscribers = {
            name: stack.enter_context(RespClient(node.resp_port))
            for name in ("ping", "reset", "quit", "unsubscribe")
        }
        for subscriber in subscribers.values():
            subscriber.call([b"subscribe", channel])
        for other_node in set(cluster.nodes) - {node}:
            other_node.pause()
        for name, subscriber in subscribers.items():
            subscriber.send(name)
        for subscriber in subscribers.values():
            with pytest.raises(ConnectionError, match="closed the connection after b''"):
                subscriber.read()


@pytest.mark.parametrize("command", ["unsubscribe", "reset", "quit"])
@pytest.mark.parametrize("name_count", [1, 10_000])
def test_no_node_counts_a_subscription_after_the_reply_that_ends_it(
    shared_cluster, channel, command, name_count
):
    names = [b"%b-%d" % (channel, number) for number in range(name_count)]
    with RespClient(shared_cluster.get_leader().resp_port) as observer:
        for _ in range(20 if name_count == 1 else 1):
            with RespClient(shared_cluster.get_followers()[0].resp_port) as subscriber:
                subscriber.send([b"subscribe", *names])
                assert [subscriber.read()[1] for _ in names] == names
                subscriber.call(command)
                assert observer.call([b"pubsub", b"numsub", names[0], names[-1]])[1::2] == [0, 0]


@pytest.mark.parametrize("commands", [[], ["unsubscribe"]])
def test_message_that_follows_a_revocation_is_not_delivered(cluster, channel, commands):
    follower = cluster.get_followers()[0]
    with (
        RespClient(cluster.get_leader().resp_port) as admin,
        RespClient(follower.resp_port) as subscriber,
    ):
        admin.call("acl setuser reader on nopass allchannels +@all")
        assert subscriber.call("auth reader password") == "+OK"
        subscriber.call([b"subscribe", channel])
        follower.pause()
        assert admin.call("acl setuser reader resetchannels") == "+OK"
        assert admin.call([b"publish", channel, b"secret"]) == 1
        subscriber.send(*commands)
        follower.resume()
        with suppress(ConnectionError):
            assert subscriber.read() == [b"unsubscribe", channel, 0]


@pytest.mark.parametrize("seed", range(3))
def test_pipelined_changes_lose_and_repeat_no_acknowledged_message(shared_cluster, channel, seed):
    random = Random(seed)
    names = [b"%b-%d" % (channel, number) for number in range(3)]
    follower = shared_cluster.get_followers()[0]
    numbers = itertools.count()
    subscribed_names = set()
    with (
        RespClient(shared_cluster.get_leader().resp_port) as publisher,
        RespClient(follower.resp_port) as subscriber,
    ):
        for _ in range(20):
            messages = [(random.choice(names), b"%d" % next(numbers)) for _ in range(6)]
            expected = [message for message in messages if message[0] in subscribed_names]
            optional_names = set(names) - subscribed_names
            commands = [
                [random.choice([b"subscribe", b"unsubscribe"]), random.choice(names)]
                for _ in range(random.randint(1, 5))
            ]
            follower.pause()
            try:
                for message in messages:
                    publisher.call([b"publish", *message])
                subscriber.send(*commands, [b"ping"])
            finally:
                follower.resume()
            received = []
            while (push := subscriber.read()) not in ("+PONG", [b"pong", b""]):
                if push[0] == b"message":
                    assert push[1] in subscribed_names
                    received.append(tuple(push[1:]))
                    continue
                assert push[:2] == commands.pop(0)
                subscribed_names.discard(push[1])
                if push[0] == b"subscribe":
                    subscribed_names.add(push[1])
                assert push[2] == len(subscribed_names)
            assert not commands
            for name in set(names) - optional_names:
                assert [message for message in received if message[0] == name] == [
                    message for message in expected if message[0] == name
                ]
            counts = publisher.call([b"pubsub", b"numsub", *names])[1::2]
            assert counts == [int(name in subscribed_names) for name in names]


def test_resp3_subscriber_receives_messages_while_blocked(shared_node, channel):
    with RespClient(shared_node.resp_port, 3) as subscriber:
        subscriber.call([b"subscribe", channel])
        subscriber.send([b"xread", b"block", b"0", b"streams", channel, b"0"])
        shared_node.connect_redis().publish(channel, "a")
        assert subscriber.read() == [b"message", channel, b"a"]


def test_subscriber_that_does_not_read_is_disconnected(shared_node, channel):
    publisher = shared_node.connect_redis()
    with RespClient(shared_node.resp_port) as subscriber:
        subscriber.call([b"subscribe", channel])
        assert any(publisher.publish(channel, bytes(2**20)) == 0 for _ in range(80))
    shared_node.wait_for_log("unsent pub/sub messages exceed")


def test_publish_ignores_subscribers_of_killed_node_even_after_restart(cluster, channel):
    killed_node, other_node = cluster.get_followers()
    publisher = other_node.connect_redis()
    with RespClient(killed_node.resp_port) as subscriber:
        subscriber.call([b"subscribe", channel])
        assert publisher.publish(channel, "a") == 1
        killed_node.kill()
    wait_until(lambda: publisher.publish(channel, "a") == 0)
    killed_node.start(wait=True)
    wait_until(lambda: killed_node.connect_redis().pubsub_numsub(channel) == [(channel, 0)])


@run_in_event_loop
async def test_node_asks_for_immediate_replication_only_while_it_has_subscribers(tmp_path):
    async with run_node(tmp_path) as node:
        registry, build_status = SubscriptionRegistry(node), node.replica.connector.build_status
        subscriber = Subscriber(ConnectionSession(None, None))
        assert not build_status().has_waiting_clients
        registry.subscribe(subscriber, CHANNEL, b"news")
        assert build_status().has_waiting_clients
        registry.unsubscribe(subscriber, CHANNEL, b"news")
        assert not build_status().has_waiting_clients
