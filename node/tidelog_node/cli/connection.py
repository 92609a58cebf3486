"""The options that connect a command to a cluster, and the translation of client errors."""

import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.options import DEFAULTS, env_option
from tidelog_node.cli.secrets import find_secret
from tidelog_node.cli.server_parameters import PATH
from tidelog_node.limits import DATABASE_COUNT
from tidelog_node.text import escape_unprintable

if TYPE_CHECKING:
    from tidelog import Client

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_CONNECTION_OPTIONS = (
    env_option(
        "--address",
        "-a",
        default=str(DEFAULTS.grpc),
        metavar="HOST:PORT,...",
        help="The gRPC addresses of one or more nodes.",
    ),
    env_option(
        "--db", type=click.IntRange(0, DATABASE_COUNT - 1), default=0, help="The database number."
    ),
    env_option("--user", help="The user, if not the default one."),
    env_option("--password", help="The user's password."),
    env_option("--password-file", type=PATH, help="A file that contains the password."),
    env_option("--secrets-dir", type=PATH, help="A node's directory of generated secrets."),
    env_option("--tls", is_flag=True, help="Use TLS; implied by the other --tls options."),
    env_option("--tls-ca", type=_FILE, help="The CA certificate that verifies the nodes."),
    env_option("--tls-cert", type=_FILE, help="A PEM client certificate."),
    env_option("--tls-key", type=_FILE, help="The client certificate's private key."),
    env_option(
        "--timeout",
        type=click.FloatRange(0, 86400, min_open=True),
        default=10.0,
        metavar="SECONDS",
        help="The timeout of each request, including failover.",
    ),
)

_NO_QUORUM_HINT = (
    "Start the nodes that are down, which `tidelog status` lists. If a majority is running, give "
    "--address one of those nodes. If a majority is lost for good, see `tidelog recover --help`"
)
# What to do about an unavailable cluster, by a substring of the error. The first match applies.
_HINTS_BY_SUBSTRING = {
    "has no quorum": _NO_QUORUM_HINT,
    "cannot reach a majority": _NO_QUORUM_HINT,
    "CERTIFICATE_VERIFY_FAILED": "Give --tls-ca the authority that signed the node's certificate",
    "WRONG_VERSION_NUMBER": "That port does not use TLS: omit the --tls options",
    "Failed parsing HTTP/2": f"Give --address the gRPC port, by default {DEFAULTS.grpc.port}",
    "Socket closed": (
        "If the node is up, check that this is its gRPC port, and whether it needs --tls, "
        "or --tls-cert"
    ),
    "Connection refused": "Start the node, or give --address the gRPC address of a running one",
}
_UNAVAILABLE_HINT = "Check --address and the nodes' logs, or raise --timeout"
_HINTS_BY_KIND = {
    "WRONGPASS": "Check --user and the password; `tidelog password` prints a generated one",
    "NOPERM": "Give --user a user with that permission, or grant it with ACL SETUSER",
}


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Add the connection options to `command`, and pass it a client as its first argument.

    List this decorator last, so that these options come last in the help.
    """

    @functools.wraps(command)
    def run_with_client(**options: Any) -> None:
        # gRPC's log would duplicate the error message, less clearly.
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
        from tidelog import TidelogError

        try:
            with _create_client(options) as client:
                command(client, **options)
            sys.stdout.flush()
        except TidelogError as error:
            raise translate_error(error) from None
        except KeyboardInterrupt:
            sys.exit(ExitCode.INTERRUPTED)
        except BrokenPipeError:
            raise  # click exits silently.
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise CliError(f"{prefix}{error.strerror or error}") from None

    for add_option in reversed(_CONNECTION_OPTIONS):
        add_option(run_with_client)
    return run_with_client


def _create_client(options: dict[str, Any]) -> "Client":
    """Remove the connection options from `options`, and return a client that uses them."""
    import tidelog

    password_sources = [options.pop(name) for name in ("password", "password_file", "secrets_dir")]
    tls_files = [options.pop(name) for name in ("tls_ca", "tls_cert", "tls_key")]
    if bool(tls_files[1]) != bool(tls_files[2]):
        raise click.UsageError("--tls-cert and --tls-key must be given together")
    if any(tls_files):
        _check_tls_files(*tls_files)
    try:
        return tidelog.connect(
            options.pop("address"),
            password=find_secret("password", *password_sources) or None,
            tls=tidelog.Tls(*tls_files) if options.pop("tls") or any(tls_files) else None,
            **{name: options.pop(name) for name in ("db", "user", "timeout")},
        )
    except ValueError as error:
        raise click.UsageError(escape_unprintable(str(error))) from None


def _check_tls_files(authority: Path | None, certificate: Path | None, key: Path | None) -> None:
    """Fail early on an invalid file: gRPC would retry until the timeout, and not name the file."""
    import ssl

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        if authority:
            context.load_verify_locations(authority)
    except ssl.SSLError:
        raise click.UsageError(f"--tls-ca: {authority} holds no PEM certificate") from None
    try:
        if certificate:
            # With no password given, OpenSSL would prompt for one.
            context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise click.UsageError(
            f"{certificate} and {key} must be a PEM certificate and its own unencrypted key"
        ) from None


def translate_error(error: BaseException, outcome: str = "") -> CliError:
    """Return the CLI error for a client exception, with `outcome` appended to the message."""
    import tidelog

    message, code = str(error).removeprefix("ERR "), ExitCode.REJECTED
    if isinstance(error, tidelog.UnavailableError):
        code = ExitCode.UNAVAILABLE
        hints = (text for substring, text in _HINTS_BY_SUBSTRING.items() if substring in message)
        message = f"{message}. {next(hints, _UNAVAILABLE_HINT)}"
    elif isinstance(error, tidelog.UncertainError):
        code = ExitCode.UNCERTAIN
        outcome = outcome or "Check whether it took effect before you repeat it"
    elif isinstance(error, tidelog.NotFoundError):
        code = ExitCode.NOT_FOUND
    elif isinstance(error, tidelog.AccessError):
        code = ExitCode.DENIED
        if error.kind == "NOAUTH":
            message = "a password is required: set TIDELOG_PASSWORD, or give --password-file"
        elif error.kind in _HINTS_BY_KIND:
            message = f"{message.rstrip('.')}. {_HINTS_BY_KIND[error.kind]}"
    return CliError(f"{message.rstrip('.')}. {outcome}" if outcome else message, code)
