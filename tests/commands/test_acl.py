"""ACL SETUSER and DELUSER in the state machine and at the proposer, at each cluster version."""

import pytest

from tests.support.machine import LocalMachine, build_args, to_plain
from tidelog_node.acl.accounts import hash_password, is_salted_hash, load_account
from tidelog_node.acl.user import User
from tidelog_node.commands.acl import build_salt_passwords
from tidelog_node.commands.admin import ADMIN_CALLS
from tidelog_node.frontends.auth.password_hashing import compute_salted_hash, get_salt
from tidelog_node.frontends.auth.permissions import check_command
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.transaction import build_transaction

SALTED_HASH = compute_salted_hash(hash_password(b"secret"), b"0123456789abcdef").decode()
NO_ADMINISTRATOR = "would leave no administrator"
UNKNOWN = "Unknown command or category name in ACL"
NEEDS_VERSION_2 = "needs cluster version 2"


@pytest.fixture
def old_machine(tmp_path):
    with LocalMachine(tmp_path / "state", cluster_version=1) as opened:
        yield opened


def apply_command(machine, line):
    """Apply a command as a replica does, without the proposer's checks."""
    machine.begin_entry()
    return to_plain(machine.machine.execute(command_table.parse_request(0, build_args(line)), True))


def get_proposal_error(line, cluster_version):
    try:
        command_table.parse_request(0, build_args(line)).check_proposal(cluster_version)
    except CommandError as error:
        return error.text.decode("latin-1")
    return ""


def load_user(machine, name):
    return User(load_account(machine.state, name.encode()))


@pytest.mark.parametrize(
    "rules",
    ["off", "reset", "resetpass", "-@all", "-@admin", "-@dangerous", "-acl", "-acl|setuser"],
)
def test_setuser_keeps_last_administrator(machine, rules):
    for name, incomplete_rules in [
        ("disabled", "nopass +@all"),
        ("locked", "on +@all"),
        ("app", "on nopass"),
    ]:
        assert machine(f"ACL SETUSER {name} {incomplete_rules}") == "OK"
    digest = machine.compute_digest()
    assert NO_ADMINISTRATOR in machine(f"ACL SETUSER default {rules}")
    assert machine.compute_digest() == digest
    assert machine(f"ACL SETUSER admin on #{SALTED_HASH} +acl|setuser") == "OK"
    assert machine(f"ACL SETUSER default {rules}") == "OK"
    assert NO_ADMINISTRATOR in machine(f"ACL SETUSER admin !{SALTED_HASH}")


def test_setuser_does_not_rely_on_node_password_that_may_be_unset(machine):
    assert machine(f"ACL SETUSER default #{SALTED_HASH}") == "OK"
    assert NO_ADMINISTRATOR in machine(f"ACL SETUSER default !{SALTED_HASH}")


def test_deluser_keeps_last_administrator(machine):
    for line in ("a on nopass +@all", "b on nopass +@all", "app on nopass", "default off"):
        assert machine(f"ACL SETUSER {line}") == "OK"
    assert NO_ADMINISTRATOR in machine("ACL DELUSER app a b")
    assert machine("ACL DELUSER app a a") == 2
    assert NO_ADMINISTRATOR in machine("ACL DELUSER b")


def test_transaction_keeps_last_administrator(machine):
    lines = ["ACL SETUSER a on nopass +@all", "ACL SETUSER default off", "ACL DELUSER a"]
    steps = [command_table.parse_request(0, build_args(line)) for line in lines]
    created, disabled, deleted = to_plain(machine.submit(build_transaction(0, steps)))
    assert (created, disabled) == ("OK", "OK")
    assert NO_ADMINISTRATOR in deleted


def test_setuser_at_version_1_applies_with_released_results(old_machine):
    assert UNKNOWN in apply_command(old_machine, "ACL SETUSER app -debug")
    assert UNKNOWN in apply_command(old_machine, "ACL SETUSER app +replica-digest")
    assert "exactly 64 characters" in apply_command(old_machine, f"ACL SETUSER app #{SALTED_HASH}")
    assert apply_command(old_machine, "ACL SETUSER default off") == "OK"


def test_setuser_at_version_2_applies_without_command_table(machine):
    assert apply_command(machine, "ACL SETUSER app +newcommand") == "OK"
    assert load_user(machine, "app").can_run("newcommand", ["write"])


@pytest.mark.parametrize(
    ("rule", "error_at_version_1", "error_at_version_2"),
    [
        ("+xadd", "", ""),
        ("-digest", "", ""),
        ("+digest", "", ""),
        ("+replica-digest", NEEDS_VERSION_2, ""),
        ("-DEBUG", NEEDS_VERSION_2, ""),
        ("-config|set", NEEDS_VERSION_2, ""),
        (f"#{SALTED_HASH}", NEEDS_VERSION_2, ""),
        (">unsalted", "", "TRYAGAIN"),
        # Version 1 rejects these when it applies them.
        ("+newcommand", "", UNKNOWN),
        ("+saltpasswords", "", UNKNOWN),
        ("-@nocategory", "", UNKNOWN),
        ("-select|1", "", UNKNOWN),
        ("-\N{LATIN SMALL LETTER E WITH ACUTE}", "", UNKNOWN),
    ],
)
def test_setuser_proposal_is_checked_against_cluster_version(
    rule, error_at_version_1, error_at_version_2
):
    for cluster_version, expected in [(1, error_at_version_1), (2, error_at_version_2)]:
        error = get_proposal_error(f"ACL SETUSER app {rule}", cluster_version)
        assert expected in error if expected else not error


