"""What the benchmarks' command lines share."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import click
import pytest

from tests.bench.resp import BenchError
from tests.bench.servers import start_systems

DATA_OPTION = click.option(
    "--data", type=click.Path(exists=True, file_okay=False), help="The disk to use."
)


@contextmanager
def create_data_directory(parent):
    """Yield a temporary directory. A wrong reply or a missing program becomes a CLI error."""
    with tempfile.TemporaryDirectory(prefix="tidelog-bench-", dir=parent) as directory:
        try:
            yield Path(directory).resolve()
        except (BenchError, pytest.skip.Exception) as error:
            raise click.ClickException(str(error)) from error


@contextmanager
def start_temporary_systems(names, parent):
    with (
        create_data_directory(parent) as directory,
        start_systems(directory / "systems", names) as systems,
    ):
        yield systems


def alternate_order(items, rounds):
    """Repeat `items`, reversed every other round, so that a drift in speed favours none."""
    return [item for index in range(rounds) for item in list(items)[:: -1 if index % 2 else 1]]
