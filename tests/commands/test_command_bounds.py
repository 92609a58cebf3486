"""Every command takes work and memory linear in its request plus the distinct data, and raises
nothing but its own errors. TIDELOG_BOUNDS_SEED selects other random commands.
"""

import cProfile
import os
import random
import tracemalloc
from dataclasses import dataclass

import pytest
from librt.strings import BytesWriter

from tests.support.command_generator import EXTREME_VALUES, LIBRARY, CommandGenerator
from tests.support.machine import ErrorText, LocalMachine
from tidelog_node.commands.request import Request
from tidelog_node.format_constants import MAX_LOG_ENTRY_NACK_BYTES
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.layout import KEYS
from tidelog_node.limits import MIB
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.log_codec import encode_request
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.state_machine.sessions import build_idempotent_batch, build_open_session
from tidelog_node.state_machine.transaction import build_transaction
from tidelog_node.storage.overlay import get_prefix_end
from tidelog_node.versions import MAX_CLUSTER_VERSION

SEED = os.environ.get("TIDELOG_BOUNDS_SEED", "0")
# These always reply that no script is running.
KILL_COMMANDS = ("script|kill", "function|kill")
SPECS = [
    spec
    for spec in command_table.SPECS
    if not spec.is_local() and not spec.is_internal and spec.name not in KILL_COMMANDS
]

ENTRY_COUNT = 600
REPEAT_COUNT = 300
BATCH_STEP_COUNT = 40
# What one pass over all the data may take. Work that multiplies REPEAT_COUNT by ENTRY_COUNT, or
# memory that multiplies BATCH_STEP_COUNT by the 1 MiB values, exceeds the bounds.
DATA_WORK_UNITS = 60_000
DATA_MEMORY_BYTES = 28 * MIB
WORK_UNITS_PER_ARGUMENT = 100
MEMORY_BYTES_PER_ARGUMENT = 2048
MEMORY_BYTES_PER_REQUEST_BYTE = 8
# Function calls show the work that a loop does not report, and so cannot be suspended in.
CALLS_PER_WORK_UNIT = 100
UNREPORTED_CALLS = 10_000


