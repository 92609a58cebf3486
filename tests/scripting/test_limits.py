"""A script ends with an error at a limit, and reaches nothing outside its sandbox."""

import gc

import pytest
from greenlet import GreenletExit, getcurrent, greenlet
from lupa.lua51 import LuaRuntime

from tests.support.machine import build_args, to_plain
from tidelog_node.errors import CorruptionError
from tidelog_node.format_constants import MAX_SCRIPT_SOURCE_BYTES, MAX_SCRIPT_WRITTEN_BYTES
from tidelog_node.state_machine.command_table import parse_request

MAX_WORK_UNITS = 2_000_000
LOOP = "function() while true do end end"
LONG_STRING = "local s = ('0'):rep(2^20) "
ENDLESS_SCRIPTS = [
    "while true do end",
    "repeat until false",
    "for i = 1, 1/0 do end",
    "for _ in os.clock do end",
    "local function f() return f() end f()",
    f"while true do pcall({LOOP}) end",
    f"pcall({LOOP}) return 1",
    f"xpcall({LOOP}, {LOOP}) return 1",
    f"xpcall(error, {LOOP}) return 1",
    f"coroutine.resume(coroutine.create({LOOP})) return 1",
    "loadstring('while true do end')()",
    "load(function() return ' ' end)",
    "while true do redis.pcall('get', 'a') end",
    "table.insert({}, -2^31, 1)",
    "return ('a'):rep(150):find(('a*'):rep(20) .. 'b')",
    "return ('a'):rep(5000):gsub('.-.-b', '')",
    "local t = {1} for i = 1, 60 do t = {t, t} end return t",
    "local t = {1} for i = 1, 60 do t = {t, t} end return cjson.encode(t)",
    # These take few instructions, each of which reads a megabyte.
    LONG_STRING + "for i = 1, 100 do local x = s .. i end",
    LONG_STRING + "for i = 1, 100 do local x = s < s end",
    LONG_STRING + "for i = 1, 100 do local x = s + 1 end",
    LONG_STRING + "for i = 1, 100 do for j = s, -1 do end end",
    LONG_STRING + "s:gsub('', '')",
    LONG_STRING + "for i = 1, 100 do s:find('1', 1, true) end",
    f"local s = '{'0' * 2**19}' for i = 1, 100 do local x = -s end",
]
# Each goes to the worker thread, as it does not fit the shared sandbox.
LARGE_ALLOCATION = "local large = ('x'):rep(2^25) "


@pytest.fixture
def engine(machine):
    return machine.machine.context.scripting.engine


@pytest.mark.parametrize("script", ENDLESS_SCRIPTS, ids=lambda script: script[-60:])
def test_script_is_stopped_at_the_work_limit(machine, engine, script):
    engine.max_work_units = MAX_WORK_UNITS
    assert "exceeded the limit on its work" in machine("EVAL", script, 0)
    assert machine("EVAL", "return 1", 0) == 1


@pytest.mark.parametrize("free_frame_count", range(1, 9))
def test_stack_overflow_in_the_meter_does_not_bypass_the_work_limit(
    machine, engine, free_frame_count
):
    """At one depth `spin` has the stack to enter the meter, but not to run its checks."""
    engine.max_work_units = 2 * MAX_WORK_UNITS
    script = """
        local max_depth, target_depth, spin_count = 0, -1, 0
        local function spin() while true do end end
        local function descend(depth)
            max_depth = depth
            if depth ~= target_depth then descend(depth + 1) return end
            while spin_count < 1000 do pcall(spin) spin_count = spin_count + 1 end
        end
        pcall(descend, 1) pcall(descend, 1)
        target_depth = max_depth - ARGV[1]
        pcall(descend, 1)
        return math.floor(os.clock() * 2e8)"""
    reply = machine("EVAL", script, 0, free_frame_count)
    if isinstance(reply, int):
        assert reply < engine.max_work_units
    else:
        assert "exceeded the limit on its work" in reply


