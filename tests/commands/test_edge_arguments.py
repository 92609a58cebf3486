"""No argument may raise anything but CommandError, since that would stop every node permanently.

Each argument of each command is replaced in turn by the boundary values of machine integers, which
matter most in the compiled build.
"""

import pytest

from tests.support.machine import LocalMachine

MAX_U64 = 2**64 - 1
EDGE_VALUES = [
    0,
    -1,
    2**31,
    2**63 - 1,
    -(2**63),
    MAX_U64,
    f"{MAX_U64}-{MAX_U64}",
    f"{MAX_U64}-{MAX_U64 - 1}",
    "",
    "text",
]
SETUP = [
    "FLUSHALL",
    "SET text 1 PX 5000",
    *(f"XADD s {ms}-1 f v" for ms in range(1, 5)),
    "XGROUP CREATE s g 0",
    "XREADGROUP GROUP g c COUNT 2 STREAMS s >",
]
# These must handle any state that the tested command leaves.
FOLLOW_UP_COMMANDS = [
    "XADD s * f v",
    "XREADGROUP GROUP g c CLAIM 0 STREAMS s >",
    "XREADGROUP GROUP g c STREAMS s 0",
    "XINFO STREAM s FULL",
    "XINFO CONSUMERS s g",
    "XPENDING s g - + 10",
    "XAUTOCLAIM s g d 0 0",
    "XTRIM s MAXLEN 1 ACKED",
    "PTTL text",
]
COMMANDS = [
    "XIMPORT COUNTERS s 9-9 100 2-1",
    "XIMPORT PENDING s g 3-1 c 10 1",
    "XIMPORT CONSUMERS s g c 10 10",
    "XIMPORT MARK s origin",
    "XIMPORT ORIGIN s",
    "XSETID s 9-9 ENTRIESADDED 100 MAXDELETEDID 2-1",
    "XGROUP SETID s g 1-1 ENTRIESREAD 1",
    "XCLAIM s g d 0 3-1 IDLE 1 RETRYCOUNT 1 FORCE LASTID 3-1",
    "XCLAIM s g d 0 1-1 TIME 1",
    "XAUTOCLAIM s g d 0 0 COUNT 1",
    "XNACK s g FAIL IDS 1 1-1 RETRYCOUNT 1",
    "XREADGROUP GROUP g c COUNT 1 MAXCOUNT 1 MAXSIZE 1 CLAIM 1 STREAMS s >",
    "XREAD COUNT 1 MAXCOUNT 1 MAXSIZE 1 STREAMS s 0",
    "XPENDING s g IDLE 1 0 9 1",
    "XADD s MAXLEN ~ 1 LIMIT 1 9-9 f v",
    "XREVRANGE s 9 0 COUNT 1",
    "XINFO STREAM s FULL COUNT 1",
    "XSCHEDULE s DELAY 1 f v",
    "XSCHEDULE s AT 1 f v",
    "SET text 1 PXAT 1",
    "PEXPIRE s 1",
    "PEXPIREAT s 1",
    "INCRBY text 1",
    "SCAN 0 COUNT 1",
    "EVALSHA f335028e570b0f7f958d558097d9857b8dd9b09b 1 text 1 1 0",
]


@pytest.mark.parametrize("command", COMMANDS)
def test_command_with_edge_values_returns_reply_and_leaves_saveable_state(tmp_path, command):
    args = command.split()
    with LocalMachine(tmp_path / "state") as machine:
        for index in (index for index, argument in enumerate(args) if not argument.isupper()):
            for edge in EDGE_VALUES:
                for line in SETUP:
                    machine(line)
                machine(*args[:index], edge, *args[index + 1 :])
                machine.state.save()
                machine.advance_time(2)
                for line in FOLLOW_UP_COMMANDS:
                    machine(line)
        digest = machine.compute_digest()
        machine.reopen()
        assert machine.compute_digest() == digest
