"""Batches that take effect exactly once and in order, however often and wherever they are sent.

A client opens a session and numbers its batches from 1. Every replica caches a batch's replies
until the client confirms them, so any node can answer a retry (Raft dissertation, section 6.3).
"""

import os
from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import INTERNAL, LOGGED
from tidelog_node.commands.request import NO_SPACE, CommandSpec, Request
from tidelog_node.format_constants import MAX_CACHED_BATCHES
from tidelog_node.keyspace.layout import pack_u64
from tidelog_node.keyspace.slots import MOVED_PREFIX
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import MAX_INT, Arguments
from tidelog_node.protocol.replies import OK, CommandError, Reply, Status
from tidelog_node.state_machine.execution import StepRunner
from tidelog_node.state_machine.reply_cache import ReplyCacheWriter, decode_cached_replies
from tidelog_node.state_machine.session_store import SESSION_ID_BYTES, ClientSession, SessionStore
from tidelog_node.state_machine.transaction import CommandBatch, encode_writes

_NO_SESSION: Final = (
    b"NOSESSION the session has ended; this attempt was not executed, but an earlier one may be"
)
_OUT_OF_ORDER: Final = b"OUTOFORDER an earlier batch is missing, so this one was not executed"
_REPLIES_EVICTED: Final = (
    b"UNCERTAIN this batch may have taken effect; its replies are no longer kept"
)
_AFTER_REDIRECTION: Final = (
    b"TRYAGAIN an earlier batch was redirected, so this one was not executed"
)
_SEQUENCE_REUSED: Final = b"ERR this sequence was used for a different batch"


@command(
    "OPENSESSION random", "Open a session, and return its ID.", "transaction", LOGGED | INTERNAL
)
def execute_opensession(context: Context, args: Arguments) -> bytes:
    session_id = args.read_bytes() + pack_u64(context.execution.allocate_id())
    _create_store(context).open(session_id)
    return session_id


@command(
    "CLOSESESSION session", "Delete a session and its replies.", "transaction", LOGGED | INTERNAL
)
def execute_closesession(context: Context, args: Arguments) -> Status:
    store = _create_store(context)
    session = store.find(args.read_bytes())
    if session is not None:
        store.close(session)
    return OK


class IdempotentBatch(CommandBatch):
    """Batch `sequence` of a session, whose client has all replies up to `confirmed_sequence`."""

    def __init__(
        self, encoded_writes: bytes, session_id: bytes, sequence: int, confirmed_sequence: int
    ) -> None:
        super().__init__(encoded_writes)
        self.session_id = session_id
        self.sequence = sequence
        self.confirmed_sequence = confirmed_sequence

    def check_redirection(self, replies: list[Reply]) -> None:
        """Raise the error that every write has in `replies` if the batch was redirected.

        A read does not show that: a retry executes it again, even if the writes are cached. Nor
        does a write's own TRYAGAIN, after which the other steps have run.
        """
        for step, reply in zip(self.steps, replies, strict=True):
            if step.is_write:
                if isinstance(reply, CommandError) and (
                    reply.text.startswith(MOVED_PREFIX) or reply.text == _AFTER_REDIRECTION
                ):
                    raise CommandError(reply.text)
                return


def parse_once(args: Arguments) -> IdempotentBatch:
    return IdempotentBatch(args.read_bytes(), args.read_bytes(), args.read_int(), args.read_int())


@command(
    "ONCE writes session sequence confirmed",
    "Execute several commands atomically, unless they have been executed already.",
    "transaction",
    LOGGED | INTERNAL,
    parse=parse_once,
)
def execute_once(context: Context, batch: IdempotentBatch) -> list[Reply]:
    sequence, confirmed_sequence = batch.sequence, batch.confirmed_sequence
    store = _create_store(context)
    session = store.find(batch.session_id)
    if session is None:
        raise CommandError(_NO_SESSION)
    if sequence > max(session.last_sequence, confirmed_sequence) + 1:
        raise CommandError(_OUT_OF_ORDER)
    if sequence <= session.evicted_sequence:
        raise CommandError(_REPLIES_EVICTED)
    store.evict_replies_through(session, max(confirmed_sequence, sequence - MAX_CACHED_BATCHES))
    cache_key = session.get_batch_key(sequence)
    if sequence <= session.last_sequence:
        replies = _replay_batch(context, batch, cache_key)
    else:
        replies = _execute_batch(context, batch, cache_key, _find_error(context, batch, session))
    session.last_sequence = max(session.last_sequence, sequence)
    session.last_used_ms = context.now_ms
    store.save(session)
    return replies


