"""Runs a compiled script or function as a command. EVAL and FCALL share this."""

from typing import Final

from tidelog_node.acl.accounts import load_account
from tidelog_node.acl.user import User
from tidelog_node.commands.context import Context
from tidelog_node.commands.lock_scripts import is_lock_script
from tidelog_node.commands.request import NO_SPACE
from tidelog_node.commands.script_calls import CommandCaller, ScriptRequest, repeat_write_calls
from tidelog_node.format_constants import MAX_SCRIPT_WRITTEN_BYTES
from tidelog_node.keyspace.layout import USERS
from tidelog_node.protocol.arguments import NOT_AN_INTEGER, Arguments
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.scripting.effects import MAX_RECORDED_WRITTEN_BYTES, ScriptEffect
from tidelog_node.scripting.engine import ScriptError
from tidelog_node.scripting.programs import ALLOW_OOM, NO_WRITES, LuaProgram
from tidelog_node.scripting.run import ScriptRun

_MAX_CACHED_USERS: Final = 64
_ENTRY_IS_FULL: Final = (
    b"TRYAGAIN the scripts just before this one wrote more than %d bytes; it was not executed"
    % MAX_SCRIPT_WRITTEN_BYTES
)


def read_script_keys(args: Arguments, count_error: bytes = NOT_AN_INTEGER) -> list[bytes]:
    key_count = args.read_int(count_error)
    if key_count > args.count_remaining():
        raise CommandError(b"ERR Number of keys can't be greater than number of args")
    if key_count < 0:
        raise CommandError(b"ERR Number of keys can't be negative")
    return args.read_list(key_count)


def find_script_keys(args: list[bytes]) -> list[bytes]:
    return read_script_keys(Arguments(args, 2))


def run_script(
    context: Context,
    request: ScriptRequest,
    program: LuaProgram,
    function_name: bytes | None,
    flags: list[bytes] | None,
) -> Reply:
    """A script that fails keeps the writes that it made, so its error may follow a change."""
    execution, scripting = context.execution, context.scripting
    _check_flags(context, request, flags)
    if (
        request.is_write
        and scripting.add_written_bytes(execution.index, 0) > MAX_SCRIPT_WRITTEN_BYTES
    ):
        raise CommandError(_ENTRY_IS_FULL)
    # A lock script touches only its key, so EVALSHA's own permission has always sufficed for it.
    user = None if is_lock_script(program.key) else _load_user(context, request.user_name)
    script_index = scripting.allocate_script_index(execution.index) if request.is_write else -1
    if request.is_write and not execution.needs_reply:
        effect = scripting.effects.find_effect(execution.index, script_index)
        if effect is not None:
            _repeat_effect(context, request, effect)
            return None
    caller = CommandCaller(context, request, flags, user)
    if scripting.effects.should_record(execution.index, script_index):
        caller.write_calls = []
    run = ScriptRun(caller, request.keys, request.script_args, context.preemption)
    needs_reply, in_transaction = execution.needs_reply, context.in_transaction
    reply_counts = context.reply_limit.get_counts()
    execution.needs_reply = context.in_transaction = True
    execution.set_script_index(script_index)
    try:
        engine = scripting.engine
        reply = engine.run_program(program, function_name, run, engine.max_work_units)
    except ScriptError as error:
        raise error.to_reply(program.key if function_name is None else request.target) from None
    finally:
        execution.needs_reply, context.in_transaction = needs_reply, in_transaction
        execution.set_script_index(-1)
        context.reply_limit.restore_counts(reply_counts)
        entry_bytes = scripting.add_written_bytes(execution.index, caller.written_bytes)
        if caller.write_calls is not None and entry_bytes <= MAX_RECORDED_WRITTEN_BYTES:
            scripting.effects.add_effect(
                (caller.written_bytes, run.reply_bytes, caller.write_calls)
            )
    if request.is_write:
        context.reply_limit.charge_write(run.reply_bytes)
    else:
        context.reply_limit.charge_read(run.reply_bytes)
    return reply


def _repeat_effect(context: Context, request: ScriptRequest, effect: ScriptEffect) -> None:
    """Change the state, and the counts that limit later commands, as running the script would."""
    written_bytes, reply_bytes, write_calls = effect
    in_transaction, context.in_transaction = context.in_transaction, True
    reply_counts = context.reply_limit.get_counts()
    repeat_write_calls(context, request.spec.table, write_calls)
    context.in_transaction = in_transaction
    context.reply_limit.restore_counts(reply_counts)
    context.scripting.add_written_bytes(context.execution.index, written_bytes)
    context.reply_limit.charge_write(reply_bytes)


def _check_flags(context: Context, request: ScriptRequest, flags: list[bytes] | None) -> None:
    if flags is None or NO_WRITES in flags:
        return
    if not request.is_write:
        raise CommandError(b"ERR Can not execute a script with write flag using *_ro command.")
    if context.execution.is_disk_full and ALLOW_OOM not in flags:
        raise CommandError(NO_SPACE)


def _load_user(context: Context, name: bytes | None) -> User | None:
    """Return the user as of this position in the log, which is the same on every replica."""
    if name is None:
        return None
    cache_key = name + b"\0" + (context.records.get(USERS + name) or b"")
    user = context.script_users.get(cache_key)
    if user is None:
        account = load_account(context, name)
        if account is None:
            raise CommandError(b"NOPERM the script's user has been deleted")
        if len(context.script_users) == _MAX_CACHED_USERS:
            context.script_users.clear()
        user = context.script_users[cache_key] = User(account)
    return user
