"""TLS contexts for every port, from one certificate, its key and an optional authority."""

import ssl
from dataclasses import dataclass
from datetime import datetime
from typing import Final

from tidelog_node.errors import StartError
from tidelog_node.settings import TlsSettings

# The first byte of a TLS connection. No protocol of any port starts with it.
TLS_HANDSHAKE_RECORD: Final = b"\x16"


@dataclass(frozen=True)
class TlsContexts:
    """The loaded files of a `TlsSettings`."""

    # For the RESP, Sentinel, HTTP and peer ports.
    server: ssl.SSLContext
    grpc_server: ssl.SSLContext
    # For connections to peers.
    client: ssl.SSLContext
    is_optional: bool
    certificate_expiry: datetime


class TlsHolder:
    """The contexts for new connections, which a reload replaces. None without TLS."""

    def __init__(self, contexts: TlsContexts | None = None) -> None:
        self.contexts = contexts

    def allows_plaintext(self) -> bool:
        return self.contexts is None or self.contexts.is_optional


def load_tls_contexts(tls: TlsSettings | None) -> TlsContexts | None:
    """Raise StartError if a file is unusable."""
    if tls is None:
        return None
    server, grpc_server = _create_listener_context(tls), _create_listener_context(tls)
    grpc_server.set_alpn_protocols(["h2"])
    client = _create_context(tls, ssl.PROTOCOL_TLS_CLIENT)
    return TlsContexts(server, grpc_server, client, tls.is_optional, check_grpc_certificate(tls))


def get_peer_advice(error: ssl.SSLError) -> str:
    """Return what the operator can do about `error`, which a connection to a peer raised."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return "its certificate must be current, name its host, and be signed by this --tls-ca"
    if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "it has no TLS; set --tls-optional here until every node has a certificate"
    return "compare the TLS options of both nodes"


def check_grpc_certificate(tls: TlsSettings) -> datetime:
    """Return the certificate's expiry. Raise StartError unless gRPC supports its key."""
    # Imported here because it is slow to load, and most nodes have no certificate.
    from cryptography import x509
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.x509.oid import PublicKeyAlgorithmOID

    try:
        certificate = x509.load_pem_x509_certificates(tls.certificate.read_bytes())[0]
        if certificate.public_key_algorithm_oid == PublicKeyAlgorithmOID.RSAES_PKCS1_v1_5:
            return certificate.not_valid_after_utc
        key = certificate.public_key()
    except (OSError, ValueError, UnsupportedAlgorithm) as error:
        problem = str(error)
    else:
        if not isinstance(key, ec.EllipticCurvePublicKey):
            algorithm = type(key).__name__.removesuffix("PublicKey").replace("RSA", "RSA-PSS")
        elif (algorithm := key.curve.name) in ("secp256r1", "secp384r1"):
            return certificate.not_valid_after_utc
        problem = f"gRPC does not support its {algorithm} key"
    raise StartError(
        f"cannot use the TLS certificate {tls.certificate}: {problem}. "
        "Use an RSA key, or an ECDSA key on the curve P-256 or P-384"
    )


def _create_listener_context(tls: TlsSettings) -> ssl.SSLContext:
    context = _create_context(tls, ssl.PROTOCOL_TLS_SERVER)
    if tls.require_client_certificates:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _create_context(tls: TlsSettings, protocol: int) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    try:
        # With no password given, OpenSSL would prompt for one and hang the start.
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        raise StartError(
            f"cannot use the TLS certificate {tls.certificate} with the key {tls.key}: "
            f"{_describe_error(error)}. Both must be PEM files, and the key unencrypted"
        ) from None
    # Without an authority, the nodes share one certificate, which is itself the trusted root.
    authority = tls.authority or tls.certificate
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    try:
        context.load_verify_locations(authority)
    except OSError as error:
        raise StartError(
            f"cannot use the TLS authority {authority}: {_describe_error(error)}"
        ) from None
    return context


def _describe_error(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return (error.reason or "not readable as PEM").lower().replace("_", " ")
    return str(error.strerror)
