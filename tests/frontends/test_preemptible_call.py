"""Parsing and encoding of large requests, which must not block the event loop."""

import asyncio
from functools import partial

import pytest

from tidelog_node.frontends import preemptible_call
from tidelog_node.frontends.preemptible_call import call_preemptibly
from tidelog_node.protocol.replies import CommandError
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.state_machine.transaction import build_transaction

LARGE_SET_ARGS = [b"SET", b"a", b"v", *[b"NX"] * 10_000]


@pytest.fixture(autouse=True)
def suspend_at_every_check(monkeypatch):
    monkeypatch.setattr(preemptible_call, "_SLICE_SECONDS", 0)


async def count_loop_iterations(function):
    task = asyncio.create_task(call_preemptibly(function))
    iteration_count = 0
    while not task.done():
        await asyncio.sleep(0)
        iteration_count += 1
    return task.result(), iteration_count


def test_parse_request_yields_to_event_loop():
    function = partial(parse_request, 0, LARGE_SET_ARGS)
    request, iteration_count = asyncio.run(count_loop_iterations(function))
    assert request.args == LARGE_SET_ARGS
    assert iteration_count > 10


def test_build_transaction_yields_to_event_loop():
    steps = [parse_request(0, [b"INCR", b"a"])] * 10_000
    function = partial(build_transaction, 0, steps, None)
    request, iteration_count = asyncio.run(count_loop_iterations(function))
    assert request.args == build_transaction(0, steps).args
    assert iteration_count > 10


def test_call_preemptibly_propagates_error():
    with pytest.raises(CommandError, match="syntax error"):
        asyncio.run(call_preemptibly(partial(parse_request, 0, [*LARGE_SET_ARGS, b"XX"])))


def test_call_preemptibly_unwinds_function_when_cancelled():
    events = []

    def loop_forever(preemption):
        try:
            while True:
                preemption.add_work()
        finally:
            events.append("unwound")

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(call_preemptibly(loop_forever), 0.01))
    assert events == ["unwound"]
