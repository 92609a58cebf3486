"""Executes the commands that a script calls, identically on every replica."""

from collections.abc import Callable
from typing import Final, final

import structlog

from tidelog_node.acl.user import User
from tidelog_node.commands.access import check_access
from tidelog_node.commands.cluster import SlotScanRequest
from tidelog_node.commands.connection import parse_selected_database
from tidelog_node.commands.context import Context
from tidelog_node.commands.flags import (
    ADMIN,
    CHANGES_USERS,
    DENY_OOM,
    INTERNAL,
    SLOW_PARSER,
    WRITE,
)
from tidelog_node.commands.pubsub import SubscriberCountRequest
from tidelog_node.commands.request import (
    NO_SPACE,
    CommandSpec,
    CommandTable,
    Request,
    TypedRequest,
    append_prefetch_keys,
)
from tidelog_node.commands.shards.routing import admit_request
from tidelog_node.commands.string import SetRequest
from tidelog_node.commands.string_options import VALUE_CONDITIONS
from tidelog_node.format_constants import MAX_SCRIPT_WORK_UNITS, MAX_SCRIPT_WRITTEN_BYTES
from tidelog_node.keyspace.slots import MOVED_PREFIX
from tidelog_node.limits import MAX_ENTRY_BYTES, MIB
from tidelog_node.protocol.arguments import Arguments, create_arity_error
from tidelog_node.protocol.replies import OK, CommandError, Reply, Status
from tidelog_node.scripting.effects import MAX_RECORDED_WRITTEN_BYTES, WriteCall
from tidelog_node.scripting.programs import ALLOW_OOM, NO_WRITES
from tidelog_node.scripting.run import ScriptHost

# These decide replicated results.
_UNITS_PER_SCANNED_KEY: Final = 200
# These may read far more than they return. A script can always afford a thousand of them.
_SCANNING_COMMANDS: Final = frozenset(
    (  # noqa: SIM905
        "bitcount bitop bitpos copy delex digest dump keys linsert lpos lrem sdiff sdiffstore "
        "sinter sunion sintercard sinterstore sunionstore zdiff zdiffstore zinter zintercard "
        "zinterstore zunion zunionstore zrangestore cluster|countkeysinslot cluster|getkeysinslot"
    ).split()
)
_MAX_SCAN_UNITS: Final = MAX_SCRIPT_WORK_UNITS // 1024
# Each argument of a write can become a record, which stays in memory until the script has ended.
_ARGUMENT_OVERHEAD_BYTES: Final = 128
# While a disk is nearly full, a script that has begun to write may add this much, to finish.
_MAX_FULL_DISK_BYTES: Final = MIB
_MAX_NAME_BYTES: Final = 64
_INFO: Final = b"# Server\r\nredis_version:8.8.0\r\nredis_mode:%b\r\n"

_FORBIDDEN_FLAGS: Final = ADMIN | CHANGES_USERS | SLOW_PARSER
# The commands of a connection that have a meaning in a script.
_LOCAL_COMMANDS: Final = ("time", "select", "ping", "echo", "info")
_PONG: Final = Status(b"PONG")
_NOT_ALLOWED: Final = b"ERR This Redis command is not allowed from script"
_NON_LOCAL_KEY: Final = b"ERR Script attempted to access a non local key in a cluster node"
_LOG_METHODS: Final = ("debug", "debug", "info", "warning")


class ScriptRequest(TypedRequest):
    """A call of a script or a function. `target` is its source, SHA-1 or name."""

    def __init__(self, args: Arguments, target: bytes, keys: list[bytes]) -> None:
        super().__init__()
        self.target = target
        self.keys = keys
        self.script_args = args.read_remaining()
        # None if the user may run every command. The log has it after the command's name.
        self.user_name: bytes | None = None
        # Set only on the node that received the call. It gets the first denial of a command.
        self.on_denial: Callable[[CommandError], None] | None = None
        separator_index = args.values[0].find(b"\0")
        if separator_index >= 0:
            self.user_name = args.values[0][separator_index + 1 :]

    def collect_prefetch_keys(self, keys: list[bytes]) -> None:
        append_prefetch_keys(keys, self.keys)

    def bind_user(self, user_name: bytes) -> None:
        """Make every replica check the script's calls against this user's permissions."""
        self.user_name = user_name
        self.args = [self.args[0] + b"\0" + user_name, *self.args[1:]]


