"""A corrupt store or snapshot raises an error, and never returns wrong data."""

import mmap
import random
import shutil

import pytest
from xxhash import xxh3_64_digest

from tests.support.machine import LocalMachine
from tests.support.store import (
    commit_changes,
    flip_bit,
    install_snapshot,
    read_snapshot_chunks,
)
from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.storage.files import (
    DATA_FILE,
    STORE_MANIFEST_FILE,
    WILDCARD_MANIFEST,
    get_incoming_directory,
    open_lmdb,
    read_store_manifest,
    write_store_manifest,
)
from tidelog_node.storage.overlay import StoreClosedError
from tidelog_node.storage.store import Store

RECORDS = {b"key-%04d" % number: b"value-%04d" % number for number in range(300)}
RECORDS |= {b"long": random.Random(0).randbytes(9000), b"zeros": bytes(9000)}


@pytest.fixture
def directory(tmp_path):
    store = Store.create(tmp_path / "state")
    commit_changes(store, {b"key-0000": b"old", b"gone": b"old"}, 1)
    commit_changes(store, {**RECORDS, b"gone": None}, 2)
    store.close()
    return store.directory


def assert_store_intact(directory):
    store = Store.open(directory)
    try:
        assert (store.applied_index, store.cluster_state) == (2, b"cluster")
        assert dict(store.view.scan(b"a", b"\xff", 1000)) == RECORDS
    finally:
        store.close()


@pytest.mark.parametrize("name", [DATA_FILE, STORE_MANIFEST_FILE])
@pytest.mark.parametrize("retained_fraction", [None, 0, 0.5, 0.99])
def test_open_names_missing_or_truncated_file(directory, name, retained_fraction):
    path = directory / name
    if retained_fraction is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: int(path.stat().st_size * retained_fraction)])
    with pytest.raises(CorruptionError, match=name):
        Store.open(directory)


def test_open_detects_lost_commit(directory, tmp_path):
    store = Store.open(directory)
    commit_changes(store, {b"k": b"1"}, 3)
    older_content = (directory / DATA_FILE).read_bytes()
    commit_changes(store, {b"k": b"2"}, 4)
    store.close()
    with (directory / DATA_FILE).open("r+b") as file:
        file.write(older_content)
    with pytest.raises(CorruptionError, match="last commit is missing"):
        Store.open(directory)


def test_open_accepts_crash_between_commit_and_manifest_write(directory):
    for _ in range(3):
        store = Store.open(directory)
        manifest_content = (directory / STORE_MANIFEST_FILE).read_bytes()
        commit_changes(store, {}, 2)
        store.close()
        (directory / STORE_MANIFEST_FILE).write_bytes(manifest_content)
    assert_store_intact(directory)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_install_crash_leaves_old_or_new_store(directory, tmp_path, is_replaced):
    target = tmp_path / "target"
    Store.create(target).close()
    write_store_manifest(target, WILDCARD_MANIFEST)
    if is_replaced:
        shutil.copy(directory / DATA_FILE, target)
    store = Store.open(target)
    assert store.applied_index == (2 if is_replaced else 0)
    store.close()
    assert read_store_manifest(target) != WILDCARD_MANIFEST


def test_open_rejects_unknown_format_version(directory):
    content = bytearray((directory / STORE_MANIFEST_FILE).read_bytes()[:-8])
    content[8] = 99
    (directory / STORE_MANIFEST_FILE).write_bytes(content + xxh3_64_digest(content))
    with pytest.raises(StartError, match="format version 99"):
        Store.open(directory)


def test_open_detects_flipped_bit_in_header(directory):
    for offset in [page + offset for page in (0, mmap.PAGESIZE) for offset in range(152)]:
        flip_bit(directory / DATA_FILE, offset, offset % 8)
        with pytest.raises(CorruptionError):
            Store.open(directory)
        flip_bit(directory / DATA_FILE, offset, offset % 8)


def test_store_bit_flip_is_detected_or_harmless(directory):
    rng = random.Random(1)
    path = directory / DATA_FILE
    pages = range(0, path.stat().st_size, mmap.PAGESIZE)
    headers = [page + offset for page in pages for offset in range(0, 20, 2)]
    detected_count = 0
    for offset in headers + rng.sample(range(path.stat().st_size), 150):
        bit = rng.randrange(8)
        flip_bit(path, offset, bit)
        try:
            assert_store_intact(directory)
        except CorruptionError:
            detected_count += 1
        flip_bit(path, offset, bit)
    assert detected_count > 100


