"""Runs a connection's consecutive blocking pops in one log entry, as long as none has to wait.

A command must not start while an earlier one of its connection is blocked, so each pop would
otherwise need a commit of its own.
"""

from typing import Final, final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import INTERNAL, LOGGED
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.limits import MIB
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import WOULD_BLOCK, Reply
from tidelog_node.state_machine.execution import execute_request
from tidelog_node.state_machine.transaction import CommandBatch, encode_writes
from tidelog_node.versions import VERSION_2

# No further pop starts once the replies hold this much. It is part of the log's format.
_MAX_REPLY_BYTES: Final = MIB


@final
class PopSequence(CommandBatch):
    """Its reply lists those of the leading pops that ran. The other pops have had no effect."""


def parse_pop_sequence(args: Arguments) -> PopSequence:
    return PopSequence(args.read_bytes())


@command(
    "POPSEQUENCE writes",
    "Execute blocking pops, up to the first that would wait.",
    "transaction",
    LOGGED | INTERNAL,
    parse=parse_pop_sequence,
    since=VERSION_2,
)
def execute_pop_sequence(context: Context, request: PopSequence) -> list[Reply]:
    replies: list[Reply] = []
    reply_bytes = 0
    for pop in request.iterate_steps(context.preemption):
        if reply_bytes >= _MAX_REPLY_BYTES or _has_waiters(context, pop):
            break
        context.reply_limit.reset()
        reply = execute_request(context, pop)
        if reply is WOULD_BLOCK:
            break
        reply_bytes += context.reply_limit.get_counts()[1]
        replies.append(reply)
    return replies


def _has_waiters(context: Context, pop: Request) -> bool:
    """If so, `pop` must run alone: it may have to queue behind a waiter, or to serve one."""
    watched_keys = context.events.waiter_watch.keys[pop.db]
    return len(watched_keys) > 0 and any(key in watched_keys for key in pop.get_keys())


def build_pop_sequence(pops: list[Request]) -> PopSequence:
    encoded_writes = encode_writes(pops, None)
    request = PopSequence(encoded_writes)
    execute_pop_sequence.bind_request(request, pops[0].db, [b"popsequence", encoded_writes])
    request.steps = pops
    return request


SPECS: Final[list[CommandSpec]] = [execute_pop_sequence]
