"""`CommandSpec`, which describes a command, and `Request`, which is one invocation of it.

Commands are declared with `declaration.command`, which builds the `CommandSpec`.
"""

from collections.abc import Callable
from sys import intern
from typing import Any, Final, TypeAlias, final

from mypy_extensions import mypyc_attr

from tidelog_node.commands.context import Context
from tidelog_node.commands.flags import INTERNAL, LARGE_REPLY, LOGGED, READ_ACCESS
from tidelog_node.keyspace.slots import SlotTable
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import Arguments
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.versions import VERSION_1

# The indexes of the first and the last key, and the step between keys. Index 0 is the command's
# name, and a negative index counts from the end.
KeyRange: TypeAlias = tuple[int, int, int]
# Every command by its name, as the log stores it.
CommandTable: TypeAlias = dict[bytes, "CommandSpec"]

NO_KEYS: Final = (0, 0, 0)
NEVER_BLOCKS: Final = -1
# A read of more keys than this runs on a snapshot.
LONG_READ_KEY_COUNT: Final = 10_000
_MAX_PREFETCH_KEY_COUNT: Final = 4

NO_SPACE: Final = (
    b"NOSPACE a node's disk is nearly full; trim or delete streams, or give it more room"
)


def require_cluster_version(cluster_version: int, required_version: int, feature: str) -> None:
    if cluster_version < required_version:
        raise CommandError(
            b"ERR '%b' needs cluster version %d, and the cluster is at %d; upgrade every node"
            % (feature.encode(), required_version, cluster_version)
        )


@final
class CommandSpec:
    """A command's metadata and implementation: one entry of the command table."""

    def __init__(
        self,
        syntax: str,
        summary: str,
        *,
        arity: int,
        categories: str,
        keys: KeyRange = NO_KEYS,
        flags: int = 0,
        since: int = VERSION_1,
        subcommand: bool = False,
    ) -> None:
        # As Redis names it: "xadd", or "xgroup|create" for a subcommand.
        self.name = intern("|".join(syntax.lower().split()[: 2 if subcommand else 1]))
        self.encoded_name = self.name.encode()
        # The number of arguments that spell the name.
        self.name_length = 2 if subcommand else 1
        self.syntax = syntax
        self.summary = summary
        # The number of arguments including the name, or the minimum number negated.
        self.arity = arity
        # ACL categories. The first also selects the section of the reference page.
        self.categories = categories.split()
        self.flags = flags
        self.is_logged = flags & LOGGED != 0
        self.is_internal = flags & INTERNAL != 0
        # The first cluster version whose members all implement this command.
        self.since = since
        self.keys = keys
        # Extracts the keys of a command whose keys have no fixed indexes.
        self.find_keys: Callable[[list[bytes]], list[bytes]] | None = None
        # The key access, or a function that derives it from the arguments.
        self.access: int | Callable[[list[bytes]], int] = READ_ACCESS
        # None for a command that reads its arguments as it executes.
        self.parse: Callable[[Arguments], Request] | None = None
        # None for a command that the connection executes itself.
        self.function: Callable[[Context, Any], Reply] | None = None
        # The table that lists this command, for commands that contain or name other commands.
        self.table: CommandTable = {}

    def is_local(self) -> bool:
        return self.function is None

    def has_flag(self, flag: int) -> bool:
        return self.flags & flag != 0

    def accepts_argument_count(self, count: int) -> bool:
        return count == self.arity if self.arity > 0 else count >= -self.arity

    def create_request(
        self, db: int, args: list[bytes], preemption: Preemption | None = None
    ) -> "Request":
        """Parse `args`, whose count must match `arity`. Raise CommandError for invalid syntax."""
        if self.is_local():
            raise CommandError(b"ERR '%b' only has a meaning on a connection" % self.name.encode())
        parse = self.parse
        request = (
            UnparsedRequest()
            if parse is None
            else parse(Arguments(args, self.name_length, self.name, preemption))
        )
        self.bind_request(request, db, args)
        return request

    def bind_request(self, request: "Request", db: int, args: list[bytes]) -> None:
        """Complete a typed request, which must be what parsing `args` would return."""
        request.spec = self
        request.db = db
        request.is_write = self.is_logged and not request.changes_nothing
        if request.args is _UNSET_ARGS:
            request.args = args

    def get_fixed_keys(self, args: list[bytes]) -> list[bytes]:
        first, last, step = self.keys
        if first == 0:
            return []
        stop = last + 1 if last > 0 else len(args) + last + 1
        return args[first:stop:step]

    def get_keys(self, args: list[bytes]) -> list[bytes]:
        """Return the keys in `args`. Raise CommandError if a syntax error prevents that."""
        return self.get_fixed_keys(args) if self.find_keys is None else self.find_keys(args)

    def get_key_access(self, args: list[bytes]) -> int:
        access = self.access
        return access if isinstance(access, int) else access(args)


def append_prefetch_keys(keys: list[bytes], request_keys: list[bytes]) -> None:
    for index in range(min(len(request_keys), _MAX_PREFETCH_KEY_COUNT)):
        keys.append(request_keys[index])


def build_table(specs: list[CommandSpec]) -> CommandTable:
    table: CommandTable = {}
    for spec in specs:
        if table.setdefault(spec.encoded_name, spec) is not spec:
            raise ValueError(f"command {spec.name!r} is declared twice")
        spec.table = table
    return table


