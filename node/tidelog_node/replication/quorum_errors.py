"""The two errors with which a command fails when this node cannot reach a quorum."""

from typing import Final

from tidelog_node.protocol.replies import CommandError

NOT_EXECUTED: Final = CommandError(
    b"NOQUORUM this node cannot reach a majority of the cluster; the command was not executed"
)
OUTCOME_UNKNOWN: Final = CommandError(
    b"UNCERTAIN this node lost touch with the cluster; the command may have taken effect"
)
