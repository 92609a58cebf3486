"""Password storage, failed logins and `reset-admin`, on a real node."""

import time
from base64 import b64encode
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
import redis

import tidelog
from tests.support.cluster import Cluster, read_files, run_cli, wait_until
from tests.support.load import assert_failure
from tests.support.resp_client import RespClient
from tidelog_node.acl.accounts import hash_password
from tidelog_node.frontends.auth.authenticator import FAILED_LOGIN_DELAY_SECONDS

PASSWORD = "the-node-password"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    env = {"TIDELOG_PASSWORD": PASSWORD}
    with Cluster(tmp_path_factory.mktemp("logins"), size=1, env=env) as cluster:
        yield cluster.nodes[0]


@pytest.fixture
def admin(node):
    with RespClient(node.resp_port) as connection:
        assert connection.call(f"auth {PASSWORD}") == "+OK"
        yield connection


def get_hashes(node, name):
    return node.connect_redis().acl_getuser(name)["passwords"]


def log_in_by_resp(port, name, password):
    with RespClient(port) as connection:
        return connection.call(f"auth {name} {password}") == "+OK"


def log_in_by_grpc(node, name, password):
    with tidelog.connect(node.grpc_address, user=name, password=password) as client:
        try:
            return client.stream("missing").length() == 0
        except tidelog.AccessError:
            return False


def log_in_by_http(node, name, password):
    authorization = "Basic " + b64encode(f"{name}:{password}".encode()).decode()
    with closing(HTTPConnection(node.host, node.http_port)) as connection:
        connection.request("GET", "/", headers={"Authorization": authorization})
        return connection.getresponse().status == 200


LOGINS = {
    "resp": lambda node, *credentials: log_in_by_resp(node.resp_port, *credentials),
    "sentinel": lambda node, *credentials: log_in_by_resp(node.sentinel_port, *credentials),
    "grpc": log_in_by_grpc,
    "http": log_in_by_http,
}


@pytest.mark.parametrize("port", LOGINS)
def test_login_failure_is_delayed_and_logged(node, admin, port):
    name = f"{port}-user"
    assert admin.call(f"acl setuser {name} on >correct ~* +@all") == "+OK"
    started_at = time.monotonic()
    assert not LOGINS[port](node, name, "wrong-guess")
    assert time.monotonic() - started_at >= 0.9 * FAILED_LOGIN_DELAY_SECONDS
    node.wait_for_log(f"login failed user={name} port={port} client={node.host}:")
    assert "wrong-guess" not in node.read_log()
    assert LOGINS[port](node, name, "correct")


def test_login_succeeds_during_flood_of_wrong_passwords(node, admin):
    assert admin.call("acl setuser busy on >correct") == "+OK"
    with ExitStack() as stack:
        guessers = [stack.enter_context(RespClient(node.resp_port)) for _ in range(20)]
        for index, guesser in enumerate(guessers):
            # The node hashes the shared first guess once, so it cannot time out in the queue.
            guesses = ["guess", *(f"guess-{index}-{attempt}" for attempt in range(1000))]
            guesser.send(*[f"auth busy {guess}" for guess in guesses])
        assert all(guesser.read().startswith("-WRONGPASS") for guesser in guessers)
        assert log_in_by_resp(node.resp_port, "busy", "correct")
    assert node.read_log().count("user=busy") <= 2


def test_setuser_stores_only_salted_hashes(node, admin):
    sha256 = hash_password(b"shared-secret").decode()
    assert admin.call("acl setuser first on >shared-secret >shared-secret >other") == "+OK"
    admin.send(
        "multi", f"acl setuser second on #{sha256} >brief", "acl setuser second <brief", "exec"
    )
    assert [admin.read() for _ in range(4)] == ["+OK", "+QUEUED", "+QUEUED", ["+OK", "+OK"]]
    hashes = get_hashes(node, "first") + get_hashes(node, "second")
    assert len(set(hashes)) == len(hashes) == 3
    assert all(stored_hash.startswith("$argon2id$") for stored_hash in hashes)
    assert log_in_by_resp(node.resp_port, "second", "shared-secret")
    assert log_in_by_resp(node.resp_port, "first", "shared-secret")

    assert admin.call(f"acl setuser first !{sha256}") == "+OK"
    assert "does not exist" in admin.call("acl setuser first <shared-secret")
    assert not log_in_by_resp(node.resp_port, "first", "shared-secret")
    assert log_in_by_resp(node.resp_port, "first", "other")
    assert not any(sha256.encode() in content for content in read_files(node.data_directory))


def test_acl_list_output_recreates_users(node, admin):
    assert admin.call("acl setuser original on >secret ~a:* &news +@all -debug") == "+OK"
    rules = {line.split()[1]: line.split()[2:] for line in admin.call("acl list")}
    assert hash_password(PASSWORD.encode()) not in b" ".join(rules[b"default"])
    for name, password in [(b"original", "secret"), (b"default", PASSWORD)]:
        admin.send([b"acl", b"setuser", b"copy", b"reset", *rules[name]])
        assert admin.read() == "+OK"
        assert node.connect_redis().acl_getuser("copy") == node.connect_redis().acl_getuser(name)
        assert log_in_by_resp(node.resp_port, "copy", password)


def test_setuser_keeps_order_of_pipeline(admin):
    admin.send(
        "acl setuser piped >a", "set k 1", "acl setuser piped <a", "get k", "acl deluser piped"
    )
    assert [admin.read() for _ in range(5)] == ["+OK", "+OK", "+OK", b"1", 1]


@pytest.mark.parametrize("cluster_version", [1, 2])
def test_reset_admin_regains_access(tmp_path, cluster_version):
    options = ["--max-cluster-version", cluster_version]
    with Cluster(tmp_path, size=1, options=options) as cluster:
        [node] = cluster.nodes
        client = node.connect_redis()
        with pytest.raises(redis.ResponseError, match="would leave no administrator"):
            client.execute_command("ACL SETUSER default off")
        client.execute_command("ACL SETUSER admin on >forgotten +@all")
        client.execute_command("ACL SETUSER default off")
        with pytest.raises(redis.ResponseError, match="would leave no administrator"):
            client.acl_deluser("admin")

        password = run_cli("reset-admin", node.data_directory).stdout.strip()
        assert node.connect_redis(username="recovery", password=password).acl_deluser("admin") == 1
        wait_until(lambda: "administrator reset user=recovery" in node.read_log())
        node.kill()
        assert "must be running" in assert_failure(
            run_cli("reset-admin", node.data_directory, "--timeout", 0.1)
        )
        assert not (node.data_directory / "reset-admin").exists()
