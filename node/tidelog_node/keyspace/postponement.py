"""What a key stores once its expiry has been extended without moving its timer.

the timer's due time (8) | the origin of the timer that will replace it (16)
"""

from typing import Final

from librt.strings import read_u64_be

from tidelog_node.keyspace.layout import pack_u64

POSTPONEMENT_BYTES: Final = 24
_DUE_TIME_BYTES: Final = 8


def encode_postponement(due_ms: int, origin: bytes) -> bytes:
    return pack_u64(due_ms) + origin


def get_timer_due_ms(postponement: bytes) -> int:
    return int(read_u64_be(postponement, 0))


def get_postponed_origin(postponement: bytes) -> bytes:
    return postponement[_DUE_TIME_BYTES:]
