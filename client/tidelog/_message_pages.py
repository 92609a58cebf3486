"""Decodes pages of delivered entries into messages."""

from collections.abc import Iterable, Mapping
from itertools import repeat
from typing import Any

from tidelog._wire import decode_columns, reassemble_pages
from tidelog.message import Acknowledger, Message
from tidelog.v1 import entries_pb2


def decode_page_messages(
    page: entries_pb2.Page, acknowledger: Acknowledger, with_deliveries: bool = False
) -> list[Message[Any]]:
    """`with_deliveries` is that of a Consume call, which omits delivery columns of only zeros."""
    packed = page.packed
    delivery_columns: list[Iterable[int]] = []
    if packed.idle_ms:
        delivery_columns = [packed.idle_ms[:], packed.earlier_deliveries[:]]
    elif with_deliveries:
        delivery_columns = [repeat(0), repeat(0)]
    if delivery_columns:
        delivery_columns.append(repeat(page.delivery_token))
    return list(map(Message, *decode_columns(page), repeat(acknowledger), *delivery_columns))


def decode_messages(
    pages: Iterable[entries_pb2.Page], acknowledgers: Mapping[bytes, Acknowledger]
) -> list[Message[Any]]:
    messages: list[Message[Any]] = []
    for page in reassemble_pages(pages):
        messages += decode_page_messages(page, acknowledgers[page.stream])
    return messages