def test_setuser_denial_covers_command_that_arrives_later(machine):
    assert machine("ACL SETUSER app +@all -debug -config|set") == "OK"
    machine.reopen()
    user = load_user(machine, "app")
    assert not user.can_run("debug", ["admin"])
    assert not user.can_run("config|set", ["admin"])
    assert user.can_run("config|get", ["admin"])


def test_digest_rule_from_version_1_keeps_its_meaning(old_machine):
    assert old_machine("ACL SETUSER auditor +digest") == "OK"
    assert old_machine("ACL SETUSER operator +@all -digest") == "OK"
    old_machine.state.raise_cluster_version(2)
    string_digest = ("digest", ["read", "string"])
    replica_digest = (ADMIN_CALLS["digest"].name, ADMIN_CALLS["digest"].categories)
    for _ in range(2):  # Before and after the records are rewritten.
        auditor, operator = load_user(old_machine, "auditor"), load_user(old_machine, "operator")
        assert auditor.can_run(*replica_digest) and not auditor.can_run(*string_digest)
        assert operator.can_run(*string_digest) and not operator.can_run(*replica_digest)
        assert (
            old_machine("ACL SETUSER auditor on") == old_machine("ACL SETUSER operator on") == "OK"
        )
    assert old_machine("ACL SETUSER auditor -digest") == "OK"
    assert load_user(old_machine, "auditor").can_run(*replica_digest)


def test_saltpasswords_does_not_restore_removed_password(old_machine):
    assert old_machine("ACL SETUSER app on >secret") == "OK"
    old_machine.state.raise_cluster_version(2)
    request = build_salt_passwords(load_account(old_machine.state, b"app"), [SALTED_HASH.encode()])
    assert old_machine.submit(request) == 1
    assert load_account(old_machine.state, b"app").password_hashes == [SALTED_HASH.encode()]
    assert old_machine("ACL SETUSER app resetpass") == "OK"
    assert old_machine.submit(request) == 0
    assert load_account(old_machine.state, b"app").password_hashes == []


def test_password_hash_salted_format_admits_only_fixed_cost(machine):
    assert is_salted_hash(SALTED_HASH.encode())
    assert get_salt(SALTED_HASH.encode()) == b"0123456789abcdef"
    costly_hash = SALTED_HASH.replace("m=19456", "m=99999999")
    assert "password hash" in machine(f"ACL SETUSER app #{costly_hash}")


def test_setuser_bounds_size_of_user(machine):
    for letter in "ab":
        assert machine(f"ACL SETUSER app ~{letter * 60_000}") == "OK"
    assert "at most 131072 bytes" in machine(f"ACL SETUSER app ~{'c' * 60_000}")
    hashes = [f"#{SALTED_HASH[:-2]}{index:02}" for index in range(17)]
    assert machine(f"ACL SETUSER app {' '.join(hashes[:16])}") == "OK"
    assert "at most 16 passwords" in machine(f"ACL SETUSER app {hashes[16]}")
    assert "at most 16 passwords" in get_proposal_error("ACL SETUSER app" + " >x" * 17, 1)
    assert "at most 10000 names" in get_proposal_error("ACL DELUSER" + " x" * 10_001, 1)


def test_setuser_can_disable_oversized_user_from_version_1(old_machine):
    for letter in "abc":
        assert old_machine(f"ACL SETUSER app on ~{letter * 60_000}") == "OK"
    old_machine.state.raise_cluster_version(2)
    assert old_machine("ACL SETUSER app off") == "OK"
    assert "at most 131072 bytes" in old_machine("ACL SETUSER app ~another")


def check_delete(user, keys):
    args = build_args("DEL", *keys)
    check_command(user, command_table.find_spec(args), args)


def test_key_check_scales_to_many_prefix_patterns_and_keys(machine):
    patterns = " ".join(f"~tenant:{index}:*" for index in range(1000))
    assert machine(f"ACL SETUSER app +del {patterns}") == "OK"
    user = load_user(machine, "app")
    keys = [f"tenant:{index % 1000}:{index}" for index in range(20_000)]
    check_delete(user, keys)
    with pytest.raises(CommandError, match="No permissions to access a key"):
        check_delete(user, [*keys, "tenant:1000:0"])


@pytest.mark.parametrize(
    ("patterns", "allowed_keys", "costly_keys"),
    [
        (
            [f"~*:{index}" for index in range(1000)],
            ["k:999"] * 5000,
            [f"{index}:999" for index in range(5000)],
        ),
        (["~*" + "[ab]" * 1000 + "[c]*"], ["a" * 1000 + "c"], ["a" * 1_000_000]),
    ],
    ids=["many patterns", "long key"],
)
def test_key_check_rejects_disproportionate_work(machine, patterns, allowed_keys, costly_keys):
    assert machine("ACL", "SETUSER", "app", "+del", *patterns) == "OK"
    user = load_user(machine, "app")
    check_delete(user, allowed_keys)
    with pytest.raises(CommandError, match="takes too long"):
        check_delete(user, costly_keys)
