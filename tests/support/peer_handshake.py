"""Runs the peer handshake against a real node."""

import socket

from tidelog_node.transport.handshake import Handshake


def connect_as_peer(node):
    return socket.create_connection((node.host, node.peer_port), timeout=30)


def is_accepted(node, secret, as_version_1_build=False, connection=None):
    """Return True if `node` completes a handshake with a peer that has `secret`."""
    handshake = Handshake(secret, True)
    if as_version_1_build:
        handshake.opening = handshake.opening[:-32] + bytes(32)
    with connection or connect_as_peer(node) as connection:
        connection.sendall(handshake.opening)
        try:
            while not handshake.is_complete and (data := connection.recv(4096)):
                connection.sendall(handshake.feed(data))
        except ConnectionError:
            return False
    return handshake.is_complete
