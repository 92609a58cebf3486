"""The markers with which `tidelog import` recognizes its unused copies of values."""

import pytest

from tests.support.machine import LocalMachine
from tidelog_node.keyspace.layout import VALUE_DATA

CREATE_COMMANDS = ["SET k v", "HSET k f v", "RPUSH k a", "SADD k a", "ZADD k 1 a"]
NOT_A_COPY = "ERR the key is not an unchanged import from this origin"


@pytest.fixture
def machine(tmp_path):
    with LocalMachine(tmp_path) as machine:
        yield machine


def list_value_records(machine):
    machine.collect_garbage()
    return machine.state.keyspace.records.scan_prefix(VALUE_DATA)


@pytest.mark.parametrize("create_command", CREATE_COMMANDS)
def test_marker_is_stored_and_is_freed_with_its_key(machine, create_command):
    machine(create_command)
    machine.reopen()
    assert machine("XIMPORT ORIGIN k") == [None, 0]
    assert machine("XIMPORT MARKVALUE k source") == "OK"
    machine.reopen()
    assert (machine("XIMPORT ORIGIN k"), machine("KEYS *")) == (["source", 1], ["k"])
    machine("PEXPIRE k 10")
    assert machine("XIMPORT ORIGIN k") == ["source", 0]
    machine.advance_time(20)
    assert (machine("XIMPORT ORIGIN k"), list_value_records(machine)) == (None, [])


@pytest.mark.parametrize("delete_command", ["DEL k", "FLUSHDB", "XIMPORT MARKVALUE k source"])
@pytest.mark.parametrize(
    ("create_command", "empty_command"),
    list(zip(CREATE_COMMANDS[1:], ["HDEL k f", "LPOP k", "SPOP k 5", "ZPOPMIN k"], strict=True)),
)
def test_emptied_copy_leaves_tombstone(machine, create_command, empty_command, delete_command):
    for command in ("DEL k", create_command, "XIMPORT MARKVALUE k source", empty_command):
        machine(command)
    assert (machine("EXISTS k"), machine("XIMPORT ORIGIN k")) == (0, ["source", 0])
    machine.reopen()
    assert machine("XIMPORT FIELDS k source f v -1") == NOT_A_COPY
    machine(delete_command)
    assert (machine("XIMPORT ORIGIN k"), list_value_records(machine)) == (None, [])


@pytest.mark.parametrize("command", ["COPY zset k", "ZUNIONSTORE k 1 zset"])
def test_tombstone_survives_overwrite_of_its_key(machine, command):
    for setup_command in ("ZADD zset 1 a", "ZADD k 1 a", "XIMPORT MARKVALUE k source", "ZPOPMIN k"):
        machine(setup_command)
    assert machine(command) == 1
    machine("ZPOPMIN k")
    assert (machine("EXISTS k"), machine("XIMPORT ORIGIN k")) == (0, ["source", 0])


def test_field_expiry_is_not_a_use_of_the_copy(machine):
    assert machine("XIMPORT FIELDS k source a 1 10 b 2 50 c 3 -1") == "OK"
    assert machine("XIMPORT FIELDS k source c 3 0") == "OK"
    machine.advance_time(20)
    assert (machine("HKEYS k"), machine("XIMPORT ORIGIN k")) == (["b"], ["source", 1])
    machine.advance_time(50)
    assert machine("XIMPORT ORIGIN k") is None


def test_field_expiry_does_not_hide_a_use_of_the_copy(machine):
    machine("XIMPORT FIELDS k source a 1 10")
    machine("HSET k b 2")
    machine.advance_time(20)
    assert (machine("HKEYS k"), machine("XIMPORT ORIGIN k")) == (["b"], ["source", 0])


def test_ximport_rejects_other_keys_and_invalid_arguments(machine):
    for command in ("HSET own f v", "XIMPORT FIELDS copy source f v -1", "XADD s * f v"):
        machine(command)
    assert machine("XIMPORT FIELDS own source f new -1") == NOT_A_COPY
    assert machine("XIMPORT FIELDS copy other f new -1") == NOT_A_COPY
    assert machine("XIMPORT MARKVALUE s source").startswith("WRONGTYPE")
    assert machine("XIMPORT FIELDS copy source f new -1 g").startswith("ERR wrong number")
    assert machine("XIMPORT FIELDS copy source f new -2").startswith("ERR value is not")
    assert machine(f"XIMPORT MARKVALUE own {'o' * 513}") == "ERR origin is longer than 512 bytes"
    assert [machine(f"HGET {key} f") for key in ("own", "copy")] == ["v", "v"]
