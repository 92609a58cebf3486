"""Generates the work-queue commands of cluster version 2."""

from tests.simulation import model
from tests.simulation.model import Model
from tests.simulation.operations import (
    ComponentOperation,
    Operation,
    build_append_batch,
    build_fields,
    format_id,
    format_retry_policy,
    read_range,
)
from tests.simulation.recurring_model import RECURRING_KEYS, RecurringModel
from tidelog_node.format_constants import DEFERRED_IDS_PER_CHUNK


class QueueWorkload:
    """Ordering, delayed retries, leases, retained idempotency keys and recurring schedules."""

    def __init__(self, random, state, workload):
        self._random = random
        self._model = state
        self._workload = workload
        recurring_weight = random.choice((0, 1))
        self.generator_weights = {
            self._set_order_policy: random.choice((0, 1, 20, 20)),
            self._add_batch: 2,
            self._read_group: 8,
            self._release: 4,
            self._extend: 2,
            self._commit: 4,
            self._add_with_retained_key: 3,
            self._set_schedule: recurring_weight,
            self._delete_schedule: recurring_weight / 4,
            self._read_occurrences: recurring_weight,
        }

    def read_everything(self):
        return [read_range(key) for key in RECURRING_KEYS]

    def _set_order_policy(self):
        if self._model.is_ordered:
            return None
        # No consumer lives until its TTL, which only makes the request unique.
        options = f"RETRYDELAY {model.RETRY_DELAY_MS} CONSUMERTTL {self._generate_name('100000')}"
        text = f"{format_retry_policy(self._model.has_dead_letters)} ORDERBY k {options}"
        return Operation(text, Model.set_order_policy)

    def _add_batch(self):
        if self._random.random() < 0.15:
            values = [self._generate_name("a:v") for _ in range(DEFERRED_IDS_PER_CHUNK + 4)]
        else:
            values = [self._workload.generate_value() for _ in range(4)]
        return build_append_batch([("retry", value) for value in values])

    def _read_group(self):
        return self._workload.read_group(self._choose_key())

    def _release(self):
        key, entry_id, owner = self._choose_delivery()
        modes = ["FAIL", "FAIL", "SILENT"]
        if key == "retry" and self._model.has_dead_letters:
            modes.append("FATAL")
        mode = self._random.choice(modes)
        # `jobs` has no policy, so only DELAY makes its reads redeliver.
        delay_ms = self._random.choice((0, 30, 250, *[None] * 3 * (key == "retry")))
        reason = self._random.choice((None, self._generate_name("reason")))
        owner = self._random.choice((None, owner))
        text = f"XNACK {key} g {mode} IDS 2 {format_id(entry_id)} {self._generate_name('0-')}"
        text += "" if delay_ms is None else f" DELAY {delay_ms}"
        text += f" REASON {reason}" if reason else ""
        text += f" OWNER {_format_owner(owner)}" if owner else ""
        return Operation(text, Model.release, key, entry_id, mode, delay_ms, reason, owner)

    def _extend(self):
        key, entry_id, owner = self._choose_delivery()
        text = f"XEXTEND {key} g {_format_owner(owner)} {format_id(entry_id)}"
        return Operation(text, Model.extend, key, entry_id, owner)

    def _commit(self):
        key, entry_id, owner = self._choose_delivery()
        text = f"XCOMMIT {key} g {_format_owner(owner)} {format_id(entry_id)}"
        targets = self._random.sample(("log", "jobs", "retry"), self._random.randrange(3))
        entries = [(target, self._workload.generate_value()) for target in targets]
        for target, value in entries:
            fields = build_fields(value)
            text += f" APPEND {target} {len(fields) // 2} {' '.join(fields)}"
        return Operation(text, Model.commit, key, entry_id, owner, entries)

    def _add_with_retained_key(self):
        name, value = f"r{self._random.randrange(4)}", self._generate_name("v")
        ttl_ms = self._random.choice((100, 600, 2500))
        text = f"XADD jobs IDMP q {name} IDMPTTL {ttl_ms} * f {value}"
        return Operation(text, Model.add_idempotent, ("q", name), value, ttl_ms)

    def _set_schedule(self):
        key, value = self._random.choice(RECURRING_KEYS), self._generate_name("v")
        interval_ms, catch_up_ms = self._random.choice((230, 470)), self._random.choice((0, 1000))
        text = f"XRECUR SET {key} name EVERY {interval_ms} CATCHUP {catch_up_ms} FIELDS f {value}"
        arguments = (key, value, interval_ms, catch_up_ms)
        return ComponentOperation("recurring", text, RecurringModel.set_schedule, *arguments)

    def _delete_schedule(self):
        key = self._random.choice(RECURRING_KEYS)
        text = f"XRECUR DEL {key} name"
        return ComponentOperation("recurring", text, RecurringModel.delete_schedule, key)

    def _read_occurrences(self):
        return read_range(self._random.choice(RECURRING_KEYS))

    def _choose_delivery(self):
        """Return a key, an entry ID and an owner, who may have lost the entry."""
        key = self._choose_key()
        pending = self._model.streams[key].pending
        if not pending:
            return key, (1, 1), ("unknown", 1)
        entry_id, entry = self._random.choice(list(pending.items()))
        delivery_count = entry.delivery_count + (self._random.random() < 0.1)
        return key, entry_id, (entry.consumer or "unknown", delivery_count)

    def _choose_key(self):
        return self._random.choice(("jobs", "retry", "retry", "retry"))

    def _generate_name(self, prefix):
        return self._workload.generate_unique_name(prefix)


def _format_owner(owner):
    return "{} {}".format(*owner)
