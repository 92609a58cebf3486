"""Commands that execute atomically as one log entry: MULTI and EXEC, WATCH, and gRPC batches.

Only the steps that write are logged. The other steps execute between them, in order, on the node
that received the request.
"""

from collections.abc import Iterable
from typing import Final

from librt.strings import BytesWriter

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import DENY_OOM, GLOBAL, INTERNAL, LOGGED
from tidelog_node.commands.request import (
    LOCAL_SPEC,
    LONG_READ_KEY_COUNT,
    NO_SPACE,
    CommandSpec,
    Request,
    TypedRequest,
    append_prefetch_keys,
)
from tidelog_node.keyspace.slots import SlotTable
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import NULL_ARRAY, AppendBatchReply, CommandError, IdRange, Reply
from tidelog_node.state_machine.execution import StepRunner
from tidelog_node.state_machine.log_codec import encode_request, read_requests

# Prefetching for a longer batch is no faster.
_MAX_PREFETCHED_BYTES: Final = 512
_MAX_PREFETCHED_STEP_COUNT: Final = 8


class PrecomputedReply(Request):
    """A request whose reply is known in advance, such as the error for an invalid argument."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(LOCAL_SPEC, 0, [])
        self._reply = reply

    def execute(self, context: Context) -> Reply:
        return self._reply


class WatchBarrier(Request):
    """The read behind WATCH. It returns the version of each key, for a `Transaction` to check."""

    def __init__(self, db: int, keys: list[bytes]) -> None:
        super().__init__(LOCAL_SPEC, db, keys)

    def collect_prefetch_keys(self, keys: list[bytes]) -> None:
        append_prefetch_keys(keys, self.args)

    def execute(self, context: Context) -> Reply:
        return self.read_versions(context)

    def read_versions(self, context: Context) -> list[int]:
        versions: list[int] = []
        for key in self.args:
            context.keyspace.evict_values()
            if context.keyspace.slots.is_sharded:
                context.keyspace.slots.check_keys(self.db, [key])
            versions.append(context.keyspace.get_watch_version(self.db, key))
        return versions


class CommandBatch(TypedRequest):
    """Steps that execute with no other command between them."""

    def __init__(self, encoded_writes: bytes) -> None:
        super().__init__()
        self._encoded_writes = encoded_writes
        # All steps, on the node that built the batch. Other replicas leave it empty and decode
        # each write of a large batch just before executing it, which bounds their memory.
        self.steps: list[Request] = []
        self._prefetched_writes: list[Request] | None = None

    def iterate_steps(self, preemption: Preemption | None = None) -> Iterable[Request]:
        return (
            self.steps
            or self._prefetched_writes
            or read_requests(self.spec.table, self._encoded_writes, 0, preemption)
        )

    def get_argument_count(self) -> int:
        return sum(step.get_argument_count() for step in self.steps)

    def get_keys(self) -> list[bytes]:
        return [key for step in self.iterate_steps() for key in step.get_keys()]

    def collect_prefetch_keys(self, keys: list[bytes]) -> None:
        steps = self.steps
        if not steps and len(self._encoded_writes) <= _MAX_PREFETCHED_BYTES:
            try:
                steps = self._prefetched_writes = list(self.iterate_steps())
            except CommandError:  # Execution makes it the reply, as on replicas that skip this.
                return
        for index in range(min(len(steps), _MAX_PREFETCHED_STEP_COUNT)):
            steps[index].collect_prefetch_keys(keys)

    def check_proposal(self, cluster_version: int) -> None:
        for step in self.iterate_steps():
            if step.is_write:
                step.check_proposal(cluster_version)

    def check_slots(self, slots: SlotTable, preemption: Preemption) -> None:
        """A batch may span slots, so its function calls `find_redirection` instead."""

    def find_redirection(self, context: Context) -> CommandError | None:
        """Return MOVED if a write has a key that this shard does not serve. No step may then run.

        Other replicas do not know the reads, so each read is redirected on its own.
        """
        slots = context.keyspace.slots
        if slots.is_sharded:
            for step in self.iterate_steps(context.preemption):
                for key in _list_written_keys(step):
                    context.preemption.add_work()
                    if not slots.serves_key(key):
                        return slots.find_key_error(step.db, key)
        return None

    def is_denied_for_space(self, context: Context) -> bool:
        """If so, no step may execute: an XACK must not succeed while the XADD before it fails."""
        if context.execution.is_disk_full:
            for step in self.iterate_steps(context.preemption):
                context.preemption.add_work(2)
                if step.spec.has_flag(DENY_OOM):
                    return True
        return False


def _list_written_keys(step: Request) -> list[bytes]:
    try:
        return step.get_keys() if step.is_write and not step.spec.has_flag(GLOBAL) else []
    except CommandError:  # The step fails with this syntax error when it runs.
        return []


class Transaction(CommandBatch):
    """MULTI and EXEC. `watches` holds a database, a key and a version for each watched key."""

    def __init__(self, encoded_writes: bytes, watches: list[tuple[int, bytes, int]]) -> None:
        super().__init__(encoded_writes)
        self.watches = watches

    def may_have_large_reply(self) -> bool:
        return any(step.may_have_large_reply() for step in self.steps)

    def needs_snapshot(self, context: Context) -> bool:
        if self.is_write:
            return False
        is_long = len(self.steps) > LONG_READ_KEY_COUNT
        for step in self.steps:
            may_be_lazy = _may_reply_lazily(step)
            if may_be_lazy or not is_long:
                context.preemption.add_work()
                context.db = step.db
                if step.needs_snapshot(context):
                    is_long = True
                elif may_be_lazy:
                    return False
        return is_long


def _may_reply_lazily(step: Request) -> bool:
    """Whether the reply may hold stream entries, which cannot outlive a long read's snapshot."""
    categories = step.spec.categories
    return "stream" in categories and "fast" not in categories


