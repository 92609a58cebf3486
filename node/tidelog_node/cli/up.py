"""`tidelog up`: a local cluster of separate processes, for development and evaluation."""

import asyncio
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import click

from tidelog_node.cli.local_layout import (
    DEFAULT_NODE_COUNT,
    MAX_NODES,
    MAX_SHARDS,
    LocalLayout,
    get_node_directory,
    resolve_layout,
)
from tidelog_node.cli.options import DEFAULTS, env_option
from tidelog_node.cli.server_parameters import PATH

HOST = "127.0.0.1"
_TIDELOG_COMMAND = (sys.executable, "-m", "tidelog_node")
# For a shard to register, on a machine that is busy starting all nodes.
_SHARD_TIMEOUT_SECONDS = 60
# The data prevents sharding. A node only logs that, and keeps serving without shards.
_CONVERSION_ERRORS = ("ERR database", "CROSSSLOT")
# After a restore, startup lasts as long as these transfers do.
_PROGRESS_MESSAGES = ("receiving a snapshot", "installed a snapshot")


class LocalNode:
    """One `tidelog serve` process."""

    def __init__(self, layout: LocalLayout, shard_id: int, node_id: int, is_sharded: bool) -> None:
        self.shard_id = shard_id
        self.node_id = node_id
        self.title = f"Node {node_id}" + (f" of shard {shard_id}" if is_sharded else "")
        self.ports = layout.get_ports(shard_id, node_id)
        directory = get_node_directory(layout.data_directory.absolute(), shard_id, node_id)
        peer_addresses = enumerate(_get_peer_addresses(layout, shard_id), 1)
        self.command = [*_TIDELOG_COMMAND, "serve", "--id", str(node_id), "--data", str(directory)]
        self.command += ["--peers", ",".join(f"{id}={address}" for id, address in peer_addresses)]
        if is_sharded:
            self.command += ["--shard", str(shard_id)]
        if shard_id > 1:
            self.command += ["--join", ",".join(_get_peer_addresses(layout, 1))]
        for name, port in self.ports.items():
            if name != "peer":
                self.command += [f"--{name}", f"{HOST}:{port}"]
        self.ready_event = asyncio.Event()

    async def start(self) -> None:
        self.process = await asyncio.create_subprocess_exec(
            *self.command,
            # The node's stdin closes however this process exits, so no orphan is left.
            *("--stop-with-stdin", "--log-format", "json", "--log-level", "info"),
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            limit=2**24,
            # In its own process group, the node gets no Ctrl-C. This process stops it.
            process_group=0,
        )


def _get_peer_addresses(layout: LocalLayout, shard_id: int) -> list[str]:
    node_ids = range(1, layout.node_count + 1)
    return [f"{HOST}:{layout.get_ports(shard_id, node_id)['peer']}" for node_id in node_ids]


