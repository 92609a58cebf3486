"""A node skips the slow parts of its libraries' imports, and leaves no trace of that."""

import subprocess

import trustme

from tests.support.cluster import PYTHON, build_environment

PROGRAM = """
import os, sys
from tidelog_node.cli.server_libraries import import_server_libraries
import_server_libraries()
import aiohttp.connector, tidelog_node.server.process
print("rich" in sys.modules, aiohttp.connector._SSL_CONTEXT_VERIFIED.cert_store_stats()["x509"])
import rich.console
print(os.environ["SSL_CERT_FILE"])
"""


def test_server_imports_neither_rich_nor_root_certificates(tmp_path):
    path = tmp_path / "ca.pem"
    trustme.CA().cert_pem.write_to_path(path)
    env = build_environment({"SSL_CERT_FILE": path})
    output = subprocess.check_output([PYTHON, "-c", PROGRAM], env=env, text=True)
    assert output.splitlines() == ["False 0", str(path)]
