"""A reference model of one stream with consumer groups and a group policy.

It tracks each entry in plain dicts, and shares no code with the node. Its replies have the same
shapes as those of `LocalMachine`.
"""

from dataclasses import dataclass, field
from itertools import count as counter

FATAL_DELIVERY_COUNT = 2**63 - 1


def format_model_id(entry_id):
    return f"{entry_id[0]}-{entry_id[1]}"


@dataclass
class PendingEntryModel:
    """One entry of a pending list. After a nack, `owner` is None, and `delivery_time_ms` is -1 or
    the time of the retry.
    """

    owner: str | None
    delivery_time_ms: int
    delivery_sequence: int
    delivery_count: int


@dataclass
class GroupModel:
    """The position and pending entries of one consumer group."""

    last_delivered_id: tuple = (0, 0)
    pending_entries: dict = field(default_factory=dict)


@dataclass
class PolicyModel:
    """A group policy with REDELIVER, BACKOFF, MAXDELIVERIES and DEADLETTER."""

    redeliver_ms: int
    backoff_factor: int
    max_backoff_ms: int
    max_deliveries: int

    def get_due_ms(self, pending):
        if pending.owner is None:
            return max(pending.delivery_time_ms, 0)
        return pending.delivery_time_ms + self.get_backoff_ms(pending.delivery_count)

    def get_backoff_ms(self, delivery_count):
        exponent = min(max(delivery_count - 1, 0), 64)
        return min(self.redeliver_ms * self.backoff_factor**exponent, self.max_backoff_ms)


