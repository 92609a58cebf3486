"""Replicas with different histories give a script the same result, and store the same data."""

import random

import pytest

from tests.commands.test_command_bounds import SPECS, fill_machine
from tests.support.command_generator import CommandGenerator
from tests.support.machine import START_MS, ErrorText, LocalMachine, build_args, to_plain
from tidelog_node.commands.pubsub import build_subscription_update
from tidelog_node.errors import StartError
from tidelog_node.pubsub.subscriptions import CHANNEL
from tidelog_node.scripting import self_test
from tidelog_node.scripting.compiler import read_module
from tidelog_node.state_machine.command_table import decode_requests, parse_request
from tidelog_node.state_machine.transaction import build_transaction, encode_writes

# Read-only scripts run on one node only. These try to leave a trace in its interpreter.
LOCAL_HISTORY = [
    "local function f() return 1 + f() end pcall(f)",
    "local t = {} for i = 1, 2000 do t[i] = tostring({}) .. math.random() end",
    "math.randomseed(7) cjson.encode_number_precision(2) cjson.encode_sparse_array(true)",
    "redis.setresp(3) KEYS[1], ARGV[1] = 'x', 'x'",
    "pcall(rawset, _G, 'leak', 1) pcall(rawset, string, 'leak', 1)",
    "pcall(function() getmetatable('').__index.leak = 1 end) pcall(table.insert, math, 1)",
    "collectgarbage('restart') collectgarbage('setpause', 1)",
]
HAZARDS = {
    "addresses": "return {tostring({}), tostring(type), tostring(coroutine.create(tostring))}",
    "random": "return {math.random(2^30), math.random(2^30)}",
    "collector": "return {collectgarbage('count'), gcinfo(), tostring(os.clock())}",
    "stack depth": "local n = 0 local function f() n = n + 1 return 1 + f() end pcall(f) return n",
    "globals": "local t = {} for name in pairs(_G) do t[#t + 1] = name end return t",
    "leaks": """return {tostring(rawget(_G, 'leak')), tostring(('').leak), #math, #KEYS,
        cjson.encode(math.pi), tostring(redis.call('get', 'missing'))}""",
    "weak tables": """local weak = setmetatable({}, {__mode = 'v'})
        for i = 1, 20000 do weak[i] = {} end
        local n = 0 for _ in pairs(weak) do n = n + 1 end return n""",
    "deleted keys": """local t, order = {}, {}
        for i = 1, 20000 do t['k' .. i % 37], t['k' .. i * 7 % 37] = {i}, nil end
        for key in pairs(t) do order[#order + 1] = key end return order""",
    # Only the replica with the longer history runs short of memory in the shared sandbox.
    "restart": """local t, seen, text = {}, {math.random(2^30)}, ('y'):rep(2^20)
        for i = 1, 24 do t[i] = text .. i seen[i + 1] = redis.call('incr', 'n') end
        return seen""",
    "memory limit": """local t = {}
        for i = 1, 1000 do t[i] = ('z'):rep(2^20) .. i redis.call('incr', 'n') end""",
    "work limit": "while true do for i = 1, 1e4 do end redis.call('incr', 'n') end",
    "skipped replies": "return {redis.call('xadd', 's', '*', 'f', 1), redis.call('time')}",
}


