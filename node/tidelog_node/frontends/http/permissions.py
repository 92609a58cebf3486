"""ACL checks for HTTP routes: a user sees only what the equivalent command would return."""

from collections.abc import Callable

from tidelog_node.acl.user import User
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import find_spec


def check_permission(access_controller: AccessController, user: User, *command: bytes) -> None:
    """Raise a NOPERM error unless `user` may run `command`."""
    args = list(command)
    access_controller.check_command(user, find_spec(args), args)


def create_key_filter(
    access_controller: AccessController, user: User, *command: bytes
) -> Callable[[bytes], bool]:
    """Return a predicate: whether `user` may run `command` with a key as its last argument."""

    def is_allowed(key: bytes) -> bool:
        try:
            check_permission(access_controller, user, *command, key)
        except CommandError:
            return False
        return True

    return is_allowed
