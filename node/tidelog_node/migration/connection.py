"""A connection to the source or the target that returns raw replies."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import redis
from redis.connection import parse_url
from redis.exceptions import AskError, ClusterDownError, MovedError, TryAgainError

from tidelog_node.migration.batching import submit_request

RedisCommand = Sequence[bytes | str | int]

_CONNECT_TIMEOUT_SECONDS = 10
_SOCKET_TIMEOUT_SECONDS = 60


class Endpoint(NamedTuple):
    """The TCP address of one server."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


class ServerError(Exception):
    """The source or the target is unusable. This stops the whole import."""


class UnreachableError(ServerError):
    """A server cannot be reached, or has no quorum."""


class AccessDeniedError(ServerError):
    """A server rejected the credentials, or the user lacks a permission."""


class SlotMovedError(ServerError):
    """A command did not run, because another server owns its slot."""

    def __init__(self, message: str, redirect: MovedError) -> None:
        super().__init__(message)
        self.redirect = redirect


class KeyRejectedError(Exception):
    """One key cannot be copied. The import continues with the others."""


class BatchedConnection(Protocol):
    """The methods of `RedisConnection` through which one key is read."""

    def call_batched(self, *command: bytes | str | int) -> Awaitable[Any]: ...

    def call_batched_atomically(self, commands: Sequence[RedisCommand]) -> Awaitable[list[Any]]: ...

    def check_reply(self, reply: Any) -> Any: ...


