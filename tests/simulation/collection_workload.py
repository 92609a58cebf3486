"""Generates commands and scripts on collections that grow past their inline form and shrink."""

from functools import partial
from hashlib import sha1
from itertools import chain

from tests.simulation.collection_model import EMPTY_ELEMENTS, CollectionModel, get_type_name
from tests.simulation.operations import ComponentOperation, LongRead
from tidelog_node.format_constants import MAX_INLINE_MAP_COUNT
from tidelog_node.state_machine.command_table import parse_request

_ELEMENT_COUNT = MAX_INLINE_MAP_COUNT + 100
# The long ones fit neither in a record key nor in a leaf of a list.
_ELEMENTS = [f"e{index}".ljust(600 * (index % 97 == 0), "x") for index in range(_ELEMENT_COUNT)]
_LENGTH_COMMANDS = {"hash": "HLEN", "set": "SCARD", "list": "LLEN", "zset": "ZCARD"}
_SET_OPERATIONS = {
    "SUNIONSTORE": frozenset.union,
    "SINTERSTORE": frozenset.intersection,
    "SDIFFSTORE": frozenset.difference,
}
_MOVE_SCRIPT = """
local members = redis.call('ZRANGE', KEYS[1], 0, 2)
redis.call('RPUSH', KEYS[3], ARGV[1], unpack(members))
local time = redis.call('TIME')
for _, member in ipairs(members) do
  redis.call('ZREM', KEYS[1], member)
  redis.call('HSET', KEYS[2], member, string.format('%s%03d', time[1], time[2] / 1000))
end
return members
"""
_FAILING_SCRIPT = """
redis.call('SADD', KEYS[1], ARGV[1])
redis.call('LPUSH', KEYS[1], ARGV[1])
redis.call('DEL', KEYS[1])
"""
# Only the replicas' digests check its random choices. No waiter may pop before it returns.
_RANDOM_SCRIPT = """
redis.call('RPUSH', 'queue', ARGV[1])
local members = {[tostring({})] = true, [ARGV[1]] = true, [math.random(1000000)] = true}
for member in pairs(members) do
  redis.call('SADD', 'random:set', member)
  redis.call('APPEND', 'random:string', member)
end
redis.call('APPEND', 'random:string', redis.call('SPOP', 'random:set'))
redis.call('APPEND', 'random:string', redis.call('SRANDMEMBER', 'random:set'))
return redis.call('LLEN', 'queue')
"""


def _build_operation(args, model_method, *arguments, view=None):
    args = [str(argument) for argument in args]
    request = parse_request(0, [argument.encode() for argument in args])
    text = " ".join(" ".join(args).split())
    return ComponentOperation(
        "collections", text, model_method, *arguments, request=request, view=view
    )


def _read_value(key):
    match get_type_name(key):
        case "hash":
            return _build_operation(
                ["HGETALL", key], CollectionModel.get_elements, key, view=_convert_to_dict
            )
        case "set":
            return _build_operation(
                ["SMEMBERS", key], CollectionModel.get_members, key, view=sorted
            )
        case "list":
            return _build_operation(["LRANGE", key, 0, -1], CollectionModel.get_range, key)
    return _build_operation(["ZRANGE", key, 0, -1, "WITHSCORES"], CollectionModel.get_ranking, key)


def _convert_to_dict(items):
    fields = dict(zip(items[::2], items[1::2], strict=True))
    assert 2 * len(fields) == len(items), "HGETALL repeats a field"
    return fields


