"""A state machine on a real store, driven in process by command lines."""

from itertools import zip_longest

from librt.strings import BytesWriter

from tidelog_node.keyspace.events import EventBus
from tidelog_node.protocol import replies
from tidelog_node.protocol.entry_body import decode_body
from tidelog_node.protocol.entry_id import format_id, unpack_id
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.log_codec import encode_request
from tidelog_node.state_machine.machine import CommandStateMachine
from tidelog_node.storage.snapshot import SnapshotWriter
from tidelog_node.storage.store import Store
from tidelog_node.streams.segment import get_body_offset
from tidelog_node.versions import MAX_CLUSTER_VERSION

START_MS = 1_700_000_000_000


class ErrorText(str):
    """An error reply. It equals its text."""


def build_args(*parts):
    """One string is split at spaces. Otherwise each part is one argument."""
    if len(parts) == 1 and isinstance(parts[0], str):
        parts = parts[0].split()
    return [part if isinstance(part, bytes) else str(part).encode() for part in parts]


def decode_text(data):
    return data.decode("latin-1")


def to_plain(reply):
    """Return a reply in its RESP2 shape, with strings for bytes and a dict for a map."""
    match reply:
        case bytes():
            return decode_text(reply)
        case list():
            return [to_plain(item) for item in reply]
        case replies.CommandError():
            return ErrorText(decode_text(reply.text))
        case replies.StructuredReply():
            return to_plain(reply.to_generic())
        case replies.Status():
            return decode_text(reply.text)
        case replies.Map():
            return dict(zip(to_plain(reply.items[::2]), to_plain(reply.items[1::2]), strict=True))
        case replies.SetReply() | replies.Pairs():
            return to_plain(reply.items)
        case replies.EntriesByStream():
            return [[decode_text(key), to_plain(entries)] for key, entries in reply.streams]
        case replies.EntryFields():
            return to_plain(decode_body(reply.body))
        case replies.IdRange():
            return [f"{reply.ms}-{reply.seq + step}" for step in range(reply.count)]
        case replies.IdRows():
            return [
                to_plain([format_id(entry_id), *details])
                for entry_id, details in reply.iterate_rows()
            ]
        case replies.AppendBatchReply():
            parts = to_plain(reply.parts)
            return [item for part in parts for item in (part if isinstance(part, list) else [part])]
        case replies.Entries():
            return _read_entries(reply)
    return None if reply is replies.NULL_ARRAY else reply


def _read_entries(entries):
    rows = []
    while (block := entries.read_block()) is not None:
        indexes = range(block.start, block.stop)
        for index in reversed(indexes) if entries.is_reversed else indexes:
            body = block.bodies[
                get_body_offset(block.ends, index) : get_body_offset(block.ends, index + 1)
            ]
            entry_id = decode_text(format_id(unpack_id(block.ids, index * 16)))
            rows.append([entry_id, to_plain(decode_body(body)) if body else None])
    assert len(rows) == entries.count
    if entries.claim_history is not None:
        pairs = zip_longest(rows, entries.claim_history, fillvalue=(0, 0))
        token = [f"@{entries.delivery_token}"] if entries.delivery_token else []
        return [[*entry, *history, *token] for entry, history in pairs]
    return rows


class LocalMachine:
    """`machine("XADD s * a 1")` runs a command, and returns `to_plain` of its reply."""

    def __init__(self, path, segment_bytes=256, cluster_version=MAX_CLUSTER_VERSION):
        self.path = path
        self.segment_bytes = segment_bytes
        self.now_ms = START_MS
        self.is_disk_full = False
        self.events = EventBus()
        self._attach_store(Store.create(path))
        self.state.raise_cluster_version(cluster_version)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def __call__(self, *parts, db=0):
        try:
            request = command_table.parse_request(db, build_args(*parts))
        except replies.CommandError as error:
            return to_plain(error)
        return to_plain(self.submit(request))

    @property
    def state(self):
        return self.machine.state

    def submit(self, request, wants_reply=True):
        """Execute a request, in its own log entry if it writes, and return the raw reply."""
        if not request.is_write:
            return self.machine.read(request, self.now_ms)
        self.begin_entry()
        return self.machine.execute(request, wants_reply)

    def apply_as_follower(self, request):
        """Apply a write as another node would: decoded from the log, without a reply."""
        out = BytesWriter()
        encode_request(request, out)
        (decoded,) = command_table.decode_requests(out.getvalue(), 0)
        self.submit(decoded, wants_reply=False)

    def begin_entry(self):
        self.machine.begin_entry(
            self.machine.get_applied_index() + 1, self.now_ms, self.is_disk_full
        )

    def advance_time(self, ms):
        """Advance the clock, and fire every timer that is then due."""
        self.now_ms += ms
        self.begin_entry()
        while 0 < self.machine.get_next_due_ms() <= self.now_ms:
            self.begin_entry()

    def write_checkpoint(self):
        checkpoint = self.machine.begin_checkpoint(b"")
        checkpoint.write()
        self.machine.end_checkpoint(checkpoint)

    def collect_garbage(self):
        """Checkpoint until there is nothing left to free."""
        self.write_checkpoint()
        while self.machine.has_garbage():
            self.write_checkpoint()

    def reopen(self):
        self.write_checkpoint()
        self.store.close()
        self._attach_store(Store.open(self.path))

    def restore_from(self, other):
        """Replace the state with a snapshot of another machine, or of this one."""
        other.write_checkpoint()
        reader, writer = other.store.export_snapshot(), SnapshotWriter(self.path)
        while chunk := reader.read_chunk():
            writer.write_chunk(chunk)
        reader.close()
        writer.finish()
        self.store.close()
        writer.install()
        self._attach_store(Store.open(self.path))

    def compute_digest(self):
        return self.machine.prepare_digest()()

    def close(self):
        self.store.close()

    def _attach_store(self, store):
        self.store = store
        self.machine = CommandStateMachine(store, self.events, self.segment_bytes)
