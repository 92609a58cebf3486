"""XPOLICY, and XREDRIVE for the dead letters that policies create."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    GLOBAL,
    READ,
    READ_WRITE_ACCESS,
    READS_ALL_KEYS,
    TAKES_KEY_PATTERN,
    WRITE,
)
from tidelog_node.commands.request import (
    NO_KEYS,
    CommandSpec,
    TypedRequest,
    require_cluster_version,
)
from tidelog_node.commands.stream.group_lookup import (
    require_stream_and_group,
)
from tidelog_node.commands.stream.options import (
    read_named_options,
)
from tidelog_node.commands.stream.results import (
    PolicyInfo,
    RedriveResult,
    restore_redrive_result,
)
from tidelog_node.format_constants import MAX_REDRIVE_COUNT
from tidelog_node.keyspace.slots import append_in_slot
from tidelog_node.limits import MAX_ENTRY_BYTES
from tidelog_node.protocol.arguments import (
    Arguments,
    parse_int_at_least,
)
from tidelog_node.protocol.entry_id import (
    parse_range_end,
    parse_range_start,
)
from tidelog_node.protocol.replies import OK, CommandError, Reply
from tidelog_node.streams.dead_letters import DeadLetterRedriver
from tidelog_node.streams.ordered_reader import OrderedSelector
from tidelog_node.streams.policies.rules import MAX_NAME_BYTES, Policy
from tidelog_node.streams.stream import Stream
from tidelog_node.versions import VERSION_2


class SetPolicyRequest(TypedRequest):
    """A parsed XPOLICY SET."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        # A policy is stored as these arguments, so `Policy` parses them for the store too.
        self.policy = Policy(args.read_remaining())

    def check_proposal(self, cluster_version: int) -> None:
        super().check_proposal(cluster_version)
        if self.policy.needs_version_2():
            require_cluster_version(cluster_version, VERSION_2, "RETRYDELAY or ORDERBY")
        if self.policy.dead_letter_suffix is not None:
            require_cluster_version(cluster_version, VERSION_2, "DEADLETTERSUFFIX")
        # Every node keeps the arguments in memory, and a factor may have any number of decimals.
        if max([len(argument) for argument in self.args]) > MAX_NAME_BYTES:
            raise CommandError(b"ERR an XPOLICY argument holds at most %d bytes" % MAX_NAME_BYTES)

    def get_keys(self) -> list[bytes]:
        key, suffix = self.policy.dead_letter_key, self.policy.dead_letter_suffix
        if suffix is None:
            return [] if key is None else [key]
        pattern = self.policy.pattern
        keys = [append_in_slot(pattern, suffix)]
        if any(character in pattern for character in b"*?["):
            # The pattern may match a stream with a hash tag, whose name is not put in braces.
            keys.append(pattern + suffix)
        return keys


@command(
    "XPOLICY SET pattern ([MAXAGE ms] [MAXLEN n] [MAXBYTES n] [ACKED] | GROUP pattern "
    "[REDELIVER ms] [RETRYDELAY ms] [BACKOFF factor max-ms] [MAXDELIVERIES n] "
    "[DEADLETTER key | DEADLETTERSUFFIX suffix] [CONSUMERTTL ms] [ORDERBY field])",
    "Set the retention of matching streams, or the delivery rules of their matching groups.",
    "stream",
    WRITE | TAKES_KEY_PATTERN | GLOBAL,
    access=READ_WRITE_ACCESS,
    arity=-3,
    keys=NO_KEYS,
    parse=SetPolicyRequest,
)
def execute_xpolicy_set(context: Context, request: SetPolicyRequest) -> Reply:
    if context.keyspace.slots.is_sharded:
        request.policy.check_dead_letter_slot()
    context.streams.policies[context.db].set(request.policy)
    context.streams.reconciler.reconcile_policy_change(context.db, request.policy.pattern)
    return OK


