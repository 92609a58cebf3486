"""Loads the password and the peer secret from an option, a file or a secrets directory."""

import os
import secrets
import tempfile
from pathlib import Path

import click

from tidelog_node.cli.text_files import read_text_file

_MAX_FILE_BYTES = 4096


def read_secrets(path: Path, max_count: int = 1) -> list[str]:
    """Return the lines of `path`, without surrounding whitespace and blank lines."""
    text = read_text_file(path, _MAX_FILE_BYTES, "a secret")
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not lines:
        raise click.ClickException(f"{path} is empty; it must contain the secret")
    if len(lines) > max_count:
        expected = "only the secret" if max_count == 1 else "one secret, or two during a rotation"
        raise click.ClickException(f"{path} has several lines; it must contain {expected}")
    if not all(line.isprintable() for line in lines):
        raise click.ClickException(f"{path} contains invisible characters; save it as plain UTF-8")
    return lines


def find_secret(
    name: str, value: str | None, file: Path | None, directory: Path | None, generate: bool = False
) -> str:
    """Like `find_secrets`. Return the secret in use, or "" if none is configured."""
    return find_secrets(name, value, file, directory, generate)[0]


def find_secrets(
    name: str, value: str | None, file: Path | None, directory: Path | None, generate: bool = False
) -> tuple[str, str]:
    """Return the secret `name` ("password" or "peer-secret"), and a second one that is accepted.

    It comes from `value` or `file`, or else from `directory`, where `generate` creates a missing
    one. Only a file of peer secrets can have a second one.
    """
    if value and not (file and _is_file_preferred(name)):
        return value, ""
    if file is None:
        if directory is None:
            return "", ""
        file = directory / name
        if generate and not os.path.exists(file):
            try:
                _generate_secret_file(file)
            except OSError as error:
                raise click.ClickException(f"cannot create {file}: {error.strerror}") from None
    lines = [*read_secrets(file, 2 if name == "peer-secret" else 1), ""]
    return lines[0], lines[1]


def load_local_peer_secrets(has_peers: bool, generate: bool = True) -> tuple[str, str]:
    """Return the peer secrets of nodes that are given none, generating one at the first start.

    Such nodes listen for peers on loopback only, so a private file of their operating system user
    can distinguish them from other local processes. Without `has_peers` and `generate`, the
    secrets are empty if that file is unusable.
    """
    directory = Path(click.get_app_dir("tidelog"))
    try:
        peer_secrets = find_secrets("peer-secret", None, None, directory, generate)
        _check_private(directory / "peer-secret")
    except click.ClickException as error:
        if has_peers:
            raise click.ClickException(
                f"{error.message}; set XDG_CONFIG_HOME to a private directory that the nodes share"
            ) from None
        # A single node needs no peer, so it can run under a user without a home directory.
        return secrets.token_hex(24) if generate else "", ""
    return peer_secrets


def _is_file_preferred(name: str) -> bool:
    """Decide between --NAME and --NAME-file: a flag beats a variable, and that the config file."""
    context, parameter = click.get_current_context(silent=True), name.replace("-", "_")
    value_source, file_source = (
        context.get_parameter_source(parameter + suffix) if context else None
        for suffix in ("", "_file")
    )
    if value_source is None or file_source is None or value_source == file_source:
        raise click.ClickException(f"both --{name} and --{name}-file are set; choose one")
    return file_source < value_source


def _check_private(path: Path) -> None:
    status = path.stat()
    if status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise click.ClickException(f"{path} must belong to this user and have mode 600")


def _generate_secret_file(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file:
        temporary_file.write(secrets.token_hex(24) + "\n")
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        try:
            # Unlike a rename, a link fails if another node created the file first.
            os.link(temporary_file.name, path)
        except FileExistsError:
            return
