"""Compares the replicas' digests on a schedule."""

import asyncio
import time
from typing import Final

import structlog

from tidelog_node.frontends.node import Node
from tidelog_node.replication.admin import AdminError

_POLL_SECONDS: Final = 1.0

log = structlog.get_logger()


async def run_digest_schedule(node: Node) -> None:
    """The leader starts each comparison, and every node logs a result that differs from its own."""
    interval_ms = node.settings.digest_interval_ms
    # Periods are counted from the Unix epoch, so restarts and elections do not postpone one.
    last_period = _get_period(interval_ms)
    reported_ids: list[int] = []
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        period = _get_period(interval_ms)
        if period != last_period and node.is_ready:
            last_period = period
            if node.get_status().role == "leader":
                try:
                    index, digests = await node.admin.compute_digests()
                    log.info("compared the replicas", index=index, replica_count=len(digests))
                except AdminError as error:
                    log.warning("the scheduled comparison of the replicas failed", error=str(error))
        differing_ids = node.admin.list_differing_replicas()
        if differing_ids and differing_ids != reported_ids:
            log.error(
                "this node's data differs from that of other replicas; run `tidelog digest`, and "
                "replace the node whose digest is in the minority",
                node_ids=",".join(map(str, differing_ids)),
            )
        reported_ids = differing_ids


def _get_period(interval_ms: int) -> int:
    return int(time.time() * 1000) // interval_ms if interval_ms else 0
