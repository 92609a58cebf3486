"""TIDELOG_TEST_NO_SKIPS turns skips into failures, so that CI detects a missing tool."""

import subprocess
import sys

import pytest

from tests.support.cluster import build_environment

SKIP_SOURCES = {
    "in a test": "def test(): pytest.skip('no tool')",
    "in a fixture": "@pytest.fixture\ndef tool(): pytest.skip('no tool')\ndef test(tool): pass",
    "by a mark": "@pytest.mark.skip('no tool')\ndef test(): pass",
    "of a module": "pytest.skip('no tool', allow_module_level=True)",
}


@pytest.mark.parametrize("is_forbidden", [False, True])
def test_no_skips_variable_turns_every_skip_into_failure(tmp_path, pytestconfig, is_forbidden):
    for index, source in enumerate(SKIP_SOURCES.values()):
        (tmp_path / f"test_{index}.py").write_text(f"import pytest\n{source}\n")
    options = ["-p", "tests.conftest", "--continue-on-collection-errors", "-q", "-rs"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, tmp_path],
        env=build_environment({"TIDELOG_TEST_NO_SKIPS": "1" if is_forbidden else ""}),
        cwd=pytestconfig.rootpath,
        capture_output=True,
        text=True,
    )
    expected_summary = "1 failed, 3 errors" if is_forbidden else "4 skipped"
    assert result.stdout.splitlines()[-1].startswith(expected_summary), (
        result.stdout + result.stderr
    )
    assert result.returncode == int(is_forbidden)
    assert result.stdout.count("no tool") == len(SKIP_SOURCES)
