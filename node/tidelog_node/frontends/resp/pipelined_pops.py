"""Submits the blocking pops that follow each other in a connection's input as one `PopSequence`.

The input of the later pops is consumed only once they have run. Those that did not run are then
dispatched, and authorized, one at a time.
"""

from typing import Final

from tidelog_node.commands.blocking import BlockingPop
from tidelog_node.commands.flags import BLOCKING
from tidelog_node.commands.request import Request
from tidelog_node.frontends.preemptible_call import LARGE_REQUEST_ARGUMENT_COUNT
from tidelog_node.frontends.resp.connection import Connection
from tidelog_node.frontends.resp.parser import ForeignProtocolError, ProtocolError, RespParser
from tidelog_node.frontends.resp.replies import DeferredReply, ReplySequence
from tidelog_node.frontends.resp.routing import find_command_slot
from tidelog_node.protocol.replies import CommandError, Reply
from tidelog_node.state_machine.command_table import find_spec
from tidelog_node.state_machine.pop_sequence import build_pop_sequence
from tidelog_node.versions import VERSION_2

_MAX_SCANNED_BYTES: Final = 16 * 1024


def submit_pop_sequence(connection: Connection, first_pop: Request) -> bool:
    """Return False if `first_pop`, the blocking command just parsed, must be submitted alone."""
    parser, context = connection.parser, connection.context
    if (
        parser.position == len(parser.data)
        or not isinstance(first_pop, BlockingPop)
        or parser.get_parsed_bytes() <= connection.slow_path_end_offset
        or len(first_pop.args) > LARGE_REQUEST_ARGUMENT_COUNT
        or connection.has_input_ended
        or connection.is_muted
        or connection.tracking is not None
        or context.monitor_feed.is_active
        or context.node.cluster_version < VERSION_2
    ):
        return False
    scanner = RespParser()
    scanner.feed(parser.data[parser.position : parser.position + _MAX_SCANNED_BYTES])
    pops: list[Request] = [first_pop]
    # The end of each pop in the input, relative to the end of the first.
    end_offsets = [0]
    while (pop := _parse_next_pop(connection, scanner)) is not None:
        pops.append(pop)
        end_offsets.append(scanner.get_parsed_bytes())
    if len(pops) == 1:
        return False
    connection.add_reply(DeferredReply(_execute_pops(connection, pops, end_offsets)))
    return True


def _parse_next_pop(connection: Connection, scanner: RespParser) -> Request | None:
    """Return None unless the next command is a complete, valid and permitted blocking pop."""
    session, context = connection.session, connection.context
    try:
        args = scanner.parse_command() if scanner.has_input() else None
        if args is None:
            return None
        spec = find_spec(args)
        if not spec.has_flag(BLOCKING):
            return None
        request = spec.create_request(session.db, args)
        if not session.is_unrestricted:
            assert session.user is not None
            context.access_controller.check_command(session.user, spec, args)
            context.access_controller.check_request(session.user, request)
        if context.router.is_enabled:
            context.router.check_slot(find_command_slot(spec, args))
    except (CommandError, ProtocolError, ForeignProtocolError):
        return None
    return request if isinstance(request, BlockingPop) else None


async def _execute_pops(
    connection: Connection, pops: list[Request], end_offsets: list[int]
) -> Reply:
    started_at = connection.last_active_at
    outcome = (await connection.context.node.execute_many([build_pop_sequence(pops)]))[0]
    replies: list[Reply] = outcome if isinstance(outcome, list) else [outcome] * len(pops)
    if connection.is_disconnected:
        return ReplySequence([])
    parser = connection.parser
    if len(replies) < len(pops):
        connection.slow_path_end_offset = parser.get_parsed_bytes() + end_offsets[-1]
    if replies:
        parser.skip_to(parser.position + end_offsets[len(replies) - 1])
    else:
        connection.postponed_args = pops[0].args
    for index, reply in enumerate(replies):
        connection.record_latency(pops[index], started_at)
        connection.add_reply(reply)
    return ReplySequence([])
