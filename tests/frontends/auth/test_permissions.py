"""Permission checks for gRPC and HTTP requests that have no RESP equivalent."""

import pytest

from tests.support.machine import build_args
from tidelog_node.acl.accounts import Account
from tidelog_node.acl.user import User
from tidelog_node.commands.admin import ADMIN_CALLS
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.frontends.auth.permissions import check_command, check_request
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.sessions import build_idempotent_batch, build_open_session


def create_user(rules):
    account = Account(b"u")
    for rule in rules.encode().split():
        account.apply_rule(rule)
    return User(account)


def is_allowed(check, *arguments):
    try:
        check(*arguments)
    except CommandError as error:
        assert error.text.startswith(b"NOPERM")
        return False
    return True


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("~* +@all -@admin", set()),
        ("~some* +@admin", {"members", "failover", "shards", "digest"}),
        ("%R~* +backup", {"backup"}),
        ("%W~* +backup", set()),
        ("~* +@dangerous -members", {"failover", "shards", "digest", "backup"}),
    ],
)
def test_check_command_applies_rules_to_admin_calls(rules, expected):
    user = create_user(rules)
    allowed_names = {
        name for name, spec in ADMIN_CALLS.items() if is_allowed(check_command, user, spec, [])
    }
    assert allowed_names == expected


@pytest.mark.parametrize(
    ("rules", "expected"),
    [("~a ~b +xadd", True), ("~a +xadd", False), ("~a %R~b +xadd", False), ("~* +@read", False)],
)
def test_check_request_requires_permissions_of_every_batch_step(rules, expected):
    user = create_user(rules)
    batch = AppendBatch(0, [])
    for key in (b"a", b"b"):
        batch.add_entry(key, encode_body([b"f", b"v"]))
    assert is_allowed(check_request, user, build_open_session())
    assert (
        is_allowed(check_request, user, build_idempotent_batch(0, bytes(16), 1, 0, [batch]))
        == expected
    )


@pytest.mark.parametrize(
    ("pattern", "rules", "expected"),
    [
        ("orders", "~orders ~{orders}:dead", True),
        ("orders", "~orders", False),
        ("a*b", "~a* ~{a*", True),
        ("a*b", "~a*", False),
        ("a*b", "~a*b ~{a*", False),  # The dead letters of a{x}b go to a{x}b:dead.
    ],
)
def test_dead_letter_suffix_needs_access_to_each_derived_name(pattern, rules, expected):
    args = build_args(f"XPOLICY SET {pattern} GROUP g DEADLETTERSUFFIX :dead")
    request = command_table.parse_request(0, args)
    assert is_allowed(check_request, create_user(f"+@all {rules}"), request) == expected
