"""Every command has a benchmark row, and every row does its work."""

import fnmatch
import json

import pytest
from click.testing import CliRunner

from tests.bench import commands, tool
from tests.bench.command_rows import FAMILIES, REASONS_FOR_NO_ROW, Row, parse_sequence
from tests.bench.payloads import generate_payload
from tests.bench.resp import BenchError
from tests.bench.servers import SystemSetup, start_systems
from tidelog_node.state_machine.command_table import COMMAND_TABLE, find_spec_by_name

ROWS = [row for family in FAMILIES.values() for row in family.rows]


@pytest.fixture(scope="module")
def systems(tmp_path_factory):
    path, setup = tmp_path_factory.mktemp("bench") / "servers", SystemSetup(tidelog_node_count=1)
    with start_systems(path, ["tidelog", "redis-nowait"], setup) as systems:
        yield systems


def test_every_command_has_either_a_row_or_a_reason():
    public_names = {spec.name for spec in COMMAND_TABLE.values() if not spec.is_internal}
    measured_names = {
        find_spec_by_name(command).name for row in ROWS for command in parse_sequence(row.sequence)
    }
    patterns = " ".join(REASONS_FOR_NO_ROW.values()).split()
    matches = {pattern: fnmatch.filter(public_names, pattern) for pattern in patterns}
    excluded_names = {name for names in matches.values() for name in names}
    assert public_names - measured_names == excluded_names
    assert [pattern for pattern in patterns if not matches[pattern]] == []


def test_row_names_are_unique():
    assert len({row.name for row in ROWS}) == len(ROWS)


@pytest.mark.parametrize("family_name", FAMILIES)
def test_rows_keep_doing_their_work(systems, family_name):
    """Each row sends more requests than its one key has elements."""
    family = FAMILIES[family_name]
    for system in systems.values():
        rows = [row for row in family.rows if row.is_in_redis or system.name == "tidelog"]
        if rows:
            with commands.open_family(system, family, key_count=1):
                for row in rows:
                    commands.check_row(system, row, key_count=1, request_count=12)


def test_check_row_rejects_pop_from_empty_key(systems):
    system = systems["tidelog"]
    with (
        commands.open_family(system, FAMILIES["list"], key_count=1),
        pytest.raises(BenchError, match="LPOP did no work"),
    ):
        commands.check_row(system, Row("LPOP", "LPOP K"), key_count=1, request_count=12)


def test_before_has_the_placeholders_of_its_row():
    """Otherwise the same seed would give the two sequences different keys."""

    def find_placeholders(text):
        args = [arg for command in parse_sequence(text) for arg in command]
        return set(tool.PLACEHOLDER_PATTERN.findall(b" ".join(args)))

    for row in filter(lambda row: row.before, ROWS):
        assert find_placeholders(row.before) == find_placeholders(row.sequence), row.name
        assert b"__rand_int__" not in find_placeholders(row.sequence), row.name


@pytest.mark.parametrize("depth", commands.DEPTHS)
def test_tool_removes_exactly_what_before_created(systems, depth):
    system = systems["redis-nowait"]
    row = Row("DEL", "DEL NEW", before="SET NEW DOC; EXPIRE NEW 9000")
    system.clear()
    tool.run_batch(system, commands.build_load(system, row, 1000, depth), 320)
    with system.connect() as connection:
        assert connection.call("DBSIZE") == 0


def test_tool_fails_on_error_reply(systems):
    system = systems["tidelog"]
    with pytest.raises(BenchError, match="NOGROUP"):
        tool.run_batch(system, tool.Load(parse_sequence("XPENDING missing g"), 1), 1)


def test_main_prints_a_markdown_row_for_each_name():
    # RESTORE fails on a repeated name. It draws a few thousand, from the cube of the key count.
    options = ["--keys", "8000", "--seconds", "0.01", "--rounds", "1", "--latency-seconds", "0.05"]
    result = CliRunner().invoke(commands.main, ["xack", "restore", *options])
    assert result.exit_code == 0, result.output
    table = [line.split("|")[1:-1] for line in result.stdout.splitlines() if line.startswith("|")]
    assert [cells[0].strip() for cells in table[2:]] == ["`XACK`", "`RESTORE`", "Median"]
    assert {len(cells) for cells in table} == {9}


def test_short_set_selects_its_rows():
    rows = [row for rows in commands.select_rows(["short"]).values() for row in rows]
    assert sorted(row.name for row in rows) == sorted(commands.SHORT_SET)


@pytest.mark.parametrize("size", [100, 250, 400, 12_000])
def test_payload_is_json_of_exact_size(size):
    for payload in (generate_payload(size) for _ in range(50)):
        assert len(payload) == size
        assert {"id", "event"} <= json.loads(payload).keys()
