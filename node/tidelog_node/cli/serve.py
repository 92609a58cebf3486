"""`tidelog serve`: turns options and TIDELOG_* variables into settings, and runs one node."""

import dataclasses
import gc
import signal
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from tidelog_node.cli import server_parameters
from tidelog_node.cli.archive_options import add_archive_options, build_archive_settings
from tidelog_node.cli.config_file import read_config_file
from tidelog_node.cli.options import DEFAULTS, F, env_option
from tidelog_node.cli.secrets import find_secret, find_secrets, load_local_peer_secrets
from tidelog_node.cli.server_libraries import import_server_libraries
from tidelog_node.cli.server_parameters import ADDRESS, PATH
from tidelog_node.cli.stream_parameters import DURATION, format_duration
from tidelog_node.errors import StartError
from tidelog_node.keyspace.slots import SLOT_COUNT
from tidelog_node.limits import MIB
from tidelog_node.settings import Address, Settings, TlsSettings
from tidelog_node.versions import MAX_CLUSTER_VERSION, VERSION_1

_ARGUMENTS_KEY = "tidelog.arguments"
_WILDCARD_HOSTS = ("0.0.0.0", "::")


def _create_address_option(name: str, description: str) -> Callable[[F], F]:
    default = str(getattr(DEFAULTS, name))
    return env_option(
        f"--{name}", type=ADDRESS, default=default, help=f"Where to serve {description}."
    )


def _create_size_option(
    name: str, size_type: server_parameters.ParsedType, help: str
) -> Callable[[F], F]:
    default = server_parameters.format_size(getattr(DEFAULTS, name.replace("-", "_")))
    return env_option(f"--{name}", type=size_type, default=default, help=help)


def _add_password_options(command: F) -> F:
    for add_option in (
        env_option(
            "--secrets-dir", type=PATH, help="A directory in which unset secrets are generated."
        ),
        env_option("--password-file", type=PATH, help="A file that contains the password."),
        env_option("--password", help="The password of the default user."),
    ):
        command = add_option(command)
    return command


