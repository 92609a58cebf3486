"""`pip install ./client` gives a working client without the node or its dependencies."""

import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.cluster import build_environment

ROOT = Path(__file__).parents[2]

PROGRAM = """
import importlib.util, sys, tidelog
with tidelog.connect(sys.argv[1]) as client:
    stream = client.stream("installed-alone")
    stream.append({"n": "1"})
    print([dict(entry) for entry in stream.range()])
print([name for name in ("lmdb", "redis", "tidelog_node") if importlib.util.find_spec(name)])
"""


def read_project(directory):
    return tomllib.loads((directory / "pyproject.toml").read_text())["project"]


def test_root_project_has_the_version_and_dependencies_of_the_client():
    client, root = read_project(ROOT / "client"), read_project(ROOT)
    assert client["version"] == root["version"]
    assert set(client["dependencies"]) <= set(root["dependencies"])


def test_client_installs_alone_without_compiler(shared_node, tmp_path):
    env = build_environment({"CC": "false", "PYTHONPATH": ""})
    python = tmp_path / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", python]
    subprocess.run(
        [*pip, "install", "--quiet", "--no-compile", "./client"], cwd=ROOT, env=env, check=True
    )
    output = subprocess.check_output(
        [python, "-c", PROGRAM, shared_node.grpc_address], cwd=tmp_path, env=env, text=True
    )
    assert output.splitlines() == ["[{'n': b'1'}]", "[]"]
