"""Stall scenarios for commands on whole lists and sorted sets."""

from tests.bench.stalls import Scenario

ELEMENT_COUNT = 1_000_000
_BATCH_SIZE = 5000


def fill_list(client):
    for _ in range(ELEMENT_COUNT // _BATCH_SIZE):
        client.rpush("list", *["a", "b"] * (_BATCH_SIZE // 2))


def fill_sorted_set(client):
    for start in range(0, ELEMENT_COUNT, _BATCH_SIZE):
        client.zadd("zset", {f"member:{n}": n for n in range(start, start + _BATCH_SIZE)})


def read_list(client):
    assert len(client.lrange("list", 0, -1)) == ELEMENT_COUNT


def pop_list(client):
    assert len(client.lpop("list", ELEMENT_COUNT - 1)) == ELEMENT_COUNT - 1


def remove_scattered_elements(client):
    assert client.lrem("list", 0, "a") == ELEMENT_COUNT // 2


def read_union(client):
    assert len(client.zunion(["zset", "missing"], withscores=True)) == ELEMENT_COUNT


def store_union(client):
    assert client.zunionstore("copy", ["zset", "missing"]) == ELEMENT_COUNT


def remove_score_range(client):
    assert client.zremrangebyscore("zset", 1, ELEMENT_COUNT // 2) == ELEMENT_COUNT // 2


SCENARIOS = [
    Scenario("lrange", fill_list, read_list),
    Scenario("lpop-count", fill_list, pop_list),
    Scenario("lrem", fill_list, remove_scattered_elements),
    Scenario("zunion", fill_sorted_set, read_union),
    Scenario("zunionstore", fill_sorted_set, store_union),
    Scenario("zremrangebyscore", fill_sorted_set, remove_score_range),
]
