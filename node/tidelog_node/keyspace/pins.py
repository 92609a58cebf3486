"""Tracks the stored records and the memory that unsent replies still need."""

import weakref
from typing import Final

from tidelog_node.limits import MIB

# A pin expires once checkpoints have written this much while it kept them from freeing space.
PIN_BUDGET_BYTES: Final = 1024 * MIB


class Pin:
    """Keeps the records from `start` up to `stop` from being freed while `holder` is alive."""

    def __init__(self, start: bytes, stop: bytes, holder: set[None]) -> None:
        self.start = start
        self.stop = stop
        self.is_expired = False
        self.charged_bytes = 0
        # Instances of compiled classes cannot be weakly referenced, but a set that one owns can.
        self._holder = weakref.ref(holder)

    def is_active(self) -> bool:
        return not self.is_expired and self._holder() is not None

    def charge(self, written_bytes: int) -> None:
        self.charged_bytes += written_bytes
        if self.charged_bytes > PIN_BUDGET_BYTES:
            self.is_expired = True


class PinRegistry:
    """The pins of one node, by the record prefix that they cover."""

    def __init__(self) -> None:
        self._pins_by_prefix: dict[bytes, list[Pin]] = {}
        self._pin_count = 0
        self._pin_count_after_pruning = 0
        # The bytes that unsent replies loaded when their commands ran.
        self.loaded_bytes = 0
        self._leases: dict[int, tuple[weakref.ref[set[None]], int]] = {}

    def create_lease(self, size_bytes: int) -> set[None]:
        """Count `size_bytes` in `loaded_bytes` for as long as the returned object is alive."""
        lease: set[None] = set()
        reference = weakref.ref(lease, self._end_lease)
        self._leases[id(reference)] = (reference, size_bytes)
        self.loaded_bytes += size_bytes
        return lease

    def _end_lease(self, reference: "weakref.ref[set[None]]") -> None:
        self.loaded_bytes -= self._leases.pop(id(reference))[1]

    def add(self, prefix: bytes, pin: Pin) -> None:
        self._pins_by_prefix.setdefault(prefix, []).append(pin)
        self._pin_count += 1
        # Pruning whenever the count has doubled takes amortized constant time.
        if self._pin_count > 2 * self._pin_count_after_pruning:
            self.get_active_pins()

    def get_active_pins(self) -> list[Pin]:
        """Return the active pins, and prune the others."""
        active_pins: list[Pin] = []
        pins_by_prefix: dict[bytes, list[Pin]] = {}
        for prefix, pins in self._pins_by_prefix.items():
            pins = [pin for pin in pins if pin.is_active()]
            if pins:
                pins_by_prefix[prefix] = pins
                active_pins += pins
        self._pins_by_prefix = pins_by_prefix
        self._pin_count = self._pin_count_after_pruning = len(active_pins)
        return active_pins

    def is_pinned(self, prefix: bytes) -> bool:
        """Return whether `prefix` has an active pin, in amortized constant time."""
        pins = self._pins_by_prefix.get(prefix)
        while pins and not pins[-1].is_active():
            pins.pop()
        return bool(pins)

    def expire_all(self, prefix: bytes) -> None:
        """Expire the pins of `prefix`, whose record keys are about to be reused."""
        for pin in self._pins_by_prefix.pop(prefix, []):
            pin.is_expired = True
