"""Redis Cluster's commands. `frontends.resp.handlers.cluster` executes those that read no keys."""

from collections.abc import Iterator
from itertools import islice
from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help, declare_local
from tidelog_node.commands.flags import ADMIN, FAST, LARGE_REPLY
from tidelog_node.commands.request import LONG_READ_KEY_COUNT, CommandSpec, TypedRequest
from tidelog_node.keyspace.slots import SERVED, SLOT_COUNT, get_slot
from tidelog_node.protocol.arguments import Arguments, parse_int
from tidelog_node.protocol.replies import CommandError
from tidelog_node.versions import VERSION_2

CLUSTER_DISABLED: Final = b"ERR This instance has cluster support disabled"

# Redis's other subcommands, by what replaces them.
_REPLACEMENTS: Final = {
    b"`tidelog shards` assigns and moves slots": (
        b"addslots addslotsrange delslots delslotsrange flushslots setslot migration"
    ),
    b"`tidelog serve --join`, `tidelog shards` and `tidelog members` add and remove nodes": (
        b"meet forget replicate reset"
    ),
    b"`tidelog failover` changes a shard's leader": b"failover",
    b"each shard keeps its configuration in its Raft log": b"bumpepoch set-config-epoch saveconfig",
    b"`tidelog status` describes the nodes": b"count-failure-reports links slot-stats",
    b"use CLUSTER REPLICAS": b"slaves",
}
# The error for each of them, by its name in the command table.
UNSUPPORTED_ERRORS: Final = {
    b"cluster|" + name: b"ERR CLUSTER %b is not supported: %b" % (name.upper(), replacement)
    for replacement, names in _REPLACEMENTS.items()
    for name in names.split()
}


class SlotScanRequest(TypedRequest):
    """A command that scans every key of the shard, because there is no index by slot."""

    def __init__(self, args: Arguments) -> None:
        super().__init__()
        self.operands = args.read_remaining()

    def needs_snapshot(self, context: Context) -> bool:
        is_sharded = context.keyspace.slots.is_sharded
        return is_sharded and context.keyspace.get_key_count(0) > LONG_READ_KEY_COUNT


def _parse_operands(context: Context, request: SlotScanRequest) -> list[int]:
    if not context.keyspace.slots.is_sharded:
        raise CommandError(CLUSTER_DISABLED)
    return [parse_int(operand) for operand in request.operands]


def _iterate_slot_keys(context: Context, slot: int) -> Iterator[bytes]:
    if context.keyspace.slots.states[slot] == SERVED:
        for key in context.keyspace.iterate_keys(0):
            context.preemption.add_work(1 + len(key) // 256)
            if get_slot(key) == slot:
                yield key


@command(
    "CLUSTER COUNTKEYSINSLOT slot",
    "Count the keys of a slot. It scans all keys of the shard.",
    "",
    0,
    parse=SlotScanRequest,
    since=VERSION_2,
)
def execute_countkeysinslot(context: Context, request: SlotScanRequest) -> int:
    (slot,) = _parse_operands(context, request)
    if not 0 <= slot < SLOT_COUNT:
        raise CommandError(b"ERR Invalid slot")
    return sum(1 for _ in _iterate_slot_keys(context, slot))


@command(
    "CLUSTER GETKEYSINSLOT slot count",
    "List keys of a slot. It scans the keys of the shard until it has found `count`.",
    "",
    LARGE_REPLY,
    parse=SlotScanRequest,
    since=VERSION_2,
)
def execute_getkeysinslot(context: Context, request: SlotScanRequest) -> list[bytes]:
    slot, count = _parse_operands(context, request)
    if not 0 <= slot < SLOT_COUNT or count < 0:
        raise CommandError(b"ERR Invalid slot or number of keys")
    keys: list[bytes] = []
    for key in islice(_iterate_slot_keys(context, slot), count):
        context.reply_limit.charge_read(len(key))
        keys.append(key)
    return keys


SPECS: Final[list[CommandSpec]] = [
    declare_local("CLUSTER SLOTS", "List the ranges of slots, with the nodes that serve each."),
    declare_local("CLUSTER SHARDS", "List the shards, with their slots and nodes."),
    declare_local("CLUSTER NODES", "Describe every node, one on each line."),
    declare_local("CLUSTER REPLICAS node-id", "Describe a primary's replicas.", flags=ADMIN),
    declare_local("CLUSTER INFO", "Summarize the state of the slots and the nodes."),
    declare_local("CLUSTER MYID", "Return this node's ID."),
    declare_local("CLUSTER MYSHARDID", "Return the ID of this node's shard."),
    declare_local("CLUSTER KEYSLOT name", "Return the slot of a key."),
    execute_countkeysinslot,
    execute_getkeysinslot,
    declare_help("CLUSTER"),
    declare_local("ASKING", "Do nothing, as no reply is an ASK redirection.", "connection", FAST),
]
