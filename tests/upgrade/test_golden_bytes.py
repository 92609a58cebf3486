"""The current build decodes and reproduces the bytes that the released build sends and stores.

golden_bytes.json never changes. If a test fails after a rename, pin the serialized name with
`msgspec.Struct(tag=...)` or `msgspec.field(name=...)`.
"""

import json
from pathlib import Path

import msgspec
import pytest
from librt.strings import BytesWriter

from tests.support.machine import build_args
from tidelog_node.cluster import frames, messages
from tidelog_node.cluster.applied_state import decode_applied_state
from tidelog_node.cluster.config import ClusterConfig
from tidelog_node.cluster.data_directory import Identity
from tidelog_node.raft import codec as raft_codec
from tidelog_node.raft import messages as raft_messages
from tidelog_node.raft.entries import COMMAND, MEMBERSHIP, Entry
from tidelog_node.raft.membership import Membership
from tidelog_node.state_machine import command_table
from tidelog_node.state_machine.command_table import decode_requests
from tidelog_node.state_machine.log_codec import encode_request
from tidelog_node.transport import framing
from tidelog_node.transport.handshake import Handshake
from tidelog_node.versions import VERSION_1

GOLDEN_PATH = Path(__file__).with_name("golden_bytes.json")
GOLDEN = {
    section: {name: bytes.fromhex(text) for name, text in samples.items()}
    for section, samples in json.loads(GOLDEN_PATH.read_text()).items()
}

ENTRIES = [Entry(5, 7, 8, COMMAND, b"data"), Entry(6, 9, 10, MEMBERSHIP, b"members")]
RAFT_MESSAGES = {
    "append": raft_messages.AppendEntries(1, 2, 3, 4, 5, 6, ENTRIES),
    "accepted": raft_messages.AppendAccepted(1, 2, 3, 4, 5),
    "rejected": raft_messages.AppendRejected(1, 2, 3, 4, 5, 6),
    "heartbeat": raft_messages.Heartbeat(1, 2, 3, 4, 5, 6),
    "heartbeat_reply": raft_messages.HeartbeatResponse(1, 2, 3, 4),
    "pre_vote_request": raft_messages.VoteRequest(
        1, 2, 3, raft_messages.VotePurpose.PRE_VOTE, 5, 6
    ),
    "vote_request": raft_messages.VoteRequest(1, 2, 3, raft_messages.VotePurpose.ELECTION, 5, 6),
    "transfer_vote_request": raft_messages.VoteRequest(
        1, 2, 3, raft_messages.VotePurpose.TRANSFER, 5, 6
    ),
    "vote_reply": raft_messages.VoteResponse(1, 2, 3, False, True),
    "timeout_now": raft_messages.TimeoutNow(1, 2, 3),
}
FRAMES = {
    "proposal": (frames.PROPOSAL, [1, 2, 3]),
    "barrier_request": (frames.BARRIER_REQUEST, [1, 2]),
    "barrier_reply": (frames.BARRIER_REPLY, [1, 2, 3, 4]),
    "space": (frames.SPACE, [1]),
    "digest": (frames.DIGEST, [1]),
}


def encode_to_bytes(encoder, value):
    writer = BytesWriter()
    encoder(value, writer)
    return writer.getvalue()


def select_fields(actual, expected):
    """Return `actual` without the fields that `expected` lacks, which a released node ignores."""
    if not isinstance(actual, dict) or not isinstance(expected, dict):
        return actual
    return {key: select_fields(actual[key], expected[key]) for key in expected if key in actual}


def assert_fields_preserved(actual_data, expected_data):
    actual, expected = map(msgspec.msgpack.decode, (actual_data, expected_data))
    assert select_fields(actual, expected) == expected


def test_golden_bytes_come_from_released_build(released):
    with released.start_program("print_golden_bytes.py") as process:
        assert process.stdout.read().decode() == GOLDEN_PATH.read_text()


