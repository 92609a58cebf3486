"""`tidelog import` from a real Redis. TIDELOG_IMPORT_SOURCE names another server program."""

import json
import threading
from contextlib import closing

import pytest

from tests.migration.harness import READER_RULES, ImportHarness, start_source_server
from tests.support.cluster import allocate_ports, run_cli, wait_until
from tests.support.redis import ORACLE
from tests.support.reply_normalization import TIME_BUCKET_MS
from tidelog_node.migration.connection import RedisConnection
from tidelog_node.migration.results import ImportOutcome


@pytest.fixture
def oracle_harness(tmp_path, target_node):
    """A harness whose source is Redis 8.8, regardless of TIDELOG_IMPORT_SOURCE."""
    with (
        start_source_server(tmp_path, ORACLE) as server,
        closing(ImportHarness(server.port, target_node.resp_port)) as harness,
    ):
        yield harness


def build_xadds(key, first, last):
    return [f"XADD {key} {ms}-1 n {ms}" for ms in range(first, last + 1)]


def test_import_copies_entries_counters_groups_and_expiry(harness):
    harness.write(
        *build_xadds("orders", 1, 2500),
        [b"XADD", b"orders", b"3000-1", b"f", b"", b"f", b"\xff\0\r\n", b"", b"v" * 100_000],
        "XADD orders 3001-1 deleted top",
        "XGROUP CREATE orders billing 0",
        "XGROUP CREATE orders late $",
        "XREADGROUP GROUP billing alice COUNT 2100 STREAMS orders >",
        "XACK orders billing 7-1",
        f"XCLAIM orders billing '' 0 5-1 6-1 IDLE {3 * TIME_BUCKET_MS} RETRYCOUNT 9",
        "XGROUP CREATECONSUMER orders billing idle",
        "XDEL orders 6-1 3001-1",
        "XTRIM orders MINID 3",
        f"PEXPIRE orders {7 * TIME_BUCKET_MS}",
        "XGROUP CREATE empty g $ MKSTREAM",
        "XADD emptied MAXLEN 0 9-9 f v",
        "SET text 1",
        "SELECT 3",
        "XADD elsewhere 1-1 f v",
        "SELECT 0",
    )
    result = harness.run_import_cli()
    assert (result.returncode, result.stderr) == (0, "text (db 0): skipped: its type is string\n")
    assert result.stdout.splitlines() == [
        "Entries copied: 2,499. Pending entries: 2,099.",
        "4 streams verified as identical.",
        "1 key skipped: --type selects the types to import.",
    ]
    harness.assert_identical("orders", "empty", "emptied")
    assert sorted(harness.target.call("KEYS *")) == [b"emptied", b"empty", b"orders"]
    harness.target.call("SELECT 3")
    assert harness.target.call("XLEN elsewhere") == 1


def test_import_copies_released_entries_and_idempotency_settings(oracle_harness):
    harness = oracle_harness
    harness.write(
        *build_xadds("s", 1, 3),
        "XCFGSET s IDMP-MAXSIZE 7",
        "XGROUP CREATE s g 0",
        "XREADGROUP GROUP g c STREAMS s >",
        "XNACK s g FATAL IDS 1 2-1",
    )
    assert harness.import_outcomes() == {"s": ImportOutcome.IDENTICAL}
    harness.assert_identical("s")


@pytest.mark.parametrize("quick", [False, True])
def test_import_rerun_copies_only_changes(harness, quick):
    harness.write(*build_xadds("s", 1, 50), "XGROUP CREATE s old 0", "XGROUP CREATE s g 0")
    harness.write("XREADGROUP GROUP g c COUNT 20 STREAMS s >", f"PEXPIRE s {TIME_BUCKET_MS}")
    harness.run_import()
    harness.write(*build_xadds("s", 51, 60), "XTRIM s MINID 10", "XDEL s 30-1", "PERSIST s")
    harness.write("XGROUP DESTROY s old", "XACK s g 15-1", "XREADGROUP GROUP g d STREAMS s >")
    result = harness.run_import(quick=quick)["s"]
    assert (result.outcome, result.stats.entries_copied) == (ImportOutcome.IDENTICAL, 10)
    harness.assert_identical("s")


@pytest.mark.parametrize(
    "replacement",
    [
        build_xadds("s", 1, 2),
        build_xadds("s", 1, 9),
        [*build_xadds("s", 3, 4), "XADD s 5-1 other body"],
    ],
    ids=["lower", "earlier entries", "other bodies"],
)
def test_import_recopies_recreated_stream(harness, replacement):
    harness.write(*build_xadds("s", 3, 5))
    harness.run_import()
    harness.write("DEL s", *replacement)
    assert harness.import_outcomes() == {"s": ImportOutcome.IDENTICAL}
    harness.assert_identical("s")


