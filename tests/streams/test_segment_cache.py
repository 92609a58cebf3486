"""The segment cache borrows unused memory of the value cache only where that saves loads."""

import pytest

from tests.support.machine import LocalMachine
from tidelog_node.limits import MIB

ENTRY_BYTES = 128 * 1024
ENTRY_COUNT = 255
BASE_LIMIT_BYTES = 24 * MIB


@pytest.fixture
def machine(tmp_path, request):
    segment_bytes = getattr(request, "param", 3 * ENTRY_BYTES)
    with LocalMachine(tmp_path / "state", segment_bytes) as machine:
        for number in range(1, ENTRY_COUNT + 1):
            machine("XADD", "s", f"{number}-0", "f", bytes([number]) * ENTRY_BYTES)
        machine.reopen()
        yield machine


def scan_stream(machine):
    """Read each entry, and return the size of the cache afterwards."""
    for number in range(1, ENTRY_COUNT + 1):
        [[_, [_, value]]] = machine(f"XRANGE s {number} {number}")
        assert value == chr(number) * ENTRY_BYTES
    return machine.state.streams.segment_cache.cached_bytes


def test_cache_grows_only_when_segments_are_loaded_again(machine):
    assert scan_stream(machine) <= BASE_LIMIT_BYTES
    assert scan_stream(machine) > ENTRY_COUNT * ENTRY_BYTES


@pytest.mark.parametrize("machine", [ENTRY_BYTES // 2], indirect=True)
def test_cache_does_not_grow_for_segments_of_one_entry(machine):
    assert max(scan_stream(machine) for _ in range(2)) <= BASE_LIMIT_BYTES


def test_cache_borrows_at_most_half_of_value_cache(machine):
    machine.state.cache.max_bytes = 8 * MIB
    assert BASE_LIMIT_BYTES < max(scan_stream(machine) for _ in range(3)) <= 28 * MIB


def test_cache_returns_memory_that_values_need(machine):
    machine.state.cache.max_bytes = 20 * MIB
    scan_stream(machine)
    assert scan_stream(machine) > ENTRY_COUNT * ENTRY_BYTES
    for index in range(10_000):
        machine(f"XADD other:{index} * f v")
    assert machine.state.streams.segment_cache.cached_bytes <= BASE_LIMIT_BYTES
