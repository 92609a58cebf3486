"""Pruning, and the conversion of times after clock corrections."""

import os

import pytest

from tests.archive.helpers import (
    build_options,
    invoke_cli,
    mark_time,
    query_directory,
    wait_until_archived,
)
from tests.support.cluster import Cluster, wait_until
from tidelog_node.archive.objects import ArchiveHead, SnapshotKey
from tidelog_node.archive.pruning import find_oldest_needed
from tidelog_node.archive.timeline import ClockCorrection, Timeline


def list_snapshot_times_ms(group):
    return [int(path.name.split("-")[1]) for path in group.glob("snapshots/0*")]


def test_pruning_keeps_the_whole_window(tmp_path):
    url, retention_ms = f"file://{tmp_path}/archive", 1500
    options = build_options(
        url, "--archive-retention", f"{retention_ms}ms", "--archive-snapshot-interval", "50ms"
    )
    with Cluster(tmp_path / "cluster", size=1, options=options) as cluster:
        [node] = cluster.nodes
        client = node.connect_redis()
        wait_until_archived(node)
        [group] = (tmp_path / "archive").iterdir()
        client.set("count", 0)
        counts_by_time_ms = {wait_until_archived(node): 0}
        first_objects = [min((group / name).glob("0*")) for name in ("snapshots", "parts", "log")]

        def write_and_check_pruning():
            count = client.incr("count")
            counts_by_time_ms[mark_time()] = count
            if any(path.exists() for path in first_objects):
                return False
            return min(list_snapshot_times_ms(group)) > min(counts_by_time_ms)

        wait_until(write_and_check_pruning)
        # It takes several parts, and a segment larger than the usual limit.
        large_value = os.urandom(3 * 1024 * 1024).hex()
        client.set("large", large_value)
        written_ms = mark_time()
        wait_until(lambda: max(list_snapshot_times_ms(group)) > written_ms)
        wait_until_archived(node)
        node.kill()
    window_start_ms = int(max(group.glob("heads/0*")).stat().st_mtime * 1000) - retention_ms

    assert invoke_cli("check", url).count(" from ") == 1
    restore = ("restore", url, "--data")
    error = invoke_cli(*restore, tmp_path / "a", "--until", min(counts_by_time_ms), exit_code=1)
    assert "before the first snapshot" in error
    invoke_cli(*restore, tmp_path / "a", "--until", window_start_ms)
    time_ms = max(time_ms for time_ms in counts_by_time_ms if time_ms <= window_start_ms)
    [count] = query_directory(tmp_path / "a", "GET count")
    assert int(count) - counts_by_time_ms[time_ms] in (0, 1)

    max(group.glob("parts/0*")).unlink()
    invoke_cli(*restore, tmp_path / "b")
    assert query_directory(tmp_path / "b", "GET large") == [large_value]


@pytest.mark.parametrize(
    ("log_ms", "corrections", "store_now_ms", "expected_ms"),
    [
        pytest.param(350, [], 350, 100, id="all within the window"),
        pytest.param(499, [], 499, 100, id="the window starts before the second"),
        pytest.param(500, [], 500, 200, id="the window starts at the second"),
        pytest.param(9000, [], 9000, 300, id="the last is always kept"),
        pytest.param(9000, [], 350, 100, id="the cluster's clock is ahead"),
        pytest.param(350, [], 9000, 100, id="the store's clock is ahead"),
        pytest.param(9000, [ClockCorrection(8990, 8650)], 9000, 100, id="it was corrected"),
    ],
)
def test_oldest_needed_snapshot(log_ms, corrections, store_now_ms, expected_ms):
    snapshots = {SnapshotKey(time_ms, time_ms, 1): time_ms for time_ms in (100, 200, 300)}
    head = ArchiveHead(1, 300, log_ms, 0, corrections=corrections)
    assert find_oldest_needed(snapshots, head, store_now_ms, 300).log_ms == expected_ms


def test_timeline_after_a_clock_that_was_ahead():
    # At 1,000 the clock stepped ahead by 50,000, and 100 later it was corrected.
    timeline = Timeline([ClockCorrection(51_100, 50_000)])
    assert [timeline.to_log_ms(time_ms) for time_ms in (900, 1100, 2000)] == [900, 51_100, 52_000]
    assert [timeline.to_unix_ms(log_ms) for log_ms in (900, 52_000)] == [900, 2000]


def test_timeline_after_a_clock_that_lagged():
    # From 1,000 to 1,100 the clock was behind by 500, so it repeated the times from 500 to 600.
    timeline = Timeline([ClockCorrection(1000, 500), ClockCorrection(1100, 0)])
    for time_ms in (550, 1050, 2000):
        assert timeline.to_log_ms(time_ms) == timeline.to_unix_ms(time_ms) == time_ms
