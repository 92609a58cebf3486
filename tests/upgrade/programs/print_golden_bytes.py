"""Runs in the released build: prints golden_bytes.json, a sample of each serialized format.

Its imports and its JSON keys must keep the released build's names. Every field of a sample has a
distinct value that is not its default, so that a dropped or swapped field changes the bytes.
"""

import hashlib
import json

import msgspec
import redis.lock
from librt.strings import BytesWriter

from tests.support.machine import words
from tidelog_node.cluster.folder import Identity
from tidelog_node.cluster.ledger import Ledger
from tidelog_node.cluster.members.roster import Roster, Seat
from tidelog_node.cluster.peering import frames, messages, wire
from tidelog_node.cluster.peering.handshake import Handshake
from tidelog_node.raft import messages as raft_messages
from tidelog_node.raft import wire as raft_wire
from tidelog_node.raft.entries import COMMAND, MEMBERSHIP, Base, Entry
from tidelog_node.raft.membership import Membership
from tidelog_node.streams import table
from tidelog_node.streams.codec import encode_request
from tidelog_node.streams.commands import once, pubsub
from tidelog_node.streams.commands.append import AppendRun
from tidelog_node.streams.commands.transaction import transaction

INITIAL_CONFIG = Roster({1: Seat("a:1", 101), 2: Seat("b:2", 102)}, 3, True)
CONFIG = Roster({1: Seat("a:1", 101), 2: Seat("b:2", 102), 3: Seat("c:3", 103)}, 4, True)
MEMBERS = Membership.of([101, 102], [103], CONFIG.encode())
WRITE_COMMANDS = """
XADD s NOMKSTREAM ACKED MAXLEN ~ 5 LIMIT 9 1-1 f v
XADD s IDMP producer request * f v
XADD s IDMPAUTO producer * f v
XTRIM s MINID = 5 DELREF
XDEL s 1-1 1-2
XSETID s 9-9 ENTRIESADDED 4 MAXDELETEDID 1-1
XCFGSET s IDMP-DURATION 5 IDMP-MAXSIZE 6
XIDMPRECORD s producer request 1-1
XGROUP CREATE s g $ MKSTREAM ENTRIESREAD 3
XGROUP SETID s g 0
XGROUP DESTROY s g
XGROUP CREATECONSUMER s g c
XGROUP DELCONSUMER s g c
XREADGROUP GROUP g c COUNT 2 BLOCK 5 CLAIM 7 NOACK STREAMS s t > >
XACK s g 1-1
XNACK s g FATAL IDS 2 1-1 1-1 RETRYCOUNT 2 FORCE
XACKDEL s g ACKED IDS 1 1-1
XDELEX s DELREF IDS 1 1-1
XCLAIM s g c 0 1-1 IDLE 5 RETRYCOUNT 2 FORCE JUSTID LASTID 2-2
XAUTOCLAIM s g c 0 0 COUNT 5 JUSTID
XPOLICY SET s* MAXAGE 1 MAXLEN 2 MAXBYTES 3 ACKED
XPOLICY SET s* GROUP * REDELIVER 1 BACKOFF 1.5 9 MAXDELIVERIES 3 DEADLETTER d CONSUMERTTL 4
XPOLICY DEL s* GROUP *
XREDRIVE d s g START 1 END 2 COUNT 3
XSCHEDULE s DELAY 5 f v
XUNSCHEDULE s 1-1
DEL a b
UNLINK a
RENAME a b
FLUSHDB ASYNC
FLUSHALL
EXPIRE a 1 NX
PEXPIRE a 1 GT
EXPIREAT a 1
PEXPIREAT a 1
PERSIST a
SET a b NX GET PX 5
SETEX a 1 b
SETNX a b
INCR a
INCRBY a 2
GETDEL a
XIMPORT MARK s source:6379/0
XIMPORT COUNTERS s 9-9 4 1-1
XIMPORT PENDING s g 1-1 c 5 2
XIMPORT CONSUMERS s g c 5 6
PUBLISH channel message
ACL SETUSER app on >secret ~s* &news +@stream -xadd +digest
ACL DELUSER app
""".strip().splitlines()


def encode_to_bytes(encoder, value):
    writer = BytesWriter()
    encoder(value, writer)
    return writer.getvalue()


def encode_applied_state():
    state = Ledger(Base(11, 12, 13, MEMBERS))
    state.no_space, state.digest_nonce, state.proposers = True, 14, {101: (15, 16)}
    return state.encode()


def encode_peer_messages():
    digest = messages.Digest(11, 12, "abc")
    peer_status = messages.Hello(
        *(1, 101, 5, [1, 2], {"resp": "a:6379"}, INITIAL_CONFIG, INITIAL_CONFIG.cluster_id()),
        *(CONFIG, 6, 7, 8, True, True, digest),
    )
    samples = [
        peer_status,
        messages.Reseat(CONFIG),
        messages.Handover(1, 102),
        messages.DigestRequest(1),
        messages.SnapshotOffer(1, 2, encode_applied_state(), 3, True),
        messages.SnapshotPull(1, 2),
        messages.SnapshotChunk(1, 2, b"data"),
        messages.SnapshotEnd(1, True),
    ]
    assert {type(sample) for sample in samples} == set(messages.Message.__args__)
    return {type(sample).__name__: messages.encode_message(sample) for sample in samples}


