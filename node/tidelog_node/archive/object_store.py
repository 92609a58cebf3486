"""The objects under an archive's URL, in S3 or in a directory."""

import asyncio
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from tidelog_node.archive.credentials import AccessKey, describe_error, load_access_key
from tidelog_node.archive.errors import ArchiveError, MissingObjectError, ObjectStoreError
from tidelog_node.settings import ArchiveLocation
from tidelog_node.storage.files import sync_directory

if TYPE_CHECKING:  # Only a node that archives loads the library.
    from obstore.store import LocalStore, S3Store

# An upload gets this long, plus the time for its size at the minimum rate.
_UPLOAD_TIMEOUT_SECONDS: Final = 5.0
_MIN_UPLOAD_BYTES_PER_SECOND: Final = 64 * 1024
_REQUEST_TIMEOUT_SECONDS: Final = 30.0
_TRANSFER_TIMEOUT_SECONDS: Final = 3600.0
_PAGE_SIZE: Final = 1000
_FILE_WRITER_COUNT: Final = 4
_ENDPOINT_VARIABLES: Final = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


class ListedObject(NamedTuple):
    """`modified_ms` is Unix time on the store's clock."""

    name: str
    modified_ms: int


class ObjectStore:
    """Every request has a timeout. A failure raises ObjectStoreError."""

    def __init__(self, location: ArchiveLocation) -> None:
        self.url = location.url
        self._location = location
        self._access_key: AccessKey | None = None
        self._client: S3Store | LocalStore | None = None
        self._directory = location.get_directory()
        self._file_writers = ThreadPoolExecutor(_FILE_WRITER_COUNT, "archive-file")
        self._idle_file_writers = asyncio.Semaphore(_FILE_WRITER_COUNT)
        if self._directory is None:
            self._client = self._create_s3_client()

    async def put(self, name: str, data: bytes) -> None:
        """Create or replace an object, atomically and durably."""
        timeout_seconds = _UPLOAD_TIMEOUT_SECONDS + len(data) / _MIN_UPLOAD_BYTES_PER_SECOND
        async with self._request("write", timeout_seconds) as client:
            if self._directory is None:
                await client.put_async(name, data, use_multipart=False)
                return
            # A hung file system blocks its threads forever, so no data may queue behind them.
            await self._idle_file_writers.acquire()
            write = asyncio.wrap_future(
                self._file_writers.submit(_write_file, self._directory / name, data)
            )
            write.add_done_callback(lambda _: self._idle_file_writers.release())
            await asyncio.shield(write)

    async def get(self, name: str) -> bytes:
        async with self._request("read", _TRANSFER_TIMEOUT_SECONDS) as client:
            with suppress(FileNotFoundError):
                return bytes(await (await client.get_async(name)).bytes_async())
        raise MissingObjectError(f"{self.url}/{name}")

    async def list_objects(self, prefix: str, after: str | None = None) -> list[ListedObject]:
        """Return the objects in the directory `prefix` whose names follow `after`, in order."""
        objects: list[ListedObject] = []
        async with self._request("list") as client:
            pages = client.list(prefix, offset=after, chunk_size=_PAGE_SIZE)
        while True:
            async with self._request("list"):
                page = await anext(pages, None)
            if page is None:
                return sorted(objects)
            objects += [
                ListedObject(item["path"], int(item["last_modified"].timestamp() * 1000))
                for item in page
            ]

    async def list_directories(self) -> list[str]:
        async with self._request("list") as client:
            return sorted((await client.list_with_delimiter_async())["common_prefixes"])

    async def delete(self, names: Sequence[str]) -> None:
        for start in range(0, len(names), _PAGE_SIZE):
            async with self._request("delete from") as client:
                with suppress(FileNotFoundError):  # Another leader is pruning too.
                    await client.delete_async(names[start : start + _PAGE_SIZE])

    async def create_directory(self) -> None:
        """Create a file:// archive, but not its parent, which may be an unmounted volume."""
        if self._directory is not None:
            async with self._translate_errors("create", _REQUEST_TIMEOUT_SECONDS):
                await asyncio.wrap_future(
                    self._file_writers.submit(_create_directory, self._directory)
                )

    @asynccontextmanager
    async def _request(
        self, action: str, timeout_seconds: float = _REQUEST_TIMEOUT_SECONDS
    ) -> AsyncIterator["S3Store | LocalStore"]:
        async with self._translate_errors(action, timeout_seconds):
            if self._client is None and self._directory is not None:
                self._client = await asyncio.wrap_future(
                    self._file_writers.submit(_open_directory, self._directory)
                )
            self._client = self._client or self._create_s3_client()
            yield self._client

    @asynccontextmanager
    async def _translate_errors(self, action: str, timeout_seconds: float) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(timeout_seconds):
                yield
        except Exception as error:
            # The next request opens new connections, and reads the credentials again.
            self._client = None
            reason = describe_error(error, self._access_key) or "the request timed out"
            raise ObjectStoreError(f"cannot {action} {self.url}: {reason}") from None

    def _create_s3_client(self) -> "S3Store":
        from obstore.store import S3Store

        location = self._location
        access_key = self._access_key = load_access_key(location)
        options: dict[str, Any] = {"region": location.region} if location.region else {}
        endpoint = location.endpoint or _read_endpoint_variable()
        if endpoint:
            options["aws_endpoint_url_s3"] = endpoint
        if access_key is not None:
            # With a provider, the library never falls back to a metadata service.
            options["credential_provider"] = lambda: {
                "access_key_id": access_key.key_id,
                "secret_access_key": access_key.secret,
                "token": access_key.token or None,
                "expires_at": None,
            }
        bucket, _, prefix = location.url.removeprefix("s3://").partition("/")
        try:
            return S3Store(
                bucket,
                prefix=prefix or None,
                client_options={
                    "allow_http": endpoint.startswith("http://"),
                    "timeout": timedelta(seconds=_TRANSFER_TIMEOUT_SECONDS),
                    "read_timeout": timedelta(seconds=4 * _REQUEST_TIMEOUT_SECONDS),
                },
                retry_config={"max_retries": 3},
                **options,
            )
        except Exception as error:
            reason = describe_error(error, access_key)
            raise ArchiveError(f"cannot use {location.url}: {reason}") from None


def _read_endpoint_variable() -> str:
    for variable in _ENDPOINT_VARIABLES:
        if endpoint := os.environ.get(variable):
            try:
                return ArchiveLocation.parse_endpoint(endpoint)
            except ValueError as error:
                raise ArchiveError(f"{variable}: {error}") from None
    return ""


def _open_directory(path: Path) -> "LocalStore":
    from obstore.store import LocalStore

    path.stat()  # Its error is clearer than the library's.
    return LocalStore(path)


def _create_directory(path: Path) -> None:
    if not path.is_dir():
        path.mkdir(mode=0o700, exist_ok=True)
        sync_directory(path.parent)


def _write_file(path: Path, data: bytes) -> None:
    """Unlike `LocalStore.put`, this syncs the file, and lets only its owner read it."""
    for directory in (path.parent.parent, path.parent):
        _create_directory(directory)
    descriptor, temporary_path = tempfile.mkstemp(".partial", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        os.replace(temporary_path, path)
    except BaseException:
        os.unlink(temporary_path)
        raise
    sync_directory(path.parent)
