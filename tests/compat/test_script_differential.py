"""Scripts and functions, compared with Redis."""

import random
from pathlib import Path

import pytest

from tests.compat.differential import DifferentialHarness, find_first_difference
from tests.support.redis_command_generator import encode_args
from tests.support.resp_client import RespClient

DESCRIBE_VALUES = (
    "local function describe(...) local t = {...} "
    "for i = 1, select('#', ...) do t[i] = tostring(t[i]) end return t end "
)
SCRIPTS = [
    f"{DESCRIBE_VALUES}return describe({line[1:]})" if line.startswith("=") else line
    for line in Path(__file__).with_name("script_cases.lua").read_text().splitlines()
    if line and not line.startswith("--")
]
PATTERN_ITEMS = [
    *["a", "b", ".", "%a", "%d", "[ab]", "[^a]", "%(", "^", "$", " "] * 3,
    *["*", "+", "-", "?"] * 3,
    *["(%d+)", ")", "(a*)", "(.)", "()", "%1", "%b()", "%f[%w]", "[", "%"],
]
# Pattern errors differ only in their position, which Lua's C functions omit inside `pcall`.
PATTERN_SCRIPT = (
    DESCRIBE_VALUES
    + """
local subject, pattern = ARGV[1], ARGV[2]
local function collect() local t = {} for a, b in subject:gmatch(pattern) do
  t[#t + 1] = a .. "," .. tostring(b) end return table.concat(t, ";") end
local function try(...) local t = describe(pcall(...))
  t[2] = t[2] and t[2]:gsub("^user_script:%d+: ", "") return t end
return {try(string.find, subject, pattern, 2), try(string.match, subject, pattern), try(collect),
  try(string.find, subject, pattern, 1, true), try(string.gsub, subject, pattern, "<%0%1>"),
  try(string.gsub, subject, pattern, {a = 1}, 3)}
"""
)
LIBRARY = """#!lua name=library
local function get(keys) return redis.call('get', keys[1]) end
redis.register_function('set', function(keys, args) return redis.call('set', keys[1], args[1]) end)
redis.register_function{function_name='Get', callback=get, flags={'no-writes'}, description='d'}
redis.register_function('fail', function() return redis.call('nope') end)
"""
INVALID_REGISTRATIONS = [
    *["", "(", "redis.call('ping')", "redis.register_function()", "redis.register_function('a')"],
    *["redis.register_function(1, 2)", "redis.register_function('a-', function() end)"],
    *["redis.register_function{function_name='a'}", "redis.register_function{x=1}"],
    "redis.register_function{function_name='a', callback=function() end, flags={'x'}}",
    "for i = 1, 2 do redis.register_function('a', function() end) end",
    "redis.register_function('SET', function() end)",
]


def assert_commands_match(oracle, ports, commands, protocol=2):
    with DifferentialHarness(oracle.port, ports) as harness:
        rows = harness.run_commands((ports[1], protocol), [encode_args(args) for args in commands])
    differences = [difference for row in rows if (difference := find_first_difference([row]))]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize("protocol", [2, 3])
def test_eval_matches_redis(oracle, ports, protocol):
    commands = [["EVAL", script, 2, "a", "b", 1, "two"] for script in SCRIPTS]
    assert_commands_match(oracle, ports, commands, protocol)


def test_patterns_match_redis(oracle, ports):
    """A long subject takes the matcher that is written in Lua, and a short one takes C's."""
    generator = random.Random(0)
    commands = []
    for _ in range(300):
        subject = "".join(generator.choices("aab1() ", k=generator.choice([0, 4, 12, 70])))
        pattern = "".join(generator.choices(PATTERN_ITEMS, k=generator.randint(0, 6)))
        commands.append(["EVAL", PATTERN_SCRIPT, 0, subject, pattern])
    assert_commands_match(oracle, ports, commands)


