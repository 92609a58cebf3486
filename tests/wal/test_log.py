"""The write-ahead log under crashes, corruption, and full or failing disks."""

import copy
import re
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from tests.support.fake_disk import FakeDisk, SimulatedCrash
from tests.support.raft_group import get_entry_fields
from tidelog_node.errors import CorruptionError, StartError
from tidelog_node.raft.entries import COMMAND, MEMBERSHIP, Entry, SnapshotMetadata
from tidelog_node.raft.membership import Membership
from tidelog_node.raft.storage import WriteBatch
from tidelog_node.wal.disk import LocalDisk
from tidelog_node.wal.log import create_log, open_log
from tidelog_node.wal.manifest import MANIFEST_FILE, MARKER_FILE
from tidelog_node.wal.records import read_record, read_versioned_record, write_record
from tidelog_node.wal.recovery import verify_log
from tidelog_node.wal.segment import encode_records, has_later_batch

INITIAL_MEMBERSHIP = Membership.create([1, 2, 3])


def make_snapshot(index=0, term=0):
    return SnapshotMetadata(index, term, index, INITIAL_MEMBERSHIP)


def make_entries(first_index, last_index, term=1, size=10):
    return [
        Entry(index, term, index, COMMAND, Random(index).randbytes(size))
        for index in range(first_index, last_index + 1)
    ]


def make_batch(new_entries=(), term=1, voted_for=0, reset_snapshot=None, compact_index=0):
    return WriteBatch(term, voted_for, reset_snapshot, compact_index, list(new_entries))


def create_empty_log(disk, segment_bytes=200, reserve_bytes=1):
    create_log(disk, make_snapshot())
    return open_log(disk, make_snapshot(), segment_bytes, reserve_bytes)[0]


def read_entry_fields(log, first_index, last_index):
    entries_read = []
    while first_index + len(entries_read) <= last_index:
        entries_read += log.read_entries(first_index + len(entries_read), last_index, 2**20)
    return [get_entry_fields(entry) for entry in entries_read]


def reopen_log(disk, checkpoint=None):
    log, state = open_log(disk, checkpoint or make_snapshot(), 200, 1)
    metadata = state.log_metadata
    return state, read_entry_fields(log, metadata.base_index + 1, metadata.last_index)


def list_segments(disk):
    return [name for name in disk.list_names() if name.startswith("log-0")]


def test_log_recovers_entries_vote_and_membership_from_real_files(tmp_path):
    disk = LocalDisk(tmp_path)
    log = create_empty_log(disk)
    new_membership = Membership.create([1, 2, 3], [4], b"context")
    written = [*make_entries(1, 20), Entry(21, 2, 99, MEMBERSHIP, new_membership.encode())]
    for entry in written:
        log.write(make_batch([entry], term=2, voted_for=3))
    log.close()
    state, recovered = reopen_log(disk)
    assert recovered == [get_entry_fields(entry) for entry in written]
    assert (state.term, state.voted_for, state.log_metadata.last_time_ms) == (2, 3, 99)
    assert state.log_metadata.get_membership(20) == INITIAL_MEMBERSHIP
    assert state.log_metadata.membership == new_membership
    assert verify_log(disk, make_snapshot()) == "term 2, entries 1 to 21"


def test_append_takes_one_sync():
    disk = FakeDisk()
    log = create_empty_log(disk, segment_bytes=2**20)
    log.write(make_batch())
    initial_sync_count = disk.sync_count
    log.write(make_batch(make_entries(1, 100)))
    assert disk.sync_count == initial_sync_count + 1


def test_read_entries_stops_at_max_bytes_from_any_index():
    log = create_empty_log(FakeDisk(), segment_bytes=2**20)
    written = make_entries(1, 300, size=1000)
    log.write(make_batch(written))
    for first_index in range(1, 298):
        recovered = log.read_entries(first_index, 300, 3 * 1064)
        assert list(map(get_entry_fields, recovered)) == list(
            map(get_entry_fields, written[first_index - 1 : first_index + 2])
        )


def test_read_entries_is_safe_during_concurrent_write(tmp_path):
    log = create_empty_log(LocalDisk(tmp_path), segment_bytes=100_000)
    written = make_entries(1, 300, size=3000)
    with ThreadPoolExecutor(1) as worker:
        for count, entry in enumerate(written):
            first_index = max(1, count - 50)
            job = worker.submit(log.write, make_batch([entry], compact_index=first_index - 1))
            assert read_entry_fields(log, first_index, count) == list(
                map(get_entry_fields, written[first_index - 1 : count])
            )
            job.result()
    log.close()