class ReplicaSet:
    """A proposer, and two followers that have another segment size and cold caches.

    `follower` runs every script. `repeater` gets the effects that the proposer recorded.
    """

    def __init__(self, path):
        self.proposer = LocalMachine(path / "proposer", segment_bytes=4096)
        self.follower = LocalMachine(path / "follower", segment_bytes=256)
        self.repeater = LocalMachine(path / "repeater", segment_bytes=256)
        self.machines = [self.proposer, self.follower, self.repeater]

    def apply_entry(self, *requests):
        """Apply `requests` as one log entry on each replica, and return the proposer's replies."""
        data = encode_writes(list(requests), None)
        index = self.proposer.machine.get_applied_index() + 1
        self.proposer.machine.begin_script_effects(index, b"", True)
        self.proposer.begin_entry()
        replies = [to_plain(self.proposer.machine.execute(request, True)) for request in requests]
        effects = self.proposer.machine.end_script_effects()
        for replica, received_effects in [(self.follower, b""), (self.repeater, effects)]:
            replica.machine.begin_script_effects(index, received_effects, False)
            replica.begin_entry()
            for request in decode_requests(data, 0):
                replica.machine.execute(request, False)
            assert replica.machine.end_script_effects() == b""
        return replies

    def run_script(self, script, *args):
        """Return the reply, once each replica has stored the script's result in a key."""
        source = f"""local result = (function() {script} end)()
            redis.call('append', 'results', redis.sha1hex(cmsgpack.pack(result))) return result"""
        return self.apply_entry(build_request("EVAL", source, 0, *args))[0]

    def assert_equal_state(self):
        assert len({machine.compute_digest() for machine in self.machines}) == 1


def build_request(*parts):
    return parse_request(0, build_args(*parts))


@pytest.fixture
def replicas(tmp_path):
    replicas = ReplicaSet(tmp_path)
    with replicas.proposer, replicas.follower, replicas.repeater:
        yield replicas


@pytest.mark.parametrize("hazard", HAZARDS)
def test_result_does_not_depend_on_local_history(replicas, hazard):
    for script in LOCAL_HISTORY:
        assert replicas.proposer("EVAL_RO", script, 0) is None
    if hazard in ("restart", "memory limit"):
        for digit in range(10):
            replicas.proposer("EVAL_RO", f"local constant = '{str(digit) * 1_000_000}'", 0)
    if hazard == "work limit":
        for machine in replicas.machines:
            machine.machine.context.scripting.engine.max_work_units = 1_000_000
    reply = replicas.run_script(HAZARDS[hazard])
    assert isinstance(reply, ErrorText) == hazard.endswith("limit")
    replicas.assert_equal_state()


def test_restarted_script_makes_each_call_once(machine):
    script = """local t, counts = {}, {}
        for i = 1, 40 do t[i] = ('y'):rep(2^20) .. i counts[i] = redis.call('incr', 'n') end
        return counts"""
    assert machine("EVAL", script, 0) == list(range(1, 41))
    assert machine("GET n") == "40"


def test_every_command_gives_a_script_the_same_reply_on_each_replica(replicas):
    for machine in replicas.machines:
        fill_machine(machine)
    replicas.follower.reopen()
    generator = random.Random(0)
    # Reads come first, while the data is intact.
    specs = sorted(SPECS, key=lambda spec: (spec.is_logged, spec.name.startswith("flush")))
    success_count = 0
    for spec in specs:
        args = CommandGenerator(spec, generator).generate()
        script = f"redis.setresp({generator.choice([2, 3])}) return redis.pcall(unpack(ARGV))"
        success_count += not isinstance(replicas.run_script(script, *args), ErrorText)
        if not spec.name.startswith("flush"):
            assert replicas.proposer("GET results") == replicas.follower("GET results"), spec.name
    assert success_count > len(specs) // 2
    replicas.assert_equal_state()


def test_reads_of_a_transaction_do_not_affect_its_script(replicas):
    """The GET runs only on the proposer, and uses most of the transaction's reply limit there."""
    script = "return redis.call('set', 'copy', redis.call('get', 'text'))"
    steps = [parse_request(0, build_args(*args)) for args in (["GET text"], ["EVAL", script, 0])]
    for machine in replicas.machines:
        machine("SET", "text", "x" * 100)
        machine.machine.context.reply_limit.max_bytes = 150
    replicas.apply_entry(build_transaction(0, steps))
    assert replicas.proposer("STRLEN copy") == 100
    replicas.assert_equal_state()


