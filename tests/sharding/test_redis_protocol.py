"""Redis Cluster's protocol on two shards of three nodes, compared with Redis in cluster mode."""

import itertools
import re
from contextlib import ExitStack

import pytest
from redis.crc import key_slot

from tests.support.cluster import HOST, Cluster, allocate_ports, wait_until
from tests.support.redis import ORACLE, RedisServer
from tests.support.resp_client import RespClient, format_reply
from tests.support.sharded_cluster import ShardedCluster

# In these, `a` and `b` are keys of two slots of the node's shard, and `z` is another shard's.
COMPARED_COMMANDS = """
    GET $a; GET $z; SET $z 1; MGET $a $b; MGET $a $z; MGET $a {$a}x; DEL $z {$z}x; SET $z 1 BAD
    XADD $z * f v; XREAD STREAMS $z 0; XREAD STREAMS $a $b 0 0; BLPOP $z 0; XREAD BAD $z x
    XREADGROUP GROUP g c STREAMS $z >; XGROUP CREATE $z g 0; RENAME $a $b; ZUNION 2 $a $b
    EVAL 'return 1' 1 $z; EVAL 'return 1' 2 $a $b; EVAL 'return 1' 0
    EVAL "return redis.call('get', '$z')" 0; EVAL "return redis.call('spublish', '$z', 1)" 0
    EVAL "return redis.call('select', 1)" 0
    SELECT 0; SELECT 1; SELECT 99; SELECT x; MULTI; SELECT 1; EXEC
    COPY $a {$a}x DB 0; COPY $a {$a}x DB 1; ASKING; READONLY; GET $z; READWRITE
    WATCH $z; WATCH $a $b; WATCH $a; WATCH $b; MULTI; SET $b 1; EXEC
    MULTI; SET $a 1; SET $b 2; EXEC; MGET $a; MGET $b; EXEC
    MULTI; GET $a; GET $b; EXEC; MULTI; GET $a; GET $z; EXEC; MULTI; MGET $a $b; EXEC
    MULTI; XADD {$a}s * f v; XADD {$b}s * f v; EXEC; MULTI; XADD $z * f v; EXEC
    MULTI; WATCH $z; EXEC; MULTI; ASKING; CLUSTER KEYSLOT $z; EXEC
    MULTI; SPUBLISH $z m; EXEC; MULTI; SPUBLISH $a m; GET $b; EXEC
    SPUBLISH $a m; SPUBLISH $z m; SSUBSCRIBE $z; SSUBSCRIBE $a $b; SUNSUBSCRIBE $z; PUBLISH $z m
    CLUSTER; CLUSTER BAD; CLUSTER SLOTS x; CLUSTER REPLICAS x
    CLUSTER KEYSLOT $a; CLUSTER KEYSLOT x{$a}y; CLUSTER KEYSLOT {}{$a}; CLUSTER KEYSLOT ''
    MSET {$b}1 1 {$b}2 2; CLUSTER COUNTKEYSINSLOT $B; CLUSTER COUNTKEYSINSLOT $Z
    CLUSTER COUNTKEYSINSLOT -1; CLUSTER COUNTKEYSINSLOT 16384; CLUSTER COUNTKEYSINSLOT x
    DEL {$b}1 {$b}2; CLUSTER GETKEYSINSLOT $B 9; CLUSTER GETKEYSINSLOT $B 0
    CLUSTER GETKEYSINSLOT $Z 9; CLUSTER GETKEYSINSLOT $B -1; CLUSTER GETKEYSINSLOT 16384 1
    INFO cluster; CONFIG GET cluster-enabled; CONFIG GET databases
"""


@pytest.fixture(scope="module")
def module_shards(tmp_path_factory):
    with ShardedCluster(tmp_path_factory.mktemp("shards"), 2) as cluster:
        yield cluster


@pytest.fixture
def shards(module_shards):
    """The two shards, with all nodes running and known to each other."""
    for shard in module_shards.shards.values():
        shard.start()

    def lists_all_nodes(node):
        leader_ports = {shard.get_leader().resp_port for shard in module_shards.shards.values()}
        rows = call(node, "CLUSTER SLOTS")
        return all(len(row) == 5 and row[2][1] in leader_ports for row in rows)

    nodes = [node for shard in module_shards.shards.values() for node in shard.nodes]
    wait_until(lambda: all(map(lists_all_nodes, nodes)))
    return module_shards.shards


