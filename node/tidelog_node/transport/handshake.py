"""The handshake in which two nodes check versions and prove the peer secret without sending it.

Each side sends an opening: the protocol name, its cluster version and a random challenge. The
dialer then sends an HMAC of both openings, and the listener sends its own only if that is valid. A
build rejects a version above its own, and so logs why an upgraded cluster excludes it.
"""

import hmac
import secrets

from tidelog_node.transport.framing import PeerProtocolError
from tidelog_node.transport.tls import TLS_HANDSHAKE_RECORD
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

_PROTOCOL_NAME = b"tidelog-peer"
_CHALLENGE_BYTES = 32
# Starts the challenge of every build that never has an empty secret. Version 1 builds send random
# bytes here, and do not interpret them.
_HAS_SECRET_MARKER = b"\xffsecret\xff"
_OPENING_BYTES = len(_PROTOCOL_NAME) + 1 + _CHALLENGE_BYTES
_PROOF_BYTES = 32


class Handshake:
    """One side of the handshake. It does no I/O: send `opening`, then call `feed`."""

    def __init__(
        self,
        secret: str,
        is_outbound: bool,
        cluster_version: int = VERSION_1,
        accepts_empty_secret: bool = False,
        second_secret: str = "",
    ) -> None:
        challenge = _HAS_SECRET_MARKER + secrets.token_bytes(
            _CHALLENGE_BYTES - len(_HAS_SECRET_MARKER)
        )
        self.opening = _PROTOCOL_NAME + bytes([cluster_version]) + challenge
        # True if the peer is a version 1 build, and so proves the empty secret instead.
        self.uses_empty_secret = False
        self._accepts_empty_secret = accepts_empty_secret
        self.is_complete = False
        # The bytes that were received after the peer's proof.
        self.trailing_data = b""
        # The secret that both sides prove. A listener switches to the one that the dialer proves.
        self.secret = secret
        self._second_secret = "" if is_outbound else second_secret
        self._is_outbound = is_outbound
        self._received = b""
        self._has_sent_proof = False

    def feed(self, data: bytes) -> bytes:
        """Consume `data` from the peer, and return the bytes to send."""
        self._received += data
        if len(self._received) < _OPENING_BYTES:
            return b""
        self._check_opening()
        if self._accepts_empty_secret and not self._received.startswith(
            _HAS_SECRET_MARKER, len(_PROTOCOL_NAME) + 1
        ):
            self.uses_empty_secret = True
            self.secret = ""
        proof_end = _OPENING_BYTES + _PROOF_BYTES
        if len(self._received) >= proof_end:
            proof = self._received[_OPENING_BYTES:proof_end]
            if self._second_secret and not self._is_valid_proof(proof):
                self.secret = self._second_secret
            if not self._is_valid_proof(proof):
                raise PeerProtocolError(
                    "its peer secret differs; set the same TIDELOG_PEER_SECRET on all nodes. To "
                    "rotate it, put both secrets in each --peer-secret-file, and reload"
                )
            self.is_complete = True
            self.trailing_data = self._received[proof_end:]
        if self._has_sent_proof or not (self._is_outbound or self.is_complete):
            return b""
        self._has_sent_proof = True
        return self._compute_proof(by_dialer=self._is_outbound)

    def _check_opening(self) -> None:
        if self._received.startswith(TLS_HANDSHAKE_RECORD):
            raise PeerProtocolError(
                "it uses TLS, and this node does not; set the TLS options here too, with "
                "--tls-optional on every node until all have them"
            )
        if not self._received.startswith(_PROTOCOL_NAME):
            raise PeerProtocolError("it does not speak the peer protocol; check --peers and TLS")
        version = self._received[len(_PROTOCOL_NAME)]
        if version > MAX_CLUSTER_VERSION:
            raise PeerProtocolError(
                f"its cluster is at version {version}, and this build supports up to "
                f"{MAX_CLUSTER_VERSION}; upgrade this node"
            )

    def _is_valid_proof(self, proof: bytes) -> bool:
        return hmac.compare_digest(proof, self._compute_proof(by_dialer=not self._is_outbound))

    def _compute_proof(self, by_dialer: bool) -> bytes:
        peer_opening = self._received[:_OPENING_BYTES]
        openings = self.opening + peer_opening if self._is_outbound else peer_opening + self.opening
        role = b"dialer" if by_dialer else b"listener"
        return hmac.digest(self.secret.encode(), role + openings, "sha256")
