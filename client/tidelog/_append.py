"""Validates entries, batches them into append requests, and runs bulk appends."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from datetime import timedelta
from itertools import islice, repeat
from typing import Any, Final

import msgspec

from tidelog._batch_call import BatchCall
from tidelog._engine import Engine
from tidelog._op import Op
from tidelog._wire import TrimOptions, encode_id, encode_name, encode_trim
from tidelog.entries import Entry, Fields, Name, NewEntry, as_json
from tidelog.errors import BulkAppendError, NotFoundError, UncertainError, create_error
from tidelog.ids import EntryId, coerce_id
from tidelog.times import to_duration_ms
from tidelog.v1 import entries_pb2, streams_pb2
from tidelog.v1.service_pb2 import Operation

MAX_ENTRY_BYTES: Final = 16 * 1024 * 1024
MAX_FIELDS: Final = 512 * 1024 - 8

# A batch ends at the first of these limits, which keeps it well below the request size limits.
MAX_BATCH_BYTES: Final = 4 * 1024 * 1024
MAX_BATCH_ENTRIES: Final = 50_000
MAX_BATCH_STRINGS: Final = 500_000


def encode_value(value: object) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, float):
        return float.__repr__(value).encode()
    if isinstance(value, int) and not isinstance(value, bool):
        return b"%d" % value
    if isinstance(value, EntryId):
        return str(value).encode()
    raise TypeError(
        f"keys, field names and values must be str, bytes, int or float, not {type(value).__name__}"
    )


def _get_field_pairs(fields: Any) -> Any:
    if isinstance(fields, Mapping):
        return fields.items()
    if isinstance(fields, Entry):
        return fields.fields
    if (
        is_dataclass(fields)
        or isinstance(fields, msgspec.Struct)
        or hasattr(fields, "model_dump_json")
        or hasattr(fields, "__attrs_attrs__")
    ):
        return as_json(fields).items()
    if isinstance(fields, Iterable) and not isinstance(fields, str | bytes):
        pairs = list(fields)
        if all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in pairs):
            return pairs
    raise TypeError(
        f"an entry must be a mapping, (name, value) pairs or a model, not {type(fields).__name__}"
    )


class EntryBatch:
    """Validated entries, stored as a flat list of field names and values."""

    def __init__(self) -> None:
        self.field_counts: list[int] = []
        self._strings: list[bytes] = []
        # The explicit ID or idempotency key of the entries that have one, by index in the batch.
        self._entry_options: dict[int, streams_pb2.NewEntry] = {}

    def fill(self, source: Iterator[Fields], max_count: int) -> int:
        """Add up to `max_count` entries from `source`, and return their size in bytes.

        Each entry is copied immediately, so `source` may reuse its objects.
        """
        strings, field_counts = self._strings, self.field_counts
        batch_bytes = 0
        for item in islice(source, min(max_count, MAX_BATCH_ENTRIES)):
            pairs = (
                item.items()
                if type(item) is dict
                else _get_field_pairs(self._extract_options(item))
            )
            entry_bytes = 0
            for name, value in pairs:
                name = (
                    name.encode("utf-8", "surrogateescape")
                    if type(name) is str
                    else encode_value(name)
                )
                if type(value) is not bytes:
                    value = value.encode() if type(value) is str else encode_value(value)
                strings.append(name)
                strings.append(value)
                entry_bytes += len(name) + len(value)
            if not 0 < len(pairs) <= MAX_FIELDS:
                raise ValueError(f"an entry must have 1 to {MAX_FIELDS} fields, not {len(pairs)}")
            if entry_bytes > MAX_ENTRY_BYTES:
                raise ValueError(
                    f"an entry may hold at most {MAX_ENTRY_BYTES} bytes, not {entry_bytes}"
                )
            field_counts.append(len(pairs))
            batch_bytes += entry_bytes
            if batch_bytes > MAX_BATCH_BYTES or len(strings) > MAX_BATCH_STRINGS:
                break
        return batch_bytes

    def build_operation(self, template: streams_pb2.AppendRequest) -> Operation:
        """Return an append of these entries, with the stream and options of `template`."""
        operation = Operation(append=template)
        counts, strings = self.field_counts, self._strings
        if self._entry_options or template.producer:
            remaining_fields = iter(self.build_fields())
            for index, count in enumerate(counts):
                entry = self._entry_options.get(index) or streams_pb2.NewEntry()
                entry.fields.extend(islice(remaining_fields, count))
                operation.append.entries.append(entry)
        else:
            packed = operation.append.packed
            packed.field_counts = struct.pack(f"<{len(counts)}I", *counts)
            packed.sizes = struct.pack(f"<{len(strings)}I", *map(len, strings))
            packed.data = b"".join(strings)
        return operation

    def build_fields(self) -> list[entries_pb2.Field]:
        pairs = zip(self._strings[::2], self._strings[1::2], strict=True)
        return [entries_pb2.Field(name=name, value=value) for name, value in pairs]

    def _extract_options(self, item: Fields) -> Fields:
        """Record the ID and idempotency key of a `NewEntry`, and return the fields of `item`."""
        if not isinstance(item, NewEntry):
            return item
        if item.id is not None or item.idempotency_key is not None:
            entry = self._entry_options[len(self.field_counts)] = streams_pb2.NewEntry()
            if isinstance(item.id, str) and item.id.endswith("-*"):
                entry.id_ms = coerce_id(item.id[:-1] + "0").ms
            elif item.id is not None:
                entry.id.CopyFrom(encode_id(item.id))
            if item.idempotency_key is not None:
                entry.idempotency_key = encode_name(item.idempotency_key)
                if not entry.idempotency_key:
                    raise ValueError("idempotency_key must not be empty")
        return item.fields


def create_single_entry_batch(entry: Fields) -> EntryBatch:
    batch = EntryBatch()
    batch.fill(iter([entry]), 1)
    return batch


def encode_idempotency_options(producer: Name | None, ttl: timedelta | None) -> dict[str, Any]:
    """Return the fields that all requests with idempotency keys have."""
    if producer is not None and not producer:
        raise ValueError("producer must not be empty")
    ttl_ms = to_duration_ms("idempotency_ttl", ttl)
    if ttl_ms == 0:
        raise ValueError("idempotency_ttl must be greater than 0")
    return {"producer": encode_name(producer or b""), "idempotency_ttl_ms": ttl_ms}


def build_append_template(
    stream: Name,
    producer: Name | None,
    idempotency_ttl: timedelta | None,
    must_exist: bool,
    trim: TrimOptions,
) -> streams_pb2.AppendRequest:
    """Return a request that has everything but the entries."""
    if producer is None and idempotency_ttl is None and not must_exist and not trim:
        return streams_pb2.AppendRequest(stream=encode_name(stream))
    return streams_pb2.AppendRequest(
        stream=encode_name(stream),
        must_exist=must_exist,
        trim=encode_trim(**trim),
        **encode_idempotency_options(producer, idempotency_ttl),
    )


def decode_appended_ids(responses: list[streams_pb2.AppendResponse]) -> list[EntryId]:
    ids: list[EntryId] = []
    for id_run in responses[0].ids[:]:
        first_seq = id_run.seq
        ids += map(EntryId, repeat(id_run.ms), range(first_seq, first_seq + id_run.count))
    if not ids:
        raise NotFoundError("ERR no such key")
    return ids


class BulkAppend:
    """Sends one batch at a time, and builds the next while that one is in flight.

    With two batches in flight, a rejection of the first could leave a gap in the stream.
    """

    def __init__(
        self,
        engine: Engine,
        template: streams_pb2.AppendRequest,
        timeout: float | None,
        on_progress: Callable[[int], object] | None,
    ) -> None:
        self._engine = engine
        self._template = template
        self._timeout = timeout
        self._on_progress = on_progress
        self._confirmed_ids: list[EntryId] = []
        self._rejected_indexes: list[int] = []
        self._in_flight: BatchCall | None = None
        self._in_flight_count = 0

    async def run(self, source: Iterator[Fields], batch_size: int) -> list[EntryId]:
        try:
            while await self._send_next_batch(source, batch_size):
                pass
        except Exception as error:
            uncertain_count = self._in_flight_count if isinstance(error, UncertainError) else 0
            message = f"stopped with {len(self._confirmed_ids)} entries confirmed: {error}"
            raise BulkAppendError(
                message, self._confirmed_ids, self._rejected_indexes, uncertain_count
            ) from error
        finally:
            if self._in_flight is not None:
                self._in_flight.close()
        return self._confirmed_ids

    async def _send_next_batch(self, source: Iterator[Fields], batch_size: int) -> bool:
        """Build a batch, wait for the previous one, and send it. Return False at end of input."""
        batch = EntryBatch()
        try:
            batch.fill(source, batch_size)
        except Exception as error:
            await self._wait_for_confirmation()
            error.add_note(
                f"At entry {len(self._confirmed_ids) + len(batch.field_counts)} of the input."
            )
            raise
        if not batch.field_counts:
            await self._wait_for_confirmation()
            return False
        op = Op(batch.build_operation(self._template), list, self._timeout, is_write=True)
        await self._wait_for_confirmation()
        await self._engine.run_setup_operations([self._template.stream])
        self._in_flight = self._engine.create_batch_call([op], self._timeout)
        self._in_flight_count = len(batch.field_counts)
        await self._in_flight.start()
        return True

    async def _wait_for_confirmation(self) -> None:
        if self._in_flight is None:
            return
        (outcome,) = await self._in_flight.finish()
        self._in_flight, self._in_flight_count = None, 0
        if isinstance(outcome, Exception):
            raise outcome
        response: streams_pb2.AppendResponse = outcome[0]
        self._rejected_indexes = [len(self._confirmed_ids) + index for index in response.refused[:]]
        self._confirmed_ids += decode_appended_ids(outcome)
        if self._rejected_indexes:
            raise create_error(response.refusal.code, response.refusal.message)
        if self._on_progress is not None:
            self._on_progress(len(self._confirmed_ids))
