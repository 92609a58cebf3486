"""XDELEX and XACKDEL, which delete entries that consumer groups may still reference."""

from bisect import bisect_left, bisect_right
from typing import Final

from tidelog_node.commands.context import Context
from tidelog_node.commands.declaration import command
from tidelog_node.commands.flags import (
    FAST,
    WRITE,
    WRITE_ACCESS,
)
from tidelog_node.commands.request import (
    CommandSpec,
    TypedRequest,
)
from tidelog_node.preemptible_sort import iterate_sorted
from tidelog_node.protocol.arguments import (
    SYNTAX_ERROR,
    Arguments,
)
from tidelog_node.protocol.entry_id import (
    MAX_ID,
    parse_id,
)
from tidelog_node.protocol.replies import CommandError
from tidelog_node.streams.groups.group import ConsumerGroup
from tidelog_node.streams.groups.pending import PendingList
from tidelog_node.streams.stream import Stream

# The result for each ID.
NOT_FOUND: Final = -1
DELETED: Final = 1
STILL_REFERENCED: Final = 2


class DeleteRequest(TypedRequest):
    """A parsed XDELEX or XACKDEL."""

    def __init__(self, key: bytes, group_name: bytes) -> None:
        super().__init__()
        self.key = key
        self.group_name = group_name
        # KEEPREF, DELREF or ACKED.
        self.mode: bytes | None = None
        # Redis validates the IDs only if the stream and the group exist.
        self.id_arguments: list[bytes] = []


class _EntryDeleter:
    """Deletes entries according to `mode`. The caller updates `acking_group` itself.

    It visits each group once, because a lookup of each ID in each group would take quadratic time.
    """

    def __init__(
        self,
        context: Context,
        stream: Stream,
        mode: bytes | None,
        entry_ids: list[int],
        acking_group: ConsumerGroup | None,
    ) -> None:
        self._stream = stream
        self._preemption = context.preemption
        self._requires_ack = mode == b"ACKED"
        self._first_undelivered_id = MAX_ID + 1
        # The groups in which each entry is pending or deferred.
        self._groups_by_entry_id: dict[int, list[ConsumerGroup]] = {}
        if stream.group_count and mode in (b"ACKED", b"DELREF"):
            groups = context.streams.get_groups(stream)
            self._first_undelivered_id = groups.get_first_undelivered_id()
            sorted_ids = self._sort_distinct_ids(entry_ids)
            for group in groups.by_name.values():
                if group is not acking_group:
                    for id_set in group.list_referenced_sets():
                        self._find_references(group, id_set, sorted_ids)

    def delete_entry(self, entry_id: int) -> int:
        self._preemption.add_work(2)
        if self._requires_ack:
            if entry_id >= self._first_undelivered_id or entry_id in self._groups_by_entry_id:
                return STILL_REFERENCED
        elif entry_id in self._groups_by_entry_id:
            for group in self._groups_by_entry_id.pop(entry_id):
                group.discard_pending(entry_id, entry_id)
        return DELETED if self._stream.delete_entry(entry_id) else NOT_FOUND

    def _sort_distinct_ids(self, entry_ids: list[int]) -> list[int]:
        sorted_ids: list[int] = []
        for entry_id in iterate_sorted(entry_ids, self._preemption):
            self._preemption.add_work()
            if not sorted_ids or entry_id != sorted_ids[-1]:
                sorted_ids.append(entry_id)
        return sorted_ids

    def _find_references(
        self, group: ConsumerGroup, id_set: PendingList, sorted_ids: list[int]
    ) -> None:
        index = 0
        while index < len(sorted_ids):
            self._preemption.add_work(2)
            pending_range = id_set.find_first(sorted_ids[index], sorted_ids[-1])
            if pending_range is None:
                return
            start = bisect_left(sorted_ids, pending_range.first_id, index)
            index = bisect_right(sorted_ids, pending_range.last_id, start)
            self._preemption.add_work((index - start) // 4)
            for entry_id in sorted_ids[start:index]:
                self._groups_by_entry_id.setdefault(entry_id, []).append(group)


def parse_deletion(args: Arguments) -> DeleteRequest:
    key = args.read_bytes()
    request = DeleteRequest(key, args.read_bytes() if args.command_name == "xackdel" else b"")
    try:
        _read_options(args, request)
    except CommandError as error:
        request.deferred_error = error.text
    return request


def _read_options(args: Arguments, request: DeleteRequest) -> None:
    while args.has_more():
        if args.accept_option(b"IDS", 1):
            id_count = args.read_int_at_least(1, b"ERR Number of IDs must be a positive integer")
            request.id_arguments = args.read_list(
                id_count, b"ERR The `numids` parameter must match the number of arguments"
            )
        elif request.mode is None and args.peek().upper() in (b"KEEPREF", b"DELREF", b"ACKED"):
            request.mode = args.read_keyword()
        else:
            raise CommandError(SYNTAX_ERROR)


def _parse_entry_ids(context: Context, request: DeleteRequest) -> list[int]:
    entry_ids: list[int] = []
    for argument in request.id_arguments:
        context.preemption.add_work()
        entry_ids.append(parse_id(argument))
    return entry_ids


@command(
    "XACKDEL key group [KEEPREF|DELREF|ACKED] IDS numids id [id ...]",
    "Acknowledge entries and delete them from the stream.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_deletion,
)
def execute_xackdel(context: Context, request: DeleteRequest) -> list[int]:
    stream = context.keyspace.get_typed(context.db, request.key, Stream)
    request.raise_deferred_error()
    group = context.streams.get_group(stream, request.group_name)
    if stream is None or group is None:
        return [NOT_FOUND] * len(request.id_arguments)
    entry_ids = _parse_entry_ids(context, request)
    deleter = _EntryDeleter(context, stream, request.mode, entry_ids, group)
    results: list[int] = []
    for entry_id in entry_ids:
        context.preemption.add_work()
        if group.discard_pending(entry_id, entry_id):
            # A pending entry that is no longer in the stream also counts as deleted.
            results.append(max(deleter.delete_entry(entry_id), DELETED))
        else:
            results.append(NOT_FOUND)
    return results


@command(
    "XDELEX key [KEEPREF|DELREF|ACKED] IDS numids id [id ...]",
    "Delete entries, and choose what happens to those that groups still reference.",
    "stream",
    WRITE | FAST,
    access=WRITE_ACCESS,
    parse=parse_deletion,
)
def execute_xdelex(context: Context, request: DeleteRequest) -> list[int]:
    stream = context.keyspace.get_typed(context.db, request.key, Stream)
    request.raise_deferred_error()
    if stream is None:
        return [NOT_FOUND] * len(request.id_arguments)
    entry_ids = _parse_entry_ids(context, request)
    deleter = _EntryDeleter(context, stream, request.mode, entry_ids, None)
    return [deleter.delete_entry(entry_id) for entry_id in entry_ids]


SPECS: Final[list[CommandSpec]] = [execute_xackdel, execute_xdelex]