def _find_error(
    context: Context, batch: IdempotentBatch, session: ClientSession
) -> CommandError | None:
    """Return the reply for every step if the batch must not run. It is cached like any reply."""
    # The slot may have returned since, and this batch must not overtake the redirected one.
    if batch.confirmed_sequence < session.redirected_sequence:
        redirection: CommandError | None = CommandError(_AFTER_REDIRECTION)
    else:
        redirection = batch.find_redirection(context)
    if redirection is not None:
        session.redirected_sequence = batch.sequence
        return redirection
    return CommandError(NO_SPACE) if batch.is_denied_for_space(context) else None


def _execute_batch(
    context: Context, batch: IdempotentBatch, cache_key: bytes, error: CommandError | None
) -> list[Reply]:
    cache_writer = ReplyCacheWriter(context.preemption, context.cluster_version)
    runner = StepRunner(context)
    replies: list[Reply] = []
    needs_reply = context.needs_reply
    # Every replica builds the replies, because every replica caches them.
    context.execution.needs_reply = True
    for step in batch.iterate_steps(context.preemption):
        reply = runner.execute_step(step) if error is None else error
        if step.is_write:
            reply = cache_writer.add_reply(reply)
        if needs_reply:
            replies.append(runner.limit_reply(reply))
    context.execution.needs_reply = needs_reply
    context.records.insert(cache_key, cache_writer.encode())
    return replies


def _replay_batch(context: Context, batch: IdempotentBatch, cache_key: bytes) -> list[Reply]:
    """Answer a retry: return the cached replies of the writes, and execute the reads again."""
    if not context.needs_reply:
        return []
    record = context.records.get(cache_key)
    if record is None:
        raise context.records.build_corruption_error(
            f"the cached replies of batch {batch.sequence} are missing"
        )
    cached_replies = decode_cached_replies(record)
    steps = list(batch.iterate_steps(context.preemption))
    if len(cached_replies) != len([step for step in steps if step.is_write]):
        return [CommandError(_SEQUENCE_REUSED)] * len(steps)
    cached_replies.reverse()
    runner = StepRunner(context)
    return [
        _restore_reply(step, cached_replies.pop()) if step.is_write else runner.execute_step(step)
        for step in steps
    ]


def _restore_reply(step: Request, cached_reply: Reply) -> Reply:
    if isinstance(cached_reply, CommandError):
        return cached_reply
    return step.restore_reply(cached_reply)


def _create_store(context: Context) -> SessionStore:
    return SessionStore(context.records, context.execution, context.timers)


def build_open_session() -> Request:
    # The random half of the ID prevents other users from guessing it, and keeps it unique after an
    # older backup is restored.
    args = [b"opensession", os.urandom(SESSION_ID_BYTES // 2)]
    return execute_opensession.create_request(0, args)


def build_close_session(session_id: bytes) -> Request:
    return execute_closesession.create_request(0, [b"closesession", session_id])


def build_idempotent_batch(
    db: int,
    session_id: bytes,
    sequence: int,
    confirmed_sequence: int,
    steps: list[Request],
    preemption: Preemption | None = None,
) -> IdempotentBatch:
    """Its reply is a list with an item for each step."""
    if not 0 <= confirmed_sequence < sequence <= MAX_INT:
        raise CommandError(b"ERR a batch's sequence must be greater than the confirmed one")
    encoded_writes = encode_writes(steps, preemption)
    batch = IdempotentBatch(encoded_writes, session_id, sequence, confirmed_sequence)
    args = [b"once", encoded_writes, session_id, b"%d" % sequence, b"%d" % confirmed_sequence]
    execute_once.bind_request(batch, db, args)
    batch.steps = steps
    return batch


SPECS: Final[list[CommandSpec]] = [execute_opensession, execute_closesession, execute_once]