# The spec of a request that is not a client's command and never leaves its node.
LOCAL_SPEC: Final = CommandSpec("LOCAL", "", arity=0, categories="fast", flags=INTERNAL)
_UNSET_ARGS: Final[list[bytes]] = []


@mypyc_attr(allow_interpreted_subclasses=True)
class Request:
    """A parsed command, ready to be proposed or executed."""

    def __init__(self, spec: CommandSpec, db: int, args: list[bytes]) -> None:
        self.spec = spec
        self.db = db
        # What the log stores, including the name. Every replica parses it again.
        self.args = args
        # Whether this request is appended to the log.
        self.is_write = spec.is_logged
        # A parser sets it if these arguments make a logged command a read.
        self.changes_nothing = False
        # A parser sets it if the state may make this write a no-op, which need not be logged.
        self.may_be_no_op = False
        # How long to wait after a WOULD_BLOCK reply. 0 means no timeout.
        self.block_ms = NEVER_BLOCKS
        # True for a read that may use its node's committed state when there is no quorum.
        self.allows_stale_state = False
        # Called once on the node that replies, when the state that the reply reflects is the
        # current one: before a write executes, and as soon as a read has a reply or a snapshot.
        self.on_execute: Callable[[Request], None] | None = None

    def report_execution(self) -> None:
        callback = self.on_execute
        if callback is not None:
            self.on_execute = None
            callback(self)

    def execute(self, context: Context) -> Reply:
        """Return the reply, or raise CommandError before modifying anything."""
        raise NotImplementedError

    def needs_snapshot(self, context: Context) -> bool:
        """Whether this is a long read: one that may take tens of milliseconds or more.

        A long read runs on a snapshot of the state, in time slices between other commands. The
        snapshot closes when `execute` returns, so the reply must not load entries lazily.
        """
        return False

    def is_no_op(self, context: Context) -> bool:
        """Whether `execute_no_op` can replace logging this write. It must modify no state.

        It is called only if `may_be_no_op`, and only from cluster version 2 on.
        """
        return False

    def execute_no_op(self, context: Context) -> Reply:
        """Return the reply, on the state that `is_no_op` has just accepted. Modify no state."""
        raise NotImplementedError

    def may_have_large_reply(self) -> bool:
        """Override this, instead of declaring LARGE_REPLY, if it depends on the arguments."""
        return self.spec.flags & LARGE_REPLY != 0

    def check_proposal(self, cluster_version: int) -> None:
        """Raise CommandError if this write must not enter the log at `cluster_version`.

        The proposing node calls it. So does every replica for a script's call, which makes its
        result at a released `cluster_version` from 2 on part of the log's format.
        """
        require_cluster_version(cluster_version, self.spec.since, self.spec.name)

    def restore_reply(self, cached_reply: Reply) -> Reply:
        """Rebuild a `StructuredReply` from the generic form that the reply cache stores."""
        return cached_reply

    def get_command_count(self) -> int:
        """Return the number of client commands that this request represents."""
        return 1

    def get_argument_count(self) -> int:
        """Return the number of arguments, including those of any nested requests."""
        return len(self.args)

    def get_keys(self) -> list[bytes]:
        """Return every key that the command names, for ACL checks and for blocking."""
        return self.spec.get_keys(self.args)

    def collect_prefetch_keys(self, keys: list[bytes]) -> None:
        """Append to `keys` the first few keys of the command, if they are cheap to find."""
        first, last, step = self.spec.keys
        if first == last:
            if 0 < first < len(self.args):
                keys.append(self.args[first])
        else:
            stop = last + 1 if last > 0 else len(self.args) + last + 1
            stop = min(stop, len(self.args), first + _MAX_PREFETCH_KEY_COUNT * step)
            while first < stop:
                keys.append(self.args[first])
                first += step

    def check_slots(self, slots: SlotTable, preemption: Preemption) -> None:
        """Raise MOVED or another CommandError unless this shard may execute the request."""
        slots.check_keys(self.db, self.get_keys(), preemption)


@mypyc_attr(allow_interpreted_subclasses=True)
class TypedRequest(Request):
    """The base class of what parsers return. A subclass adds the parsed values as fields.

    `CommandSpec.create_request` fills in `spec`, `db` and `args` after the parser has returned. A
    parser may assign `args` itself, to log something other than what the client sent.
    """

    def __init__(self) -> None:
        super().__init__(LOCAL_SPEC, 0, _UNSET_ARGS)
        # A syntax error that Redis reports only after it has checked the key.
        self.deferred_error: bytes | None = None

    def execute(self, context: Context) -> Reply:
        function = self.spec.function
        assert function is not None
        return function(context, self)

    def raise_deferred_error(self) -> None:
        if self.deferred_error is not None:
            raise CommandError(self.deferred_error)


@final
class UnparsedRequest(TypedRequest):
    """The request of a command that has no parser, and reads its arguments as it executes."""

    def execute(self, context: Context) -> Reply:
        spec = self.spec
        function = spec.function
        assert function is not None
        return function(
            context, Arguments(self.args, spec.name_length, spec.name, context.preemption)
        )

    def needs_snapshot(self, context: Context) -> bool:
        return len(self.args) > LONG_READ_KEY_COUNT and self.spec.keys[1] < 0
