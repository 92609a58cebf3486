"""Validates the `Host` header, to prevent DNS rebinding.

A web page can resolve its own domain name to this node's address, and then read the node as its own
origin. The browser still sends that name as `Host`. An IP address cannot be rebound.
"""

import ipaddress
import re

from tidelog_node.settings import Settings

_HOST_HEADER = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:]+?)\.?)(?::[0-9]*)?")


class HostAllowlist:
    """Allows IP addresses, `localhost`, and the host names in the node's settings."""

    def __init__(self, settings: Settings) -> None:
        own_addresses = [
            settings.http,
            settings.peers[settings.node_id],
            *settings.advertised_addresses.values(),
        ]
        names = ["localhost", *settings.http_hosts, *(address.host for address in own_addresses)]
        self._names = {name.lower().removesuffix(".") for name in names}

    def is_allowed(self, header: str | None) -> bool:
        if header is None:  # Browsers always send it, but some health checks do not.
            return True
        match = _HOST_HEADER.fullmatch(header.lower())
        if match is None:
            return False
        host = match[1] or match[2]
        try:
            ipaddress.ip_address(host)
        except ValueError:
            return host in self._names
        return True
