"""Real nodes with no free disk space, limited address space, or a stale page in their store."""

import contextlib
import errno
import os
import random
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
import redis

from tests.support.cluster import Cluster, wait_until
from tests.support.disk_space import is_out_of_space
from tests.support.store import STALE_LEAF_RECORDS, commit_changes, link_stale_leaf
from tidelog_node.errors import StartError
from tidelog_node.limits import MIB
from tidelog_node.storage import files
from tidelog_node.storage.store import Store
from tidelog_node.wal.disk import LocalDisk


@pytest.fixture
def mount_small_disk():
    """Gives a node a 64 MiB tmpfs that outlasts its restarts. Returns the path to it from here."""
    with contextlib.ExitStack() as stack:

        def mount(node):
            node.data_directory.mkdir()
            script = 'mount -t tmpfs -o size=64m tmpfs "$0" && echo mounted && exec cat'
            command = ["unshare", "--mount", "sh", "-c", script, str(node.data_directory)]
            if not shutil.which("unshare"):
                pytest.skip("needs unshare")
            holder = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            if not holder.stdout.readline():
                pytest.skip("needs the right to mount a tmpfs")
            node.launcher = ["nsenter", f"--mount=/proc/{holder.pid}/ns/mnt"]
            return Path(f"/proc/{holder.pid}/root{node.data_directory}")

        yield mount


def fill_disk(directory):
    with (
        (directory / "ballast").open("ab", buffering=0) as ballast,
        pytest.raises(OSError, match="No space left"),
    ):
        while True:
            ballast.write(bytes(MIB))


def test_node_starts_repeatedly_with_no_free_space(tmp_path, mount_small_disk):
    with Cluster(tmp_path, size=1, options=["--disk-reserve-bytes=16MiB"], start=False) as cluster:
        [node] = cluster.nodes
        directory = mount_small_disk(node)
        cluster.start()
        # More than the reserve, and in no checkpoint yet.
        body = random.Random(0).randbytes(MIB)
        ids = [node.connect_redis().xadd("orders", {"body": body}) for _ in range(6)]
        for _ in range(2):
            node.kill()
            fill_disk(directory)
            log_offset = len(node.read_log())
            node.start(wait=True)
            assert [entry_id for entry_id, _ in node.connect_redis().xrange("orders")] == ids
            assert node.connect_redis().xdel("orders", ids.pop()) == 1
            node.wait_for_log("waits for disk space", log_offset)
            wait_until(lambda: is_out_of_space(node.connect_redis()))

        (directory / "ballast").unlink()
        wait_until(lambda: not is_out_of_space(node.connect_redis()))
        wait_until((directory / "log-reserve").exists)
        node.kill()
        node.start(wait=True)
        assert node.connect_redis().xlen("orders") == 4


def test_node_loses_and_regains_quorum_with_no_free_space(tmp_path, mount_small_disk):
    with Cluster(tmp_path, size=2, options=["--disk-reserve-bytes=16MiB"], start=False) as cluster:
        full, other = cluster.nodes
        directory = mount_small_disk(full)
        cluster.start()
        client = full.connect_redis()
        client.xadd("orders", {"n": 1})
        identity = (directory / "identity").read_bytes()
        fill_disk(directory)
        other.pause()  # The node must propose the next command before it misses its peer.
        with pytest.raises((redis.ResponseError, redis.ConnectionError)):
            client.delete("missing")
        wait_until(lambda: (directory / "identity").read_bytes() != identity)
        fill_disk(directory)
        other.resume()
        cluster.wait_ready()
        assert full.connect_redis().xtrim("orders", maxlen=0) == 1


def test_node_serves_under_a_limit_on_address_space(tmp_path):
    with Cluster(tmp_path, size=1, options=["--checkpoint-bytes=1KiB"], start=False) as cluster:
        [node] = cluster.nodes
        node.launcher = ["sh", "-c", f'ulimit -v {4 * 1024 * 1024} && exec "$@"', "sh"]
        cluster.start()
        node.connect_redis().xadd("orders", {"body": bytes(MIB)})
        node.stop()
        node.start(wait=True)
        assert node.connect_redis().xlen("orders") == 1


def test_store_that_fills_its_memory_map_names_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (16 * MIB, 16 * MIB))
    monkeypatch.setattr(files, "_MIN_MAP_GROWTH_BYTES", MIB)
    with contextlib.closing(Store.create(tmp_path / "state")) as store:
        commit_changes(store, {b"first": random.Random(0).randbytes(3 * MIB)}, 1)
        assert store.get_free_map_bytes() < MIB
        with pytest.raises(StartError, match="limit on address space"):
            commit_changes(store, {b"second": random.Random(0).randbytes(3 * MIB)}, 2)


def test_allocate_works_without_fallocate(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.EOPNOTSUPP, os.strerror(errno.EOPNOTSUPP))

    monkeypatch.setattr(os, "posix_fallocate", fail, raising=False)
    with contextlib.closing(LocalDisk(tmp_path).create("reserve")) as file:
        file.allocate(MIB)
    assert (tmp_path / "reserve").stat().st_size == MIB


def test_scrub_stops_a_node_whose_large_store_has_a_stale_page(tmp_path):
    with Cluster(tmp_path, size=1) as cluster:
        [node] = cluster.nodes
        node.stop()
        path = node.data_directory / "state" / "data.mdb"
        with contextlib.closing(Store.open(path.parent)) as store:
            state = (store.applied_index, store.cluster_state)
            for changes in (STALE_LEAF_RECORDS, {b"key-1000": b"new-1000"}):
                commit_changes(store, changes, *state)
        link_stale_leaf(path.parent)
        os.truncate(path, 2048 * MIB)  # Too large for the check at the start.
        node.start()
        assert node.wait_exit() == 3
        assert "so some are stale" in node.read_log().splitlines()[-1]
