"""`tidelog import`: the options, the progress bar and the report."""

import os
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tidelog_node.cli.errors import CliError, ExitCode
from tidelog_node.cli.options import DEFAULTS, env_option
from tidelog_node.cli.output import create_progress_bar, json_option, print_json
from tidelog_node.cli.secrets import find_secret
from tidelog_node.cli.server_parameters import PATH
from tidelog_node.text import escape_unprintable

if TYPE_CHECKING:
    from tidelog_node.migration.results import ImportResult

_TYPE_NAMES = ("stream", "string", "hash", "list", "set", "zset")
# The summary text for each outcome.
_SUMMARIES = {
    "identical": "verified as identical",
    "behind": "changed in the source meanwhile: run this again to catch up",
    "refused": "not imported",
    "left over": "no longer in the source: --prune deletes such copies",
    "pruned": "no longer in the source, and deleted",
    "skipped": "skipped: --type selects the types to import",
}


@click.command("import")
@click.argument("source")
@env_option(
    "--to",
    default=f"redis://{DEFAULTS.resp}",
    metavar="URL",
    help="The RESP address of any Tidelog node, as your applications will use it.",
)
@click.option("--match", default="*", metavar="PATTERN", help="Only keys that match this glob.")
@click.option(
    "--type",
    "selected_types",
    type=click.Choice([*_TYPE_NAMES, "all"]),
    multiple=True,
    default=["stream"],
    show_default=True,
    help="A type of key to copy. It may be repeated.",
)
@click.option(
    "--quick", is_flag=True, help="Compare a stream's old entries only if the lengths differ."
)
@click.option("--prune", is_flag=True, help="Delete unused copies of deleted source keys.")
@json_option
@env_option("--source-user", help="The source's user, if it is not in its URL.")
@env_option("--source-password", help="The source's password, if it is not in its URL.")
@env_option("--user", help="Tidelog's user, if it is not in the URL.")
@env_option("--password", help="Tidelog's password, if it is not in the URL.")
@env_option("--password-file", type=PATH, help="A file that contains Tidelog's password.")
@env_option("--secrets-dir", type=PATH, help="A node's directory of generated secrets.")
def import_streams(
    source: str,
    to: str,
    match: str,
    selected_types: tuple[str, ...],
    quick: bool,
    prune: bool,
    as_json: bool,
    source_user: str | None,
    source_password: str | None,
    user: str | None,
    password: str | None,
    password_file: Path | None,
    secrets_dir: Path | None,
) -> None:
    """Copy streams, or keys of any type, from a live Redis.

    SOURCE is a URL such as redis://host:6379, of Redis 6.2 or later, or of any node of a Redis
    Cluster. If it has no database number, every database is copied. Run the command again to catch
    up. It never writes to the source, and overwrites only its own unmodified copies.
    """
    from tidelog_node.migration.connection import (
        AccessDeniedError,
        RedisConnection,
        ServerError,
        UnreachableError,
    )
    from tidelog_node.migration.importer import Migration

    password = find_secret("password", password, password_file, secrets_dir) or None
    type_names = [name for name in _TYPE_NAMES if {name, "all"} & {*selected_types}]
    counts: Counter[str] = Counter()
    try:
        with (
            closing(
                RedisConnection("source", source, source_password, source_user)
            ) as source_connection,
            closing(RedisConnection("target", to, password, user)) as target_connection,
            create_progress_bar() as bar,
        ):
            task = bar.add_task("Listing keys", total=None)
            migration = Migration(
                source_connection, target_connection, os.fsencode(match), type_names
            )
            for db, key_count in migration.excluded_key_counts.items():
                keys = _format_count(key_count, "key")
                print(f"db {db} has {keys}, and is not the one that SOURCE names", file=sys.stderr)
            bar.update(task, description="Copying and comparing", total=migration.total_entries)
            results = migration.run(
                quick, prune, lambda completed_count: bar.update(task, completed=completed_count)
            )
            with closing(results):
                for result in results:
                    counts[result.outcome.value] += 1
                    unit = "entries" if result.type_name == "stream" else "elements"
                    counts[unit] += result.stats.entries_copied
                    counts["pending"] += result.stats.pending_copied
                    if as_json:
                        print_json([_format_result(result)])
                    elif result.reason:
                        line = f"{escape_unprintable(result.key)} (db {result.db}): {result.reason}"
                        print(escape_unprintable(line), file=sys.stderr)
    except UnreachableError as error:
        raise CliError(str(error), ExitCode.UNAVAILABLE) from None
    except AccessDeniedError as error:
        raise CliError(str(error), ExitCode.DENIED) from None
    except ServerError as error:
        raise CliError(str(error)) from None
    if not as_json:
        _print_summary(counts, type_names == ["stream"])
    if counts["refused"]:
        raise SystemExit(ExitCode.REJECTED)


def _format_result(result: "ImportResult") -> dict[str, object]:
    return {
        "db": result.db,
        "stream": escape_unprintable(result.key),
        "type": result.type_name,
        "outcome": result.outcome.value,
        "entries_copied": result.stats.entries_copied,
        "pending_copied": result.stats.pending_copied,
        "reason": result.reason or None,
    }


def _print_summary(counts: Counter[str], is_streams_only: bool) -> None:
    noun = "stream" if is_streams_only else "key"
    if not counts:
        click.echo(f"The source has no {noun}s that match.")
        return
    totals = f"Entries copied: {counts['entries']:,}. Pending entries: {counts['pending']:,}."
    if not is_streams_only:
        totals += f" Elements of other types: {counts['elements']:,}."
    click.echo(totals)
    for outcome, summary in _SUMMARIES.items():
        if count := counts[outcome]:
            click.echo(
                f"{_format_count(count, 'key' if outcome == 'skipped' else noun)} {summary}."
            )


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


COMMANDS: list[click.Command] = [import_streams]
