"""Executes the source examples of docs/contributing.md on a state machine."""

import re
from pathlib import Path

import pytest

from tests.support.machine import build_args, to_plain
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import READ_WRITE_ACCESS, WRITE
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import COMMAND_TABLE
from tidelog_node.versions import VERSION_1

PAGE = Path(__file__).parent.parent / "docs" / "contributing.md"
SOURCE_PATTERN = re.compile(r"^```py\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def examples():
    """The names that the page's examples define."""
    namespace = {"__name__": __name__}
    for source in SOURCE_PATTERN.findall(PAGE.read_text()):
        exec(compile(source, str(PAGE), "exec"), namespace)
    return namespace


def create_request(spec, command_line):
    return spec.create_request(0, build_args(command_line))


def test_command_example_returns_previous_string(examples, machine):
    spec = examples["execute_getset"]
    assert machine.submit(create_request(spec, "GETSET k first")) is None
    assert machine.submit(create_request(spec, "GETSET k second")) == b"first"
    assert machine("GET k") == "second"


def test_command_example_leaves_key_of_wrong_type_unchanged(examples, machine):
    machine("XADD s * field value")
    reply = machine.submit(create_request(examples["execute_getset"], "GETSET s text"))
    assert to_plain(reply).startswith("WRONGTYPE")
    assert machine("XLEN s") == 1


def test_command_example_is_applied_from_log(examples, machine, monkeypatch):
    spec = examples["execute_getset"]
    monkeypatch.setitem(COMMAND_TABLE, b"getset", spec)
    machine.apply_as_follower(create_request(spec, "GETSET k text"))
    assert machine("GET k") == "text"


def test_command_example_is_rejected_at_older_cluster_version(examples):
    request = create_request(examples["execute_getset"], "GETSET k text")
    with pytest.raises(CommandError) as error:
        request.check_proposal(VERSION_1)
    assert b"needs cluster version 2" in error.value.text


def test_data_type_example_survives_reopen_and_supports_generic_commands(examples, machine):
    @command("COUNT key", "Increment a counter.", "", WRITE, access=READ_WRITE_ACCESS)
    def execute_count(context, args):
        return examples["increment_counter"](context.keyspace, context.db, args.read_bytes())

    def register_counter_type():
        keyspace = machine.state.keyspace
        keyspace.types.register([examples["CounterType"](keyspace)])

    register_counter_type()
    for expected_count in (1, 2, 3):
        assert machine.submit(create_request(execute_count, "COUNT c")) == expected_count
        machine.reopen()
        register_counter_type()
    assert machine("TYPE c") == "counter"
    assert machine("GET c").startswith("WRONGTYPE")
    assert machine("RENAME c renamed") == "OK"
    assert machine.submit(create_request(execute_count, "COUNT renamed")) == 4
    assert machine("PEXPIRE renamed 10") == 1
    machine.advance_time(11)
    assert machine("DBSIZE") == 0
