"""`tidelog recover` as an operator runs it: in a new process, on a log that was never replayed."""

import json
import signal
import subprocess
import tarfile
from contextlib import closing

import pytest
from librt.strings import BytesWriter
from msgspec.structs import replace

import tidelog
from tests.fixtures.password_hashes import mask_password_hashes
from tests.support.cluster import PYTHON, Cluster, build_environment, run_cli, wait_until
from tests.support.load import assert_failure, assert_success
from tests.support.machine import build_args
from tests.support.sample_data import FIXTURES_DIRECTORY, dump_state, populate_node
from tidelog_node.cluster.data_directory import (
    STATE_DIRECTORY,
    read_applied_state,
    read_identity,
    write_identity,
)
from tidelog_node.cluster.frames import PROPOSAL, encode_frame
from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.raft.entries import COMMAND, Entry
from tidelog_node.raft.storage import WriteBatch
from tidelog_node.server.offline import check_directory, describe_log_entry, recover_directory
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.log_codec import encode_request
from tidelog_node.storage.store import Store
from tidelog_node.wal.disk import LocalDisk
from tidelog_node.wal.log import open_log

PROPOSER_ID = 77

# Runs the command line with one command or timer replaced by a fault, as a bug would cause.
FAULTY_CLI = """
import os, signal, sys
from tidelog_node.cli.main import main
from tidelog_node.keyspace.timers import EXPIRY_TIMER
from tidelog_node.server.replay import Replayer
from tidelog_node.state_machine import command_table

def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def fail(*_):
    raise ZeroDivisionError("injected")

target, fault = sys.argv[1], globals()[sys.argv[2]]
if target == "expiry":
    fire_timer = Replayer._fire_timer
    Replayer._fire_timer = lambda replayer, kind, payload, fire: fire_timer(
        replayer, kind, payload, fault if kind == EXPIRY_TIMER else fire
    )
else:
    spec = next(spec for spec in command_table.SPECS if spec.name == target)
    spec.parse = fault
main(sys.argv[3:])
"""


def run_faulty_cli(target, fault, *args):
    command = [PYTHON, "-c", FAULTY_CLI, target, fault, *map(str, args)]
    return subprocess.run(
        command, env=build_environment(), capture_output=True, text=True, timeout=60
    )


@pytest.fixture
def node(tmp_path):
    """A stopped node with the released build's data directory."""
    with Cluster(tmp_path, size=1, start=False) as cluster:
        with tarfile.open(FIXTURES_DIRECTORY / "v1" / "data.tar.xz") as archive:
            archive.extractall(tmp_path, filter="data")
        yield cluster.nodes[0]


def append_commands(node, *commands):
    """Append one proposal for each command, a second apart. Return the first one's index."""
    disk = LocalDisk(node.data_directory)
    with closing(Store.open(node.data_directory / STATE_DIRECTORY)) as store:
        log, stored = open_log(
            disk, read_applied_state(store, read_identity(disk)).get_snapshot_metadata()
        )
    log_metadata, entries = stored.log_metadata, []
    for sequence, command in enumerate(commands, 1):
        out = BytesWriter()
        encode_request(command_table.parse_request(0, build_args(command)), out)
        data = encode_frame(PROPOSAL, [PROPOSER_ID, 1, sequence]) + out.getvalue()
        time_ms = log_metadata.last_time_ms + 1000 * sequence
        entries.append(
            Entry(log_metadata.last_index + sequence, stored.term, time_ms, COMMAND, data)
        )
    with closing(log):
        log.write(WriteBatch(stored.term, stored.voted_for, None, 0, entries))
    return entries[0].index


