"""The requests with which a node confirms and ends the waiters of its own clients."""

from typing import Final, final

from tidelog_node.commands.request import LOCAL_SPEC, Request

# Actions. They are logged, so a number is never reassigned.
# The client is still connected.
CONFIRM_WAITER: Final = 0
# The client has disconnected, or was unblocked.
CANCEL_WAITER: Final = 1
# The client's timeout has expired. Unlike a cancelled waiter, it takes any available entries.
EXPIRE_WAITER: Final = 2

_ACTION_NAMES: Final = [b"confirm", b"cancel", b"expire"]


@final
class WaiterControl(Request):
    """Its reply says only whether it was applied. The effect arrives as a `WaiterEvent`."""

    def __init__(self, action: int, waiter_id: int) -> None:
        super().__init__(LOCAL_SPEC, 0, [b"waiter", _ACTION_NAMES[action], b"%d" % waiter_id])
        self.is_write = True
        self.action = action
        self.waiter_id = waiter_id
