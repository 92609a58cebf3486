"""The replicated scripts and libraries, redis-py's locks, and a nearly full disk."""

from hashlib import sha1

import pytest
from redis.lock import Lock

from tests.support.machine import LocalMachine, build_args
from tidelog_node.format_constants import MAX_EVAL_CACHED_SCRIPTS
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.versions import VERSION_1, VERSION_2

# The scripts of redis-py 3.5 to 7.1.
OLD_EXTEND_DIGEST = "a4e8783852e6b949f9ef3a97212805108459a890"
OLD_REACQUIRE_DIGEST = "1cac51482acf5858da00f6d685d68f886cd6b6b2"


def compute_digest(source):
    return sha1(source.encode()).hexdigest()


def build_library(name, function_name, result=1):
    callback = f"function() return {result} end"
    return f"#!lua name={name}\nredis.register_function('{function_name}', {callback})"


def run_as_user(machine, user_name, *parts):
    request = parse_request(0, build_args(*parts))
    request.bind_user(user_name.encode())
    machine.apply_as_follower(request)


def test_scripts_and_libraries_survive_a_restart_until_flushed(machine):
    digests = [machine("SCRIPT", "LOAD", "return 1"), compute_digest("return 2")]
    machine("EVAL", "return 2", 0)
    machine("FUNCTION", "LOAD", build_library("library", "f", 3))
    machine("FLUSHALL")
    machine.reopen()
    assert [machine("EVALSHA", digest, 0) for digest in digests] == [1, 2]
    assert machine("FCALL f 0") == 3
    machine("SCRIPT FLUSH")
    machine("FUNCTION FLUSH")
    machine.reopen()
    assert machine("SCRIPT", "EXISTS", *digests) == [0, 0]
    assert machine("FCALL f 0") == "ERR Function not found"


def test_eval_evicts_the_least_recently_used_script(machine):
    loaded = machine("SCRIPT", "LOAD", "return 'loaded'")
    unused, used = "return 'unused'", "return 'used'"
    machine("EVAL", unused, 0)
    machine("EVAL", used, 0)
    for index in range(MAX_EVAL_CACHED_SCRIPTS):
        machine("EVAL", f"return {index}", 0)
        assert machine("EVALSHA", compute_digest(used), 0) == "used"
    assert machine("EVALSHA", compute_digest(unused), 0).startswith("NOSCRIPT")
    assert machine("EVALSHA", loaded, 0) == "loaded"


def test_script_that_only_this_node_compiled_is_unknown_to_a_write(machine):
    assert machine("EVAL_RO", "return 1", 0) == 1
    assert machine("EVALSHA_RO", compute_digest("return 1"), 0) == 1
    assert machine("EVALSHA", compute_digest("return 1"), 0).startswith("NOSCRIPT")


def test_library_keeps_no_state_between_calls(machine):
    code = "local n = 0 redis.register_function('count', function() n = n + 1 return n end)"
    machine("FUNCTION", "LOAD", f"#!lua name=counter\n{code}")
    assert [machine("FCALL count 0") for _ in range(2)] == [1, 1]


def test_function_restore_loads_all_libraries_or_none(machine):
    machine("FUNCTION", "LOAD", build_library("a", "f"))
    machine("FUNCTION", "LOAD", build_library("b", "g"))
    dump = machine("FUNCTION DUMP").encode("latin-1")
    machine("FUNCTION FLUSH")
    machine("FUNCTION", "LOAD", build_library("c", "g", 2))
    assert machine("FUNCTION", "RESTORE", dump, "REPLACE") == "ERR Function g already exists"
    assert [library["library_name"] for library in machine("FUNCTION LIST")] == ["c"]
    assert machine("FUNCTION", "RESTORE", dump, "FLUSH") == "OK"
    assert [machine("FCALL f 0"), machine("FCALL g 0")] == [1, 1]
    assert machine("FUNCTION", "RESTORE", dump) == "ERR Library 'a' already exists"
    assert "checksum" in machine("FUNCTION", "RESTORE", dump.replace(b"return 1", b"return 2"))


@pytest.mark.parametrize("version", [VERSION_1, VERSION_2])
def test_lock_scripts_run_without_being_loaded(tmp_path, version):
    release = compute_digest(Lock.LUA_RELEASE_SCRIPT)
    with LocalMachine(tmp_path / "state", cluster_version=version) as machine:
        assert machine("SCRIPT", "EXISTS", release, "0" * 40) == [1, 0]
        machine("SET lock token PX 1000")
        assert machine(f"EVALSHA {release.upper()} 1 lock other-token") == 0
        assert machine(f"EVALSHA {OLD_EXTEND_DIGEST} 1 lock token 500 0") == 1
        assert machine("PTTL lock") == 1500
        assert machine(f"EVALSHA {OLD_EXTEND_DIGEST} 1 lock token 500 1") == 1
        assert machine("PTTL lock") == 500
        assert machine(f"EVALSHA {OLD_REACQUIRE_DIGEST} 1 lock token 0") == 1
        assert machine("EXISTS lock") == 0


@pytest.mark.parametrize(
    "line", ["EVAL unknown 1 a", f"EVALSHA {'0' * 40} 1 a", "SCRIPT LOAD unknown", "FCALL f 0"]
)
def test_version_1_logs_no_lua(line):
    with pytest.raises(CommandError):
        parse_request(0, build_args(line)).check_proposal(VERSION_1)


def test_follower_checks_the_permissions_that_the_log_gives_the_user(machine):
    machine("ACL SETUSER worker on ~* +eval +incr")
    increment = ["EVAL", "return redis.call('incr', 'n')", 0]
    for change in ("ACL SETUSER worker -incr", "ACL DELUSER worker"):
        run_as_user(machine, "worker", *increment)
        machine(change)
        run_as_user(machine, "worker", *increment)
        assert machine("GET n") == "1"


def test_lock_script_needs_no_permission_for_its_commands(machine):
    machine("ACL SETUSER worker on ~* +evalsha")
    machine("SET lock token")
    run_as_user(
        machine, "worker", "EVALSHA", compute_digest(Lock.LUA_RELEASE_SCRIPT), 1, "lock", "token"
    )
    assert machine("EXISTS lock") == 0


@pytest.mark.parametrize(
    ("script", "is_allowed"),
    [
        ("return redis.call('set', 'a', 1)", False),
        ("redis.call('del', 'b') return redis.call('set', 'a', 1)", True),
        ("redis.call('del', 'b') return redis.call('set', 'a', ('x'):rep(2^20))", False),
        ("#!lua\nreturn redis.call('del', 'b')", False),
        ("#!lua flags=no-writes\nreturn redis.call('exists', 'b')", True),
        ("#!lua flags=allow-oom\nreturn redis.call('set', 'a', 1)", True),
    ],
)
def test_full_disk_rejects_a_script_that_starts_by_adding_data(machine, script, is_allowed):
    machine.is_disk_full = True
    assert str(machine("EVAL", script, 0)).startswith("NOSPACE") != is_allowed


def test_script_load_is_a_no_op_only_for_a_script_that_is_never_evicted(machine):
    request = parse_request(0, [b"SCRIPT", b"LOAD", b"return 1"])
    assert request.may_be_no_op
    assert machine.machine.execute_no_op(request).decode() == compute_digest("return 1")
    for args, expected in [
        (["EVAL", "return 1", 0], False),
        (["SCRIPT", "LOAD", "return 1"], True),
        (["SCRIPT", "FLUSH"], False),
    ]:
        machine(*args)
        assert machine.machine.is_no_op(request, machine.now_ms) == expected
