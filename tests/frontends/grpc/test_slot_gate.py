"""A request for a slot that is about to arrive is held, and no other request is."""

import asyncio
from types import SimpleNamespace

from tidelog_node.frontends.grpc import slot_gate
from tidelog_node.frontends.grpc.operations import parse_command
from tidelog_node.keyspace.slots import INCOMING, SERVED, SlotTable, get_slot


def create_gate():
    """Return a gate at which the slot of "a" is incoming, and a function that sets its state."""

    def set_state(state):
        states = bytearray(slots.states)
        states[get_slot(b"a")] = state
        slots.states = bytes(states)
        listeners[0]([])

    slots, listeners = SlotTable(), []
    slots.is_sharded = True
    events = SimpleNamespace(add_listener=lambda topic, listener: listeners.append(listener))
    gate = slot_gate.SlotGate(SimpleNamespace(shards=SimpleNamespace(slots=slots), events=events))
    set_state(INCOMING)
    return gate, set_state


def admit_read(gate, key):
    return gate.admit_request(parse_command(0, [b"XLEN", key]), 0)


def test_request_is_held_until_its_slot_is_served(monkeypatch):
    async def check_hold():
        gate, set_state = create_gate()
        held_request = asyncio.create_task(admit_read(gate, b"a"))
        await admit_read(gate, b"b")
        for state in (INCOMING, SERVED):
            await asyncio.sleep(0.01)
            assert not held_request.done()
            set_state(state)
        await held_request

    monkeypatch.setattr(slot_gate, "_MAX_HOLD_SECONDS", 600)
    asyncio.run(asyncio.wait_for(check_hold(), 30))


def test_hold_ends_if_the_slot_does_not_arrive(monkeypatch):
    monkeypatch.setattr(slot_gate, "_MAX_HOLD_SECONDS", 0.01)
    gate, _ = create_gate()
    assert asyncio.run(asyncio.wait_for(admit_read(gate, b"a"), 30)) is None
