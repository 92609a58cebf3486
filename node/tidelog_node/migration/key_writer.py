"""Writes keys to Tidelog, but only the unmodified copies that an import created."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from tidelog_node.migration.batching import split_by_weight, submit_request
from tidelog_node.migration.connection import KeyRejectedError, RedisCommand, RedisConnection
from tidelog_node.migration.key_reader import PAGE_BYTES, KeyChangedError
from tidelog_node.migration.target import Target

# The reply to XIMPORT ORIGIN: the origin and whether the copy is unused. None for a missing key.
ImportMarker = tuple[bytes | None, int] | None
# An upper bound on an argument's RESP framing, or on the digits of an integer.
_ARGUMENT_OVERHEAD_BYTES = 24


class Origin(NamedTuple):
    """The address and database with which a copy is marked."""

    name: bytes
    # Every name of the same source: a Redis Cluster has one for each node.
    aliases: frozenset[bytes]


class KeyWriter:
    """Writes one key. Writers that share a `ChangeExecutor` share their transactions."""

    def __init__(self, executor: "ChangeExecutor", key: bytes, origin: Origin) -> None:
        self.key = key
        self._executor = executor
        self._connection = executor.target.bind_key(key)
        self._origin = origin
        # The origin in the copy's marker, which may be an alias. None until the copy exists.
        self._marked_origin: bytes | None = None

    async def has_copy(self) -> bool:
        """Return True if the key exists. Raises KeyRejectedError unless it is our unused copy."""
        return self.check_marker(await self._call_command("XIMPORT", "ORIGIN", self.key))

    async def has_copy_of_type(self, type_name: str) -> bool:
        """Like `has_copy`, but delete a copy of another type."""
        if not await self.has_copy():
            return False
        if await self._call_command("TYPE", self.key) == type_name.encode():
            return True
        await self.delete()
        return False

    async def delete(self) -> None:
        await self._submit_change([("DEL", self.key)])
        self._marked_origin = None

    def check_marker(self, marker: ImportMarker) -> bool:
        """Return True if the key exists. Raises if `marker` shows that it must not be written."""
        if marker is None:
            self._handle_missing_key()
            return False
        origin, is_unused = marker
        if origin is None:
            raise KeyRejectedError("Tidelog has a key of this name that was not imported")
        if origin not in self._origin.aliases:
            raise KeyRejectedError(f"it was imported from {origin.decode(errors='replace')}")
        if not is_unused:
            raise KeyRejectedError("its copy has been used in Tidelog since the last import")
        self._marked_origin = origin
        return True

    def _handle_missing_key(self) -> None:
        if self._marked_origin is not None:
            raise KeyChangedError

    async def _write_and_mark(self, commands: Sequence[RedisCommand], subcommand: str) -> None:
        """Run `commands` and renew the marker atomically, so that the import can stop anywhere."""
        await self._submit_change([*commands, ("XIMPORT", subcommand, self.key, self._origin.name)])
        self._marked_origin = self._origin.name

    async def _submit_change(self, commands: Sequence[RedisCommand]) -> None:
        if error := await submit_request(self._executor.apply_changes, _Change(self, commands)):
            raise error

    async def _call_command(self, *command: bytes | str) -> Any:
        return self._connection.check_reply(await self._connection.call_batched(*command))


class StreamWriter(KeyWriter):
    """Writes one stream."""

    async def write(self, commands: Sequence[RedisCommand]) -> None:
        await self._write_and_mark(commands, "MARK")


class ValueWriter(KeyWriter):
    """Writes one value other than a stream."""

    def __init__(self, executor: "ChangeExecutor", key: bytes, origin: Origin) -> None:
        super().__init__(executor, key, origin)
        self.write_count = 0

    async def write(self, commands: Sequence[RedisCommand]) -> None:
        await self._write_and_mark(commands, "MARKVALUE")
        self.write_count += 1

    async def write_fields(self, rows: Sequence[RedisCommand]) -> None:
        """Send `rows` with XIMPORT FIELDS, which checks and renews the marker itself."""
        connection = self._connection
        origin = self._marked_origin or self._origin.name
        args = (argument for row in rows for argument in row)
        reply = await connection.call_batched("XIMPORT", "FIELDS", self.key, origin, *args)
        if isinstance(reply, Exception):
            # If the marker is the cause, only this key is rejected.
            await self.has_copy()
            connection.check_reply(reply)
        self._marked_origin = origin
        self.write_count += 1

    def _handle_missing_key(self) -> None:
        """Deleting the last element deletes the key. The next pass finds any other loss."""


class _Change(NamedTuple):
    writer: KeyWriter
    commands: Sequence[RedisCommand]

    def estimate_size_bytes(self) -> int:
        args = [argument for command in self.commands for argument in command]
        return _ARGUMENT_OVERHEAD_BYTES * len(args) + sum(
            len(argument) for argument in args if isinstance(argument, bytes)
        )


class ChangeExecutor:
    """Applies changes under WATCH, each only if its key is unmodified since the import wrote it."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def apply_changes(self, changes: list[_Change]) -> list[Exception | None]:
        """Apply `changes`. Return the error of each, or None where it was applied."""
        errors: dict[KeyWriter, Exception] = {}
        for batch in self._split_into_transactions(changes):
            while batch and not self.target.run_on_owner(
                batch[0].writer.key, partial(self._try_transaction, batch, errors)
            ):
                batch = [change for change in batch if change.writer not in errors]
        return [errors.get(change.writer) for change in changes]

    def _split_into_transactions(self, changes: list[_Change]) -> Iterator[list[_Change]]:
        for group in self.target.split_by_slot(changes, lambda change: change.writer.key):
            # Skip the size estimate for a single change, the common case for a long stream.
            if len(group) == 1:
                yield group
            else:
                yield from split_by_weight(group, _Change.estimate_size_bytes, PAGE_BYTES)

    def _try_transaction(
        self,
        changes: list[_Change],
        errors: dict[KeyWriter, Exception],
        connection: RedisConnection,
    ) -> bool:
        """Return False if nothing was written, because a key was rejected or has changed."""
        keys = [change.writer.key for change in changes]
        replies = connection.run_pipeline(
            [("WATCH", *keys), *(("XIMPORT", "ORIGIN", key) for key in keys)]
        )
        _, *markers = map(connection.check_reply, replies)
        for (writer, _), marker in zip(changes, markers, strict=True):
            try:
                writer.check_marker(marker)
            except (KeyRejectedError, KeyChangedError) as error:
                errors[writer] = error
        if any(change.writer in errors for change in changes):
            # Stop watching the rejected keys: writes to them would abort every retry.
            connection.call("UNWATCH")
            return False
        outcomes = connection.run_transaction([change.commands for change in changes])
        if outcomes is None:
            return False
        for (writer, _), outcome in zip(changes, outcomes, strict=True):
            if failure := next((reply for reply in outcome if isinstance(reply, Exception)), None):
                errors[writer] = KeyRejectedError(f"Tidelog replied: {failure}")
        return True
