"""The check that a shard may execute a request. Only the shard's own log decides it."""

from tidelog_node.commands.context import Context
from tidelog_node.commands.flags import GLOBAL
from tidelog_node.commands.request import Request


def admit_request(context: Context, request: Request) -> None:
    """Raise MOVED or another CommandError unless this shard may execute `request`."""
    if request.spec.has_flag(GLOBAL):
        context.shards.record_definitions_change()
    else:
        request.check_slots(context.keyspace.slots, context.preemption)
