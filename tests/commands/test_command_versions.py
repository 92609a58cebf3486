"""A command that omits `since` would be logged for older nodes, which stop when they apply it."""

import pytest

from tidelog_node.acl.rule_subjects import check_version_1_rule
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import SPECS
from tidelog_node.versions import VERSION_1


def test_command_table_declares_since_for_logged_commands_added_after_version_1():
    for spec in SPECS:
        if spec.is_logged and not spec.is_internal and spec.since == VERSION_1:
            try:
                check_version_1_rule(b"+" + spec.name.encode())
            except CommandError:
                pytest.fail(f"cluster version 1 has no command {spec.name!r}; declare its `since`")
