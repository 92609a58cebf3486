"""Lists and sorted sets with deep trees: against models, across replicas, and their cost.

TIDELOG_TREE_SEED selects other random commands.
"""

import os
import random
from collections import Counter

import pytest

from tests.support.machine import LocalMachine, build_args
from tidelog_node.datatypes import counted_tree, sorted_set, tree_value
from tidelog_node.format_constants import MAX_TREE_NODE_WIDTH
from tidelog_node.keyspace import timers
from tidelog_node.keyspace.layout import VALUE_DATA
from tidelog_node.protocol.double import format_double
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.transaction import build_transaction

SEED = int(os.environ.get("TIDELOG_TREE_SEED", "0"))


def check_subtree(tree, node, node_ids):
    """Assert the invariants of `node`, and return its height and its items."""
    assert 0 < node.width <= MAX_TREE_NODE_WIDTH
    own_items = node.get_items(0, node.width)
    assert node.data == b"".join(own_items)
    if node.is_leaf():
        return 0, own_items
    heights, items = set(), []
    for index, (separator, count) in enumerate(zip(own_items, node.counts, strict=True)):
        node_ids.append(node.get_child_id(index))
        height, child_items = check_subtree(tree, tree.nodes.load_node(node_ids[-1]), node_ids)
        assert len(child_items) == count
        if separator:
            # Long members with a common prefix are not in the order of their items.
            bounds = [item[:208] for item in [*items[-1:], separator, child_items[0]]]
            assert bounds == sorted(bounds)
        heights.add(height)
        items += child_items
    [height] = heights
    return height + 1, items


def assert_no_record_leaks(machine, key):
    """Assert that, once the timers have run, the only records are those that `key` refers to."""
    machine.advance_time(1)
    machine.collect_garbage()
    machine.reopen()
    value, node_ids = machine.state.keyspace.get(0, key), []
    _, items = check_subtree(value.tree, value.tree.root, node_ids)
    elements = [value.load_element(item) for item in items]
    if value.get_type_name() == b"list":
        record_count = sum(len(element) > 512 for element in elements)
    else:
        long_member_count = sum(len(element) > 208 for element in elements)
        record_count = 0 if value.table is None else len(items) + long_member_count
    assert len(machine.state.records.scan_prefix(VALUE_DATA)) == len(node_ids) + record_count
    assert value.get_size_bytes() == sum(map(len, elements))


@pytest.fixture
def replicas(tmp_path, monkeypatch):
    """Return a function that runs a command on two replicas, one of which caches almost nothing."""
    monkeypatch.setattr(counted_tree, "MAX_TREE_NODE_WIDTH", 4)
    monkeypatch.setattr(tree_value, "MAX_EAGER_REMOVAL_COUNT", 4)
    monkeypatch.setattr(sorted_set, "MAX_INLINE_SORTED_SET_COUNT", 4)
    # A log entry frees one detached leaf, so that commands run while others remain.
    monkeypatch.setattr(timers, "TIMER_BUDGET_UNITS", 1)
    rng = random.Random(0)
    with LocalMachine(tmp_path / "a") as leader, LocalMachine(tmp_path / "b") as follower:

        def run_command(*parts):
            request = parse_request(0, build_args(*parts))
            if request.is_write:
                follower.apply_as_follower(request)
            if rng.random() < 0.01:
                leader.reopen()
            leader.state.tree_cache.max_bytes = 2000
            return leader(*parts)

        yield run_command
        assert leader.compute_digest() == follower.compute_digest()
        assert_no_record_leaks(leader, b"k")
        run_command("DEL k")
        leader.collect_garbage()
        assert leader.state.records.scan_prefix(VALUE_DATA) == []


def test_list_matches_model(replicas):
    rng, model = random.Random(SEED), []
    for step in range(600):
        element = rng.choice(["x", "y" * 600, str(step)])
        index, action = rng.randrange(len(model) + 1), rng.random()
        if action < 0.4 or index == len(model):
            model = [element] * 3 + model if step % 2 else model + [element] * 3
            assert replicas("LPUSH" if step % 2 else "RPUSH", "k", *[element] * 3) == len(model)
        elif action < 0.7:
            replicas("LINSERT", "k", "BEFORE", model[index], element)
            model.insert(model.index(model[index]), element)
        elif action < 0.8:
            replicas("LREM", "k", 1, model[index])
            model.remove(model[index])
        elif action < 0.9:
            replicas("LSET", "k", index, element)
            model[index] = element
        else:
            replicas("LTRIM k 2 -6")
            model = model[2:-5]
        assert replicas("LRANGE", "k", index, index + 9) == model[index : index + 10]
    assert len(model) > 200
    assert replicas("LRANGE k 0 -1") == model


