"""The CLIENT subcommands that set a mode of the connection: tracking, replies and eviction."""

from typing import Final

from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.replies import ReplySequence
from tidelog_node.frontends.resp.tracking import TrackingClient
from tidelog_node.protocol.arguments import SYNTAX_ERROR, Arguments
from tidelog_node.protocol.replies import OK, CommandError, Map, Reply, SetReply

_MAX_PREFIX_COUNT: Final = 128
_MAX_PREFIX_BYTES: Final = 256


def _parse_switch(text: bytes) -> bool:
    if text.upper() not in (b"ON", b"OFF"):
        raise CommandError(SYNTAX_ERROR)
    return text.upper() == b"ON"


def _execute_no_evict(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.is_no_evict = _parse_switch(args[2])
    return OK


def _execute_no_touch(connection: Connection, args: list[bytes]) -> Reply:
    connection.session.is_no_touch = _parse_switch(args[2])
    return OK


def _execute_reply(connection: Connection, args: list[bytes]) -> Reply:
    if connection.session.is_in_exec:
        raise CommandError(b"ERR CLIENT REPLY cannot be used inside MULTI")
    if args[2].upper() == b"SKIP":
        connection.skips_next_reply = True
        return ReplySequence([])
    connection.is_muted = connection.are_replies_off = not _parse_switch(args[2])
    return OK


def _execute_tracking(connection: Connection, args: list[bytes]) -> Reply:
    arguments = Arguments(args, 3)
    flags: set[bytes] = set()
    prefixes: list[bytes] = []
    target: Connection | None = None
    while arguments.has_more():
        if arguments.accept_option(b"REDIRECT", 1):
            if target is not None:
                raise CommandError(b"ERR A client can only redirect to a single other client")
            target = connection.port_connections.get(arguments.read_int())
            if target is None:
                raise CommandError(b"ERR The client ID you want redirect to does not exist")
        elif arguments.accept_option(b"PREFIX", 1):
            prefixes.append(arguments.read_bytes())
        elif arguments.peek().upper() in (b"BCAST", b"OPTIN", b"OPTOUT", b"NOLOOP"):
            flags.add(arguments.read_keyword())
        else:
            raise CommandError(SYNTAX_ERROR)
    if not _parse_switch(args[2]):
        connection.stop_tracking()
        return OK
    mode = _choose_mode(connection.tracking, flags, bool(prefixes))
    client = connection.tracking or TrackingClient(connection)
    if mode == b"BCAST":
        client.prefixes = _merge_prefixes(client.prefixes, prefixes)
    client.mode, client.ignores_own_writes = mode, b"NOLOOP" in flags
    if not mode:
        client.is_caching_toggled = False
    client.target, client.redirect_id = target or connection, 0 if target is None else target.id
    connection.tracking = client
    connection.context.tracking.add_client(client)
    return OK


def _choose_mode(client: TrackingClient | None, flags: set[bytes], has_prefixes: bool) -> bytes:
    is_broadcast = b"BCAST" in flags
    if has_prefixes and not is_broadcast:
        raise CommandError(b"ERR PREFIX option requires BCAST mode to be enabled")
    if client is not None and (client.mode == b"BCAST") != is_broadcast:
        raise CommandError(
            b"ERR You can't switch BCAST mode on/off before disabling tracking for this client, "
            b"and then re-enabling it with a different mode."
        )
    modes = flags - {b"NOLOOP"}
    if is_broadcast and len(modes) > 1:
        raise CommandError(b"ERR OPTIN and OPTOUT are not compatible with BCAST")
    if len(modes) > 1:
        raise CommandError(b"ERR You can't specify both OPTIN mode and OPTOUT mode")
    mode = b"".join(modes)
    if client is not None and mode and client.mode not in (b"", mode):
        raise CommandError(
            b"ERR You can't switch OPTIN/OPTOUT mode before disabling tracking for this client, "
            b"and then re-enabling it with a different mode."
        )
    return mode


def _merge_prefixes(old_prefixes: list[bytes], new_prefixes: list[bytes]) -> list[bytes]:
    if len(old_prefixes) + len(new_prefixes) > _MAX_PREFIX_COUNT or any(
        len(prefix) > _MAX_PREFIX_BYTES for prefix in new_prefixes
    ):
        raise CommandError(
            b"ERR a connection tracks at most %d prefixes, of at most %d bytes each"
            % (_MAX_PREFIX_COUNT, _MAX_PREFIX_BYTES)
        )
    for index, prefix in enumerate(new_prefixes):
        for description, others in (
            (b"an existing", sorted(old_prefixes)),
            (b"another provided", new_prefixes[index + 1 :]),
        ):
            for other in others:
                if prefix.startswith(other) or other.startswith(prefix):
                    raise CommandError(
                        b"ERR Prefix '%b' overlaps with %b prefix '%b'. Prefixes for a single "
                        b"client must not overlap." % (prefix, description, other)
                    )
    return list(dict.fromkeys([*old_prefixes, *(new_prefixes or [b""])]))


def _execute_caching(connection: Connection, args: list[bytes]) -> Reply:
    client = connection.tracking
    if client is None:
        raise CommandError(
            b"ERR CLIENT CACHING can be called only when the client is in tracking mode with "
            b"OPTIN or OPTOUT mode enabled"
        )
    answer = args[2].upper()
    required_mode = {b"YES": b"OPTIN", b"NO": b"OPTOUT"}.get(answer)
    if required_mode is None:
        raise CommandError(SYNTAX_ERROR)
    if client.mode != required_mode:
        raise CommandError(
            b"ERR CLIENT CACHING %b is only valid when tracking is enabled in %b mode."
            % (answer, required_mode)
        )
    client.toggles_next_command = True
    return OK


def get_redirect_id(connection: Connection) -> int:
    """Return -1 without tracking, and 0 without a redirection."""
    return -1 if connection.tracking is None else connection.tracking.redirect_id


def _execute_getredir(connection: Connection, args: list[bytes]) -> Reply:
    return get_redirect_id(connection)


def _execute_trackinginfo(connection: Connection, args: list[bytes]) -> Reply:
    client = connection.tracking
    flags: list[Reply] = [b"off"]
    if client is not None:
        toggle = b"caching-yes" if client.mode == b"OPTIN" else b"caching-no"
        is_broken = client.target is not None and client.target.is_disconnected
        names = [b"on", client.mode.lower(), toggle * client.is_caching_toggled]
        names += [b"noloop" * client.ignores_own_writes, b"broken_redirect" * is_broken]
        flags = [name for name in names if name]
    prefixes = [] if client is None else sorted(client.prefixes)
    return Map(
        [b"flags", SetReply(flags), b"redirect", get_redirect_id(connection), b"prefixes", prefixes]
    )


HANDLERS: Final = {
    "client|no-evict": Handler(_execute_no_evict, can_overlap=True),
    "client|no-touch": Handler(_execute_no_touch, can_overlap=True),
    "client|reply": Handler(_execute_reply, can_overlap=True),
    "client|tracking": Handler(_execute_tracking),
    "client|caching": Handler(_execute_caching, can_overlap=True),
    "client|getredir": Handler(_execute_getredir),
    "client|trackinginfo": Handler(_execute_trackinginfo),
}
