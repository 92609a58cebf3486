"""Checks that no slot has two owners, and that each slot's history is linearizable across shards.

Each slot that the clients use has its own model. The log of the shard that serves the slot orders
its writes, and a write in any other log must be redirected. A move changes nothing in the model, so
whatever it loses, duplicates or reorders shows in a later reply.
"""

from collections import Counter

from tests.simulation.checker import LinearizabilityChecker
from tests.simulation.history import History
from tidelog_node.commands.flags import DENY_OOM, GLOBAL, INTERNAL
from tidelog_node.keyspace.slots import SERVED, get_slot
from tidelog_node.state_machine.sessions import IdempotentBatch
from tidelog_node.state_machine.waiter_control import WaiterControl

_SERVED_FLAGS = bytes(slot_state == SERVED for slot_state in range(256))


class SlotHistory(History):
    """The history of the keys that start with `hash_tag`."""

    def __init__(self, has_dead_letters, hash_tag):
        super().__init__(has_dead_letters, hash_tag)
        self.slot = get_slot(hash_tag.encode())
        self.release_count = 0


class SlotOwnership:
    """What the checkers of all shards share."""

    def __init__(self, histories):
        self.histories = histories
        # How often the run reached each of the situations that the tests must cover.
        self.event_counts = Counter()
        # By checker: an integer with one byte for each slot, which is 1 if the shard serves it.
        self._served_masks = {}

    def update_slots(self, checker, slot_states):
        served_mask = int.from_bytes(slot_states.translate(_SERVED_FLAGS), "little")
        self._served_masks[checker] = served_mask
        for other, other_mask in self._served_masks.items():
            shared_mask = served_mask & other_mask
            assert other is checker or not shared_mask, (
                f"slot {shared_mask.bit_length() // 8} has two owners: "
                f"shards {other.state.shard_id} and {checker.state.shard_id}"
            )


class ModelSession:
    """A client session, as docs/architecture.md describes it."""

    def __init__(self):
        # The operations of each batch that the client has sent, by sequence number.
        self.batches = {}
        self.last_sequence = 0
        self.redirected_sequence = 0


class ShardChecker(LinearizabilityChecker):
    """Follows the log of one shard. `histories` are those of the slots that it serves."""

    def __init__(self, ownership, histories, replayer, on_step):
        super().__init__(histories)
        self.replayer = replayer
        # The shard's committed `ShardState`. None until the group has become a shard.
        self.state = None
        self.sessions = {}
        self._ownership = ownership
        # Called with each internal request that changes `state`, and with the state before it.
        self._on_step = on_step
        # For each read that was sent while this shard served its slot: the slot's release count.
        self._release_counts = {}
        self._export_proposer = None

    def record_request(self, operation):
        super().record_request(operation)
        if operation.history in self.histories and not operation.request.is_write:
            self._release_counts[operation] = operation.history.release_count

    def check_reply(self, operation, connection_position):
        release_count = self._release_counts.pop(operation, None)
        if operation.reply == "MOVED" and not operation.request.is_write:
            assert release_count != operation.history.release_count, (
                f"{operation.text} was redirected by the owner of its slot"
            )
            return connection_position
        return super().check_reply(operation, connection_position)

    def _begin_entry(self, entry):
        self.replayer.begin_entry(entry)
        self._advance_time(self.replayer.machine.get_log_ms())

    def _apply_request(self, request):
        if isinstance(request, IdempotentBatch):
            self._apply_batch(request)
        elif isinstance(request, WaiterControl) or not request.spec.has_flag(INTERNAL | GLOBAL):
            super()._apply_request(request)
        self.replayer.apply_request(request)
        old_state, self.state = self.state, self.replayer.machine.state.shards.state
        if self.state is not old_state:
            self._update_histories()
            if old_state is not None:
                self._count_move_events(old_state)
                self._on_step(request, old_state)

    def _run_operation(self, operation):
        if operation.history in self.histories:
            return super()._run_operation(operation)
        return "NOSPACE" if self._is_denied_for_space(operation) else "MOVED"

    def _is_denied_for_space(self, operation):
        return self.is_out_of_space and operation.request.spec.has_flag(DENY_OOM)

    def _apply_batch(self, request):
        session = self.sessions[request.session_id]
        if request.sequence != session.last_sequence + 1:
            return
        session.last_sequence += 1
        operations, error = session.batches[request.sequence], None
        if request.confirmed_sequence < session.redirected_sequence:
            error, session.redirected_sequence = "TRYAGAIN", request.sequence
            self._ownership.event_counts["batch after a redirected one"] += 1
        elif any(operation.history not in self.histories for operation in operations):
            error, session.redirected_sequence = "MOVED", request.sequence
        elif any(map(self._is_denied_for_space, operations)):
            error = "NOSPACE"
        self.waiters.is_suspended = True
        executions = [
            (operation, error or operation.run_on(operation.history.model))
            for operation in operations
        ]
        self.waiters.is_suspended = False
        self.waiters.serve_waiters()
        self._record_executions(executions)

    def _update_histories(self):
        machine = self.replayer.machine
        slot_states = machine.state.shards.slots.states
        self._ownership.update_slots(self, slot_states)
        # An adoption can advance log time within an entry. Timers wait for the next one.
        self.waiters.now_ms = now_ms = machine.get_log_ms()
        for history in self._ownership.histories:
            if slot_states[history.slot] == SERVED:
                self._serve_history(history, now_ms, machine.get_clock_offset_ms())
            elif history in self.histories:
                self.histories.remove(history)
                history.release_count += 1
                self.waiters.redirect_waiters(history)
                self._ownership.event_counts["redirected waiter"] += len(self.waiters.served)
                self._record_executions([])

    def _serve_history(self, history, now_ms, offset_ms):
        model = history.model
        assert now_ms >= model.now_ms, f"the time of slot {history.slot} went back in a move"
        if history not in self.histories:
            self.histories.append(history)
        model.now_ms, model.offset_ms = now_ms, offset_ms
        model.waiters, model.is_out_of_space = self.waiters, self.is_out_of_space
        if model.remove_expired():
            history.record_state()

    def _count_move_events(self, old_state):
        event_counts, old_export = self._ownership.event_counts, old_state.slot_export
        event_counts["retirement"] += self.state.is_retired and not old_state.is_retired
        if old_export is None:
            self._export_proposer = self.waiters.proposer
        elif old_export.is_released and self.state.slot_export is None:
            if self.replayer.machine.state.shards.slots.states[old_export.spans[0].start] == SERVED:
                event_counts["rollback after release"] += 1
            elif self.waiters.proposer != self._export_proposer:
                event_counts["adoption resolved by a new leader"] += 1
            else:
                event_counts["adoption"] += 1
