"""The effects of scripts reach a follower with its next Raft message, in bounded memory."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tidelog_node.cluster.frames import PROPOSAL, encode_frame
from tidelog_node.cluster.peers import Peer, PeerTable
from tidelog_node.limits import MIB
from tidelog_node.raft.codec import decode_message
from tidelog_node.raft.messages import AppendEntries, Heartbeat
from tidelog_node.replication.effect_relay import EffectRelay

LEADER_ID, FOLLOWER_ID = 1, 2
APPEND = AppendEntries(LEADER_ID, FOLLOWER_ID, 1, 9, 1, 9, [])
HEARTBEAT = Heartbeat(LEADER_ID, FOLLOWER_ID, 1, 9, 9, 0)


@pytest.fixture
def link():
    return Mock(**{"is_send_buffer_full.return_value": False})


@pytest.fixture
def peers(link):
    peers, peer = PeerTable(LEADER_ID, set()), Peer(link)
    peer.replica_id, peer.is_in_cluster = FOLLOWER_ID, True
    peers.by_replica_id[FOLLOWER_ID] = peer
    return peers


def record_effects(peers, index, effects, proposer_id=LEADER_ID):
    entry = SimpleNamespace(index=index, data=encode_frame(PROPOSAL, [proposer_id, 1, 1]))
    EffectRelay(peers).end_entry(Mock(**{"end_script_effects.return_value": effects}), entry)


def take_frames(peers, link, message):
    link.send.reset_mock()
    peers.send_raft_message(message)
    return [call.args[0] for call in link.send.call_args_list]


def take_effects(relay, index):
    machine = Mock()
    relay.begin_entry(machine, SimpleNamespace(index=index), False)
    return machine.begin_script_effects.call_args.args[1]


@pytest.mark.parametrize(("message", "frame_count"), [(APPEND, 1), (HEARTBEAT, 2)])
def test_each_entry_gets_only_its_own_effects(peers, link, message, frame_count):
    for index in (3, 4, 6):
        record_effects(peers, index, b"effects of %d" % index)
    frames = take_frames(peers, link, message)
    assert len(frames) == frame_count
    data, relay = b"".join(frames), EffectRelay(peers)
    offset = relay.receive_effects(data)
    assert type(decode_message(data, offset, LEADER_ID, FOLLOWER_ID)) is type(message)
    actual = [take_effects(relay, index) for index in (4, 5, 6, 7)]
    assert actual == [b"effects of 4", b"", b"effects of 6", b""]
    assert take_frames(peers, link, message) == [data[offset:]]


def test_effects_are_not_sent_to_the_proposer_or_if_large_or_on_a_full_link(peers, link):
    expected = take_frames(peers, link, APPEND)
    record_effects(peers, 1, b"effects", proposer_id=FOLLOWER_ID)
    record_effects(peers, 2, bytes(MIB + 1))
    link.is_send_buffer_full.return_value = True
    record_effects(peers, 3, b"effects")
    assert take_frames(peers, link, APPEND) == expected


def test_unsent_and_unapplied_effects_are_bounded(peers, link):
    relay, indexes = EffectRelay(peers), range(1, 101)
    for index in indexes:
        record_effects(peers, index, bytes(MIB // 2))
        if index % 10 == 0:
            [frame] = take_frames(peers, link, APPEND)
            assert len(frame) < 2 * MIB
            relay.receive_effects(frame)
    assert 0 < sum(len(take_effects(relay, index)) for index in indexes) < 9 * MIB


def test_commit_of_an_unfinished_entry_is_delayed_briefly_and_only_if_no_client_waits(link):
    deferred_follower_ids = {FOLLOWER_ID}
    peers, peer = PeerTable(LEADER_ID, deferred_follower_ids), Peer(link)
    peer.replica_id, peer.is_in_cluster = FOLLOWER_ID, True
    peers.by_replica_id[FOLLOWER_ID] = peer

    def get_reported_commit_index():
        frames = take_frames(peers, link, Heartbeat(LEADER_ID, FOLLOWER_ID, 1, 9, 9, 0))
        return decode_message(frames[-1], 0, LEADER_ID, FOLLOWER_ID).commit_index

    relay, machine = EffectRelay(peers), Mock(**{"end_script_effects.return_value": b"effects"})
    proposal = encode_frame(PROPOSAL, [LEADER_ID, 1, 1])
    relay.end_entry(machine, SimpleNamespace(index=6, data=proposal))
    relay.begin_entry(machine, SimpleNamespace(index=7), True)
    assert get_reported_commit_index() == 6
    relay.end_entry(machine, SimpleNamespace(index=7, data=proposal))
    assert get_reported_commit_index() == 9
    relay.begin_entry(machine, SimpleNamespace(index=8), True)
    deferred_follower_ids.clear()
    assert get_reported_commit_index() == 9
    deferred_follower_ids.add(FOLLOWER_ID)
    assert get_reported_commit_index() == 7
    for _ in range(4):
        peers.tick()
    assert get_reported_commit_index() == 9
