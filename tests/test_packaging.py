"""Faults that appear only in an installed build: mypyc's pitfalls and dependency bounds."""

import ast
import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FUNCTION_TYPES = (ast.FunctionDef, ast.AsyncFunctionDef)


def list_compiled_modules():
    paths = set()
    for line in (ROOT / "node/compiled-modules.txt").read_text().splitlines():
        if line.startswith("!"):
            paths -= set((ROOT / "node").glob(line[1:]))
        elif line and not line.startswith("#"):
            paths |= set((ROOT / "node").glob(line))
    return sorted(paths)


def find_rebound_exception_names(source):
    """Return "function: name" for each name that two except clauses of one function bind."""
    return [
        f"{function.name}: {name}"
        for function in ast.walk(ast.parse(source))
        if isinstance(function, FUNCTION_TYPES)
        for name, count in Counter(
            node.name for node in ast.walk(function) if isinstance(node, ast.ExceptHandler)
        ).items()
        if name and count > 1
    ]


def test_exception_name_check_detects_rebinding():
    source = "def f():\n try: g()\n except KeyError as e: pass\n except OSError as {}: pass"
    assert find_rebound_exception_names(source.format("e")) == ["f: e"]
    assert find_rebound_exception_names(source.format("other")) == []


def test_compiled_modules_bind_each_exception_name_once():
    """mypyc gives a variable one type, so the second clause would raise TypeError."""
    paths = list_compiled_modules()
    assert ROOT / "node/tidelog_node/transport/tcp_link.py" in paths
    assert [
        f"{path.relative_to(ROOT)}: {finding}"
        for path in paths
        for finding in find_rebound_exception_names(path.read_text())
    ] == []


def test_compiled_classes_are_not_acyclic():
    """mypyc omits the GC header of such a class, yet a deeply nested deallocation writes to it."""
    assert [path for path in list_compiled_modules() if "acyclic=" in path.read_text()] == []


def find_closure_cycles(source):
    """Return each function in which a nested function refers to a nested function."""
    names = []
    for function in ast.walk(ast.parse(source)):
        if isinstance(function, FUNCTION_TYPES):
            nested = [n for n in ast.walk(function) if isinstance(n, FUNCTION_TYPES)][1:]
            used_names = {n.id for f in nested for n in ast.walk(f) if isinstance(n, ast.Name)}
            if used_names & {f.name for f in nested}:
                names.append(function.name)
    return names


def test_closure_cycle_is_detected():
    source = "def f(data):\n def g(): return data\n def h(): return {}\n return h"
    assert find_closure_cycles(source.format("g")) == ["f"]
    assert find_closure_cycles(source.format("data")) == []


def test_compiled_modules_have_no_closure_cycles():
    """mypyc's closures share one environment object. If that holds a closure, all that they capture
    stays in memory until the cyclic garbage collector runs, which a node makes rare."""
    assert [
        f"{path.relative_to(ROOT)}: {name}"
        for path in list_compiled_modules()
        for name in find_closure_cycles(path.read_text())
    ] == []


def test_command_lists_are_annotated():
    """Whether mypyc can infer the type of a list of decorated functions depends on import order."""
    assert [
        path.name for path in list_compiled_modules() if "SPECS: Final =" in path.read_text()
    ] == []


def parse_version(text):
    return tuple([*map(int, re.findall(r"\d+", text)), 0, 0][:3])


@pytest.mark.parametrize(
    ("package", "file_pattern", "version_pattern"),
    [
        ("grpcio", "*_pb2_grpc.py", r"GRPC_GENERATED_VERSION = '([\d.]+)'"),
        ("protobuf", "*_pb2.py", r"Domain\.PUBLIC,(\s+\d+,\s+\d+,\s+\d+),"),
    ],
)
def test_lower_bound_admits_no_version_that_generated_code_rejects(
    package, file_pattern, version_pattern
):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (lower_bound,) = [
        parse_version(match[1])
        for requirement in project["dependencies"]
        if (match := re.match(rf"{package}>=([\d.]+)", requirement))
    ]
    required_versions = [
        parse_version(re.search(version_pattern, path.read_text())[1])
        for path in (ROOT / "client/tidelog/v1").glob(file_pattern)
    ]
    assert lower_bound >= max(required_versions)
