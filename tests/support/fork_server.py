"""A program that imports Tidelog once, and forks a `tidelog` process for each request.

Its standard input is a socket from forked_process.py. It imports nothing from `tests`, as
it runs in the interpreter of the installation under test.
"""

import gc
import json
import os
import signal
import socket
import sys
from importlib import import_module

MAX_REQUEST_BYTES = 2**20
PRELOADED_MODULES = ("server.process", "server.offline", "cli.backup_download")


def preload_modules():
    gc.disable()
    for name in PRELOADED_MODULES:
        import_module(f"tidelog_node.{name}")
    main = import_module("tidelog_node.cli.main").main
    main.list_commands(None)
    gc.freeze()  # A collection in a child would copy every page.
    gc.enable()
    return main


def serve_requests():
    """Return only in a new `tidelog` process, with its request and its standard descriptors."""
    control = socket.socket(fileno=0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, MAX_REQUEST_BYTES, 4)
        if not message:
            sys.exit()
        if os.fork() == 0:
            control.detach()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            fork_and_report_exit(descriptors[0], descriptors[1:])
            return json.loads(message), descriptors[1:]
        for descriptor in descriptors:
            os.close(descriptor)


def fork_and_report_exit(status_descriptor, standard_descriptors):
    """Return in the child. The parent writes the child's PID and exit code, and exits."""
    pid = os.fork()
    if pid == 0:
        os.close(status_descriptor)
        return
    try:
        for descriptor in standard_descriptors:
            os.close(descriptor)
        os.write(status_descriptor, b"%d\n" % pid)
        os.write(status_descriptor, b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    finally:
        os._exit(0)


def run_request(main, request, standard_descriptors):
    for target, descriptor in enumerate(standard_descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.setpgid(0, 0)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    main(request["args"], prog_name="tidelog")


if __name__ == "__main__":
    run_request(preload_modules(), *serve_requests())
