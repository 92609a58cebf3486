"""The fixture for tests that run commands in process."""

import pytest

from tests.support.machine import LocalMachine


@pytest.fixture
def machine(tmp_path):
    """An empty state machine with default settings."""
    with LocalMachine(tmp_path / "state") as machine:
        yield machine
