"""The credentials of a login attempt, and their HTTP Basic encoding."""

import binascii
from base64 import b64decode
from typing import NamedTuple

from tidelog_node.acl.accounts import DEFAULT_USER, hash_password
from tidelog_node.frontends.auth.client_address import ClientAddress


class Credentials(NamedTuple):
    """A user name and password, and the client that sent them."""

    user_name: bytes
    # The SHA-256 of the password, or None if the authorization header is malformed.
    sha256: bytes | None
    client: ClientAddress


def parse_authorization(authorization: str, client: ClientAddress) -> Credentials:
    """Parse a `Basic` authorization header. A malformed one yields credentials that always fail."""
    scheme, _, encoded = authorization.strip().partition(" ")
    try:
        user_name, colon, password = b64decode(encoded.strip(), validate=True).partition(b":")
    except (binascii.Error, ValueError):
        return Credentials(b"", None, client)
    if scheme.lower() != "basic" or not colon:
        return Credentials(b"", None, client)
    return Credentials(user_name or DEFAULT_USER, hash_password(password), client)