@pytest.mark.parametrize("target", [b"key-0150", b"value-0150"])
@pytest.mark.parametrize("position", [0, 4, 7])
def test_read_detects_corruption_after_open(directory, target, position):
    store = Store.open(directory)
    path = directory / DATA_FILE
    offset = path.read_bytes().index(b"key-0150value-0150") + (0 if target[:1] == b"k" else 8)
    flip_bit(path, offset + position)
    reads = [
        lambda: store.view.get(b"key-0150"),
        lambda: store.view.scan(b"key-0140", b"key-0160", 100),
        lambda: store.view.scan(b"key-0150", b"key-0151", 100, reverse=True),
        lambda: list(iter(store.export_snapshot().read_chunk, b"")),
        store.verify,
    ]
    for read in reads:
        with pytest.raises(CorruptionError):
            read()
    store.close()


def test_open_detects_missing_record(directory):
    with open_lmdb(directory) as environment, environment.begin(write=True) as txn:
        txn.delete(b"key-0007")
    with pytest.raises(CorruptionError, match="303 of its 304 records"):
        Store.open(directory)


def test_xrange_detects_missing_segment(tmp_path):
    with LocalMachine(tmp_path / "state", segment_bytes=1) as machine:
        for number in range(1, 6):
            machine("XADD", "s", number, "f", "v")
        machine.write_checkpoint()
        prefix = machine.state.keyspace.get(0, b"s").prefix
        machine.state.records.delete(machine.state.records.scan_keys(prefix, b"P", 5)[2])
        with pytest.raises(CorruptionError, match="segment"):
            machine("XRANGE s - +")


def test_snapshot_of_restored_snapshot_is_complete(directory, tmp_path):
    install_snapshot(tmp_path / "copy", read_snapshot_chunks(directory))
    Store.create(tmp_path / "second").close()
    install_snapshot(tmp_path / "second", read_snapshot_chunks(tmp_path / "copy"))
    assert_store_intact(tmp_path / "second")


def test_snapshot_excludes_later_commits(directory, tmp_path):
    store = Store.open(directory)
    reader = store.export_snapshot()
    for index in range(3, 8):
        commit_changes(store, dict.fromkeys(RECORDS, b"%d" % index), index)
    install_snapshot(tmp_path / "copy", iter(reader.read_chunk, b""))
    assert store.has_open_readers()
    reader.close()
    assert not store.has_open_readers()
    store.close()
    assert_store_intact(tmp_path / "copy")


def test_snapshot_reader_reports_closed_store_not_corruption(directory):
    store = Store.open(directory)
    reader = store.export_snapshot()
    store.close()
    with pytest.raises(StoreClosedError):
        list(iter(reader.read_chunk, b""))
    reader.close()


def test_install_snapshot_leaves_store_unchanged_on_corruption(directory):
    header, records = read_snapshot_chunks(directory)
    rng = random.Random(2)
    corrupt_snapshots = [
        [],
        [header],
        [records],
        [header, records, records],
        [header, records[:-1]],
    ]
    corrupt_snapshots.append([header, records[: records.rindex(b"zeros") - 6]])
    for offset in [*range(6), *rng.sample(range(len(records)), 30)]:
        corrupt_chunk = bytearray(records)
        corrupt_chunk[offset] ^= 1 << rng.randrange(8)
        corrupt_snapshots.append([header, bytes(corrupt_chunk)])
    for chunks in corrupt_snapshots:
        with pytest.raises(CorruptionError):
            install_snapshot(directory, chunks)
    assert_store_intact(directory)


def test_open_removes_incomplete_snapshot(directory):
    shutil.copytree(directory, get_incoming_directory(directory))
    assert_store_intact(directory)
    assert not get_incoming_directory(directory).exists()


def test_reusable_bytes_exclude_pages_held_by_snapshot(directory):
    store = Store.open(directory)
    reader = store.export_snapshot()
    assert store.get_reusable_bytes() > 0
    for index in range(3, 8):
        commit_changes(store, dict.fromkeys(RECORDS, b"%d" % index), index)
    assert store.get_reusable_bytes() == 0
    reader.close()
    assert store.get_reusable_bytes() > store.get_file_bytes() // 2
    store.close()


@pytest.mark.parametrize("seed", range(5))
def test_verified_neighbours_do_not_hide_a_corrupt_record(directory, seed):
    store, path = Store.open(directory), directory / DATA_FILE
    flip_bit(path, path.read_bytes().index(b"key-0150value-0150") + 9)
    store.refresh_view()
    keys = [b"key-%04d" % number for number in range(146, 155)]
    for key in random.Random(seed).choices(keys, k=200):
        if key == b"key-0150":
            with pytest.raises(CorruptionError):
                store.view.get(key)
        else:
            assert store.view.get(key) == RECORDS[key]
    store.close()