class StreamModel:
    """The stream `s` and its groups. Each command method returns the expected reply."""

    def __init__(self, group_names, policy):
        self.now_ms = 0
        self.entries = {}
        self.groups = {group_name: GroupModel() for group_name in group_names}
        self.policy = policy
        self.dead_letters = []
        self._delivery_sequences = counter()

    def advance_time(self, now_ms):
        self.now_ms = now_ms
        for group_name, group in self.groups.items():
            for entry_id, pending in list(group.pending_entries.items()):
                if (
                    self._is_exhausted(pending.delivery_count)
                    and self.policy.get_due_ms(pending) <= now_ms
                ):
                    self._move_to_dead_letter(group_name, entry_id)

    def read_new(self, group_name, consumer, count, no_ack=False, claim_ms=None):
        group, entries = self.groups[group_name], []
        for entry_id, pending in self._list_due_entries(group, claim_ms):
            if len(entries) == count:
                break
            if entry_id in self.entries:
                claim_fields = [
                    self.now_ms - max(pending.delivery_time_ms, 0),
                    pending.delivery_count,
                ]
                entries.append(
                    self._format_entry(entry_id) + (claim_fields if claim_ms is not None else [])
                )
                self._record_delivery(
                    group, entry_id, consumer, min(pending.delivery_count + 1, FATAL_DELIVERY_COUNT)
                )
            elif claim_ms is None:
                del group.pending_entries[entry_id]
        for entry_id in [
            entry_id for entry_id in self.entries if entry_id > group.last_delivered_id
        ][: count - len(entries)]:
            group.last_delivered_id = entry_id
            entries.append(self._format_entry(entry_id) + ([0, 0] if claim_ms is not None else []))
            if not no_ack:
                self._record_delivery(group, entry_id, consumer, 1)
        return [["s", entries]] if entries else None

    def read_history(self, group_name, consumer, after_id, count):
        group, entries = self.groups[group_name], []
        for entry_id, pending in sorted(group.pending_entries.items()):
            if pending.owner != consumer or entry_id <= after_id or len(entries) == count:
                continue
            if entry_id not in self.entries:
                entries.append([format_model_id(entry_id), None])
            elif self._redeliver_entry(group_name, entry_id, consumer):
                entries.append(self._format_entry(entry_id))
        return [["s", entries]]

    def acknowledge_entries(self, group_name, ids):
        return sum(
            self.groups[group_name].pending_entries.pop(entry_id, None) is not None
            for entry_id in ids
        )

    def release_entries(self, group_name, mode, ids):
        group, released_count = self.groups[group_name], 0
        for entry_id in ids:
            if (pending := group.pending_entries.get(entry_id)) is not None:
                released_count += 1
                counts = {
                    "SILENT": max(pending.delivery_count - 1, 0),
                    "FAIL": pending.delivery_count,
                }
                delivery_count = counts.get(mode, FATAL_DELIVERY_COUNT)
                if self._is_exhausted(delivery_count):
                    self._move_to_dead_letter(group_name, entry_id)
                else:
                    retry_ms = -1
                    if self.policy and mode == "FAIL":
                        retry_ms = self.now_ms + self.policy.get_backoff_ms(delivery_count)
                    group.pending_entries[entry_id] = PendingEntryModel(
                        None, retry_ms, next(self._delivery_sequences), delivery_count
                    )
        return released_count

    def claim_ids(self, group_name, consumer, min_idle_ms, ids, idle_ms):
        """Model XCLAIM with JUSTID."""
        group, claimed_ids = self.groups[group_name], []
        for entry_id in ids:
            if entry_id not in self.entries:
                group.pending_entries.pop(entry_id, None)
            elif (pending := group.pending_entries.get(entry_id)) and self._can_claim(
                pending, min_idle_ms
            ):
                self._record_delivery(group, entry_id, consumer, pending.delivery_count)
                group.pending_entries[entry_id].delivery_time_ms -= idle_ms
                claimed_ids.append(format_model_id(entry_id))
        return claimed_ids

    def auto_claim(self, group_name, consumer, min_idle_ms, start_id, count):
        group, claimed_entries, deleted_ids = self.groups[group_name], [], []
        remaining_attempts = count * 10
        for entry_id, pending in sorted(
            item for item in group.pending_entries.items() if item[0] >= start_id
        ):
            if remaining_attempts == 0 or count == 0:
                return [format_model_id(entry_id), claimed_entries, deleted_ids]
            remaining_attempts -= 1
            if entry_id not in self.entries:
                del group.pending_entries[entry_id]
                deleted_ids.append(format_model_id(entry_id))
                count -= 1
            elif self._can_claim(pending, min_idle_ms):
                if self._redeliver_entry(group_name, entry_id, consumer):
                    claimed_entries.append(self._format_entry(entry_id))
                count -= 1
        return ["0-0", claimed_entries, deleted_ids]

    def delete_consumer(self, group_name, consumer):
        pending_entries = self.groups[group_name].pending_entries
        return self.acknowledge_entries(
            group_name,
            [
                entry_id
                for entry_id, pending in pending_entries.items()
                if pending.owner == consumer
            ],
        )

    def trim_with_references(self, min_id):
        trimmed_ids = [entry_id for entry_id in self.entries if entry_id < min_id]
        for entry_id in trimmed_ids:
            del self.entries[entry_id]
        for group_name in self.groups:
            self.acknowledge_entries(group_name, trimmed_ids)
        return len(trimmed_ids)

    def list_pending(self, group_name, min_idle_ms, start_id, count, consumer=None):
        return [
            [
                format_model_id(entry_id),
                pending.owner or "",
                self._get_idle_ms(pending),
                pending.delivery_count,
            ]
            for entry_id, pending in sorted(self.groups[group_name].pending_entries.items())
            if entry_id >= start_id
            and self._is_idle(pending, min_idle_ms)
            and consumer in (None, pending.owner)
        ][:count]

    def summarize_pending(self, group_name):
        pending_entries = self.groups[group_name].pending_entries
        if not pending_entries:
            return [0, None, None, None]
        owners = [pending.owner for pending in pending_entries.values() if pending.owner]
        counts = [[owner, str(owners.count(owner))] for owner in sorted(set(owners))]
        return [
            len(pending_entries),
            format_model_id(min(pending_entries)),
            format_model_id(max(pending_entries)),
            counts,
        ]

    def _list_due_entries(self, group, claim_ms):
        due_entries = []
        for entry_id, pending in group.pending_entries.items():
            due_times_ms = [] if claim_ms is None else [max(pending.delivery_time_ms, 0) + claim_ms]
            if self.policy and not self._is_exhausted(pending.delivery_count):
                due_times_ms.append(self.policy.get_due_ms(pending))
            if due_times_ms and min(due_times_ms) <= self.now_ms:
                due_entries.append(
                    (
                        min(due_times_ms),
                        pending.delivery_time_ms,
                        pending.delivery_sequence,
                        entry_id,
                        pending,
                    )
                )
        return [item[3:] for item in sorted(due_entries)]

    def _get_idle_ms(self, pending):
        return self.now_ms - pending.delivery_time_ms if pending.owner else -1

    def _is_idle(self, pending, min_idle_ms):
        is_released = pending.delivery_time_ms == -1
        return (
            is_released or min_idle_ms <= 0 or self.now_ms - pending.delivery_time_ms >= min_idle_ms
        )

    def _can_claim(self, pending, min_idle_ms):
        return self.now_ms - pending.delivery_time_ms >= (min_idle_ms if pending.owner else 0)

    def _is_exhausted(self, delivery_count):
        return self.policy is not None and delivery_count >= self.policy.max_deliveries

    def _redeliver_entry(self, group_name, entry_id, consumer):
        group = self.groups[group_name]
        delivery_count = group.pending_entries[entry_id].delivery_count
        if self._is_exhausted(delivery_count):
            self._move_to_dead_letter(group_name, entry_id)
            return False
        self._record_delivery(
            group, entry_id, consumer, min(delivery_count + 1, FATAL_DELIVERY_COUNT)
        )
        return True

    def _move_to_dead_letter(self, group_name, entry_id):
        pending = self.groups[group_name].pending_entries.pop(entry_id)
        if entry_id in self.entries:
            origin_fields = [
                "tidelog-stream",
                "s",
                "tidelog-id",
                format_model_id(entry_id),
                "tidelog-group",
                group_name,
            ]
            count_field = ["tidelog-deliveries", str(pending.delivery_count)]
            self.dead_letters.append(self.entries[entry_id] + origin_fields + count_field)

    def _record_delivery(self, group, entry_id, consumer, delivery_count):
        group.pending_entries[entry_id] = PendingEntryModel(
            consumer, self.now_ms, next(self._delivery_sequences), delivery_count
        )

    def _format_entry(self, entry_id):
        return [format_model_id(entry_id), self.entries[entry_id]]
