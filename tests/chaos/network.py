"""A private network of namespaces, one for each node, whose links can be cut one way at a time.

The calling process must be in a fresh namespace of its own, which holds the bridge and the
clients. The namespaces have no names or external routes, and end with their last process.
"""

import os
import shutil
import socket
import subprocess

from tests.support.cluster import wait_until

# Packets on a cut link go to an unassigned MAC address. They are dropped without an error, as in a
# real partition.
BLACKHOLE_MAC_ADDRESS = "02:00:00:00:00:fe"


def get_unavailable_reason():
    """Return why this machine cannot create network namespaces, or None if it can."""
    if missing := [tool for tool in ("ip", "unshare", "nsenter") if not shutil.which(tool)]:
        return f"needs iproute2 and util-linux (no {', '.join(missing)})"
    probe_command = "ip link add hub type bridge && ip link add port0 type veth peer name eth0"
    if subprocess.run(
        ["unshare", "--net", "sh", "-c", probe_command], capture_output=True
    ).returncode:
        return "needs root, to make network namespaces with a bridge"
    return None


def _run_ip(command, launcher=()):
    subprocess.run([*launcher, "ip", *command.split()], check=True)


class NamespaceNetwork:
    """A context manager that gives each node a network namespace, joined by a bridge."""

    def __init__(self, nodes):
        self._nodes = nodes
        self._holders = []
        self._cut_links = set()

    def __enter__(self):
        assert not os.path.samefile("/proc/self/ns/net", f"/proc/{os.getppid()}/ns/net"), (
            f"refusing to change a shared network: {socket.if_nameindex()}"
        )
        _run_ip("link add hub type bridge")
        _run_ip("address add 10.77.0.254/24 dev hub")
        _run_ip("link set hub up")
        for node in self._nodes:
            self._attach_node(node)
        return self

    def __exit__(self, *error):
        for holder in self._holders:
            holder.communicate()

    def _attach_node(self, node):
        # `cat` keeps the namespace while the node is down, and ends when this process does.
        holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        self._holders.append(holder)
        namespace = f"/proc/{holder.pid}/ns/net"
        wait_until(lambda: not os.path.samefile(namespace, "/proc/self/ns/net"))
        node.host = f"10.77.0.{node.id}"
        node.launcher = ["nsenter", f"--net={namespace}"]
        _run_ip(f"link add port{node.id} type veth peer name eth0 netns {holder.pid}")
        _run_ip(f"link set port{node.id} master hub up")
        for command in (
            f"address add {node.host}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
        ):
            _run_ip(command, node.launcher)

    def cut_link(self, sender, receiver):
        """Drop the packets from `sender` to `receiver`. Clients can still reach both."""
        _run_ip(
            f"neigh replace {receiver.host} lladdr {BLACKHOLE_MAC_ADDRESS} dev eth0 nud permanent",
            sender.launcher,
        )
        self._cut_links.add((sender, receiver))

    def heal(self):
        while self._cut_links:
            sender, receiver = self._cut_links.pop()
            _run_ip(f"neigh del {receiver.host} dev eth0", sender.launcher)


def enable_loopback():
    _run_ip("link set lo up")
