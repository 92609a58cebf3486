"""Long group commands in a version 1 log store the same records as in the released build."""

import random

import pytest
from librt.strings import BytesWriter

from tests.support.machine import LocalMachine, build_args
from tests.upgrade.released_replica import start_released_replica
from tidelog_node.protocol.entry_id import MAX_ID, create_id, pack_id
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.command_table import decode_requests
from tidelog_node.state_machine.log_codec import encode_request
from tidelog_node.state_machine.transaction import build_transaction
from tidelog_node.versions import VERSION_1


class ReplicaPair:
    """Applies each command to the released build and to a follower of the current build."""

    def __init__(self, released_replica, follower):
        self._released_replica = released_replica
        self.follower = follower

    def apply(self, command, logged_name=None):
        request = command_table.parse_request(0, build_args(command))
        if logged_name is not None:
            request.args = [logged_name, *request.args[1:]]
        self._apply_request(request)
        assert self.follower.compute_digest() == self._released_replica.call("get_digest"), command[
            :200
        ]

    def apply_all(self, commands):
        steps = [command_table.parse_request(0, build_args(command)) for command in commands]
        self._apply_request(build_transaction(0, steps))

    def add_entries(self, ids):
        self.apply_all(
            ["XGROUP CREATE s g 0 MKSTREAM", *[f"XADD s {entry_id} f v" for entry_id in ids]]
        )

    def _apply_request(self, request):
        out = BytesWriter()
        encode_request(request, out)
        self._released_replica.call("apply", out.getvalue())
        [decoded] = decode_requests(out.getvalue(), 0)
        self.follower.submit(decoded, wants_reply=False)


@pytest.fixture
def replicas(released, tmp_path):
    with (
        start_released_replica(released, tmp_path / "released") as released_replica,
        LocalMachine(tmp_path / "follower", 4096, VERSION_1) as follower,
    ):
        yield ReplicaPair(released_replica, follower)


def make_scattered_ids(count):
    return [f"{ms}-0" for ms in range(1, count + 1)]


def make_continuation_name(start_ms, stop_id=MAX_ID):
    return b"+" + pack_id(create_id(start_ms, 0)) + pack_id(stop_id)


def test_xreadgroup_chunks_and_xautoclaim_stop_at_released_entries(replicas):
    replicas.add_entries(make_scattered_ids(25_010))
    read_new, read_history = (f"XREADGROUP GROUP g c STREAMS s {start}" for start in ">0")
    replicas.apply(read_new, b"")
    assert replicas.follower("XPENDING s g")[0] == 8000
    replicas.apply(read_new, make_continuation_name(8000))
    replicas.apply(read_new, make_continuation_name(20_000))
    replicas.apply(read_new, make_continuation_name(0, create_id(10_000, 0)))
    replicas.apply("XREADGROUP GROUP g c STREAMS missing s > >", make_continuation_name(0))
    assert replicas.follower("XPENDING s g")[0] == 12_000
    replicas.apply(read_new)
    replicas.apply("XAUTOCLAIM s g c 0 0 COUNT 99999999 JUSTID")
    replicas.apply("XTRIM s MINID 100")
    replicas.apply(read_history, b"")
    replicas.apply(read_history, make_continuation_name(0))
    replicas.apply("XGROUP SETID s g 0")
    replicas.apply(read_new, b"")


@pytest.mark.parametrize(
    "policy", ["CONSUMERTTL 9999", "DEADLETTER dead", "MAXDELIVERIES 40 DEADLETTER dead"]
)
def test_xreadgroup_with_repeated_key_matches_released_build(replicas, policy):
    replicas.add_entries([f"{index // 3 + 1}-{index % 3}" for index in range(300)])
    replicas.apply(f"XPOLICY SET s GROUP g {policy}")
    replicas.apply_all([f"XREADGROUP GROUP g {name} COUNT 20 STREAMS s >" for name in "cd" * 7])
    replicas.apply("XDEL s 2-1 15-0")
    replicas.apply("XCLAIM s g c 0 3-1 RETRYCOUNT 30")
    for options in ("COUNT 50", "MAXCOUNT 400", ""):
        ids = "0 " * 25 + "9-1 " * 3 + "> " * 2
        replicas.apply(f"XREADGROUP GROUP g c {options} STREAMS {'s ' * 30} {ids}")


@pytest.mark.parametrize("seed", range(4))
def test_xtrim_and_delconsumer_match_released_build(replicas, seed):
    generator = random.Random(seed)
    ids = [f"{ms}-{seq}" for ms in range(1, 5001) for seq in range(generator.choice([1, 1, 1, 3]))]
    replicas.add_entries(ids)
    replicas.apply("XGROUP CREATE s h 0")
    if seed == 0:
        replicas.apply("XPOLICY SET s ACKED")
    replicas.apply("XPOLICY SET s GROUP g DEADLETTER dead CONSUMERTTL 9999")
    replicas.apply_all(
        f"XREADGROUP GROUP {name} c{index % 5} COUNT {generator.choice([5, 400])} STREAMS s >"
        for index in range(80)
        for name in "gh"
    )
    replicas.apply(f"XNACK s g FATAL IDS 1 {generator.choice(ids)}")
    replicas.apply("XREDRIVE dead s g")
    for _ in range(8):
        start = generator.randrange(len(ids))
        replicas.apply(f"XACK s h {' '.join(ids[start : start + 900])}")
        replicas.apply(f"XACK s g {' '.join(generator.sample(ids, 6))}")
        replicas.apply(f"XDEL s {' '.join(generator.sample(ids, 3))}")
        if generator.random() < 0.5:
            replicas.follower.reopen()
        replicas.apply(f"XTRIM s MINID {generator.randrange(6000)} ACKED")
        replicas.apply(f"XTRIM s MAXLEN {replicas.follower('XLEN s') * 3 // 4} DELREF")
        replicas.apply(f"XTRIM s MAXLEN {replicas.follower('XLEN s') - 70}")
    replicas.apply("XGROUP DELCONSUMER s g c1")
    replicas.apply("XTRIM s MAXLEN 0 DELREF")
