"""Commands with very many arguments get complete replies and do not block other clients."""

import uuid

import pytest

from tests.support.cluster import wait_until
from tests.support.resp_client import RespClient


def test_config_get_with_many_patterns_lets_other_clients_run(shared_node):
    name = uuid.uuid4().hex
    control = shared_node.connect_redis()

    def get_last_command():
        return next(row["cmd"] for row in control.client_list() if row["name"] == name)

    with RespClient(shared_node.resp_port) as client:
        client.call(f"client setname {name}")
        client_id = client.call("client id")
        reply = client.call([b"config", b"get", *[b"x*"] * 5000, b"databases"])
        assert reply == [b"databases", b"16"]
        client.call("ping")
        # This takes many seconds, unless the connection is closed.
        client.send([b"config", b"get", *[b"x*"] * 500_000])
        wait_until(lambda: get_last_command() == "config|get")
        assert not client.has_input()
        assert control.client_kill_filter(_id=client_id) == 1


def test_reset_with_many_subscriptions_removes_all_but_the_renewed_one(shared_node):
    prefix = uuid.uuid4().hex.encode()
    names = [b"%b:%d" % (prefix, index) for index in range(10_000)]
    control = shared_node.connect_redis()
    with RespClient(shared_node.resp_port) as client:
        client.send([b"subscribe", *names])
        expected = [[b"subscribe", name, index + 1] for index, name in enumerate(names)]
        assert [client.read() for _ in names] == expected
        assert len(control.pubsub_channels(prefix + b"*")) == len(names)
        client.send("reset", [b"subscribe", names[0]])
        assert [client.read(), client.read()] == ["+RESET", expected[0]]
        control.publish(names[1], "dropped")
        control.publish(names[0], "delivered")
        assert client.read() == [b"message", names[0], b"delivered"]
        wait_until(lambda: control.pubsub_channels(prefix + b"*") == names[:1])


@pytest.mark.parametrize("has_local_step", [False, True])
def test_exec_with_many_arguments_keeps_reply_order(shared_node, has_local_step):
    key = uuid.uuid4().hex.encode()
    commands = [[b"incr", key], [b"exists", *[key] * 20_000], *["ping"] * has_local_step]
    with RespClient(shared_node.resp_port) as client:
        client.send("multi", *commands, "exec", [b"incr", key])
        assert client.read() == "+OK"
        assert [client.read() for _ in commands] == ["+QUEUED"] * len(commands)
        assert client.read() == [1, 20_000, *["+PONG"] * has_local_step]
        assert client.read() == 2
