"""The JSON Lines that `add` reads and `export` writes."""

import io
import random

import pytest

from tidelog_node.cli.json_lines import InvalidLineError, convert_fields_to_json, read_batches
from tidelog_node.cli.output import format_json_line
from tidelog_node.limits import MAX_ENTRY_BYTES
from tidelog_node.text import escape_unprintable

VALID_INPUT = '{"item": "rope", "n": 3}\n{"item": "tåg\u2028"}\n'.encode()
FIELDS = [[(b"item", b"rope"), (b"n", b"3")], [(b"item", "tåg\u2028".encode())]]


class SingleByteReader(io.BytesIO):
    """A pipe that returns one byte for each read."""

    def read1(self, size):
        return super().read1(1)


def read_lines(data, source=io.BytesIO):
    return [line for batch in read_batches(source(data)) for line in batch]


@pytest.mark.parametrize("source", [io.BytesIO, SingleByteReader])
@pytest.mark.parametrize(
    ("data", "numbers"),
    [
        (VALID_INPUT, [1, 2]),
        (VALID_INPUT.rstrip(), [1, 2]),
        (b"\xef\xbb\xbf" + VALID_INPUT, [1, 2]),
        (VALID_INPUT.replace(b"\n", b"\n\xef\xbb\xbf"), [1, 2]),
        (VALID_INPUT.replace(b"\n", b"\r\n"), [1, 2]),
        (VALID_INPUT.replace(b"\n", b"\r"), [1, 2]),
        (b"\n" + VALID_INPUT.replace(b"\n", b" \r\n\t\r\n"), [2, 4]),
    ],
)
def test_read_batches_accepts_boms_blank_lines_and_any_line_ending(data, numbers, source):
    assert read_lines(data, source) == list(zip(numbers, [None, None], FIELDS, strict=True))


def test_read_batches_preserves_text_of_non_string_values():
    [line] = read_lines(
        b'{"a": 1.10, "a": 1e400, "b": null, "c": {"x": [true, 0.10, "\\u00e5"]}, "": ""}'
    )
    assert line.fields == [
        (b"a", b"1.10"),
        (b"a", b"1e400"),
        (b"b", b"null"),
        (b"c", '{"x":[true,0.10,"å"]}'.encode()),
        (b"", b""),
    ]


def test_read_batches_detects_exported_line_by_id_and_fields():
    exported, plain = read_lines(
        b'{"id": "5-1", "fields": {"a": "b"}}\n{"id": "5", "fields": {"a": "b"}}'
    )
    assert exported[1:] == ((5, 1), [(b"a", b"b")])
    assert plain[1:] == (None, [(b"id", b"5"), (b"fields", b'{"a":"b"}')])


def test_fields_to_json_round_trips_any_entry():
    rng = random.Random(1)
    strings = [b"", b"id", b"fields", b"base64", b"\xff", b"\x1b[2J\r\n", "\u202e\x85é😀".encode()]
    for _ in range(300):
        candidates = [*strings, rng.randbytes(5)]
        fields = [tuple(rng.choices(candidates, k=2)) for _ in range(rng.randint(1, 4))]
        text = format_json_line({"id": "1-2", "fields": convert_fields_to_json(fields)})
        assert text.isprintable()
        assert read_lines(text.encode()) == [(1, (1, 2), fields)]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"a": 1,}', "not JSON .* at column 9"),
        (b'{"a": 1} {"a": 2}', "extra data"),
        (b"[", "this is an array"),
        (b'"text"', "one JSON object"),
        (b"# a comment", "column 1: '# a comment'"),
        (b'{"a": 1', "at the end of the line"),
        (b"{}", "at least one field"),
        (b'{"a": NaN}', "NaN is not JSON"),
        (b'{"a": "\xe5"}', "0xe5 is not UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "UTF-16"),
        (b'{"a": "\\ud800"}', "unpaired surrogate"),
        (b'{"id": "1-1", "fields": [["a"]]}', "pairs"),
        (b'{"id": "1-1", "fields": null}', "pairs"),
        (b'{"id": "1-1", "fields": {"a": {"base64": "?"}}}', "not valid base64"),
        (b'{"id": "18446744073709551616-0", "fields": {"a": "b"}}', "64 bits"),
        pytest.param(b'{"a": ' + b"[" * 100_000, "nested too deeply", id="deep"),
        pytest.param(b'{"a": "%b"}' % (b"x" * MAX_ENTRY_BYTES), "at most 16 MiB", id="large"),
    ],
)
def test_read_batches_yields_valid_lines_then_reports_invalid_line(line, cause):
    valid_lines = []
    with pytest.raises(InvalidLineError, match=f"^line 4: .*{cause}"):
        for batch in read_batches(io.BytesIO(VALID_INPUT + b"\n" + line + b"\n" + VALID_INPUT)):
            valid_lines += batch
    assert [line.fields for line in valid_lines] == FIELDS


def test_read_batches_requires_increasing_ids_unless_discarded():
    data = b"".join(b'{"id": "%b", "fields": {"a": "b"}}\n' % n for n in (b"9-9", b"10-0", b"10-0"))
    with pytest.raises(InvalidLineError, match="line 3: the ID 10-0 is not greater than 10-0"):
        read_lines(data)
    assert [line.entry_id for line in next(read_batches(io.BytesIO(data), None))] == [None] * 3


def test_read_batches_rejects_unbounded_line():
    class EndlessReader:
        def read1(self, size):
            return b" " * size

    with pytest.raises(InvalidLineError, match="line 1: the line is longer"):
        list(read_batches(EndlessReader()))


def test_printable_escapes_terminal_control_characters():
    assert escape_unprintable("é 😀\x1b[2J\n\x9b\u202e\x7f".encode() + b"\xff") == (
        "é 😀\\x1b[2J\\n\\u009b\\u202e\\x7f\\xff"
    )
