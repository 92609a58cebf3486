"""The stream commands of the CLI, against a real node."""

import json
import os
import pty
import re
import shlex
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner

from tests.support.cluster import (
    TIDELOG_COMMAND,
    Cluster,
    allocate_ports,
    build_environment,
    run_cli,
    wait_until,
)
from tests.support.load import assert_failure, assert_success
from tidelog_node.cli.main import main

CONTROL_BYTES = b"\x1b[2J\x07\r\n\xc2\x9b\xff"
ESCAPED_TEXT = "\\x1b[2J\\x07\\r\\n\\u009b\\xff"


@pytest.fixture
def client(shared_node):
    with shared_node.connect_redis() as client:
        yield client


@pytest.fixture
def cli(shared_node):
    """Return a function that runs a command in-process, and returns its stdout or its error."""

    def run(*args, status=0):
        result = CliRunner().invoke(main, [*map(str, args), "--address", shared_node.grpc_address])
        assert result.exit_code == status, result.output or result.exception
        assert result.exception is None or isinstance(result.exception, SystemExit)
        return result.stderr if status else result.stdout

    return run


@pytest.fixture
def start_cli(shared_node):
    processes = []

    def start(*args, **streams):
        command = [*TIDELOG_COMMAND, *args, "--address", shared_node.grpc_address]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        processes.append(subprocess.Popen(command, env=build_environment(), **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def parse_table(output):
    return [line.split() for line in output.splitlines()]


def read_raw_entries(node, key):
    with node.connect_redis() as client:
        client.set_response_callback("XRANGE", lambda reply, **_: reply)
        return client.xrange(key)


def test_status_reports_healthy_leader(cli, shared_node):
    [status_record] = parse_json_lines(cli("status", "--json"))
    assert (status_record["role"], status_record["ready"]) == ("leader", True)
    assert status_record["members"][0]["endpoints"]["grpc"] == shared_node.grpc_address
    output = cli("status")
    assert output.startswith("Healthy")
    assert parse_table(output)[-1][:3] == ["1", "leader", "yes"]


def test_streams_groups_and_pending_list_their_records(cli, client, key):
    ids = [client.xadd(f"{key}:b", {"n": n}).decode() for n in range(3)]
    client.xadd(f"{key}:a", {"n": 1}, id="1-1")
    client.set(f"{key}:text", "not a stream")
    client.xgroup_create(f"{key}:b", "g", "0")
    for consumer in ("ann", "bob"):
        client.xreadgroup("g", consumer, {f"{key}:b": ">"}, count=1)

    assert parse_table(cli("streams", f"{key}:*"))[1:] == [
        [f"{key}:a", "1", "0", "1-1", "1-1"],
        [f"{key}:b", "3", "1", ids[0], ids[2]],
    ]
    assert [
        record["length"] for record in parse_json_lines(cli("streams", f"{key}:*", "--json"))
    ] == [1, 3]
    assert parse_table(cli("groups", f"{key}:b"))[1:] == [[f"{key}:b", "g", "1", "2", "2", ids[1]]]
    assert [row[:2] for row in parse_table(cli("groups", f"{key}:b", "g"))[1:]] == [
        ["ann", "1"],
        ["bob", "1"],
    ]
    assert [row[:2] for row in parse_table(cli("pending", f"{key}:b", "g"))[1:]] == [
        [ids[0], "ann"],
        [ids[1], "bob"],
    ]
    [record] = parse_json_lines(cli("pending", f"{key}:b", "g", "--consumer", "bob", "--json"))
    assert (record["id"], record["deliveries"]) == (ids[1], 1)
    assert cli("pending", f"{key}:b", "g", "--min-idle", "1h", "--json") == ""


def test_pending_truncates_table_but_not_json(cli, client, key):
    pipeline = client.pipeline(transaction=False)
    for number in range(1005):
        pipeline.xadd(key, {"n": number})
    pipeline.xgroup_create(key, "g", "0").xreadgroup("g", "c", {key: ">"}).execute()
    assert len(parse_table(cli("pending", key, "g"))) == 1 + 1000
    assert len(parse_table(cli("pending", key, "g", "--limit", 1002))) == 1 + 1002
    assert len(parse_json_lines(cli("pending", key, "g", "--json"))) == 1005


def test_add_accepts_both_field_forms_and_tail_prints_last_entries(cli, key):
    assert cli("add", key, "item", "a=b", "item", "", "--id", "1-1") == "1-1\n"
    cli("add", key, "item=a b", "url=x?y=z", "--id", "2")
    assert cli("tail", key) == '1-1  item="a=b" item=""\n2-0  item="a b" url="x?y=z"\n'
    assert parse_json_lines(cli("tail", key, "-n", 1, "--json")) == [
        {"id": "2-0", "fields": {"item": "a b", "url": "x?y=z"}}
    ]
    assert cli("tail", key, "-n", 0) == ""
    cli("add", key, "n", "3", "--maxlen", 1)
    assert len(parse_table(cli("tail", key))) == 1


def test_commands_escape_control_characters(cli, client, key):
    name = key.encode() + CONTROL_BYTES
    client.xadd(name, {CONTROL_BYTES: CONTROL_BYTES, b"text": CONTROL_BYTES[:-1]})
    client.xgroup_create(name, CONTROL_BYTES, "0")
    client.xreadgroup(CONTROL_BYTES, CONTROL_BYTES, {name: ">"})
    stream, group = os.fsdecode(name), os.fsdecode(CONTROL_BYTES)
    for args in (
        ["streams", f"{key}*"],
        ["groups", stream],
        ["groups", stream, group],
        ["pending", stream, group],
        ["tail", stream],
    ):
        assert ESCAPED_TEXT in cli(*args)
        for output in (cli(*args), cli(*args, "--json")):
            assert all(line.isprintable() for line in output.split("\n"))
    assert ESCAPED_TEXT in cli("tail", stream + "?", status=7)


def test_export_then_add_is_lossless(cli, client, shared_node, key, tmp_path):
    client.execute_command("XADD", key, "0-1", "a", "1", "a", "2", "", "")
    client.xadd(key, {bytes(range(256)): bytes(range(256)), "json": '{"base64": "AA=="}'})
    client.xadd(key, {"id": "1-1", "fields": "é\u2028"}, id=f"{2**64 - 1}-{2**64 - 1}")
    file = tmp_path / "entries.jsonl"
    cli("export", key, "--output", file)
    assert cli("export", key) == file.read_text()
    assert len(parse_json_lines(cli("export", key, "--start", "1", "--end", 2**63))) == 1

    assert cli("add", f"{key}:copy", "--file", file) == "Added 3 entries.\n"
    original = read_raw_entries(shared_node, key)
    assert read_raw_entries(shared_node, f"{key}:copy") == original

    client.xadd(f"{key}:used", {"n": 1}, id="5-5")
    assert "line 1: the ID 0-1 is not greater than 5-5" in cli(
        "add", f"{key}:used", "-f", file, status=1
    )
    cli("add", f"{key}:used", "--file", file, "--new-ids")
    added = read_raw_entries(shared_node, f"{key}:used")[1:]
    assert [fields for _, fields in added] == [fields for _, fields in original]


def test_add_appends_nothing_from_file_with_invalid_line(cli, client, key, tmp_path):
    file = tmp_path / "entries.jsonl"
    file.write_text('{"n": 1}\n\n{"n": 2\n')
    error = cli("add", key, "--file", file, status=1)
    assert "line 3: not JSON" in error
    assert "Nothing was added" in error
    assert not client.exists(key)


def test_add_appends_from_pipe_until_invalid_line(start_cli, client, key):
    process = start_cli("add", key)
    process.stdin.write(b'\xef\xbb\xbf{"n": 1}\r\n')
    process.stdin.flush()
    wait_until(lambda: client.xlen(key) == 1)
    _, error = process.communicate(b'{"n": 2}\n[]\n{"n": 3}\n')
    assert process.returncode == 1
    assert b"line 3" in error
    assert b"2 entries were added" in error
    assert client.xlen(key) == 2


def test_add_shows_progress_bar_on_terminal(start_cli, key, tmp_path):
    file = tmp_path / "entries.jsonl"
    file.write_text('{"n": 1}\n' * 3000)
    master_fd, slave_fd = pty.openpty()
    process = start_cli("add", key, "--file", str(file), stderr=slave_fd)
    os.close(slave_fd)
    output = b""
    with suppress(OSError), open(master_fd, "rb", buffering=0) as reader:  # EOF raises OSError.
        while data := reader.read(4096):
            output += data
    assert b"Adding" in output
    assert process.communicate()[0] == b"Added 3,000 entries.\n"


def test_tail_follows_until_interrupted(start_cli, client, key):
    for number in (1, 2):
        client.xadd(key, {"n": number}, id=number)
    process = start_cli("tail", key, "-f", "-n", "1")
    assert process.stdout.readline() == b"2-0  n=2\n"
    client.xadd(key, {"n": 3}, id=3)
    assert process.stdout.readline() == b"3-0  n=3\n"
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=30) == (b"", b"")
    assert process.returncode == 130


def test_consume_acks_printed_entries_and_fetches_no_more(cli, client, key):
    for number in range(1, 6):
        client.xadd(key, {"n": number}, id=number)
    assert "--create" in cli("consume", key, "g", status=7)

    assert cli("consume", key, "g", "--create", "--no-ack", "-n", 2) == "1-0  n=1\n2-0  n=2\n"
    assert client.xpending(key, "g")["pending"] == 2
    client.xdel(key, "1-0")
    assert cli("consume", key, "g", "-n", 3) == "1-0  (deleted)\n2-0  n=2\n3-0  n=3\n"
    assert client.xpending(key, "g")["pending"] == 0

    client.xreadgroup("g", "crashed", {key: ">"}, count=1)
    client.xclaim(key, "g", "crashed", 0, ["4-0"], idle=3_600_000)
    output = cli("consume", key, "g", "--claim-idle", "30m", "-n", 2, "--json")
    assert [record["id"] for record in parse_json_lines(output)] == ["4-0", "5-0"]
    assert cli("consume", key, "g", "--idle-timeout", "50ms") == ""


def test_consume_does_not_ack_entry_it_cannot_print(start_cli, client, key):
    client.xgroup_create(key, "g", "0", mkstream=True)
    process = start_cli("consume", key, "g")
    process.stdout.close()
    client.xadd(key, {"n": 1})
    assert process.wait(30) == 1
    assert process.stderr.read() == b""
    assert client.xpending(key, "g")["pending"] == 1


def test_policy_sets_shows_and_deletes_policies(cli, key):
    retention = ["--max-age", "1h30m", "--maxlen", "5", "--max-bytes", "2GiB", "--acked"]
    rules = ["--redeliver", "30s", "--retry-delay", "2s", "--max-deliveries", "5"]
    rules += ["--dead-letter", f"dead:{key}", "--consumer-ttl", "1d", "--order-by", "user"]
    rules += ["--backoff", "1.5", "10m"]
    cli("policy", "set", f"{key}:*", *retention)
    cli("policy", "set", f"{key}:*", "--group", "b*", *rules)

    assert parse_table(cli("policy", "get", f"{key}:a"))[1] == [f"{key}:*", "-", *retention]
    assert parse_table(cli("policy", "get", f"{key}:a", "--group", "bill"))[1] == [
        f"{key}:*",
        "b*",
        *rules,
    ]
    own_policies = [
        record
        for record in parse_json_lines(cli("policy", "list", "--json"))
        if key in record["pattern"]
    ]
    assert {record["max_age_ms"] or record["redeliver_ms"] for record in own_policies} == {
        5_400_000,
        30_000,
    }

    cli("policy", "delete", f"{key}:*")
    cli("policy", "delete", f"{key}:*", "--group", "b*")
    cli("policy", "delete", f"{key}:*", status=7)
    cli("policy", "get", f"{key}:a", status=7)


def test_locks_lists_locked_keys(cli, client, key):
    cli("policy", "set", key, "--group", "g", "--order-by", "user")
    first_id, _ = (client.xadd(key, {"user": "ada"}).decode() for _ in range(2))
    client.xgroup_create(key, "g", "0")
    client.xreadgroup("g", "worker", {key: ">"})
    assert parse_table(cli("locks", key, "g"))[1:] == [["ada", first_id, "worker", "1"]]
    cli("policy", "delete", key, "--group", "g")


def test_recurring_schedule_can_be_set_listed_and_deleted(cli, key):
    rule = ["--cron", "0 9 * * *", "--time-zone", "Asia/Tokyo", "--start", "2100-01-01T00:00Z"]
    cli("recurring", "set", key, "report", *rule, "task=report")
    cli("recurring", "set", key, "poll", "--every", "1h", "--catch-up", "0", "task=poll")
    poll, report = parse_json_lines(cli("recurring", "list", key, "--json"))
    assert (poll["every_ms"], poll["catch_up_ms"]) == (3_600_000, 0)
    assert (report["next_unix_ms"], report["fields"]) == (4102444800000, {"task": "report"})
    assert "0 9 * * * (Asia/Tokyo)" in cli("recurring", "list", key)
    for name in ("poll", "report"):
        cli("recurring", "delete", key, name)
    assert "no recurring schedule" in cli("recurring", "delete", key, "poll", status=7)


def test_add_and_schedule_deduplicate_by_idempotency_key(cli, key):
    for command in (["add", key], ["schedule", key, "--delay", "1h"]):
        outputs = [cli(*command, "n=1", "--idempotency-key", name) for name in "aba"]
        assert outputs[0] == outputs[2] != outputs[1]


def test_export_takes_times_and_ages(cli, key):
    cli("add", key, "--id", "1000000000000-0", "n=old")
    cli("add", key, "n=new")
    for option, value, expected in [("--end", "2010-01-01", "old"), ("--start", "1h", "new")]:
        rows = parse_json_lines(cli("export", key, option, value))
        assert [row["fields"] for row in rows] == [{"n": expected}]
    assert "ISO 8601" in cli("export", key, "--start", "2010-13-01", status=2)


def test_schedule_entries_can_be_listed_and_cancelled(cli, client, key):
    late = cli("schedule", key, "--at", "2100-01-01T01:00+01:00", "n=3").strip()
    start_ms = 1000 * time.time()
    [soon] = parse_json_lines(cli("schedule", key, "--delay", "1h", "n", "2", "--json"))
    assert 0 <= soon["due_ms"] + 1 - start_ms - 3_600_000 < 60_000
    assert parse_json_lines(cli("scheduled", key, "--json")) == [
        soon | {"fields": {"n": "2"}},
        {"handle": late, "due_ms": 4_102_444_800_000, "fields": {"n": "3"}},
    ]
    assert [row[::2] for row in parse_table(cli("scheduled", key))[1:]] == [
        [soon["handle"], "n=2"],
        [late, "n=3"],
    ]
    assert cli("unschedule", key, late, soon["handle"]) == "Cancelled 2.\n"
    cli("unschedule", key, late, status=7)

    cli("schedule", key, "--delay", "10ms", "n=1")
    assert [fields for _, fields in wait_until(lambda: client.xrange(key))] == [{b"n": b"1"}]


def test_redrive_redelivers_only_to_original_groups(cli, client, key):
    dead_letter_key = f"{key}:dead"
    cli("policy", "set", key, "--group", "*", "--dead-letter", dead_letter_key)
    ids = [client.xadd(key, {"n": number}) for number in range(150)]
    for group in ("a", "b", "gone", "content"):
        client.xgroup_create(key, group, "0")
        client.xreadgroup(group, "worker", {key: ">"})
        if group != "content":
            client.execute_command("XNACK", key, group, "FATAL", "IDS", len(ids), *ids)
    wait_until(lambda: client.xlen(dead_letter_key) == 450)
    client.xgroup_destroy(key, "gone")

    def consume_ids(group):
        output = cli("consume", key, group, "--json", "--idle-timeout", "1ms")
        return [record["id"].encode() for record in parse_json_lines(output)]

    assert cli("redrive", dead_letter_key, "--group", "b") == "Redrove 150.\n"
    assert (consume_ids("a"), consume_ids("b")) == ([], ids)
    assert "150 for the deleted group 'gone'" in cli("redrive", dead_letter_key, status=1)
    assert (consume_ids("a"), consume_ids("content")) == (ids, [])
    assert client.xlen(dead_letter_key) == 150
    cli("policy", "delete", key, "--group", "*")


def test_redrive_continues_when_a_page_exceeds_the_byte_limit_of_one_call(cli, client, key):
    dead_letter_key = f"{key}:dead"
    cli("policy", "set", key, "--group", "*", "--dead-letter", dead_letter_key)
    ids = [client.xadd(key, {"data": b"x" * size}) for size in (8 << 20, 8 << 20, 1)]
    client.xgroup_create(key, "g", "0")
    client.execute_command("XNACK", key, "g", "FATAL", "IDS", len(ids), *ids, "FORCE")
    assert "3 that the group has yet to process" in cli("redrive", dead_letter_key, status=1)
    client.xgroup_setid(key, "g", "$")
    assert cli("redrive", dead_letter_key) == "Redrove 3.\n"
    cli("policy", "delete", key, "--group", "*")


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        ("add KEY lonely", 2, "has no value"),
        ("add KEY a b --id soon", 2, "not an entry ID"),
        ("add KEY a b --id 0-0", 1, "greater than 0-0"),
        ("add KEY --file /no/such/file", 2, "No such file"),
        ("add KEY:text a b", 1, "WRONGTYPE"),
        ("tail KEY -n -1", 2, "not a count"),
        ("tail KEY", 7, "there is no stream"),
        ("export KEY", 7, "there is no stream"),
        ("groups KEY", 7, "there is no stream"),
        ("pending KEY g", 7, "NOGROUP"),
        ("pending KEY g --min-idle 30", 2, "with a unit"),
        ("policy set KEY --redeliver 1s", 2, "needs --group"),
        ("policy set KEY --group g --acked", 2, "cannot be used with --group"),
        ("policy set KEY --group g --max-deliveries 3", 1, "DEADLETTER"),
        ("schedule KEY a b", 2, "one of --delay and --at"),
        ("schedule KEY a b --at 1900000000", 2, "Unix milliseconds"),
        ("status --tls-cert pyproject.toml", 2, "must be given together"),
    ],
)
def test_commands_report_invalid_input_with_message_and_exit_code(
    cli, client, key, args, status, message
):
    client.set(f"{key}:text", 1)
    assert message in cli(*args.replace("KEY", key).split(), status=status)


