"""The client's exceptions. An invalid argument raises `TypeError` or `ValueError` instead."""

from typing import Final

import grpc

from tidelog.ids import EntryId


class TidelogError(Exception):
    """The base class of the client's exceptions."""


class CommandError(TidelogError):
    """The cluster rejected the command, which had no effect."""

    @property
    def kind(self) -> str:
        """Redis's error kind, such as `ERR` or `NOGROUP`."""
        return str(self).partition(" ")[0]


class NotFoundError(CommandError):
    """The stream or the group does not exist."""


class AlreadyExistsError(CommandError):
    """The group already exists."""


class WrongTypeError(CommandError):
    """The key's value is not a stream."""


class NoSpaceError(CommandError):
    """A node's disk is nearly full. Reads, acks, trims and deletions still work."""


class NotOwnerError(CommandError):
    """A transaction did not commit, because its delivery no longer owns the entry."""


class CrossSlotError(CommandError):
    """With shards, an atomic operation named streams in several hash slots."""


class PartitionCountError(CommandError):
    """A partitioned stream exists with a different number of partitions."""


class AccessError(CommandError):
    """The credentials are missing or invalid, or the user lacks permission."""


class UnavailableError(TidelogError):
    """No node could serve the request before the timeout. It had no effect."""


class UncertainError(TidelogError):
    """A write timed out, and may or may not take effect."""


class ClosedError(TidelogError):
    """The client has been closed."""


class BulkAppendError(TidelogError):
    """`append_many` stopped early. `__cause__` is the underlying error."""

    def __init__(
        self, message: str, confirmed: list[EntryId], refused: list[int], uncertain: int
    ) -> None:
        super().__init__(message, confirmed, refused, uncertain)
        #: The IDs of the stored prefix of the input, excluding the entries in `refused`.
        self.confirmed = confirmed
        #: Zero-based input indexes of individually rejected entries, such as for too small an ID.
        self.refused = refused
        #: The number of following entries that may have been stored. No later entry was stored.
        self.uncertain = uncertain

    def __str__(self) -> str:
        return str(self.args[0])


class PartitionedAppendError(BulkAppendError):
    """`append_many` of a partitioned stream stopped early.

    `confirmed` has the IDs of the complete batches. In the batch after them, which has `uncertain`
    entries, each partition succeeds or fails independently.
    """

    def __init__(
        self, message: str, confirmed: list[EntryId], outcomes: list[EntryId | TidelogError]
    ) -> None:
        super().__init__(message, confirmed, [], len(outcomes))
        self.args = (message, confirmed, outcomes)
        #: For each entry of the failed batch, its ID or the reason why it has none.
        self.outcomes = outcomes


class JsonError(TidelogError, ValueError):
    """An entry's `json` field is repeated, malformed, or not of the requested type."""

    def __init__(self, stream: str, entry_id: EntryId, problem: str) -> None:
        super().__init__(stream, entry_id, problem)
        self.stream = stream
        self.id = entry_id

    def __str__(self) -> str:
        return f"entry {self.id} of {self.stream!r}: {self.args[2]}"


class MissingJsonError(JsonError):
    """The entry has no `json` field."""


_ERROR_TYPES_BY_CODE: Final = {
    grpc.StatusCode.NOT_FOUND.value[0]: NotFoundError,
    grpc.StatusCode.ALREADY_EXISTS.value[0]: AlreadyExistsError,
    grpc.StatusCode.UNAUTHENTICATED.value[0]: AccessError,
    grpc.StatusCode.PERMISSION_DENIED.value[0]: AccessError,
}
_ERROR_TYPES_BY_KIND: Final = {
    "WRONGTYPE": WrongTypeError,
    "NOSPACE": NoSpaceError,
    "NOTOWNER": NotOwnerError,
    "CROSSSLOT": CrossSlotError,
    "UNCERTAIN": UncertainError,
}


def create_error(code: int, message: str) -> TidelogError:
    """Return the exception for a gRPC status `code` and a Redis error `message`."""
    return _ERROR_TYPES_BY_KIND.get(
        message.partition(" ")[0], _ERROR_TYPES_BY_CODE.get(code, CommandError)
    )(message)
