"""The simulation also passes on the compiled build, where mypyc checks types at run time."""

import subprocess

import pytest

from tests.simulation.mutations import ROOT
from tests.support.cluster import PYTHON, build_environment


def run_python(*args):
    return subprocess.run(
        [PYTHON, *args], cwd=ROOT, env=build_environment(), capture_output=True, text=True
    )


@pytest.mark.parametrize(
    "options", [["--seeds=60"], ["--core", "--seeds=200"], ["--shards", "--seeds=4"]], ids=" ".join
)
def test_simulation_passes_on_compiled_build(options):
    probe = run_python("-c", "import tidelog_node.raft.core as core; print(core.__file__)")
    if probe.stdout.strip().endswith(".py"):
        pytest.skip("TIDELOG_TEST_PYTHON does not name a compiled build")
    result = run_python("-m", "tests.simulation", "run", "--first=100000", "--jobs=1", *options)
    assert result.returncode == 0 and "seeds passed" in result.stdout, result.stdout + result.stderr
