"""The denied commands and failed logins that ACL LOG reports."""

import time
from dataclasses import dataclass
from typing import Final, NamedTuple

from tidelog_node.commands.access import AclDeniedError
from tidelog_node.frontends.auth.client_address import ClientAddress

MAX_ENTRY_COUNT: Final = 128
# The limit on each name in an entry, because a client chooses them.
MAX_FIELD_BYTES: Final = 256
# The contexts of a denial.
TOP_LEVEL: Final = b"toplevel"
IN_TRANSACTION: Final = b"multi"
IN_SCRIPT: Final = b"lua"
_GROUPING_INTERVAL_MS: Final = 60_000
# Client libraries require these fields of CLIENT INFO.
_DEFAULT_CLIENT_FIELDS: Final = (
    "age=0 idle=0 db=0 sub=0 psub=0 multi=-1 qbuf=0 qbuf-free=0 argv-mem=0 obl=0 oll=0 omem=0 "
    "tot-mem=0"
)


class AclEvent(NamedTuple):
    """What was denied. Equal events are counted in one entry."""

    # "auth", "command", "key" or "channel".
    reason: bytes
    context: bytes
    subject: bytes
    user_name: bytes


@dataclass
class AclLogEntry:
    """The occurrences of one event, each within `_GROUPING_INTERVAL_MS` of the previous one."""

    entry_id: int
    event: AclEvent
    created_unix_ms: int
    updated_unix_ms: int
    count: int = 0
    # Describes the client of the latest occurrence.
    client_info: bytes = b""


class AclLog:
    """The latest `MAX_ENTRY_COUNT` entries."""

    def __init__(self) -> None:
        # Ordered by their latest occurrence, newest first.
        self.entries: list[AclLogEntry] = []
        self._next_entry_id = 0

    def record_failed_login(self, user_name: bytes, client: ClientAddress) -> None:
        event = AclEvent(b"auth", TOP_LEVEL, b"AUTH", user_name[:MAX_FIELD_BYTES])
        self._record_event(event, describe_client(client))

    def record_denial(
        self, error: AclDeniedError, client_info: bytes, context: bytes = TOP_LEVEL
    ) -> None:
        event = AclEvent(error.reason, context, error.subject[:MAX_FIELD_BYTES], error.user_name)
        self._record_event(event, client_info)

    def _record_event(self, event: AclEvent, client_info: bytes) -> None:
        now_ms = time.time_ns() // 1_000_000
        for index, entry in enumerate(self.entries):
            if entry.event == event and now_ms - entry.updated_unix_ms <= _GROUPING_INTERVAL_MS:
                del self.entries[index]
                break
        else:
            entry = AclLogEntry(self._next_entry_id, event, now_ms, now_ms)
            self._next_entry_id += 1
        entry.count += 1
        entry.updated_unix_ms, entry.client_info = now_ms, client_info
        self.entries.insert(0, entry)
        del self.entries[MAX_ENTRY_COUNT:]


def describe_client(client: ClientAddress) -> bytes:
    """Describe a client of which only the address is known, in the format of CLIENT INFO."""
    return f"id=0 addr={client.address} port={client.port_name} {_DEFAULT_CLIENT_FIELDS}".encode()
