"""`tidelog import` never reports a partial copy as verified, whatever its source is."""

import json
import random
import socketserver
import threading
from contextlib import ExitStack, closing, contextmanager

import pytest

from tests.support.cluster import HOST, allocate_ports, run_cli, wait_until
from tests.support.load import assert_failure, assert_success
from tests.support.redis import RedisServer
from tests.support.resp_client import RespClient
from tidelog_node.migration import server_checks
from tidelog_node.migration.connection import RedisConnection, ServerError, UnreachableError
from tidelog_node.migration.importer import Migration
from tidelog_node.migration.results import ImportOutcome

# The users of docs/migration.md.
READER_RULES = "on >secret ~* +@read +info +select +multi +exec"
CLUSTER_READER_RULES = f"{READER_RULES} +cluster|slots +cluster|nodes"
SLOT_RANGES = [(0, 5000), (5001, 11000), (11001, 16383)]
STREAM_KEYS = [f"s{index:02}" for index in range(30)]


class Target:
    def __init__(self, node):
        self.url = f"redis://{node.host}:{node.resp_port}"
        self.client = node.connect_redis()
        # What the latest import reported, even if it then failed.
        self.outcomes = {}

    def run_import(self, source_url, prune=False, on_progress=None, on_result=None):
        """Import in this process. `on_progress` is called once, during the copy."""
        callbacks = [on_progress] if on_progress else []
        self.outcomes = {}

        def report_progress(completed_count):
            if callbacks:
                callbacks.pop()()

        with (
            closing(RedisConnection("source", source_url)) as source,
            closing(RedisConnection("target", self.url)) as target,
        ):
            for result in Migration(source, target, b"*").run(False, prune, report_progress):
                self.outcomes[result.key.decode()] = result.outcome
                if on_result:
                    on_result()
        return self.outcomes

    def run_cli(self, source_url, *options, db_suffix="", env=None):
        return run_cli("import", source_url, "--to", self.url + db_suffix, *options, env=env)


@pytest.fixture
def target(target_node):
    target = Target(target_node)
    with target.client:
        yield target


@pytest.fixture
def primary(tmp_path):
    with RedisServer(tmp_path / "primary", options=["--repl-diskless-sync-delay", 0]) as server:
        append_entries(server.connect_redis(), "s", 100)
        yield server


@pytest.fixture
def replica(tmp_path, primary):
    with start_replica(tmp_path / "replica", primary) as server:
        yield server


@contextmanager
def start_replica(path, upstream):
    options = ["--replicaof", HOST, upstream.port, "--repl-diskless-sync-delay", 0]
    with RedisServer(path, options=options) as server:
        wait_for_link_status(server, "up")
        yield server


def wait_for_link_status(server, status):
    wait_until(lambda: server.connect_redis().info("replication")["master_link_status"] == status)


def append_entries(client, key, entry_count):
    for index in range(entry_count):
        client.xadd(key, {"n": index})


def get_reader_url(server):
    return f"redis://reader:secret@{server.host}:{server.port}"


class RedisCluster:
    def __init__(self, servers, bus_ports):
        self.servers = servers
        self.clients = [server.connect_redis() for server in servers]
        self.url = get_reader_url(servers[0])
        for index, (first_slot, last_slot) in enumerate(SLOT_RANGES):
            self.call(index, "SET-CONFIG-EPOCH", index + 1)
            self.call(index, "ADDSLOTSRANGE", first_slot, last_slot)
        for index in range(len(servers)):
            for other_index in range(index):
                self.call(index, "MEET", HOST, servers[other_index].port, bus_ports[other_index])
        self.node_ids = [self.call(index, "MYID") for index in range(len(servers))]

    def call(self, index, *args):
        return self.clients[index].execute_command("CLUSTER", *args)

    def reset_data(self):
        indexes = range(len(self.servers))
        wait_until(lambda: all(b"state:ok" in self.call(index, "INFO") for index in indexes))
        for client in self.clients:
            client.flushall()
            client.execute_command("ACL", "SETUSER", "reader", *CLUSTER_READER_RULES.split())
        for key in STREAM_KEYS:
            client = self.get_owner(key)
            append_entries(client, key, 3)
            client.xgroup_create(key, "g", 0)
            client.xreadgroup("g", "c", {key: ">"}, count=2)

    def get_owner(self, key):
        slot = self.call(0, "KEYSLOT", key)
        return next(
            client
            for client, (_, last_slot) in zip(self.clients, SLOT_RANGES, strict=True)
            if slot <= last_slot
        )

    def move_empty_slot(self, slot, from_index, to_index):
        self.call(to_index, "SETSLOT", slot, "IMPORTING", self.node_ids[from_index])
        for index in sorted(range(len(self.servers)), key=lambda index: index != to_index):
            self.call(index, "SETSLOT", slot, "NODE", self.node_ids[to_index])


