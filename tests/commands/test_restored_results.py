"""A retried batch gets typed results that match those of its first execution."""

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.reply_cache import ReplyCacheWriter, decode_cached_replies
from tidelog_node.versions import VERSION_2


@pytest.mark.parametrize(
    "command",
    [
        "XCLAIM s g d 0 1-1",
        "XCLAIM s g d 0 1-1 JUSTID",
        "XAUTOCLAIM s g d 0 0",
        "XAUTOCLAIM s g d 0 0 COUNT 1 JUSTID",
        "XREDRIVE dead s g",
        "XSCHEDULE s DELAY 1000 f v",
    ],
)
def test_restore_reply_rebuilds_result(tmp_path, command):
    with LocalMachine(tmp_path / "store") as machine:
        machine("XGROUP CREATE s g 0 MKSTREAM")
        machine("XADD s 1-1 f v")
        machine("XADD s 1-2 f v")
        machine("XREADGROUP GROUP g c STREAMS s >")
        machine("XDEL s 1-2")
        request = parse_request(0, build_args(command))
        writer = ReplyCacheWriter(Preemption(), VERSION_2)
        result = writer.add_reply(machine.submit(request))
        (cached_reply,) = decode_cached_replies(writer.encode())
        restored = request.restore_reply(cached_reply)
        assert type(restored) is type(result)
        assert to_plain(restored) == to_plain(result)
        with pytest.raises(CommandError, match="different batch"):
            request.restore_reply(1)
