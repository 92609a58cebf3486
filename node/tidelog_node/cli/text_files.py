"""Reads the small text files that operators write, as their editors and shells save them."""

import codecs
from pathlib import Path

import click


def read_text_file(path: Path, max_bytes: int, content_name: str) -> str:
    """Return the text without a byte order mark. `content_name` completes the error messages."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise click.ClickException(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise click.ClickException(f"{path} is over {max_bytes} bytes, too long for {content_name}")
    # PowerShell's > writes UTF-16.
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise click.ClickException(f"{path} is not UTF-8 text; save it as UTF-8") from None