def test_import_resumes_after_interruption(harness):
    def interrupt(completed_count):
        if completed_count > 100:
            raise InterruptedError

    harness.write(*build_xadds("s", 1, 1000))
    with pytest.raises(InterruptedError):
        harness.run_import(on_progress=interrupt)
    stored = harness.target.call("XLEN s")
    assert 100 < stored < 1000
    assert harness.run_import()["s"].stats.entries_copied == 1000 - stored
    harness.assert_identical("s")


def test_import_rerun_writes_nothing_if_source_is_unchanged(harness):
    harness.write(*(f"XADD s{n} {n}-1 f v" for n in range(40)))
    identical = {f"s{n}": ImportOutcome.IDENTICAL for n in range(40)}
    assert harness.import_outcomes() == identical
    before = harness.read_applied_index()
    assert (harness.import_outcomes(), harness.read_applied_index()) == (identical, before)
    harness.assert_identical(*identical)


def test_import_batches_writes_of_small_streams(harness):
    keys = [f"s{n:03}" for n in range(300)]
    for n, key in enumerate(keys):
        harness.write(*build_xadds(key, 1, 1 + n % 20))
        if n % 2:
            harness.write(f"XGROUP CREATE {key} g 0", f"XREADGROUP GROUP g c{n} STREAMS {key} >")
    before = harness.read_applied_index()
    assert list(harness.import_outcomes().items()) == [
        (key, ImportOutcome.IDENTICAL) for key in keys
    ]
    assert harness.read_applied_index() - before < len(keys) / 5
    harness.assert_identical(*keys)


@pytest.mark.parametrize("timing", ["between writes", "after the check"])
def test_import_skips_concurrently_modified_copy_and_finishes_batch(harness, monkeypatch, timing):
    modifications = []

    def modify_copy(*_):
        if not modifications and harness.target.call("XLEN b"):
            modifications.append(harness.target.call("XADD b 99-1 own entry"))

    def modify_before_transaction(connection, parts, transaction=RedisConnection.run_transaction):
        if parts[0][0][0] == b"XADD":
            modify_copy()
        return transaction(connection, parts)

    for key in "abc":
        harness.write(*build_xadds(key, 1, 30))
    if timing == "after the check":
        monkeypatch.setattr(RedisConnection, "run_transaction", modify_before_transaction)
    results = harness.run_import(
        on_progress=modify_copy if timing == "between writes" else lambda completed_count: None
    )
    assert "has been used" in results["b"].reason
    assert harness.target.call("XLEN b") == results["b"].stats.entries_copied + 1 < 30
    assert [results[key].outcome for key in "ac"] == [ImportOutcome.IDENTICAL] * 2
    harness.assert_identical("a", "c")


@pytest.mark.parametrize("rule", ["+memory|usage", "-memory|usage"])
def test_import_limits_batch_memory_for_large_entries(harness, rule):
    keys = [b"s%02d" % n for n in range(12)]
    harness.write(f"ACL SETUSER other reset on >secret ~* {READER_RULES} {rule}")
    harness.write(*([b"XADD", key, b"1-1", b"f", key * 500_000] for key in keys))
    harness.source_url = harness.source_url.replace("reader", "other")
    stored = []
    outcomes = harness.import_outcomes(
        on_progress=lambda completed_count: stored.append(harness.target.call("DBSIZE"))
    )
    assert list(outcomes.values()) == [ImportOutcome.IDENTICAL] * len(keys)
    assert stored[0] <= 2


def test_import_reports_behind_if_copy_expires(harness):
    harness.write(*build_xadds("s", 1, 100))
    outcomes = harness.import_outcomes(
        on_progress=lambda completed_count: harness.target.call("PEXPIRE s 0")
    )
    assert outcomes == {"s": ImportOutcome.BEHIND}
    assert harness.import_outcomes() == {"s": ImportOutcome.IDENTICAL}


def test_import_reports_behind_if_source_changes(harness):
    harness.write(*build_xadds("s", 1, 5))
    assert harness.import_outcomes(
        on_progress=lambda completed_count: harness.write("XADD s * f v")
    ) == {"s": ImportOutcome.BEHIND}
    assert harness.import_outcomes() == {"s": ImportOutcome.IDENTICAL}
    harness.assert_identical("s")


