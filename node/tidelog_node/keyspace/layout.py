"""The prefixes of all record keys. Integers in keys are big-endian, so they sort numerically."""

from typing import Final

from librt.strings import BytesWriter, write_u64_be
from mypy_extensions import u64

from tidelog_node.storage.overlay import CLUSTER_VERSION_KEY, SHARD_KEY

# The first byte of a record key.
COUNTERS: Final = b"#"
SUBSCRIPTIONS: Final = b"B"
SESSIONS: Final = b"C"
CREATIONS: Final = b"D"
FUNCTIONS: Final = b"F"
SLOT_IMPORT: Final = b"I"
KEYS: Final = b"K"
ID_INDEX: Final = b"N"
VALUE_DATA: Final = b"O"
POLICIES: Final = b"P"
SCHEDULES: Final = b"Q"
SCHEDULE_STATE: Final = b"R"
SCRIPTS: Final = b"S"
TIMERS: Final = b"T"
USERS: Final = b"U"
WAITERS: Final = b"W"
SHARD: Final = SHARD_KEY
RELAYS: Final = b"Z"
CLUSTER_VERSION: Final = CLUSTER_VERSION_KEY

# The records that a value owns start with VALUE_DATA, its database's object ID and its own.
VALUE_PREFIX_BYTES: Final = 17

# The byte after a value's prefix. Replicas may store different records under ENTRIES, so the
# digest skips them, and `Value.get_digest_content` must cover their contents.
ENTRIES: Final = b"e"
GROUPS: Final = b"g"
IMPORTED: Final = b"i"
RETAINED_KEYS: Final = b"k"
PRODUCERS: Final = b"p"

_SINGLE_BYTES: Final = [bytes([number]) for number in range(256)]


def pack_u8(number: int) -> bytes:
    """Compiled, this is several times faster than `bytes([number])`."""
    return _SINGLE_BYTES[number]


def pack_u64(number: int) -> bytes:
    writer = BytesWriter()
    write_u64_be(writer, u64(number))
    return writer.getvalue()
