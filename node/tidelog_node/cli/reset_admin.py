"""`tidelog reset-admin`: regain access to a cluster whose passwords are lost."""

import os
import secrets
import time
from pathlib import Path

import click

from tidelog_node.cli.server_parameters import PATH, reject_cluster_directory

_POLL_INTERVAL_SECONDS = 0.05


@click.command("reset-admin")
@click.argument("directory", type=PATH)
@click.option("--user", default="recovery", show_default=True, help="The user to create or reset.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=30.0,
    show_default=True,
    help="Seconds to wait for the node.",
)
def reset_admin(directory: Path, user: str, timeout: float) -> None:
    """Create an administrator, and print its password.

    DIRECTORY is the data directory of any running node. Other users do not change.
    """
    from tidelog_node.cluster.data_directory import IDENTITY_FILE
    from tidelog_node.frontends.auth.admin_reset import write_reset_request
    from tidelog_node.protocol.replies import CommandError
    from tidelog_node.text import escape_unprintable

    reject_cluster_directory(directory)
    password = secrets.token_hex(24)
    try:
        (directory / IDENTITY_FILE).stat()
        request_path = write_reset_request(directory, os.fsencode(user), password.encode())
    except CommandError as error:
        message = escape_unprintable(error.text.removeprefix(b"ERR "))
        raise click.BadParameter(message, param_hint="--user") from None
    except OSError as error:
        raise click.ClickException(
            f"cannot use {directory} as a node's data directory: {error}"
        ) from None
    deadline = time.monotonic() + timeout
    try:
        while request_path.exists():
            if time.monotonic() > deadline:
                raise click.ClickException(
                    f"the node at {directory} did not respond within {timeout:g} s; "
                    "it must be running and have a quorum"
                )
            time.sleep(_POLL_INTERVAL_SECONDS)
    finally:
        request_path.unlink(missing_ok=True)
    click.echo(f"User {user} is now an administrator, with this password:", err=True)
    click.echo(password)


COMMANDS: list[click.Command] = [reset_admin]
