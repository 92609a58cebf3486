"""Keeps a data directory usable by the node's user when root runs a command on it."""

import os
from collections.abc import Iterable
from pathlib import Path

from tidelog_node.cluster.data_directory import IDENTITY_FILE, STATE_DIRECTORY
from tidelog_node.errors import StartError


def check_owner(path: Path) -> None:
    """Raise StartError if root would replace files, which the node's user could then not open."""
    identity_path = path / IDENTITY_FILE
    if os.geteuid() == 0 and identity_path.exists() and (user_id := identity_path.stat().st_uid):
        raise StartError(
            f"{path} belongs to user {user_id}, which could not open files that root writes; "
            f"run this command with `sudo -u '#{user_id}'`"
        )


def find_existing_ancestor(path: Path) -> Path:
    """Return the absolute `path` if it exists, and otherwise its nearest parent that does."""
    path = path.resolve()
    return next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())


def inherit_owner(ancestor: Path, data_directories: Iterable[Path]) -> None:
    """Give what root has restored in `data_directories` the owner of their `ancestor`."""
    status = ancestor.stat()
    if os.geteuid() != 0 or status.st_uid == 0:
        return
    for directory in data_directories:
        state = directory.resolve().relative_to(ancestor) / STATE_DIRECTORY
        state_files = [state / name for name in os.listdir(ancestor / state)]
        for path in (state.with_name(IDENTITY_FILE), *state_files):
            _change_owner(ancestor, path, status.st_uid, status.st_gid)


def _change_owner(ancestor: Path, relative_path: Path, user_id: int, group_id: int) -> None:
    """Change each component of `relative_path`. The user may replace one, so follow no link."""
    descriptor = os.open(ancestor, os.O_RDONLY)
    try:
        for name in relative_path.parts:
            child_descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = child_descriptor
            os.fchown(descriptor, user_id, group_id)
    finally:
        os.close(descriptor)
