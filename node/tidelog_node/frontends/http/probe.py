"""The container health check. Exits with 0 if the node configured by TIDELOG_* is ready."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

from tidelog_node.settings import Address, Settings

_TIMEOUT_SECONDS = 3
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def main() -> None:
    host, port = Address.parse(os.environ.get("TIDELOG_HTTP") or str(Settings.http))
    host = _LOOPBACK_BY_WILDCARD.get(host, host)
    try:
        if certificate := os.environ.get("TIDELOG_TLS_CERT"):
            # The certificate need not name loopback, and nothing secret is sent or received.
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
            context.load_cert_chain(certificate, os.environ["TIDELOG_TLS_KEY"])
            connection: HTTPConnection = HTTPSConnection(
                host, port, timeout=_TIMEOUT_SECONDS, context=context
            )
        else:
            connection = HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
        connection.request("GET", "/readyz")
        response = connection.getresponse()
        print(response.read().decode(), end="")
    except (OSError, HTTPException) as error:
        sys.exit(f"the node at {host}:{port} does not respond: {error}")
    sys.exit(0 if response.status == 200 else 1)


if __name__ == "__main__":
    main()
