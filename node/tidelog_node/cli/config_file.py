"""`--config`: a TOML file with defaults for the options of `tidelog serve`."""

import tomllib
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Final

import click

from tidelog_node.cli.text_files import read_text_file
from tidelog_node.limits import MIB

_MAX_FILE_BYTES: Final = MIB


def read_config_file(path: Path, command: click.Command) -> dict[str, Any]:
    """Return the values for `command`, by parameter name. An error names its key."""
    text = read_text_file(path, _MAX_FILE_BYTES, "a configuration file")
    try:
        table = tomllib.loads("\n".join(text.split("\r\n")).replace("\r", "\n"))
    except tomllib.TOMLDecodeError as error:
        raise click.UsageError(f"{path} is not valid TOML: {error}") from None
    options = {
        option.opts[0].removeprefix("--"): option
        for option in command.params
        if isinstance(option, click.Option) and option.expose_value
    }
    values: dict[str, Any] = {}
    for key, value in table.items():
        flag = key.lower().replace("_", "-")
        try:
            if flag not in options:
                suggestions = get_close_matches(flag, options, 1)
                hint = f"did you mean {suggestions[0]}?" if suggestions else "see --help"
                raise click.BadParameter(f"there is no such option; {hint}")
            name = str(options[flag].name)
            if name in values:
                raise click.BadParameter("the option is set twice")
            values[name] = _convert_value(options[flag], value, path.parent)
        except click.BadParameter as error:
            raise click.UsageError(f"{path}: {key}: {error.message}") from None
    return values


def _convert_value(option: click.Option, value: object, directory: Path) -> object:
    if option.is_flag != isinstance(value, bool):
        raise click.BadParameter("it takes true or false" if option.is_flag else "it takes a value")
    if isinstance(value, dict):
        value = [f"{name}={item}" for name, item in value.items()]
    if option.type is click.STRING and not isinstance(value, str):
        raise click.BadParameter("it takes a string in quotes")
    text = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if not text:
        return None  # Like an empty variable, it counts as unset.
    if isinstance(option.type, click.Path):
        text = str(directory / text)
    option.type.convert(text, None, None)
    return text