def encode_raft_messages():
    entries = [Entry(5, 7, 8, COMMAND, b"data"), Entry(6, 9, 10, MEMBERSHIP, b"members")]
    samples = {
        "append": raft_messages.Append(1, 2, 3, 4, 5, 6, entries),
        "accepted": raft_messages.Accepted(1, 2, 3, 4, 5),
        "rejected": raft_messages.Rejected(1, 2, 3, 4, 5, 6),
        "heartbeat": raft_messages.Heartbeat(1, 2, 3, 4, 5, 6),
        "heartbeat_reply": raft_messages.HeartbeatReply(1, 2, 3, 4),
        "pre_vote_request": raft_messages.VoteRequest(1, 2, 3, raft_messages.POLL, 5, 6),
        "vote_request": raft_messages.VoteRequest(1, 2, 3, raft_messages.ELECTION, 5, 6),
        "transfer_vote_request": raft_messages.VoteRequest(1, 2, 3, raft_messages.HANDOVER, 5, 6),
        "vote_reply": raft_messages.VoteReply(1, 2, 3, False, True),
        "timeout_now": raft_messages.TakeOver(1, 2, 3),
    }
    return {
        name: encode_to_bytes(raft_wire.encode_message, value) for name, value in samples.items()
    }


def encode_frames():
    return {
        "proposal": frames.pack(frames.PROPOSAL, [1, 2, 3]),
        "barrier_request": frames.pack(frames.BARRIER_REQUEST, [1, 2]),
        "barrier_reply": frames.pack(frames.BARRIER_REPLY, [1, 2, 3, 4]),
        "space": frames.pack(frames.SPACE, [1]),
        "digest": frames.pack(frames.DIGEST, [1]),
    }


def encode_transport():
    dialer, listener = Handshake("secret", True), Handshake("secret", False)
    dialer.opening = dialer.opening[:-32] + b"d" * 32
    listener.opening = listener.opening[:-32] + b"l" * 32
    dialer_proof = dialer.feed(listener.opening)
    first_fragment, last_fragment = wire.cut_pieces(bytes(wire.PIECE_BYTES + 1))
    return {
        "dialer_handshake": dialer.opening + dialer_proof,
        "listener_handshake": listener.opening + listener.feed(dialer.opening + dialer_proof),
        "whole_piece": wire.whole_piece(b"frame"),
        "first_piece_header": first_fragment[: -wire.PIECE_BYTES],
        "last_piece": last_fragment,
    }


def encode_requests():
    commands = {line: table.parse(3, words(line)) for line in WRITE_COMMANDS}
    append_batch = AppendRun(3, words("MAXLEN ~ 5"))
    for key in (b"s", b"s", b"t"):
        append_batch.add(key, b"*2\r\n$1\r\nf\r\n$1\r\nv\r\n")
    steps = [commands["DEL a b"], append_batch]
    # A lock script is logged by its SHA-1 or by its text, whichever the client sent.
    script = redis.lock.Lock.LUA_RELEASE_SCRIPT.encode()
    script_sha = hashlib.sha1(script).hexdigest()
    open_spec = once.open_session().spec
    other_requests = {
        "append_batch": append_batch,
        "transaction": transaction(3, steps, [(4, b"watched", 5)]),
        "eval": table.parse(3, words("EVAL", script, 1, "lock", "token")),
        "evalsha": table.parse(3, words("EVALSHA", script_sha, 1, "lock", "token")),
        "opensession": once.OpenSession(open_spec, 0, [b"opensession", b"r" * 8]),
        "closesession": once.close_session(b"s" * 16),
        "once": once.once(3, b"s" * 16, 5, 4, steps),
        "subscriptions": pubsub.set_counts(1, [(pubsub.CHANNEL, b"news", 2)], True),
    }
    covered_names = {request.spec.name for request in (commands | other_requests).values()}
    assert covered_names == {spec.name for spec in table.SPECS if spec.writes}
    return [
        {name: encode_to_bytes(encode_request, request) for name, request in requests.items()}
        for requests in (commands, other_requests)
    ]


def main():
    commands, other_requests = encode_requests()
    samples = {
        "peer_messages": encode_peer_messages(),
        "raft_messages": encode_raft_messages(),
        "frames": encode_frames(),
        "transport": encode_transport(),
        "commands": commands,
        "other_requests": other_requests,
        "records": {
            "membership": MEMBERS.encode(),
            "cluster_config": CONFIG.encode(),
            "cluster_id": bytes.fromhex(CONFIG.cluster_id()),
            "ledger": encode_applied_state(),
            "identity": msgspec.msgpack.encode(Identity(101, 1, 5, INITIAL_CONFIG, True, True)),
        },
    }
    print(json.dumps(samples, indent=1, default=bytes.hex))


if __name__ == "__main__":
    main()
