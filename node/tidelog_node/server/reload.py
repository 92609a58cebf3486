"""SIGHUP: reads the configuration again, and applies its secrets, certificates and log level."""

import asyncio
import dataclasses
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Final

import structlog

from tidelog_node.errors import StartError
from tidelog_node.frontends.auth.user_cache import UserCache
from tidelog_node.frontends.node import Node
from tidelog_node.server import log_config, preflight
from tidelog_node.settings import Settings
from tidelog_node.transport.tls import TlsContexts, load_tls_contexts

_RELOADED_FIELDS: Final = (
    "password",
    "peer_secret",
    "local_peer_secret",
    "second_peer_secret",
    "tls",
    "log_level",
)

log = structlog.get_logger()


class ConfigReloader:
    """A configuration with any mistake is rejected whole, and the node keeps the one it has."""

    def __init__(self, node: Node, users: UserCache, load_settings: Callable[[], Settings]) -> None:
        self._node = node
        self._users = users
        self._load_settings = load_settings

    async def run_forever(self, requested: asyncio.Event) -> None:
        while await requested.wait():
            requested.clear()
            try:
                settings, tls_contexts = await asyncio.to_thread(self._read_configuration)
            except StartError as error:
                log.error(f"the configuration was not reloaded: {error}")
                continue
            except Exception as error:  # If this task ended, every later SIGHUP would be lost.
                log.error(f"the configuration was not reloaded: {error!r}")
                continue
            log_config.set_log_level(settings.log_level)
            if settings.has_peers or len(self._node.get_status().members) > 1:
                _warn_of_skipped_steps(self._node.settings, settings)
            self._node.reconfigure(settings, tls_contexts)
            self._users.reload_node_password()
            log.info("reloaded the configuration")

    def _read_configuration(self) -> tuple[Settings, TlsContexts | None]:
        loaded = self._load_settings()
        changes = {name: getattr(loaded, name) for name in _RELOADED_FIELDS}
        settings = dataclasses.replace(self._node.settings, **changes)
        if not settings.peer_secrets[0]:
            # A node that was started alone may have gained peers, which share its local secret.
            secret, second_secret = self._node.settings.peer_secrets
            settings = dataclasses.replace(
                settings, local_peer_secret=secret, second_peer_secret=second_secret
            )
        preflight.check_exposure(settings)
        if self._node.settings.password and not settings.password:
            raise StartError("it would remove the password; restart the node to do that")
        if self._node.settings.tls and not settings.tls:
            raise StartError(
                "it would turn TLS off; restart the node to do that, or set tls-optional to allow "
                "connections without TLS"
            )
        tls_contexts = load_tls_contexts(settings.tls)
        if tls_contexts and tls_contexts.certificate_expiry < datetime.now(UTC):
            raise StartError(f"the TLS certificate expired at {tls_contexts.certificate_expiry}")
        names = [field.name for field in dataclasses.fields(settings)]
        ignored_names = [name for name in names if getattr(loaded, name) != getattr(settings, name)]
        if ignored_names:
            log.warning("these changes need a restart", settings=",".join(ignored_names))
        return settings, tls_contexts


def _warn_of_skipped_steps(old: Settings, new: Settings) -> None:
    """Such a reload is not rejected, as it is also the way to rejoin peers that have changed."""
    if not set(old.peer_secrets).intersection(filter(None, new.peer_secrets)):
        log.warning(
            "the peer secret was replaced in one step, which disconnects the peers that lack the "
            "new one. If any do, write the old secret and then the new one to the file, and reload"
        )
    if not old.tls and new.tls and not new.tls.is_optional:
        log.warning(
            "TLS was required in one step, which disconnects the peers and clients that lack it. "
            "If any do, set tls-optional = true, and reload"
        )
