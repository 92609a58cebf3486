"""What the commands' options share: default values and TIDELOG_* environment variables."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from tidelog_node.settings import Settings

F = TypeVar("F", bound=Callable[..., Any])

DEFAULTS = Settings(data_directory=Path("tidelog-data"))


def env_option(flag: str, *names: str, **attributes: Any) -> Callable[[F], F]:
    """Like `click.option`, and also settable by a variable: TIDELOG_TLS_CA for --tls-ca."""
    variable = "TIDELOG_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(
        flag, *names, envvar=variable, show_envvar=True, show_default=True, **attributes
    )
