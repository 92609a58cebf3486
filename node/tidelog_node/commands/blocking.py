"""The base classes of blocking commands that consume what they return."""

from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.request import TypedRequest
from tidelog_node.protocol.replies import NULL_ARRAY, WOULD_BLOCK, ReplyMarker

# The `wait_queue_id` of each type's pops. Group reads use -1 and above.
LIST_WAIT_QUEUE: Final = -2
SORTED_SET_WAIT_QUEUE: Final = -3


class ConsumingRead(TypedRequest):
    """A blocking read that is logged, because it consumes what it returns.

    After it has returned WOULD_BLOCK, it is executed again when one of its keys can deliver. The
    methods that decide this must be deterministic, and must not modify the state.
    """

    def __init__(self, group_name: bytes, wait_queue_id: int) -> None:
        super().__init__()
        # Reads of a key with equal values in both of these fields compete for the same entries.
        self.group_name = group_name
        self.wait_queue_id = wait_queue_id
        # The ID of the waiter that its last execution registered, or 0 if it registered none.
        self.waiter_id = 0

    def get_wait_keys(self) -> list[bytes]:
        """Return the keys whose changes can unblock it."""
        return self.get_keys()

    def needs_confirmation(self) -> bool:
        """Return True if it leaves no pending entry, so that a dead client would lose the data."""
        raise NotImplementedError

    def get_max_entry_count(self) -> int:
        """Return the maximum number of entries that it consumes from one key, or 0 for no limit."""
        raise NotImplementedError

    def count_deliverable(self, context: Context, key: bytes, limit: int) -> int:
        """Count the entries that `key` could deliver to this read, up to `limit`.

        Return `limit` if the state of `key` must end the wait with an error.
        """
        raise NotImplementedError

    def get_claim_due_ms(self, context: Context, key: bytes) -> int | None:
        """Return the log time at which a pending entry of `key` becomes deliverable, if any."""
        return None


class BlockingPop(ConsumingRead):
    """A command that removes up to `max_count` elements from the first non-empty of `wait_keys`.

    A subclass implements `count_deliverable`, which returns 0 for a key of another type. Its
    command returns `get_empty_reply` if all the keys are empty. Every command that adds elements to
    an existing key calls `EventBus.notify_key_changed`.
    """

    def __init__(
        self, wait_queue_id: int, wait_keys: list[bytes], max_count: int, block_ms: int
    ) -> None:
        super().__init__(b"", wait_queue_id)
        self.wait_keys = wait_keys
        self.max_count = max_count
        self.block_ms = block_ms

    def get_wait_keys(self) -> list[bytes]:
        return self.wait_keys

    def needs_confirmation(self) -> bool:
        return True

    def get_max_entry_count(self) -> int:
        return self.max_count

    def get_empty_reply(self, context: Context) -> ReplyMarker:
        return NULL_ARRAY if context.in_transaction or self.block_ms < 0 else WOULD_BLOCK
