"""The RESP parser and the XADD fast path, tested with examples and seeded fuzzing."""

import random
import re
import tracemalloc
from itertools import pairwise

import pytest
from librt.strings import read_u32_le

from tidelog_node.frontends.resp.append_scanner import AppendScanner
from tidelog_node.frontends.resp.parser import ForeignProtocolError, ProtocolError, RespParser
from tidelog_node.limits import MAX_ARGUMENTS, MAX_ENTRY_BYTES, MAX_REQUEST_BYTES
from tidelog_node.protocol.entry_body import decode_body, encode_body
from tidelog_node.state_machine.command_table import parse_request
from tidelog_node.streams.segment import get_body_offset


def expand_batch(batch):
    start = 0
    for span, key in enumerate(batch.span_keys):
        stop = read_u32_le(batch.span_stops, span * 4)
        for index in range(start, stop):
            body = batch.bodies[
                get_body_offset(batch.ends, index) : get_body_offset(batch.ends, index + 1)
            ]
            assert encode_body(decode_body(body)) == body
            command = [b"XADD", key, *batch.options, b"*", *decode_body(body)]
            parse_request(0, command)
            yield command
        start = stop


def parse_fragments(fragments, is_authenticated=True, use_fast_path=False):
    """Return the parsed commands, followed by the error message if parsing fails."""
    parser, scanner, results = RespParser(), AppendScanner(), []
    parser.is_authenticated = is_authenticated
    try:
        for fragment in fragments:
            parser.feed(fragment)
            while parser.has_input():
                can_scan = use_fast_path and parser.remaining_argument_count == 0
                if can_scan and (batch := scanner.scan_batch(parser.data, parser.position, 0)):
                    results += expand_batch(batch)
                    parser.skip_to(scanner.end_offset)
                elif command := parser.parse_command():
                    results.append(command)
    except ProtocolError as error:
        results.append(error.text.removeprefix(b"ERR Protocol error: ").decode("latin-1"))
    except ForeignProtocolError as error:
        results.append(str(error))
    return results


def split_randomly(data, rng):
    offsets = sorted({0, len(data), *(rng.randrange(len(data) + 1) for _ in range(8))})
    return [data[start:stop] for start, stop in pairwise(offsets)]


EXAMPLES = [
    (b"*2\r\n$4\r\nECHO\r\n$0\r\n\r\n", [[b"ECHO", b""]]),
    (b"*1\r\n$4\r\n\r\n\r\n\r\n", [[b"\r\n\r\n"]]),
    (b"*0\r\n*-1\r\n\r\n \t\nping\n", [[b"ping"]]),
    (b"echo  'a\\'b' \"\\x41\\n\\q\" a\"b c\" ''\r\n", [[b"echo", b"a'b", b"A\nq", b"ab c", b""]]),
    (b'echo "a\r\n', ["unbalanced quotes in request"]),
    (b'echo "a"b\r\n', ["unbalanced quotes in request"]),
    (b"ping\r\n*x\r\n", [[b"ping"], "invalid multibulk length"]),
    (b"*01\r\n", ["invalid multibulk length"]),
    (b"*4000000000\r\n", ["invalid multibulk length"]),
    (b"*1048577\r\n", [f"invalid multibulk length: the limit is {MAX_ARGUMENTS}"]),
    (b"*1\r\n:1\r\n", ["expected '$', got ':'"]),
    (b"*1\r\n$-1\r\n", ["invalid bulk length"]),
    (b"*1\r\n$04\r\nping\r\n", ["invalid bulk length"]),
    (b"*1\r\n$99999999999999999999999\r\n", ["invalid bulk length"]),
    (b"*1\r\n$16777217\r\n", [f"invalid bulk length: the limit is {MAX_ENTRY_BYTES} bytes"]),
    (b"*1\r\n$4\r\npingxx", ["expected CRLF after a bulk string"]),
    (b"POST / HTTP/1.1\r\n", ["HTTP"]),
    (b"GET /x HTTP/1.1\r\nflushall\r\n", ["HTTP"]),
    (b"Host: a\r\n", ["HTTP"]),
    (b"\x16\x03\x01\nflushall\n", ["TLS"]),
]


@pytest.mark.parametrize(("data", "expected"), EXAMPLES)
def test_parser_result_is_independent_of_fragmentation(data, expected):
    assert parse_fragments([data]) == expected
    assert parse_fragments([bytes([byte]) for byte in data]) == expected


@pytest.mark.parametrize(
    ("prefix", "expected_error"),
    [
        (b"a", "too big inline request"),
        (b"*", "too big mbulk count string"),
        (b"*1\r\n$", "too big bulk count string"),
    ],
)
def test_parser_rejects_unterminated_line(prefix, expected_error):
    assert parse_fragments([prefix, *[b"1" * 1000] * 70]) == [expected_error]


def test_parser_applies_lower_limits_before_login():
    assert parse_fragments([b"*11\r\n"], is_authenticated=False) == [
        "unauthenticated multibulk length"
    ]
    assert parse_fragments([b"*1\r\n$16385\r\n"], is_authenticated=False) == [
        "unauthenticated bulk length"
    ]


