"""`tidelog shrink`: returns the free space inside a stopped node's data file to the file system."""

from pathlib import Path

import click
from rich.filesize import decimal

from tidelog_node.cli.errors import translate_file_errors
from tidelog_node.cli.output import show_spinner
from tidelog_node.cli.server_parameters import PATH, reject_cluster_directory


@click.command("shrink")
@click.argument("directory", type=PATH)
def shrink_data_file(directory: Path) -> None:
    """Rewrite the data file of a stopped node at the size of its data.

    Shrink one node at a time, and the cluster keeps serving. It needs free space for one copy of
    the data. If it fails or is interrupted, the data is unchanged.
    """
    from tidelog_node.server.offline import shrink_directory

    reject_cluster_directory(directory)
    with translate_file_errors(directory), show_spinner("Shrinking"):
        old_bytes, new_bytes = shrink_directory(directory)
    click.echo(f"The data file took {decimal(old_bytes)}, and now takes {decimal(new_bytes)}.")


COMMANDS: list[click.Command] = [shrink_data_file]
