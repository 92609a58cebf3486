"""The interface of a connection to a peer. TCP and the simulated network both implement it."""

from mypy_extensions import mypyc_attr


@mypyc_attr(allow_interpreted_subclasses=True)
class Link:
    """An authenticated connection. Frames arrive whole, but may be lost or reordered.

    It is a base class so that compiled calls are direct.
    """

    def __init__(self, is_outbound: bool) -> None:
        # True if this node opened the connection.
        self.is_outbound = is_outbound

    def send(self, frame: bytes, is_urgent: bool) -> None:
        """Queue `frame`. An urgent frame must be small, and is sent ahead of queued frames."""
        raise NotImplementedError

    def is_send_buffer_full(self) -> bool:
        """Return True while the send buffer is full."""
        raise NotImplementedError

    def close(self) -> None:
        """Close the connection. The handler's `on_link_closed` is called later."""
        raise NotImplementedError