@pytest.fixture(scope="module")
def module_redis_cluster(tmp_path_factory):
    bus_ports = allocate_ports(len(SLOT_RANGES))
    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                RedisServer(
                    tmp_path_factory.mktemp("shard"),
                    options=["--cluster-enabled", "yes", "--cluster-port", bus_port],
                )
            )
            for bus_port in bus_ports
        ]
        yield RedisCluster(servers, bus_ports)


@pytest.fixture
def redis_cluster(module_redis_cluster):
    module_redis_cluster.reset_data()
    return module_redis_cluster


def test_import_copies_all_shards_of_redis_cluster(redis_cluster, target):
    assert all(client.dbsize() for client in redis_cluster.clients)
    assert assert_success(target.run_cli(redis_cluster.url)).splitlines() == [
        "Entries copied: 90. Pending entries: 60.",
        "30 streams verified as identical.",
    ]
    for key in STREAM_KEYS:
        assert target.client.xrange(key) == redis_cluster.get_owner(key).xrange(key)

    deleted_keys = STREAM_KEYS[:10]
    for key in deleted_keys:
        redis_cluster.get_owner(key).delete(key)
    outcomes = target.run_import(get_reader_url(redis_cluster.servers[2]), prune=True)
    assert outcomes == {
        key: ImportOutcome.PRUNED if key in deleted_keys else ImportOutcome.IDENTICAL
        for key in STREAM_KEYS
    }


@pytest.mark.parametrize(
    ("index", "state", "peer_index"), [(1, "MIGRATING", 2), (2, "IMPORTING", 1)]
)
def test_import_rejects_cluster_with_migrating_slot(
    redis_cluster, target, index, state, peer_index
):
    redis_cluster.call(index, "SETSLOT", 6000, state, redis_cluster.node_ids[peer_index])
    try:
        with pytest.raises(ServerError, match=r"slot 6000 of .* is migrating"):
            target.run_import(redis_cluster.url)
    finally:
        redis_cluster.call(index, "SETSLOT", 6000, "STABLE")
    assert target.client.dbsize() == 0


def test_import_rejects_cluster_with_unassigned_slot(redis_cluster, target):
    redis_cluster.call(0, "DELSLOTS", 7)
    try:
        with pytest.raises(ServerError, match="only 16,383 of the cluster's 16,384 slots"):
            target.run_import(redis_cluster.url)
    finally:
        redis_cluster.call(0, "ADDSLOTS", 7)


def test_import_verifies_nothing_if_slot_moves_during_copy(redis_cluster, target):
    with pytest.raises(ServerError, match="slots have moved"):
        target.run_import(
            redis_cluster.url, on_progress=lambda: redis_cluster.move_empty_slot(6001, 1, 2)
        )
    assert target.outcomes == {}
    assert set(target.run_import(redis_cluster.url).values()) == {ImportOutcome.IDENTICAL}


def test_import_prunes_nothing_while_shard_is_unreachable(redis_cluster, target):
    target.run_import(redis_cluster.url)
    server = redis_cluster.servers[1]
    server.kill()
    try:
        with pytest.raises(UnreachableError, match=f"source's shard at {HOST}:{server.port}"):
            target.run_import(redis_cluster.url, prune=True)
    finally:
        server.__enter__()
    assert target.client.dbsize() == len(STREAM_KEYS)


def test_import_waits_for_replica_to_catch_up(primary, replica, target):
    replica.connect_redis().client_pause(500, all=False)
    append_entries(primary.connect_redis(), "s", 50)
    assert target.run_import(replica.url) == {"s": ImportOutcome.IDENTICAL}
    assert target.client.xlen("s") == 150