def parse_transaction(args: Arguments) -> Transaction:
    encoded_writes = args.read_bytes()
    watches: list[tuple[int, bytes, int]] = []
    while args.has_more():
        watches.append((args.read_int(), args.read_bytes(), int(args.read_bytes())))
    return Transaction(encoded_writes, watches)


@command(
    "TRANSACTION writes [db key version ...]",
    "Execute several commands atomically.",
    "transaction",
    LOGGED | INTERNAL,
    parse=parse_transaction,
)
def execute_transaction(context: Context, request: Transaction) -> Reply:
    for db, key, _ in request.watches if context.keyspace.slots.is_sharded else []:
        context.preemption.add_work()
        context.keyspace.slots.check_keys(db, [key])
    redirection = request.find_redirection(context)
    if redirection is not None:
        raise redirection
    if request.watches and context.keyspace.has_any_changed(request.watches):
        return NULL_ARRAY
    if request.is_denied_for_space(context):
        raise CommandError(NO_SPACE)
    runner = StepRunner(context)
    replies: list[Reply] = []
    for step in request.iterate_steps(context.preemption):
        reply = runner.execute_step(step)
        if not context.needs_reply:
            continue
        if isinstance(reply, AppendBatchReply):
            _expand_append_replies(context.preemption, reply, replies)
        else:
            limited_reply = runner.limit_reply(reply)
            for _ in range(step.get_command_count()):
                replies.append(limited_reply)
    return replies


def _expand_append_replies(
    preemption: Preemption, batch_reply: AppendBatchReply, replies: list[Reply]
) -> None:
    """Append one item to `replies` for each XADD that `batch_reply` answers."""
    for part in batch_reply.parts:
        if isinstance(part, IdRange):
            prefix = b"%d-" % part.ms
            for seq in range(part.seq, part.seq + part.count):
                preemption.add_work()
                replies.append(prefix + b"%d" % seq)
        else:
            replies.append(part)


def build_transaction(
    db: int,
    steps: list[Request],
    watches: list[tuple[int, bytes, int]] | None = None,
    preemption: Preemption | None = None,
) -> Transaction:
    """Its reply is a list with an item for each command, or NULL_ARRAY if a watched key changed."""
    encoded_writes = encode_writes(steps, preemption)
    args = [b"transaction", encoded_writes]
    for watched_db, key, version in watches or []:
        args += [b"%d" % watched_db, key, b"%d" % version]
    request = Transaction(encoded_writes, watches or [])
    execute_transaction.bind_request(request, db, args)
    request.steps = steps
    request.is_write = bool(encoded_writes)
    return request


def encode_writes(steps: list[Request], preemption: Preemption | None) -> bytes:
    out = BytesWriter()
    for step in steps:
        if preemption is not None:
            preemption.add_work(1 + len(step.args) // 16)
        if step.is_write:
            encode_request(step, out)
    return out.getvalue()


SPECS: Final[list[CommandSpec]] = [execute_transaction]
