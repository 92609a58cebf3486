"""FUNCTION, which manages libraries of Lua functions, and FCALL, which calls one."""

from typing import Any, Final

import msgspec
from xxhash import xxh3_64_digest

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command, declare_help
from tidelog_node.commands.flags import (
    DENY_OOM,
    GLOBAL,
    LARGE_REPLY,
    LOGGED,
    NO_KEY_ACCESS,
    READ_ACCESS,
    READ_WRITE_ACCESS,
    WRITE,
)
from tidelog_node.commands.request import CommandSpec
from tidelog_node.commands.script_calls import ScriptRequest
from tidelog_node.commands.script_execution import find_script_keys, read_script_keys, run_script
from tidelog_node.commands.scripting import NOT_BUSY, check_flush_mode
from tidelog_node.format_constants import MAX_LIBRARY_FUNCTIONS
from tidelog_node.protocol.arguments import Arguments, format_argument
from tidelog_node.protocol.glob import check_pattern, compile_glob
from tidelog_node.protocol.replies import OK, CommandError, Map, Reply, SetReply, Status
from tidelog_node.scripting.engine import ScriptError
from tidelog_node.scripting.library_store import FunctionInfo, FunctionLibrary
from tidelog_node.scripting.programs import (
    SCRIPT_FLAGS,
    LuaProgram,
    compile_library,
    get_library_key,
    parse_library_name,
)
from tidelog_node.scripting.run import ScriptHost, ScriptRun
from tidelog_node.scripting.sandbox import compute_sha1
from tidelog_node.versions import VERSION_2

# A library's code runs again for every call, so it gets this fraction of a script's work.
_REGISTRATION_WORK_DIVISOR: Final = 50
_MAX_RESTORED_LIBRARIES: Final = 1000
# A dump is this prefix, a MessagePack array of sources, and the XXH3 of both.
_DUMP_PREFIX: Final = b"tidelog-functions-1"
_CHECKSUM_BYTES: Final = 8
_INVALID_DUMP: Final = b"ERR DUMP payload version or checksum are wrong"
_SOURCE_LIST_DECODER: Final = msgspec.msgpack.Decoder(list[bytes])


def parse_fcall(args: Arguments) -> ScriptRequest:
    name = args.read_bytes()
    return ScriptRequest(args, name, read_script_keys(args, b"ERR Bad number of keys provided"))


@command(
    "FCALL function numkeys [key ...] [arg ...]",
    "Call a function of a loaded library atomically.",
    "scripting",
    LOGGED,
    access=READ_WRITE_ACCESS,
    since=VERSION_2,
    keys=find_script_keys,
    parse=parse_fcall,
)
def execute_fcall(context: Context, request: ScriptRequest) -> Reply:
    return _call_function(context, request)


@command(
    "FCALL_RO function numkeys [key ...] [arg ...]",
    "Call a function that has the flag no-writes. It is not logged.",
    "scripting",
    0,
    access=READ_ACCESS,
    since=VERSION_2,
    keys=find_script_keys,
    parse=parse_fcall,
)
def execute_fcall_ro(context: Context, request: ScriptRequest) -> Reply:
    return _call_function(context, request)


def _call_function(context: Context, request: ScriptRequest) -> Reply:
    scripting = context.scripting
    location = scripting.libraries.find_function(request.target)
    if location is None:
        raise CommandError(b"ERR Function not found")
    library_name, digest, flags = location
    program = scripting.engine.find_program(get_library_key(digest))
    if program is None:
        program = _compile_library(context, digest, scripting.libraries.get_source(library_name))
    return run_script(context, request, program, request.target.lower(), flags)


def _compile_library(context: Context, digest: bytes, source: bytes) -> LuaProgram:
    program = compile_library(digest, source, context.preemption)
    context.scripting.engine.add_program(program)
    return program


