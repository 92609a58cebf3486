"""Cluster versions. Each names a set of log entries, their results, and peer messages.

A cluster runs at the highest version that all its members support. A change to what a logged
command does, or to the records that it writes, needs a new version. See docs/contributing.md.
"""

from typing import Final

VERSION_1: Final = 1
VERSION_2: Final = 2
MAX_CLUSTER_VERSION: Final = VERSION_2
