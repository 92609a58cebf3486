"""Reads through an overlay, a checkpoint in progress and LMDB, and garbage collection."""

import mmap
import random
import tracemalloc

import pytest

from tidelog_node.storage import store as store_module
from tidelog_node.storage.checkpoint import Checkpoint
from tidelog_node.storage.overlay import Overlay, get_prefix_end
from tidelog_node.storage.store import Store


@pytest.fixture
def store(tmp_path):
    store = Store.create(tmp_path / "state")
    yield store
    store.close()


def begin_checkpoint(store, overlay, pinned_ranges=()):
    return Checkpoint(store, overlay.freeze().changes, 1, b"", list(pinned_ranges))


def finish_checkpoint(store, overlay, checkpoint):
    checkpoint.write()
    store.refresh_view()
    overlay.parent = store.view
    return checkpoint


@pytest.mark.parametrize("seed", range(4))
def test_overlay_reads_match_dict_model(store, seed):
    rng = random.Random(seed)
    overlay, model, active_checkpoint = Overlay(store.view), {}, None

    def generate_key():
        return b"k" + bytes(rng.choices(b"\0ab\xff", k=rng.randrange(5)))

    for _ in range(3000):
        key, choice = generate_key(), rng.random()
        if choice < 0.3:
            write = overlay.put if key in model or choice < 0.1 else overlay.insert
            model[key] = rng.choice([b"", rng.randbytes(9), bytes(5000), rng.randbytes(5000)])
            write(key, model[key])
        elif choice < 0.6:
            model.pop(key, None)
            overlay.delete(key)
        elif choice < 0.7:
            assert overlay.get(key) == model.get(key)
        elif choice < 0.99:
            stop, limit, reverse = generate_key(), rng.choice([1, 3, 500]), rng.random() < 0.5
            expected_rows = sorted(
                (item for item in model.items() if key <= item[0] < stop), reverse=reverse
            )
            assert overlay.scan(key, stop, limit, reverse) == expected_rows[:limit]
        elif active_checkpoint is None:
            active_checkpoint = begin_checkpoint(store, overlay)
        else:
            finish_checkpoint(store, overlay, active_checkpoint)
            active_checkpoint = None
    assert overlay.scan_prefix(b"k") == sorted(model.items())


def test_delete_of_inserted_keys_leaves_nothing_to_scan_or_write(store):
    overlay = Overlay(store.view)
    keys = [b"k%05d" % number for number in range(5000)]
    for key in keys:
        overlay.insert(key, b"v")
    assert overlay.scan_keys(b"k", b"l", 1) == keys[:1]
    for key in keys[:2000] + keys[2001:]:
        overlay.delete(key)
    start_units = overlay.preemption.work_units
    assert overlay.scan_keys(b"k", b"l", 10) == [keys[2000]]
    assert overlay.preemption.work_units - start_units < 10
    assert overlay.changes == {keys[2000]: b"v"}


def test_change_to_large_tree_counts_a_sixth_of_a_page(store, monkeypatch):
    overlay = Overlay(store.view)
    overlay.put(b"k", b"")
    assert overlay.changed_bytes < mmap.PAGESIZE // 8
    monkeypatch.setattr(store_module, "_MAX_SMALL_TREE_BYTES", 0)
    store.refresh_view()
    overlay.parent = store.view
    finish_checkpoint(store, overlay, begin_checkpoint(store, overlay))
    overlay.put(b"k", b"")
    assert overlay.changed_bytes == 1 + mmap.PAGESIZE // 6


def test_get_prefix_end_follows_greatest_key_with_prefix():
    assert get_prefix_end(b"a\xff\xff") == b"b"
    assert get_prefix_end(b"a\0") == b"a\1"


def test_drop_prefix_deletes_large_range_over_several_checkpoints(store):
    overlay = Overlay(store.view)
    for number in range(10_000):
        overlay.put(b"a%05d" % number, b"")
    overlay.put(b"b", b"kept")
    finish_checkpoint(store, overlay, begin_checkpoint(store, overlay))
    overlay.drop_prefix(b"a")
    assert finish_checkpoint(store, overlay, begin_checkpoint(store, overlay)).has_remaining_garbage
    assert not finish_checkpoint(
        store, overlay, begin_checkpoint(store, overlay)
    ).has_remaining_garbage
    assert overlay.scan(b"a", b"\xff", 10) == [(b"b", b"kept")]


