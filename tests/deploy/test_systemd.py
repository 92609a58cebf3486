"""The systemd unit: its syntax, and its commands run as processes."""

import shlex
import shutil
import subprocess
from configparser import ConfigParser
from pathlib import Path

import pytest

from tests.support.cluster import TIDELOG_COMMAND, Cluster, build_environment, wait_until

UNIT_TEXT = (Path(__file__).parents[2] / "deploy/systemd/tidelog.service").read_text()


def test_unit_is_valid_and_starts_at_boot_after_the_network(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    path = tmp_path / "etc/systemd/system/tidelog.service"
    path.parent.mkdir(parents=True)
    path.write_text(UNIT_TEXT.replace("/opt/tidelog/bin/tidelog", TIDELOG_COMMAND[0]))
    result = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    subprocess.run(["systemctl", "--root", tmp_path, "enable", "tidelog"], check=True)
    assert (path.parent / "multi-user.target.wants/tidelog.service").is_symlink()
    assert "Wants=network-online.target\nAfter=network-online.target" in UNIT_TEXT


def test_commands_of_the_unit_start_and_reload_a_node(tmp_path):
    unit = ConfigParser(interpolation=None)
    unit.read_string(UNIT_TEXT.replace("/etc/tidelog", str(tmp_path)))
    service = unit["Service"]
    [node] = Cluster(tmp_path, size=1).nodes
    options = node.build_arguments()[1:]
    lines = [
        f'{flag[2:]} = "{value}"' for flag, value in zip(options[::2], options[1::2], strict=True)
    ]
    (tmp_path / "tidelog.toml").write_text("\n".join(lines))
    name, _, value = service["Environment"].partition("=")
    environment = build_environment({name: tmp_path / value.lstrip("/")})
    command = [*TIDELOG_COMMAND, *shlex.split(service["ExecStart"])[1:]]
    with node.log_path.open("w") as log:
        node.process = subprocess.Popen(command, env=environment, stderr=log)
    try:
        node.wait_ready()
        reload_command = service["ExecReload"].replace("$MAINPID", str(node.process.pid))
        subprocess.run(shlex.split(reload_command), check=True)
        wait_until(lambda: "reloaded the configuration" in node.read_log())
    finally:
        node.process.terminate()
    assert node.process.wait(30) == 0
    assert (tmp_path / "var/lib/tidelog/identity").exists()
