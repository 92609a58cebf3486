"""Checks that one source server holds all its data, and stays the same server during an import."""

import time
from contextlib import closing
from typing import NamedTuple

from tidelog_node.migration.connection import Endpoint, RedisConnection, ServerError

_MIN_REDIS_VERSION = (6, 2)
CATCH_UP_TIMEOUT_S = 5.0
_POLL_INTERVAL_SECONDS = 0.05
_MAX_REPLICATION_DEPTH = 16


class ServerIdentity(NamedTuple):
    """Changes when a server restarts or fails over, or when its address reaches another server."""

    run_id: str
    is_replica: bool
    # A replica's replication ID. That of a primary also changes when its first replica attaches.
    replication_id: str


def read_server_mode(connection: RedisConnection) -> str:
    """Return "standalone" or "cluster". Raises ServerError for any other kind of server."""
    info = connection.read_info("server")
    # Valkey has `server_mode` instead of `redis_mode`.
    mode = info.get("server_mode") or info.get("redis_mode")
    if mode == "sentinel":
        raise ServerError("the source is a Sentinel; name the primary or a replica")
    if mode not in ("standalone", "cluster") or "run_id" not in info:
        raise ServerError(
            f"{connection.name} is not a standalone or cluster server, and a proxy may list "
            "only some keys; name the Redis server itself"
        )
    version = info.get("redis_version", "0")
    if tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < _MIN_REDIS_VERSION:
        raise ServerError(f"the source is Redis {version}, and 6.2 or later is needed")
    return mode


def read_identity(connection: RedisConnection) -> ServerIdentity:
    return _get_identity(_read_status(connection))


def check_identity(connection: RedisConnection, expected: ServerIdentity) -> None:
    actual = read_identity(connection)
    if actual.run_id != expected.run_id:
        raise ServerError(
            f"{connection.name} changed its run_id from {expected.run_id} to {actual.run_id}: "
            "it restarted, or its address reaches several servers"
        )
    if actual != expected:
        raise ServerError(f"{connection.name} failed over or was resynchronized; run this again")


def wait_for_replication(connection: RedisConnection) -> None:
    """If the server is a replica, wait until it reaches its primary's current offset.

    The offset is read from the primary, because a replica cannot measure its own lag, and reports
    its link as up for a minute after the primary's last message.
    """
    status = _read_status(connection)
    if not _is_replica(status):
        return
    primary_status = _read_primary_status(connection, status)
    primary_offset = int(primary_status["master_repl_offset"])
    deadline = time.monotonic() + CATCH_UP_TIMEOUT_S
    while _is_replica(status) and status["master_replid"] == primary_status["master_replid"]:
        lag_bytes = primary_offset - int(status["slave_repl_offset"])
        if lag_bytes <= 0:
            return
        if time.monotonic() > deadline:
            raise ServerError(
                f"{connection.name} is a replica that still lags {lag_bytes:,} bytes behind "
                f"its primary after {CATCH_UP_TIMEOUT_S:g} s; name the primary"
            )
        time.sleep(_POLL_INTERVAL_SECONDS)
        status = _read_status(connection)
    raise ServerError(f"{connection.name} has not synchronized with its current primary")


def _read_primary_status(connection: RedisConnection, status: dict[str, str]) -> dict[str, str]:
    """Return the status of the server at the head of the replication chain."""
    for _ in range(_MAX_REPLICATION_DEPTH):
        endpoint = Endpoint(status["master_host"], int(status["master_port"]))
        with closing(connection.create_peer_connection("upstream server", endpoint)) as upstream:
            try:
                status = _read_status(upstream)
            except ServerError as error:
                message = f"{connection.name} is a replica whose lag cannot be measured: {error}"
                raise type(error)(message) from None
        if not _is_replica(status):
            return status
    raise ServerError(f"{connection.name} is a replica in a chain that has no primary")


def _read_status(connection: RedisConnection) -> dict[str, str]:
    """Return the server's INFO. Raises ServerError if that shows its data to be incomplete."""
    status = connection.read_info("server", "persistence", "replication")
    if "role" not in status:
        raise ServerError(
            f"{connection.name} does not report its role; name the Redis server itself"
        )
    if "1" in (status.get("loading"), status.get("async_loading")):
        raise ServerError(f"{connection.name} is still loading its data")
    if _is_replica(status):
        if status.get("master_sync_in_progress") == "1":
            raise ServerError(f"{connection.name} is a replica that has not finished synchronizing")
        if status.get("master_link_status") != "up":
            raise ServerError(f"{connection.name} is a replica whose link to its primary is down")
    return status


def _is_replica(status: dict[str, str]) -> bool:
    return status["role"] != "master"


def _get_identity(status: dict[str, str]) -> ServerIdentity:
    is_replica = _is_replica(status)
    replication_id = status["master_replid"] if is_replica else ""
    return ServerIdentity(status.get("run_id", ""), is_replica, replication_id)