@pytest.mark.parametrize("element", ["x", "y" * 600], ids=["short", "long"])
def test_lrem_removes_only_counted_matches_across_leaves(replicas, element):
    rng = random.Random(SEED)
    model = [element if rng.random() < 0.6 else str(number) for number in range(400)]
    replicas("RPUSH", "k", *model)
    for count in (1, 7, -2, -30, 170, 0):
        ranks = [rank for rank, item in enumerate(model) if item == element]
        removed_ranks = set(ranks[count:] if count <= 0 else ranks[:count])
        assert replicas("LREM", "k", count, element) == len(removed_ranks)
        model = [item for rank, item in enumerate(model) if rank not in removed_ranks]
        assert replicas("LRANGE k 0 -1") == model


def test_sorted_set_matches_model(replicas):
    rng, scores = random.Random(SEED), {}
    for step in range(900):
        member = rng.choice(["", "p" * 199, "p" * 300]) + str(rng.randrange(200))
        order = sorted(scores, key=lambda name: (scores[name], name))
        assert replicas("ZRANK", "k", member) == (order.index(member) if member in scores else None)
        if step % 50 == 49:
            start = rng.randrange(len(order))
            first, last = (2, len(order) - 3) if step == 449 else (start, start + 9)
            removed = order[first : last + 1]
            assert replicas("ZREMRANGEBYRANK", "k", first, last) == len(removed)
            scores = {name: score for name, score in scores.items() if name not in removed}
        elif rng.random() < 0.85:
            scores[member] = rng.randrange(-2, 3)
            replicas("ZADD", "k", scores[member], member)
        else:
            assert replicas("ZREM", "k", member) == (scores.pop(member, None) is not None)
    assert replicas("ZRANGE k 0 -1") == sorted(scores, key=lambda name: (scores[name], name))
    cursor, scanned = "0", []
    while True:
        cursor, items = replicas("ZSCAN", "k", cursor)
        scanned += zip(items[::2], map(int, items[1::2]), strict=True)
        if cursor == "0":
            break
    assert sorted(scanned) == sorted(scores.items())


@pytest.mark.parametrize("prefixes", [[""], ["", "p" * 300]], ids=["short", "long"])
def test_detached_members_are_invisible_and_can_be_added_again(replicas, prefixes):
    rng, scores = random.Random(SEED), {}
    members = [prefix + str(number) for prefix in prefixes for number in range(60)]
    for _ in range(60):
        added = {member: rng.randrange(2) for member in rng.sample(members, rng.choice([2, 50]))}
        args = [part for member, score in added.items() for part in (score, member)]
        assert replicas("ZADD", "k", *args) == len(added.keys() - scores.keys())
        scores |= added
        order = sorted(scores, key=lambda name: (scores[name], name))
        first, last = sorted(rng.choices(range(1, len(order)), k=2))
        assert replicas("ZREMRANGEBYRANK", "k", first, last) == last + 1 - first
        for member in order[first : last + 1]:
            del scores[member]
        member = rng.choice([name for name in members if name != order[0]])
        assert replicas("ZREM", "k", member) == (scores.pop(member, None) is not None)
        cursor, items = replicas("ZSCAN k 0 COUNT 1000")
        assert cursor == "0"
        assert dict(zip(items[::2], map(int, items[1::2]), strict=True)) == scores


