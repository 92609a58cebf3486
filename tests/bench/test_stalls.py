"""The stall benchmark runs, and its probe sees a stall."""

from click.testing import CliRunner

from tests.bench import stalls
from tests.support.redis import ORACLE, RedisServer, require_program


def test_load_scenarios_have_distinct_names():
    names = [scenario.name for scenario in stalls.load_scenarios()]
    assert "keys" in names
    assert len(names) == len(set(names))


def test_measure_run_reports_the_wait_of_another_client(tmp_path, monkeypatch):
    monkeypatch.setattr(stalls, "_SETTLE_SECONDS", 0)
    scenario = stalls.Scenario(
        "sleep", None, lambda client: client.client_pause(1500) and client.ping()
    )
    with RedisServer(tmp_path, ORACLE) as server, server.connect_redis() as client:
        measurement = stalls.measure_run(scenario, client, server.host, server.port)
    assert measurement.max_wait_seconds > 0.25


def test_main_reports_a_failing_command(monkeypatch):
    require_program(ORACLE)
    scenario = stalls.Scenario(
        "wrong-type", lambda client: client.set("s", 1), lambda client: client.xlen("s")
    )
    monkeypatch.setattr(stalls, "load_scenarios", lambda: [scenario])
    monkeypatch.setattr(stalls, "_SETTLE_SECONDS", 0)
    result = CliRunner().invoke(stalls.main, ["wrong-*"])
    _, row, *errors = result.output.splitlines()
    assert (result.exit_code, row.split()[0], row.split()[-1]) == (1, "wrong-type", "FAIL")
    assert sum("WRONGTYPE" in error for error in errors) == 2
