"""Checks a node's listen addresses before it opens its data directory."""

import errno
import ipaddress
import os
import socket
from contextlib import ExitStack

from tidelog_node.errors import StartError
from tidelog_node.settings import Address, Settings


def check_exposure(settings: Settings) -> None:
    """Raise StartError if a non-loopback address lacks its password or peer secret."""
    listeners = [*settings.front_end_addresses.values(), settings.peer_listen_address]
    exposed = [address for address in listeners if not _is_loopback(address)]
    if not exposed:
        return
    missing = []
    if not settings.password:
        missing.append("a password for clients (set TIDELOG_PASSWORD or TIDELOG_PASSWORD_FILE)")
    if not settings.peer_secret and (settings.has_peers or settings.peer_listen_address in exposed):
        missing.append("a peer secret (set TIDELOG_PEER_SECRET or TIDELOG_PEER_SECRET_FILE)")
    if missing:
        raise StartError(
            f"listening on {exposed[0]}, beyond loopback, needs {' and '.join(missing)}"
        )


def check_ports(settings: Settings) -> None:
    """Raise StartError if a port cannot be bound, before this node contacts any peer."""
    listeners = {f"--{name}": address for name, address in settings.front_end_addresses.items()}
    if settings.has_peers:
        listeners["--peer-listen" if settings.peer_listen else "--peers"] = (
            settings.peer_listen_address
        )
    with ExitStack() as probes:  # All sockets stay open, to detect two options with the same port.
        for option, address in listeners.items():
            family, endpoint = _resolve_address(address)[0]
            try:
                probes.enter_context(socket.create_server((endpoint, address.port), family=family))
            except OSError as error:
                is_in_use = error.errno == errno.EADDRINUSE
                cause = "the port is in use" if is_in_use else os.strerror(error.errno or 0).lower()
                raise StartError(f"cannot listen on {address} ({option}): {cause}") from None


def _resolve_address(address: Address) -> list[tuple[socket.AddressFamily, str]]:
    try:
        endpoints = socket.getaddrinfo(*address, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError):
        raise StartError(f"cannot listen on {address}: the host name is unknown") from None
    # IPv4 first: a host name can resolve to an IPv6 address that the machine does not have.
    return sorted((family, str(endpoint[0])) for family, _, _, _, endpoint in endpoints)


def _is_loopback(address: Address) -> bool:
    return all(ipaddress.ip_address(host).is_loopback for _, host in _resolve_address(address))
