"""Limits on what a client may send, which are the same on every node, and on its cache."""

from typing import Final

MIB: Final = 1024 * 1024

DATABASE_COUNT: Final = 16
MAX_ARGUMENTS: Final = 1024 * 1024
# The fields and values of one entry together, and therefore also any single argument.
MAX_ENTRY_BYTES: Final = 16 * MIB
# One command or one transaction as sent, framing included.
MAX_REQUEST_BYTES: Final = 64 * MIB

# The default memory for recently used keys and their values.
DEFAULT_CACHE_BYTES: Final = 96 * MIB
