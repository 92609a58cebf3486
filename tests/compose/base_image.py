"""A substitute for the official slim Python image, for machines that cannot pull images.

It is built once from Debian packages, and tagged with a hash of its inputs.
"""

import hashlib
import os
import shutil
import ssl
import subprocess
import tempfile
from pathlib import Path

SUITE = "bookworm"
# Like the official image, it has Python's headers and venv, and no compiler.
PACKAGES = "ca-certificates,libpython3-dev,python-is-python3,python3-venv"
CA_BUNDLE_PATH = "/etc/ssl/certs/ca-certificates.crt"


def build_base_image():
    """Return the image's name, building it if needed. Return None if it cannot be built."""
    # The image trusts this machine's certificate authorities, so a package mirror works in it.
    host_ca_bundle = Path(ssl.get_default_verify_paths().cafile or CA_BUNDLE_PATH)
    build_inputs = f"{SUITE} {PACKAGES} ".encode() + host_ca_bundle.read_bytes()
    name = f"tidelog-test-base:{hashlib.sha256(build_inputs).hexdigest()[:12]}"
    if subprocess.run(["docker", "image", "inspect", name], capture_output=True).returncode == 0:
        return name
    if not shutil.which("mmdebstrap") or os.geteuid() != 0:
        return None
    with tempfile.TemporaryDirectory() as directory:
        archive = Path(directory, "root.tar")
        command = ["mmdebstrap", "--quiet", "--variant=apt", f"--include={PACKAGES}"]
        command += [
            f"--dpkgopt=path-exclude=/usr/share/{part}/*" for part in ("doc", "locale", "man")
        ]
        command += [f"--customize-hook=upload {host_ca_bundle.resolve()} {CA_BUNDLE_PATH}"]
        subprocess.run([*command, SUITE, archive], check=True, timeout=900)
        changes = ["--change", f"ENV LANG=C.UTF-8 PIP_CERT={CA_BUNDLE_PATH}"]
        subprocess.run(["docker", "import", *changes, archive, name], check=True, timeout=900)
    return name