@pytest.mark.parametrize(
    "command",
    ["BITCOUNT bits", "DUMP bits", f"DELEX bits IFDEQ {'0' * 16}", f"SET bits x IFDEQ {'0' * 16}"],
)
def test_scanning_command_costs_the_size_of_its_key(machine, engine, command):
    engine.max_work_units = MAX_WORK_UNITS
    machine("SET", "bits", "x" * 100_000)
    script = "while true do redis.call(unpack(ARGV)) redis.call('incr', 'n') end"
    machine("EVAL", script, 0, *command.split())
    assert 10 < int(machine("GET n")) <= MAX_WORK_UNITS // 100_000


def test_read_that_exceeds_the_reply_limit_costs_that_limit(machine, engine):
    engine.max_work_units = MAX_WORK_UNITS
    machine("RPUSH", "list", *["x" * 1000] * 200)
    machine.machine.context.reply_limit.max_bytes = 100_000
    script = "while redis.pcall('lrange', 'list', 0, -1).err do redis.call('incr', 'n') end"
    machine("EVAL", script, 0)
    assert 10 < int(machine("GET n")) <= MAX_WORK_UNITS // 100_000


@pytest.mark.parametrize(
    "body",
    [
        "local s = 'x' while true do s = s .. s end",
        "return ('x'):rep(2^31)",
        "local s, t = ('x'):rep(2^20), {} for i = 1, 1000 do t[i] = s end return table.concat(t)",
    ],
)
def test_pcall_cannot_catch_the_memory_limit(machine, body):
    script = f"pcall(function() {body} end) redis.call('set', 'survived', 1)"
    assert "MiB of memory" in machine("EVAL", script, 0)
    assert machine("EXISTS survived") == 0


@pytest.mark.parametrize(
    "script", [LARGE_ALLOCATION, LARGE_ALLOCATION + "error('x')", "redis.call('get', 'sparse')"]
)
def test_discarded_runtime_is_freed_without_the_cycle_collector(machine, script):
    def count_runtimes():
        return sum(type(item) is LuaRuntime for item in gc.get_objects())

    machine("SETRANGE", "sparse", 2**27, "x")
    machine("EVAL", "return 1", 0)
    gc.disable()
    try:
        runtime_count = count_runtimes()
        machine("EVAL", script, 0)
        assert count_runtimes() == runtime_count
    finally:
        gc.enable()


def test_garbage_does_not_count_towards_the_memory_limit(machine):
    script = "local s = ('x'):rep(2^20) for i = 1, 200 do local t = s .. i end return 1"
    assert machine("EVAL", script, 0) == 1


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("local function f() return 1 + f() end f()", "stack overflow"),
        ("local function f() ('x'):gsub('x', f) end f()", "stack overflow"),
        ("local function f() coroutine.wrap(f)() end f()", "stack overflow"),
        ("local function f(...) return f(1, 2, 3, 4, 5, 6, 7, 8, ...) end f()", "stack overflow"),
        ("local t = {} t[1] = t return t", "nested more than"),
        ("local s, t = ('x'):rep(2^20), {} for i = 1, 200 do t[i] = s end return t", "of memory"),
        ("return ('a'):rep(300):match(('a?'):rep(300))", "pattern too complex"),
        ("return unpack({}, -2, 2147483647)", "too many results"),
        ("return cmsgpack.unpack(('\\145'):rep(1e5))", "too many nested tables"),
        ("return cmsgpack.unpack(('\\1'):rep(1e5))", "too many return values"),
        ("return struct.unpack(('b'):rep(1e4), ('x'):rep(1e4))", "too many results"),
        ("return assert(loadstring('\\27LuaQ'))", "unexpected symbol"),
        ("return string.dump(pairs)", "unable to dump"),
        ("\x1bLuaQ", "unexpected symbol"),
        ("return " + "(" * 1000, "too many syntax levels"),
        ("[" + "=" * MAX_SCRIPT_SOURCE_BYTES, "can be at most"),
        ("redis.call('set', 'a', ('x'):rep(2^24 + 1))", "argument can be at most"),
        (
            "redis.call('xrecur', 'set', 's', 'n', 'cron', '@daily', 'fields', 'f', 'v')",
            "not allowed",
        ),
        ("redis.call('transaction', '')", "Unknown Redis command"),
    ],
    ids=lambda value: value[:40],
)
def test_dangerous_input_is_an_error(machine, script, message):
    assert message in machine("EVAL", script, 0)


