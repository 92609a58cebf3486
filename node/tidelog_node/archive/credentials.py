"""Finds the S3 credentials, and removes them from the text of errors."""

import configparser
import os
import re
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Final

from tidelog_node.archive.errors import ArchiveError
from tidelog_node.settings import ArchiveLocation

_KEYS: Final = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token")
_MAX_ERROR_LENGTH: Final = 400
# Their removal leaves the request and the cause of its failure.
_LIBRARY_DETAILS: Final = (
    r"Generic S3 error: |Error performing (list request: )?"
    r"| in [\d.]+\w?s(, after \d+ retries, max_retries: \d+, retry_timeout: \w+)?(?=\s+- )"
)


@dataclass(frozen=True, repr=False)
class AccessKey:
    """Static credentials. `token` is empty unless they are temporary."""

    key_id: str
    secret: str
    token: str


def load_access_key(location: ArchiveLocation) -> AccessKey | None:
    """Return None only if the operator has allowed requests for the machine's IAM role."""
    if location.credentials_file is not None:
        source, values = str(location.credentials_file), _read_profile(location.credentials_file)
    elif location.uses_iam_role:
        return None
    else:
        source = "the environment"
        values = [os.environ.get(key.upper(), "").strip() for key in _KEYS]
    if not all(values[:2]):
        raise ArchiveError(
            f"{source} has no credentials for {location.url}; set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY, --archive-credentials-file or --archive-iam-role"
        )
    if not re.fullmatch("[ -~]*", "".join(values)):
        raise ArchiveError(f"the credentials in {source} contain other than printable ASCII")
    return AccessKey(*values)


def describe_error(error: Exception, access_key: AccessKey | None) -> str:
    """Return one line about a failed request, without the credentials that a server may echo."""
    text, _, debug_text = str(error).partition("Debug source:")
    text = re.sub(_LIBRARY_DETAILS, "", text)
    # An error document can quote the whole request, with a role's token. Its code is sufficient.
    if body := re.search(r"<\??[A-Za-z]", text):
        code = re.search(r"<Code>(\w{1,64})</Code>", text)
        text = text[: body.start()] + (code[1] if code else "")
    elif causes := re.findall(r'(?:message|error): "([^"]+)"', debug_text):
        text += f"({causes[-1]})"
    for secret in sorted(astuple(access_key), key=len, reverse=True) if access_key else ():
        text = text.replace(secret, "[redacted]") if secret else text
    return " ".join(text.split())[:_MAX_ERROR_LENGTH]


def _read_profile(path: Path) -> list[str]:
    parser = configparser.ConfigParser(interpolation=None)
    try:
        parser.read_string(path.read_text())
    except OSError as error:
        raise ArchiveError(f"cannot read {path}: {error.strerror}") from None
    except (configparser.Error, UnicodeError):  # Their messages quote the file.
        raise ArchiveError(f"{path} is not an AWS credentials file with [default]") from None
    return [parser.get("default", key, fallback="") for key in _KEYS]
