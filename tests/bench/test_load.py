"""The load generator counts correctly, and rejects a wrong reply."""

import json
import time

import pytest
from click.testing import CliRunner

from tests.bench.__main__ import main
from tests.bench.load import Step, repeat_steps, run_load
from tests.bench.report import format_ratio
from tests.bench.resp import BenchError, encode_command
from tests.bench.servers import start_systems
from tests.bench.workloads import ID_LINES, check_entries_added, encode_xadd


@pytest.fixture
def system(tmp_path):
    with start_systems(tmp_path / "servers", ["redis-plain"]) as systems:
        yield systems["redis-plain"]


def test_run_load_total_matches_stored_entries(system):
    # Too large for one send.
    step = system.build_write_step(encode_xadd(size=4 << 20) * 3, 3 * ID_LINES, entries=3)
    total = run_load(system, [repeat_steps([step]), repeat_steps([step])], seconds=0.05).total
    check_entries_added(system, total)
    with pytest.raises(BenchError, match="entries stored"):
        check_entries_added(system, total + 1)


def test_run_load_sends_nothing_before_its_scheduled_time(system):
    step = system.build_write_step(encode_xadd(), ID_LINES, entries=1)
    started_at = time.perf_counter()
    total = run_load(system, [repeat_steps([step]) for _ in range(2)], seconds=0.1, rate=200).total
    # Each connection's first request is unscheduled.
    assert total <= 2 + 200 * (time.perf_counter() - started_at)
    check_entries_added(system, total)


@pytest.mark.parametrize(
    ("step", "error_pattern"),
    [
        (
            Step(encode_xadd() + encode_command("XADD", "s", "1-1", "a", "b"), 2 * ID_LINES),
            "ERR The ID",
        ),
        (
            Step(encode_command("XACK", "s", "g", "1-1"), 1, endings=(b":1\r\n",)),
            "unexpected reply",
        ),
        (Step(encode_command("PING") * 2, 1, endings=(b"+OK\r\n",)), "unexpected reply"),
    ],
)
def test_run_load_fails_on_wrong_reply(system, step, error_pattern):
    with pytest.raises(BenchError, match=error_pattern):
        run_load(system, [repeat_steps([step])], seconds=10)


def test_main_writes_table_json_and_plot(system, tmp_path):
    json_path, plot_path = tmp_path / "figures.json", tmp_path / "plot.png"
    args = [
        "--rows",
        "xadd,queue,wake",
        "--systems",
        "tidelog,redis",
        "--seconds",
        0.05,
        "--rounds",
        1,
    ]
    result = CliRunner().invoke(
        main, [*map(str, [*args, "--json", json_path, "--plot", plot_path])]
    )
    assert result.exit_code == 0, result.output

    xadd, queue, wake = json.loads(json_path.read_text())["rows"]
    for row in (xadd, queue):
        rates = [row["systems"][name]["rate"] for name in ("tidelog", "redis")]
        assert row["ratios"] == {"redis": rates[0] / rates[1]}
        assert row["fixed_rate"] == min(rates) / 2
        assert f"| {row['title']} | {format_ratio(rates[0] / rates[1])} |" in result.stdout
    latencies = [wake["systems"][name]["p50_ms"] for name in ("tidelog", "redis")]
    assert wake["ratios"] == {"redis": latencies[1] / latencies[0]}
    assert plot_path.read_bytes().startswith(b"\x89PNG")
