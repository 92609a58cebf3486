"""A reply of non-adjacent pending entries is loaded lazily."""

import tracemalloc

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.limits import MIB
from tidelog_node.state_machine import command_table


def test_xclaim_reply_uses_bounded_memory_and_remains_valid_after_del(tmp_path):
    values = {f"{ms}-0": str(ms) * MIB for ms in range(1, 4)}
    claimed_ids = ["3-0", "1-0", "2-0"] * 20
    with LocalMachine(tmp_path / "state") as machine:
        for entry_id, value in values.items():
            machine("XADD", "s", entry_id, "f", value)
        machine("XGROUP CREATE s g 0")
        machine("XREADGROUP GROUP g c STREAMS s >")
        tracemalloc.start()
        reply = machine.submit(
            command_table.parse_request(0, build_args("XCLAIM", "s", "g", "c", 0, *claimed_ids))
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak_bytes < 24 * MIB
        machine("DEL s")
        machine.collect_garbage()
        assert to_plain(reply) == [[entry_id, ["f", values[entry_id]]] for entry_id in claimed_ids]
