"""The ACL checks of a client's request, on the node that receives it."""

from tidelog_node.acl.user import User
from tidelog_node.commands.access import check_access
from tidelog_node.commands.request import CommandSpec, Request
from tidelog_node.commands.script_calls import ScriptRequest
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.transaction import CommandBatch


def check_request(user: User, request: Request) -> None:
    """Raise NOPERM unless `user` may execute `request`, including every step of a batch."""
    if isinstance(request, CommandBatch):
        for step in request.steps:
            check_request(user, step)
        return
    is_unbound_script = isinstance(request, ScriptRequest) and request.user_name != user.name
    if is_unbound_script and not user.is_unrestricted:
        raise CommandError(b"NOPERM the user's permissions changed after the script was queued")
    keys = request.get_keys()
    if keys or not request.spec.is_internal:
        check_access(user, request.spec, request.args, keys)


def check_command(user: User, spec: CommandSpec, args: list[bytes]) -> None:
    """Check a command before it is parsed. Movable keys are left to `check_request`."""
    check_access(user, spec, args, spec.get_fixed_keys(args))