def call(node, command, protocol=2):
    with RespClient(node.resp_port, protocol) as client:
        return client.call(command)


def get_slot_ranges(shard):
    ports = [node.resp_port for node in shard.nodes]
    rows = call(shard.get_live_nodes()[0], "CLUSTER SLOTS")
    return [(first, last) for first, last, primary, *_ in rows if primary[1] in ports]


def find_keys(shard, prefix, count):
    """Return `count` keys that `shard` serves."""
    slot_ranges = get_slot_ranges(shard)
    keys = (f"{prefix}{number}" for number in itertools.count())
    served_keys = (
        key
        for key in keys
        if any(first <= key_slot(key.encode()) <= last for first, last in slot_ranges)
    )
    return list(itertools.islice(served_keys, count))


def build_redirect(key, shard):
    return f"-MOVED {key_slot(key.encode())} {HOST}:{shard.get_leader().resp_port}"


def start_redis_cluster(stack, path, shards):
    """Return two Redis servers that have the slots of `shards`."""
    servers, bus_ports = [], allocate_ports(2)
    for shard_id, bus_port in zip(shards, bus_ports, strict=True):
        options = ["--cluster-enabled", "yes", "--cluster-port", bus_port]
        servers.append(stack.enter_context(RedisServer(path / str(shard_id), ORACLE, options)))
        with RespClient(servers[-1].port) as client:
            for first, last in get_slot_ranges(shards[shard_id]):
                client.call(f"CLUSTER ADDSLOTSRANGE {first} {last}")
    with RespClient(servers[0].port) as client:
        client.call(f"CLUSTER MEET {HOST} {servers[1].port} {bus_ports[1]}")
        wait_until(lambda: b"cluster_state:ok" in client.call("CLUSTER INFO"))
    return servers


def describe_shape(reply):
    """Return the types in `reply` and its maps' field names. Equal neighbours appear once."""
    if isinstance(reply, list):
        is_map = type(reply).__name__ == "Resp3Map"
        items = [
            item if is_map and index % 2 == 0 else describe_shape(item)
            for index, item in enumerate(reply)
        ]
        return [type(reply).__name__, *(item for item, _ in itertools.groupby(items))]
    return type(reply).__name__


def test_replies_match_redis_in_cluster_mode(shards, tmp_path):
    (a, b), (z,) = find_keys(shards[1], "compared", 2), find_keys(shards[2], "compared", 1)
    text = COMPARED_COMMANDS
    for name, key in {"a": a, "b": b, "z": z}.items():
        text = text.replace(f"${name}", key).replace(
            f"${name.upper()}", str(key_slot(key.encode()))
        )
    commands = [command.strip() for command in re.split("[;\n]", text.strip())]
    with ExitStack() as stack:
        servers = start_redis_cluster(stack, tmp_path, shards)
        oracle = stack.enter_context(RespClient(servers[0].port, 3))
        client = stack.enter_context(RespClient(shards[1].get_followers()[0].resp_port, 3))
        oracle_address, address = f":{servers[1].port}", f":{shards[2].get_leader().resp_port}"
        expected = [format_reply(oracle.call(c)).replace(oracle_address, address) for c in commands]
        actual = [format_reply(client.call(command)) for command in commands]
        assert [
            row for row in zip(commands, actual, expected, strict=True) if row[1] != row[2]
        ] == []
        for command in ("CLUSTER SLOTS", "CLUSTER SHARDS", "CLUSTER MYID", "CLUSTER MYSHARDID"):
            assert describe_shape(client.call(command)) == describe_shape(oracle.call(command))
        field_names = re.compile(rb"(\w+):").findall
        names = field_names(client.call("CLUSTER INFO"))
        assert names == field_names(oracle.call("CLUSTER INFO"))[: len(names)]


