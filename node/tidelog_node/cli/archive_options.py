"""The options that locate an archive and configure the archiving of a node."""

from collections.abc import Callable
from typing import Any, Final

import click

from tidelog_node.cli.options import F, env_option
from tidelog_node.cli.server_parameters import PATH, ParsedType
from tidelog_node.cli.stream_parameters import DURATION, format_duration
from tidelog_node.settings import ArchiveLocation, ArchiveSettings

_MIN_DURATION_MS: Final = 50


def _parse_period(text: str) -> int:
    duration_ms: int = DURATION.convert(text, None, None)
    if duration_ms < _MIN_DURATION_MS:
        raise ValueError(f"it must be at least {format_duration(_MIN_DURATION_MS)}")
    return duration_ms


def _create_period_option(name: str, help: str) -> Callable[[F], F]:
    default = format_duration(getattr(ArchiveSettings, f"{name.replace('-', '_')}_ms"))
    period_type = ParsedType("duration", _parse_period)
    return env_option(f"--archive-{name}", type=period_type, default=default, help=help)


def add_store_options(command: F) -> F:
    """Add the options that every command needs to reach an s3:// archive."""
    for add_option in (
        env_option(
            "--archive-iam-role",
            is_flag=True,
            help="Get S3 credentials from the instance's or the pod's IAM role.",
        ),
        env_option(
            "--archive-credentials-file",
            type=PATH,
            help="An AWS credentials file, instead of the AWS_* variables.",
        ),
        env_option(
            "--archive-region",
            type=ParsedType("region", ArchiveLocation.parse_region),
            help="The region of the S3 bucket.",
        ),
        env_option(
            "--archive-endpoint",
            type=ParsedType("url", ArchiveLocation.parse_endpoint),
            help="The S3 server, if it is not AWS.",
        ),
    ):
        command = add_option(command)
    return command


def add_archive_options(command: F) -> F:
    for add_option in (
        add_store_options,
        _create_period_option("interval", "The time between uploads of the log."),
        _create_period_option("snapshot-interval", "The time between snapshots in the archive."),
        _create_period_option("retention", "How far back the archive can be restored."),
        env_option(
            "--archive",
            type=ParsedType("url", ArchiveLocation.parse_url),
            help="Back up continuously to s3://BUCKET/PREFIX or file:///PATH.",
        ),
    ):
        command = add_option(command)
    return command


def is_archive_url(source: str) -> bool:
    return "://" in source


def build_archive_location(url: str, options: dict[str, Any]) -> ArchiveLocation:
    if options["archive_iam_role"] and options["archive_credentials_file"]:
        raise click.UsageError(
            "both --archive-iam-role and --archive-credentials-file are set; choose one"
        )
    try:
        url = ArchiveLocation.parse_url(url)
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    return ArchiveLocation(
        url,
        options["archive_endpoint"] or "",
        options["archive_region"] or "",
        options["archive_credentials_file"],
        options["archive_iam_role"],
    )


def build_archive_settings(options: dict[str, Any]) -> ArchiveSettings | None:
    if not options["archive"]:
        return None
    return ArchiveSettings(
        build_archive_location(options["archive"], options),
        options["archive_retention"],
        options["archive_snapshot_interval"],
        options["archive_interval"],
    )
