"""The benchmark of large values runs, and its commands keep each value's size."""

from click.testing import CliRunner

from tests.bench import large_values


def test_main_reports_every_type(monkeypatch):
    monkeypatch.setattr(large_values, "_SETTLE_SECONDS", 0)
    monkeypatch.setattr(large_values, "SMALL_COUNT", 10)
    result = CliRunner().invoke(large_values.main, ["--count=300", "--requests=100"])
    assert result.exit_code == 0, result.output
    assert result.output.count("median latency") == 13
    assert result.output.count("DEL:") == 3
