"""Checks the relative links, anchors and repository paths in the documentation."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Pages name source files relative to the repository or to one of the packages.
PATH_ROOTS = [ROOT, ROOT / "node/tidelog_node", ROOT / "client/tidelog"]
# Files that a tutorial tells the reader to create.
EXAMPLE_PATHS = {"datatypes/counter.py"}

CODE_BLOCK_PATTERN = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN_PATTERN = re.compile(r"`([^`]+)`")
HEADING_PATTERN = re.compile(r"^#+ (.+)", re.MULTILINE)
RELATIVE_LINK_PATTERN = re.compile(r"\]\((?![a-z]+:)([^)\s]+)\)")
PATH_PATTERN = re.compile(r"[\w.*-]+(/[\w.*-]*)+")


def read_prose(page):
    return CODE_BLOCK_PATTERN.sub("", page.read_text())


def get_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    return {
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        for heading in HEADING_PATTERN.findall(read_prose(page))
    }


def is_valid_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in get_anchors(target))


def find_broken_links(page):
    links = RELATIVE_LINK_PATTERN.findall(CODE_SPAN_PATTERN.sub("", read_prose(page)))
    return [link for link in links if not is_valid_link(page, link)]


def is_repository_path(text):
    """Distinguish repository paths from others, such as `DIR/password` and `build/node`."""
    if text in EXAMPLE_PATHS or not PATH_PATTERN.fullmatch(text):
        return False
    first_component = text.partition("/")[0]
    if first_component in ("build", ".venv"):
        return False
    return text.endswith(".py") or any((root / first_component).is_dir() for root in PATH_ROOTS)


def find_missing_paths(page):
    paths = filter(is_repository_path, CODE_SPAN_PATTERN.findall(read_prose(page)))
    return [path for path in paths if not any(any(root.glob(path)) for root in PATH_ROOTS)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_doc_relative_links_and_anchors_resolve(page):
    assert find_broken_links(page) == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_repository_paths_exist(page):
    assert find_missing_paths(page) == []


def test_link_checks_report_only_broken_references(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## Options of `serve`\n"
        "[a](#options-of-serve) [b](page.md#missing) [c](missing.md) [d](https://example.com)\n"
        "`tests/conftest.py` `raft/` `tests/missing` `missing/module.py` `DIR/password`\n"
    )
    assert find_broken_links(page) == ["page.md#missing", "missing.md"]
    assert find_missing_paths(page) == ["tests/missing", "missing/module.py"]
