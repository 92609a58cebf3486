"""Deduplicates the messages that other shards relay.

key:    RELAYS | ID of the source shard (8)
value:  the position of its last message that was delivered
"""

from typing import Final

from tidelog_node.keyspace.layout import RELAYS, pack_u64
from tidelog_node.storage.overlay import Overlay

# The event for a message that other shards must receive. Its details are the channel and message.
RELAY_REQUESTED: Final = "relay-requested"


def get_relayed_position(records: Overlay, source_id: int) -> bytes:
    return records.get(RELAYS + pack_u64(source_id)) or b""


def set_relayed_position(records: Overlay, source_id: int, position: bytes) -> None:
    records.put(RELAYS + pack_u64(source_id), position)
