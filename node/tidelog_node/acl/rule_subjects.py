"""The commands and categories that an ACL rule may name, at each cluster version."""

import re
from typing import Final

from tidelog_node.acl.accounts import create_rule_error
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

# All of Redis's categories, so that its rules are accepted. Some are empty here.
CATEGORIES: Final = (
    b"keyspace read write set sortedset list hash string array bitmap hyperloglog geo stream "
    b"pubsub admin fast slow blocking dangerous connection transaction scripting"
).split()

# Version 1 validates rules when it applies them, so its list can never change.
_VERSION_1_SUBJECTS: Final = frozenset(  # Part of the log format.
    b"""
    @admin @all @array @bitmap @blocking @connection @dangerous @fast @geo @hash @hyperloglog
    @keyspace @list @pubsub @read @scripting @set @slow @sortedset @stream @string @transaction
    @write acl acl|cat acl|deluser acl|getuser acl|help acl|list acl|setuser acl|users acl|whoami
    auth backup client client|getname client|help client|id client|info client|kill client|list
    client|setinfo client|setname client|unblock command command|count command|docs command|help
    command|info command|list config config|get config|help dbsize del digest discard echo eval
    evalsha exec exists expire expireat expiretime failover flushall flushdb get getdel hello incr
    incrby info keys members memory memory|help memory|usage mget multi persist pexpire pexpireat
    pexpiretime ping psubscribe pttl publish pubsub pubsub|channels pubsub|help pubsub|numpat
    pubsub|numsub punsubscribe quit rename reset role scan script script|exists script|help
    script|load select set setex setnx subscribe time ttl type unlink unsubscribe unwatch wait
    waitaof watch xack xackdel xadd xautoclaim xcfgset xclaim xdel xdelex xgroup xgroup|create
    xgroup|createconsumer xgroup|delconsumer xgroup|destroy xgroup|help xgroup|setid xidmprecord
    ximport ximport|consumers ximport|counters ximport|help ximport|mark ximport|origin
    ximport|pending xinfo xinfo|consumers xinfo|groups xinfo|help xinfo|stream xlen xnack xpending
    xpolicy xpolicy|del xpolicy|get xpolicy|help xpolicy|list xpolicy|set xrange xread xreadgroup
    xredrive xrevrange xschedule xscheduled xsetid xtrim xunschedule
    """.split()
)
_COMMAND_NAME: Final = re.compile(rb"[a-z_][a-z0-9_.-]{0,63}(\|[a-z0-9_.-]{1,64})?")
_UNKNOWN_SUBJECT: Final = b"Unknown command or category name in ACL"


def check_version_1_rule(rule: bytes) -> None:
    """Raise version 1's error if `rule` is a command rule with a subject unknown to version 1."""
    if is_command_rule(rule) and rule[1:].lower() not in _VERSION_1_SUBJECTS:
        raise create_rule_error(rule, _UNKNOWN_SUBJECT)


def find_rule_version(rule: bytes, cluster_version: int, command_versions: dict[bytes, int]) -> int:
    """Return the first version from `cluster_version` at which a command rule may be logged.

    `command_versions` has the first version of each command. Raise CommandError if there is none.
    """
    for version in range(cluster_version, MAX_CLUSTER_VERSION + 1):
        if _is_valid_rule(rule.lower(), version, command_versions):
            return version
    if cluster_version == VERSION_1:
        # Applying the rule raises the error, in rule order and identically on every build.
        return VERSION_1
    raise create_rule_error(rule, _UNKNOWN_SUBJECT)


def is_command_rule(rule: bytes) -> bool:
    return rule[:1] in (b"+", b"-")


def _is_valid_rule(rule: bytes, cluster_version: int, command_versions: dict[bytes, int]) -> bool:
    subject = rule[1:]
    if cluster_version == VERSION_1:
        return subject in _VERSION_1_SUBJECTS
    if subject.startswith(b"@"):
        return subject == b"@all" or subject[1:] in CATEGORIES

    def is_known(name: bytes) -> bool:
        return name in command_versions and command_versions[name] <= cluster_version

    if is_known(subject):
        return True
    # A future command can be denied in advance. A command without subcommands never gains any, so
    # `-select|1` would deny nothing.
    command = subject.partition(b"|")[0]
    if is_known(command) and not is_known(command + b"|help"):
        return False
    return rule.startswith(b"-") and _COMMAND_NAME.fullmatch(subject) is not None
