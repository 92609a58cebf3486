"""Authentication and ACL enforcement on a cluster, including rule changes and outages."""

import socket
import uuid

import pytest
import redis

from tests.support.cluster import Cluster, read_files, wait_until
from tests.support.resp_client import RespClient

PASSWORD = "the-node-password"
KEY_DENIED_ERROR = "-NOPERM No permissions to access a key"


@pytest.fixture(scope="module")
def secured_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("secured"), env={"TIDELOG_PASSWORD": PASSWORD}) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def unauthenticated_socket(secured_cluster):
    """Opened early, so that its login timeout elapses while the other tests run."""
    with socket.create_connection(
        ("127.0.0.1", secured_cluster.nodes[0].resp_port), timeout=30
    ) as idle_socket:
        yield idle_socket


@pytest.fixture
def set_rules(secured_cluster, unauthenticated_socket):
    """Return a function that sets the rules of this test's user on node 1 and returns its name."""
    name = uuid.uuid4().hex

    def apply_rules(rules):
        secured_cluster.nodes[0].connect_redis().execute_command(
            "ACL", "SETUSER", name, *rules.split()
        )
        return name

    return apply_rules


@pytest.fixture
def log_in(secured_cluster, set_rules):
    """Return a function that creates the user and immediately logs in on another node."""
    with RespClient(secured_cluster.nodes[1].resp_port) as client:

        def log_in_with_rules(rules):
            assert client.call(f"auth {set_rules('on >user-secret ' + rules)} user-secret") == "+OK"
            return client

        yield log_in_with_rules


def test_auth_is_required_before_other_commands(secured_cluster, unauthenticated_socket):
    with RespClient(secured_cluster.nodes[0].resp_port) as client:
        client.send("xadd early * f v", "auth wrong", "ping", f"auth {PASSWORD}", "xlen early")
        reply_kinds = [str(client.read()).split()[0] for _ in range(5)]
        assert reply_kinds == ["-NOAUTH", "-WRONGPASS", "-NOAUTH", "+OK", "0"]
        client.send("reset", [b"auth", bytes(20_000)])
        assert client.read() == "+RESET"
        assert client.read() == "-ERR Protocol error: unauthenticated bulk length"


def test_hello_auth_raises_size_limit_for_next_pipelined_command(secured_cluster):
    with RespClient(secured_cluster.nodes[0].resp_port) as client:
        client.send(f"hello 3 auth default {PASSWORD}", [b"echo", bytes(100_000)])
        client.read()
        assert client.read() == bytes(100_000)


def test_xadd_batch_checks_permission_of_each_key(secured_cluster, log_in):
    client = log_in("~run:* +xadd")
    client.send(*[f"xadd {key} * f v" for key in ("run:a", "outside", "run:a", "run:b")])
    replies = [client.read() for _ in range(4)]
    assert [isinstance(reply, bytes) for reply in replies] == [True, False, True, True]
    assert replies[1] == KEY_DENIED_ERROR
    assert not secured_cluster.nodes[0].connect_redis().exists("outside")


@pytest.mark.parametrize(
    ("command", "is_allowed"),
    [
        ("xpolicy set mine:x* maxlen 5", True),
        ("xpolicy set mine:x maxlen 5", True),
        ("xpolicy set mine* maxlen 5", False),
        ("xpolicy set m?ne:x maxlen 5", False),
        ("xpolicy del *", False),
        ("xpolicy list", False),
        ("xpolicy set mine:q group * redeliver 9 maxdeliveries 2 deadletter mine:dead", True),
        ("xpolicy set mine:q group * redeliver 9 maxdeliveries 2 deadletter theirs", False),
        ("xredrive mine:dead theirs g", False),
        ("xredrive theirs mine:q g", False),
        ("xschedule theirs delay 1 f v", False),
        ("rename mine:a theirs", False),
        ("xreadgroup group g c streams mine:a theirs > >", False),
        ("evalsha c3f8721cbb97f72bc19e972846bd7aaf91901658 1 mine:lock t", True),
        ("evalsha c3f8721cbb97f72bc19e972846bd7aaf91901658 1 theirs t", False),
    ],
)
def test_acl_key_patterns_restrict_every_key_of_command(log_in, command, is_allowed):
    reply = log_in("~mine:* +@all").call(command)
    assert not str(reply).startswith("-") if is_allowed else reply == KEY_DENIED_ERROR


