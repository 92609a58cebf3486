"""The errors of an archive. A damaged object raises `CorruptionError` instead."""

from tidelog_node.errors import CorruptionError, StartError


class ArchiveError(StartError):
    """The archive cannot do what was asked. The message never contains a credential."""


class ObjectStoreError(ArchiveError):
    """A request to the object store failed, and may succeed later."""


class LowDiskSpaceError(ArchiveError):
    """A snapshot was cancelled, so that the space that it keeps in use does not cause NOSPACE."""

    def __init__(self) -> None:
        super().__init__(
            "a snapshot was cancelled, as it made the data file grow on a disk that is nearly "
            "full; add disk space, or use a faster store"
        )


class MissingObjectError(CorruptionError):
    """An object that the archive refers to does not exist."""

    def __init__(self, url: str) -> None:
        super().__init__(url, "it is missing")