def test_compaction_preserves_vote_and_bounds_disk_usage():
    disk = FakeDisk()
    log = create_empty_log(disk)
    for index in range(1, 1001):
        log.write(
            make_batch(make_entries(index, index), voted_for=2, compact_index=max(0, index - 10))
        )
        assert disk.get_used_bytes() < 3000
    state, recovered = reopen_log(disk, make_snapshot(995, 1))
    assert (state.term, state.voted_for) == (1, 2)
    assert recovered[-10:] == list(map(get_entry_fields, make_entries(991, 1000)))


def test_find_compaction_index_bounds_log_size():
    log = create_empty_log(FakeDisk())
    for index in range(1, 101):
        log.write(make_batch(make_entries(index, index)))
    log.write(make_batch(compact_index=log.find_compaction_index(1000)))
    assert 1000 - 250 < log.get_size_bytes() <= 1000


@pytest.mark.parametrize(
    "checkpoint", [make_snapshot(9, 1), make_snapshot(3, 2)], ids=["ahead", "conflicting"]
)
def test_open_log_resets_log_that_lacks_checkpoint_entry(checkpoint):
    disk = FakeDisk()
    create_empty_log(disk).write(make_batch(make_entries(1, 5), voted_for=3))
    for _ in range(2):
        state, recovered = reopen_log(disk, checkpoint)
        assert state.log_metadata.last_index == checkpoint.index
        assert (state.voted_for, recovered) == (3, [])


def test_open_log_rejects_checkpoint_older_than_log():
    disk = FakeDisk()
    create_empty_log(disk).write(make_batch(reset_snapshot=make_snapshot(50, 1)))
    with pytest.raises(CorruptionError, match="begins after"):
        reopen_log(disk, make_snapshot(10, 1))


@pytest.mark.parametrize("seed", range(300))
def test_crash_preserves_synced_entries_and_adds_no_others(seed):
    """After each crash, the log is as before the interrupted write or holds a prefix of it."""
    random, disk = Random(seed), FakeDisk()
    create_log(disk, make_snapshot())
    checkpoint, synced_entries, vote = make_snapshot(), {}, (0, 0)
    attempted_entries, attempted_vote, write_index = {}, vote, 0
    for _ in range(8):
        disk.operations_until_crash = random.randrange(120)
        try:
            log, state = open_log(disk, checkpoint, 1500, 1)
            last_index = state.log_metadata.last_index
            recovered = {
                fields[0]: fields
                for fields in read_entry_fields(log, checkpoint.index + 1, last_index)
            }
            before_write = {
                index: fields
                for index, fields in synced_entries.items()
                if index > checkpoint.index
            }
            after_write = {
                index: fields
                for index, fields in (before_write | attempted_entries).items()
                if index in attempted_entries or index < write_index
            }
            assert recovered == before_write or (
                last_index >= write_index - 1
                and recovered
                == {index: fields for index, fields in after_write.items() if index <= last_index}
            )
            assert (state.term, state.voted_for) in (vote, attempted_vote)
            synced_entries, vote = recovered, (state.term, state.voted_for)
            while True:
                attempted_entries, attempted_vote = {}, vote
                write_index, reset = last_index + 1, None
                if not vote[0] or random.random() < 0.2:
                    attempted_vote = (max(vote[0], checkpoint.term) + 1, random.randrange(3))
                    write_index = random.randint(checkpoint.index + 1, last_index + 1)
                    if random.random() < 0.2:
                        checkpoint = reset = make_snapshot(last_index + 2, vote[0])
                        write_index = last_index + 3
                elif last_index > checkpoint.index and random.random() < 0.2:
                    checkpoint = make_snapshot(last_index, synced_entries[last_index][1])
                last_index = write_index + random.randrange(3)
                written = make_entries(
                    write_index, last_index, attempted_vote[0], random.choice((0, 30, 700))
                )
                attempted_entries = {entry.index: get_entry_fields(entry) for entry in written}
                compact_index = min(checkpoint.index, write_index - 1)
                log.write(make_batch(written, *attempted_vote, reset, compact_index))
                synced_entries = {
                    index: fields for index, fields in synced_entries.items() if index < write_index
                } | attempted_entries
                vote = attempted_vote
                if random.random() < 0.2:
                    log.run_maintenance()
        except SimulatedCrash:
            if random.random() < 0.7:
                disk.lose_power(random)


@pytest.fixture
def populated_disk():
    """A stopped node's log without padding, so that every byte of every file is significant."""
    disk = FakeDisk()
    log = create_empty_log(disk, segment_bytes=63)
    for index in range(1, 5):
        log.write(make_batch(make_entries(index, index, size=3), voted_for=2))
    log.write(make_batch(make_entries(5, 6, size=3), voted_for=2))
    disk.remove("log-reserve")
    return disk


def assert_reported_as_corrupt(disk, name):
    for check in (verify_log, open_log):
        with pytest.raises(CorruptionError, match=re.escape(f"{disk.get_path(name)} is damaged")):
            check(disk, make_snapshot())