def _register_functions(context: Context, name: bytes, source: bytes) -> FunctionLibrary:
    """Run the code of library `name`, without storing it."""
    digest, engine = compute_sha1(source), context.scripting.engine
    program = _compile_library(context, digest, source)
    run = ScriptRun(ScriptHost(), [], [], context.preemption)
    try:
        max_work_units = engine.max_work_units // _REGISTRATION_WORK_DIVISOR
        rows: Any = engine.run_program(program, b"", run, max_work_units)
    except ScriptError as error:
        raise CommandError(b"ERR Error registering functions: " + error.text) from None
    if not rows:
        raise CommandError(b"ERR No functions registered")
    if len(rows) > MAX_LIBRARY_FUNCTIONS:
        raise CommandError(b"ERR a library can have at most %d functions" % MAX_LIBRARY_FUNCTIONS)
    context.keyspace.copy_budget.charge(run.reply_bytes)
    functions: list[FunctionInfo] = [
        (function_name, description, [flag for flag in SCRIPT_FLAGS if flag in flags])
        for function_name, description, flags in rows
    ]
    return FunctionLibrary(name, digest, source, functions)


def _load_libraries(context: Context, sources: list[bytes], policy: bytes) -> None:
    """Load all of `sources` or none. `policy` is one of FUNCTION RESTORE's."""
    store = context.scripting.libraries
    libraries: dict[bytes, FunctionLibrary] = {}
    for source in sources:
        name = parse_library_name(source)
        is_conflict = policy == b"APPEND" and bool(store.get_functions(name))
        # A cluster client repeats the command for each shard, and they share their libraries.
        if is_conflict and context.keyspace.slots.is_sharded:
            is_conflict = store.get_source(name) != source
        if name in libraries or is_conflict:
            raise CommandError(b"ERR Library '%b' already exists" % name)
        libraries[name] = _register_functions(context, name, source)
    function_names: set[bytes] = set()
    for library in libraries.values():
        for name, _, _ in library.functions:
            location = None if policy == b"FLUSH" else store.find_function(name)
            if name.lower() in function_names or (location and location[0] not in libraries):
                raise CommandError(b"ERR Function %b already exists" % name)
            function_names.add(name.lower())
    if policy == b"FLUSH":
        store.flush()
    for name in libraries:
        store.delete_library(name)
    for library in libraries.values():
        store.add_library(library)


@command(
    "FUNCTION LOAD [REPLACE] code",
    "Store a library on every node, and return its name.",
    "scripting",
    WRITE | DENY_OOM | GLOBAL,
    access=NO_KEY_ACCESS,
    since=VERSION_2,
)
def execute_function_load(context: Context, args: Arguments) -> bytes:
    policy = b"APPEND"
    while args.count_remaining() > 1:
        if not args.accept_option(b"REPLACE"):
            raise CommandError(b"ERR Unknown option given: " + format_argument(args.peek()))
        policy = b"REPLACE"
    source = args.read_bytes()
    _load_libraries(context, [source], policy)
    return parse_library_name(source)


@command(
    "FUNCTION DELETE library",
    "Delete a library and its functions.",
    "scripting",
    WRITE | GLOBAL,
    access=NO_KEY_ACCESS,
    since=VERSION_2,
)
def execute_function_delete(context: Context, args: Arguments) -> Status:
    was_deleted = context.scripting.libraries.delete_library(args.read_bytes())
    # A cluster client repeats the command for each shard.
    if not (was_deleted or context.keyspace.slots.is_sharded):
        raise CommandError(b"ERR Library not found")
    return OK


@command(
    "FUNCTION FLUSH [ASYNC|SYNC]",
    "Delete all libraries.",
    "scripting",
    WRITE | GLOBAL,
    access=NO_KEY_ACCESS,
    since=VERSION_2,
)
def execute_function_flush(context: Context, args: Arguments) -> Status:
    check_flush_mode(args, b"ERR FUNCTION FLUSH only supports SYNC|ASYNC option")
    context.scripting.libraries.flush()
    return OK


