"""Imports the server's libraries without the parts that are slow to load and that it never uses."""

import os
import sys
from importlib import import_module


def import_server_libraries() -> None:
    """Call this before anything else imports them, and before any thread starts."""
    _import_structlog_without_rich()
    _import_aiohttp_without_root_certificates()


def _import_structlog_without_rich() -> None:
    """structlog imports rich if it can, for a console renderer."""
    if "rich" not in sys.modules:
        sys.modules["rich"] = None  # type: ignore[assignment]
        try:
            import_module("structlog")
        finally:
            del sys.modules["rich"]


def _import_aiohttp_without_root_certificates() -> None:
    """aiohttp parses all public root certificates on import, for its HTTP client."""
    original_path = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    try:
        import_module("aiohttp")
    finally:
        if original_path is None:
            del os.environ["SSL_CERT_FILE"]
        else:
            os.environ["SSL_CERT_FILE"] = original_path
