"""The Python client of Tidelog, for blocking code and for asyncio.

```python
with tidelog.connect("127.0.0.1:7379") as client:
    orders = client.stream("orders")
    orders.append({"item": "rope"})
    for message in orders.group("billing", create=True).consume("worker-1"):
        print(message.id, message["item"])
        message.ack()
```
"""

from tidelog._modes import Async, Later, Queued, Sync
from tidelog._transport import Tls
from tidelog.client import AsyncClient, Client, Pipeline, connect, connect_async
from tidelog.consumer import Consumer
from tidelog.entries import Entry, NewEntry, as_json
from tidelog.errors import (
    AccessError,
    AlreadyExistsError,
    BulkAppendError,
    ClosedError,
    CommandError,
    CrossSlotError,
    JsonError,
    MissingJsonError,
    NoSpaceError,
    NotFoundError,
    NotOwnerError,
    PartitionCountError,
    PartitionedAppendError,
    TidelogError,
    UnavailableError,
    UncertainError,
    WrongTypeError,
)
from tidelog.group import Group
from tidelog.ids import EntryId
from tidelog.message import Message
from tidelog.partitioned import PartitionedGroup, PartitionedStream
from tidelog.records import (
    ConsumerInfo,
    Deletion,
    GroupInfo,
    IdempotencyInfo,
    LockedKey,
    Member,
    NodeStatus,
    PendingEntry,
    PendingSummary,
    Policy,
    RecurringSchedule,
    Redriven,
    Shard,
    ShardNode,
    StreamInfo,
)
from tidelog.slots import get_slot
from tidelog.stream import Stream
from tidelog.transaction import Transaction

__all__ = [
    "AccessError",
    "AlreadyExistsError",
    "Async",
    "AsyncClient",
    "BulkAppendError",
    "Client",
    "ClosedError",
    "CommandError",
    "Consumer",
    "ConsumerInfo",
    "CrossSlotError",
    "Deletion",
    "Entry",
    "EntryId",
    "Group",
    "GroupInfo",
    "IdempotencyInfo",
    "JsonError",
    "Later",
    "LockedKey",
    "Member",
    "Message",
    "MissingJsonError",
    "NewEntry",
    "NoSpaceError",
    "NodeStatus",
    "NotFoundError",
    "NotOwnerError",
    "PartitionCountError",
    "PartitionedAppendError",
    "PartitionedGroup",
    "PartitionedStream",
    "PendingEntry",
    "PendingSummary",
    "Pipeline",
    "Policy",
    "Queued",
    "RecurringSchedule",
    "Redriven",
    "Shard",
    "ShardNode",
    "Stream",
    "StreamInfo",
    "Sync",
    "TidelogError",
    "Tls",
    "Transaction",
    "UnavailableError",
    "UncertainError",
    "WrongTypeError",
    "as_json",
    "connect",
    "connect_async",
    "get_slot",
]
