"""The interface through which the transport reports to the layer above it."""

from tidelog_node.transport.link import Link


class LinkHandler:
    """Receives the events of all links. It is a base class so that compiled calls are direct."""

    def get_cluster_version(self) -> int:
        """Return the cluster version to announce in a handshake."""
        raise NotImplementedError

    def accepts_empty_secret(self) -> bool:
        """Return True if a version 1 peer may authenticate with the empty secret."""
        raise NotImplementedError

    def on_link_opened(self, link: Link) -> None:
        """Called once the peer has authenticated."""
        raise NotImplementedError

    def on_frame(self, link: Link, frame: bytes) -> None:
        raise NotImplementedError

    def on_link_closed(self, link: Link) -> None:
        """Called whichever side closed `link`, even if the peer never authenticated."""
        raise NotImplementedError