class CollectionWorkload:
    """Works on two keys of each of the types that the seed selects."""

    def __init__(self, random, state, workload):
        self._random = random
        self._collections = state.collections
        self._generate_name = workload.generate_unique_name
        self._type_names = random.sample(list(EMPTY_ELEMENTS), random.choice((1, 2, 4)))
        generators = {
            "hash": self._access_hash,
            "set": self._access_set,
            "list": self._access_list,
            "zset": self._access_sorted_set,
        }
        weight = 12 / len(self._type_names)
        self.generator_weights = {
            **{
                partial(self._access_key, generators[name], name): weight
                for name in self._type_names
            },
            self._change_key: 1,
            self._read: 3,
            self._run_script: random.choice((0, 4)),
        }

    def read_everything(self):
        return [_read_value(f"{name}{number}") for name in EMPTY_ELEMENTS for number in (1, 2)]

    def _access_key(self, generate, type_name):
        return generate(self._choose_key(type_name), self._choose_elements())

    def _access_hash(self, key, fields):
        field_list = ["FIELDS", len(fields), *fields]
        match self._random.randrange(8):
            case 0 | 1 | 2:
                padding = "y" * self._random.choice((0, 0, 3000)) if len(fields) < 10 else ""
                values = dict.fromkeys(fields, self._generate_name(f"v{padding}"))
                args = ["HSET", key, *chain(*values.items())]
                return _build_operation(args, CollectionModel.set_fields, key, values)
            case 3 | 4:
                ttl_ms = self._random.randrange(1, 1500)
                args = ["HPEXPIRE", key, ttl_ms, *field_list]
                return _build_operation(args, CollectionModel.expire_fields, key, fields, ttl_ms)
            case 5:
                args, method = ["HPERSIST", key, *field_list], CollectionModel.persist_fields
            case 6:
                args, method = ["HDEL", key, *fields], CollectionModel.delete_fields
            case _:
                args, method = ["HMGET", key, *fields], CollectionModel.get_fields
        return _build_operation(args, method, key, fields)

    def _access_set(self, key, members):
        match self._random.randrange(6):
            case 0 | 1 | 2:
                args, method = ["SADD", key, *members], CollectionModel.add_members
            case 3 | 4:
                args, method = ["SREM", key, *members], CollectionModel.remove_members
            case _:
                name, combine = self._random.choice(list(_SET_OPERATIONS.items()))
                sources = self._random.sample(("set1", "set2"), 2)
                args = [name, key, *sources]
                return _build_operation(
                    args, CollectionModel.store_combination, key, combine, sources
                )
        return _build_operation(args, method, key, members)

    def _access_list(self, key, values):
        is_left = self._random.random() < 0.5
        side = "L" if is_left else "R"
        start = self._random.randrange(self._collections.get_length(key) // 2 + 1)
        stop = start + len(values)
        match self._random.randrange(8):
            case 0 | 1 | 2:
                args = [f"{side}PUSH", key, *values]
                return _build_operation(args, CollectionModel.push, key, is_left, values)
            case 3:
                args = [f"{side}POP", key, len(values)]
                return _build_operation(args, CollectionModel.pop, key, is_left, len(values))
            case 4:
                pivot, value = values[0], self._generate_name("v")
                args = ["LINSERT", key, "BEFORE", pivot, value]
                return _build_operation(args, CollectionModel.insert_before, key, pivot, value)
            case 5:
                args = ["LREM", key, 0, values[0]]
                return _build_operation(args, CollectionModel.remove_value, key, values[0])
            case 6:
                args = ["LTRIM", key, start, -len(values) - 1]
                return _build_operation(args, CollectionModel.trim, key, start, -len(values))
        args = ["LRANGE", key, start, stop - 1]
        return _build_operation(args, CollectionModel.get_range, key, start, stop)

    def _access_sorted_set(self, key, members):
        start = self._random.randrange(100)
        stop = start + len(members)
        match self._random.randrange(7):
            case 0 | 1 | 2:
                scores = {member: self._random.randrange(100) for member in members}
                args = ["ZADD", key, *chain(*zip(scores.values(), scores, strict=True))]
                return _build_operation(args, CollectionModel.set_scores, key, scores)
            case 3:
                args = ["ZREM", key, *members]
                return _build_operation(args, CollectionModel.delete_fields, key, members)
            case 4:
                args = ["ZPOPMIN", key, len(members)]
                return _build_operation(args, CollectionModel.pop_min, key, len(members))
            case 5:
                args = ["ZREMRANGEBYSCORE", key, start, stop]
                return _build_operation(args, CollectionModel.remove_score_range, key, start, stop)
        args = ["ZRANGE", key, start, stop - 1, "WITHSCORES"]
        return _build_operation(args, CollectionModel.get_ranking, key, start, stop)

    def _change_key(self):
        type_name = self._random.choice(self._type_names)
        key, target = self._random.sample((f"{type_name}1", f"{type_name}2"), 2)
        ttl_ms = self._random.randrange(1, 1500)
        args, *call = self._random.choice(
            (
                (["DEL", key, self._generate_name("missing")], CollectionModel.delete_key, key),
                (["PEXPIRE", key, ttl_ms], CollectionModel.expire_key, key, ttl_ms),
                (["COPY", key, target, "REPLACE"], CollectionModel.copy_key, key, target),
                (["RENAME", key, target], CollectionModel.rename_key, key, target),
            )
        )
        return _build_operation(args, *call)

    def _read(self):
        type_name = self._random.choice(self._type_names)
        key = self._choose_key(type_name)
        if self._random.random() < 0.5:
            operation = _read_value(key)
        else:
            args = [_LENGTH_COMMANDS[type_name], key]
            operation = _build_operation(args, CollectionModel.get_length, key)
        if self._random.random() < 0.3:
            operation.request = LongRead(operation.request)
        return operation

    def _run_script(self):
        if self._random.random() < 0.1:
            mode = self._random.choice(("SYNC", "ASYNC"))
            return _build_operation(["SCRIPT", "FLUSH", mode], CollectionModel.flush_scripts)
        source, method, type_names = self._random.choice(
            (
                (_MOVE_SCRIPT, CollectionModel.run_move_script, ("zset", "hash", "list")),
                (_FAILING_SCRIPT, CollectionModel.run_failing_script, ("set",)),
                (_RANDOM_SCRIPT, CollectionModel.run_random_script, ()),
            )
        )
        keys, value = [self._choose_key(name) for name in type_names], self._generate_name("v")
        is_by_digest = self._random.random() < 0.6
        call = ["EVALSHA", sha1(source.encode()).hexdigest()] if is_by_digest else ["EVAL", source]
        args = [*call, len(keys), *keys, value]
        return _build_operation(
            args, CollectionModel.run_script, method, is_by_digest, keys, [value]
        )

    def _choose_key(self, type_name):
        return f"{type_name}{self._random.choice((1, 1, 2))}"

    def _choose_elements(self):
        count = self._random.choice((1, 1, 3, 3, 8, 8, 40, 140, MAX_INLINE_MAP_COUNT + 30))
        # Small selections are from the first elements, so that they often overlap.
        return self._random.sample(_ELEMENTS[: 2 * count + 20], count)