def test_script_commands_match_redis(oracle, ports):
    digest = "e0e1f9fabfc9d4800c877a703b823ac0578ff8db"
    write = "return redis.call('set', 'a', 1)"
    shebangs = ["#!lua", "#!js\n", "#!lua a=b\n", "#!lua flags=x\n", "#!lua flags=\nreturn 1"]
    commands = [
        *[["SCRIPT", "FLUSH"], ["EVALSHA", digest, 0], ["SCRIPT", "LOAD", "return 1"]],
        *[["SCRIPT", "EXISTS", digest.upper(), "x"], ["EVALSHA", digest.upper(), 0]],
        *[["EVALSHA_RO", digest, 0], ["SCRIPT", "FLUSH", "ASYNC"], ["EVALSHA_RO", digest, 0]],
        *[["EVAL", "return 1", 0], ["EVALSHA", digest, 0], ["EVALSHA", "short", 0]],
        *[["EVAL", "return 1", count] for count in (-1, 1, "x")],
        *[["SCRIPT", "LOAD", "return ("], ["SCRIPT", "FLUSH", "x"], ["SCRIPT", "KILL"]],
        *[["EVAL_RO", write, 0], ["EVAL", f"#!lua flags=no-writes\n{write}", 0]],
        *[["EVAL_RO", "#!lua\nreturn 1", 0], ["EVAL_RO", "return redis.call('exists', 'a')", 0]],
        *[["EVAL", shebang, 0] for shebang in shebangs],
        *[["MULTI"], ["EVAL", write, 0], ["EVAL", "error('x')", 0], ["EVAL_RO", "return 2", 0]],
        *[["BLPOP", "missing", 0], ["GET", "a"], ["EXEC"]],
    ]
    assert_commands_match(oracle, ports, commands)


@pytest.mark.parametrize("protocol", [2, 3])
def test_function_commands_match_redis(oracle, ports, protocol):
    headers = ["x", "#!lua\n", "#!js name=a\n", "#!lua name=a b\n", "#!lua name=a-\n", "#!lua x"]
    replacement = "#!lua name=library\nredis.register_function('get', function() return 1 end)"
    commands = [
        *[["FUNCTION", "FLUSH"], ["FUNCTION", "LOAD", LIBRARY], ["FUNCTION", "LOAD", LIBRARY]],
        *[["FCALL", "set", 1, "a", "x"], ["FCALL", "GET", 1, "a"], ["FCALL_RO", "get", 1, "a"]],
        *[["FCALL_RO", "set", 1, "a", "x"], ["FCALL", "fail", 0], ["FCALL", "missing", 0]],
        *[["FCALL", "set", count] for count in (-1, 1, "x")],
        *[["FUNCTION", "LOAD", header] for header in headers],
        *[["FUNCTION", "LOAD", f"#!lua name=other\n{code}"] for code in INVALID_REGISTRATIONS],
        *[["FUNCTION", "STATS"], ["FUNCTION", "LOAD", "REPLACE", replacement]],
        *[["FCALL", "set", 0], ["FCALL", "get", 0], ["FUNCTION", "LIST", "WITHCODE"]],
        *[["FUNCTION", "LIST", "LIBRARYNAME", "x*"], ["FUNCTION", "LIST", "x"]],
        *[["FUNCTION", "RESTORE", "x"], ["FUNCTION", "RESTORE", "x", "y"], ["FUNCTION", "KILL"]],
        *[["FUNCTION", "DELETE", "library"]] * 2,
        ["FCALL", "get", 0],
    ]
    assert_commands_match(oracle, ports, commands, protocol)


def test_script_runs_as_its_user(any_ports):
    script = """return {redis.pcall('set', 'mine', 1), redis.pcall('set', 'other', 1),
        redis.pcall('del', 'mine'), redis.pcall('publish', 'c', 1),
        redis.acl_check_cmd('set', 'mine', 1), redis.acl_check_cmd('set', 'other', 1)}"""
    with RespClient(any_ports[0]) as admin, RespClient(any_ports[0]) as client:
        rules = "reset on nopass ~mine +eval +set +publish"
        assert admin.call(f"ACL SETUSER worker {rules}") == "+OK"
        assert client.call("AUTH worker any") == "+OK"
        assert client.call(encode_args(["EVAL", script, 0])) == [
            "+OK",
            "-ERR ACL failure in script: No permissions to access a key",
            "-ERR ACL failure in script: User worker has no permissions to run the 'del' command",
            "-ERR ACL failure in script: No permissions to access a channel",
            1,
            "$-1",
        ]
        assert admin.call("ACL DELUSER worker") == 1
    with RespClient(any_ports[2]) as other_client:
        assert other_client.call("MGET mine other") == [b"1", "$-1"]