def test_parser_rejects_request_at_header_that_exceeds_limit():
    header = b"$%d\r\n" % MAX_ENTRY_BYTES
    argument = header + bytes(MAX_ENTRY_BYTES) + b"\r\n"
    expected_error = f"too big request: the limit is {MAX_REQUEST_BYTES} bytes"
    assert parse_fragments([b"*9\r\n", argument, argument, argument, header]) == [expected_error]


def test_parser_does_not_allocate_for_declared_lengths():
    tracemalloc.start()
    assert parse_fragments([b"*%d\r\n$%d\r\nabc" % (MAX_ARGUMENTS, MAX_ENTRY_BYTES)]) == []
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 20_000


def test_parser_joins_fragments_of_large_argument_once():
    parser = RespParser()
    parser.feed(b"*1\r\n$1000000\r\n")
    assert parser.has_input() and parser.parse_command() is None
    for _ in range(1000):
        parser.feed(b"x" * 1000)
        assert not parser.has_input()
        assert len(parser.data) < 100
    parser.feed(b"\r\n")
    assert parser.has_input() and parser.parse_command() == [b"x" * 1_000_000]


def test_scanner_batches_xadds_with_same_options_across_keys():
    commands = [
        [b"XADD", key, b"MAXLEN", b"~", b"5", b"*", *fields]
        for key, fields in [(b"a", [b"f", b""]), (b"a", [b"*", b"*"] * 6), (b"", [b"f", b"v"])]
    ]
    data = b"".join(map(encode_body, commands))
    scanner = AppendScanner()
    batch = scanner.scan_batch(data + encode_body([b"XADD", b"a", b"*", b"f", b"v"]), 0, 3)
    assert (list(expand_batch(batch)), batch.db, scanner.end_offset) == (commands, 3, len(data))


@pytest.mark.parametrize(
    "line",
    [
        "XADD k 1-1 f v",
        "XADD k 1-1 * v",
        "XADD k * f",
        "XADD k * f v g",
        "XADD k MAXLEN * f v",
        "XADD k MAXLEN 1 5-5 * f v",
        "XADD k IDMPAUTO p * f v",
        "XADD k NOMKSTREAM IDMP p * * f v",
        "XACK k * f v",
    ],
)
def test_scanner_leaves_other_commands_to_parser(line):
    assert AppendScanner().scan_batch(encode_body(line.encode().split()), 0, 0) is None


def generate_command(rng):
    def generate_argument():
        return rng.choice([b"", b"*", b"\r\n", b"$1", rng.randbytes(rng.randrange(30))])

    if rng.random() < 0.2:
        return [generate_argument() for _ in range(rng.randrange(1, 8))]
    options = rng.choice([[], [], [], [b"MAXLEN", b"10"], [b"MAXLEN", b"11"], [b"nomkstream"]])
    key = rng.choice([b"a", b"b", b"long-key-1", b"long-key-2", generate_argument()])
    fields = [generate_argument() for _ in range(rng.choice([1, 2, 2, 2, 4, 12]))]
    return [b"XADD", key, *options, rng.choice([b"*"] * 9 + [b"5"]), *fields]


def parse_with_reference(data):
    """A reference parser: return the commands in the longest canonical prefix of `data`."""
    commands, offset = [], 0
    while header := re.compile(rb"\*([1-9]\d{0,5})\r\n").match(data, offset):
        offset, args = header.end(), []
        for _ in range(int(header[1])):
            length = re.compile(rb"\$(0|[1-9]\d{0,6})\r\n").match(data, offset)
            if not length or not data.startswith(b"\r\n", length.end() + int(length[1])):
                return commands
            offset = length.end() + int(length[1]) + 2
            args.append(data[length.end() : offset - 2])
        commands.append(args)
    return commands


@pytest.mark.parametrize("seed", range(4))
def test_parser_and_scanner_agree_on_fuzzed_input(seed):
    rng = random.Random(seed)
    for _ in range(400):
        commands = [generate_command(rng) for _ in range(rng.randrange(1, 8))]
        data = bytearray(b"".join(map(encode_body, commands)))
        assert parse_fragments(split_randomly(bytes(data), rng), use_fast_path=True) == commands

        for _ in range(rng.randrange(1, 4)):
            offset = rng.randrange(len(data))
            replacement = rng.choice(
                [b"", b"0", b"9", b"-", b"\r", b"\n", b"*", b"$", b'"', b"\xff"]
            )
            data[offset : offset + rng.randrange(2)] = replacement
        corrupted = bytes(data)
        unfragmented_result = parse_fragments([corrupted])
        valid_commands = parse_with_reference(corrupted)
        assert unfragmented_result[: len(valid_commands)] == valid_commands
        assert parse_fragments([corrupted], use_fast_path=True) == unfragmented_result
        assert (
            parse_fragments(split_randomly(corrupted, rng), use_fast_path=True)
            == unfragmented_result
        )
