"""The process of one node: starts the replica and the front ends, and handles signals and exit."""

import asyncio
import errno
import faulthandler
import gc
import os
import resource
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Final, NoReturn, Protocol

import structlog
import uvloop

from tidelog_node.errors import ApplyError, CorruptionError, DivergenceError, StartError
from tidelog_node.frontends.auth.controller import AccessController
from tidelog_node.frontends.command_metrics import CommandMetrics
from tidelog_node.frontends.grpc.server import DESCRIPTORS_PER_CONNECTION, GrpcServer
from tidelog_node.frontends.http.server import HttpServer
from tidelog_node.frontends.node import Node
from tidelog_node.frontends.resp.sentinel import SentinelServer
from tidelog_node.frontends.resp.server import RespServer
from tidelog_node.scripting.self_test import prepare_interpreter
from tidelog_node.server import log_config, preflight
from tidelog_node.server.digest_scheduler import run_digest_schedule
from tidelog_node.server.reload import ConfigReloader
from tidelog_node.settings import Settings
from tidelog_node.state_machine import machine

EXIT_FAILED: Final = 1
EXIT_CORRUPTED: Final = 3
# Less than the ten seconds after which Docker kills a container.
STOP_TIMEOUT_SECONDS: Final = 8.0
# For the log, the store, peers, Sentinel and HTTP.
RESERVED_DESCRIPTORS: Final = 4096

# By default these signals end the process. Log rotation tools send them.
_IGNORED_SIGNALS: Final = (signal.SIGUSR1, signal.SIGUSR2)
_ADVICE_BY_ERRNO: Final = {
    errno.EMFILE: "Raise the limit on open files (ulimit -n)",
    errno.ENFILE: "Raise the system's limit on open files",
    errno.ENOMEM: "Free memory, or raise the limit on address space (ulimit -v)",
    errno.EFBIG: "Raise the limit on file size (ulimit -f)",
}
_DISK_ERRNOS: Final = (errno.EIO, errno.ENOSPC, errno.EDQUOT, errno.EROFS)

log = structlog.get_logger()


class FrontEnd(Protocol):
    """A server for one client protocol."""

    async def start(self) -> None: ...
    async def stop(self) -> None: ...


def run_node(
    settings: Settings, stop_with_stdin: bool, load_settings: Callable[[], Settings]
) -> None:
    """Serve until a signal or an error ends the process. SIGHUP calls `load_settings`."""
    faulthandler.enable(log_config.STDERR_DESCRIPTOR)
    _raise_descriptor_limit(
        settings.max_clients * (1 + DESCRIPTORS_PER_CONNECTION) + RESERVED_DESCRIPTORS
    )
    uvloop.run(_serve_until_stopped(settings, stop_with_stdin, load_settings))


async def _serve_until_stopped(
    settings: Settings, stop_with_stdin: bool, load_settings: Callable[[], Settings]
) -> None:
    stopping, reload_requested = _install_stop_handlers(stop_with_stdin), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, reload_requested.set)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
    try:
        node, access, front_ends = await _start_node(settings)
    except Exception as error:
        _exit_with_error(settings, "cannot start", error)

    _tune_garbage_collector()
    ports = {name: str(address) for name, address in settings.front_end_addresses.items()}
    log.info("started", version=version("tidelog"), pid=os.getpid(), **ports)
    if machine.__file__.endswith(".py"):
        log.warning("running uncompiled, which is slower: install with a C compiler present")

    async def exit_on_failure() -> None:
        _exit_with_error(settings, "stopped", await node.wait_for_failure())

    reloader = ConfigReloader(node, access.users, load_settings)
    coroutines = [exit_on_failure(), _log_when_ready(node), reloader.run_forever(reload_requested)]
    coroutines.append(run_digest_schedule(node))
    watchers = [asyncio.create_task(coroutine) for coroutine in coroutines]
    await stopping.wait()
    log.info("stopping")
    try:
        async with asyncio.timeout(STOP_TIMEOUT_SECONDS):
            await asyncio.gather(*(front_end.stop() for front_end in front_ends))
            await node.stop()
    except TimeoutError:
        log.warning("stopped without finishing; all that was acknowledged is on disk")
    except Exception as error:
        _exit_with_error(settings, "stopped", error)
    for watcher in watchers:
        watcher.cancel()
    # Everything is on disk, and freeing a large heap object by object is slow.
    _exit_process(0)


