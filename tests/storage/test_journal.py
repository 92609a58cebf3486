"""A checkpoint that takes several transactions leaves a whole state after each of them."""

import errno
import itertools
import random
from contextlib import closing, contextmanager

import pytest

from tests.support.machine import LocalMachine
from tests.support.store import install_snapshot
from tidelog_node.keyspace.events import EventBus
from tidelog_node.keyspace.layout import SHARD
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.journal import JOURNAL_PREFIX
from tidelog_node.storage.overlay import CLUSTER_VERSION_KEY
from tidelog_node.storage.store import Store, StoreFullError
from tidelog_node.versions import VERSION_1

KEY_COUNT = 1500
# Every range of changes then ends its transaction.
MAX_COPIED_BYTES = 1


def write_scattered_changes(machine):
    """Checkpoint some keys, and then change, add and delete others in every kind of record."""
    rng = random.Random(0)
    for index in range(KEY_COUNT):
        machine("SET", f"key:{index}", "old")
    machine.write_checkpoint()
    for index in range(KEY_COUNT):
        if index % 3:
            size_bytes = rng.choices([0, 50, 3000, 8192, 20_000], [10, 100, 2, 1, 1])[0]
            machine("SET", f"key:{index}", rng.randbytes(size_bytes))
        else:
            machine("DEL", f"key:{index}")
        machine("SET", f"flushed:{index}", "value", db=1)
    machine.state.save()
    machine("FLUSHDB", db=1)


@contextmanager
def fill_disk(store, transaction_count):
    """Let `transaction_count` transactions commit, and roll back the later ones."""
    begin_transaction, indexes = store.begin_transaction, itertools.count()

    @contextmanager
    def begin_failing_transaction(*args):
        with begin_transaction(*args) as result:
            yield result
            if next(indexes) >= transaction_count:
                raise StoreFullError(errno.ENOSPC, "the disk is full")

    with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreFullError):
        patch.setattr(store, "begin_transaction", begin_failing_transaction)
        yield


def list_keys(store):
    return store.view.scan_keys(b"", b"\xff", 1_000_000)


def has_journal(store):
    return any(key.startswith(JOURNAL_PREFIX) for key in list_keys(store))


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The digest, the applied index and the record keys that one transaction gives."""
    with LocalMachine(tmp_path_factory.mktemp("expected") / "state") as machine:
        write_scattered_changes(machine)
        machine.collect_garbage()
        return machine.compute_digest(), machine.store.applied_index, list_keys(machine.store)


@pytest.mark.parametrize("transaction_count", [1, 4])
def test_store_and_snapshot_are_whole_between_transactions(tmp_path, expected, transaction_count):
    digest, applied_index, keys = expected
    with LocalMachine(tmp_path / "crashed") as machine:
        write_scattered_changes(machine)
        checkpoint = machine.machine.begin_checkpoint(b"")
        with fill_disk(machine.store, transaction_count):
            checkpoint.write(MAX_COPIED_BYTES)
        assert machine.compute_digest() == digest
        with closing(machine.store.export_snapshot()) as reader:
            assert reader.get_record(CLUSTER_VERSION_KEY) is not None
            install_snapshot(tmp_path / "copy", iter(reader.read_chunk, b""))

    for name, max_copied_bytes in [("crashed", MAX_COPIED_BYTES), ("copy", 1 << 30)]:
        with closing(Store.open(tmp_path / name)) as store:
            assert has_journal(store) and store.applied_index == applied_index
            reopened = CommandStateMachine(store, EventBus(), 256)
            assert reopened.prepare_digest()() == digest
            while reopened.has_garbage():
                checkpoint = reopened.begin_checkpoint(b"")
                checkpoint.write(max_copied_bytes)
                reopened.end_checkpoint(checkpoint)
            store.verify()
            assert list_keys(store) == keys
            assert reopened.prepare_digest()() == digest


def test_backup_reads_the_current_shard_record_between_transactions(machine):
    machine.state.records.put(SHARD, b"before the move")
    write_scattered_changes(machine)
    machine.state.records.put(SHARD, b"after the move")
    checkpoint = machine.machine.begin_checkpoint(b"")
    with fill_disk(machine.store, 1):
        checkpoint.write(MAX_COPIED_BYTES)
    with closing(machine.store.export_snapshot()) as reader:
        assert reader.applied_index == checkpoint.applied_index
        assert reader.get_record(SHARD) == b"after the move"


def test_checkpoint_resumes_after_each_full_disk(tmp_path, expected):
    digest, _, keys = expected
    with LocalMachine(tmp_path / "state") as machine:
        write_scattered_changes(machine)
        checkpoint = machine.machine.begin_checkpoint(b"")
        for transaction_count in (0, 1, 0, 2):
            with fill_disk(machine.store, transaction_count):
                checkpoint.write(MAX_COPIED_BYTES)
        checkpoint.write(MAX_COPIED_BYTES)
        machine.machine.end_checkpoint(checkpoint)
        machine.store.verify()
        assert list_keys(machine.store) == keys
        machine.reopen()
        assert machine.compute_digest() == digest


def test_cluster_version_1_writes_one_transaction(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=VERSION_1) as machine:
        write_scattered_changes(machine)
        checkpoint = machine.machine.begin_checkpoint(b"")
        with fill_disk(machine.store, 1):
            checkpoint.write(MAX_COPIED_BYTES)
            machine.machine.end_checkpoint(checkpoint)
            machine.write_checkpoint()
        assert checkpoint.is_written and not has_journal(machine.store)
