"""Builds the released commit from this repository's history, and caches it under build/."""

import fcntl
import io
import os
import shutil
import subprocess
import sys
import tarfile
from dataclasses import dataclass
from pathlib import Path

from tests.support.cluster import build_environment

RELEASED_COMMIT = "10087019cbf932727a7b6d69a2efec280ea60b02"
REPOSITORY = Path(__file__).parents[2]
CACHE_DIRECTORY = REPOSITORY / "build" / f"released-{RELEASED_COMMIT[:7]}"
PROGRAM_DIRECTORY = Path(__file__).with_name("programs")


@dataclass(frozen=True)
class ReleasedBuild:
    python: str
    source_directory: Path

    def run_cli(self, *args):
        """Run the released `tidelog ARGS`, and return the CompletedProcess."""
        return subprocess.run(
            [self.python, "-m", "tidelog_node", *map(str, args)],
            env=self._get_environment(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=60,
        )

    def start_program(self, name, *args):
        """Start programs/`name`. It imports the released packages and their test utilities."""
        return subprocess.Popen(
            [self.python, "-P", PROGRAM_DIRECTORY / name, *map(str, args)],
            env=self._get_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def _get_environment(self):
        return build_environment({"PYTHONPATH": self.source_directory})


def build_release():
    """Return the cached build. TIDELOG_TEST_RELEASED_PYTHON names an existing installation."""
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    source_directory = CACHE_DIRECTORY / "source"
    with (CACHE_DIRECTORY / "lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        _create_once(source_directory, _extract_source)
        if python := os.environ.get("TIDELOG_TEST_RELEASED_PYTHON"):
            return ReleasedBuild(os.path.abspath(python), source_directory)
        venv_directory = CACHE_DIRECTORY / "venv"
        _create_once(venv_directory, lambda path: _install_package(source_directory, path))
    return ReleasedBuild(str(venv_directory / "bin" / "python"), source_directory)


def _create_once(directory, create):
    """Call `create(directory)` unless an earlier call ran to completion."""
    marker = directory.with_suffix(".complete")
    if marker.exists() and directory.exists():
        return
    marker.unlink(missing_ok=True)
    shutil.rmtree(directory, ignore_errors=True)
    create(directory)
    marker.touch()


def _extract_source(source_directory):
    result = subprocess.run(
        ["git", "archive", RELEASED_COMMIT], cwd=REPOSITORY, capture_output=True
    )
    assert result.returncode == 0, (
        f"commit {RELEASED_COMMIT} is not in the git history of {REPOSITORY} "
        f"(for a shallow clone, run `git fetch --unshallow`): {result.stderr.decode()}"
    )
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        archive.extractall(source_directory, filter="data")


def _install_package(source_directory, venv_directory):
    # Without a C compiler the wheel is pure Python, which has the same formats and builds in
    # seconds instead of minutes.
    env = build_environment({"CC": "false", "PYTHONPATH": ""})
    subprocess.run([sys.executable, "-m", "venv", venv_directory], env=env, check=True)
    pip = [venv_directory / "bin" / "python", "-m", "pip", "--disable-pip-version-check"]
    subprocess.run(
        [*pip, "install", "--quiet", "--no-compile", source_directory], env=env, check=True
    )
