"""Returns the entries of dead workers to their group.

No process ever resumes a generated consumer name. So if no timeout applies, the entries that a
killed worker held would stay pending forever.
"""

import os
import re
import secrets
import socket
from typing import Final

from tidelog import _wire as wire
from tidelog._acks import DirectAcknowledger, Fence
from tidelog._modes import Mode
from tidelog._op import Op
from tidelog.records import ConsumerInfo
from tidelog.v1.groups_pb2 import GroupRequest
from tidelog.v1.service_pb2 import Operation

_GENERATED_NAME: Final = re.compile(r"worker:.*:\d+:[0-9a-f]{6}")


def generate_consumer_name() -> str:
    return f"worker:{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}"


def is_generated_name(consumer: str) -> bool:
    return _GENERATED_NAME.fullmatch(consumer) is not None


async def requeue_abandoned_entries(
    mode: Mode, stream: bytes, group: bytes, min_idle_ms: int
) -> None:
    """Nack the entries that consumers with generated names have left idle for `min_idle_ms`."""
    request = Operation(list_consumers=GroupRequest(stream=stream, group=group))
    decode = wire.create_records_decoder(ConsumerInfo, "consumers")
    for info in await mode.engine.perform(Op(request, decode, None)):
        if info.pending and info.idle_ms >= min_idle_ms and is_generated_name(info.name):
            owner = DirectAcknowledger(mode, stream, group, wire.encode_name(info.name))
            rows = await owner.list_pending(min_idle_ms)
            # The delivery counts, because the job may be what killed the worker.
            await owner.release(((row.id, Fence(row.deliveries)) for row in rows), "fail")
