"""Brings the copy of one value other than a stream up to date, and verifies it.

Any part of such a value may change, so each pass compares all of it and repairs the differences.
The copy is verified by a pass that finds none.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from tidelog_node.limits import MAX_ENTRY_BYTES, MIB
from tidelog_node.migration.connection import KeyRejectedError, RedisConnection
from tidelog_node.migration.key_reader import (
    LENGTH_COMMANDS,
    KeyChangedError,
    KeyReader,
    convert_expiry_to_ttl_ms,
    convert_ttl_to_expiry_ms,
    is_same_expiry,
)
from tidelog_node.migration.key_writer import ChangeExecutor, Origin, ValueWriter
from tidelog_node.migration.results import CopyStats, ImportOutcome

# One pass repairs the copy, and the next verifies it.
PASS_COUNT = 2


class ValueMetadata(NamedTuple):
    """A value's length and expiry at one point in time."""

    length: int
    expiry_ms: int | None


class ValueReader(KeyReader):
    """Reads a value other than a stream."""

    async def read_metadata(self, type_name: str) -> ValueMetadata | None:
        """Return None if the key is missing."""
        replies = await self._connection.call_batched_atomically(
            [(LENGTH_COMMANDS[type_name], self._key), ("PTTL", self._key)]
        )
        length, ttl_ms = map(self._check_reply, replies)
        return None if ttl_ms == -2 else ValueMetadata(length, convert_ttl_to_expiry_ms(ttl_ms))

    async def read_field_ttls(self, fields: Sequence[bytes]) -> list[int]:
        """Return the reply of HPTTL: -1 for a field with no expiry, and -2 for a missing one."""
        reply = await self._connection.call_batched(
            "HPTTL", self._key, "FIELDS", len(fields), *fields
        )
        # Fields cannot expire before Redis 7.4.
        if isinstance(reply, Exception) and str(reply).startswith("unknown command"):
            return [-1] * len(fields)
        return list(self._check_reply(reply))


class ValueCopier(ABC):
    """Copies one value. `on_progress` gets each page's length, and may raise to abort."""

    type_name: ClassVar[str]

    def __init__(
        self,
        source: RedisConnection,
        executor: ChangeExecutor,
        key: bytes,
        origin: Origin,
        on_progress: Callable[[int], None],
    ) -> None:
        self.stats = CopyStats()
        self._key = key
        self._source = ValueReader(source, key)
        self._target = ValueReader(executor.target.bind_key(key), key)
        self._writer = ValueWriter(executor, key, origin)
        self._on_progress = on_progress

    async def run(self) -> ImportOutcome | None:
        """Copy and verify the value. Return None if the source no longer has the key."""
        try:
            has_copy = await self._writer.has_copy_of_type(self.type_name)
            for _ in range(PASS_COUNT):
                source = await self._source.read_metadata(self.type_name)
                if source is None:
                    return None
                if await self._run_pass(source, has_copy):
                    # It raises if an application has written the key meanwhile.
                    await self._writer.has_copy()
                    self.stats.verified_length = source.length
                    return ImportOutcome.IDENTICAL
                has_copy = True
        except KeyChangedError:
            pass
        return ImportOutcome.BEHIND

    async def _run_pass(self, source: ValueMetadata, has_copy: bool) -> bool:
        """Return True if the copy needed no repair."""
        self.stats.first_expiry_ms = source.expiry_ms
        target = await self._target.read_metadata(self.type_name) if has_copy else None
        # An outdated expiry could delete the copy during a long comparison, so it comes first.
        has_same_expiry = target is not None and is_same_expiry(source.expiry_ms, target.expiry_ms)
        if target is not None and not has_same_expiry:
            await self._write_expiry(source.expiry_ms)
        target_length = None if target is None else target.length
        initial_write_count = self._writer.write_count
        has_same_content = await self._repair_content(source.length, target_length)
        # A repair may have created the key again, without its expiry.
        if source.expiry_ms is not None and self._writer.write_count > initial_write_count:
            await self._write_expiry(source.expiry_ms)
        return has_same_expiry and has_same_content

    async def _write_expiry(self, expiry_ms: int | None) -> None:
        if expiry_ms is None:
            await self._writer.write([("PERSIST", self._key)])
        else:
            await self._writer.write([("PEXPIRE", self._key, convert_expiry_to_ttl_ms(expiry_ms))])

    @abstractmethod
    async def _repair_content(self, source_length: int, target_length: int | None) -> bool:
        """Return True if no repair was needed. `target_length` is None if there is no copy."""


def check_element_size(size_bytes: int) -> None:
    if size_bytes > MAX_ENTRY_BYTES:
        raise KeyRejectedError(
            f"it has an element of {size_bytes:,} bytes, which is over Tidelog's limit of "
            f"{MAX_ENTRY_BYTES // MIB} MiB"
        )