@final
class CommandCaller(ScriptHost):
    """The host of one script. `flags` is None for a script that declares none."""

    def __init__(
        self, context: Context, request: ScriptRequest, flags: list[bytes] | None, user: User | None
    ) -> None:
        super().__init__()
        self.written_bytes = 0
        # Set it to a list to collect the writes. It is reset if they become too large.
        self.write_calls: list[WriteCall] | None = None
        self._context = context
        self._table = request.spec.table
        self._user = user
        self._on_denial = request.on_denial
        self._db = request.db
        self._is_read_only = not request.is_write or (flags is not None and NO_WRITES in flags)
        self._may_use_full_disk = flags is not None and ALLOW_OOM in flags

    def execute_command(self, args: list[bytes]) -> Reply:
        context = self._context
        context.preemption.add_work(5)
        spec = _find_spec(self._table, args, context.cluster_version)
        if spec is None:
            raise CommandError(b"ERR Unknown Redis command called from script")
        if not spec.accepts_argument_count(len(args)):
            raise CommandError(b"ERR Wrong number of args calling Redis command from script")
        is_local = spec.is_local()
        if spec.has_flag(_FORBIDDEN_FLAGS) or spec.categories[0] == "scripting":
            raise CommandError(_NOT_ALLOWED)
        if is_local and spec.name not in _LOCAL_COMMANDS:
            raise CommandError(_NOT_ALLOWED)
        if self._user is not None:
            self._check_access(self._user, spec, args, spec.get_fixed_keys(args))
        if is_local:
            return self._execute_local_command(spec.name, args)
        if spec.is_logged:
            self._check_write(spec, args)
        request = spec.create_request(self._db, args, context.preemption)
        if self._user is not None:
            self._check_access(self._user, spec, args, request.get_keys())
        if spec.is_logged:
            request.check_proposal(context.cluster_version)
        if context.keyspace.slots.is_sharded:
            _admit_call(context, request)
        if isinstance(request, SubscriberCountRequest):
            request.node_ids = None
        if _may_scan_keys(request):
            self.command_units += min(self._estimate_scan_units(request), _MAX_SCAN_UNITS)
        if self.write_calls is not None and request.is_write:
            self.write_calls.append((self._db, args))
        try:
            return _execute_call(context, request)
        finally:
            # A reply is charged by its size, but this one was read and then replaced by an error.
            if context.reply_limit.was_exceeded:
                self.command_units += context.reply_limit.max_bytes

    def is_command_permitted(self, args: list[bytes]) -> bool:
        spec = _find_spec(self._table, args, self._context.cluster_version)
        if spec is None:
            raise CommandError(b"ERR Invalid command passed to redis.acl_check_cmd()")
        if not spec.accepts_argument_count(len(args)):
            raise CommandError(b"ERR Wrong number of args for redis.acl_check_cmd()")
        try:
            if self._user is not None:
                self._context.preemption.add_work(len(args))
                check_access(self._user, spec, args, spec.get_keys(args))
        except CommandError:
            return False
        return True

    def draw_seed(self) -> int:
        return self._context.execution.get_read_random().draw_below(1 << 32)

    def write_log(self, level: int, message: bytes) -> None:
        write = getattr(structlog.get_logger(), _LOG_METHODS[level])
        write("script log", text=message.decode(errors="backslashreplace"))

    def _estimate_scan_units(self, request: Request) -> int:
        """The work that commands report depends on caches, so this uses the data's size."""
        keyspace = self._context.keyspace
        if request.spec.name == "keys" or isinstance(request, SlotScanRequest):
            return _UNITS_PER_SCANNED_KEY * keyspace.get_key_count(self._db)
        size_bytes = 0
        for key in request.get_keys():
            keyspace.evict_values()
            value = keyspace.get(self._db, key)
            size_bytes += 0 if value is None else value.get_size_bytes()
        return size_bytes

    def _check_access(
        self, user: User, spec: CommandSpec, args: list[bytes], keys: list[bytes]
    ) -> None:
        self._context.preemption.add_work(len(args))
        try:
            check_access(user, spec, args, keys)
        except CommandError as error:
            on_denial, self._on_denial = self._on_denial, None
            if on_denial is not None:
                on_denial(error)
            reason = error.text.removeprefix(b"NOPERM ")
            raise CommandError(b"ERR ACL failure in script: " + reason) from None

    def _check_write(self, spec: CommandSpec, args: list[bytes]) -> None:
        """Apply the limits that a connection would, and count the size of the write."""
        if self._is_read_only:
            raise CommandError(b"ERR Write commands are not allowed from read-only scripts.")
        size_bytes = 0
        for argument in args:
            if len(argument) > MAX_ENTRY_BYTES:
                raise CommandError(b"ERR an argument can be at most %d bytes" % MAX_ENTRY_BYTES)
            size_bytes += _ARGUMENT_OVERHEAD_BYTES + len(argument)
        total_bytes = self.written_bytes + size_bytes
        if total_bytes > MAX_SCRIPT_WRITTEN_BYTES:
            raise CommandError(
                b"ERR a script can write at most %d bytes" % MAX_SCRIPT_WRITTEN_BYTES
            )
        is_denied_for_space = self._context.execution.is_disk_full and spec.has_flag(DENY_OOM)
        if is_denied_for_space and (
            not self._may_use_full_disk or total_bytes > _MAX_FULL_DISK_BYTES
        ):
            raise CommandError(NO_SPACE)
        self.written_bytes = total_bytes
        if total_bytes > MAX_RECORDED_WRITTEN_BYTES:
            self.write_calls = None
        # As in Redis, a script is not stopped halfway through its changes.
        self._may_use_full_disk = self._may_use_full_disk or spec.has_flag(WRITE)

    def _execute_local_command(self, name: str, args: list[bytes]) -> Reply:
        if name == "time":
            seconds, ms = divmod(self._context.clock.to_unix_ms(self._context.now_ms), 1000)
            return [b"%d" % seconds, b"%d" % (ms * 1000)]
        if name == "select":
            self._db = parse_selected_database(args[1], self._context.keyspace.slots.is_sharded)
            return OK
        if name == "info":
            return _INFO % (
                b"cluster" if self._context.keyspace.slots.is_sharded else b"standalone"
            )
        if len(args) > 2:
            raise create_arity_error(name)
        return args[1] if len(args) == 2 else _PONG