async def _start_node(settings: Settings) -> tuple[Node, AccessController, list[FrontEnd]]:
    preflight.check_exposure(settings)
    preflight.check_ports(settings)
    prepare_interpreter()
    node = await Node.start(settings)
    access, metrics = AccessController(node), CommandMetrics(settings.slowlog_threshold_ms)
    front_ends: list[FrontEnd] = [
        RespServer(node, access, metrics),
        GrpcServer(node, access, metrics),
    ]
    if settings.sentinel:
        front_ends.append(SentinelServer(node, access))
    # Last, so that every port is open by the time that /readyz answers.
    front_ends.append(HttpServer(node, access, metrics))
    for front_end in front_ends:
        await front_end.start()
    return node, access, front_ends


async def _log_when_ready(node: Node) -> None:
    while not node.check_readiness():
        await asyncio.sleep(0.05)
    log.info("ready")


def _install_stop_handlers(stop_with_stdin: bool) -> asyncio.Event:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, stopping.set)
    for signal_number in _IGNORED_SIGNALS:
        loop.add_signal_handler(
            signal_number, partial(log.info, "ignored a signal", signal=signal_number.name)
        )

    def wait_for_end_of_input() -> None:
        while os.read(sys.stdin.fileno(), 4096):
            pass
        loop.call_soon_threadsafe(stopping.set)

    if stop_with_stdin:
        threading.Thread(target=wait_for_end_of_input, name="stdin", daemon=True).start()
    return stopping


def _exit_with_error(settings: Settings, outcome: str, error: BaseException) -> NoReturn:
    """Log `error` and exit immediately: after it, nothing may be written or answered."""
    if isinstance(error, CorruptionError):
        log.error(f"{outcome}: {error}. {_get_repair_advice(settings)}")
        _exit_process(EXIT_CORRUPTED)
    if isinstance(error, DivergenceError):
        log.error(f"{outcome}: {error}")
        _exit_process(EXIT_CORRUPTED)
    if isinstance(error, StartError):
        log.error(f"{outcome}: {error}")
    elif isinstance(error, ApplyError):
        log.error(f"{outcome}: {error}", exc_info=error)
    elif isinstance(error, OSError) and (advice := get_advice(error, settings.data_directory)):
        log.error(f"{outcome}: {error}. {advice}, and start the node again")
    else:
        log.error(f"{outcome}: unexpected fault: {error!r}", exc_info=error)
    _exit_process(EXIT_FAILED)


def _exit_process(code: int) -> NoReturn:
    log_config.flush_log()
    os._exit(code)


def get_advice(error: OSError, data_directory: Path) -> str | None:
    """Return what the operator can do about `error`, or None if its cause is unknown."""
    if error.errno in _ADVICE_BY_ERRNO:
        return _ADVICE_BY_ERRNO[error.errno]
    if error.errno in _DISK_ERRNOS or str(data_directory) in str(error):
        return (
            f"Check the disk and permissions of {data_directory}, "
            f"run `tidelog check {data_directory}`"
        )
    return None


def _get_repair_advice(settings: Settings) -> str:
    from_peers = (
        f"start this node again, and run `tidelog members replace {settings.node_id}` "
        "with the --address of another node"
    )
    if len(settings.peers) > 1:
        return f"To repair it from its peers: move {settings.data_directory} away, {from_peers}"
    # With corrupt data, it is unknown whether this node has gained peers.
    return (
        f"To repair it: move {settings.data_directory} away, and run "
        f"`tidelog restore BACKUP --data {settings.data_directory}`. "
        f"If it has peers, instead name them in --peers, {from_peers}"
    )


def _raise_descriptor_limit(requested_count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed_count = (
        requested_count if hard == resource.RLIM_INFINITY else min(requested_count, hard)
    )
    if 0 <= soft < allowed_count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed_count, hard))


def _tune_garbage_collector() -> None:
    """Reference counting frees requests, so collect cycles rarely, and skip startup objects."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    gc.enable()
