"""COMMAND and the HELP subcommands, all generated from the command table."""

from typing import Final

from tidelog_node.commands.declaration import declare_local
from tidelog_node.commands.flags import DENY_OOM
from tidelog_node.commands.request import NO_KEYS, CommandSpec
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.time_slices import SlicedCommand, create_sliced_handler
from tidelog_node.protocol.arguments import SYNTAX_ERROR
from tidelog_node.protocol.glob import Glob, check_pattern
from tidelog_node.protocol.replies import CommandError, Map, Reply, SetReply, Status
from tidelog_node.state_machine.command_table import SPECS, find_spec_by_name

_FLAGS_BY_CATEGORY: Final = {
    "read": "readonly",
    "admin": "admin",
    "pubsub": "pubsub",
    "blocking": "blocking",
    "fast": "fast",
}
_GROUPS: Final = ("stream", "string", "pubsub", "connection", "scripting")
_NO_KEY_ARGUMENTS: Final = b"ERR The command has no key arguments"
_RENAMED_GROUPS: Final = {"keyspace": "generic", "transaction": "transactions"}
# Redis also reports a shard channel as a key, and a fixed key that precedes a counted list.
_ROUTING_KEY_RANGES: Final = {
    **dict.fromkeys(["spublish", "zdiffstore", "zinterstore", "zunionstore"], (1, 1, 1)),
    **dict.fromkeys(["ssubscribe", "sunsubscribe"], (1, -1, 1)),
}


def _index_specs() -> tuple[dict[bytes, CommandSpec], dict[str, list[CommandSpec]]]:
    """Return all specs by name, with one added for each container, and the subcommands."""
    specs = {spec.name.encode(): spec for spec in SPECS if not spec.is_internal}
    subcommands: dict[str, list[CommandSpec]] = {}
    for spec in list(specs.values()):
        container, separator, _ = spec.name.partition("|")
        if separator:
            subcommands.setdefault(container, []).append(spec)
            summary = f"See {container.upper()} HELP for its subcommands."
            container_spec = declare_local(container.upper(), summary, arity=-2)
            specs.setdefault(container.encode(), container_spec)
    return specs, subcommands


_SPECS_BY_NAME, _SUBCOMMANDS = _index_specs()
_TOP_LEVEL_SPECS: Final = [spec for spec in _SPECS_BY_NAME.values() if "|" not in spec.name]


def _build_status_set(names: list[str]) -> SetReply:
    return SetReply([Status(name.encode()) for name in names])


def _describe_command(spec: CommandSpec) -> Reply:
    flags = ["write"] * ("write" in spec.categories) + ["denyoom"] * spec.has_flag(DENY_OOM)
    flags += [flag for category, flag in _FLAGS_BY_CATEGORY.items() if category in spec.categories]
    flags += ["movablekeys"] * (spec.find_keys is not None)
    subcommands = [_describe_command(subcommand) for subcommand in _SUBCOMMANDS.get(spec.name, [])]
    return [
        spec.name.encode(),
        spec.arity,
        _build_status_set(flags),
        *_ROUTING_KEY_RANGES.get(spec.name, spec.keys),
        _build_status_set(["@" + category for category in spec.categories]),
        SetReply([]),
        SetReply([_build_key_spec(spec)] if spec.keys[0] else []),
        subcommands or SetReply([]),
    ]


def _build_key_spec(spec: CommandSpec) -> Map:
    first, last, step = spec.keys
    span = Map([b"lastkey", last - first if last > 0 else last, b"keystep", step, b"limit", 0])
    return Map(
        [
            b"flags",
            _build_status_set(["RW", "update"] if spec.is_logged else ["RO", "access"]),
            b"begin_search",
            Map([b"type", b"index", b"spec", Map([b"index", first])]),
            b"find_keys",
            Map([b"type", b"range", b"spec", span]),
        ]
    )


