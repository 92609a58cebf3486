"""EVAL and its variants, and SCRIPT."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    LOGGED,
    NO_KEY_ACCESS,
    READ_ACCESS,
    READ_WRITE_ACCESS,
)
from tidelog_node.commands.lock_scripts import (
    build_lock_source,
    is_lock_script,
    run_version_1_lock_script,
)
from tidelog_node.commands.request import CommandSpec, TypedRequest
from tidelog_node.commands.script_calls import ScriptRequest
from tidelog_node.commands.script_execution import find_script_keys, read_script_keys, run_script
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import OK, CommandError, Reply, Status
from tidelog_node.scripting.programs import LuaProgram, compile_eval_script
from tidelog_node.scripting.sandbox import compute_sha1
from tidelog_node.versions import VERSION_1, VERSION_2

NOT_BUSY: Final = b"NOTBUSY No scripts in execution right now."

_SHA1_HEX_BYTES: Final = 40
_NO_SCRIPT: Final = b"NOSCRIPT No matching script. Please use EVAL."
_NO_LUA: Final = b"ERR Tidelog has no Lua interpreter, and runs only redis-py's three lock scripts"


class EvalRequest(ScriptRequest):
    """EVAL, or EVALSHA if `has_source` is False."""

    def __init__(self, args: Arguments, target: bytes, has_source: bool) -> None:
        super().__init__(args, target, read_script_keys(args))
        self.has_source = has_source
        self.digest = compute_sha1(target) if has_source else target.lower()

    def check_proposal(self, cluster_version: int) -> None:
        """A node of version 1 stops if it cannot parse a logged script."""
        if cluster_version > VERSION_1:
            return
        if not is_lock_script(self.digest):
            raise CommandError(_NO_LUA if self.has_source else _NO_SCRIPT)
        if not self.keys:
            raise CommandError(b"ERR a lock script needs the lock's key")


def parse_eval(args: Arguments) -> EvalRequest:
    return EvalRequest(args, args.read_bytes(), True)


def parse_evalsha(args: Arguments) -> EvalRequest:
    digest = args.read_bytes()
    if len(digest) != _SHA1_HEX_BYTES:
        raise CommandError(_NO_SCRIPT)
    return EvalRequest(args, digest, False)


@command(
    "EVAL script numkeys [key ...] [arg ...]",
    "Run a Lua script atomically, and cache it for EVALSHA.",
    "scripting",
    LOGGED,
    access=READ_WRITE_ACCESS,
    keys=find_script_keys,
    parse=parse_eval,
)
def execute_eval(context: Context, request: EvalRequest) -> Reply:
    return _evaluate_script(context, request)


@command(
    "EVALSHA sha1 numkeys [key ...] [arg ...]",
    "Run the cached script that has this SHA-1.",
    "scripting",
    LOGGED,
    access=READ_WRITE_ACCESS,
    keys=find_script_keys,
    parse=parse_evalsha,
)
def execute_evalsha(context: Context, request: EvalRequest) -> Reply:
    return _evaluate_script(context, request)


@command(
    "EVAL_RO script numkeys [key ...] [arg ...]",
    "Run a script that does not write. It is not logged.",
    "scripting",
    0,
    access=READ_ACCESS,
    since=VERSION_2,
    keys=find_script_keys,
    parse=parse_eval,
)
def execute_eval_ro(context: Context, request: EvalRequest) -> Reply:
    return _evaluate_script(context, request)


@command(
    "EVALSHA_RO sha1 numkeys [key ...] [arg ...]",
    "Run a cached script that does not write. It is not logged.",
    "scripting",
    0,
    access=READ_ACCESS,
    since=VERSION_2,
    keys=find_script_keys,
    parse=parse_evalsha,
)
def execute_evalsha_ro(context: Context, request: EvalRequest) -> Reply:
    return _evaluate_script(context, request)


def _evaluate_script(context: Context, request: EvalRequest) -> Reply:
    digest, scripts = request.digest, context.scripting.scripts
    if request.is_write and context.cluster_version == VERSION_1:
        request.check_proposal(VERSION_1)
        return run_version_1_lock_script(context, digest, request.keys, request.script_args)
    # The engine's cache is local to this node, so only a read may rely on it alone.
    is_stored = request.is_write and not is_lock_script(digest)
    if is_stored and not request.has_source:
        if not scripts.contains(digest):
            raise CommandError(_NO_SCRIPT)
        scripts.record_use(digest)
    program = _get_program(context, digest, request.target if request.has_source else None)
    if is_stored and request.has_source:
        scripts.add_script(digest, request.target, is_permanent=False)
    return run_script(context, request, program, None, program.flags)


def _get_program(context: Context, digest: bytes, source: bytes | None) -> LuaProgram:
    scripting = context.scripting
    program = scripting.engine.find_program(digest)
    if program is None:
        if is_lock_script(digest):
            source = build_lock_source(digest)
        elif source is None:
            source = scripting.scripts.get_source(digest)
        if source is None:
            raise CommandError(_NO_SCRIPT)
        program = compile_eval_script(digest, source, context.preemption)
        scripting.engine.add_program(program)
    return program


class ScriptLoadRequest(TypedRequest):
    """SCRIPT LOAD."""

    def __init__(self, source: bytes) -> None:
        super().__init__()
        self.source = source
        self.digest = compute_sha1(source)
        self.changes_nothing = is_lock_script(self.digest)
        # Many clients load their scripts on every connection.
        self.may_be_no_op = True

    def is_no_op(self, context: Context) -> bool:
        return context.scripting.scripts.is_permanent(self.digest)

    def execute_no_op(self, context: Context) -> Reply:
        return self.digest

    def check_proposal(self, cluster_version: int) -> None:
        if cluster_version == VERSION_1:
            raise CommandError(_NO_LUA)


def parse_script_load(args: Arguments) -> ScriptLoadRequest:
    return ScriptLoadRequest(args.read_bytes())


@command(
    "SCRIPT LOAD script",
    "Store a script on every node until SCRIPT FLUSH, and return its SHA-1.",
    "scripting",
    LOGGED,
    access=NO_KEY_ACCESS,
    parse=parse_script_load,
)
def execute_script_load(context: Context, request: ScriptLoadRequest) -> bytes:
    if request.is_write:
        request.check_proposal(context.cluster_version)
        _get_program(context, request.digest, request.source)
        # While a disk is nearly full, the script goes in EVAL's cache, which is bounded.
        is_permanent = not context.execution.is_disk_full
        context.scripting.scripts.add_script(request.digest, request.source, is_permanent)
    return request.digest


@command("SCRIPT EXISTS sha1 [sha1 ...]", "Report which scripts are cached.", "scripting", 0)
def execute_script_exists(context: Context, args: Arguments) -> list[int]:
    results: list[int] = []
    while args.has_more():
        digest = args.read_bytes()[: _SHA1_HEX_BYTES + 1].lower()
        results.append(int(is_lock_script(digest) or context.scripting.scripts.contains(digest)))
    return results


def check_flush_mode(args: Arguments, error: bytes) -> None:
    """Accept either mode. Space is always freed in the background."""
    if not args.accept_option(b"SYNC"):
        args.accept_option(b"ASYNC")
    if args.has_more():
        raise CommandError(error)


def parse_script_flush(args: Arguments) -> TypedRequest:
    check_flush_mode(args, b"ERR SCRIPT FLUSH only support SYNC|ASYNC option")
    return TypedRequest()


@command(
    "SCRIPT FLUSH [ASYNC|SYNC]",
    "Delete all cached scripts.",
    "scripting",
    LOGGED,
    access=NO_KEY_ACCESS,
    since=VERSION_2,
    parse=parse_script_flush,
)
def execute_script_flush(context: Context, request: TypedRequest) -> Status:
    context.scripting.scripts.flush()
    context.scripting.engine.clear_programs()
    return OK


@command(
    "SCRIPT KILL",
    "Report that no script is running. A script that runs too long is stopped by its limits.",
    "scripting",
    0,
    since=VERSION_2,
)
def execute_script_kill(context: Context, args: Arguments) -> Status:
    raise CommandError(NOT_BUSY)


SPECS: Final[list[CommandSpec]] = [
    execute_eval,
    execute_evalsha,
    execute_eval_ro,
    execute_evalsha_ro,
    execute_script_load,
    execute_script_exists,
    execute_script_flush,
    execute_script_kill,
    declare_help("SCRIPT", "scripting"),
]
