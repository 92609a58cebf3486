"""Copies the definitions (users, policies and functions) from shard 1 to another shard.

The shard sends the digest of each definition that it has, and shard 1 returns those that differ.
A definition's name starts with the first byte of its records.
"""

from collections.abc import Iterator
from typing import Any, Final

import msgspec
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from tidelog_node.commands.acl import USER_CHANGED
from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import INTERNAL, LOGGED
from tidelog_node.commands.request import CommandSpec
from tidelog_node.keyspace.layout import FUNCTIONS, POLICIES, USERS
from tidelog_node.limits import MIB
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.scripting.library_store import FunctionLibrary
from tidelog_node.scripting.sandbox import compute_sha1
from tidelog_node.streams.policies.rules import Policy
from tidelog_node.versions import VERSION_2

_MAX_UPDATE_BYTES: Final = 8 * MIB
# The revision of an update that lacks some of the differences.
_INCOMPLETE: Final = 0
_DELETED: Final = b""


@command("SHARDDIGESTS", "Return the digest of each definition.", "", INTERNAL, since=VERSION_2)
def execute_sharddigests(context: Context, args: Arguments) -> bytes:
    digests = {name: xxh3_128_digest(value) for name, value in _iterate_definitions(context)}
    return msgspec.msgpack.encode(digests)


@command(
    "SHARDDIFF digests",
    "Return the update for a shard that has `digests`.",
    "",
    INTERNAL,
    since=VERSION_2,
)
def execute_sharddiff(context: Context, args: Arguments) -> bytes:
    digests: dict[bytes, bytes] = msgspec.msgpack.decode(args.read_bytes())
    revision = context.shards.require_state().definitions_revision
    changes: dict[bytes, bytes] = {}
    size_bytes = 0
    for name, value in _iterate_definitions(context):
        if digests.pop(name, None) == xxh3_128_digest(value):
            continue
        if size_bytes < _MAX_UPDATE_BYTES:
            changes[name] = value
            size_bytes += len(value)
        else:
            revision = _INCOMPLETE
            if name.startswith(FUNCTIONS):  # Its old functions may now be another library's.
                changes[name] = _DELETED
    return msgspec.msgpack.encode([revision, changes | dict.fromkeys(digests, _DELETED)])


@command(
    "SHARDCOPYDEFINITIONS sync-count update",
    "Apply a result of SHARDDIFF. Return 0 if another update came first.",
    "",
    LOGGED | INTERNAL,
    since=VERSION_2,
)
def execute_shardcopydefinitions(context: Context, args: Arguments) -> int:
    state = context.shards.require_state()
    if args.read_int() != state.sync_count:
        return 0
    update: Any = msgspec.msgpack.decode(args.read_bytes())
    changes: dict[bytes, bytes] = update[1]
    for name in changes:
        if name.startswith(FUNCTIONS):
            context.scripting.libraries.delete_library(name[1:])
    for name, value in changes.items():
        if name.startswith(USERS):
            _copy_user(context, name, value)
        elif name.startswith(POLICIES):
            _copy_policy(context, decode_body(name[1:]), value)
        elif value != _DELETED:
            source, functions = msgspec.msgpack.decode(value)
            library = FunctionLibrary(
                name[1:], compute_sha1(source), source, [tuple(row) for row in functions]
            )
            context.scripting.libraries.add_library(library)
    sync_count = state.sync_count + 1
    context.shards.save(replace(state, definitions_revision=update[0], sync_count=sync_count))
    return 1


def _iterate_definitions(context: Context) -> Iterator[tuple[bytes, bytes]]:
    yield from context.records.scan_prefix(USERS)
    for policy in context.streams.policies[0].list_sorted():
        context.preemption.add_work(3)
        group_patterns = [] if policy.group_pattern is None else [policy.group_pattern]
        yield POLICIES + encode_body([policy.pattern, *group_patterns]), encode_body(policy.args)
    libraries = context.scripting.libraries
    for name in libraries.iterate_library_names():
        library = [libraries.get_source(name), libraries.get_functions(name)]
        yield FUNCTIONS + name, msgspec.msgpack.encode(library)


def _copy_user(context: Context, record_key: bytes, record: bytes) -> None:
    if record == _DELETED:
        context.records.delete(record_key)
    else:
        context.records.put(record_key, record)
    context.events.emit(USER_CHANGED, [record_key[len(USERS) :]])


def _copy_policy(context: Context, patterns: list[bytes], value: bytes) -> None:
    policies = context.streams.policies[0]
    if value == _DELETED:
        policies.delete(patterns[0], patterns[1] if len(patterns) > 1 else None)
    else:
        policies.store(Policy(decode_body(value)))
    context.streams.reconciler.reconcile_policy_change(0, patterns[0])


SPECS: Final[list[CommandSpec]] = [
    execute_sharddigests,
    execute_sharddiff,
    execute_shardcopydefinitions,
]
