"""docs/commands.md is generated from the command table.

To regenerate it: python -m tests.compat.test_reference
"""

from pathlib import Path

from tidelog_node.state_machine.command_table import SPECS

PAGE = Path(__file__).parents[2] / "docs" / "commands.md"
INTRODUCTION = """\
<!-- Generated from the command table by `python -m tests.compat.test_reference`. -->
# Commands

These are all the commands of the RESP port. Any other gets Redis's unknown-command error. Those
that Redis has too behave as in Redis 8.8, apart from the [differences](differences.md). The
categories are the ones that [access rules](security.md) grant and deny.
"""

# In page order. A command belongs to the section that lists its name, or else its category.
SECTIONS = {
    "Streams": ["stream"],
    "Consumer groups": [
        *["xgroup", "xreadgroup", "xack", "xnack", "xackdel", "xclaim", "xautoclaim", "xpending"],
        *["xextend", "xcommit"],
    ],
    "Policies and delays": [
        "xpolicy",
        "xredrive",
        "xschedule",
        "xscheduled",
        "xunschedule",
        "xrecur",
    ],
    "Keys": ["keyspace", "memory"],
    "Strings": ["string"],
    "Bits": ["bitmap"],
    "Hashes": ["hash"],
    "Sets": ["set"],
    "Lists": ["list"],
    "Sorted sets": ["sortedset"],
    "Scripts and functions": ["scripting"],
    "Transactions": ["transaction"],
    "Publish and subscribe": ["pubsub"],
    "Connection": ["connection"],
    "Shards": ["cluster", "asking"],
    "Users": ["acl"],
    "Server": [],
    "Importing": ["ximport"],
}
NOTES = {
    "Policies and delays": "These are Tidelog's own. See [policies](policies.md).",
    "Shards": "These need a cluster with [shards](shards.md#redis-clients).",
    "Importing": "These are Tidelog's own, and are what [`tidelog import`](migration.md) sends.",
}


def get_section(spec):
    for name in (spec.name.partition("|")[0], spec.categories[0]):
        for title, members in SECTIONS.items():
            if name in members:
                return title
    return "Server"


def render_page():
    parts = [INTRODUCTION]
    for title in SECTIONS:
        rows = [
            (f"`{spec.syntax}`", spec.summary, " ".join(spec.categories))
            for spec in SPECS
            if not spec.is_internal and get_section(spec) == title
        ]
        table = [("Command", "Description", "Categories"), ("---",) * 3, *rows]
        lines = [
            "| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in table
        ]
        note = [NOTES[title] + "\n"] if title in NOTES else []
        parts += [f"## {title}\n", *note, "\n".join(lines) + "\n"]
    return "\n".join(parts)


def test_reference_page_matches_command_table():
    assert PAGE.read_text() == render_page(), __doc__


if __name__ == "__main__":
    PAGE.write_text(render_page())