def test_import_rejects_lagging_replica_and_its_replicas(
    primary, replica, target, tmp_path, monkeypatch
):
    monkeypatch.setattr(server_checks, "CATCH_UP_TIMEOUT_S", 0.2)
    with start_replica(tmp_path / "chained", replica) as chained_replica:
        replica.connect_redis().client_pause(60_000, all=False)
        append_entries(primary.connect_redis(), "s", 50)
        for server in (replica, chained_replica):
            with pytest.raises(ServerError, match=r"still lags [\d,]+ bytes behind"):
                target.run_import(server.url)
    assert target.client.dbsize() == 0


def disconnect_replica(primary, replica):
    primary.kill()
    wait_for_link_status(replica, "down")


def test_import_rejects_replica_whose_link_is_down(primary, replica, target):
    disconnect_replica(primary, replica)
    assert "is a replica whose link to its primary is down" in assert_failure(
        target.run_cli(replica.url)
    )
    assert target.client.dbsize() == 0


def test_import_rejects_replica_whose_primary_cannot_be_queried(primary, replica, target):
    replica.connect_redis().execute_command("ACL", "SETUSER", "reader", *READER_RULES.split())
    with pytest.raises(ServerError, match=r"lag cannot be measured: .* valid user and password"):
        target.run_import(get_reader_url(replica))


def test_import_prunes_nothing_from_unsynchronized_replica(primary, replica, target):
    target.run_import(replica.url)
    replica.kill()
    (replica.path / "dump.rdb").unlink(missing_ok=True)
    primary.connect_redis().config_set("repl-diskless-sync-delay", 1000)
    with replica, pytest.raises(ServerError, match="is a replica"):
        assert replica.connect_redis().dbsize() == 0
        target.run_import(replica.url, prune=True)
    assert target.client.xlen("s") == 100


def test_import_verifies_nothing_if_link_fails_during_copy(primary, replica, target):
    with pytest.raises(ServerError, match="link to its primary is down"):
        target.run_import(replica.url, on_progress=lambda: disconnect_replica(primary, replica))
    assert target.outcomes == {}


def test_import_verifies_nothing_if_source_fails_over_during_copy(primary, replica, target):
    def promote_replica():
        replica.connect_redis().replicaof("NO", "ONE")

    with pytest.raises(ServerError, match="failed over"):
        target.run_import(replica.url, on_progress=promote_replica)
    assert target.outcomes == {}


def test_import_prunes_nothing_if_source_restarts_empty(primary, target):
    target.run_import(primary.url)
    with (
        closing(RedisConnection("source", primary.url)) as source,
        closing(RedisConnection("target", target.url)) as target_connection,
    ):
        migration = Migration(source, target_connection, b"*")
        primary.kill()
        with primary, pytest.raises(ServerError, match="it restarted"):
            list(migration.run(False, True, lambda done_count: None))
    assert target.client.xlen("s") == 100


def test_import_checks_source_before_pruning(primary, replica, target):
    append_entries(primary.connect_redis(), "deleted", 1)
    target.run_import(replica.url)
    primary.connect_redis().delete("deleted")
    with pytest.raises(ServerError, match="link to its primary is down"):
        target.run_import(
            replica.url, prune=True, on_result=lambda: disconnect_replica(primary, replica)
        )
    assert target.client.exists("deleted")


def test_import_rejects_loading_source(tmp_path, target):
    options = ["--enable-debug-command", "yes", "--key-load-delay", 100_000]
    options += ["--loading-process-events-interval-bytes", 1024]
    with RedisServer(tmp_path, options=options) as server:
        client = server.connect_redis()
        client.mset({f"k{index}": random.Random(index).randbytes(2000) for index in range(600)})
        with RespClient(server.port) as connection:
            connection.send("DEBUG RELOAD")
            wait_until(lambda: client.info("persistence")["loading"])
            with pytest.raises(ServerError, match="is still loading its data"):
                target.run_import(server.url)


def test_import_reports_streams_that_change_after_they_are_listed(primary, target):
    def write_to_source():
        append_entries(primary.connect_redis(), "new", 1)
        append_entries(primary.connect_redis(db=2), "new-in-db-2", 1)

    assert target.run_import(primary.url, on_progress=write_to_source) == {
        "new": ImportOutcome.BEHIND,
        "new-in-db-2": ImportOutcome.BEHIND,
        "s": ImportOutcome.IDENTICAL,
    }