def test_recover_applies_every_kind_of_write_and_timer(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        [node] = cluster.nodes
        client = node.connect_redis()
        populate_node(client)
        with tidelog.connect(node.grpc_address) as session:
            session.stream("audit").append({"step": "3"})
        client.publish("channel", "message")
        lock = client.lock("scripted")
        lock.acquire()
        lock.release()
        client.set("transient", 1, px=1)
        client.execute_command("XSCHEDULE", "audit", "DELAY", 1, "step", 4)
        wait_until(lambda: client.xlen("audit") == 4)
        expected = dump_state(node)
        node.kill()

        assert_success(run_cli("recover", node.data_directory, "--yes"))
        assert read_identity(LocalDisk(node.data_directory)).cluster_version == 2
        cluster.start()
        assert dump_state(node) == expected


def test_recover_finishes_a_failed_recovery_of_the_released_build(node):
    disk = LocalDisk(node.data_directory)
    write_identity(disk, replace(read_identity(disk), is_recovering=True))
    assert "run `tidelog recover` again" in check_directory(node.data_directory)
    assert_success(run_cli("recover", node.data_directory, "--yes"))
    node.start(wait=True)
    expected = json.loads((FIXTURES_DIRECTORY / "v1" / "answers.json").read_text())
    assert mask_password_hashes(dump_state(node)) == mask_password_hashes(expected)
    assert node.connect_redis(username="app", password="fixture-password").xlen("jobs:mail") == 1


def test_recover_skips_an_entry_that_gets_the_process_killed(node):
    index = 1 + append_commands(node, "SET before 1", "GETDEL before", "SET after 2")
    identity = read_identity(LocalDisk(node.data_directory))
    killed = run_faulty_cli("getdel", "kill", "recover", node.data_directory, "--yes")
    assert killed.returncode == -signal.SIGKILL
    assert read_identity(LocalDisk(node.data_directory)) == identity
    assert f"--skip-entry {index}" in assert_success(run_cli("check", node.data_directory))
    assert "db 0: GETDEL before" in assert_success(
        run_cli("check", node.data_directory, "--entry", index)
    )

    options = ["recover", node.data_directory, "--yes", "--skip-entry", index]
    assert "injected" in assert_success(run_faulty_cli("getdel", "fail", *options))
    node.start(wait=True)
    assert [node.connect_redis().get(key) for key in ("before", "after")] == [b"1", b"2"]


def test_recover_skips_only_the_timer_that_fails(node):
    index = 1 + append_commands(node, "SET transient 1 PX 1", "SET after 2")
    options = ["recover", node.data_directory, "--yes"]
    message = assert_failure(run_faulty_cli("expiry", "fail", *options))
    assert f"ZeroDivisionError('injected') at log entry {index}, in a timer" in message
    timer_id = message.split("--skip-timer ")[1].split("`")[0]
    output = assert_success(run_faulty_cli("expiry", "fail", *options, "--skip-timer", timer_id))
    assert output.count("Dropped a timer") == 1
    node.start(wait=True)
    assert node.connect_redis().get("after") == b"2"


def test_recover_rejects_an_index_that_it_cannot_skip(node):
    index = append_commands(node, "SET key value")
    for bad_index, message in [(1, "applied already"), (index + 1, "is not in the log")]:
        with pytest.raises(StartError, match=message):
            recover_directory(node.data_directory, [index, bad_index])
    assert not read_identity(LocalDisk(node.data_directory)).is_recovering


def test_describe_log_entry_truncates_long_commands(node):
    index = append_commands(node, "DEL " + "k" * 1000 + " key" * 5000)
    [_, line] = describe_log_entry(node.data_directory, index).splitlines()
    assert line == f"  db 0: DEL '{'k' * 64}'...(1,000 bytes){' key' * 10} ...(4,990 more)"


def test_recover_accepts_an_old_copy_that_check_rejects(node):
    disk = LocalDisk(node.data_directory)
    write_identity(disk, replace(read_identity(disk), old_copy_evidence="node 2 saw more"))
    with pytest.raises(CorruptionError, match="old copy, as node 2 saw more"):
        check_directory(node.data_directory)
    recover_directory(node.data_directory)
    assert "restored for a new cluster" in check_directory(node.data_directory)