def fill_collections(machine, count):
    machine("RPUSH", "list", *range(count))
    machine("ZADD", "zset", *(number // 2 for number in range(2 * count)))
    machine.reopen()


def test_small_value_is_one_record(machine):
    fill_collections(machine, 100)
    assert machine.state.records.scan_prefix(VALUE_DATA) == []


@pytest.mark.parametrize(
    ("key", "commands"),
    [
        ("list", ["DEL zset", "LREM list 0 x"]),
        ("list", ["DEL zset", "LTRIM list 1010 1029"]),
        ("zset", ["DEL list", "ZREMRANGEBYRANK zset 10 -11"]),
        ("zset", ["DEL list", "ZPOPMAX zset 1980"]),
    ],
)
def test_value_that_shrinks_is_one_record_again(machine, key, commands):
    machine("RPUSH", "list", *("x" if number % 100 else number for number in range(2000)))
    machine("ZADD", "zset", *(number // 2 for number in range(4000)))
    machine.reopen()
    for command in commands:
        assert machine(command)
    machine.advance_time(1)
    machine.collect_garbage()
    assert machine("LLEN" if key == "list" else "ZCARD", key) == 20
    assert machine.state.records.scan_prefix(VALUE_DATA) == []


@pytest.mark.parametrize("command", ["RENAME list other", "DEL list", "FLUSHDB"])
def test_detached_elements_are_freed_after_key_changes(machine, command):
    machine("RPUSH", "list", *["x" * 600] * 2000)
    machine.state.keyspace.copy_budget.max_bytes = 100_000
    assert machine("LTRIM list 0 0") == "OK"
    machine.reopen()
    assert machine(command)
    machine.advance_time(1)
    machine.collect_garbage()
    assert len(machine.state.records.scan_prefix(VALUE_DATA)) == machine("DBSIZE")


def test_pushes_free_detached_leaves_without_timer(machine):
    machine("RPUSH", "list", *range(2000))
    steps = [("LTRIM list 0 0",), ("RPUSH", "list", *range(2000))] * 4
    machine.submit(build_transaction(0, [parse_request(0, build_args(*step)) for step in steps]))
    machine.write_checkpoint()
    assert len(machine.state.records.scan_prefix(VALUE_DATA)) < 2 * 2000 / MAX_TREE_NODE_WIDTH


def test_lrem_is_rejected_only_if_its_matches_rewrite_too_much(machine):
    machine("RPUSH", "list", *["a" * 500, "b" * 500] * 2000, "c", "c")
    machine.state.keyspace.copy_budget.max_bytes = 1_000_000
    assert "the limit is 1000000" in machine("LREM", "list", 0, "a" * 500)
    assert machine("LLEN list") == 4002
    assert machine("LREM", "list", 200, "a" * 500) == 200
    assert machine("LREM list 0 c") == 2


def test_push_and_pop_at_node_boundary_leave_no_changed_records(machine):
    machine("RPUSH", "list", *range(MAX_TREE_NODE_WIDTH))
    machine.write_checkpoint()
    for _ in range(10):
        machine("RPUSH list x")
        assert machine("RPOP list") == "x"
    assert not [key for key in machine.state.records.changes if key.startswith(VALUE_DATA)]


def test_cost_does_not_follow_size(machine):
    fill_collections(machine, 20_000)
    commands = [
        *("LPUSH list x", "RPOP list", "LINDEX list 9999", "LREM list -1 19998"),
        *("LTRIM list 5000 15000", "DEL list"),
        *("ZADD zset 5.5 x", "ZRANK zset 9999", "ZCOUNT zset 10 19000", "ZPOPMIN zset"),
        *("ZRANGE zset 0 inf BYSCORE LIMIT 15000 1", "ZREMRANGEBYRANK zset 3 -1", "DEL zset"),
    ]
    for command in commands:
        machine.advance_time(1)  # Timers would otherwise count towards the next command.
        initial_units = machine.state.preemption.work_units
        assert machine(command)
        assert machine.state.preemption.work_units - initial_units < 300, command


def test_range_removal_loads_only_its_ends(machine):
    fill_collections(machine, 10_000)
    initial_units = machine.state.preemption.work_units
    assert machine("ZREMRANGEBYSCORE zset 2000 7999") == 6000
    assert machine.state.preemption.work_units - initial_units < 1500
    assert machine("ZSCORE zset 5000") is None
    assert machine("ZRANGE zset 1999 2000") == ["1999", "8000"]


def test_zrandmember_samples_distinct_members_or_repeats_them(machine):
    fill_collections(machine, 10)
    assert sorted(machine("ZRANDMEMBER zset 11")) == list("0123456789")
    samples = [machine("ZRANDMEMBER zset 5") for _ in range(200)]
    assert {len(set(sample)) for sample in samples} == {5}
    assert min(Counter(member for sample in samples for member in sample).values()) > 60
    assert set(machine("ZRANDMEMBER zset -500")) == set("0123456789")
    assert "request fewer" in machine("ZRANDMEMBER zset -10000000000")


@pytest.mark.parametrize(
    "text",
    [
        *("0.1", "1.5e-7", "1.2345e-6", "0.00001", "0.000123", "1234567.125", "-12345.5"),
        *("4611686018427387904", "9e+18", "1e+21", "-inf", "12345678901234567000", "5e-324"),
        *("10000.5", "1700000000.123456", "1.7000000001234567e+9", "4503599627370495.5"),
    ],
)
def test_double_is_formatted_in_notation_of_redis(text):
    assert format_double(float(text)) == text.encode()


@pytest.mark.parametrize("count", [1, 4, 5, 300])
@pytest.mark.parametrize("prefixes", [[""], ["", "p" * 150, "p" * 300]], ids=["short", "long"])
def test_stored_union_is_a_valid_tree(replicas, prefixes, count):
    rng = random.Random(SEED)
    scores = {rng.choice(prefixes) + str(number): rng.randrange(3) for number in range(count)}
    for member, score in scores.items():
        replicas("ZADD", "source", score, member)
    assert replicas("ZUNIONSTORE k 1 source") == count
    replicas("DEL source")
    order = sorted(scores, key=lambda name: (scores[name], name))
    assert replicas("ZRANGE k 0 -1") == order
    assert [replicas("ZRANK", "k", member) for member in order] == list(range(count))