def fill_machine(machine):
    """Add a little of everything that a command could multiply."""
    commands = [
        "XPOLICY SET s GROUP g MAXDELIVERIES 5 DEADLETTER dead",
        ("XADD", "s", "1-1", "f", b"v" * MIB),
        *(f"XADD s {ms}-0 f v" for ms in range(2, ENTRY_COUNT)),
        *(f"XDEL s {ms}-0" for ms in range(5, ENTRY_COUNT, 7)),
        *(f"XGROUP CREATE s {name} 0" for name in ["g", *range(20)]),
        f"XREADGROUP GROUP g c COUNT {ENTRY_COUNT * 2 // 3} STREAMS s >",
        *(f"XREADGROUP GROUP g {index} COUNT 1 STREAMS s >" for index in range(50)),
        "XNACK s g FATAL IDS 3 3-0 4-0 6-0",
        ("XSCHEDULE", "s", "DELAY", 3_600_000, "f", b"v" * MIB),
        *(f"XSCHEDULE s DELAY {3_600_001 + index} f v" for index in range(50)),
        ("SET", "text", b"v" * MIB, "EX", 3600),
        "SET counter 1",
        ("FUNCTION", "LOAD", LIBRARY),
        ("HSETEX", "hash", "EX", 3600, "FIELDS", 1, "c", b"v" * MIB),
        ("HSET", "hash", *(index // 2 for index in range(2 * ENTRY_COUNT))),
        "HSET small-hash c 1 d 2",
        ("SADD", "set", "c", b"m" * MIB, *range(ENTRY_COUNT)),
        "SADD small-set c d",
        ("RPUSH", "list", b"v" * MIB, *range(ENTRY_COUNT), "c", b"v" * MIB),
        "RPUSH small-list c d",
        ("ZADD", "sortedset", 0, b"m" * MIB, 0, "c", *(n // 2 for n in range(2 * ENTRY_COUNT))),
        "ZADD small-sortedset 1 c 2 d",
        *(f"SET key:{index} v" for index in range(400)),
        ("SET", "a" * 5000, "v"),
    ]
    for command in commands:
        reply = machine(command) if isinstance(command, str) else machine(*command)
        assert not isinstance(reply, ErrorText), reply
    machine.advance_time(10)


@dataclass
class Cost:
    reply: object
    work_units: int
    call_count: int
    peak_bytes: int


class Harness:
    """Runs each request on a new state machine over one checkpoint, so caches start cold."""

    def __init__(self, path):
        self.local = LocalMachine(path, segment_bytes=4096)
        fill_machine(self.local)
        self.session_id = self.local.submit(build_open_session())
        self.local.write_checkpoint()

    def run(self, request, is_proposer=True, is_traced=True, max_work_units=10**7, label=""):
        """Apply `request`, then the timers of the next second, and save the context."""
        machine = CommandStateMachine(self.local.store, EventBus(), self.local.segment_bytes)
        machine.context.max_batch_reply_units = 10_000
        machine.state.keyspace.copy_budget.max_bytes = 8 * MIB
        if getattr(request, "steps", [request])[0].spec.name.startswith("cluster|"):
            machine.state.keyspace.slots.is_sharded = True
        if request.is_write and not is_proposer:
            out = BytesWriter()
            encode_request(request, out)
            [request] = command_table.decode_requests(out.getvalue(), 0)

        def check_work():
            assert machine.state.preemption.work_units <= max_work_units, f"too much work: {label}"

        machine.state.preemption.set_check(check_work, 1000)
        profile = cProfile.Profile()
        if is_traced:
            tracemalloc.start()
            profile.enable()
        try:
            machine.begin_entry(machine.get_applied_index() + 1, self.local.now_ms, False)
            reply = machine.execute(request, is_proposer or not request.is_write)
            machine.begin_entry(machine.get_applied_index() + 1, self.local.now_ms + 1000, False)
            machine.state.save()
            peak_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            profile.disable()
            tracemalloc.stop()
        call_count = sum(entry.callcount for entry in profile.getstats())
        return Cost(reply, machine.state.preemption.work_units, call_count, peak_bytes)

    def check_bounds(self, request, args, step_count=1, is_proposer=True):
        """Each of the `step_count` commands in `request` has `args`."""
        argument_count = len(args) * step_count
        request_bytes = sum(map(len, args)) * step_count
        # Each write of a batch may change all the data again, as it may in separate commands.
        pass_count = step_count if request.is_write else 1
        max_work_units = (
            DATA_WORK_UNITS * pass_count + WORK_UNITS_PER_ARGUMENT * argument_count + request_bytes
        )
        max_bytes = (
            DATA_MEMORY_BYTES
            + MEMORY_BYTES_PER_ARGUMENT * argument_count
            + MEMORY_BYTES_PER_REQUEST_BYTE * request_bytes
        )
        if args[0].upper() == b"XNACK" and step_count > 1:
            # XNACK copies its dead letters itself, up to a separate limit for the log entry.
            max_bytes += MAX_LOG_ENTRY_NACK_BYTES
        label = f"{request.spec.name} of {step_count} x {format_args(args)}"
        cost = self.run(request, is_proposer, max_work_units=max_work_units, label=label)
        max_calls = UNREPORTED_CALLS + CALLS_PER_WORK_UNIT * cost.work_units
        assert cost.peak_bytes <= max_bytes, f"too much memory: {label}"
        assert cost.call_count <= max_calls, f"unreported work: {label}"


def format_args(args):
    shown = args if len(args) < 20 else [*args[:12], b"...", *args[-6:]]
    return b" ".join(argument[:24] for argument in shown).decode("latin-1")


def parse_proposal(args):
    """Return None for a command that the proposing node rejects."""
    try:
        request = command_table.parse_request(0, args)
        if request.is_write:
            request.check_proposal(MAX_CLUSTER_VERSION)
    except CommandError:
        return None
    return request


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    harness = Harness(tmp_path_factory.mktemp("bounds") / "state")
    yield harness
    harness.local.close()


def find_successful_commands(harness, generator, count):
    """Return up to `count` distinct commands whose reply is not an error."""
    commands = []
    for _ in range(200):
        args = generator.generate()
        request = None if args in commands else parse_proposal(args)
        if request and not isinstance(harness.run(request, is_traced=False).reply, CommandError):
            commands.append(args)
            if len(commands) == count:
                break
    assert commands, "no generated command succeeds; add values to command_generator.py"
    return commands


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_command_in_batch_is_bounded(harness, spec):
    rng = random.Random(f"{SEED} {spec.name}")
    [args] = find_successful_commands(harness, CommandGenerator(spec, rng), 1)
    steps = [parse_proposal(args) for _ in range(BATCH_STEP_COUNT)]
    # Only gRPC builds session batches, and it has no calls for the other types.
    if spec.is_logged and {"stream", "keyspace"} & {*spec.categories} and rng.random() < 0.5:
        batch = build_idempotent_batch(0, harness.session_id, 1, 0, steps)
    else:
        batch = build_transaction(0, steps)
    harness.check_bounds(batch, args, BATCH_STEP_COUNT)


@pytest.mark.parametrize(
    "spec", [spec for spec in SPECS if "..." in spec.syntax], ids=lambda spec: spec.name
)
def test_command_with_repeated_arguments_is_bounded(harness, spec):
    rng = random.Random(f"{SEED} {spec.name}")
    generator = CommandGenerator(spec, rng)
    for _ in range(8 if "stream" in spec.categories else 2):
        args = generator.generate(REPEAT_COUNT)
        if request := parse_proposal(args):
            harness.check_bounds(request, args, is_proposer=rng.random() < 0.7)


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_command_with_extreme_arguments_is_bounded(harness, spec):
    rng = random.Random(f"{SEED} {spec.name}")
    generator = CommandGenerator(spec, rng)
    for value in EXTREME_VALUES:
        args = generator.generate(rng.choice([0, 2]), value)
        if request := parse_proposal(args):
            harness.check_bounds(request, args, is_proposer=rng.random() < 0.7)


def list_keys_for_each_key(context, keys):
    return [context.records.scan_keys(KEYS, get_prefix_end(KEYS), 1000) for _ in keys]


def copy_string_for_each_key(context, keys):
    return [bytearray(context.keyspace.get(0, b"text").get_data()) for _ in keys[:40]]


def loop_without_reporting(context, keys):
    return [len(key) for key in keys for _ in range(ENTRY_COUNT)]


@pytest.mark.parametrize(
    ("run_command", "message"),
    [
        (list_keys_for_each_key, "too much work"),
        (copy_string_for_each_key, "too much memory"),
        (loop_without_reporting, "unreported work"),
    ],
)
def test_check_bounds_detects_unbounded_command(harness, run_command, message):
    class UnboundedRead(Request):
        def execute(self, context):
            return run_command(context, self.args[1:])

    args = [b"EXISTS", *[b"s"] * REPEAT_COUNT]
    with pytest.raises(AssertionError, match=message):
        harness.check_bounds(UnboundedRead(command_table.find_spec(args), 0, args), args)
