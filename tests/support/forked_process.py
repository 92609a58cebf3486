"""Starts `tidelog` processes by forking, as imports take most of the CPU time of a normal start."""

import itertools
import json
import os
import select
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

# Forks share their server's hash seed. Consecutive starts use different servers, so that replicas
# still diverge if they depend on the order of a set.
_SERVER_COUNT = 3
# These variables are read after the imports, so they may differ from the server's.
_RUNTIME_VARIABLE_PREFIXES = ("TIDELOG_", "AWS_", "XDG_", "PYTEST_")


class ForkedProcess:
    """The part of `subprocess.Popen` that tests use. Its standard input is a pipe."""

    def __init__(self, control, args, env, cwd, stdout_descriptor, stderr_descriptor):
        self.args = args
        self.returncode = None
        (status_reader, status_writer), (stdin_reader, stdin_writer) = os.pipe(), os.pipe()
        request = {"args": args, "env": env, "cwd": os.path.abspath(cwd or ".")}
        descriptors = [status_writer, stdin_reader, stdout_descriptor, stderr_descriptor]
        socket.send_fds(control, [json.dumps(request).encode()], descriptors)
        os.close(status_writer)
        os.close(stdin_reader)
        self.stdin = os.fdopen(stdin_writer, "wb")
        self._status = os.fdopen(status_reader, "rb", buffering=0)
        self.pid = int(self._status.readline())

    def wait(self, timeout=None):
        if self.returncode is None:
            poller = select.poll()
            poller.register(self._status, select.POLLIN)
            if not poller.poll(None if timeout is None else timeout * 1000):
                raise subprocess.TimeoutExpired(self.args, timeout)
            with self._status:
                self.returncode = int(self._status.readline())
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def send_signal(self, signal_number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


class ForkServers:
    """Runs fork_server.py. The servers exit when this process closes their sockets, or exits."""

    def __init__(self, python, env):
        self._python = python
        self._env = env
        self._servers = []
        self._server_indexes = itertools.cycle(range(_SERVER_COUNT))
        self._lock = threading.Lock()

    def close(self):
        for control, server in self._servers:
            control.close()
            server.wait()

    def supports_environment(self, env):
        """Return False if `env` needs a new interpreter, as LD_PRELOAD and PYTHONPATH do."""
        return _get_startup_variables(env) == _get_startup_variables(self._env)

    def start(self, args, env, stdout, stderr, cwd=None):
        with self._lock:
            index = next(self._server_indexes)
            if index == len(self._servers):
                self._start_server()
        control, _ = self._servers[index]
        return ForkedProcess(control, args, env, cwd, stdout.fileno(), stderr.fileno())

    def _start_server(self):
        control, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        command = [self._python, "-P", Path(__file__).with_name("fork_server.py")]
        with server_end:
            server = subprocess.Popen(
                command, env=self._env, stdin=server_end, stdout=subprocess.DEVNULL
            )
        self._servers.append((control, server))

    def run(self, args, env, input, timeout, text, cwd):
        """Like `subprocess.run` with `capture_output`."""
        read_mode = "r" if text else "rb"
        (stdout_reader, stdout), (stderr_reader, stderr) = (_open_pipe(read_mode) for _ in range(2))
        with stdout, stderr:
            process = self.start(args, env, stdout, stderr, cwd)
        with stdout_reader, stderr_reader, ThreadPoolExecutor() as pool:
            pool.submit(_write_input, process.stdin, input or b"")
            outputs = [pool.submit(reader.read) for reader in (stdout_reader, stderr_reader)]
            try:
                process.wait(timeout)
            finally:
                process.kill()
        return subprocess.CompletedProcess(
            args, process.returncode, *(output.result() for output in outputs)
        )


def _open_pipe(read_mode):
    reader, writer = os.pipe()
    return os.fdopen(reader, read_mode), os.fdopen(writer, "wb")


def _write_input(stdin, data):
    with suppress(BrokenPipeError), stdin:
        stdin.write(data.encode() if isinstance(data, str) else data)


def _get_startup_variables(env):
    return {name: env[name] for name in env if not name.startswith(_RUNTIME_VARIABLE_PREFIXES)}
