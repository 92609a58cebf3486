"""The reply encoder's exact output, chunk sizes and memory accounting."""

import random

import pytest

from tests.support.resp_encoding import build_block, drain_encoder, encode_bulk
from tidelog_node.frontends.resp.encoder import Encoder
from tidelog_node.frontends.resp.lazy_encoding import CHUNK_BYTES
from tidelog_node.frontends.resp.memory_budget import SharedBuffers
from tidelog_node.frontends.resp.replies import PushReply, ReplySequence, VerbatimReply
from tidelog_node.limits import MIB
from tidelog_node.protocol.entry_body import encode_body
from tidelog_node.protocol.replies import (
    NULL_ARRAY,
    OK,
    AppendBatchReply,
    CommandError,
    Entries,
    EntriesByStream,
    EntryFields,
    IdRange,
    IdRows,
    Map,
    SetReply,
)

BODY = encode_body([b"f", b"v"])


def encode_reply(reply, resp3=False):
    encoder = Encoder(SharedBuffers())
    encoder.is_resp3 = resp3
    encoder.add_reply(reply)
    return b"".join(drain_encoder(encoder))


@pytest.mark.parametrize(
    ("reply", "resp2", "resp3"),
    [
        (None, b"$-1\r\n", b"_\r\n"),
        (NULL_ARRAY, b"*-1\r\n", b"_\r\n"),
        ([0, -1, 2**64, OK], b"*4\r\n:0\r\n:-1\r\n:18446744073709551616\r\n+OK\r\n", None),
        (CommandError(b"ERR a\r\n+OK"), b"-ERR a  +OK\r\n", None),
        (Map([1, 2]), b"*2\r\n:1\r\n:2\r\n", b"%1\r\n:1\r\n:2\r\n"),
        (SetReply([1]), b"*1\r\n:1\r\n", b"~1\r\n:1\r\n"),
        (PushReply([1]), b"*1\r\n:1\r\n", b">1\r\n:1\r\n"),
        (VerbatimReply(b"hi"), encode_bulk(b"hi"), b"=6\r\ntxt:hi\r\n"),
        (ReplySequence([EntryFields(BODY), b""]), BODY + encode_bulk(b""), None),
        (EntriesByStream([(b"", 1)]), b"*1\r\n*2\r\n$0\r\n\r\n:1\r\n", b"%1\r\n$0\r\n\r\n:1\r\n"),
        (
            AppendBatchReply([IdRange(5, 9, 2), 1]),
            encode_bulk(b"5-9") + encode_bulk(b"5-10") + b":1\r\n",
            None,
        ),
    ],
)
def test_encoder_encodes_each_reply_type(reply, resp2, resp3):
    assert encode_reply(reply) == resp2
    assert encode_reply(reply, resp3=True) == (resp3 or resp2)


def test_encoder_encodes_ids_of_every_length():
    parts = [0, 2**64 - 1, *(10**power + step for power in range(20) for step in (-1, 0))]
    for ms in parts:
        for seq in parts:
            assert encode_reply(IdRange(ms, seq, 1)) == encode_bulk(b"%d-%d" % (ms, seq))


@pytest.mark.parametrize(("resp3", "null"), [(False, b"*-1\r\n"), (True, b"_\r\n")])
def test_encoder_encodes_reversed_entries_with_deleted_entry(resp3, null):
    entries = Entries(2, True, [build_block([(1, 1, BODY), (2, 0, b"")])])
    expected = b"*2\r\n*2\r\n" + encode_bulk(b"2-0") + null + b"*2\r\n" + encode_bulk(b"1-1") + BODY
    assert encode_reply(entries, resp3) == expected


def test_encoder_defers_long_range_and_keeps_reply_order():
    body = encode_body([b"f", bytes(10_000)])
    encoder = Encoder(SharedBuffers())
    encoder.add_reply(
        [Entries(1000, False, [build_block([(n, 0, body)]) for n in range(1000)]), b"inner"]
    )
    encoder.is_write_paused = True
    encoder.add_reply(IdRange(1, 0, 100))
    encoder.add_reply(bytes(100_000))
    # The encoder references the bodies instead of copying them.
    assert encoder.get_private_bytes() < 4096

    chunks = drain_encoder(encoder)
    assert max(map(len, chunks)) < 2 * CHUNK_BYTES
    entries = b"".join(b"*2\r\n" + encode_bulk(b"%d-0" % n) + body for n in range(1000))
    later_values = [b"inner", *(b"1-%d" % n for n in range(100)), bytes(100_000)]
    assert b"".join(chunks) == b"*2\r\n*1000\r\n" + entries + b"".join(
        map(encode_bulk, later_values)
    )


def test_encoder_includes_claim_history_across_blocks():
    entries = Entries(2, False, [build_block([(1, 0, BODY)]), build_block([(2, 0, BODY)])])
    entries.claim_history = [(70, 3)]
    first = b"*4\r\n" + encode_bulk(b"1-0") + BODY + b":70\r\n:3\r\n"
    assert (
        encode_reply(entries)
        == b"*2\r\n" + first + b"*4\r\n" + encode_bulk(b"2-0") + BODY + b":0\r\n:0\r\n"
    )