def test_checkpoint_deletes_garbage_only_up_to_pin(store):
    overlay = Overlay(store.view)
    for key in (b"a1", b"a2", b"a3"):
        overlay.put(key, b"")
    overlay.drop_prefix(b"a")
    checkpoint = finish_checkpoint(
        store, overlay, begin_checkpoint(store, overlay, [(b"x", b"y"), (b"a2", b"b")])
    )
    assert (checkpoint.blocking_pins, checkpoint.has_remaining_garbage) == ({1}, False)
    assert overlay.scan_keys(b"a", b"b", 10) == [b"a2", b"a3"]
    finish_checkpoint(store, overlay, begin_checkpoint(store, overlay))
    assert not overlay.scan_keys(b"a", b"b", 10)
    assert not store.has_garbage()


def test_scan_sorts_many_changes_in_short_steps_and_can_be_reentered(store):
    overlay = Overlay(store.view)
    keys = [b"%c%05d" % (kind, number) for kind in b"ab" for number in range(3000)]
    for key in random.Random(0).sample(keys, len(keys)):
        overlay.put(key, b"")
    nested_results = []

    def scan_while_suspended():
        overlay.preemption.on_check = None
        nested_results.append(overlay.scan_keys(b"a", b"c", 10_000, reverse=True))

    overlay.preemption.set_check(scan_while_suspended, 100)
    assert overlay.scan_keys(b"a01000", b"b02000", 10_000) == keys[1000:5000]
    assert nested_results == [keys[::-1]]


def test_first_scan_sees_changes_that_preceded_it_and_later_scans_all(store):
    overlay = Overlay(store.view)
    for key in (b"a1", b"a2", b"b1", b"a3"):
        overlay.put(key, b"")
    overlay.insert(b"a4", b"")
    overlay.delete(b"a2")
    overlay.delete(b"a4")
    assert overlay.scan_keys(b"a", b"b", 10) == [b"a1", b"a3"]
    overlay.put(b"a2", b"")
    overlay.delete(b"a3")
    overlay.delete(b"b1")
    assert overlay.scan_keys(b"a", b"c", 10) == [b"a1", b"a2"]


def test_change_during_unfinished_first_scan_is_rejected(store):
    overlay = Overlay(store.view)
    for number in range(10_000):
        overlay.put(b"a%d" % number, b"")

    def delete_while_suspended():
        overlay.preemption.on_check = None
        overlay.delete(b"a9999")

    overlay.preemption.set_check(delete_while_suspended, 100)
    with pytest.raises(AssertionError, match="changed during a scan"):
        overlay.scan_prefix(b"a")


def test_scan_sorts_only_its_own_kind_of_record(store):
    overlay = Overlay(store.view)
    for number in range(3000):
        overlay.put(b"b%d" % number, b"")
    start_units = overlay.preemption.work_units
    assert overlay.scan_prefix(b"a") == []
    assert overlay.preemption.work_units - start_units < 100


def test_scan_past_deletions_loads_no_value_that_it_does_not_return(store):
    overlay = Overlay(store.view)
    for number in range(200):
        overlay.put(b"k%03d" % number, bytes(100_000))
    finish_checkpoint(store, overlay, begin_checkpoint(store, overlay))
    for number in range(100):
        overlay.delete(b"k%03d" % number)
    tracemalloc.start()
    rows = overlay.scan(b"k", b"l", 1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == [(b"k100", bytes(100_000))]
    assert peak_bytes < 1_000_000


def test_checkpoint_of_many_scattered_changes_keeps_records_and_checksum(store):
    rng, expected = random.Random(0), {}
    for _ in range(2):
        overlay = Overlay(store.view)
        for _ in range(3000):
            key = b"k" + b"-" * rng.choice([0, 7, 20]) + b"%d" % rng.randrange(1500)
            if rng.random() < 0.3:
                overlay.delete(key)
                expected.pop(key, None)
            else:
                expected[key] = rng.choice([b"", rng.randbytes(9), bytes(20_000)])
                overlay.put(key, expected[key])
        finish_checkpoint(store, overlay, begin_checkpoint(store, overlay))
    assert store.view.scan_prefix(b"k") == sorted(expected.items())
    assert {key: store.view.get(key) for key in expected} == expected
    store.verify()
