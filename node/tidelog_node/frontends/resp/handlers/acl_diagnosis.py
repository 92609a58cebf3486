"""ACL LOG, DRYRUN and GENPASS."""

import secrets
import time
from typing import Final

from tidelog_node.commands.access import AclDeniedError, check_access
from tidelog_node.commands.flags import NO_AUTH
from tidelog_node.frontends.auth.acl_log import AclLogEntry
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.context import RespContext
from tidelog_node.frontends.resp.handlers.auth import create_barrier_handler
from tidelog_node.frontends.resp.handlers.client import build_subcommand_error
from tidelog_node.protocol.arguments import create_arity_error, format_argument, parse_int
from tidelog_node.protocol.replies import OK, CommandError, Double, Map, Reply
from tidelog_node.state_machine.command_table import find_spec_by_name

_DEFAULT_ENTRY_COUNT: Final = 10
_DEFAULT_PASSWORD_BITS: Final = 256
_MAX_PASSWORD_BITS: Final = 4096
_PASSWORD_BITS_ERROR: Final = (
    b"ERR ACL GENPASS argument must be the number of bits for the output password, a positive "
    b"number up to %d" % _MAX_PASSWORD_BITS
)


def _execute_acl_log(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 3:
        raise build_subcommand_error(args)
    entries = connection.context.access_controller.acl_log.entries
    if len(args) == 3 and args[2].lower() == b"reset":
        entries.clear()
        return OK
    count = parse_int(args[2]) if len(args) == 3 else _DEFAULT_ENTRY_COUNT
    return [_describe_entry(entry) for entry in entries[: max(count, 0)]]


def _describe_entry(entry: AclLogEntry) -> Map:
    fields: dict[bytes, Reply] = {
        b"count": entry.count,
        b"reason": entry.event.reason,
        b"context": entry.event.context,
        b"object": entry.event.subject,
        b"username": entry.event.user_name,
        b"age-seconds": Double(b"%.3f" % (time.time() - entry.updated_unix_ms / 1000)),
        b"client-info": entry.client_info,
        b"entry-id": entry.entry_id,
        b"timestamp-created": entry.created_unix_ms,
        b"timestamp-last-updated": entry.updated_unix_ms,
    }
    return Map([item for pair in fields.items() for item in pair])


async def _execute_acl_dryrun(context: RespContext, args: list[bytes]) -> Reply:
    user, command_args = context.access_controller.users.find_user(args[2]), args[3:]
    if user is None:
        raise CommandError(b"ERR User '%b' not found" % format_argument(args[2]))
    try:
        spec = find_spec_by_name(command_args)
    except CommandError:
        raise CommandError(b"ERR Command '%b' not found" % format_argument(args[3])) from None
    if not spec.accepts_argument_count(len(command_args)):
        raise create_arity_error(spec.name)
    try:
        if not spec.has_flag(NO_AUTH):
            check_access(user, spec, command_args, spec.get_keys(command_args))
    except AclDeniedError as error:
        verb = b"run" if error.reason == b"command" else b"access"
        values = (user.name, verb, error.subject, error.reason)
        return b"User %b has no permissions to %b the '%b' %b" % values
    return OK


def _execute_acl_genpass(connection: Connection, args: list[bytes]) -> Reply:
    if len(args) > 3:
        raise build_subcommand_error(args)
    bit_count = parse_int(args[2]) if len(args) == 3 else _DEFAULT_PASSWORD_BITS
    if not 0 < bit_count <= _MAX_PASSWORD_BITS:
        raise CommandError(_PASSWORD_BITS_ERROR)
    digit_count = (bit_count + 3) // 4
    return secrets.token_hex(digit_count)[:digit_count].encode()


HANDLERS: Final = {
    "acl|log": Handler(_execute_acl_log),
    "acl|dryrun": create_barrier_handler(_execute_acl_dryrun),
    "acl|genpass": Handler(_execute_acl_genpass),
}
