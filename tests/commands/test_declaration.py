"""What `command` derives from a declaration, and which declarations it rejects."""

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.commands.declaration import command, declare_local
from tidelog_node.commands.flags import FAST, NO_KEY_ACCESS, READ, WRITE
from tidelog_node.commands.request import NO_KEYS, build_table
from tidelog_node.datatypes.string import StringValue
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request


def test_command_needs_only_one_function(tmp_path):
    @command("STRLEN key", "Return the length of a string.", "string", READ | FAST)
    def execute_strlen(context, args):
        value = context.keyspace.get_typed(context.db, args.read_bytes(), StringValue)
        return 0 if value is None else value.size

    assert execute_strlen.categories == ["string", "read", "fast"]
    with LocalMachine(tmp_path / "state") as machine:
        machine("SET a four", db=3)
        for db, expected in [(3, 4), (0, 0)]:
            request = execute_strlen.create_request(db, build_args("STRLEN a"))
            assert to_plain(machine.submit(request)) == expected


@pytest.mark.parametrize(
    ("syntax", "name", "arity", "keys"),
    [
        ("HGET key field", "hget", 3, (1, 1, 1)),
        ("HDEL key field [field ...]", "hdel", -3, (1, 1, 1)),
        ("SUNION key [key ...]", "sunion", -2, (1, -1, 1)),
        ("RENAMENX key newkey", "renamenx", 3, (1, 2, 1)),
        ("OBJECT ENCODING key", "object|encoding", 3, (2, 2, 1)),
        ("LOLWUT [VERSION version]", "lolwut", -1, NO_KEYS),
    ],
)
def test_declare_local_derives_metadata_from_syntax(syntax, name, arity, keys):
    spec = declare_local(syntax, "")
    assert (spec.name, spec.arity, spec.keys) == (name, arity, keys)


@pytest.mark.parametrize(
    "syntax",
    [
        "MSET key value [key value ...]",
        "BLPOP key [key ...] timeout",
        "ZUNION numkeys key [key ...]",
        "SORT key [STORE destkey]",
    ],
)
def test_declare_local_rejects_syntax_with_ambiguous_keys(syntax):
    with pytest.raises(ValueError, match="declare its keys"):
        declare_local(syntax, "")


def test_command_rejects_write_without_key_access():
    with pytest.raises(ValueError, match="must declare its key access"):
        command("LPOP key", "", "list", WRITE)
    with pytest.raises(ValueError, match="has keys"):
        command("LPOP key", "", "list", WRITE, access=NO_KEY_ACCESS)


def test_build_table_rejects_duplicate_name():
    with pytest.raises(ValueError, match="'ping' is declared twice"):
        build_table([declare_local("PING", ""), declare_local("PING [message]", "")])


@pytest.mark.parametrize(
    "line",
    [
        *("SET a v NX XX", "SET a v EX", "SET a v EX 0", "SETEX a x v", "INCRBY a x"),
        *("EXPIRE a x", "PEXPIREAT a 1 NX XX", "FLUSHDB now", "FLUSHALL SYNC ASYNC"),
        *("EVALSHA unknown 1 a", "ACL SETUSER a\0b"),
    ],
)
def test_parse_request_rejects_write_that_version_1_cannot_decode(line):
    with pytest.raises(CommandError):
        parse_request(0, build_args(line))