def test_import_reports_every_skipped_key(primary, target):
    client = primary.connect_redis()
    client.hset("settings", "f", "v")
    client.set("unmatched", 1)
    primary.connect_redis(db=1).rpush("steps", 1)
    lines = assert_success(target.run_cli(primary.url, "--json", "--match", "s*")).splitlines()
    assert [(r["db"], r["stream"], r["outcome"], r["reason"]) for r in map(json.loads, lines)] == [
        (0, "settings", "skipped", "skipped: its type is hash"),
        (1, "steps", "skipped", "skipped: its type is list"),
        (0, "s", "identical", None),
    ]


def test_import_rejects_and_keeps_streams_that_user_cannot_read(primary, target):
    client = primary.connect_redis()
    append_entries(client, "hidden", 1)
    append_entries(client, "hidden-and-deleted", 1)
    target.run_import(primary.url)
    client.delete("hidden-and-deleted")
    client.execute_command("ACL", "SETUSER", "reader", *READER_RULES.replace("~*", "~s").split())
    outcomes = target.run_import(get_reader_url(primary), prune=True)
    assert outcomes == {"hidden": ImportOutcome.REJECTED, "s": ImportOutcome.IDENTICAL}
    assert target.client.dbsize() == 3


def test_import_reports_databases_that_it_leaves_out(primary, target):
    append_entries(primary.connect_redis(db=4), "other", 1)
    assert "other (db 4): --to names one" in assert_failure(
        target.run_cli(primary.url, db_suffix="/1")
    )
    result = target.run_cli(f"{primary.url}/0", db_suffix="/1")
    assert assert_success(result).endswith("1 stream verified as identical.\n")
    assert result.stderr == "db 4 has 1 key, and is not the one that SOURCE names\n"


def test_import_takes_users_from_environment(primary, target):
    client = primary.connect_redis()
    client.execute_command("ACL", "SETUSER", "reader", *READER_RULES.split())
    client.execute_command("ACL", "SETUSER", "default", "off")
    target.client.execute_command("ACL", "SETUSER", "loader", "on", ">other", "~*", "+@all")
    env = {"TIDELOG_USER": "loader", "TIDELOG_PASSWORD": "other"}
    env |= {"TIDELOG_SOURCE_USER": "reader", "TIDELOG_SOURCE_PASSWORD": "secret"}
    try:
        assert "1 stream verified" in assert_success(target.run_cli(primary.url, env=env))
        target.client.execute_command("ACL", "SETUSER", "loader", "-info")
        assert "loader has no permissions" in assert_failure(
            target.run_cli(primary.url, env=env), 6
        )
    finally:
        target.client.execute_command("ACL", "DELUSER", "loader")


@contextmanager
def start_mock_server(info_text):
    """Yield the URL of a server that lists no keys. `info_text` may contain {connection_id}."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            info = info_text.format(connection_id=self.client_address[1]).replace(" ", "\r\n")
            replies = {
                b"INFO": f"${len(info)}\r\n{info}\r\n".encode(),
                b"SCAN": b"*2\r\n$1\r\n0\r\n*0\r\n",
            }
            while header := self.rfile.readline():
                lines = [self.rfile.readline() for _ in range(2 * int(header[1:]))]
                self.wfile.write(replies.get(lines[1].strip(), b"+OK\r\n"))

    with socketserver.ThreadingTCPServer((HOST, 0), Handler) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"redis://{HOST}:{server.server_address[1]}"
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    ("info_text", "message"),
    [
        ("server_name:valkey server_mode:sentinel run_id:a", "is a Sentinel"),
        ("redis_mode:sentinel run_id:a", "is a Sentinel"),
        ("redis_mode:proxy run_id:a role:master", "a proxy may list only some keys"),
        ("redis_mode:standalone role:master", "a proxy may list only some keys"),
        ("redis_mode:standalone run_id:a", "does not report its role"),
        ("redis_mode:standalone run_id:{connection_id} role:master", "reaches several servers"),
        ("server_mode:standalone run_id:a role:master db0:keys=5,expires=1", "4 keys in db 0"),
        ("redis_mode:standalone run_id:a role:slave master_sync_in_progress:1", "not finished"),
    ],
)
def test_import_rejects_server_that_may_hide_keys(target, info_text, message):
    with (
        start_mock_server(f"redis_version:7.2.4 {info_text}") as url,
        pytest.raises(ServerError, match=message),
    ):
        target.run_import(url, prune=True)