def test_command_line_page_examples_match_output(cli):
    page = Path(__file__).parents[2].joinpath("docs/command-line.md").read_text()
    examples = re.findall(r"^\$ tidelog (.*)\n((?:[^$`].*\n)*)", page, re.MULTILINE)
    assert len(examples) == page.count("$ tidelog") > 0
    for command, output in examples:
        assert cli(*shlex.split(command), "--db", 13) == output


def test_status_reports_unreachable_cluster():
    [port] = allocate_ports(1)
    error = assert_failure(
        run_cli("status", "--address", f"127.0.0.1:{port}", "--timeout", 0.2), status=4
    )
    assert str(port) in error
    assert len(error.splitlines()) == 1
    assert_failure(run_cli("status", "--address", "host:port"), status=2)


def test_status_responds_without_quorum(tmp_path):
    with Cluster(tmp_path, start=False) as cluster:
        cluster.nodes[0].start()
        wait_until(lambda: cluster.nodes[0].get_http_status("/healthz"))
        run = cluster.run_cli("status")
    assert "knows no leader" in assert_failure(run, status=4)
    assert run.stdout.startswith("Not serving")


def test_streams_requires_password_and_respects_acl(tmp_path):
    with Cluster(tmp_path, size=1, env={"TIDELOG_PASSWORD": "sesame"}) as cluster:
        client, address = cluster.nodes[0].connect_redis(), ("--address", cluster.grpc_addresses)
        for name in ("app:jobs", "secret"):
            client.xadd(name, {"n": 1})
        client.execute_command("ACL", "SETUSER", "app", "on", ">word", "~app:*", "+@all")
        assert "TIDELOG_PASSWORD" in assert_failure(run_cli("streams", *address), status=6)
        listing = assert_success(
            run_cli("streams", *address, "--user", "app", "--password", "word")
        )
        assert [row[0] for row in parse_table(listing)[1:]] == ["app:jobs"]