@pytest.mark.parametrize("name", GOLDEN["peer_messages"])
def test_peer_message_round_trips(name):
    expected = GOLDEN["peer_messages"][name]
    actual = messages.encode_message(messages.decode_message(expected))
    assert actual[0] == expected[0]
    assert_fields_preserved(actual[1:], expected[1:])


def test_peer_status_of_released_build_advertises_version_1():
    assert messages.decode_message(GOLDEN["peer_messages"]["Hello"]).max_version == VERSION_1


@pytest.mark.parametrize("name", GOLDEN["raft_messages"])
def test_raft_message_round_trips(name):
    expected = GOLDEN["raft_messages"][name]
    decoded = raft_codec.decode_message(expected, 0, 1, 2)
    assert type(decoded) is type(RAFT_MESSAGES[name])
    assert encode_to_bytes(raft_codec.encode_message, decoded) == expected
    assert encode_to_bytes(raft_codec.encode_message, RAFT_MESSAGES[name]) == expected


@pytest.mark.parametrize("name", GOLDEN["frames"])
def test_frame_round_trips(name):
    expected, (kind, fields) = GOLDEN["frames"][name], FRAMES[name]
    assert frames.encode_frame(kind, fields) == expected
    assert [frames.read_frame_field(expected, index) for index in range(len(fields))] == fields


def test_fragments_round_trip():
    samples, long_frame = GOLDEN["transport"], bytes(framing.FRAGMENT_BYTES + 1)
    fragments = [samples["first_piece_header"] + long_frame[:-1], samples["last_piece"]]
    assert list(map(b"".join, framing.split_frame(long_frame))) == fragments
    assert framing.encode_whole_frame(b"frame") == samples["whole_piece"]
    received = fragments[0] + samples["whole_piece"] + fragments[1]
    assert framing.FrameReader().feed(received) == [b"frame", long_frame]


@pytest.mark.parametrize(("role", "peer_role"), [("dialer", "listener"), ("listener", "dialer")])
def test_handshake_completes_with_released_peer(role, peer_role):
    handshake = Handshake("secret", role == "dialer")
    handshake.opening = handshake.opening[:-32] + role[0].encode() * 32
    proof = handshake.feed(GOLDEN["transport"][f"{peer_role}_handshake"])
    assert handshake.is_complete
    assert handshake.opening + proof == GOLDEN["transport"][f"{role}_handshake"]


@pytest.mark.parametrize("section", ["commands", "other_requests"])
def test_logged_requests_round_trip(section):
    for name, expected in GOLDEN[section].items():
        [request] = decode_requests(expected, 0)
        assert encode_to_bytes(encode_request, request) == expected, name


def test_commands_proposed_at_version_1_have_released_encoding():
    for line, expected in GOLDEN["commands"].items():
        request = command_table.parse_request(3, build_args(line))
        request.check_proposal(VERSION_1)
        assert encode_to_bytes(encode_request, request) == expected, line


def test_membership_round_trips():
    samples = GOLDEN["records"]
    membership = Membership.decode(samples["membership"])
    assert membership == Membership((101, 102), (103,), samples["cluster_config"])
    assert membership.encode() == samples["membership"]


def test_cluster_config_round_trips_without_new_fields():
    # A leader of the released build re-encodes it, and would drop a new field.
    config = ClusterConfig.decode(GOLDEN["records"]["cluster_config"])
    assert config.encode() == GOLDEN["records"]["cluster_config"]
    assert config.compute_cluster_id() == GOLDEN["records"]["cluster_id"].hex()


def test_applied_state_round_trips():
    expected = GOLDEN["records"]["ledger"]
    applied_state = decode_applied_state(expected)
    assert (applied_state.index, applied_state.term, applied_state.time_ms) == (11, 12, 13)
    assert_fields_preserved(applied_state.encode(), expected)


def test_identity_round_trips():
    expected = GOLDEN["records"]["identity"]
    identity = msgspec.msgpack.decode(expected, type=Identity)
    assert_fields_preserved(msgspec.msgpack.encode(identity), expected)