def test_replica_with_effects_runs_no_lua(replicas, monkeypatch):
    monkeypatch.delattr(replicas.repeater.machine.context.scripting.engine, "max_work_units")
    script = """redis.call('set', 'a', redis.call('incr', 'n')) redis.pcall('lpush', 'a', 'x')
        redis.call('select', 1) redis.call('set', 'b', 1) error('after the writes')"""
    replicas.apply_entry(*[build_request("EVAL", script, 0)] * 3)
    assert (replicas.repeater("GET a"), replicas.repeater("GET b", db=1)) == ("3", "1")
    replicas.assert_equal_state()


def test_skipped_random_reads_do_not_affect_later_commands(replicas):
    """The second script writes too much to be recorded, so the rest run on every replica."""
    script = """redis.call('rpush', 'drawn', math.random(2^30), redis.call('srandmember', 'set'))
        redis.call('set', 'text', ('x'):rep(ARGV[1])) return redis.call('spop', 'set')"""
    scripts = [build_request("EVAL", script, 0, size) for size in (1, 5_000_000, 1)]
    replicas.apply_entry(build_request("SADD", "set", *range(100)))
    replicas.apply_entry(*scripts, build_request("SPOP set 5"))
    assert len(set(replicas.repeater("LRANGE drawn 0 -1")[::2])) == 3
    replicas.assert_equal_state()


def test_skipped_reply_counts_towards_the_limit_of_its_transaction(replicas):
    for machine in replicas.machines:
        machine("SET", "text", "x" * 100)
        machine.machine.context.reply_limit.max_bytes = 150
    steps = [build_request("EVAL", "return ('x'):rep(100)", 0), build_request("GETDEL text")]
    replicas.apply_entry(build_transaction(0, steps))
    assert replicas.repeater("EXISTS text") == 1
    replicas.assert_equal_state()


@pytest.mark.parametrize(
    "store", ["t[{}] = 1", "t[type] = 1", "t = {[t] = 1}", "rawset(t, cjson.null, 1)"]
)
def test_key_that_is_hashed_by_address_is_rejected(machine, store):
    assert "cannot be a table key" in machine("EVAL", f"local t = {{}} {store}", 0)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        *[(f"{nan} .. ''", "nan") for nan in ("(0/0)", "(-(0/0))")],
        ("tostring(0/0) .. table.concat({0/0}) .. ('%f%s'):format(0/0, 0/0)", "nan" * 4),
        ("struct.pack('>d', 0/0)", "\x7f\xf8" + "\0" * 6),
        ("('%d %x'):format(1e300, -2)", "-9223372036854775808 fffffffffffffffe"),
        ("('abc'):sub(2, 1/0)", "bc"),
        # The correctly rounded results. glibc's log10 and cosh differ in the last bit.
        (
            "('%.17g %.17g'):format(math.log10(11), math.cosh(7))",
            "1.0413926851582251 548.31703515521212",
        ),
    ],
)
def test_result_does_not_depend_on_the_platform(machine, expression, expected):
    assert machine("EVAL", f"return {expression}", 0) == expected


def test_time_is_the_log_time(machine):
    machine.advance_time(1234)
    assert machine("EVAL", "return redis.call('time')", 0) == [str(START_MS // 1000 + 1), "234000"]


def test_random_numbers_differ_between_runs(machine):
    assert len({machine("EVAL", "return math.random(2^30)", 0) for _ in range(5)}) == 5


def test_publish_counts_the_subscribers_of_all_nodes(machine):
    for node_id in (1, 2):
        machine.submit(build_subscription_update(node_id, [(CHANNEL, b"news", node_id)], True))
    assert machine("EVAL", "return redis.call('publish', 'news', 'x')", 0) == 3


def test_self_test_rejects_an_interpreter_that_behaves_differently():
    probe = read_module("probe")
    self_test.check_fingerprint(self_test.compute_fingerprint(probe))
    with pytest.raises(StartError, match="could make this node diverge"):
        self_test.check_fingerprint(self_test.compute_fingerprint(probe.replace(b"<", b">")))
