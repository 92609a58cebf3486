"""Executes a request, alone or as a step of a transaction or batch."""

from typing import Final

from mypy_extensions import i64

from tidelog_node.commands.context import Context
from tidelog_node.commands.flags import DENY_OOM
from tidelog_node.commands.request import NO_SPACE, Request
from tidelog_node.commands.shards.routing import admit_request
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.entry_id import EntryIdReply
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    WOULD_BLOCK,
    AppendBatchReply,
    CommandError,
    EntryFields,
    Map,
    Pairs,
    Reply,
    SetReply,
    Status,
    StructuredReply,
)
from tidelog_node.state_machine.reply_cache import REPLY_TOO_LARGE

# Only a step's work beyond this allowance counts towards `Context.max_batch_reply_units`.
_FREE_UNITS_PER_STEP: Final = 100
_FREE_UNITS_PER_ARGUMENT: Final = 20
# The approximate memory that a unit of work allocates for a reply of small items.
_REPLY_BYTES_PER_UNIT: Final = 64

_TOO_MANY_READS: Final = (
    b"ERR this read was not executed, as the earlier commands of its transaction read too much; "
    b"split the transaction"
)


def execute_request(context: Context, request: Request) -> Reply:
    """Execute `request`, and return a CommandError as its reply instead of raising it."""
    context.preemption.add_work(5)
    context.keyspace.evict_values()
    if context.execution.is_disk_full and request.spec.has_flag(DENY_OOM):
        return CommandError(NO_SPACE)
    context.db = request.db
    try:
        if context.keyspace.slots.is_sharded:
            admit_request(context, request)
        return request.execute(context)
    except CommandError as error:
        return error.with_traceback(None)


def check_no_op(context: Context, request: Request) -> bool:
    """Return `request.is_no_op`, or False for a request that would fail."""
    context.preemption.add_work(2)
    context.keyspace.evict_values()
    context.db = request.db
    try:
        if context.keyspace.slots.is_sharded:
            request.check_slots(context.keyspace.slots, context.preemption)
        return request.is_no_op(context)
    except CommandError:
        return False


class StepRunner:
    """Executes the steps of one batch, and limits what their replies cost this node.

    A step can cost far more than its arguments, and a batch can repeat it a million times. Reads
    and replies exist only on the node that received the batch, so limiting them changes no
    replicated state.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._remaining_units: i64 = context.max_batch_reply_units
        self._is_reply_over_limit = False

    def execute_step(self, step: Request) -> Reply:
        """Execute one step. It never blocks, and its error is returned as a reply."""
        context = self._context
        self._is_reply_over_limit = False
        was_exhausted = self._remaining_units < 0
        if was_exhausted and not step.is_write and step.args:
            return CommandError(_TOO_MANY_READS)
        start_units = context.preemption.work_units
        context.in_transaction = True
        reply = execute_request(context, step)
        context.in_transaction = False
        allowance = _FREE_UNITS_PER_STEP + _FREE_UNITS_PER_ARGUMENT * len(step.args)
        excess_units = context.preemption.work_units - start_units - allowance
        if context.needs_reply and isinstance(reply, (list, Map, Pairs, SetReply, StructuredReply)):
            excess_units += _measure_strings(context.preemption, reply) // _REPLY_BYTES_PER_UNIT
        if excess_units > 0 and not (step.is_write and _is_small(reply)):
            self._remaining_units -= excess_units
            self._is_reply_over_limit = was_exhausted
        return NULL_ARRAY if reply is WOULD_BLOCK else reply

    def limit_reply(self, reply: Reply) -> Reply:
        """Return the reply of the last step, or an error if it is too large to hold."""
        return CommandError(REPLY_TOO_LARGE) if self._is_reply_over_limit else reply


def _measure_strings(preemption: Preemption, reply: Reply) -> i64:
    """Return the size of the strings and entry bodies in `reply`."""
    if isinstance(reply, bytes):
        return len(reply)
    if isinstance(reply, EntryFields):
        return len(reply.body)
    if isinstance(reply, StructuredReply):
        return _measure_strings(preemption, reply.to_generic())
    items = reply.items if isinstance(reply, (Map, Pairs, SetReply)) else reply
    size: i64 = 0
    if isinstance(items, list):
        for item in items:
            preemption.add_work()
            size += _measure_strings(preemption, item)
    return size


def _is_small(reply: Reply) -> bool:
    """Whether `reply` is bounded by its request, or by `ReplyLimit`."""
    return (
        reply is None
        or reply is NULL_ARRAY
        or isinstance(reply, (int, bytes, Status, CommandError, AppendBatchReply, EntryIdReply))
    )
