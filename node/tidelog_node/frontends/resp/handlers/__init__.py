"""The handlers of the commands that a connection executes itself, by command name."""

from typing import Final

from tidelog_node.frontends.resp.handlers import (
    acl_diagnosis,
    auth,
    client,
    client_modes,
    cluster,
    command_info,
    connection,
    diagnosis,
    info,
    subscriptions,
    transactions,
    wait,
)

HANDLERS: Final = (
    connection.HANDLERS
    | command_info.HANDLERS
    | client.HANDLERS
    | client_modes.HANDLERS
    | cluster.HANDLERS
    | wait.HANDLERS
    | info.HANDLERS
    | diagnosis.HANDLERS
    | auth.HANDLERS
    | acl_diagnosis.HANDLERS
    | subscriptions.HANDLERS
    | transactions.HANDLERS
)
