"""A group's consumers. Each has its own record, which is loaded on demand."""

from hashlib import sha256
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from tidelog_node.preemptible_sort import sort_names
from tidelog_node.streams.groups.packing import RecordReader, write_bytes, write_varint
from tidelog_node.streams.groups.records import CONSUMER, CONSUMER_NAME, GroupRecords

NEVER_ACTIVE: Final = -1
_CONSUMER_WEIGHT: Final = 2


class Consumer:
    """A named member of a group. Pending ranges and timers refer to it by `consumer_id`."""

    def __init__(self, consumer_id: i64, name: bytes) -> None:
        self.consumer_id = consumer_id
        self.name = name
        # The times of the last attempt to read or claim, and of the last successful one.
        self.seen_ms: i64 = 0
        self.active_ms: i64 = NEVER_ACTIVE
        # Until this log time, its polls that find nothing are not logged. 0 at cluster version 1.
        self.unlogged_until_ms: i64 = 0
        self.pending_count = 0
        # The due time of the CONSUMERTTL timer; 0 if it is not set. It is stored in this form.
        self.expiry_timer_ms = 0
        self.is_dirty = False

    def get_max_seen_ms(self) -> i64:
        """Return an upper bound on the time of its last attempt, even if that was not logged."""
        return max(self.seen_ms, self.unlogged_until_ms)

    def encode(self) -> bytes:
        writer = BytesWriter()
        write_varint(writer, self.consumer_id)
        write_bytes(writer, self.name)
        write_varint(writer, self.seen_ms)
        write_varint(writer, self.active_ms - NEVER_ACTIVE)
        write_varint(writer, self.pending_count)
        write_varint(writer, self.expiry_timer_ms)
        if self.unlogged_until_ms:
            write_varint(writer, self.unlogged_until_ms)
        return writer.getvalue()


def _decode_consumer(record: bytes) -> Consumer:
    reader = RecordReader(record)
    consumer = Consumer(reader.read_varint(), reader.read_bytes())
    consumer.seen_ms = reader.read_varint()
    consumer.active_ms = reader.read_varint() + NEVER_ACTIVE
    consumer.pending_count = reader.read_varint()
    consumer.expiry_timer_ms = reader.read_varint()
    if reader.has_more():
        consumer.unlogged_until_ms = reader.read_varint()
    return consumer


class ConsumerTable:
    """The consumers of one group: a write-back cache indexed by name and by consumer ID."""

    def __init__(self, records: GroupRecords) -> None:
        self.count = 0
        # Consumer IDs start at 1 and are never reused.
        self.last_consumer_id = 0
        self._records = records
        self._by_name: dict[bytes, Consumer] = {}
        self._by_id: dict[int, Consumer] = {}
        self._dirty_consumers: list[Consumer] = []
        self._sorted_consumers: list[Consumer] | None = None

    def get_by_name(self, name: bytes) -> Consumer | None:
        consumer = self._by_name.get(name)
        if consumer is None and len(self._by_name) < self.count:
            record = self._records.get(CONSUMER, _hash_name(name))
            if record is not None:
                consumer = self._cache_consumer(_decode_consumer(record))
        return consumer

    def get_by_id(self, consumer_id: int) -> Consumer:
        """Return the consumer with `consumer_id`, which must exist."""
        consumer = self._by_id.get(consumer_id)
        if consumer is None:
            consumer = self.get_by_name(self._records.require_by_id(CONSUMER_NAME, consumer_id))
            assert consumer is not None
        return consumer

    def list_sorted(self) -> list[Consumer]:
        """Load all consumers, and return them sorted by name. Do not modify the result."""
        if self._sorted_consumers is not None:
            return self._sorted_consumers
        if len(self._by_name) < self.count:
            for record in self._records.get_all(CONSUMER):
                self._records.preemption.add_work()
                consumer = _decode_consumer(record)
                if consumer.name not in self._by_name:
                    self._cache_consumer(consumer)
        names = sort_names(list(self._by_name), self._records.preemption)
        self._sorted_consumers = [self._by_name[name] for name in names]
        return self._sorted_consumers

    def create(self, name: bytes) -> Consumer:
        self.count += 1
        self._sorted_consumers = None
        self.last_consumer_id += 1
        self._records.put_by_id(CONSUMER_NAME, self.last_consumer_id, name)
        return self._cache_consumer(Consumer(self.last_consumer_id, name))

    def remove(self, consumer: Consumer) -> None:
        self.count -= 1
        self._sorted_consumers = None
        consumer.is_dirty = False
        del self._by_name[consumer.name]
        del self._by_id[consumer.consumer_id]
        self._records.delete(CONSUMER, _hash_name(consumer.name))
        self._records.delete_by_id(CONSUMER_NAME, consumer.consumer_id)

    def mark_dirty(self, consumer: Consumer) -> None:
        if not consumer.is_dirty:
            consumer.is_dirty = True
            self._dirty_consumers.append(consumer)

    def save(self) -> None:
        for consumer in self._dirty_consumers:
            if consumer.is_dirty:
                consumer.is_dirty = False
                self._records.put(CONSUMER, _hash_name(consumer.name), consumer.encode())
        self._dirty_consumers.clear()

    def _cache_consumer(self, consumer: Consumer) -> Consumer:
        self._by_name[consumer.name] = self._by_id[consumer.consumer_id] = consumer
        self._records.cache_share.add_weight(_CONSUMER_WEIGHT + len(consumer.name) // 256)
        return consumer


def _hash_name(name: bytes) -> bytes:
    return sha256(name).digest()[:16]