def test_topology_commands_agree_on_primaries_and_replicas(shards):
    node = shards[2].get_followers()[0]
    lines = call(node, "CLUSTER NODES").decode().splitlines()
    assert len(lines) == 6
    for shard in shards.values():
        leader = shard.get_leader()
        names = {member: call(member, "CLUSTER MYID").decode() for member in shard.nodes}
        assert len({call(member, "CLUSTER MYSHARDID") for member in shard.nodes}) == 1
        slot_ranges = " ".join(f"{first}-{last}" for first, last in get_slot_ranges(shard))
        for member, name in names.items():
            role = "master -" if member is leader else f"slave {names[leader]}"
            pattern = rf"{name} {HOST}:{member.resp_port}@{member.peer_port} "
            pattern += rf"{'myself,' * (member is node)}{role} 0 0 \d+ connected"
            pattern += f" {slot_ranges}" * (member is leader)
            assert [line for line in lines if re.fullmatch(pattern, line)], (pattern, lines)
            hello, info = call(member, "HELLO"), member.connect_redis().info()
            role_name = b"master" if member is leader else b"replica"
            assert hello[8:12] == [b"mode", b"cluster", b"role", role_name]
            assert info["role"] == role.split()[0] == call(member, "ROLE")[0].decode()
            assert (info["redis_mode"], info["cluster_enabled"]) == ("cluster", 1)
        assert len(call(node, f"CLUSTER REPLICAS {names[leader]}")) == 2
    assert call(node, "ROLE")[1:4] == [
        HOST.encode(),
        shards[2].get_leader().resp_port,
        b"connected",
    ]
    assert call(node, "CLUSTER INFO").startswith(b"cluster_state:ok\r\n")
    assert call(node, "CLUSTER SETSLOT 1 STABLE") == (
        "-ERR CLUSTER SETSLOT is not supported: `tidelog shards` assigns and moves slots"
    )


def test_pipeline_of_appends_redirects_only_foreign_keys(shards):
    (own_key,), (other_key,) = find_keys(shards[1], "piped", 1), find_keys(shards[2], "piped", 1)
    keys = [own_key, own_key, other_key, own_key, other_key, other_key]
    with RespClient(shards[1].nodes[0].resp_port) as client:
        client.send(*(f"XADD {key} * f v" for key in keys))
        replies = [client.read() for _ in keys]
        entry_ids = [entry[0] for entry in client.call(f"XRANGE {own_key} - +")]
    redirect = build_redirect(other_key, shards[2])
    assert replies == [*entry_ids[:2], redirect, entry_ids[2], redirect, redirect]


def test_slot_scan_and_routing_of_very_large_commands(shards):
    (tag,), (other_key,) = find_keys(shards[1], "large", 1), find_keys(shards[2], "large", 1)
    keys = [f"{{{tag}}}{index}".encode() for index in range(10_001)]
    slot = key_slot(tag.encode())
    with RespClient(shards[1].get_leader().resp_port) as client:
        assert client.call([b"MSET", *(item for key in keys for item in (key, b""))]) == "+OK"
        assert client.call(f"CLUSTER COUNTKEYSINSLOT {slot}") == len(keys)
        assert set(client.call(f"CLUSTER GETKEYSINSLOT {slot} 20000")) == set(keys)
        for name in (b"DEL", b"SSUBSCRIBE"):
            assert client.call([name, *keys, other_key.encode()]).startswith("-CROSSSLOT")
        other_keys = [key.replace(tag.encode(), other_key.encode()) for key in keys]
        arguments = [b"ZUNION", b"%d" % len(keys), *other_keys]
        assert client.call(arguments) == build_redirect(other_key, shards[2])


def test_published_messages_reach_every_shard_once_in_order_while_leaders_fail(shards):
    with ExitStack() as stack:
        survivors = [shard.get_followers()[0] for shard in shards.values()]
        publisher = stack.enter_context(RespClient(survivors[0].resp_port))
        subscribers = [stack.enter_context(RespClient(node.resp_port)) for node in survivors]
        for subscriber in subscribers:
            subscriber.call("PSUBSCRIBE news*")
        numbers = itertools.count()

        def publish_messages():
            commands = [f"PUBLISH news {next(numbers)}" for _ in range(50)]
            commands += ["MULTI", f"PUBLISH news {next(numbers)}", f"PUBLISH news {next(numbers)}"]
            commands += ["EXEC", f"""EVAL "redis.call('PUBLISH', 'news', {next(numbers)})" 0"""]
            publisher.send(*commands)
            assert [publisher.read() for _ in commands][:50] == [1] * 50

        publish_messages()
        # The target's leader dies with a call in flight, and then the source's leader dies.
        target_leader = shards[2].get_leader()
        target_leader.pause()
        publish_messages()
        target_leader.kill()
        shards[1].get_leader().kill()
        publish_messages()
        expected = [b"%d" % number for number in range(next(numbers))] + [b"end"]
        publisher.call("PUBLISH news end")
        for subscriber in subscribers:
            assert [subscriber.read()[3] for _ in expected] == expected


