"""The command table. Dispatch, the log codec, ACLs, COMMAND and the reference page all read it."""

from typing import Final

from tidelog_node.commands import (
    acl,
    bitfield,
    bitmap,
    cluster,
    connection,
    counter,
    diagnosis,
    expiration,
    functions,
    generic,
    hash_expiry,
    hashes,
    import_values,
    pubsub,
    scripting,
    set_algebra,
    sets,
    string,
    substring,
)
from tidelog_node.commands.dump import copy
from tidelog_node.commands.lists import pops as list_pops
from tidelog_node.commands.lists import reads as list_reads
from tidelog_node.commands.lists import writes as list_writes
from tidelog_node.commands.request import CommandSpec, Request, build_table
from tidelog_node.commands.shards import definitions, shard_map, slot_export, slot_import
from tidelog_node.commands.sorted_sets import algebra, members, ranges
from tidelog_node.commands.sorted_sets import pops as sorted_set_pops
from tidelog_node.commands.stream import (
    ack,
    append,
    claim,
    delete,
    edit,
    group,
    idempotency,
    info,
    lease,
    locks,
    migration,
    nack,
    policy,
    read,
    read_group,
    recurring,
    schedule,
)
from tidelog_node.preemption import Preemption
from tidelog_node.protocol.arguments import create_arity_error, format_argument
from tidelog_node.protocol.name_table import NameTable
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import pop_sequence, sessions, transaction
from tidelog_node.state_machine.log_codec import read_requests

SPECS: Final[list[CommandSpec]] = [
    *append.SPECS,
    *read.SPECS,
    *edit.SPECS,
    *idempotency.SPECS,
    *group.SPECS,
    *read_group.SPECS,
    *ack.SPECS,
    *nack.SPECS,
    *delete.SPECS,
    *claim.SPECS,
    *lease.SPECS,
    *info.SPECS,
    *locks.SPECS,
    *policy.SPECS,
    *schedule.SPECS,
    *recurring.SPECS,
    *generic.SPECS,
    *copy.SPECS,
    *expiration.SPECS,
    *string.SPECS,
    *counter.SPECS,
    *substring.SPECS,
    *bitmap.SPECS,
    *bitfield.SPECS,
    *hashes.SPECS,
    *hash_expiry.SPECS,
    *sets.SPECS,
    *set_algebra.SPECS,
    *list_writes.SPECS,
    *list_pops.SPECS,
    *list_reads.SPECS,
    *members.SPECS,
    *ranges.SPECS,
    *sorted_set_pops.SPECS,
    *algebra.SPECS,
    *scripting.SPECS,
    *functions.SPECS,
    *transaction.SPECS,
    *pop_sequence.SPECS,
    *sessions.SPECS,
    *migration.SPECS,
    *import_values.SPECS,
    *connection.SPECS,
    *diagnosis.SPECS,
    *cluster.SPECS,
    *pubsub.SPECS,
    *acl.SPECS,
    *shard_map.SPECS,
    *definitions.SPECS,
    *slot_export.SPECS,
    *slot_import.SPECS,
]
COMMAND_TABLE: Final = build_table(SPECS)

_MAX_ECHOED_BYTES: Final = 128
_MAX_NAME_BYTES: Final = max(len(name) for name in COMMAND_TABLE)
_PUBLIC_SPECS: Final[dict[bytes, CommandSpec]] = {
    name: spec for name, spec in COMMAND_TABLE.items() if not spec.is_internal
}
# The commands that have subcommands, such as XGROUP.
_CONTAINERS: Final = {name.partition(b"|")[0] for name in _PUBLIC_SPECS if b"|" in name}
# All other commands.
_SIMPLE_SPECS: Final[NameTable[CommandSpec]] = NameTable(
    {
        name: spec
        for name, spec in _PUBLIC_SPECS.items()
        if name.partition(b"|")[0] not in _CONTAINERS
    }
)
# The subcommands, by their container's name and then by their own.
_SUBCOMMAND_SPECS: Final[NameTable[NameTable[CommandSpec]]] = NameTable(
    {
        container: NameTable(
            {
                name[len(container) + 1 :]: spec
                for name, spec in _PUBLIC_SPECS.items()
                if name.startswith(container + b"|")
            }
        )
        for container in _CONTAINERS
    }
)


def find_spec(args: list[bytes]) -> CommandSpec:
    """Look up a client's command. Raise CommandError for an unknown name or a wrong arity."""
    spec = _SIMPLE_SPECS.get(args[0]) or _find_subcommand(args) or find_spec_by_name(args)
    if not spec.accepts_argument_count(len(args)):
        raise create_arity_error(spec.name)
    return spec


def _find_subcommand(args: list[bytes]) -> CommandSpec | None:
    specs = _SUBCOMMAND_SPECS.get(args[0])
    return None if specs is None or len(args) == 1 else specs.get(args[1])


def find_spec_by_name(args: list[bytes]) -> CommandSpec:
    """Like `find_spec`, without checking the arity."""
    name = args[0][: _MAX_NAME_BYTES + 1].lower()
    spec = _SIMPLE_SPECS.get(name)
    if spec is not None:
        return spec
    if name not in _CONTAINERS:
        raise _create_unknown_command_error(args)
    if len(args) == 1:
        if name in _PUBLIC_SPECS:
            return _PUBLIC_SPECS[name]
        raise create_arity_error(name.decode())
    full_name = name + b"|" + args[1][:_MAX_NAME_BYTES].lower()
    spec = _PUBLIC_SPECS.get(full_name)
    if spec is None:
        raise CommandError(
            cluster.UNSUPPORTED_ERRORS.get(full_name)
            or b"ERR unknown subcommand '%b'. Try %b HELP."
            % (format_argument(args[1]), name.upper())
        )
    return spec


def parse_request(db: int, args: list[bytes], preemption: Preemption | None = None) -> Request:
    return find_spec(args).create_request(db, args, preemption)


def decode_requests(data: bytes, offset: int) -> list[Request]:
    """Decode the logged requests from `offset` to the end of `data`."""
    return list(read_requests(COMMAND_TABLE, data, offset, None))


def _create_unknown_command_error(args: list[bytes]) -> CommandError:
    text = b"ERR unknown command '%b'" % format_argument(args[0])
    echoed = b""
    for argument in args[1:_MAX_ECHOED_BYTES]:
        if len(echoed) < _MAX_ECHOED_BYTES:
            echoed += b"'%b' " % format_argument(argument, _MAX_ECHOED_BYTES - len(echoed))
    return CommandError(text + b", with args beginning with: " + echoed if echoed else text)