def test_recovery_detects_every_flipped_bit(populated_disk):
    for name, file in populated_disk.files.items():
        for bit in range(8 * file.get_size()):
            file.content[bit // 8] ^= 1 << bit % 8
            assert_reported_as_corrupt(populated_disk, name)
            file.content[bit // 8] ^= 1 << bit % 8
    assert len(reopen_log(populated_disk)[1]) == 6


def test_recovery_detects_every_truncated_or_missing_file(populated_disk):
    for name, file in list(populated_disk.files.items()):
        original_content = file.content
        for length in range(len(original_content)):
            file.content = original_content[:length]
            assert_reported_as_corrupt(populated_disk, name)
        del populated_disk.files[name]
        assert_reported_as_corrupt(populated_disk, name)
        file.content, populated_disk.files[name] = original_content, file


def test_recovery_detects_stale_manifest():
    disk = FakeDisk()
    log = create_empty_log(disk, segment_bytes=63)
    log.write(make_batch(make_entries(1, 1)))
    old_manifest = copy.copy(disk.files[MANIFEST_FILE])
    log.write(make_batch(make_entries(2, 2)))
    disk.files[MANIFEST_FILE] = old_manifest
    assert_reported_as_corrupt(disk, MANIFEST_FILE)


@pytest.mark.parametrize(
    ("corrupt_index", "is_corruption"), [(1, True), (2, True), (3, False), (4, False)]
)
def test_recovery_with_stale_marker_treats_only_last_batch_as_torn(corrupt_index, is_corruption):
    disk = FakeDisk()
    log = create_empty_log(disk, segment_bytes=10_000)
    log.write(make_batch(make_entries(1, 2)))
    log.write(make_batch(make_entries(3, 4)))
    disk.files[MARKER_FILE].replace_content(disk.files[MARKER_FILE].synced_content)
    [name] = list_segments(disk)
    content = disk.files[name].content
    content[content.index(make_entries(corrupt_index, corrupt_index)[0].data)] ^= 1
    if is_corruption:
        assert_reported_as_corrupt(disk, name)
    else:
        assert len(reopen_log(disk)[1]) == corrupt_index - 1


def test_read_entries_detects_corruption_after_open():
    disk = FakeDisk()
    log = create_empty_log(disk)
    log.write(make_batch(make_entries(1, 3)))
    disk.files[list_segments(disk)[0]].content[80] ^= 1
    with pytest.raises(CorruptionError):
        log.read_entries(1, 3, 1000)


def test_write_is_not_retried_after_failed_sync():
    disk = FakeDisk()
    log = create_empty_log(disk)
    log.write(make_batch())
    disk.fail_next_sync = True
    for _ in range(2):
        with pytest.raises(OSError, match="Input/output"):
            log.write(make_batch(make_entries(1, 1)))


def test_reserve_is_released_on_full_disk_and_restored_later():
    disk = FakeDisk()
    log = create_empty_log(disk, reserve_bytes=5000)
    disk.capacity_bytes = disk.get_used_bytes()
    for index in range(1, 31):
        log.write(make_batch(make_entries(index, index)))
    log.run_maintenance()
    assert log.needs_maintenance
    disk.capacity_bytes *= 10
    log.run_maintenance()
    assert not log.needs_maintenance
    assert len(reopen_log(disk)[1]) == 30


def test_read_record_reports_newer_version_not_corruption():
    disk = FakeDisk()
    write_record(disk, "identity", b"payload", version=2)
    assert read_versioned_record(disk, "identity", max_version=3) == (2, b"payload")
    with pytest.raises(StartError, match="format version 2"):
        read_record(disk, "identity")


@pytest.mark.parametrize("sizes", [(200_000,), (10, 200_000, 10), (200_000, 200_000, 10, 10)])
def test_batch_with_large_entries_takes_one_sync_and_is_recovered(sizes):
    disk = FakeDisk()
    log = create_empty_log(disk, segment_bytes=2**20)
    log.write(make_batch())
    written = [make_entries(index, index, size=size)[0] for index, size in enumerate(sizes, 1)]
    initial_sync_count = disk.sync_count
    log.write(make_batch(written))
    assert disk.sync_count == initial_sync_count + 1
    disk.lose_power(Random(0))
    recovered = open_log(disk, make_snapshot())[0].read_entries(1, len(sizes), 2**20)
    assert list(map(get_entry_fields, recovered)) == list(map(get_entry_fields, written))


def test_only_first_record_of_batch_with_large_entries_starts_batch():
    records = b"".join(encode_records(make_entries(1, 3, size=200_000), salt=7))
    assert has_later_batch(records, -1, salt=7)
    assert not has_later_batch(records, 0, salt=7)
