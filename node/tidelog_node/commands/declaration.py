"""Declares commands. To add one, write its function and list it in its module's `SPECS`:

    @command("STRLEN key", "Return the length of a string.", "string", READ | FAST, since=VERSION_2)
    def execute_strlen(context: Context, args: Arguments) -> int:
        value = context.keyspace.get_typed(context.db, args.read_bytes(), StringValue)
        return 0 if value is None else value.size

The declaration drives dispatch, the arity check, ACL checks, COMMAND and the reference page. The
summary is an argument because mypyc discards docstrings.
"""

import re
from collections.abc import Callable
from typing import Any, Final, TypeVar, overload

from tidelog_node.commands.context import Context
from tidelog_node.commands.flags import (
    ADMIN,
    BLOCKING,
    DANGEROUS,
    FAST,
    INTERNAL,
    LOGGED,
    NO_KEY_ACCESS,
    READ,
    WRITE,
)
from tidelog_node.commands.request import (
    NO_KEYS,
    CommandSpec,
    KeyRange,
    Request,
)
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import Reply
from tidelog_node.versions import VERSION_1

_RequestT = TypeVar("_RequestT", bound=Request)

_INNERMOST_OPTIONAL_GROUP: Final = re.compile(r"\[[^\[\]]*\]")
_SUBCOMMAND: Final = re.compile(r"\S+ [A-Z][A-Z-]*( |$)")
_KEY_PLACEHOLDER: Final = re.compile(r"\b[a-z-]*key\b")


@overload
def command(
    syntax: str,
    summary: str,
    category: str,
    flags: int,
    *,
    access: int | Callable[[list[bytes]], int] | None = None,
    since: int = VERSION_1,
    arity: int | None = None,
    keys: KeyRange | Callable[[list[bytes]], list[bytes]] | None = None,
    is_subcommand: bool | None = None,
) -> Callable[[Callable[[Context, Arguments], Reply]], CommandSpec]: ...


@overload
def command(
    syntax: str,
    summary: str,
    category: str,
    flags: int,
    *,
    parse: Callable[[Arguments], _RequestT],
    access: int | Callable[[list[bytes]], int] | None = None,
    since: int = VERSION_1,
    arity: int | None = None,
    keys: KeyRange | Callable[[list[bytes]], list[bytes]] | None = None,
    is_subcommand: bool | None = None,
) -> Callable[[Callable[[Context, _RequestT], Reply]], CommandSpec]: ...


def command(
    syntax: str,
    summary: str,
    category: str,
    flags: int,
    *,
    parse: Callable[[Arguments], Request] | None = None,
    access: int | Callable[[list[bytes]], int] | None = None,
    since: int = VERSION_1,
    arity: int | None = None,
    keys: KeyRange | Callable[[list[bytes]], list[bytes]] | None = None,
    is_subcommand: bool | None = None,
) -> Callable[[Callable[[Context, Any], Reply]], CommandSpec]:
    """Return a decorator that turns a function into the `CommandSpec` of a command.

    `category` is the ACL category that names the command's group, or "". The other categories
    follow from `flags`.

    `parse` returns a `TypedRequest`, which the function then receives instead of `Arguments`. A
    parser runs before a write is proposed, and again on every replica, so it must be deterministic.

    `access` is the permission that a user needs on each key, or a function that derives it from
    the arguments. It is mandatory for a logged command: were write access the default, a command
    such as LPOP would reveal data to a write-only user.

    `arity`, `keys` and `is_subcommand` are derived from `syntax` unless given. `keys` is a range of
    indexes, or a function that extracts the keys from the arguments.
    """
    spec = declare_local(
        syntax, summary, category, flags, arity=arity, keys=keys, is_subcommand=is_subcommand
    )
    spec.since = since
    spec.parse = parse
    if access is not None:
        spec.access = access
    elif spec.is_logged and not spec.is_internal:
        raise ValueError(f"logged command {spec.name!r} must declare its key access")
    if access == NO_KEY_ACCESS and (spec.keys != NO_KEYS or spec.find_keys is not None):
        raise ValueError(f"command {spec.name!r} has keys, but declares NO_KEY_ACCESS")

    def attach_function(function: Callable[[Context, Any], Reply]) -> CommandSpec:
        spec.function = function
        return spec

    return attach_function


def declare_local(
    syntax: str,
    summary: str,
    category: str = "",
    flags: int = 0,
    *,
    arity: int | None = None,
    keys: KeyRange | Callable[[list[bytes]], list[bytes]] | None = None,
    is_subcommand: bool | None = None,
) -> CommandSpec:
    """Declare a command that a front end executes itself. The parameters are those of `command`."""
    if keys is None:
        keys = NO_KEYS if flags & INTERNAL else _derive_key_range(syntax)
    if is_subcommand is None:
        is_subcommand = _SUBCOMMAND.match(syntax) is not None
    spec = CommandSpec(
        syntax,
        summary,
        arity=_derive_arity(syntax) if arity is None else arity,
        categories=_derive_categories(category, flags),
        flags=flags | LOGGED if flags & WRITE else flags,
        subcommand=is_subcommand,
    )
    if callable(keys):
        spec.find_keys = keys
    else:
        spec.keys = keys
    return spec


def declare_help(container: str, category: str = "") -> CommandSpec:
    """Declare the HELP subcommand of `container`. Its reply is generated from the table."""
    return declare_local(f"{container} HELP", "List the subcommands.", category)


def _derive_categories(category: str, flags: int) -> str:
    if flags & INTERNAL:
        return category
    names = [
        category,
        "read" if flags & READ else "",
        "write" if flags & WRITE else "",
        "admin" if flags & ADMIN else "",
        "fast" if flags & FAST else "slow",
        "blocking" if flags & BLOCKING else "",
        "dangerous" if flags & (ADMIN | DANGEROUS) else "",
    ]
    return " ".join(names)


def _derive_arity(syntax: str) -> int:
    required = syntax
    while "[" in required:
        required = _INNERMOST_OPTIONAL_GROUP.sub("", required)
    if "(" in required:
        raise ValueError(f"the syntax {syntax!r} has alternatives, so declare its arity")
    required_count = len(required.split())
    return required_count if required == syntax else -required_count


def _derive_key_range(syntax: str) -> KeyRange:
    """Locate the placeholders that end in "key": consecutive ones, or a final `key [key ...]`."""
    prefix = re.split(r"[\[(]", syntax)[0]
    suffix = syntax[len(prefix) :]
    tokens = prefix.split()
    indexes = [index for index, token in enumerate(tokens) if token.endswith("key")]
    if len(indexes) == 1 and suffix == "[key ...]" and "numkeys" not in tokens:
        return (indexes[0], -1, 1)
    if _KEY_PLACEHOLDER.search(suffix) or (indexes and indexes[-1] - indexes[0] >= len(indexes)):
        raise ValueError(f"the syntax {syntax!r} has no simple key range, so declare its keys")
    return (indexes[0], indexes[-1], 1) if indexes else NO_KEYS
