"""Redis Cluster's hash slots, and the state of each slot in this shard."""

from binascii import crc_hqx
from functools import cache
from typing import Final, TypeAlias, final

from mypy_extensions import i64

from tidelog_node.preemption import Preemption
from tidelog_node.protocol.replies import CommandError

SLOT_COUNT: Final = 16384
SLOT_BYTES: Final = 2

# Sorted, disjoint (start, stop) pairs. `stop` is exclusive.
SlotRanges: TypeAlias = list[tuple[int, int]]

# The states of a slot. The keys of a slot that is not SERVED are invisible, and never change.
FOREIGN: Final = 0
SERVED: Final = 1
# Its keys are being copied to this shard.
IMPORTING: Final = 2
# The copy is nearly complete, so a front end holds the slot's commands instead of redirecting them.
INCOMING: Final = 3
# This shard has stopped serving it, and does not yet know whether the target has adopted it.
RELEASED: Final = 4
# Its keys are being deleted from this shard.
PURGING: Final = 5

CROSS_SLOT: Final = b"CROSSSLOT Keys in request don't hash to the same slot"
MOVED_PREFIX: Final = b"MOVED "


def find_hash_tag(key: bytes) -> bytes:
    """Return the text in the first pair of braces, or b"" if there is none."""
    start = key.find(b"{")
    stop = -1 if start < 0 else key.find(b"}", start)
    return b"" if stop < 0 else key[start + 1 : stop]


def get_slot(key: bytes) -> i64:
    return i64(crc_hqx(find_hash_tag(key) or key, 0)) & (SLOT_COUNT - 1)


def append_in_slot(key: bytes, suffix: bytes) -> bytes:
    """Return a name that is derived from `key`, ends with `suffix` and has the slot of `key`."""
    if find_hash_tag(key):
        return key + suffix
    if key and b"}" not in key:
        return b"{%b}%b" % (key, suffix)
    return b"{%d}%b%b" % (_compute_slot_tags()[get_slot(key)], key, suffix)


@cache
def _compute_slot_tags() -> dict[int, int]:
    """Return the lowest number that hashes to each slot, for a key that cannot be a hash tag."""
    tags: dict[int, int] = {}
    number = 0
    while len(tags) < SLOT_COUNT:
        tags.setdefault(get_slot(b"%d" % number), number)
        number += 1
    return tags


def pack_key_slot(key: bytes) -> bytes:
    """Return the prefix by which a record that stores only a hash of `key` moves with its slot."""
    return int(get_slot(key)).to_bytes(SLOT_BYTES, "big")


def get_common_slot(keys: list[bytes], preemption: Preemption | None = None) -> i64:
    """Return the slot of `keys`, or -1 if there are none. Raise CROSSSLOT if they have several."""
    slot: i64 = -1
    for key in keys:
        if preemption is not None:
            preemption.add_work(1 + len(key) // 256)
        key_slot = get_slot(key)
        if key_slot != slot and slot >= 0:
            raise CommandError(CROSS_SLOT)
        slot = key_slot
    return slot


def create_moved_error(slot: i64) -> CommandError:
    """The state machine's redirection. A front end adds the address, which is not replicated."""
    return CommandError(MOVED_PREFIX + b"%d" % slot)


def count_slots(slot_ranges: SlotRanges) -> int:
    return sum([stop - start for start, stop in slot_ranges])


def list_slots(slot_ranges: SlotRanges) -> list[int]:
    return [slot for start, stop in slot_ranges for slot in range(start, stop)]


def build_slot_ranges(sorted_slots: list[int]) -> SlotRanges:
    slot_ranges: SlotRanges = []
    for slot in sorted_slots:
        if slot_ranges and slot_ranges[-1][1] == slot:
            slot_ranges[-1] = (slot_ranges[-1][0], slot + 1)
        else:
            slot_ranges.append((slot, slot + 1))
    return slot_ranges


@final
class SlotTable:
    """The state of each slot. A cluster without shards serves them all."""

    def __init__(self) -> None:
        self.is_sharded = False
        self._states = bytes([SERVED]) * SLOT_COUNT
        # True while this shard stores keys that it does not serve. Such keys are inert.
        self.has_inert_slots = False

    @property
    def states(self) -> bytes:
        return self._states

    @states.setter
    def states(self, states: bytes) -> None:
        self._states = states
        self.has_inert_slots = states.count(SERVED) + states.count(FOREIGN) < SLOT_COUNT

    def is_key_inert(self, key: bytes) -> bool:
        """Return whether to hide the stored `key`, whose records may be incomplete."""
        return self.has_inert_slots and not self.serves_key(key)

    def serves_key(self, key: bytes) -> bool:
        return not self.is_sharded or self.states[get_slot(key)] == SERVED

    def find_key_error(self, db: int, key: bytes) -> CommandError | None:
        """Return the reply to a command on `key`, or None if this shard serves it."""
        if db:
            return CommandError(b"ERR a cluster with shards has only database 0")
        slot = get_slot(key)
        return None if self.states[slot] == SERVED else create_moved_error(slot)

    def check_keys(self, db: int, keys: list[bytes], preemption: Preemption | None = None) -> None:
        """Raise CROSSSLOT or MOVED unless `keys` are in one slot that this shard serves."""
        if len(keys) > 1:
            get_common_slot(keys, preemption)
        error = self.find_key_error(db, keys[0]) if keys else None
        if error is not None:
            raise error
