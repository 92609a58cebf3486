"""Parameter types for the operator commands: addresses, peer lists and sizes."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from tidelog_node.keyspace.slots import SLOT_COUNT
from tidelog_node.settings import Address

MAX_NODE_ID = 65535
PATH = click.Path(path_type=Path)

_FRONT_ENDS = ("resp", "grpc", "http", "sentinel")
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


class ParsedType(click.ParamType[Any]):
    """A click type whose `parse` function raises ValueError for invalid input."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _split_list(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _parse_node_id(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,9}\s*", text) or not 1 <= int(text) <= MAX_NODE_ID:
        raise ValueError(f"a node's ID is a number from 1 to {MAX_NODE_ID}, not {text!r}")
    return int(text)


def _parse_peers(text: str) -> dict[int, Address]:
    peers: dict[int, Address] = {}
    for item in _split_list(text) or (text,):
        name, separator, address_text = item.partition("=")
        if not separator:
            raise ValueError(f"{item!r} is not ID=HOST:PORT")
        node_id, address = _parse_node_id(name), Address.parse(address_text)
        if node_id in peers:
            raise ValueError(f"node {node_id} is listed twice")
        if address in peers.values():
            raise ValueError(f"{address} is assigned to two nodes")
        peers[node_id] = address
    return peers


def _parse_advertised(text: str) -> dict[str, Address | str]:
    """Return addresses by front end name. The key "" has the host for all other front ends."""
    advertised: dict[str, Address | str] = {}
    for item in _split_list(text):
        name, separator, address = item.partition("=")
        name = name.strip().lower()
        if separator and name in _FRONT_ENDS:
            advertised[name] = Address.parse(address)
        elif not separator and item.count(":") != 1:
            advertised[""] = item.strip("[]")
        else:
            names = ", ".join(_FRONT_ENDS)
            raise ValueError(f"{item!r} is neither a HOST nor NAME=HOST:PORT with one of {names}")
    return advertised


def create_size_type(min_bytes: int, max_bytes: int = 2**50) -> ParsedType:
    """Return a type for a size in bytes, such as 4096, 64KiB, 32mb or 1G."""

    def parse_size(text: str) -> int:
        match = re.fullmatch(r"([0-9]{1,20}) *(?:([kmgt])i?)?b?", text.strip().lower())
        if not match:
            raise ValueError(f"{text!r} is not a size such as 4096, 64KiB or 1GiB")
        size_bytes = int(match[1]) * _UNITS[match[2] or ""]
        if not min_bytes <= size_bytes <= max_bytes:
            raise ValueError(
                f"it must be from {format_size(min_bytes)} to {format_size(max_bytes)}"
            )
        return size_bytes

    return ParsedType("size", parse_size)


def format_size(size_bytes: int) -> str:
    """Return the shortest exact text for `size_bytes` that a size parameter accepts."""
    for letter, unit in reversed(_UNITS.items()):
        if letter and size_bytes and size_bytes % unit == 0:
            return f"{size_bytes // unit}{letter.upper()}iB"
    return str(size_bytes)


def reject_cluster_directory(path: Path) -> None:
    """Fail if `path` is the parent directory of a `tidelog up` cluster's data directories."""
    if os.path.exists(path / "node1" / "identity"):
        raise click.ClickException(
            f"{path} contains a data directory for each node of `tidelog up`; "
            f"specify one, such as {path}/node1"
        )


SHARD_ID = click.IntRange(1, SLOT_COUNT)
NODE_ID = ParsedType("id", _parse_node_id)
ADDRESS = ParsedType("host:port", Address.parse)
ADDRESSES = ParsedType("host:port,...", lambda text: tuple(map(Address.parse, _split_list(text))))
PEERS = ParsedType("id=host:port,...", _parse_peers)
ADVERTISED = ParsedType("host|name=host:port,...", _parse_advertised)
HOST_NAMES = ParsedType("name,...", lambda text: _split_list(text.lower()))
