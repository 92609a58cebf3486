"""redis-py connections whose retries follow a failover.

When redis-py retries a command, it reconnects to the same address without asking Sentinel. If that
node is down, every retry fails. Pass one of these classes as `connection_class` to `master_for`.
"""

import socket

import redis.asyncio.sentinel
import redis.sentinel


class FailoverConnection(redis.sentinel.SentinelManagedConnection):
    """Asks Sentinel for the leader's address before each attempt to connect."""

    def _connect(self) -> socket.socket:
        self.host, self.port = self.connection_pool.get_master_address()
        connected_socket: socket.socket = super()._connect()
        return connected_socket


class AsyncFailoverConnection(redis.asyncio.sentinel.SentinelManagedConnection):
    """`FailoverConnection` for `redis.asyncio`."""

    async def _connect(self) -> None:
        self.host, self.port = await self.connection_pool.get_master_address()
        await super()._connect()