def repeat_write_calls(context: Context, table: CommandTable, calls: list[WriteCall]) -> None:
    """Execute the writes that a script made on another replica, where they passed all checks."""
    for db, args in calls:
        context.preemption.add_work(5)
        spec = _find_spec(table, args, context.cluster_version)
        assert spec is not None
        try:  # noqa: SIM105
            _execute_call(context, spec.create_request(db, args, context.preemption))
        except CommandError:
            pass  # The script received this error too.


def _execute_call(context: Context, request: Request) -> Reply:
    context.keyspace.evict_values()
    context.reply_limit.reset()
    context.db = request.db
    return request.execute(context)


def _admit_call(context: Context, request: Request) -> None:
    """A client must not follow a redirection from a script, which may have made writes already."""
    try:
        admit_request(context, request)
    except CommandError as error:
        if error.text.startswith(MOVED_PREFIX):
            raise CommandError(_NON_LOCAL_KEY) from None
        raise


def _may_scan_keys(request: Request) -> bool:
    if isinstance(request, SetRequest):
        return request.options.condition in VALUE_CONDITIONS
    return request.spec.name in _SCANNING_COMMANDS


def _find_spec(table: CommandTable, args: list[bytes], cluster_version: int) -> CommandSpec | None:
    """A command of a later cluster version is unknown, as it is to a replica of an older build."""
    name = args[0][:_MAX_NAME_BYTES].lower()
    spec = table.get(name)
    if spec is None and len(args) > 1:
        spec = table.get(name + b"|" + args[1][:_MAX_NAME_BYTES].lower())
    elif spec is not None and spec.name_length > 1:
        return None
    if spec is None or spec.has_flag(INTERNAL) or spec.since > cluster_version:
        return None
    return spec