def test_import_catches_up_once_busy_queue_stops(harness, redis_server):
    stop = threading.Event()

    def run_worker():
        with redis_server.connect_redis() as client:
            while not stop.is_set():
                client.xadd("s", {"f": "v"}, maxlen=300, approximate=False)
                [[_, [(entry_id, _)]]] = client.xreadgroup("g", "c", {"s": ">"})
                if not entry_id.endswith(b"0"):
                    client.pipeline().xack("s", "g", entry_id).xdel("s", entry_id).execute()

    harness.write("XGROUP CREATE s g $ MKSTREAM")
    worker = threading.Thread(target=run_worker)
    worker.start()
    try:
        wait_until(lambda: harness.source.call("XLEN s") > 100)
        for _ in range(3):
            assert harness.import_outcomes()["s"] in (ImportOutcome.BEHIND, ImportOutcome.IDENTICAL)
    finally:
        stop.set()
        worker.join()
    assert harness.import_outcomes(quick=True) == {"s": ImportOutcome.IDENTICAL}
    harness.assert_identical("s")


def test_import_overwrites_only_its_own_unused_copies(harness):
    for key in ("appended", "read", "replaced"):
        harness.write(*build_xadds(key, 1, 2), f"XGROUP CREATE {key} g 0")
    harness.run_import()
    harness.target.send(
        "XADD appended 3-1 new here",
        "XREADGROUP GROUP g c STREAMS read >",
        "DEL replaced",
        "XADD replaced 1-1 own entry",
        "SET text mine",
        "XIMPORT MARK foreign elsewhere:6379/0",
    )
    assert [harness.target.read() for _ in range(6)][-1] == "+OK"
    rejected_keys = ["appended", "foreign", "read", "replaced", "text"]
    before = [harness.target.call(f"XINFO STREAM {key} FULL") for key in rejected_keys]
    harness.write(*(f"XADD {key} 9-1 f v" for key in [*rejected_keys, "new\x1b[2J"]))

    result = harness.run_import_cli("--prune")
    assert result.returncode == 1
    assert result.stderr.splitlines() == [
        "appended (db 0): its copy has been used in Tidelog since the last import",
        "foreign (db 0): it was imported from elsewhere:6379/0",
        "read (db 0): its copy has been used in Tidelog since the last import",
        "replaced (db 0): Tidelog has a key of this name that was not imported",
        "text (db 0): Tidelog has a key of this name that was not imported",
    ]
    assert result.stdout.endswith("1 stream verified as identical.\n5 streams not imported.\n")
    assert [harness.target.call(f"XINFO STREAM {key} FULL") for key in rejected_keys] == before


def test_import_prune_deletes_only_unused_orphans(harness):
    harness.write(*build_xadds("gone", 1, 2), *build_xadds("used", 1, 2))
    harness.run_import()
    harness.write("FLUSHALL")
    harness.target.call("XADD used * f v")
    assert harness.import_outcomes() == {"gone": ImportOutcome.ORPHANED}
    assert harness.target.call("XLEN gone") == 2
    assert harness.import_outcomes(prune=True) == {"gone": ImportOutcome.PRUNED}
    assert harness.target.call("KEYS *") == [b"used"]


def test_import_filters_by_pattern_and_database(harness):
    harness.write("SELECT 20", *build_xadds("jobs:1", 1, 2), *build_xadds("logs", 1, 2))
    assert "last database is 15" in harness.run_import()["logs"].reason
    harness.source_url += "/20"
    harness.target_url += "/0"
    [record] = map(
        json.loads, harness.run_import_cli("--match", "jobs:*", "--json").stdout.splitlines()
    )
    assert (record["stream"], record["outcome"]) == ("jobs:1", "identical")
    assert harness.target.call("KEYS *") == [b"jobs:1"]


def test_import_rejects_only_stream_with_oversized_entry(harness):
    harness.write([b"XADD", b"huge", b"1-1", b"f", b"v" * 2**24], *build_xadds("s", 1, 2))
    results = harness.run_import()
    assert "entry 1-1 is over Tidelog's limit" in results["huge"].reason
    assert results["s"].outcome == ImportOutcome.IDENTICAL


@pytest.mark.parametrize(
    ("source", "target", "code", "message"),
    [
        ("http://127.0.0.1", "{target}", 1, "the source must be a URL such as"),
        ("{source}", "{source}", 1, "is not Tidelog"),
        ("redis://127.0.0.1:{free}", "{target}", 4, "cannot communicate with the source"),
        ("{source}", "redis://127.0.0.1:{grpc}", 4, "does not speak RESP; check the port"),
        ("redis://reader:secret2@127.0.0.1:{port}", "{target}", 6, "valid user and password"),
    ],
)
def test_import_reports_connection_errors_in_one_line(
    harness, redis_server, target_node, source, target, code, message
):
    names = {"source": harness.source_url, "target": harness.target_url, "port": redis_server.port}
    [names["free"]] = allocate_ports(1)
    names["grpc"] = target_node.grpc_port
    result = run_cli("import", source.format(**names), "--to", target.format(**names))
    [line] = result.stderr.splitlines()
    assert (result.returncode, message in line, "secret" in line) == (code, True, False), line
