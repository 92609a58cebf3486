"""The replies of every type and of scripts still match Redis's after nodes have been killed."""

import re
from pathlib import Path

import pytest

from tests.compat import test_hash_set_differential as maps
from tests.compat import test_list_sorted_set_differential as trees
from tests.compat import test_string_differential as strings
from tests.compat.family_differential import assert_replies_match
from tidelog_node.state_machine.command_table import SPECS

SCRIPTS = [
    "return redis.call('RPUSH', KEYS[1], cjson.encode(redis.call('LRANGE', KEYS[1], 0, 1)):len())",
    "redis.call('LPUSH', KEYS[1], ARGV[1]) return redis.call('RPOPLPUSH', KEYS[1], 'undeclared')",
    "redis.call('LPUSH', KEYS[1], 'kept') return redis.error_reply('CUSTOM failure')",
    "return {redis.pcall('LPOP', KEYS[1], 2), redis.call('LLEN', 'undeclared'), #ARGV[1]}",
]
CASES = {
    "strings": (strings.STRING_TEMPLATES + strings.BIT_TEMPLATES, strings.VALUES),
    "hashes and sets": (maps.HASH_TEMPLATES + maps.SET_TEMPLATES, maps.VALUES),
    "sorted sets": (trees.SORTED_SET_TEMPLATES, trees.VALUES),
    "lists and scripts": (
        trees.LIST_TEMPLATES + ["EVAL script 1 a|b 7|x"] * 5,
        trees.VALUES | {"script": SCRIPTS},
    ),
}
# Their replies are random or Tidelog's own, so other tests check their properties.
INCOMPARABLE_COMMANDS = {"zrandmember", "zscan", "dump", "randomkey", "ximport"}


@pytest.mark.parametrize("name", CASES)
def test_replies_match_redis_after_kills(oracle, small_limits_cluster, ports, name):
    def restart_nodes():
        victim = (
            small_limits_cluster if name == "sorted sets" else small_limits_cluster.get_leader()
        )
        victim.kill()
        small_limits_cluster.start()

    templates, values = CASES[name]
    assert_replies_match(oracle.port, ports, templates, values, 1, 800, restart_nodes)


def test_every_command_of_a_data_type_is_in_a_differential_test():
    directory = Path(__file__).parent
    paths = [*directory.glob("test_*differential.py"), *directory.parent.glob("support/redis_*.py")]
    tested_names = set(re.findall(r"\w+", "".join(path.read_text() for path in paths).lower()))
    categories = {"string", "bitmap", "hash", "list", "set", "sortedset", "keyspace", "scripting"}
    names = {
        spec.name.partition("|")[0]
        for spec in SPECS
        if categories & set(spec.categories) and not spec.is_internal
    }
    assert names - tested_names - INCOMPARABLE_COMMANDS == set()
