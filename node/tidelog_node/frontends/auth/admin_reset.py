"""`tidelog reset-admin`: a request file in the data directory that creates an administrator.

Write access to the data directory is the only authorization that it needs.
"""

import os
import tempfile
from pathlib import Path
from typing import Final

import structlog

from tidelog_node.acl.accounts import hash_password, is_unsalted_hash
from tidelog_node.commands.request import Request
from tidelog_node.frontends.auth.user_changes import UserChangeProposer
from tidelog_node.frontends.node import Node
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine import command_table
from tidelog_node.text import escape_unprintable

_REQUEST_FILE_NAME: Final = "reset-admin"

log = structlog.get_logger()


def write_reset_request(data_directory: Path, name: bytes, password: bytes) -> Path:
    """Write the request file and return its path. The node deletes it once the user exists.

    Raises CommandError if `name` is invalid.
    """
    sha256 = hash_password(password)
    _build_request(name, sha256)
    descriptor, temporary_path = tempfile.mkstemp(dir=data_directory)
    with os.fdopen(descriptor, "wb") as file:
        file.write(sha256 + b" " + name)
        # World-readable, because root may write the file for a node that runs as another user. The
        # password is random, so its hash is safe to expose.
        os.fchmod(descriptor, 0o644)
    return Path(temporary_path).replace(data_directory / _REQUEST_FILE_NAME)


async def execute_reset_request(node: Node, proposer: UserChangeProposer) -> None:
    """Execute the request file, if one exists. Raises CommandError or OSError."""
    path = node.settings.data_directory / _REQUEST_FILE_NAME
    try:
        sha256, _, name = path.read_bytes().partition(b" ")
    except FileNotFoundError:
        return
    if not is_unsalted_hash(sha256):
        raise OSError(f"{path} is malformed; delete it")
    await node.execute_global(await proposer.prepare_request(_build_request(name, sha256), None))
    path.unlink(missing_ok=True)
    log.warning("administrator reset", user=escape_unprintable(name))


def _build_request(name: bytes, sha256: bytes) -> Request:
    if not name:
        raise CommandError(b"ERR the user name is empty")
    rules = [b"reset", b"on", b"#" + sha256, b"~*", b"&*", b"+@all"]
    return command_table.parse_request(0, [b"ACL", b"SETUSER", name, *rules])
