"""Passes the effects of scripts from the leader, which usually runs them first, to followers.

The effects precede the message that reports the entry as committed. No follower waits for them,
so they may be dropped at any point.
"""

from collections import deque
from typing import Final, final

from tidelog_node.cluster.frames import PROPOSAL, SCRIPT_EFFECTS, encode_frame, read_frame_field
from tidelog_node.cluster.peers import PeerTable
from tidelog_node.limits import MIB
from tidelog_node.raft.entries import Entry
from tidelog_node.state_machine.interface import StateMachine

_HEADER_BYTES: Final = 17
# Larger effects could delay the log on a slow link.
_MAX_SENT_BYTES: Final = MIB
_MAX_RECEIVED_BYTES: Final = 8 * MIB
_ITEM_OVERHEAD_BYTES: Final = 128


@final
class EffectRelay:
    """Call `begin_entry` and `end_entry` around the application of each committed entry."""

    def __init__(self, peers: PeerTable) -> None:
        self._peers = peers
        # Indexes of committed entries in ascending order, each with its effects.
        self._received: deque[tuple[int, bytes]] = deque()
        self._received_bytes = 0
        self._last_received_index = 0
        self._has_last_entry_effects = False

    def receive_effects(self, frame: bytes) -> int:
        """Keep the effects at the start of `frame`, and return the offset after them."""
        offset = 0
        while offset < len(frame) and frame[offset] == SCRIPT_EFFECTS:
            start = offset + _HEADER_BYTES
            header = frame[offset:start]
            index, offset = read_frame_field(header, 0), start + read_frame_field(header, 1)
            if index > self._last_received_index and self._received_bytes < _MAX_RECEIVED_BYTES:
                self._last_received_index = index
                self._received.append((index, frame[start:offset]))
                self._received_bytes += _ITEM_OVERHEAD_BYTES + offset - start
        return offset

    def begin_entry(self, machine: StateMachine, entry: Entry, is_leader: bool) -> None:
        entry_effects = b""
        while self._received_bytes and self._received[0][0] <= entry.index:
            index, effects = self._received.popleft()
            self._received_bytes -= _ITEM_OVERHEAD_BYTES + len(effects)
            if index == entry.index:
                entry_effects = effects
        should_record = is_leader and len(self._peers.by_replica_id) > 0
        if should_record and self._has_last_entry_effects:
            # If this entry is suspended, a report of its commit would overtake its effects.
            self._peers.delay_commit(entry.index)
        machine.begin_script_effects(entry.index, entry_effects, should_record)

    def end_entry(self, machine: StateMachine, entry: Entry) -> None:
        effects = machine.end_script_effects()
        self._peers.end_commit_delay()
        self._has_last_entry_effects = 0 < len(effects) <= _MAX_SENT_BYTES
        if self._has_last_entry_effects:
            assert entry.data[0] == PROPOSAL
            frame = encode_frame(SCRIPT_EFFECTS, [entry.index, len(effects)]) + effects
            # The proposing node runs the scripts in any case, as it needs their replies.
            self._peers.queue_prefix(frame, excluded_id=read_frame_field(entry.data, 0))
