"""The monotonic clock, without the lookup by name that compiled code does for an import."""

from time import monotonic
from typing import Final

_MONOTONIC: Final = monotonic


def read_monotonic_seconds() -> float:
    return _MONOTONIC()
