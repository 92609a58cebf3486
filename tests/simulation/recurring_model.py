"""The reference model of recurring schedules, as docs/schedules.md describes them."""

from typing import NamedTuple

# Each stream has one schedule, because the order among several is not specified.
RECURRING_KEYS = ("ticks1", "ticks2")
RETRY_INTERVAL_MS = 1000


class ModelSchedule(NamedTuple):
    value: str
    interval_ms: int
    catch_up_ms: int
    # The Unix time of the next occurrence.
    next_ms: int
    # The log time before which an append that failed is not retried.
    retry_ms: int = 0

    def find_occurrence_ms(self, earliest_ms):
        return -(-earliest_ms // self.interval_ms) * self.interval_ms


class RecurringModel:
    """The schedules of `model`. An entry's value ends with the time of its occurrence."""

    def __init__(self, model):
        self._model = model
        self._schedules = {}

    def copy(self, model):
        clone = RecurringModel(model)
        clone._schedules = dict(self._schedules)
        return clone

    def set_schedule(self, key, value, interval_ms, catch_up_ms):
        if self._model.is_out_of_space:
            return "NOSPACE"
        old_schedule = self._schedules.get(key)
        schedule = ModelSchedule(value, interval_ms, catch_up_ms, 0)
        earliest_ms = self._model.unix_ms + 1
        if old_schedule:
            earliest_ms = min(earliest_ms, old_schedule.next_ms)
        next_ms = schedule.find_occurrence_ms(earliest_ms)
        retry_ms = old_schedule.retry_ms if old_schedule and old_schedule.next_ms == next_ms else 0
        self._schedules[key] = schedule._replace(next_ms=next_ms, retry_ms=retry_ms)
        return int(old_schedule is None)

    def delete_schedule(self, key):
        return int(self._schedules.pop(key, None) is not None)

    def append_due_entries(self):
        """Return True if an entry was appended."""
        model, has_appended = self._model, False
        for key, schedule in self._schedules.items():
            while schedule.next_ms <= model.unix_ms and schedule.retry_ms <= model.now_ms:
                if model.is_out_of_space:
                    retry_ms = (model.now_ms // RETRY_INTERVAL_MS + 1) * RETRY_INTERVAL_MS
                    schedule = schedule._replace(retry_ms=retry_ms)
                    break
                model.append_entry(key, f"{schedule.value} {schedule.next_ms}")
                has_appended = True
                earliest_ms = max(schedule.next_ms + 1, model.unix_ms - schedule.catch_up_ms)
                schedule = schedule._replace(next_ms=schedule.find_occurrence_ms(earliest_ms))
            self._schedules[key] = schedule
        return has_appended