def test_script_reaches_only_the_documented_values(machine):
    script = """local names, pending = {}, {_G, getmetatable('')}
        for key in pairs(_G) do names[#names + 1] = key end
        while #pending > 0 do
          for key, value in pairs(table.remove(pending)) do
            assert(type(value) ~= 'userdata' or value == cjson.null, key)
            if type(value) == 'table' and value ~= _G then pending[#pending + 1] = value end
          end
        end
        return table.concat(names, ' ')"""
    expected_names = """ARGV KEYS _G _VERSION assert bit cjson cmsgpack collectgarbage coroutine
        error gcinfo getmetatable ipairs load loadstring math next os pairs pcall rawequal rawget
        rawset redis select setmetatable string struct table tonumber tostring type unpack xpcall"""
    assert sorted(machine("EVAL", script, 0).split()) == expected_names.split()


def test_writes_are_bounded_for_a_script_and_for_a_log_entry(machine):
    value_bytes = 2**24
    script = f"local s = ('x'):rep({value_bytes}) while true do redis.call('set', 'a', s) end"
    machine.begin_entry()
    request = parse_request(0, build_args("EVAL", script, 0))
    replies = [to_plain(machine.machine.execute(request, True)) for _ in range(3)]
    assert f"can write at most {MAX_SCRIPT_WRITTEN_BYTES} bytes" in replies[0]
    assert replies[2].startswith("TRYAGAIN")


def test_write_limit_counts_the_memory_of_short_arguments(machine):
    script = """local members = {} for i = 1, 4000 do members[i] = i end
        return redis.call('sadd', 'set', unpack(members))"""
    dirty_bytes = machine.machine.get_dirty_bytes()
    assert machine("EVAL", script, 0) == 4000
    scripting = machine.machine.context.scripting
    counted_bytes = scripting.add_written_bytes(machine.machine.get_applied_index(), 0)
    assert machine.machine.get_dirty_bytes() - dirty_bytes < 3 * counted_bytes


@pytest.mark.parametrize("prefix", ["", LARGE_ALLOCATION])
def test_pcall_cannot_catch_a_failure_of_the_node(machine, monkeypatch, prefix):
    machine("SET a 1")
    machine.reopen()
    script = prefix + "pcall(redis.call, 'get', KEYS[1]) redis.call('set', 'b', 1)"
    machine("EVAL", script, 1, "missing")

    def raise_corruption(key):
        raise CorruptionError("store", "a checksum is wrong")

    monkeypatch.setattr(machine.store.view, "get", raise_corruption)
    with pytest.raises(CorruptionError):
        machine("EVAL", script, 1, "a")


@pytest.mark.parametrize("prefix", ["", LARGE_ALLOCATION])
def test_script_can_be_suspended_and_abandoned(machine, prefix):
    main_greenlet = getcurrent()
    machine.state.preemption.set_check(main_greenlet.switch, 100)
    script = prefix + "for i = 1, ARGV[1] do pcall(redis.call, 'incr', 'n') end return 1"
    task, suspension_count = greenlet(lambda: machine("EVAL", script, 0, 300)), 0
    while (reply := task.switch()) != 1:
        suspension_count += 1
    assert suspension_count > 10
    assert machine("GET n") == "300"

    task = greenlet(lambda: machine("EVAL", script, 0, 10**9))
    for _ in range(200):
        task.switch()
    reply = task.throw()
    assert isinstance(reply, GreenletExit)
