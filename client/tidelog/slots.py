"""Redis Cluster's hash slots, by which a sharded cluster distributes its streams."""

from binascii import crc_hqx
from typing import Final

from tidelog._wire import encode_name
from tidelog.entries import Name

SLOT_COUNT: Final = 16384


def get_slot(name: Name) -> int:
    """Return the slot of a stream: the CRC-16 of its hash tag, or else of its whole name.

    The hash tag is the text in the first pair of braces, if that is not empty.
    """
    key = encode_name(name)
    tag, closing_brace, _ = key.partition(b"{")[2].partition(b"}")
    return crc_hqx(tag if tag and closing_brace else key, 0) % SLOT_COUNT
