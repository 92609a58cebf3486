"""The released build, against which these tests check the current one."""

import pytest

from tests.upgrade.released import build_release


@pytest.fixture(scope="session")
def released():
    return build_release()
