"""WATCH of a missing key fails a transaction if that key was created, and only then."""

from itertools import count

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.keyspace.creations import get_bucket_key
from tidelog_node.keyspace.layout import CREATIONS, pack_u64
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.transaction import WatchBarrier, build_transaction


def watch_key(machine, key=b"k"):
    [version] = machine.submit(WatchBarrier(0, [key]))
    return 0, key, version


def can_commit(machine, *watches):
    request = build_transaction(
        0, [command_table.parse_request(0, build_args("SET result v"))], list(watches)
    )
    return to_plain(machine.submit(request)) == ["OK"]


def create_other_keys(machine, key_count):
    for index in range(key_count):
        machine("SET", f"other{index}", "v")
        machine("DEL", f"other{index}")


def test_watch_ignores_key_that_shared_its_bucket_at_version_1(machine):
    keys = (b"%d" % index for index in count())
    colliding_key = next(key for key in keys if get_bucket_key(0, key) == get_bucket_key(0, b"k"))
    watch = watch_key(machine)
    machine("SET", colliding_key, "v")
    machine("SET k v", db=1)
    assert can_commit(machine, watch)


@pytest.mark.parametrize("other_key_count", [0, 126, 127, 128, 300])
def test_watch_detects_only_later_creation(machine, other_key_count):
    create_other_keys(machine, other_key_count)
    earlier_watch = watch_key(machine)
    machine("SET k v")
    machine("DEL k")
    later_watch = watch_key(machine)
    create_other_keys(machine, other_key_count)
    machine.reopen()
    assert can_commit(machine, later_watch)
    assert not can_commit(machine, later_watch, earlier_watch)


def test_watch_detects_changes_across_upgrade(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=1) as machine:
        watches = [watch_key(machine, key) for key in (b"before", b"after", b"never")]
        machine("SET before v")
        machine.state.raise_cluster_version(2)
        machine("SET after v")
        machine("DEL before after")
        assert [can_commit(machine, watch) for watch in watches] == [False, False, True]


def test_watch_older_than_creation_log_fails(machine):
    watch = watch_key(machine)
    machine.state.records.put(CREATIONS + b"h", pack_u64(4_194_304 + 128))
    machine.reopen()
    assert not can_commit(machine, watch)
    assert can_commit(machine, watch_key(machine))
