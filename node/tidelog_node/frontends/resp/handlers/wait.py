"""WAIT and WAITAOF.

The cluster presents itself as one master with replicas, so the replica count is the number of
copies of a write minus one. An acknowledged write is always synced on a majority. Additional copies
are counted from the synced indexes that the other nodes report.
"""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Final

from tidelog_node.cluster.status import NodeStatus
from tidelog_node.frontends.resp.connection import Connection, Handler
from tidelog_node.frontends.resp.replies import DeferredReply
from tidelog_node.protocol.arguments import parse_int, parse_int_at_least, parse_timeout_ms
from tidelog_node.protocol.replies import CommandError, Reply

_POLL_INTERVAL_SECONDS: Final = 0.02


def _count_synced_replicas(status: NodeStatus, log_index: int) -> int:
    voters = [member for member in status.members if member.role in ("leader", "follower")]
    copy_count = sum(member.synced_index >= log_index for member in status.members)
    return max(copy_count - 1, len(voters) // 2)


def _wait_for_replicas(
    connection: Connection,
    required_count: int,
    timeout_ms: int,
    build_reply: Callable[[int], Reply],
) -> Reply:
    node = connection.context.node
    status = node.get_status()
    # This node replies to a write when it applies it, so this index covers the client's writes.
    log_index = status.applied_index
    replica_count = _count_synced_replicas(status, log_index)
    if (
        replica_count >= required_count
        or connection.session.is_in_exec
        or connection.has_input_ended
    ):
        return build_reply(replica_count)

    async def poll_replicas() -> Reply:
        deadline = monotonic() + timeout_ms / 1000 if timeout_ms else float("inf")
        while (
            replica_count := _count_synced_replicas(node.get_status(), log_index)
        ) < required_count and monotonic() < deadline:
            await asyncio.sleep(min(_POLL_INTERVAL_SECONDS, deadline - monotonic()))
        return build_reply(replica_count)

    return DeferredReply(poll_replicas())


def _execute_wait(connection: Connection, args: list[bytes]) -> Reply:
    return _wait_for_replicas(connection, parse_int(args[1]), parse_timeout_ms(args[2]), int)


def _execute_waitaof(connection: Connection, args: list[bytes]) -> Reply:
    if parse_int(args[1]) not in (0, 1):
        raise CommandError(b"ERR value is out of range, value must between 0 and 1")
    required_count = parse_int_at_least(args[2], 0, b"ERR value is out of range, must be positive")
    return _wait_for_replicas(
        connection,
        required_count,
        parse_timeout_ms(args[3]),
        lambda replica_count: [1, replica_count],
    )


HANDLERS: Final = {"wait": Handler(_execute_wait), "waitaof": Handler(_execute_waitaof)}
