"""Runs many coroutines cooperatively and batches their requests, so that they share round trips.

Each coroutine handles one key, and awaits only `submit_request`. There is no event loop.
"""

import types
from collections.abc import Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

_Request = TypeVar("_Request")
_Response = TypeVar("_Response")
_Result = TypeVar("_Result")
_Item = TypeVar("_Item")


@types.coroutine
def submit_request(
    handler: Callable[[list[_Request]], Sequence[_Response]], request: _Request
) -> Generator[Any, _Response, _Response]:
    """Suspend until `handler` has processed `request`, and return the response.

    `handler` is called once with all its pending requests, and returns their responses in order.
    """
    return (yield handler, request)


def run_batched(jobs: Sequence[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Run `jobs` and return their results. An exception in a job or a handler aborts all jobs."""
    results: dict[int, _Result] = {}
    # For each handler, oldest first: the pending requests by job index.
    pending_requests: dict[Callable[[list[Any]], Sequence[Any]], dict[int, Any]] = {}

    def resume_job(index: int, response: object) -> None:
        try:
            handler, request = jobs[index].send(response)
        except StopIteration as stop:
            results[index] = stop.value
        else:
            pending_requests.setdefault(handler, {})[index] = request

    try:
        for index in range(len(jobs)):
            resume_job(index, None)
        while pending_requests:
            handler = next(iter(pending_requests))
            requests = pending_requests.pop(handler)
            for index, response in zip(requests, handler(list(requests.values())), strict=True):
                resume_job(index, response)
    finally:
        for job in jobs:
            job.close()
    return [results[index] for index in range(len(jobs))]


def split_by_weight(
    items: Iterable[_Item], get_weight: Callable[[_Item], int], max_weight: int
) -> Iterator[list[_Item]]:
    """Split `items` into batches of at most `max_weight`. A heavier item gets its own batch."""
    batch: list[_Item] = []
    total_weight = 0
    for item in items:
        weight = get_weight(item)
        if batch and total_weight + weight > max_weight:
            yield batch
            batch, total_weight = [], 0
        batch.append(item)
        total_weight += weight
    if batch:
        yield batch
