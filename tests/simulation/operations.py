"""Pairs a command with its method in the model, and converts replies to the model's form."""

import re
import struct

from librt.strings import BytesWriter

from tests.simulation import model
from tests.simulation.model import Model
from tidelog_node.commands.request import Request
from tidelog_node.commands.stream.append import AppendBatch
from tidelog_node.protocol import replies
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.log_codec import encode_request

UNANSWERED = "(no reply)"

_MAX_TEXT_LENGTH = 200
# With shards, keys start with a hash tag, which the model omits.
_HASH_TAG = re.compile(r"^\{\w+\}")
# The fields that the model includes in an entry's value.
_VALUE_FIELDS = (b"f", b"tidelog-error", b"tidelog-time")


def get_request_key(request):
    """Return the encoded `request`, which is unique in a run and identifies it in the log."""
    writer = BytesWriter()
    encode_request(request, writer)
    return writer.getvalue()


class LongRead(Request):
    """Makes the replica run a small read on a snapshot, as it does with long reads."""

    def __init__(self, request):
        super().__init__(request.spec, request.db, request.args)
        self._request = request

    def needs_snapshot(self, context):
        return True

    def execute(self, context):
        return self._request.execute(context)


class Operation:
    def __init__(self, text, model_method, *arguments, request=None, view=None):
        self.text = text[:_MAX_TEXT_LENGTH]
        self.request = request or parse_request(0, text.encode().split())
        self.model_method = model_method
        self.arguments = arguments
        self.reply = UNANSWERED
        # The `History` of its keys.
        self.history = None
        # The history's position when it was sent, and each (position, result) at which it ran.
        self.min_position = 0
        self.executions = []
        self.is_linearized = False
        # The cluster version that it needs, and the one that its node knew when it arrived.
        self.since = self.request.spec.since
        self.proposer_version = None
        self._view = view

    @property
    def is_blocking(self):
        return self.request.block_ms >= 0

    def run_on(self, state):
        return self.model_method(state, *self.arguments)

    def set_reply(self, reply):
        self.reply = normalize_reply(reply)
        if self._view and not isinstance(reply, replies.CommandError):
            self.reply = self._view(self.reply)


class ComponentOperation(Operation):
    """Runs `model_method` on the attribute `component` of the model."""

    def __init__(self, component, text, model_method, *arguments, request=None, view=None):
        super().__init__(text, model_method, *arguments, request=request, view=view)
        self._component = component

    def run_on(self, state):
        return super().run_on(getattr(state, self._component))


class ConsumingOperation(Operation):
    """Takes up to `demand` entries from `wait_key`. If `is_lossy`, it leaves none pending."""

    def __init__(self, text, model_method, *arguments, wait_key, demand, is_lossy):
        super().__init__(text, model_method, *arguments)
        self.wait_key = wait_key
        self.demand = demand
        self.is_lossy = is_lossy

    def get_queue_id(self):
        return self.history.name, self.wait_key

    def count_deliverable(self):
        return self.history.model.count_deliverable(self.wait_key)


def normalize_reply(reply):
    """Convert `reply` to the model's representation."""
    match reply:
        case replies.CommandError() | replies.Status():
            return reply.text.decode().split()[0]
        case bytes():
            text = _HASH_TAG.sub("", reply.decode())
            return tuple(map(int, text.split("-"))) if re.fullmatch(r"\d+-\d+", text) else text
        case list():
            return [normalize_reply(item) for item in reply]
        case replies.Map() | replies.Pairs() | replies.SetReply():
            return normalize_reply(reply.items)
        case replies.Double():
            return reply.text.decode()
        case replies.EntriesByStream():
            [(_, entries)] = reply.streams
            return normalize_reply(entries)
        case replies.StructuredReply():
            return normalize_reply(reply.to_generic())
        case replies.IdRows():
            return [
                [divmod(number, 2**64), *normalize_reply(details)]
                for number, details in reply.iterate_rows()
            ]
        case replies.AppendBatchReply():
            ids = [p for part in reply.parts for p in _normalize_append_result(part)]
            return next((error for error in ("NOSPACE", "MOVED") if error in ids), ids)
        case replies.Entries():
            return [
                entry for block in iter(reply.read_block, None) for entry in _decode_entries(block)
            ]
    return None if reply is replies.NULL_ARRAY else reply


def _normalize_append_result(part):
    if isinstance(part, replies.IdRange):
        return [(part.ms, part.seq + step) for step in range(part.count)]
    return [normalize_reply(part)]


def _decode_entries(block):
    ends = [0, *(end for (end,) in struct.iter_unpack("<I", block.ends))]
    for index in range(block.start, block.stop):
        items = decode_body(block.bodies[ends[index] : ends[index + 1]])
        fields = dict(zip(items[::2], items[1::2], strict=True))
        value = b" ".join(fields[name] for name in _VALUE_FIELDS if name in fields).decode()
        yield struct.unpack_from(">QQ", block.ids, 16 * index), value


def format_id(entry_id):
    return "{}-{}".format(*entry_id)


def build_fields(value):
    """Return the fields of the entry that the model knows as `value`."""
    order_key = model.get_order_key(value)
    return ["f", value, "k", order_key] if order_key else ["f", value]


def build_append_batch(entries):
    request = AppendBatch(0, [])
    for key, value in entries:
        fields = [field.encode() for field in build_fields(value)]
        request.add_entry(key.encode(), encode_body(fields, 0))
    return Operation(f"XADD run {entries}", Model.add_batch, entries, request=request)


def format_retry_policy(has_dead_letters):
    policy = f"REDELIVER {model.REDELIVER_MS} BACKOFF 2 {model.MAX_BACKOFF_MS}"
    if has_dead_letters:
        policy += f" MAXDELIVERIES {model.MAX_DELIVERIES} DEADLETTER dead"
    return f"XPOLICY SET retry GROUP g {policy}"


def build_setup_operations(has_dead_letters):
    commands = [
        "XGROUP CREATE jobs g 0 MKSTREAM",
        "XGROUP CREATE retry g 0 MKSTREAM",
        f"XPOLICY SET log MAXLEN {model.MAXLEN}",
        # These two policies are invisible to the workload, unless they remove too much.
        "XPOLICY SET retry ACKED MAXAGE 500",
        "XPOLICY SET jobs GROUP g CONSUMERTTL 2000",
        format_retry_policy(has_dead_letters),
    ]
    return [Operation(text, Model.set_up) for text in commands]


def read_range(key):
    return Operation(f"XRANGE {key} - +", Model.read_range, key)


def read_pending(key):
    def remove_idle_times(rows):
        return [(entry_id, consumer, count) for entry_id, consumer, _, count in rows]

    return Operation(f"XPENDING {key} g - + 999", Model.get_pending, key, view=remove_idle_times)


def read_counter():
    return Operation("GET counter", Model.get_counter)


def increment_counter(amount):
    return Operation(f"INCRBY counter {amount}", Model.increment_counter, amount)
