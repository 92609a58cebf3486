"""The reference model of hashes, sets, lists, sorted sets and the workload's scripts.

A key's name starts with its type. A hash or a sorted set is a dict, a set is a frozenset, and a
list is a tuple. A change replaces the whole value, so that copies of the model can share values.
"""

from functools import wraps
from math import inf
from typing import NamedTuple

EMPTY_ELEMENTS = {"hash": {}, "set": frozenset(), "list": (), "zset": {}}


def get_type_name(key):
    return key.rstrip("0123456789")


def require_space(method):
    @wraps(method)
    def run_if_space(self, *arguments):
        return "NOSPACE" if self.model.is_out_of_space else method(self, *arguments)

    return run_if_space


class ModelValue(NamedTuple):
    elements: object
    expires_ms: float
    # The expiry time of each field that has one.
    field_expiry: dict


class CollectionModel:
    """The collections of `model`, which provides the time and the out-of-space flag."""

    def __init__(self, model):
        self.model = model
        self._values = {}
        self._cached_scripts = frozenset()

    def copy(self, model):
        clone = CollectionModel(model)
        clone._values, clone._cached_scripts = dict(self._values), self._cached_scripts
        return clone

    def remove_expired(self):
        """Return True if a key or a field has expired."""
        now_ms, has_expired = self.model.now_ms, False
        for key, value in list(self._values.items()):
            if value.expires_ms < now_ms:
                has_expired = self.delete_key(key)
            elif fields := [name for name, at_ms in value.field_expiry.items() if at_ms < now_ms]:
                has_expired = self.delete_fields(key, fields)
        return bool(has_expired)

    def get_elements(self, key):
        return self._get_value(key).elements

    def get_length(self, key):
        return len(self.get_elements(key))

    def delete_key(self, key):
        return int(self._values.pop(key, None) is not None)

    def expire_key(self, key, ttl_ms):
        if key not in self._values:
            return 0
        self._update(key, expires_ms=self.model.now_ms + ttl_ms)
        return 1

    @require_space
    def copy_key(self, source, target):
        if source not in self._values:
            return 0
        self._values[target] = self._values[source]
        return 1

    def rename_key(self, source, target):
        if source not in self._values:
            return "ERR"
        self._values[target] = self._values.pop(source)
        return "OK"

    @require_space
    def set_fields(self, key, fields):
        self._persist_fields(key, fields)
        return self._replace(key, self.get_elements(key) | fields)

    def delete_fields(self, key, fields):
        self._persist_fields(key, fields)
        return -self._replace(key, _exclude_keys(self.get_elements(key), fields))

    def expire_fields(self, key, fields, ttl_ms):
        value, expires_ms = self._get_value(key), self.model.now_ms + ttl_ms
        new_expiry = {name: expires_ms for name in fields if name in value.elements}
        self._update(key, field_expiry=value.field_expiry | new_expiry)
        return [1 if name in new_expiry else -2 for name in fields]

    def persist_fields(self, key, fields):
        value = self._get_value(key)
        self._persist_fields(key, fields)
        return [
            1 if name in value.field_expiry else -1 if name in value.elements else -2
            for name in fields
        ]

    def get_fields(self, key, fields):
        return [self.get_elements(key).get(name) for name in fields]

    @require_space
    def add_members(self, key, members):
        return self._replace(key, self.get_elements(key).union(members))

    def remove_members(self, key, members):
        return -self._replace(key, self.get_elements(key).difference(members))

    @require_space
    def store_combination(self, target, combine, sources):
        members = combine(*map(self.get_elements, sources))
        self.delete_key(target)
        return self._replace(target, members)

    def get_members(self, key):
        return sorted(self.get_elements(key))

    @require_space
    def push(self, key, is_left, values):
        elements = self.get_elements(key)
        self._replace(key, (*values[::-1], *elements) if is_left else (*elements, *values))
        return self.get_length(key)

    def pop(self, key, is_left, count):
        step = 1 if is_left else -1
        elements = self.get_elements(key)[::step]
        self._replace(key, elements[count:][::step])
        return list(elements[:count]) or None

    @require_space
    def insert_before(self, key, pivot, value):
        elements = self.get_elements(key)
        if pivot not in elements:
            return -1 if elements else 0
        index = elements.index(pivot)
        self._replace(key, (*elements[:index], value, *elements[index:]))
        return len(elements) + 1

    def remove_value(self, key, value):
        return -self._replace(key, tuple(item for item in self.get_elements(key) if item != value))

    def trim(self, key, start, stop):
        self._replace(key, self.get_elements(key)[start:stop])
        return "OK"

    def get_range(self, key, start=0, stop=None):
        return list(self.get_elements(key)[start:stop])

    @require_space
    def set_scores(self, key, scores):
        return self._replace(key, self.get_elements(key) | scores)

    def remove_score_range(self, key, min_score, max_score):
        scores = self.get_elements(key)
        members = [member for member, score in scores.items() if min_score <= score <= max_score]
        return self.delete_fields(key, members)

    def pop_min(self, key, count):
        items = self.get_ranking(key, 0, count)
        self.delete_fields(key, items[::2])
        return items

    def get_ranking(self, key, start=0, stop=None):
        ranking = sorted((score, member) for member, score in self.get_elements(key).items())
        return [item for score, member in ranking[start:stop] for item in (member, str(score))]

    def run_script(self, script, is_by_digest, keys, arguments):
        """`script` is a method below. A script that fails stays cached."""
        if is_by_digest and script not in self._cached_scripts:
            return "NOSCRIPT"
        self._cached_scripts |= {script}
        return script(self, *keys, *arguments)

    def flush_scripts(self):
        self._cached_scripts = frozenset()
        return "OK"

    @require_space
    def run_move_script(self, source, target, log_key, value):
        members = self.get_ranking(source, 0, 3)[::2]
        self.push(log_key, False, (value, *members))
        self.delete_fields(source, members)
        self.set_fields(target, dict.fromkeys(members, str(self.model.unix_ms)))
        return members

    @require_space
    def run_failing_script(self, key, value):
        self.add_members(key, [value])
        return "WRONGTYPE"

    def run_random_script(self, value):
        return self.model.push((value,))

    def _get_value(self, key):
        return self._values.get(key) or ModelValue(EMPTY_ELEMENTS[get_type_name(key)], inf, {})

    def _update(self, key, **changes):
        value = self._values[key] = self._get_value(key)._replace(**changes)
        if not value.elements:
            del self._values[key]

    def _replace(self, key, elements):
        """Replace the elements of `key`, and return the increase in their number."""
        old_length = self.get_length(key)
        self._update(key, elements=elements)
        return len(elements) - old_length

    def _persist_fields(self, key, fields):
        self._update(key, field_expiry=_exclude_keys(self._get_value(key).field_expiry, fields))


def _exclude_keys(mapping, excluded_keys):
    excluded_keys = set(excluded_keys)
    return {name: value for name, value in mapping.items() if name not in excluded_keys}