def _build_docs(specs: list[CommandSpec]) -> Map:
    items: list[Reply] = []
    for spec in specs:
        subcommands = _SUBCOMMANDS.get(spec.name, [])
        category = (subcommands[0] if subcommands else spec).categories[0]
        group = category if category in _GROUPS else _RENAMED_GROUPS.get(category, "server")
        fields: list[Reply] = [b"summary", spec.summary.encode(), b"group", group.encode()]
        # redis-cli shows this as its hint.
        if usage := " ".join(spec.syntax.split()[spec.name_length :]).encode():
            fields += [b"arguments", [Map([b"name", usage, b"type", b"string"])]]
        if subcommands:
            fields += [b"subcommands", _build_docs(subcommands)]
        items += [spec.name.encode(), Map(fields)]
    return Map(items)


def _execute_command_count(connection: Connection, args: list[bytes]) -> Reply:
    return len(_TOP_LEVEL_SPECS)


def _execute_command_info(connection: Connection, args: list[bytes]) -> SlicedCommand:
    descriptions: dict[CommandSpec | None, Reply] = {None: None}
    replies: list[Reply] = []
    for spec in (
        (_SPECS_BY_NAME.get(name.lower()) for name in args[2:]) if args[2:] else _TOP_LEVEL_SPECS
    ):
        if spec is not None and spec not in descriptions:
            descriptions[spec] = _describe_command(spec)
        replies.append(descriptions[spec])
        yield
    return replies


def _execute_command_docs(connection: Connection, args: list[bytes]) -> SlicedCommand:
    specs: dict[CommandSpec, None] = {}
    for name in args[2:]:
        if (spec := _SPECS_BY_NAME.get(name.lower())) is not None:
            specs[spec] = None
        yield
    return _build_docs(list(specs) if len(args) > 2 else _TOP_LEVEL_SPECS)


def _execute_command_list(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) == 2:
        return list(_SPECS_BY_NAME)
    filter_kind = [name.lower() for name in args[2:4]] if len(args) == 5 else []
    if filter_kind == [b"filterby", b"module"]:
        return []
    if filter_kind == [b"filterby", b"aclcat"]:
        category = args[4].lower().decode(errors="replace")
        return [name for name, spec in _SPECS_BY_NAME.items() if category in spec.categories]
    if filter_kind == [b"filterby", b"pattern"]:
        return list(filter(Glob(check_pattern(args[4]), ignore_case=True).matches, _SPECS_BY_NAME))
    raise CommandError(SYNTAX_ERROR)


def _execute_command_getkeys(connection: Connection, args: list[bytes]) -> Reply:
    command_args = args[2:]
    try:
        spec = find_spec_by_name(command_args)
    except CommandError:
        is_container = command_args[0].lower().decode(errors="replace") in _SUBCOMMANDS
        if is_container and len(command_args) == 1:
            raise CommandError(_NO_KEY_ARGUMENTS) from None
        raise CommandError(b"ERR Invalid command specified") from None
    if spec.keys == NO_KEYS and spec.find_keys is None:
        raise CommandError(_NO_KEY_ARGUMENTS)
    if not spec.accepts_argument_count(len(command_args)):
        raise CommandError(b"ERR Invalid number of arguments specified for command")
    try:
        return spec.get_keys(command_args)
    except CommandError:
        # As in Redis, a script may have no keys, so an invalid key count is not an error.
        if "scripting" in spec.categories:
            return []
        raise CommandError(b"ERR Invalid arguments specified for command") from None


def format_help(container: str, subcommands: list[CommandSpec]) -> Reply:
    lines = [f"{container.upper()} <subcommand> [<arg> ...]. Subcommands are:"]
    for spec in subcommands:
        lines += [spec.syntax.partition(" ")[2], "    " + spec.summary]
    return [Status(line.encode()) for line in lines]


def _execute_help(connection: Connection, args: list[bytes]) -> Reply:
    container = args[0].lower().decode()
    return format_help(container, _SUBCOMMANDS[container])


HANDLERS: Final = {
    "command": create_sliced_handler(_execute_command_info),
    "command|count": Handler(_execute_command_count),
    "command|info": create_sliced_handler(_execute_command_info),
    "command|docs": create_sliced_handler(_execute_command_docs),
    "command|getkeys": Handler(_execute_command_getkeys),
    "command|list": Handler(_execute_command_list),
} | {
    spec.name: Handler(_execute_help)
    for spec in SPECS
    if spec.name.endswith("|help") and spec.is_local()
}