class LocalCluster:
    """Starts the nodes, relays their logs, and stops them.

    With `adds_shards`, it is ready only once every shard of `layout` has its share of the slots.
    """

    def __init__(self, layout: LocalLayout, adds_shards: bool) -> None:
        self._layout = layout
        self._adds_shards = adds_shards
        self._is_sharded = adds_shards or len(layout.shard_ids) > 1
        # The nodes that have been started, and their `_monitor_node` tasks.
        self._nodes: list[LocalNode] = []
        self._monitors: list[asyncio.Task[None]] = []
        self._is_ready = False
        self._has_failed = False
        self._stop_event = asyncio.Event()
        self._startup_messages: set[str] = set()

    async def run(self) -> bool:
        """Run until a signal arrives or no node is left. Return False if the cluster failed."""
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(signal_number, self._stop_event.set)
        async with asyncio.TaskGroup() as tasks:
            startup = tasks.create_task(self._start_cluster())
            await self._stop_event.wait()
            startup.cancel()
        for node in self._get_running_nodes():
            node.process.terminate()
            node.process.send_signal(signal.SIGCONT)
        await asyncio.gather(*self._monitors)
        if not self._has_failed:
            click.echo(f"\nStopped. The data remains in {self._layout.data_directory}.")
        return not self._has_failed

    async def _start_cluster(self) -> None:
        shard_ids = self._layout.shard_ids
        if self._may_convert_existing_data():
            # If this fails, no other shard gets a directory, which would imply --shards later.
            await self._start_shards([1])
            if not await self._add_shards([1]):
                return
        await self._start_shards(shard_ids)
        if not self._adds_shards or await self._add_shards(shard_ids):
            self._is_ready = True
            click.echo(self._format_banner())

    def _may_convert_existing_data(self) -> bool:
        layout = self._layout
        has_directory = [
            get_node_directory(layout.data_directory, shard_id, 1).exists()
            for shard_id in layout.shard_ids
        ]
        return len(has_directory) > 1 and has_directory[0] and not any(has_directory[1:])

    async def _start_shards(self, shard_ids: list[int]) -> None:
        """Start those of `shard_ids` that are not running, and wait until all nodes are ready."""
        for shard_id in sorted(set(shard_ids) - {node.shard_id for node in self._nodes}):
            for node_id in range(1, self._layout.node_count + 1):
                node = LocalNode(self._layout, shard_id, node_id, self._is_sharded)
                await node.start()
                self._nodes.append(node)
                self._monitors.append(asyncio.create_task(self._monitor_node(node)))
        for node in self._nodes:
            await node.ready_event.wait()

    async def _add_shards(self, shard_ids: list[int]) -> bool:
        """Run `tidelog shards add`, which reads the same credentials from the environment."""
        arguments = [*map(str, shard_ids), "--timeout", str(_SHARD_TIMEOUT_SECONDS)]
        arguments += ["--address", f"{HOST}:{self._nodes[0].ports['grpc']}"]
        if authority := os.environ.get("TIDELOG_TLS_CA") or os.environ.get("TIDELOG_TLS_CERT"):
            arguments += ["--tls-ca", authority]
        process = await asyncio.create_subprocess_exec(
            *_TIDELOG_COMMAND, "shards", "add", *arguments, stdout=asyncio.subprocess.DEVNULL
        )
        try:
            exit_code = await process.wait()
        finally:
            if process.returncode is None:
                process.terminate()
                await process.wait()
        if exit_code != 0 and not self._stop_event.is_set():
            click.echo("The shards could not be added. Without --shards, `up` adds none.", err=True)
            self._fail()
        return exit_code == 0

    def _fail(self) -> None:
        self._has_failed = True
        self._stop_event.set()

    def _get_running_nodes(self) -> list[LocalNode]:
        return [node for node in self._nodes if node.process.returncode is None]

    async def _monitor_node(self, node: LocalNode) -> None:
        assert node.process.stderr is not None
        async for line in node.process.stderr:
            self._relay_log_line(node, line.decode(errors="replace").rstrip())
        exit_code = await node.process.wait()
        if self._stop_event.is_set():
            return
        exit_description = (
            f"was terminated by signal {-exit_code}"
            if exit_code < 0
            else f"exited with status {exit_code}"
        )
        if self._is_ready and self._get_running_nodes():
            click.echo(
                f"{node.title} {exit_description}. The other nodes keep running. To restart it:"
            )
            click.echo(f"  {shlex.join(node.command)}")
            return
        if self._is_ready or exit_code < 0:
            click.echo(f"{node.title} {exit_description}.", err=True)
        self._fail()

    def _relay_log_line(self, node: LocalNode, line: str) -> None:
        from tidelog_node.server.log_config import format_event

        if self._stop_event.is_set():
            return
        try:
            event = json.loads(line)
            text, message, is_info = format_event(event), event["event"], event["level"] == "info"
            error = str(event.get("error"))
        except (ValueError, TypeError, KeyError):  # A usage error or a traceback, not a log event.
            text, message, is_info, error = line, line, False, ""
        if len(self._layout.shard_ids) > 1:
            text = f"[shard {node.shard_id}] {text}"
        if self._is_ready or message in _PROGRESS_MESSAGES:
            click.echo(text, err=True)
        elif message == "ready":
            node.ready_event.set()
        elif message == "cannot become a shard" and error.startswith(_CONVERSION_ERRORS):
            click.echo(f"Error: {error.partition(' ')[2]}", err=True)
            self._fail()
        elif not is_info and message not in self._startup_messages:
            self._startup_messages.add(message)
            click.echo(text, err=True)

    def _format_banner(self) -> str:
        first_ports = self._nodes[0].ports
        titles = {"resp": "Redis", "grpc": "gRPC", "http": "HTTP", "sentinel": "Sentinel"}
        names = [name for name in titles if name in first_ports]
        rows = [["Shard", "Node", "PID", *(titles[name] for name in names)]] + [
            [
                *map(str, (node.shard_id, node.node_id, node.process.pid)),
                *(f"{HOST}:{node.ports[name]}" for name in names),
            ]
            for node in self._nodes
        ]
        lines = [f"Tidelog is ready, with its data in {self._layout.data_directory}.", ""]
        for shard_id, node_id, pid, *addresses in rows:
            shard_cell = f"{shard_id:<7}" if self._is_sharded else ""
            cells = "".join(f"{address:<18}" for address in addresses)
            lines.append(f"  {shard_cell}{node_id:<6}{pid:<9}{cells}".rstrip())
        if "sentinel" not in first_ports and len(self._layout.shard_ids) == 1:
            lines.append("  Sentinel is off: this --port would move it past 65535.")
        scheme = "https" if os.environ.get("TIDELOG_TLS_CERT") else "http"
        redis_cli = "redis-cli -c" if self._is_sharded else "redis-cli"
        lines += [
            "",
            f"Try:        {redis_cli} -p {first_ports['resp']} XADD orders '*' item rope",
            f"Dashboard:  {scheme}://{HOST}:{first_ports['http']}/",
            "Ctrl-C stops the cluster.",
        ]
        return "\n".join(lines)


@click.command("up")
@env_option(
    "--nodes",
    type=click.IntRange(1, MAX_NODES),
    help=f"The number of nodes in each shard; by default as in --data, or {DEFAULT_NODE_COUNT}.",
)
@env_option(
    "--shards",
    type=click.IntRange(1, MAX_SHARDS),
    help="Spread the keys over this many shards, for cluster clients; by default as in --data.",
)
@env_option(
    "--data",
    type=PATH,
    default=DEFAULTS.data_directory,
    help="The parent of the nodes' data directories.",
)
@env_option(
    "--port",
    type=click.IntRange(1, 65535),
    default=DEFAULTS.resp.port,
    help="The first node's Redis port. All other ports shift by the same offset.",
)
def run_local_cluster(nodes: int | None, shards: int | None, data: Path, port: int) -> None:
    """Run a local cluster until Ctrl-C.

    The nodes use consecutive ports, and their data survives a restart. TIDELOG_* variables, such as
    TIDELOG_PASSWORD, apply to every node. --shards also converts an existing cluster, permanently.
    """
    layout = resolve_layout(data, shards, nodes, port)
    if not asyncio.run(LocalCluster(layout, adds_shards=shards is not None).run()):
        sys.exit(1)


COMMANDS: list[click.Command] = [run_local_cluster]
