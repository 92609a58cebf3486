"""The keys that a connection watches, and the read that adds to them."""

from typing import Final, final

from mypy_extensions import i64

from tidelog_node.commands.context import Context
from tidelog_node.limits import MAX_ARGUMENTS
from tidelog_node.protocol.replies import OK, CommandError, Reply
from tidelog_node.state_machine.transaction import WatchBarrier

_MAX_KEY_COUNT: Final = MAX_ARGUMENTS // 16
# The estimated memory overhead of a watched key.
_KEY_OVERHEAD_BYTES: Final = 256


@final
class WatchSet:
    """The keys watched since the last EXEC, DISCARD or UNWATCH."""

    def __init__(self) -> None:
        # By database and key.
        self.versions: dict[tuple[int, bytes], int] = {}
        self.size_bytes: i64 = 0

    def check_capacity(self, added_count: int) -> None:
        if len(self.versions) + added_count > _MAX_KEY_COUNT:
            raise CommandError(b"ERR a connection can watch at most %d keys" % _MAX_KEY_COUNT)

    def add_key(self, db: int, key: bytes, version: int) -> None:
        """A key that is already watched keeps its earlier version."""
        if (db, key) not in self.versions:
            self.versions[db, key] = version
            self.size_bytes += _KEY_OVERHEAD_BYTES + len(key)


@final
class WatchRequest(WatchBarrier):
    """WATCH. It fills the set of its own time, so later commands need not wait for its reply."""

    def __init__(self, db: int, keys: list[bytes], watch_set: WatchSet) -> None:
        super().__init__(db, keys)
        self._watch_set = watch_set

    def execute(self, context: Context) -> Reply:
        self._watch_set.check_capacity(len(self.args))
        for index, version in enumerate(self.read_versions(context)):
            self._watch_set.add_key(self.db, self.args[index], version)
        return OK
