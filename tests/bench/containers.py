"""Runs nodes in Docker containers, so that each can be given a CPU quota.

The image is empty. A container mounts the host's system and Python directories read-only and uses
the host's network, so it runs the same build at the same address as a node outside Docker.
"""

import io
import json
import os
import secrets
import subprocess
import tarfile
from pathlib import Path

from tests.bench.resp import BenchError
from tests.support.cluster import PYTHON
from tests.support.redis import require_program

_SYSTEM_DIRECTORIES = ["/bin", "/etc", "/lib", "/lib64", "/usr"]
_PRINT_PYTHON_DIRECTORIES = (
    "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix, *filter(None, sys.path)]))"
)


def run_docker(*args, input=None):
    result = subprocess.run(
        [require_program("docker"), *map(str, args)], input=input, capture_output=True
    )
    if result.returncode != 0:
        raise BenchError(f"docker {args[0]} failed: {result.stderr.decode().strip()}")
    return result.stdout.decode().strip()


class NodeContainers:
    """A context manager that removes its containers and its image on exit."""

    def __init__(self, data_directory):
        self._image = f"tidelog-bench-{secrets.token_hex(4)}"
        self._names_by_node = {}
        output = subprocess.check_output([PYTHON, "-c", _PRINT_PYTHON_DIRECTORIES])
        directories = {*_SYSTEM_DIRECTORIES, str(Path(PYTHON).parent), *json.loads(output)}
        self._mounts = [f"--volume={path}:{path}:ro" for path in directories if os.path.isdir(path)]
        self._mounts.append(f"--volume={data_directory}:{data_directory}")

    def __enter__(self):
        archive = io.BytesIO()
        tarfile.open(fileobj=archive, mode="w").close()
        run_docker("import", "-", self._image, input=archive.getvalue())
        return self

    def __exit__(self, *exc_info):
        if container_ids := run_docker("ps", "-aq", f"--filter=ancestor={self._image}").split():
            run_docker("rm", "--force", *container_ids)
        run_docker("image", "rm", self._image)

    def add_node(self, node):
        """Make the `NodeProcess` start in a container, with its cluster's environment."""
        name = self._names_by_node[node] = f"{self._image}-{len(self._names_by_node)}"
        node.launcher = [
            *("docker", "run", "--interactive", "--network=host", "--tmpfs=/tmp", f"--name={name}"),
            f"--user={os.getuid()}:{os.getgid()}",
            *(f"--env={variable}" for variable in ["PYTHONPATH", *node.cluster.env]),
            *self._mounts,
            self._image,
        ]

    def set_cpu_quota(self, cpu_count):
        """Limit each node to `cpu_count` cores. Starting under the limit would only be slower."""
        run_docker("update", f"--cpus={cpu_count}", *self._names_by_node.values())

    def get_pid(self, node):
        return int(run_docker("inspect", "--format={{.State.Pid}}", self._names_by_node[node]))