@command(
    "FUNCTION LIST [LIBRARYNAME pattern] [WITHCODE]",
    "Describe the libraries and their functions.",
    "scripting",
    LARGE_REPLY,
    since=VERSION_2,
)
def execute_function_list(context: Context, args: Arguments) -> list[Reply]:
    pattern: bytes | None = None
    with_code = False
    while args.has_more():
        if not with_code and args.accept_option(b"WITHCODE"):
            with_code = True
        elif pattern is None and args.accept_option(b"LIBRARYNAME"):
            if not args.has_more():
                raise CommandError(b"ERR library name argument was not given")
            pattern = check_pattern(args.read_bytes())
        else:
            raise CommandError(b"ERR Unknown argument " + format_argument(args.peek()))
    glob = compile_glob(b"*" if pattern is None else pattern.lower())
    store = context.scripting.libraries
    libraries: list[Reply] = []
    for name in store.iterate_library_names():
        if glob.matches(name.lower(), context.preemption):
            functions = [_describe_function(context, info) for info in store.get_functions(name)]
            items: list[Reply] = [b"library_name", name, b"engine", b"LUA", b"functions", functions]
            if with_code:
                items += [b"library_code", _read_source(context, name)]
            libraries.append(Map(items))
    return libraries


def _describe_function(context: Context, function: FunctionInfo) -> Map:
    name, description, flags = function
    context.reply_limit.charge_read(len(name) + len(description or b""))
    flag_replies: list[Reply] = [Status(flag) for flag in flags]
    return Map([b"name", name, b"description", description, b"flags", SetReply(flag_replies)])


def _read_source(context: Context, library_name: bytes) -> bytes:
    source = context.scripting.libraries.get_source(library_name)
    context.reply_limit.charge_read(len(source))
    return source


@command(
    "FUNCTION DUMP",
    "Serialize all libraries for FUNCTION RESTORE. The format is not Redis's.",
    "scripting",
    LARGE_REPLY,
    since=VERSION_2,
)
def execute_function_dump(context: Context, args: Arguments) -> bytes:
    names = context.scripting.libraries.iterate_library_names()
    return encode_dump([_read_source(context, name) for name in names])


def encode_dump(sources: list[bytes]) -> bytes:
    payload = _DUMP_PREFIX + msgspec.msgpack.encode(sources)
    return payload + xxh3_64_digest(payload)


@command(
    "FUNCTION RESTORE dump [FLUSH|APPEND|REPLACE]",
    "Load the libraries of a FUNCTION DUMP.",
    "scripting",
    WRITE | DENY_OOM | GLOBAL,
    access=NO_KEY_ACCESS,
    since=VERSION_2,
)
def execute_function_restore(context: Context, args: Arguments) -> Status:
    dump = args.read_bytes()
    policy = args.read_keyword() if args.has_more() else b"APPEND"
    args.require_end()
    if policy not in (b"FLUSH", b"APPEND", b"REPLACE"):
        raise CommandError(
            b"ERR Wrong restore policy given, value should be either FLUSH, APPEND or REPLACE."
        )
    payload, checksum = dump[:-_CHECKSUM_BYTES], dump[-_CHECKSUM_BYTES:]
    if not payload.startswith(_DUMP_PREFIX) or xxh3_64_digest(payload) != checksum:
        raise CommandError(_INVALID_DUMP)
    try:
        sources = _SOURCE_LIST_DECODER.decode(payload[len(_DUMP_PREFIX) :])
    except msgspec.DecodeError:
        raise CommandError(_INVALID_DUMP) from None
    if len(sources) > _MAX_RESTORED_LIBRARIES:
        raise CommandError(b"ERR a dump can have at most %d libraries" % _MAX_RESTORED_LIBRARIES)
    _load_libraries(context, sources, policy)
    return OK


@command("FUNCTION STATS", "Count the libraries and functions.", "scripting", 0, since=VERSION_2)
def execute_function_stats(context: Context, args: Arguments) -> Map:
    store = context.scripting.libraries
    counts = [len(store.get_functions(name)) for name in store.iterate_library_names()]
    engine = Map([b"libraries_count", len(counts), b"functions_count", sum(counts)])
    return Map([b"running_script", None, b"engines", Map([b"LUA", engine])])


@command("FUNCTION KILL", "The same as SCRIPT KILL.", "scripting", 0, since=VERSION_2)
def execute_function_kill(context: Context, args: Arguments) -> Status:
    raise CommandError(NOT_BUSY)


SPECS: Final[list[CommandSpec]] = [
    execute_fcall,
    execute_fcall_ro,
    execute_function_load,
    execute_function_delete,
    execute_function_flush,
    execute_function_list,
    execute_function_dump,
    execute_function_restore,
    execute_function_stats,
    execute_function_kill,
    declare_help("FUNCTION", "scripting"),
]
