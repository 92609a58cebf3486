"""The network origin of a login attempt."""

from typing import Any, NamedTuple

from tidelog_node.settings import Address


class ClientAddress(NamedTuple):
    """A client's remote address, and the port that it connected to."""

    # "resp", "sentinel", "grpc" or "http".
    port_name: str
    # The remote end of the connection, as HOST:PORT.
    address: str

    @classmethod
    def from_socket(cls, port_name: str, peer_name: tuple[Any, ...] | None) -> "ClientAddress":
        """`peer_name` is None once the connection has closed."""
        return cls(port_name, str(Address(*peer_name[:2])) if peer_name else "")

    @property
    def host(self) -> str:
        return self.address.rpartition(":")[0]