class RedisConnection:
    """A lazily opened connection to one RESP server.

    Error messages identify the server by `role` and address, because `url` may contain a password.
    Credentials in `url` override the parameters. `endpoint` overrides the URL's address.
    """

    def __init__(
        self,
        role: str,
        url: str,
        password: str | None = None,
        username: str | None = None,
        endpoint: Endpoint | None = None,
    ) -> None:
        url = url if "://" in url else f"redis://{url}"
        try:
            settings: dict[str, Any] = {
                "username": username,
                "password": password,
                "protocol": 2,
                "socket_connect_timeout": _CONNECT_TIMEOUT_SECONDS,
                "socket_timeout": _SOCKET_TIMEOUT_SECONDS,
                **parse_url(url),  # type: ignore[no-untyped-call]
            }
            if endpoint is not None:
                settings |= endpoint._asdict()
                if settings.pop("path", None):
                    del settings["connection_class"]
            connection: Any = redis.ConnectionPool(**settings).make_connection()
        except (ValueError, TypeError, redis.RedisError):
            raise ServerError(f"the {role} must be a URL such as redis://host:6379") from None
        # None if the URL names no database.
        self.url_db: int | None = settings.get("db")
        if self.url_db is None and "path" not in settings and urlsplit(url).path.strip("/"):
            raise ServerError(f"the {role}'s URL must end in a port or a database number")
        self.host: str = "localhost" if "path" in settings else connection.host
        self.address: str = settings.get("path") or f"{connection.host}:{connection.port}"
        self.name = f"the {role} at {self.address}"
        # A Redis Cluster node rejects a transaction whose keys are in different slots.
        self.is_cluster_node = False
        # Called on each new connection before its first command. It may raise ServerError.
        self.on_connect: Callable[[RedisConnection], None] | None = None
        self._connection = connection
        self._is_connected = False
        self._role = role
        self._url_and_credentials = (url, password, username)
        self._endpoint = endpoint
        self._db = self.url_db or 0

    def close(self) -> None:
        """Disconnect. The next command reconnects, to the database in the URL."""
        self._connection.disconnect()
        self._is_connected = False
        self._db = self.url_db or 0

    def select(self, db: int) -> None:
        if db != self._db:
            self.call("SELECT", db)
            self._db = db

    def clone(self) -> "RedisConnection":
        """Return a new connection to the same server."""
        clone = RedisConnection(self._role, *self._url_and_credentials, self._endpoint)
        clone.is_cluster_node, clone.on_connect = self.is_cluster_node, self.on_connect
        return clone

    def create_peer_connection(self, role: str, endpoint: Endpoint) -> "RedisConnection":
        """Return a connection to `endpoint` with the same credentials and TLS settings."""
        return RedisConnection(role, *self._url_and_credentials, endpoint)

    def read_info(self, *sections: str) -> dict[str, str]:
        # Redis 6.2 takes one section per command.
        replies = map(
            self.check_reply, self.run_pipeline([("INFO", section) for section in sections])
        )
        lines = b"\n".join(replies).decode(errors="replace").splitlines()
        return dict(line.split(":", 1) for line in lines if ":" in line)

    def scan_type(self, pattern: bytes, type_name: str) -> Iterator[list[bytes]]:
        return self.scan_keys("MATCH", pattern, "TYPE", type_name)

    def scan_keys(self, *filters: bytes | str) -> Iterator[list[bytes]]:
        """Yield the keys that pass SCAN's `filters`, in pages. A key may come more than once."""
        cursor = b"0"
        while True:
            cursor, keys = self.call("SCAN", cursor, "COUNT", 1000, *filters)
            if keys:
                yield keys
            if cursor == b"0":
                return

    def call(self, *command: bytes | str | int) -> Any:
        """Run one command and return its reply. Raises ServerError for an error reply."""
        return self.check_reply(self.run_pipeline([command])[0])

    def call_batched(self, *command: bytes | str | int) -> Awaitable[Any]:
        """Run `command` in a pipeline shared with other keys. An error reply is returned."""
        return submit_request(self.run_pipeline, command)

    def call_batched_atomically(self, commands: Sequence[RedisCommand]) -> Awaitable[list[Any]]:
        """Like `call_batched`, for commands that must run atomically."""
        return submit_request(self._run_unwatched_transaction, commands)

    def _run_unwatched_transaction(
        self, command_groups: Sequence[Sequence[RedisCommand]]
    ) -> list[list[Any]]:
        if self.is_cluster_node:
            return self._run_separate_transactions(command_groups)
        replies = self.run_transaction(command_groups)
        assert replies is not None, "nothing is watched"
        return replies

    def _run_separate_transactions(
        self, command_groups: Sequence[Sequence[RedisCommand]]
    ) -> list[list[Any]]:
        commands = [
            command for group in command_groups for command in [("MULTI",), *group, ("EXEC",)]
        ]
        remaining_replies = iter(self.run_pipeline(commands))
        outcomes = []
        for group in command_groups:
            replies = list(islice(remaining_replies, len(group) + 2))
            if redirects := [reply for reply in replies if isinstance(reply, MovedError)]:
                outcomes.append(redirects[:1] * len(group))
            else:
                outcomes.append([*map(self.check_reply, replies)][-1])
        return outcomes

    def run_transaction(
        self, command_groups: Sequence[Sequence[RedisCommand]]
    ) -> list[list[Any]] | None:
        """Run all groups in one MULTI/EXEC, and return each group's replies, including errors.

        Returns None if a watched key has changed.
        """
        *queued, replies = self.run_pipeline(
            [("MULTI",), *chain.from_iterable(command_groups), ("EXEC",)]
        )
        for reply in queued:
            self.check_reply(reply)
        if self.check_reply(replies) is None:
            return None
        remaining_replies = iter(replies)
        return [list(islice(remaining_replies, len(group))) for group in command_groups]

    def run_pipeline(self, commands: Sequence[RedisCommand]) -> list[Any]:
        """Run `commands` in one round trip. Error replies are returned, not raised."""
        if not self._is_connected:
            self._is_connected = True
            if self.on_connect is not None:
                self.on_connect(self)
        with self._translate_errors():
            self._connection.send_packed_command(self._connection.pack_commands(commands))
            return [self._read_reply() for _ in commands]

    def check_reply(self, reply: Any) -> Any:
        """Return `reply`, or raise the matching ServerError if it is an error reply."""
        if not isinstance(reply, redis.ResponseError):
            return reply
        message = f"{self.name} replied: {reply}"
        if isinstance(reply, redis.exceptions.NoPermissionError):
            raise AccessDeniedError(message)
        if isinstance(reply, AskError | TryAgainError):
            message = f"slots of {self.name} are moving; run this again afterwards"
            if isinstance(reply, MovedError):
                raise SlotMovedError(message, reply)
            raise ServerError(message)
        if isinstance(reply, ClusterDownError) or str(reply).startswith(("NOQUORUM", "UNCERTAIN")):
            raise UnreachableError(message)
        raise ServerError(message)

    def _read_reply(self) -> Any:
        try:
            return self._connection.read_response()
        except redis.ResponseError as error:
            return error

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except redis.AuthenticationError as error:
            raise AccessDeniedError(
                f"{self.name} needs a valid user and password: {error}"
            ) from None
        except redis.BusyLoadingError:
            raise ServerError(f"{self.name} is still loading its data") from None
        except redis.ResponseError as error:
            self.check_reply(error)
        except redis.InvalidResponse:
            raise UnreachableError(f"{self.name} does not speak RESP; check the port") from None
        except (redis.RedisError, OSError) as error:
            raise UnreachableError(f"cannot communicate with {self.name}: {error}") from None