def test_exec_aborts_if_queued_command_is_no_longer_allowed(log_in, set_rules):
    client = log_in("~* +@all")
    assert [client.call("multi"), client.call("set queued 1")] == ["+OK", "+QUEUED"]
    set_rules("-set")
    wait_until(lambda: str(client.call("set queued 1")).startswith("-NOPERM"))
    assert client.call("exec").startswith("-EXECABORT")
    assert client.call("get queued") == "$-1"


def test_xread_blocked_gets_noperm_when_key_is_revoked(secured_cluster, log_in, set_rules):
    client = log_in("~* +@all")
    client.send("xread block 0 streams revoked $")
    wait_until(
        lambda: secured_cluster.nodes[1].connect_redis().info("clients")["blocked_clients"] == 1
    )
    set_rules("resetkeys")
    assert client.read() == KEY_DENIED_ERROR


def test_subscribe_connection_closes_when_channel_is_revoked(log_in, set_rules):
    client = log_in("&news +@all")
    client.call("subscribe news")
    set_rules("resetchannels")
    with pytest.raises(ConnectionError):
        client.read()


def test_acl_deluser_closes_connections_on_other_nodes(secured_cluster, log_in, set_rules):
    client = log_in("~* +@all")
    secured_cluster.nodes[2].connect_redis().acl_deluser(set_rules(""))
    with pytest.raises(ConnectionError):
        client.read()


def test_passwords_are_not_written_to_disk_or_logs(secured_cluster, log_in):
    log_in("+ping")
    file_count = 0
    for content in read_files(secured_cluster.path):
        assert b"user-secret" not in content and PASSWORD.encode() not in content
        file_count += 1
    assert file_count > 6


def test_acl_does_not_authorize_with_old_rules_on_stale_node(cluster):
    stale_node, *other_nodes = cluster.nodes
    other_nodes[0].connect_redis().execute_command("ACL SETUSER admin on >pw ~* +@all")
    stale_node.connect_redis().set("secret", 1)
    stale_node.kill()
    cluster.get_leader().connect_redis().execute_command("ACL SETUSER default >new-password")
    for node in other_nodes:
        node.kill()

    stale_node.start()
    # On losing its quorum the node closes all open connections, so connect only after that.
    wait_until(lambda: "lost quorum" in stale_node.read_log().rpartition(": started ")[2])
    with RespClient(stale_node.resp_port) as rejected:
        assert rejected.call("ping") == "+PONG"
        rejected.send("get secret", "xadd s * f v", "get secret")
        assert [rejected.read().split()[0] for _ in range(3)] == ["-NOQUORUM"] * 3
    with (
        RespClient(stale_node.resp_port) as anonymous,
        RespClient(stale_node.resp_port) as wrong,
        RespClient(stale_node.resp_port) as correct,
    ):
        assert wrong.call("auth default anything") == "+OK"
        assert correct.call("auth default new-password") == "+OK"
        other_nodes[0].start()
        stale_node.wait_ready()
        for client in (anonymous, wrong):
            assert client.call("get secret") == "-NOAUTH Authentication required."
        assert correct.call("get secret") == b"1"
    assert stale_node.connect_redis(username="admin", password="pw").get("secret") == b"1"
    with pytest.raises(redis.AuthenticationError):
        stale_node.connect_redis().get("secret")


def test_login_timeout_closes_unauthenticated_connection(unauthenticated_socket):
    assert unauthenticated_socket.recv(1) == b""
