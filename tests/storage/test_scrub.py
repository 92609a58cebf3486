"""The scrub detects a stale record with a valid checksum, and no snapshot propagates one."""

import io
import random
from contextlib import closing

import pytest

from tests.support.machine import LocalMachine
from tests.support.store import (
    STALE_LEAF_RECORDS,
    commit_changes,
    install_snapshot,
    link_stale_leaf,
    read_snapshot_chunks,
)
from tidelog_node.errors import CorruptionError
from tidelog_node.storage import scrub
from tidelog_node.storage import store as store_module
from tidelog_node.storage.backup_file import BackupDescription, BackupReader, encode_backup
from tidelog_node.storage.checkpoint import Checkpoint
from tidelog_node.storage.commit_record import CHECKSUM_KEY, put_commit, read_checksum, read_commit
from tidelog_node.storage.files import (
    DATA_FILE,
    build_store_manifest,
    open_lmdb,
    write_store_manifest,
)
from tidelog_node.storage.overlay import GARBAGE_PREFIX
from tidelog_node.storage.store import Store
from tidelog_node.storage.value_encoder import encode_values

STALE_MESSAGE = "checksum of all its records"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """The directory of a store that counts as too large to verify at startup."""
    monkeypatch.setattr(store_module, "_MAX_RECORDS_CHECKED_AT_OPEN", 0)
    with closing(Store.create(tmp_path / "state")) as store:
        commit_changes(store, STALE_LEAF_RECORDS, 1)
        commit_changes(store, {b"key-1000": b"new-1000"}, 2)
    return store.directory


def commit_as_version_1(directory, key, value):
    """Commit as a build of cluster version 1 does, without updating the checksum record."""
    with closing(Store.open(directory)) as store:
        sequence = read_commit(store.view).sequence + 1
    with open_lmdb(directory) as environment:
        with environment.begin(write=True) as txn:
            txn.put(*encode_values([(key, value)])[0])
            put_commit(txn, sequence, 2, b"cluster", None)
        write_store_manifest(directory, build_store_manifest(directory, environment, sequence))


def finish_pass(store):
    while not store.run_scrub_step():
        pass


def test_scrub_finds_a_stale_page_link(directory):
    link_stale_leaf(directory)
    with closing(Store.open(directory)) as store:
        assert store.view.get(b"key-1000") == b"old-1000"
        with pytest.raises(CorruptionError, match=STALE_MESSAGE):
            finish_pass(store)


@pytest.mark.parametrize("key", [b"key-1000", b"key-1001"])
def test_scrub_finds_a_stale_page_that_a_checkpoint_rewrote(directory, key):
    link_stale_leaf(directory)
    with closing(Store.open(directory)) as store:
        commit_changes(store, {key: b"newer"}, 3)
        with pytest.raises(CorruptionError, match=STALE_MESSAGE):
            finish_pass(store)


def test_snapshot_of_a_stale_record_is_not_sent(directory):
    link_stale_leaf(directory)
    with (
        closing(Store.open(directory)) as store,
        closing(store.export_snapshot()) as reader,
        pytest.raises(CorruptionError, match=f"{DATA_FILE} is damaged: the {STALE_MESSAGE}"),
    ):
        list(iter(reader.read_chunk, b""))


def test_snapshot_of_a_stale_record_is_not_installed(directory, tmp_path):
    header, records = read_snapshot_chunks(directory)
    [(_, new), (_, old)] = encode_values([(b"key-1000", b"new-1000"), (b"key-1000", b"old-1000")])
    with pytest.raises(CorruptionError, match=f"the snapshot is damaged: the {STALE_MESSAGE}"):
        install_snapshot(tmp_path / "copy", [header, records.replace(new, old)])


@pytest.mark.parametrize("has_checksum", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_scrub_passes_while_checkpoints_change_any_record(
    directory, monkeypatch, seed, has_checksum
):
    monkeypatch.setattr(scrub, "_STEP_RECORDS", 100)
    if not has_checksum:
        commit_as_version_1(directory, b"key-0001", b"rolled back")
    rng, pass_count = random.Random(seed), 0
    with closing(Store.open(directory)) as store:
        while pass_count < 2:
            pass_count += store.run_scrub_step()
            assert not store.has_open_readers()
            keys = [b"key-%04d" % rng.randrange(2100) for _ in range(40)]
            changes = {key: rng.choice([None, rng.randbytes(9), bytes(5000)]) for key in keys}
            changes[GARBAGE_PREFIX + keys[0]] = keys[0][:-1] + b":"
            commit_changes(store, changes, 3)
        assert read_checksum(store.view) is not None
    assert len(read_snapshot_chunks(directory)) >= 2


def test_scrub_restores_the_checksum_after_a_rollback(directory):
    commit_as_version_1(directory, b"key-0001", b"rolled back")
    with closing(Store.open(directory)) as store:
        assert store.view.get(CHECKSUM_KEY) is not None
        assert read_checksum(store.view) is None
        finish_pass(store)
        assert store.has_dirty_checksum()
        commit_changes(store, {}, 3)
        assert not store.has_dirty_checksum()
        assert read_checksum(store.view) is not None


def test_checkpoint_failure_leaves_checksum_consistent(directory, monkeypatch):
    def raise_os_error(*_):
        raise OSError("injected")

    with closing(Store.open(directory)) as store:
        store.run_scrub_step()
        checkpoint = Checkpoint(store, {b"key-0001": b"changed"}, 3, b"", [])
        with monkeypatch.context() as patch, pytest.raises(OSError, match="injected"):
            patch.setattr(store_module, "put_commit", raise_os_error)
            checkpoint.write()
        checkpoint.write()
        store.refresh_view()
        finish_pass(store)
        assert store.view.get(b"key-0001") == b"changed"


@pytest.mark.parametrize("version", [1, 2])
def test_backup_format_version_is_the_cluster_version(tmp_path, version):
    with LocalMachine(tmp_path / "state", cluster_version=version) as machine:
        machine.write_checkpoint()
        with closing(machine.store.export_snapshot()) as reader:
            content = b"".join(encode_backup(reader, BackupDescription("c0ffee", 0, 0)))
    backup = BackupReader(io.BytesIO(content), "the file")
    assert backup.version == version
    install_snapshot(tmp_path / "copy", backup.read_chunks())
