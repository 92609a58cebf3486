"""Runs the archive's commands in process, and reads the directories that they restore."""

import time

from click.testing import CliRunner
from msgspec.structs import replace

from tests.frontends.http.http_client import MetricsScrape
from tests.support.cluster import wait_until
from tests.support.machine import build_args, to_plain
from tidelog_node.archive.objects import ArchiveHead, decode_object, encode_object
from tidelog_node.cli.main import main
from tidelog_node.keyspace.events import EventBus
from tidelog_node.settings import Settings
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.interface import AT_LOG_TIME
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.store import Store


def build_options(url, *options):
    return ["--archive", url, "--archive-interval", "50ms", *options]


def invoke_cli(*args, env=None, exit_code=0):
    """Return the output of `tidelog ARGS`, which must exit with `exit_code`."""
    result = CliRunner().invoke(main, list(map(str, args)), env=env, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def mark_time():
    """Return a Unix time in milliseconds that is after earlier writes and before later ones."""
    time.sleep(0.003)
    time_ms = int(time.time() * 1000)
    time.sleep(0.003)
    return time_ms


def read_metric(node, name):
    return MetricsScrape(node, None).get_value(f"archive_{name}")


def wait_until_archived(node):
    """Wait until the archive can be restored to the present. Return that time."""

    def read_restorable_ms():
        return read_metric(node, "restorable_timestamp_seconds") * 1000

    wait_until(read_restorable_ms, interval=0.05)
    time_ms = mark_time()
    wait_until(lambda: read_restorable_ms() > time_ms, interval=0.05)
    return time_ms


def read_object(path, content_type):
    return decode_object("", "/".join(path.parts[-3:]), path.read_bytes(), content_type)


def edit_head(path, **changes):
    head = replace(read_object(path, ArchiveHead), **changes)
    path.write_bytes(encode_object("/".join(path.parts[-3:]), head))


def query_directory(directory, *commands):
    """Return the replies to read `commands` on a restored data directory, at its own time."""
    store = Store.open(directory / "state")
    try:
        machine = CommandStateMachine(store, EventBus(), Settings.segment_bytes)
        requests = [parse_request(0, build_args(command)) for command in commands]
        return [to_plain(machine.read(request, AT_LOG_TIME)) for request in requests]
    finally:
        store.close()
