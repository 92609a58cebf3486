"""Accepts and opens the TCP connections between this node and its peers."""

import asyncio
import ssl
import time
from collections.abc import Callable
from functools import partial
from typing import Final

from tidelog_node.rate_limited_logger import RateLimitedLogger
from tidelog_node.settings import Address
from tidelog_node.transport.dialer import Dialer
from tidelog_node.transport.link_handler import LinkHandler
from tidelog_node.transport.listener import Listener, ListenerOptions
from tidelog_node.transport.tcp_link import TcpLink
from tidelog_node.transport.tls import TlsHolder, get_peer_advice

_MAX_UNAUTHENTICATED_PEERS: Final = 64


class PeerTransport:
    """Owns the peer sockets. `on_failure` receives any exception that `handler` raises."""

    def __init__(
        self,
        handler: LinkHandler,
        secrets: tuple[str, str],
        tls: TlsHolder,
        on_failure: Callable[[BaseException], None],
    ) -> None:
        self._tls = tls
        self._dialer = Dialer(tls)
        self._listener: Listener | None = None
        self._links: set[TcpLink] = set()
        self._dial_tasks: dict[str, asyncio.Task[None]] = {}
        self._log = RateLimitedLogger(lambda: int(time.monotonic() * 1000))
        self._handler = handler
        self._secrets = secrets
        self._on_failure = on_failure

    def listen(self, address: Address) -> None:
        """Accept connections on `address`. Raises OSError if it cannot be bound."""
        options = ListenerOptions(
            "peer",
            partial(self._create_link, self._handler, False),
            TcpLink.is_authenticated,
            self._tls,
            max_unauthenticated=_MAX_UNAUTHENTICATED_PEERS,
        )
        self._listener = Listener(address, options)

    def dial(self, address: str, handler: LinkHandler | None = None) -> None:
        """Start to connect to `address`, unless an attempt is in progress."""
        if address not in self._dial_tasks:
            connection = self._connect_to_peer(address, handler or self._handler)
            self._dial_tasks[address] = asyncio.create_task(connection)

    def set_secrets(self, secrets: tuple[str, str]) -> None:
        """Also close the links that `secrets` or the TLS contexts forbid. They are dialed again."""
        self._secrets = secrets
        for link in list(self._links):
            if not link.is_permitted(secrets, self._tls.allows_plaintext()):
                link.close()

    def close(self) -> None:
        """Close every socket, without notifying the handler."""
        if self._listener is not None:
            self._listener.close()
        for task in self._dial_tasks.values():
            task.cancel()
        while self._links:
            self._links.pop().close()

    def _create_link(self, handler: LinkHandler, is_outbound: bool) -> TcpLink:
        return TcpLink(
            handler, self._secrets, self._links, self._log, self._on_failure, is_outbound
        )

    async def _connect_to_peer(self, address: str, handler: LinkHandler) -> None:
        create_link = partial(self._create_link, handler, True)
        try:
            await self._dialer.connect(Address.parse(address), create_link)
        except ssl.SSLError as error:
            event = f"TLS with a peer failed: {get_peer_advice(error)}"
            self._log.warn(event, address=address, error=str(error))
        except OSError:
            pass  # The peer is reported as unreachable, and is dialed again soon.
        finally:
            del self._dial_tasks[address]
