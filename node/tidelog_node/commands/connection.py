"""Commands that concern one connection or one node. `frontends.resp.handlers` executes them."""

from typing import Final

from tidelog_node.commands.declaration import declare_help, declare_local
from tidelog_node.commands.flags import (
    ADMIN,
    BLOCKING,
    DANGEROUS,
    FAST,
    NO_AUTH,
    NO_QUEUE,
    SUBSCRIBER_MODE,
)
from tidelog_node.commands.request import CommandSpec
from tidelog_node.protocol.arguments import parse_database, parse_int
from tidelog_node.protocol.replies import CommandError

_ALWAYS_ALLOWED: Final = NO_AUTH | NO_QUEUE | SUBSCRIBER_MODE

SELECT: Final = declare_local("SELECT index", "Select one of the 16 databases.", "connection", FAST)


def parse_selected_database(text: bytes, is_sharded: bool) -> int:
    if is_sharded and parse_int(text) != 0:
        raise CommandError(b"ERR SELECT is not allowed in cluster mode")
    return parse_database(text)


SPECS: Final[list[CommandSpec]] = [
    declare_local(
        "HELLO [protover [AUTH username password] [SETNAME clientname]]",
        "Select RESP2 or RESP3, and describe the server.",
        "connection",
        FAST | NO_AUTH,
    ),
    declare_local(
        "AUTH [username] password", "Authenticate the connection.", "connection", FAST | NO_AUTH
    ),
    SELECT,
    declare_local(
        "PING [message]",
        "Return PONG or the message. Only a subscriber needs a quorum.",
        "connection",
        FAST | SUBSCRIBER_MODE,
    ),
    declare_local(
        "READONLY",
        "Read this node's committed state, which may be stale, even without a quorum.",
        "connection",
        FAST,
    ),
    declare_local("READWRITE", "Make reads linearizable again.", "connection", FAST),
    declare_local("ECHO message", "Return the message.", "connection", FAST),
    declare_local(
        "QUIT",
        "Close the connection after replying to all earlier commands.",
        "connection",
        FAST | _ALWAYS_ALLOWED,
        arity=-1,
    ),
    declare_local(
        "RESET", "Reset the connection to its initial state.", "connection", FAST | _ALWAYS_ALLOWED
    ),
    declare_local(
        "WAIT numreplicas timeout",
        "Count the other nodes that have this connection's writes.",
        "connection",
        BLOCKING,
    ),
    declare_local(
        "WAITAOF numlocal numreplicas timeout",
        "Count the nodes that have synced this connection's writes.",
        "connection",
        BLOCKING,
    ),
    declare_local("CLIENT ID", "Return this connection's ID.", "connection"),
    declare_local("CLIENT SETNAME name", "Set this connection's name.", "connection"),
    declare_local("CLIENT GETNAME", "Return this connection's name.", "connection"),
    declare_local(
        "CLIENT SETINFO (LIB-NAME name | LIB-VER version)",
        "Set the name or version of the client library.",
        "connection",
        arity=4,
    ),
    declare_local("CLIENT INFO", "Describe this connection.", "connection"),
    declare_local(
        "CLIENT LIST [TYPE type | ID id [id ...]]",
        "Describe the connections to this node.",
        "connection",
        ADMIN,
    ),
    declare_local(
        "CLIENT KILL (address | [ID id] [TYPE type] [USER name] [ADDR address] [LADDR address] "
        "[SKIPME yes|no] [MAXAGE seconds])",
        "Close connections to this node.",
        "connection",
        ADMIN,
        arity=-3,
    ),
    declare_local(
        "CLIENT UNBLOCK id [TIMEOUT | ERROR]",
        "Unblock a blocked connection to this node.",
        "connection",
        ADMIN,
    ),
    declare_local(
        "CLIENT TRACKING ON|OFF [REDIRECT id] [PREFIX prefix [PREFIX prefix ...]] [BCAST] [OPTIN] "
        "[OPTOUT] [NOLOOP]",
        "Send this connection an invalidation message when a key that it has read changes.",
        "connection",
    ),
    declare_local("CLIENT CACHING YES|NO", "Track the next command, or skip it.", "connection"),
    declare_local("CLIENT GETREDIR", "Return the ID that gets the invalidations.", "connection"),
    declare_local("CLIENT TRACKINGINFO", "Describe this connection's tracking.", "connection"),
    declare_local("CLIENT REPLY ON|OFF|SKIP", "Turn replies off, or skip the next.", "connection"),
    declare_local("CLIENT NO-EVICT ON|OFF", "Set a flag that has no effect.", "connection", ADMIN),
    declare_local("CLIENT NO-TOUCH ON|OFF", "Set a flag that has no effect.", "connection"),
    declare_help("CLIENT", "connection"),
    declare_local("COMMAND", "Describe every command.", "connection", arity=-1),
    declare_local("COMMAND COUNT", "Count the commands.", "connection"),
    declare_local("COMMAND INFO [name ...]", "Return arities, flags and keys.", "connection"),
    declare_local("COMMAND DOCS [name ...]", "Return summaries and arguments.", "connection"),
    declare_local(
        "COMMAND GETKEYS command [arg ...]", "Extract the keys from a command.", "connection"
    ),
    declare_local(
        "COMMAND LIST [FILTERBY (MODULE name | ACLCAT category | PATTERN pattern)]",
        "List the names of the commands.",
        "connection",
    ),
    declare_help("COMMAND", "connection"),
    declare_local(
        "CONFIG GET pattern [pattern ...]",
        "Return this node's settings under Redis's names.",
        flags=ADMIN,
    ),
    declare_help("CONFIG"),
    declare_local(
        "INFO [section ...]", "Describe this node, even without a quorum.", flags=DANGEROUS
    ),
    declare_local("ROLE", "Return master, or slave if this node cannot serve.", flags=ADMIN | FAST),
    declare_local("TIME", "Return this node's time.", flags=FAST),
    declare_local("MULTI", "Start a transaction.", "transaction", FAST | NO_QUEUE),
    declare_local("EXEC", "Execute the queued commands atomically.", "transaction", NO_QUEUE),
    declare_local("DISCARD", "Discard the queued commands.", "transaction", FAST | NO_QUEUE),
    declare_local(
        "WATCH key [key ...]",
        "Make the next EXEC fail if one of these keys changes first.",
        "transaction",
        FAST | NO_QUEUE,
    ),
    declare_local("UNWATCH", "Stop watching all keys.", "transaction", FAST),
]
