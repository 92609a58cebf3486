"""Random commands, derived from the syntax line of each entry of the command table."""

import re
from dataclasses import dataclass

from redis.lock import Lock

from tests.support.machine import START_MS
from tidelog_node.commands.dump.items import encode_payload
from tidelog_node.commands.functions import encode_dump
from tidelog_node.preemption import Preemption

MAX_PART = 2**64 - 1
EXTREME_VALUES = [
    *(0, -1, 2**31, 2**63 - 1, -(2**63), MAX_PART, f"{MAX_PART}-{MAX_PART}", "", "\xff", "n" * 600),
    *("n" * 100_000, "*?" * 500, "*" + "a?" * 500 + "b*"),
]
_LOCK_RELEASE_SHA1 = "c3f8721cbb97f72bc19e972846bd7aaf91901658"
LIBRARY = """#!lua name=measure
local function measure(keys) return redis.call('strlen', keys[1]) end
redis.register_function{function_name='measure', callback=measure, flags={'no-writes'}}
"""

# The values that reach the data of `test_command_bounds.fill_machine`, by placeholder. A command
# with a new placeholder raises KeyError until it is listed here.
_VALUES_BY_PLACEHOLDERS = {
    "key newkey stream": ["s"],
    "dead-letter-key": ["dead"],
    "group": ["g"],
    "consumer producer request origin field member value message channel username arg text": ["c"],
    "id max-deleted-id": ["1-1", "0-0", "2-0"],
    "start cursor min-idle-ms idle-ms inactive-ms": ["0"],
    "end last-id": ["9999999-0"],
    "handle": [f"{START_MS}-1"],
    "count n entries-added bytes": [1, 1_000_000_000],
    "threshold": [0, 1000],
    "deliveries step factor": [2],
    "ms max-ms milliseconds seconds": [100],
    "unix-ms": [START_MS + 100],
    "unix-seconds": [START_MS // 1000 + 1],
    "pattern": ["*", "s"],
    "type": ["stream"],
    "expression": ["@daily"],
    "zone": ["Europe/Paris"],
    "name suffix": ["c"],
    "rule": ["~key:*", "+xadd", "&channel"],
    "numkeys bit": [1],
    "first offset": [0, 5],
    "last": [-1, 1000],
    "bound": [0, 100],
    "digest": ["0" * 16],
    "encoding": ["u8", "i64"],
    "element pivot": ["c"],
    "index score weight rank timeout min": [1],
    "max": [1000],
    "min-member": ["-"],
    "max-member": ["+"],
    "db ttl-ms slot": [0],
    "payload": [encode_payload([b"list", b"c"], Preemption()).decode("latin-1")],
    "destkey": ["result"],
    "sha1": [_LOCK_RELEASE_SHA1],
    "script": [Lock.LUA_RELEASE_SCRIPT, "return redis.call('strlen', KEYS[1])"],
    "library function": ["measure"],
    "code": [LIBRARY],
    "dump": [encode_dump([LIBRARY.encode()]).decode("latin-1")],
}
VALUES = {
    placeholder: values
    for placeholders, values in _VALUES_BY_PLACEHOLDERS.items()
    for placeholder in placeholders.split()
}


@dataclass
class SyntaxGroup:
    """`[a b | c]` or `(a b | c)`: alternatives, each a list of tokens and groups."""

    alternatives: list
    is_optional: bool


def parse_syntax(syntax):
    tokens = iter(re.findall(r"[\[\]()]|[^\s\[\]()]+", syntax))

    def parse_group(is_optional):
        alternatives = [[]]
        for token in tokens:
            if token in "])":
                break
            if token == "|":
                alternatives.append([])
            else:
                alternatives[-1].append(parse_group(token == "[") if token in "[(" else token)
        return SyntaxGroup(alternatives, is_optional)

    return parse_group(False)


class CommandGenerator:
    def __init__(self, spec, random):
        self._spec = spec
        self._random = random
        self._syntax = parse_syntax(spec.syntax)

    def generate(self, repeat_count=0, extreme_value=None):
        """Return the arguments of one command.

        Each `[x ...]` adds `repeat_count` repetitions. Unless `extreme_value` is None, it replaces
        every occurrence of one placeholder.
        """
        tokens = self._expand(self._syntax, repeat_count, [])
        placeholders = sorted({token for token in tokens if token[0].islower()})
        values = {name: self._choose_value(name, tokens) for name in placeholders}
        if extreme_value is not None and placeholders:
            values[self._random.choice(placeholders)] = extreme_value
        return [str(values.get(token, token)).encode("latin-1") for token in tokens]

    def _choose_value(self, placeholder, tokens):
        if placeholder == "numids":
            return tokens.count("id")
        if placeholder == "deliveries" and self._spec.name in ("xcommit", "xextend"):
            return 1
        if placeholder == "numfields":
            return tokens.count("field")
        if placeholder == "key" and self._spec.name == "ximport|fields":
            return "imported-hash"
        categories = self._spec.categories
        if placeholder == "key" and categories[0] in ("hash", "set", "list", "sortedset"):
            return self._random.choice([categories[0], f"small-{categories[0]}"])
        if placeholder == "key" and {"string", "bitmap", "scripting"} & {*categories}:
            return self._random.choice(["text", "text", "counter"])
        if placeholder == "key" and "keyspace" in categories:
            return self._random.choice(["s", "text"])
        if placeholder == "group" and self._spec.name == "xgroup|create":
            return self._random.choice(["g", "new"])
        if placeholder == "id" and self._spec.name in ("xadd", "xreadgroup"):
            new_entries_id = "*" if self._spec.name == "xadd" else ">"
            return self._random.choice([new_entries_id, "0-0"])
        return self._random.choice(VALUES[placeholder])

    def _expand(self, group, repeat_count, tokens):
        items = self._random.choice(group.alternatives)
        if items[-1] == "...":
            # The repeated unit starts at the last occurrence of its first token, if there is one.
            starts = [index for index, token in enumerate(tokens) if token == items[0]]
            tokens += (tokens[starts[-1] :] if starts else items[:-1]) * repeat_count
            if not starts and not repeat_count:
                tokens += items[:-1]
        elif not group.is_optional or self._random.random() < 0.5:
            for item in items:
                if isinstance(item, SyntaxGroup):
                    self._expand(item, repeat_count, tokens)
                else:
                    tokens.append(self._random.choice(item.split("|")))
        return tokens
