"""SLOWLOG, LATENCY, MONITOR, INFO errorstats and the ACL subcommands for diagnosis."""

import re

import pytest
import redis
from redis.utils import str_if_bytes

import tidelog
from tests.support.cluster import Cluster, wait_until
from tests.support.redis import RedisServer
from tests.support.resp_client import RespClient


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A node for which every command is slow."""
    options = ["--slowlog-threshold", "0"]
    with Cluster(tmp_path_factory.mktemp("diagnosis"), size=1, options=options) as cluster:
        yield cluster.nodes[0]


def test_replies_match_redis(node, tmp_path):
    commands = [
        "acl setuser dry on ~a* +get +publish +eval",
        *(f"acl dryrun dry {args}" for args in ("get a", "get b", "set a 1", "publish c m")),
        *(f"acl dryrun dry {args}" for args in ("eval x 1 b", "auth x", "get", "unknown")),
        "acl dryrun nobody get a",
        *(f"acl genpass {args}" for args in ("0", "4097", "x", "1 2")),
        *(f"acl log {args}" for args in ("reset", "", "-1", "x", "1 2")),
        *(f"slowlog {args}" for args in ("reset", "get 0", "get -2", "get x", "get 1 2")),
        *(f"latency {args} unknown" for args in ("history", "reset", "histogram")),
    ]
    with RedisServer(tmp_path) as oracle:
        for protocol in (2, 3):
            with (
                RespClient(oracle.port, protocol) as expected,
                RespClient(node.resp_port, protocol) as actual,
            ):
                for command in commands:
                    assert actual.call(command) == expected.call(command), command


def test_slow_log_is_bounded_and_shows_no_password(node):
    client = node.connect_redis(client_name="reporter")
    client.slowlog_reset()
    client.xadd("slow", {"large": "x" * 200} | dict.fromkeys(range(20), 0))
    client.execute_command("ACL SETUSER slow on >secret")
    client.xread({"slow": "$"}, block=1)
    client.pipeline().incr("counter").get("counter").execute()
    with tidelog.connect(node.grpc_address) as grpc_client:
        grpc_client.stream("slow").append({"via": "grpc"})

    *_, grpc_entry, transaction, set_user, append = client.slowlog_get()
    assert append["command"].startswith(b"XADD slow * large %b... (72 more bytes) 0" % (b"x" * 128))
    assert append["command"].endswith(b"... (14 more arguments)")
    assert append["client_name"] == b"reporter" and append["duration"] > 0
    assert re.fullmatch(rb"ACL SETUSER( \(redacted\))+", set_user["command"])
    assert transaction["command"] == b"EXEC incrby get"
    assert grpc_entry["command"] == b"XADD slow * via grpc"

    client.xack("slow", "group", "1-1", "1-2", "5-0")
    assert client.slowlog_get(1)[0]["command"] == b"XACK slow group 1-1..1-2 5-0"

    pipeline = client.pipeline(transaction=False)
    for _ in range(130):
        pipeline.get("counter")
    pipeline.execute()
    assert client.slowlog_len() == len(client.slowlog_get(-1)) == 128


def test_latency_reports_commands_and_syncs(node):
    client = node.connect_redis()
    client.setnx("latency", 1)
    assert {row[0] for row in client.latency_latest()} == {b"command", b"aof-fsync-always"}
    assert client.latency_history("command")[-1][0] == pytest.approx(client.time()[0], abs=60)
    with RespClient(node.resp_port) as raw_client:
        assert b"aof-fsync-always: " in raw_client.call("latency doctor")
        [name, [_, call_count, _, [_, bucket_count]]] = raw_client.call("latency histogram SETNX")
        assert (name, call_count, bucket_count) == (b"setnx", 1, 1)
    assert client.latency_reset("command") == 1
    assert client.latency_history("command") == []


def test_monitor_shows_resp_and_grpc_commands_without_passwords(node):
    with node.connect_redis().monitor() as monitor, RespClient(node.resp_port) as client:
        commands = ["select 2", "xadd m * n 1", "xadd m * n 2", "hello 2 auth default secret"]
        client.send(*commands, "acl setuser hidden >secret", [b"echo", b'"\r\n\xff'])
        shown = [monitor.next_command() for _ in commands]
        assert [entry["command"] for entry in shown] == [
            *commands[:3],
            "hello" + " (redacted)" * 4,
        ]
        assert shown[1]["db"] == 2
        assert monitor.connection.read_response().endswith(rb'"echo" "\"\r\n\xff"')
        with tidelog.connect(node.grpc_address) as grpc_client:
            grpc_client.stream("m").append_many([{"n": 3}, {"n": 4}])
        assert [monitor.next_command()["command"] for _ in range(2)] == [
            "XADD m * n 3",
            "XADD m * n 4",
        ]


def test_monitor_ends_on_reset_or_loss_of_permission(node):
    with RespClient(node.resp_port) as admin, RespClient(node.resp_port) as monitor:
        admin.call("acl setuser watcher on >pw ~a* +monitor")
        assert [monitor.call("monitor"), monitor.call("reset")[-7:]] == ["+OK", '"reset"']
        assert monitor.read() == "+RESET"
        assert monitor.call("auth watcher pw") == "+OK"
        assert monitor.call("monitor").startswith("-NOPERM")
        admin.call("acl setuser watcher allkeys")
        assert monitor.call("monitor") == "+OK"
        admin.call("acl setuser watcher -monitor")
        with pytest.raises(ConnectionError):
            monitor.read()


def test_monitor_that_does_not_read_is_disconnected(node):
    with RespClient(node.resp_port) as monitor, RespClient(node.resp_port) as client:
        monitor.call("monitor")

        def is_dropped_after_long_line():
            client.call([b"command", b"info", *[b"\xff" * 1024] * 120])
            return b"flags=O" not in client.call("client list")

        assert not is_dropped_after_long_line()
        wait_until(is_dropped_after_long_line, interval=0)


@pytest.mark.parametrize("protocol", [2, 3])
def test_acl_log_groups_denials_and_errorstats_counts_them(node, protocol):
    admin = node.connect_redis(protocol=protocol)
    password = str_if_bytes(admin.acl_genpass())
    assert re.fullmatch("[0-9a-f]{64}", password) and len(admin.acl_genpass(5)) == 2
    admin.execute_command(f"ACL SETUSER app reset on >{password} ~a* +xadd +multi")
    admin.acl_log_reset()
    with RespClient(node.resp_port) as client:
        client.call("auth app mistyped")
        client.call(f"auth app {password}")
        client.call("get a")
        denied_count = admin.info("errorstats")["errorstat_NOPERM"]["count"]
        for command in ("xadd b * n 1", "xadd b * n 2", "multi", "xadd c * n 1"):
            client.call(command)
    assert admin.info("errorstats")["errorstat_NOPERM"]["count"] == denied_count + 3
    with (
        tidelog.connect(node.grpc_address, user="app", password=password) as grpc_client,
        pytest.raises(tidelog.AccessError),
    ):
        grpc_client.stream("d").append({"n": 1})

    entries = node.connect_redis(protocol=protocol, decode_responses=True).acl_log()
    assert [(e["reason"], e["context"], e["object"], int(e["count"])) for e in entries] == [
        ("key", "toplevel", "d", 1),
        ("key", "multi", "c", 1),
        ("key", "toplevel", "b", 2),
        ("command", "toplevel", "get", 1),
        ("auth", "toplevel", "AUTH", 1),
    ]
    assert entries[1]["username"] == "app"
    assert re.search("user(=|': ')app", str(entries[1]["client-info"]))
    assert "mistyped" not in str(entries)


@pytest.mark.parametrize("command", ["EVAL", "EVAL_RO"])
def test_acl_log_has_the_first_denial_of_each_script(node, command):
    admin = node.connect_redis(decode_responses=True)
    admin.execute_command("ACL SETUSER app reset on >secret ~a* +@scripting +get")
    admin.acl_log_reset()
    script = "redis.acl_check_cmd('get', 'b') redis.pcall('get', 'c') redis.pcall('get', 'd')"
    with RespClient(node.resp_port) as client:
        client.call("auth app secret")
        client.call([command.encode(), script.encode(), b"0"])
    [entry] = admin.acl_log()
    assert (entry["context"], entry["object"], entry["username"]) == ("lua", "c", "app")


def test_sentinel_failover_needs_permission_and_a_follower(node):
    node.connect_redis().execute_command("ACL SETUSER guest on >pw +@connection")
    with redis.Redis(node.host, node.sentinel_port) as sentinel:
        assert sentinel.execute_command("SENTINEL", "CKQUORUM", "tidelog").startswith(b"OK 1 ")
    with RespClient(node.sentinel_port) as client:
        assert client.call("sentinel failover other") == "-ERR No such master with that name"
        assert client.call("sentinel failover tidelog").startswith("-NOGOODSLAVE")
        client.call("auth guest pw")
        assert client.call("sentinel failover tidelog").startswith("-NOPERM")
