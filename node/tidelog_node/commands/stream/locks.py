"""XINFO LOCKS, which lists the locked keys of an ordered group."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import LARGE_REPLY, READ
from tidelog_node.commands.request import CommandSpec
from tidelog_node.commands.stream.group_lookup import require_stream_and_group
from tidelog_node.commands.stream.options import read_named_options
from tidelog_node.commands.stream.results import LockedKeyInfo
from tidelog_node.format_constants import MAX_LITERAL_ORDER_KEY_BYTES
from tidelog_node.protocol.arguments import Arguments, parse_int_at_least
from tidelog_node.streams.pending_range import NO_OWNER
from tidelog_node.versions import VERSION_2

_MAX_COUNT: Final = 10_000


@command(
    "XINFO LOCKS key group [AFTER value] [COUNT n]",
    "List the locked keys of an ordered group, with their holders and queue lengths.",
    "stream",
    READ | LARGE_REPLY,
    since=VERSION_2,
)
def execute_xinfo_locks(context: Context, args: Arguments) -> list[LockedKeyInfo]:
    _, group = require_stream_and_group(context, args.read_bytes(), args.read_bytes())
    options = read_named_options(args, [b"AFTER", b"COUNT"])
    count = parse_int_at_least(options.get(b"COUNT", b"100"), 1, b"ERR COUNT must be > 0")
    after_key = options.get(b"AFTER")
    start_key = b"" if after_key is None else after_key[:MAX_LITERAL_ORDER_KEY_BYTES] + b"\0"
    if group.ordering is None:
        return []
    rows: list[LockedKeyInfo] = []
    for lock in group.ordering.locks.list_locks(start_key, min(count, _MAX_COUNT)):
        entry_id = lock.last_holder_id
        entry = group.pending.find_first(entry_id, entry_id)
        consumer: bytes | None = None
        if entry is not None and entry.owner != NO_OWNER:
            consumer = group.consumers.get_by_id(entry.owner).name
        rows.append(LockedKeyInfo(lock.key, entry_id, consumer, lock.get_queue_length()))
    return rows


SPECS: Final[list[CommandSpec]] = [execute_xinfo_locks]
