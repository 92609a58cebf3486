"""The commands that read and write the members of a set."""

from typing import Final

from tidelog_node.commands.collection_reads import (
    REPLY_ITEM_BYTES,
    ElementScanRequest,
    RandomReadRequest,
    WholeReadRequest,
    parse_element_scan,
    parse_random_read,
    parse_whole_read,
    read_random_members,
    sample_members,
    scan_elements,
)
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    DENY_OOM,
    FAST,
    LARGE_REPLY,
    READ,
    READ_WRITE_ACCESS,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import CommandSpec
from tidelog_node.datatypes.element_table import RECORD_OVERHEAD_BYTES
from tidelog_node.datatypes.set import SetValue, create_set
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments
from tidelog_node.protocol.replies import CommandError, Reply, SetReply
from tidelog_node.versions import VERSION_2


def get_set(context: Context, key: bytes) -> SetValue | None:
    return context.keyspace.get_typed(context.db, key, SetValue)


def _get_or_create_set(context: Context, key: bytes) -> SetValue:
    return get_set(context, key) or create_set(context.keyspace, context.db, key)


@command(
    "SADD key member [member ...]",
    "Add members to a set, and count those that are new.",
    "set",
    WRITE | DENY_OOM | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_sadd(context: Context, args: Arguments) -> int:
    return _get_or_create_set(context, args.read_bytes()).import_batch(args.read_remaining())


@command(
    "SREM key member [member ...]",
    "Remove members from a set, and count those that existed.",
    "set",
    WRITE | FAST,
    access=WRITE_ACCESS,
    since=VERSION_2,
)
def execute_srem(context: Context, args: Arguments) -> int:
    value = get_set(context, args.read_bytes())
    if value is None:
        return 0
    removed_count = 0
    while args.has_more():
        removed_count += value.remove_member(args.read_bytes())
    value.delete_if_empty()
    return removed_count


@command(
    "SMOVE key destkey member",
    "Move a member from one set to another.",
    "set",
    WRITE | FAST,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_smove(context: Context, args: Arguments) -> int:
    source = get_set(context, args.read_bytes())
    if source is None:
        return 0
    destination_key, member = args.read_bytes(), args.read_bytes()
    destination = get_set(context, destination_key)
    if not source.has_member(member):
        return 0
    if destination is not source:
        source.remove_member(member)
        source.delete_if_empty()
        _get_or_create_set(context, destination_key).add_member(member)
    return 1


@command(
    "SPOP key [count]",
    "Remove random members from a set, and return them.",
    "set",
    WRITE | FAST | LARGE_REPLY,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
)
def execute_spop(context: Context, args: Arguments) -> Reply:
    key = args.read_bytes()
    if not args.has_more():
        members = _pop_members(context, key, 1)
        return members[0] if members else None
    if args.count_remaining() > 1:
        raise CommandError(SYNTAX_ERROR)
    count = args.read_int_at_least(0, b"ERR value is out of range, must be positive")
    return SetReply(list(_pop_members(context, key, count)))


def _pop_members(context: Context, key: bytes, count: int) -> list[bytes]:
    value = get_set(context, key)
    if value is None:
        return []
    if count < value.count and value.table is not None:
        context.keyspace.copy_budget.charge(count * RECORD_OVERHEAD_BYTES)
    random = context.execution.get_write_random()
    members = sample_members(value, random, count, context.reply_limit.charge_write)
    if len(members) == value.count:
        context.keyspace.destroy_value(value)
    else:
        for member in members:
            context.preemption.add_work()
            value.delete_element(member, b"")
    return members


@command("SCARD key", "Count the members of a set.", "set", READ | FAST, since=VERSION_2)
def execute_scard(context: Context, args: Arguments) -> int:
    value = get_set(context, args.read_bytes())
    return 0 if value is None else value.count


@command(
    "SISMEMBER key member",
    "Return whether a set has a member.",
    "set",
    READ | FAST,
    since=VERSION_2,
)
def execute_sismember(context: Context, args: Arguments) -> int:
    return _check_member(get_set(context, args.read_bytes()), args.read_bytes())


@command(
    "SMISMEMBER key member [member ...]",
    "Return whether a set has each of several members.",
    "set",
    READ | FAST,
    since=VERSION_2,
)
def execute_smismember(context: Context, args: Arguments) -> list[int]:
    value = get_set(context, args.read_bytes())
    results: list[int] = []
    while args.has_more():
        results.append(_check_member(value, args.read_bytes()))
    return results


def _check_member(value: SetValue | None, member: bytes) -> int:
    return 1 if value is not None and value.has_member(member) else 0


@command(
    "SMEMBERS key",
    "Return all members of a set.",
    "set",
    READ | LARGE_REPLY,
    parse=parse_whole_read,
    since=VERSION_2,
)
def execute_smembers(context: Context, request: WholeReadRequest) -> SetReply:
    value = get_set(context, request.key)
    members: list[Reply] = []
    if value is None:
        return SetReply(members)
    context.reply_limit.charge_read(value.count * REPLY_ITEM_BYTES + value.size_bytes)
    cursor = 0
    while True:
        cursor, batch = value.export_batch(cursor)
        members.extend(batch)
        if cursor == 0:
            return SetReply(members)


@command(
    "SSCAN key cursor [MATCH pattern] [COUNT count]",
    "List the members of a set incrementally. A cursor is valid on every node.",
    "set",
    READ | LARGE_REPLY,
    parse=parse_element_scan,
    since=VERSION_2,
)
def execute_sscan(context: Context, request: ElementScanRequest) -> list[Reply]:
    cursor, elements = scan_elements(context, request, get_set(context, request.key))
    return [cursor, [member for member, _ in elements]]


def parse_srandmember(args: Arguments) -> RandomReadRequest:
    if args.count_remaining() > 2:
        raise CommandError(SYNTAX_ERROR)
    return parse_random_read(args, None)


@command(
    "SRANDMEMBER key [count]",
    "Return random members of a set. A negative count allows repetitions.",
    "set",
    READ | LARGE_REPLY,
    parse=parse_srandmember,
    since=VERSION_2,
)
def execute_srandmember(context: Context, request: RandomReadRequest) -> Reply:
    members = read_random_members(context, get_set(context, request.key), request.count)
    if request.has_count:
        return members
    return members[0] if members else None


SPECS: Final[list[CommandSpec]] = [
    execute_sadd,
    execute_srem,
    execute_smove,
    execute_spop,
    execute_scard,
    execute_sismember,
    execute_smismember,
    execute_smembers,
    execute_sscan,
    execute_srandmember,
]
