"""Pages are verified on first use, so corruption neither hides records nor crashes LMDB."""

import mmap
import os
import random
import struct
import tracemalloc

import pytest

from tests.support.store import (
    commit_changes,
    flip_bit,
)
from tidelog_node.errors import CorruptionError
from tidelog_node.storage import page_cache
from tidelog_node.storage import store as store_module
from tidelog_node.storage.files import DATA_FILE
from tidelog_node.storage.overlay import GARBAGE_PREFIX
from tidelog_node.storage.store import Store

# Long keys give a deep tree with few records. With nodes of 256 bytes, one flipped bit in an offset
# can make it point at another valid node.
RECORDS = {b"%04d" % number + b"k" * 196: b"%035d" % number for number in range(400)}
RECORDS[b"0200 long"] = random.Random(0).randbytes(9000)
BRANCH, LEAF = 1, 2


@pytest.fixture
def path(tmp_path, monkeypatch):
    """The data file of a store that counts as too large to verify at startup."""
    monkeypatch.setattr(store_module, "_MAX_RECORDS_CHECKED_AT_OPEN", 0)
    store = Store.create(tmp_path / "state")
    commit_changes(store, RECORDS, 1)
    store.close()
    return store.directory / DATA_FILE


def find_pages(path, kind):
    """Yield the offset of each page of `kind`, with the offsets of its nodes."""
    data = path.read_bytes()
    for start in range(0, len(data), mmap.PAGESIZE):
        number, page_kind, offsets_end = struct.unpack_from("Q2xHH", data, start)
        if number * mmap.PAGESIZE == start and page_kind == kind and offsets_end >= 20:
            nodes = struct.unpack_from(f"{(offsets_end - 16) // 2}H", data, start + 16)
            yield start, [start + node for node in nodes]


def read_by_key(view):
    return {key: view.get(key) for key in RECORDS}


def read_forwards(view):
    return dict(view.scan(b"0", b"1", 1000))


def read_backwards(view):
    return dict(view.scan(b"0", b"1", 1000, reverse=True))


@pytest.mark.parametrize("read", [read_by_key, read_forwards, read_backwards])
@pytest.mark.parametrize("kind", [BRANCH, LEAF])
def test_page_structure_bit_flip_is_detected_or_harmless(path, kind, read):
    matching_pages = list(find_pages(path, kind))
    start, nodes = matching_pages[len(matching_pages) // 2]
    detected_count = 0
    for offset in [*range(start, start + 20), *range(nodes[-1], nodes[-1] + 12)]:
        for bit in range(8):
            flip_bit(path, offset, bit)
            store = None
            try:
                store = Store.open(path.parent)
                assert read(store.view) == RECORDS, (offset - start, bit)
            except CorruptionError:
                detected_count += 1
            finally:
                if store is not None:
                    store.close()
            flip_bit(path, offset, bit)
    assert detected_count > 150


def test_get_detects_value_that_extends_beyond_file(path):
    flip_bit(path, path.read_bytes().rindex(b"\1\0\x09\0" + b"0200 long") - 1, 6)
    store = Store.open(path.parent)
    with pytest.raises(CorruptionError, match="page"):
        store.view.get(b"0200 long")
    store.close()


@pytest.mark.parametrize("bit", [0, 4], ids=["lower", "higher"])
def test_get_detects_altered_key_at_any_index_of_leaf(path, bit):
    data = path.read_bytes()
    for key in [key for key in RECORDS if b"0185" < key < b"0215"]:
        offset = next(
            node + 8 + len(key) - 1
            for _, nodes in find_pages(path, LEAF)
            for node in nodes
            if data[node + 8 : node + 8 + len(key)] == key
        )
        flip_bit(path, offset, bit)
        store = Store.open(path.parent)
        with pytest.raises(CorruptionError):
            store.view.get(key)
        store.close()
        flip_bit(path, offset, bit)


@pytest.mark.parametrize("deletes_garbage", [False, True])
def test_checkpoint_does_not_rewrite_page_that_hides_records(path, deletes_garbage):
    data = path.read_bytes()
    start, nodes = next(
        page for page in find_pages(path, LEAF) if data[page[1][0] + 8 :].startswith(b"01")
    )
    with path.open("r+b") as file:
        file.seek(start + 12)
        file.write(struct.pack("H", 16 + 2 * (len(nodes) - 1)))
    key = data[nodes[0] + 8 : nodes[0] + 208]
    store = Store.open(path.parent)
    with pytest.raises(CorruptionError, match=f"page {start // mmap.PAGESIZE},"):
        commit_changes(
            store, {GARBAGE_PREFIX + b"0": b"1"} if deletes_garbage else {key: bytes(1500)}, 2
        )
    store.close()


def test_page_verifier_accepts_every_valid_tree(path, monkeypatch):
    monkeypatch.setattr(page_cache, "_MIN_PAGES_PER_LEVEL", 1)
    monkeypatch.setattr(store_module, "_MAX_CACHED_PAGE_BYTES", 0)
    rng = random.Random(3)
    store, expected = Store.open(path.parent), dict(RECORDS)
    for index in range(2, 30):
        changes = dict.fromkeys(rng.sample(sorted(expected), rng.randrange(len(expected))))
        for _ in range(rng.randrange(1, 400)):
            key = b"0" + rng.randbytes(rng.choice([1, 8, 300, 499]))
            changes[key] = rng.randbytes(rng.choice([0, 1, 50, 1700, 5000]))
        commit_changes(store, changes, index)
        expected = {key: value for key, value in (expected | changes).items() if value is not None}
        assert read_forwards(store.view) == read_backwards(store.view) == expected
    store.close()


@pytest.mark.parametrize("read", [read_by_key, read_forwards, read_backwards])
def test_read_detects_truncation_after_open(path, read):
    store = Store.open(path.parent)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(CorruptionError, match="page"):
        read(store.view)
    store.close()


@pytest.mark.parametrize("max_page_count", [8, 1000])
def test_page_cache_keeps_pages_up_to_its_limit(path, monkeypatch, max_page_count):
    monkeypatch.setattr(page_cache, "_MIN_PAGES_PER_LEVEL", 1)
    monkeypatch.setattr(store_module, "_MAX_CACHED_PAGE_BYTES", max_page_count * mmap.PAGESIZE)
    store = Store.open(path.parent)
    tracemalloc.start()
    assert read_by_key(store.view) == RECORDS
    cached_page_count = tracemalloc.get_traced_memory()[0] // mmap.PAGESIZE
    tracemalloc.stop()
    store.close()
    expected_count = min(max_page_count, len(list(find_pages(path, LEAF))))
    assert expected_count / 2 < cached_page_count < expected_count * 2


def test_page_cache_of_large_store_admits_leaf_on_second_read(path, monkeypatch):
    monkeypatch.setattr(page_cache, "_MIN_SELECTIVE_PAGE_COUNT", 1)
    monkeypatch.setattr(store_module, "_MAX_CACHED_PAGE_BYTES", 8 * mmap.PAGESIZE)
    store, keys = Store.open(path.parent), sorted(RECORDS)
    for key in (keys[100], keys[120], keys[100], keys[200]):
        store.view.get(key)
    os.truncate(path, 0)
    assert store.view.get(keys[100]) == RECORDS[keys[100]]
    with pytest.raises(CorruptionError):
        store.view.get(keys[120])
    store.close()