def _apply_config_file(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    if path is not None:
        context.default_map = read_config_file(path, serve_node)


_config_option = env_option(
    "--config",
    type=PATH,
    is_eager=True,
    expose_value=False,
    callback=_apply_config_file,
    help="A TOML file of options. Flags and variables take precedence.",
)


class _ServeCommand(click.Command):
    """Keeps its arguments, so that a reload can parse them again."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS_KEY] = list(args)
        return super().parse_args(ctx, args)


@click.command("serve", cls=_ServeCommand)
@_config_option
@env_option(
    "--id",
    "node_id",
    type=server_parameters.NODE_ID,
    help="This node's ID; required with several peers.",
)
@env_option(
    "--data", type=PATH, default=DEFAULTS.data_directory, help="This node's data directory."
)
@env_option(
    "--peers",
    type=server_parameters.PEERS,
    help="The peer addresses of all members, this one included.",
)
@env_option(
    "--peer-listen", type=ADDRESS, help="Where to listen for peers, if different from --peers."
)
@env_option(
    "--shard",
    type=click.IntRange(1, SLOT_COUNT),
    help="Make this node's cluster the shard with this ID.",
)
@env_option(
    "--join",
    type=server_parameters.ADDRESSES,
    help="Peer addresses of shard 1, for any other shard.",
)
@_create_address_option("resp", "Redis clients")
@_create_address_option("grpc", "gRPC")
@_create_address_option("http", "health checks, metrics and the dashboard")
@env_option("--sentinel", type=ADDRESS, help="Where to serve Sentinel clients; off unless set.")
@env_option(
    "--advertise", type=server_parameters.ADVERTISED, help="The address advertised to clients."
)
@env_option(
    "--http-host", type=server_parameters.HOST_NAMES, help="Additional host names for HTTP."
)
@_add_password_options
@env_option("--peer-secret", help="The secret that all members share.")
@env_option("--peer-secret-file", type=PATH, help="A file that contains the peer secret.")
@env_option("--tls-cert", type=PATH, help="A PEM certificate chain; enables TLS on every port.")
@env_option("--tls-key", type=PATH, help="The certificate's PEM private key.")
@env_option("--tls-ca", type=PATH, help="The CA certificate that verifies peers and clients.")
@env_option("--tls-client-certs", is_flag=True, help="Require a certificate from every client.")
@env_option("--tls-optional", is_flag=True, help="Also allow connections without TLS.")
@add_archive_options
@env_option(
    "--max-clients",
    type=click.IntRange(1),
    default=DEFAULTS.max_clients,
    help="The maximum number of RESP connections.",
)
@env_option(
    "--max-cluster-version",
    type=click.IntRange(VERSION_1, MAX_CLUSTER_VERSION),
    default=DEFAULTS.max_cluster_version,
    help="Keep the cluster at this version, so that an upgrade can be rolled back.",
)
@_create_size_option(
    "disk-reserve-bytes",
    server_parameters.create_size_type(0),
    "Reject new entries when free disk space is below this.",
)
@_create_size_option(
    "log-keep-bytes",
    server_parameters.create_size_type(0),
    "The maximum log size retained for a slow follower or archive.",
)
@_create_size_option(
    "cache-bytes",
    server_parameters.create_size_type(0),
    "The memory for recently used keys and their values.",
)
@_create_size_option(
    "checkpoint-bytes",
    server_parameters.create_size_type(1, 4096 * MIB),
    "The bytes of changes between checkpoints.",
)
@_create_size_option(
    "segment-bytes",
    server_parameters.create_size_type(1, 16 * MIB),
    "The size of a stream's storage segments.",
)
@env_option(
    "--digest-interval",
    "digest_interval_ms",
    type=DURATION,
    default=format_duration(DEFAULTS.digest_interval_ms),
    help="How often the replicas compare their data; 0 for never.",
)
@env_option(
    "--slowlog-threshold",
    "slowlog_threshold_ms",
    type=DURATION,
    default=format_duration(DEFAULTS.slowlog_threshold_ms),
    help="The latency from which SLOWLOG and LATENCY record a command.",
)
@env_option("--log-format", type=click.Choice(["text", "json"], False), default="text")
@env_option("--log-level", type=click.Choice(["debug", "info", "warning"], False), default="info")
@env_option("--stop-with-stdin", is_flag=True, help="Stop when standard input closes.")
def serve_node(**options: Any) -> None:
    """Run one node.

    With no --id and --peers it is a durable single node, which can grow into a cluster later.
    """
    # SIGHUP would end the process. It stays pending until the server has installed its handler.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGHUP])
    server_parameters.reject_cluster_directory(options["data"])
    settings = _add_local_peer_secrets(build_settings(options), generate=True)
    gc.disable()  # Imports allocate many objects and no garbage. The server re-enables it.
    import_server_libraries()
    from tidelog_node.server import log_config, process

    as_json = options["log_format"] == "json"
    log_config.configure_logging(settings.node_id, as_json, settings.log_level)
    arguments = click.get_current_context().meta[_ARGUMENTS_KEY]
    process.run_node(settings, options["stop_with_stdin"], partial(_reload_settings, arguments))


def _reload_settings(arguments: list[str]) -> Settings:
    """A secret that has gone missing is an error now: a generated one would split the cluster."""
    try:
        with serve_node.make_context("serve", list(arguments)) as context:
            return _add_local_peer_secrets(build_settings(context.params, False), generate=False)
    except click.ClickException as error:
        raise StartError(error.format_message()) from None


def _add_local_peer_secrets(settings: Settings, generate: bool) -> Settings:
    if settings.peer_secret:
        return settings
    secret, second_secret = load_local_peer_secrets(settings.has_peers, generate)
    return dataclasses.replace(settings, local_peer_secret=secret, second_peer_secret=second_secret)


@click.command("password")
@_config_option
@_add_password_options
def print_password(
    password: str | None, password_file: Path | None, secrets_dir: Path | None
) -> None:
    """Print the password that this node requires."""
    secret = find_secret("password", password, password_file, secrets_dir)
    if not secret:
        raise click.ClickException("no password is set")
    click.echo(secret)


def build_settings(options: dict[str, Any], generate_secrets: bool = True) -> Settings:
    node_id, peers = _resolve_membership(options["node_id"], options["peers"])
    if (options["shard"] or 1) > 1 and not options["join"]:
        raise click.ClickException("--shard above 1 needs --join, with peer addresses of shard 1")
    secrets_directory = options["secrets_dir"]
    # These options are passed unchanged to the setting of the same name.
    passthrough_names = ["peer_listen", "resp", "grpc", "http", "sentinel"]
    passthrough_names += ["max_clients", "max_cluster_version", "log_level"]
    passthrough_names += [name for name in options if name.endswith(("_bytes", "_ms"))]
    peer_secret, second_peer_secret = find_secrets(
        "peer-secret",
        options["peer_secret"],
        options["peer_secret_file"],
        secrets_directory,
        generate_secrets,
    )
    settings = Settings(
        data_directory=options["data"],
        node_id=node_id,
        peers=peers,
        shard_id=options["shard"] or 0,
        join_addresses=options["join"] or (),
        http_hosts=options["http_host"] or (),
        archive=build_archive_settings(options),
        tls=_build_tls_settings(options),
        password=find_secret(
            "password",
            options["password"],
            options["password_file"],
            secrets_directory,
            generate_secrets,
        ),
        peer_secret=peer_secret,
        second_peer_secret=second_peer_secret,
        **{name: options[name] for name in passthrough_names},
    )
    return dataclasses.replace(
        settings,
        advertised_addresses=_resolve_advertised_addresses(settings, options["advertise"] or {}),
    )


def _resolve_membership(
    node_id: int | None, peers: dict[int, Address] | None
) -> tuple[int, dict[int, Address]]:
    if peers is None:
        node_id = node_id or DEFAULTS.node_id
        return node_id, {node_id: DEFAULTS.peer_listen_address}
    if node_id is None:
        if len(peers) > 1:
            raise click.ClickException("--peers lists several nodes; use --id to select this one")
        [node_id] = peers
    if node_id not in peers:
        raise click.ClickException(f"--peers must list this node too: add {node_id}=HOST:PORT")
    for address in peers.values():
        if address.host in _WILDCARD_HOSTS:
            raise click.ClickException(
                f"peers cannot connect to {address}; give a real host in --peers, "
                f"and listen with --peer-listen {address}"
            )
    return node_id, peers


def _build_tls_settings(options: dict[str, Any]) -> TlsSettings | None:
    parts = [options[f"tls_{name}"] for name in ("cert", "key", "ca", "client_certs", "optional")]
    if not any(parts):
        return None
    tls = TlsSettings(*parts)
    if not (tls.certificate and tls.key):
        raise click.ClickException("TLS needs both --tls-cert and --tls-key")
    if tls.require_client_certificates and not tls.authority:
        raise click.ClickException("--tls-client-certs needs --tls-ca, to verify the certificates")
    return tls


def _resolve_advertised_addresses(
    settings: Settings, overrides: dict[str, Any]
) -> dict[str, Address]:
    """Return each front end's advertised address: from `overrides`, or its listen address."""
    # Clients cannot connect to a wildcard address, so use this node's peer host instead.
    peer_address = settings.peers[settings.node_id]
    default_host = (
        socket.gethostname() if peer_address == DEFAULTS.peer_listen_address else peer_address.host
    )
    return {
        name: overrides.get(name)
        or Address(overrides.get("") or (default_host if host in _WILDCARD_HOSTS else host), port)
        for name, (host, port) in settings.front_end_addresses.items()
    }


COMMANDS: list[click.Command] = [serve_node, print_password]
