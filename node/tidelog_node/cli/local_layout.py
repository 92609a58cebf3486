"""The data directories and ports of the nodes of `tidelog up`."""

import os
import re
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path
from typing import Final

import click

from tidelog_node.cli.options import DEFAULTS

DEFAULT_NODE_COUNT: Final = 3
MAX_NODES: Final = 9
MAX_SHARDS: Final = 16

_MAX_PORT: Final = 65535
_FIRST_PORTS: Final = {
    **{name: address.port for name, address in DEFAULTS.front_end_addresses.items()},
    "peer": DEFAULTS.peer_listen_address.port,
    "sentinel": 26379,
}


def get_node_directory(parent: Path, shard_id: int, node_id: int) -> Path:
    """Shard 1 uses the directories of a cluster without shards, so converting one moves no file."""
    return (parent / f"shard{shard_id}" if shard_id > 1 else parent) / f"node{node_id}"


@dataclass(frozen=True)
class LocalLayout:
    """The nodes of a local cluster. Without shards, `shard_ids` is [1]."""

    data_directory: Path
    shard_ids: list[int]
    # In each shard.
    node_count: int
    port_offset: int

    def get_ports(self, shard_id: int, node_id: int) -> dict[str, int]:
        """Return a node's ports by name. Sentinel is omitted where it is unusable."""
        ports = {
            name: self._get_port(name, shard_id, node_id)
            for name in _FIRST_PORTS
            if self._get_last_port(name) <= _MAX_PORT
        }
        if len(self.shard_ids) > 1:
            ports.pop("sentinel", None)
        return ports

    def check_ports(self) -> None:
        if (excess := self._get_last_port("peer") - _MAX_PORT) > 0:
            max_port = self._get_port("resp", 1, 1) - excess
            raise click.BadParameter(f"it must be at most {max_port}", param_hint="--port")

    def _get_port(self, name: str, shard_id: int, node_id: int) -> int:
        node_index = (shard_id - 1) * self.node_count + node_id - 1
        return _FIRST_PORTS[name] + self.port_offset + node_index

    def _get_last_port(self, name: str) -> int:
        return self._get_port(name, max(self.shard_ids), self.node_count)


def resolve_layout(
    data: Path, shard_count: int | None, node_count: int | None, first_port: int
) -> LocalLayout:
    """Return the layout in `data`, extended to `shard_count` and `node_count` if they are given."""
    if os.path.exists(data / "identity"):
        raise click.ClickException(
            f"{data} is one node's data directory; run `tidelog serve` on it, "
            "or move it to DIR/node1"
        )
    shard_ids = _resolve_shard_ids(data, shard_count)
    layout = LocalLayout(
        data,
        shard_ids,
        _resolve_node_count(data, shard_ids, node_count),
        first_port - DEFAULTS.resp.port,
    )
    layout.check_ports()
    return layout


def _resolve_shard_ids(data: Path, shard_count: int | None) -> list[int]:
    existing_ids = {1, *_list_numbers(data, "shard")}
    if shard_count is None:
        return sorted(existing_ids)
    if len(existing_ids) > shard_count:
        last_id = max(existing_ids)
        raise click.ClickException(
            f"{data} contains a cluster of {len(existing_ids)} shards; omit --shards. To shrink "
            f"it, run `tidelog shards remove {last_id}`, stop it, and delete {data}/shard{last_id}"
        )
    unused_ids = (shard_id for shard_id in count(1) if shard_id not in existing_ids)
    return sorted([*existing_ids, *islice(unused_ids, shard_count - len(existing_ids))])


def _resolve_node_count(data: Path, shard_ids: list[int], node_count: int | None) -> int:
    parents = [get_node_directory(data, shard_id, 1).parent for shard_id in shard_ids]
    existing_count = max(
        (node_id for parent in parents for node_id in _list_numbers(parent, "node")), default=0
    )
    if node_count is None:
        is_new = existing_count == 0 or (existing_count == 1 and _is_restored(data / "node1"))
        return DEFAULT_NODE_COUNT if is_new else existing_count
    if existing_count > node_count:
        raise click.ClickException(
            f"{data} contains a cluster of {existing_count} nodes; "
            f"pass --nodes {existing_count}, or another --data"
        )
    return node_count


def _list_numbers(parent: Path, prefix: str) -> list[int]:
    """Return N for each entry of `parent` that is named `prefix` followed by N."""
    matches = (re.fullmatch(f"{prefix}([1-9][0-9]*)", path.name) for path in parent.glob("*"))
    return [int(match[1]) for match in matches if match]


def _is_restored(directory: Path) -> bool:
    """A restored directory bootstraps a cluster of any size."""
    from tidelog_node.cluster.data_directory import read_identity
    from tidelog_node.errors import CorruptionError, StartError
    from tidelog_node.wal.disk import LocalDisk

    try:
        return read_identity(LocalDisk(directory)).is_restored
    except (CorruptionError, StartError, OSError):  # The node reports these when it starts.
        return False
