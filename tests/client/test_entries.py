"""Entries as mappings and as typed models, and the conversion of times."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from io import BytesIO
from itertools import chain
from typing import Literal

import msgspec
import pydantic
import pytest

from tidelog import Entry, EntryId, JsonError
from tidelog.times import resolve_bound, to_duration_ms, to_unix_ms
from tidelog_node.cli.json_lines import read_batches


def build_entry(*strings):
    return Entry("s", EntryId(1), strings)


def load_line(line):
    """Return the entry that `tidelog add` stores for `line`."""
    (parsed_line,) = chain.from_iterable(read_batches(BytesIO(line.encode())))
    return build_entry(*chain.from_iterable(parsed_line.fields))


def test_entry_converts_to_dict_with_last_value_of_each_name():
    entry = build_entry(b"a", b"1", b"\xff", b"2", b"a", b"3")
    assert dict(entry) == dict(entry.items()) == {"a": b"3", "\udcff": b"2"}
    assert list(entry) == ["a", "\udcff"]
    assert (entry.get("a", 0), entry.get("b", 0), entry.get("b")) == (b"3", 0, None)


@dataclass
class Address:
    city: str


@dataclass
class Order:
    postcode: str
    quote: str
    count: int
    is_paid: bool
    note: str | None
    tags: list[str]
    address: Address
    price: Decimal
    placed_at: datetime
    size: Literal["1", "2"]
    weight: float = 0.5


PydanticOrder = pydantic.create_model(
    "PydanticOrder",
    weight=(float, 0.5),
    **{n: t for n, t in Order.__annotations__.items() if n != "weight"},
)


@pytest.mark.parametrize("model", [Order, PydanticOrder])
def test_decode_reads_loaded_line_as_the_model_would_read_its_json(model):
    line = (
        '{"postcode": "75001", "quote": "\\"x\\"", "count": 3, "is_paid": true, "note": null, '
        '"tags": ["a"], "address": {"city": "Oslo"}, "price": "1.10", "size": "1", '
        '"placed_at": "2030-01-31T09:00:00Z", "ignored": 1}'
    )
    assert load_line(line).decode(model) == build_entry(b"json", line.encode()).json(model)


def test_decode_applies_aliases_and_reads_binary_values():
    class Photo(msgspec.Struct, rename="camel"):
        image_data: bytes
        zip_code: str

    entry = build_entry(b"imageData", b"\xff1", b"zipCode", b"17", b"other", b"\xfe")
    assert entry.decode(Photo) == Photo(b"\xff1", "17")


def test_decode_names_the_field_that_does_not_match():
    with pytest.raises(JsonError, match=r"Expected `int`, got `str`.*\$\.count"):
        load_line('{"count": "many"}').decode(Order)


def test_time_without_zone_is_local(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        times_ms = [to_unix_ms("1970-01-02"), to_unix_ms(datetime(1970, 1, 2))]
    time.tzset()
    assert times_ms == [15 * 3_600_000] * 2


@pytest.mark.parametrize(
    ("bound", "expected"),
    [
        ("2030", EntryId(2030, 7)),
        ("2030-01", EntryId(2030, 1)),
        ("20300131", EntryId(20300131, 7)),
        ("1970-01-01T01:00:01.0019+01:00", EntryId(1001, 7)),
        (datetime.min, EntryId(0, 7)),
        (datetime.max.replace(tzinfo=UTC), EntryId(253402300799999, 7)),
        (timedelta.max, EntryId(0, 7)),
    ],
)
def test_resolve_bound_distinguishes_ids_from_times(bound, expected):
    assert resolve_bound(bound, 7) == expected


def test_ambiguous_times_are_rejected():
    with pytest.raises(TypeError, match="datetime or ISO 8601"):
        to_unix_ms(1_900_000_000)
    with pytest.raises(ValueError, match="not an ISO 8601 time"):
        to_unix_ms("20300131")
    with pytest.raises(TypeError, match="delay must be a timedelta"):
        to_duration_ms("delay", 5)
    with pytest.raises(ValueError, match="must not be negative"):
        resolve_bound(-timedelta(hours=1))