def test_shard_without_quorum_redirects_and_stops_only_its_own_slots(shards):
    (up_key,), (down_key,) = find_keys(shards[1], "outage", 1), find_keys(shards[2], "outage", 1)
    survivor = shards[2].get_leader()
    with ExitStack() as stack:
        writer, reader, observer = (
            stack.enter_context(RespClient(survivor.resp_port)) for _ in range(3)
        )
        assert observer.call("READONLY") == "+OK"
        assert writer.call(f"SET {down_key} 1") == "+OK"
        for node in shards[2].get_followers():
            node.pause()
        writer.send(f"SET {down_key} 2", f"GET {down_key}")
        assert reader.call(f"GET {down_key}").startswith("-CLUSTERDOWN")
        assert [writer.read().split()[0] for _ in range(2)] == ["-UNCERTAIN", "-CLUSTERDOWN"]
        for node in shards[2].nodes:
            if node.is_paused:
                node.kill()
        # When the state changes, the node closes every open connection that is not READONLY.
        wait_until(lambda: b"cluster_state:fail" in observer.call("CLUSTER INFO"))
    with RespClient(survivor.resp_port) as client:
        assert client.call(f"XADD {up_key} * f v") == build_redirect(up_key, shards[1])
        client.send("READONLY", f"GET {down_key}", f"GET {up_key}")
        assert [client.read() for _ in range(3)] == ["+OK", b"1", build_redirect(up_key, shards[1])]
    node = shards[1].nodes[0]
    assert call(node, f"SET {up_key} 1") == "+OK"
    wait_until(lambda: b"cluster_slots_fail:8192" in call(node, "CLUSTER INFO"))
    assert b"cluster_state:ok" in call(node, "CLUSTER INFO")


def test_node_that_cannot_become_shard_accepts_no_data_command(tmp_path):
    options = ["--shard", 1, "--max-cluster-version", 1]
    with Cluster(tmp_path, size=1, options=options, start=False) as cluster:
        (node,) = cluster.nodes
        node.start()
        wait_until(lambda: node.get_raft_info().get("raft_ready"))
        with RespClient(node.resp_port) as client:
            commands = ["XADD s * f v", "SET k 1", "GET k", "FLUSHALL", "WATCH k", "CLUSTER MYID"]
            client.send(*commands, "CLUSTER SLOTS", "PING")
            error = "-CLUSTERDOWN this node's cluster has not become a shard yet"
            assert [client.read() for _ in range(8)] == [*[error] * 6, [], "+PONG"]


def test_cluster_commands_fail_without_shards(shared_node):
    for command in ("CLUSTER SLOTS", "CLUSTER KEYSLOT a", "CLUSTER COUNTKEYSINSLOT 1", "ASKING"):
        assert call(shared_node, command) == "-ERR This instance has cluster support disabled"


def test_pipelined_pops_are_routed_separately(shards):
    (a, b), (z,) = find_keys(shards[1], "popped", 2), find_keys(shards[2], "popped", 1)
    with RespClient(shards[1].get_leader().resp_port) as client:
        assert [client.call(f"RPUSH {key} 1 2") for key in (a, b)] == [2, 2]
        client.send(*(f"BLPOP {keys} 0" for keys in (a, b, z, a, f"{a} {b}", b)))
        replies = [client.read() for _ in range(6)]
    assert replies.pop(4).startswith("-CROSSSLOT")
    assert replies.pop(2) == build_redirect(z, shards[2])
    assert replies == [[key.encode(), element] for element in (b"1", b"2") for key in (a, b)]
