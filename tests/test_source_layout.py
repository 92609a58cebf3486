"""Rules for the source tree that import-linter cannot express."""

import ast
from collections import Counter, defaultdict
from pathlib import Path

NODE_DIRECTORY = Path(__file__).parents[1] / "node" / "tidelog_node"
SOURCES = {path: path.read_text() for path in NODE_DIRECTORY.rglob("*.py")}


def test_package_holds_at_most_a_quarter_of_the_node():
    line_counts = Counter()
    for path, source in SOURCES.items():
        line_counts[path.relative_to(NODE_DIRECTORY).parts[0]] += source.count("\n")
    max_line_count = line_counts.total() // 4
    assert {name: count for name, count in line_counts.items() if count > max_line_count} == {}


def test_public_class_names_are_unique():
    paths_by_name = defaultdict(list)
    for path, source in SOURCES.items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                paths_by_name[node.name].append(str(path.relative_to(NODE_DIRECTORY)))
    assert {name: paths for name, paths in paths_by_name.items() if len(paths) > 1} == {}


def test_public_classes_have_docstrings():
    undocumented = [
        f"{path.relative_to(NODE_DIRECTORY)}: {node.name}"
        for path, source in SOURCES.items()
        for node in ast.parse(source).body
        if isinstance(node, ast.ClassDef) and node.name[0] != "_" and not ast.get_docstring(node)
    ]
    assert undocumented == []
