"""Sorting that can be suspended, for lists whose length a client chooses."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Final, TypeVar

from tidelog_node.preemption import Preemption

_Item = TypeVar("_Item", int, bytes)

_RUN_LENGTH: Final = 16384
_MIN_MERGE_STEP: Final = 128


def iterate_sorted(items: list[_Item], preemption: Preemption) -> Iterable[_Item]:
    """Return `items` in ascending order. The caller must report the work of iterating."""
    if len(items) <= _RUN_LENGTH:
        return sorted(items)
    return chain.from_iterable(_iterate_sorted_chunks(items, preemption))


def sort_names(names: list[bytes], preemption: Preemption) -> list[bytes]:
    """Return `names` in ascending order, and report all of the work to `preemption`."""
    if len(names) <= _RUN_LENGTH:
        preemption.add_work(len(names))
        return sorted(names)
    sorted_names: list[bytes] = []
    for chunk in _iterate_sorted_chunks(names, preemption):
        sorted_names.extend(chunk)
    return sorted_names


def _iterate_sorted_chunks(items: list[Any], preemption: Preemption) -> Iterator[list[Any]]:
    """Sort runs, and merge their leading items with `list.sort`, which is faster than a heap."""
    # Each run, and the index of its first item that is in no chunk yet.
    runs: list[tuple[list[Any], int]] = []
    for start in range(0, len(items), _RUN_LENGTH):
        preemption.add_work(_RUN_LENGTH)
        runs.append((sorted(items[start : start + _RUN_LENGTH]), 0))
    while runs:
        # No run has a smaller item than `pivot` beyond its next `step` items.
        step = max(_RUN_LENGTH // len(runs), _MIN_MERGE_STEP)
        pivot = min([run[min(start + step, len(run)) - 1] for run, start in runs])
        chunk: list[Any] = []
        remaining_runs: list[tuple[list[Any], int]] = []
        for run, start in runs:
            stop = start
            if run[start] <= pivot:
                stop = bisect_right(run, pivot, start, min(start + step, len(run)))
                chunk.extend(run[start:stop])
            if stop < len(run):
                remaining_runs.append((run, stop))
        preemption.add_work(len(runs) + len(chunk))
        runs = remaining_runs
        chunk.sort()
        yield chunk
