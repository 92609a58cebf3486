"""Opens connections to peers, so that one peer's slow name lookup delays no other peer."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Final

from tidelog_node.settings import Address
from tidelog_node.transport.listener import enable_keepalive
from tidelog_node.transport.tls import TlsHolder

_CONNECT_TIMEOUT_SECONDS: Final = 2.0
# Exceeds the member count of any cluster. Threads start on demand.
_MAX_LOOKUP_THREADS: Final = 64


class Dialer:
    """Resolves host names on its own threads, and connects with optional TLS."""

    def __init__(self, tls: TlsHolder) -> None:
        self._tls = tls
        # The event loop's own resolver runs only two lookups at a time.
        self._resolver = ThreadPoolExecutor(_MAX_LOOKUP_THREADS, "resolver")

    async def connect(self, address: Address, create_protocol: Callable[[], Any]) -> None:
        """Try each IP address of `address` in turn. Raise the OSError of the last.

        The lookup has no timeout: it cannot be cancelled, so retries would only accumulate.
        """
        lookup = partial(socket.getaddrinfo, *address, type=socket.SOCK_STREAM)
        try:
            endpoints = await asyncio.get_running_loop().run_in_executor(self._resolver, lookup)
        except UnicodeError:
            raise OSError(f"{address.host!r} is not a valid host name") from None
        for index, (family, _, _, _, endpoint) in enumerate(endpoints):
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                    return await self._open_connection(
                        family, endpoint, address.host, create_protocol
                    )
            except OSError as error:
                if isinstance(error, ssl.SSLError) or index == len(endpoints) - 1:
                    raise

    async def _open_connection(
        self, family: int, endpoint: Any, host_name: str, create_protocol: Callable[[], Any]
    ) -> None:
        connect = partial(
            asyncio.get_running_loop().create_connection,
            create_protocol,
            *endpoint[:2],
            family=family,
        )
        contexts, transport = self._tls.contexts, None
        if contexts is not None:
            try:
                transport, _ = await connect(ssl=contexts.client, server_hostname=host_name)
            except (ssl.SSLError, ConnectionResetError) as error:
                # A wrong certificate must show now, and not only once TLS is required.
                if isinstance(error, ssl.SSLCertVerificationError) or not contexts.is_optional:
                    raise
        if transport is None:
            transport, _ = await connect()
        if not transport.is_closing():
            enable_keepalive(transport.get_extra_info("socket"))
