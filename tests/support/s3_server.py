"""A real S3 server, MinIO, on a loopback port."""

import secrets
import shutil
import signal
import subprocess
from contextlib import closing
from http.client import HTTPConnection

import pytest
from obstore.store import S3Store

from tests.support.cluster import HOST, allocate_ports, wait_until

BUCKET = "backups"


class S3Server:
    """A context manager. `env` has the variables with which Tidelog reaches the bucket."""

    def __init__(self, path):
        self._program = shutil.which("minio") or pytest.skip(
            "minio is not on PATH; install conda-forge's minio-server"
        )
        self._path = path
        [self._port] = allocate_ports(1)
        self.env = {
            "TIDELOG_ARCHIVE_ENDPOINT": f"http://{HOST}:{self._port}",
            "AWS_ACCESS_KEY_ID": secrets.token_hex(10),
            "AWS_SECRET_ACCESS_KEY": secrets.token_hex(20),
            "NO_PROXY": HOST,
        }

    def __enter__(self):
        (self._path / "data" / BUCKET).mkdir(parents=True)
        env = {
            "HOME": str(self._path),
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",  # Otherwise it contacts its vendor.
        }
        command = [self._program, "server", self._path / "data", f"--address={HOST}:{self._port}"]
        with (self._path / "minio.log").open("wb") as log:
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        try:
            wait_until(self._is_ready, timeout=60, interval=0.05)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()

    def list_names(self, prefix):
        store = S3Store(
            BUCKET,
            aws_endpoint_url_s3=self.env["TIDELOG_ARCHIVE_ENDPOINT"],
            access_key_id=self.env["AWS_ACCESS_KEY_ID"],
            secret_access_key=self.env["AWS_SECRET_ACCESS_KEY"],
            client_options={"allow_http": True},
        )
        return [item["path"] for item in store.list(prefix).collect()]

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)

    def _is_ready(self):
        assert self._process.poll() is None, (self._path / "minio.log").read_text()
        try:
            with closing(HTTPConnection(HOST, self._port, timeout=5)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
        except OSError:
            return False
