"""The peer handshake, with both sides in memory."""

import pytest

from tidelog_node.transport.framing import PeerProtocolError
from tidelog_node.transport.handshake import Handshake


def test_handshake_succeeds_without_sending_secret():
    dialer, listener = Handshake("open sesame", True), Handshake("open sesame", False)
    assert listener.feed(dialer.opening) == b""
    proof = dialer.feed(listener.opening)
    answer = listener.feed(proof)
    assert dialer.feed(answer + b"first frame") == b""
    assert dialer.is_complete and listener.is_complete
    assert dialer.trailing_data == b"first frame"
    assert b"open sesame" not in dialer.opening + listener.opening + proof + answer


def test_handshake_rejects_different_secret():
    dialer, listener = Handshake("one", True), Handshake("two", False)
    with pytest.raises(PeerProtocolError, match="TIDELOG_PEER_SECRET"):
        listener.feed(dialer.opening + dialer.feed(listener.opening))


def test_handshake_rejects_replayed_proof():
    dialer, listener = Handshake("secret", True), Handshake("secret", False)
    recorded = dialer.opening + dialer.feed(listener.opening)
    with pytest.raises(PeerProtocolError, match="secret"):
        Handshake("secret", False).feed(recorded)


def test_handshake_reports_unsupported_version():
    opening = Handshake("", True).opening.replace(b"peer\x01", b"peer\x09", 1)
    with pytest.raises(PeerProtocolError, match="at version 9, and this build supports up to"):
        Handshake("", False).feed(opening)
