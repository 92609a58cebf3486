"""Runs the workload of a cluster without shards in each of several slots."""

import copy
import re

from tests.simulation import model
from tests.simulation.operations import (
    UNANSWERED,
    LongRead,
    build_append_batch,
    build_setup_operations,
    format_retry_policy,
)
from tests.simulation.workload import Workload
from tidelog_node.commands.flags import GLOBAL
from tidelog_node.commands.stream.append import AppendBatch

_KEY_PATTERN = re.compile(
    rb"log|jobs|retry|dead|queue|counter|lease|(ticks|hash|set|list|zset|missing)\d+"
)


def build_slot_request(operation, history):
    """Return a new request for `operation`, with the hash tag of `history` before each key."""
    request = operation.request
    if isinstance(request, AppendBatch):
        [entries] = operation.arguments
        return build_append_batch([(history.name + key, value) for key, value in entries]).request
    slot_request = request.spec.create_request(0, add_hash_tag(request.args, history))
    return LongRead(slot_request) if isinstance(request, LongRead) else slot_request


def add_hash_tag(args, history):
    return [history.name.encode() + arg if _KEY_PATTERN.fullmatch(arg) else arg for arg in args]


def copy_operation(operation, history):
    """Return an unsent copy of `operation`, for the keys of `history`."""
    clone = copy.copy(operation)
    clone.request = build_slot_request(operation, history)
    clone.text = operation.text if operation.history else f"{history.name} {operation.text}"
    clone.history, clone.reply = history, UNANSWERED
    clone.executions, clone.is_linearized = [], False
    return clone


class SlotWorkload:
    """Generates the operations on the keys of `history`."""

    def __init__(self, random, history):
        self.history = history
        self._workload = Workload(random, history)

    def build_setup_commands(self):
        operations = build_setup_operations(self.history.model.has_dead_letters)
        return [copy_operation(operation, self.history) for operation in operations]

    def build_order_policy_args(self):
        policy = format_retry_policy(self.history.model.has_dead_letters)
        text = f"{policy} ORDERBY k RETRYDELAY {model.RETRY_DELAY_MS}"
        return add_hash_tag(text.encode().split(), self.history)

    def generate_operation(self):
        while True:
            operation = self._workload.generate_operation()
            request = operation.request
            # A script cache belongs to one shard, and a policy reaches each at a different time.
            is_in_slot = request.spec.name != "evalsha" and not request.spec.has_flag(GLOBAL)
            if is_in_slot and request.get_keys():
                return copy_operation(operation, self.history)

    def generate_batch_step(self):
        """Return a write on a stream, as the batches of the gRPC API contain."""
        while True:
            operation = self.generate_operation()
            request = operation.request
            if (
                request.is_write
                and not operation.is_blocking
                and "stream" in request.spec.categories
            ):
                return operation

    def read_everything(self):
        return [copy_operation(read, self.history) for read in self._workload.read_everything()]
