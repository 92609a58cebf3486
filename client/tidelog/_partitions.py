"""The names of a partitioned stream's partitions, and the record of their number."""

import re
import zlib
from binascii import crc_hqx
from functools import lru_cache
from itertools import count
from typing import Any, Final

from tidelog import _wire as wire
from tidelog._append import encode_value
from tidelog._engine import Engine
from tidelog._op import Op
from tidelog.entries import Value
from tidelog.errors import NotFoundError, PartitionCountError
from tidelog.group import build_create_group_op
from tidelog.ids import EntryId
from tidelog.records import GroupInfo
from tidelog.slots import SLOT_COUNT
from tidelog.v1.service_pb2 import Operation
from tidelog.v1.streams_pb2 import StreamRequest

MAX_PARTITION_COUNT: Final = 256

_COUNT_GROUP: Final = "count"


def get_partition_index(key: Value, partition_count: int) -> int:
    return zlib.crc32(encode_value(key)) % partition_count


def build_partition_names(name: str, partition_count: int) -> list[str]:
    return [f"{name}:{index}:{{{tag}}}" for index, tag in enumerate(_find_tags(partition_count))]


def build_partition_pattern(name: str) -> str:
    return re.sub(r"[*?\[\]\\]", r"\\\g<0>", name) + ":[0-9]*:{*}"


def build_record_name(name: str) -> str:
    return f"{name}:partitions"


@lru_cache(maxsize=MAX_PARTITION_COUNT)
def _find_tags(partition_count: int) -> list[int]:
    """Return, for each partition, the smallest number that hashes to the middle of its share."""
    slots = [
        (2 * index + 1) * SLOT_COUNT // (2 * partition_count) for index in range(partition_count)
    ]
    missing_slots, tag_by_slot = set(slots), {}
    numbers = count()
    while missing_slots:
        tag = next(numbers)
        if (slot := crc_hqx(b"%d" % tag, 0) % SLOT_COUNT) in missing_slots:
            missing_slots.remove(slot)
            tag_by_slot[slot] = tag
    return [tag_by_slot[slot] for slot in slots]


async def check_partition_count(
    engine: Engine, name: str, partition_count: int, timeout: float | None
) -> None:
    """Record `partition_count` if `name` has none. Raise `PartitionCountError` if it differs.

    The record is the position of a group: it is created atomically, and no policy trims it.
    """
    if engine.partition_counts.get(name) == partition_count:
        return
    key = wire.encode_name(build_record_name(name))
    while (recorded_count := await _fetch_partition_count(engine, key, timeout)) is None:
        op = build_create_group_op(key, _COUNT_GROUP.encode(), EntryId(partition_count))
        await engine.perform_all([op], timeout)
    if recorded_count != partition_count:
        raise PartitionCountError(
            f"ERR the partitioned stream {name!r} has {recorded_count} partitions, "
            f"but partition_count is {partition_count}"
        )
    engine.partition_counts[name] = partition_count


async def _fetch_partition_count(engine: Engine, key: bytes, timeout: float | None) -> int | None:
    request = Operation(list_groups=StreamRequest(stream=key))
    op: Op[list[Any]] = Op(request, wire.create_records_decoder(GroupInfo, "groups"), timeout)
    try:
        groups: list[GroupInfo] = await engine.perform(op)
    except NotFoundError:
        return None
    return next((info.last_delivered_id.ms for info in groups if info.name == _COUNT_GROUP), None)