class PolicyLookupRequest(TypedRequest):
    """A parsed XPOLICY GET, whose fields are names, or XPOLICY DEL, whose fields are patterns."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.key = args.read_bytes()
        self.group = read_named_options(args, [b"GROUP"]).get(b"GROUP")


@command(
    "XPOLICY GET key [GROUP group]",
    "Return the policy that applies to a stream or group, with its pattern.",
    "stream",
    READ,
    parse=PolicyLookupRequest,
)
def execute_xpolicy_get(context: Context, request: PolicyLookupRequest) -> PolicyInfo | None:
    policies = context.streams.policies[context.db]
    if request.group is None:
        policy = policies.find_stream_policy(request.key)
        return None if policy is None else PolicyInfo(policy, None)
    rules = policies.find_group_rules(request.key, request.group)
    return None if rules.policy is None else PolicyInfo(rules.policy, rules.dead_letter_key)


@command("XPOLICY LIST", "List the database's policies.", "stream", READ | READS_ALL_KEYS)
def execute_xpolicy_list(context: Context, args: Arguments) -> list[PolicyInfo]:
    rows: list[PolicyInfo] = []
    for policy in context.streams.policies[context.db].list_sorted():
        context.preemption.add_work(3)
        rows.append(PolicyInfo(policy, policy.dead_letter_key))
    return rows


@command(
    "XPOLICY DEL pattern [GROUP pattern]",
    "Delete a policy.",
    "stream",
    WRITE | TAKES_KEY_PATTERN | GLOBAL,
    access=READ_WRITE_ACCESS,
    parse=PolicyLookupRequest,
)
def execute_xpolicy_del(context: Context, request: PolicyLookupRequest) -> int:
    if not context.streams.policies[context.db].delete(request.key, request.group):
        return 0
    context.streams.reconciler.reconcile_policy_change(context.db, request.key)
    return 1


class RedriveRequest(TypedRequest):
    """A parsed XREDRIVE."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.dead_letter_key = args.read_bytes()
        self.key = args.read_bytes()
        self.group_name = args.read_bytes()
        options = read_named_options(args, [b"START", b"END", b"COUNT"])
        self.start_id = parse_range_start(options.get(b"START", b"-"))
        self.end_id = parse_range_end(options.get(b"END", b"+"))
        count = parse_int_at_least(options.get(b"COUNT", b"100"), 1, b"ERR COUNT must be > 0")
        self.count = min(count, MAX_REDRIVE_COUNT)
        if self.dead_letter_key == self.key:
            raise CommandError(b"ERR a stream cannot hold its own dead letters")

    def restore_reply(self, cached_reply: Reply) -> Reply:
        return restore_redrive_result(cached_reply)


@command(
    "XREDRIVE dead-letter-key stream group [START id] [END id] [COUNT n]",
    "Make dead letters pending again in the group that they came from.",
    "stream",
    WRITE,
    access=READ_WRITE_ACCESS,
    keys=(1, 2, 1),
    parse=RedriveRequest,
)
def execute_xredrive(context: Context, request: RedriveRequest) -> RedriveResult:
    dead_letter_stream = context.keyspace.get_typed(context.db, request.dead_letter_key, Stream)
    stream, group = require_stream_and_group(context, request.key, request.group_name)
    if dead_letter_stream is None:
        return RedriveResult(0, 0, 0)
    copy_budget = context.streams.copy_budget
    redriver = DeadLetterRedriver(
        dead_letter_stream, stream, group, context.streams.groups, copy_budget
    )
    cursor = dead_letter_stream.find_next_id(request.start_id)
    # A redriven entry must wait for the pending entries of its key, so they need their locks first.
    field = group.get_rules().order_field
    can_redrive = field is None or OrderedSelector(
        stream, group, context.streams.ordering_budget, False
    ).adopt_pending(field)
    for _ in range(request.count if can_redrive else 0):
        if (
            not 0 < cursor <= request.end_id
            or redriver.read_bytes >= MAX_ENTRY_BYTES
            or copy_budget.is_exhausted()
        ):
            break
        redriver.redrive_entry(cursor)
        cursor = dead_letter_stream.find_next_id(cursor + 1)
    cursor = cursor if 0 < cursor <= request.end_id else 0
    return RedriveResult(cursor, redriver.redriven_count, redriver.skipped_count)


SPECS: Final[list[CommandSpec]] = [
    execute_xpolicy_set,
    execute_xpolicy_get,
    execute_xpolicy_list,
    execute_xpolicy_del,
    declare_help("XPOLICY", "stream"),
    execute_xredrive,
]
