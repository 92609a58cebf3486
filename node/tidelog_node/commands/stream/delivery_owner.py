"""The fencing token of XNACK OWNER, XEXTEND and XCOMMIT."""

from typing import Final

from tidelog_node.protocol.arguments import Arguments, parse_int_at_least
from tidelog_node.protocol.replies import format_delivery_token
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.pending_range import PendingRange

_NO_CONSUMER: Final = -1
_INVALID_DELIVERIES: Final = b"ERR deliveries must be a non-negative integer or a delivery token"


class DeliveryOwner:
    """Identifies one delivery of an entry by its consumer, and by its token or delivery count.

    A count can repeat, for example after XNACK SILENT or XREDRIVE. A token cannot.
    """

    def __init__(self, args: Arguments) -> None:
        self.consumer_name = args.read_bytes()
        argument = args.read_bytes()
        self._is_token = argument.startswith(b"@")
        self._number = parse_int_at_least(argument.removeprefix(b"@"), 0, _INVALID_DELIVERIES)

    def format_delivery(self) -> bytes:
        return format_delivery_token(self._number) if self._is_token else b"%d" % self._number

    def find_consumer_id(self, group: ConsumerGroup) -> int:
        """Return the `consumer_id` of `owns_range`. No range matches a missing consumer."""
        consumer = group.consumers.get_by_name(self.consumer_name)
        return _NO_CONSUMER if consumer is None else int(consumer.consumer_id)

    def owns_range(
        self, group: ConsumerGroup, consumer_id: int, pending_range: PendingRange
    ) -> bool:
        if int(pending_range.owner) != consumer_id:
            return False
        if self._is_token:
            return group.is_covered_by_token(pending_range, self._number)
        return int(pending_range.delivery_count) == self._number
