"""The `tidelog` command group, which loads each module's `COMMANDS` on demand."""

from collections.abc import Iterator
from importlib import import_module

import click

# Searched in this order, so that `tidelog serve` starts without importing the other commands.
_MODULES = (
    "serve",
    "up",
    "members",
    "shards",
    "backup",
    "repair",
    "shrink",
    "reset_admin",
    "status",
    "inspection",
    "add",
    "read",
    "policies",
    "delivery",
    "recurring",
    "import_streams",
)


def _iterate_commands() -> Iterator[click.Command]:
    for module in _MODULES:
        yield from import_module(f"tidelog_node.cli.{module}").COMMANDS


class _LazyGroup(click.Group):
    """A group that imports command modules only until it finds the requested command."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [str(command.name) for command in _iterate_commands()]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        # click suggests corrections for a mistyped name from the commands that were added.
        for command in _iterate_commands():
            self.add_command(command)
            if command.name == cmd_name:
                return command
        return None


@click.group(
    cls=_LazyGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="tidelog")
def main() -> None:
    """Redis Streams that never lose an acknowledged entry.

    Try `tidelog up`, then `redis-cli XADD orders '*' item rope`.
    """