def test_encoder_appends_delivery_token_to_each_entry():
    entries = Entries(1, False, [build_block([(1, 0, BODY)])])
    entries.claim_history, entries.delivery_token = [], 17
    expected = b"*1\r\n*5\r\n" + encode_bulk(b"1-0") + BODY + b":0\r\n:0\r\n" + encode_bulk(b"@17")
    assert encode_reply(entries) == expected


def test_encoder_chunks_id_rows_across_millisecond_boundary():
    rows = IdRows()
    rows.add_range(5 << 64 | 2**64 - 1, 30_001, [b"ann", -1, 2])
    ids = [b"5-%d" % (2**64 - 1), *(b"6-%d" % seq for seq in range(30_000))]
    expected = b"".join(
        b"*4\r\n%b$3\r\nann\r\n:-1\r\n:2\r\n" % encode_bulk(entry_id) for entry_id in ids
    )
    encoder = Encoder(SharedBuffers())
    encoder.add_reply(rows)
    encoder.add_reply(OK)
    chunks = drain_encoder(encoder)
    assert b"".join(chunks) == b"*30001\r\n%b+OK\r\n" % expected
    assert max(map(len, chunks)) < CHUNK_BYTES + 100


def create_reply(rng, depth, resp3):
    """Return a random reply and its expected encoding."""
    kind = rng.randrange(6 if depth else 3)
    if kind == 0:
        number = rng.randrange(1000)
        return number, b":%d\r\n" % number
    if kind == 1:
        value = rng.randbytes(rng.choices([3, 5000, 200_000], [200, 5, 1])[0])
        return value, encode_bulk(value)
    if kind == 2:
        sizes = rng.choices([1, 5000, 200_000], [200, 5, 1], k=rng.randrange(1, 4))
        rows = [(n, 0, encode_body([b"f", rng.randbytes(size)])) for n, size in enumerate(sizes)]
        encoded = b"".join(b"*2\r\n" + encode_bulk(b"%d-0" % n) + body for n, _, body in rows)
        return Entries(len(rows), False, [build_block(rows)]), b"*%d\r\n%b" % (len(rows), encoded)
    count = rng.choice([0, 2, 4, 40])
    pairs = [create_reply(rng, depth - 1, resp3) for _ in range(count)]
    items, encodings = [item for item, _ in pairs], [encoded for _, encoded in pairs]
    if kind == 3:
        return items, b"*%d\r\n" % count + b"".join(encodings)
    if kind == 4:
        header = b"%%%d\r\n" % (count // 2) if resp3 else b"*%d\r\n" % count
        return Map(items), header + b"".join(encodings)
    header, prefix = (b"%", encode_bulk(b"k")) if resp3 else (b"*", b"*2\r\n" + encode_bulk(b"k"))
    encoded = header + b"%d\r\n" % count + b"".join(prefix + encoding for encoding in encodings)
    return EntriesByStream([(b"k", item) for item in items]), encoded


@pytest.mark.parametrize("resp3", [False, True])
def test_encoder_output_and_accounting_with_random_replies(resp3):
    rng = random.Random(resp3)
    shared_buffers = SharedBuffers()
    encoder = Encoder(shared_buffers)
    encoder.is_resp3 = resp3
    expected, chunks = [], []
    for _ in range(80):
        reply, encoded = create_reply(rng, 3, resp3)
        encoder.add_reply(reply)
        expected.append(encoded)
        chunks += [encoder.take_chunk() for _ in range(rng.randrange(3))]
    chunks += drain_encoder(encoder)
    assert b"".join(chunks) == b"".join(expected)
    assert max(map(len, chunks)) <= 4 * CHUNK_BYTES
    assert shared_buffers.total_bytes == 0


def test_encoder_defers_long_array_and_keeps_its_protocol():
    encoder = Encoder(SharedBuffers())
    encoder.add_reply([None] * 100_000)
    encoder.is_resp3 = True
    encoder.add_reply(None)
    chunks = drain_encoder(encoder)
    assert b"".join(chunks) == b"*100000\r\n" + b"$-1\r\n" * 100_000 + b"_\r\n"
    assert max(map(len, chunks)) < 2 * CHUNK_BYTES


def test_encoders_count_shared_value_once():
    shared_buffers = SharedBuffers()
    value = bytes(MIB)
    encoders = [Encoder(shared_buffers) for _ in range(3)]
    for encoder in encoders:
        encoder.add_reply([value, value])
    assert shared_buffers.total_bytes == MIB
    drain_encoder(encoders[0])
    encoders[1].clear()
    assert shared_buffers.total_bytes == MIB
    encoders[2].clear()
    assert shared_buffers.total_bytes == 0
