"""Injects faults into a node's fsync and fdatasync calls, with strace."""

import shutil
import subprocess
from contextlib import contextmanager

from tests.support.cluster import TIDELOG_COMMAND, build_environment, wait_until

_SYNC_SYSCALLS = "fsync,fdatasync"


def get_unavailable_reason():
    """Return why strace cannot attach to this process's children, or None if it can."""
    if not shutil.which("strace"):
        return "strace is not on PATH"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        command = ["strace", "-e", "trace=none", "-p", str(child.pid)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
            first_line = tracer.stderr.readline().strip()
            child.stdin.close()
            tracer.communicate()
    return None if first_line.endswith("attached") else f"strace cannot attach: {first_line}"


def _build_strace_command(fault, paths):
    path_filters = [f"--trace-path={path.resolve()}" for path in paths]
    return [
        "strace",
        "-f",
        "-y",
        f"--trace={_SYNC_SYSCALLS}",
        f"--inject={_SYNC_SYSCALLS}:{fault}:when=1",
        *path_filters,
    ]


@contextmanager
def inject_sync_error(node, paths):
    """Make the running node's next sync of one of `paths` fail with EIO.

    It fails only once, as on Linux, where a retry would falsely succeed.
    """
    trace_path = node.log_path.with_suffix(".strace")
    with trace_path.open("wb") as output:
        command = [*_build_strace_command("error=EIO", paths), "-p", str(node.process.pid)]
        tracer = subprocess.Popen(command, stderr=output)
    try:
        wait_until(lambda: "attached" in trace_path.read_text())
        yield
    finally:
        tracer.terminate()
        tracer.wait()
    # strace counts calls per thread, so a retry on another thread would also have failed.
    assert trace_path.read_text().count("(INJECTED)") == 1, trace_path.read_text()


def start_with_kill_at_sync(node, path):
    """Start `node`, and kill it at its first sync of `path`."""
    # With -D the node remains this process's child, so its own exit code is reported.
    node.launcher = [*_build_strace_command("signal=KILL", [path]), "-D"]
    try:
        node.start()
    finally:
        node.launcher = []


def run_cli_with_kill_at_sync(path, *args):
    """Run `tidelog ARGS`, and kill it at its first sync of `path`. Return its exit code."""
    command = [*_build_strace_command("signal=KILL", [path]), "-D", *TIDELOG_COMMAND, *args]
    return subprocess.run(command, env=build_environment(None), capture_output=True).returncode
