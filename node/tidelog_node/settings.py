"""The configuration of one node. No setting changes what a client can read."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from tidelog_node.limits import DEFAULT_CACHE_BYTES, MIB
from tidelog_node.versions import MAX_CLUSTER_VERSION


class Address(NamedTuple):
    """A host name or IP address, and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        host, _, port = text.strip().rpartition(":")
        if not host or not (port.isascii() and port.isdigit()) or not 0 < int(port) < 65536:
            raise ValueError(f"{text!r} is not HOST:PORT")
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


_DEFAULT_RESP_ADDRESS = Address("127.0.0.1", 6379)
_DEFAULT_GRPC_ADDRESS = Address("127.0.0.1", 7379)
_DEFAULT_HTTP_ADDRESS = Address("127.0.0.1", 8379)
_DAY_MS = 86_400_000


@dataclass(frozen=True)
class TlsSettings:
    """The PEM files for every port. Without `authority`, `certificate` is the trusted root."""

    certificate: Path
    key: Path
    authority: Path | None = None
    require_client_certificates: bool = False
    # True while TLS is being introduced: connections without it are accepted and made too.
    is_optional: bool = False


@dataclass(frozen=True)
class ArchiveLocation:
    """Where an archive is. No parser quotes its input, which may hold a misplaced credential."""

    url: str
    # The rest applies only to S3.
    endpoint: str = ""
    region: str = ""
    credentials_file: Path | None = None
    uses_iam_role: bool = False

    @staticmethod
    def parse_url(text: str) -> str:
        url = text.strip().rstrip("/")
        if not re.fullmatch(r"s3://[\w.-]+(/[\w=-][\w.=-]*)*|file:///[^\0]+", url, re.ASCII):
            raise ValueError(
                "an archive's URL is file:///PATH or s3://BUCKET/PREFIX, the latter without "
                "credentials, and with only letters, digits and . _ - = in its parts"
            )
        return url

    @staticmethod
    def parse_endpoint(text: str) -> str:
        endpoint = text.strip().rstrip("/")
        pattern = r"https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\])(?::([0-9]{1,5}))?(?:/[\w.-]+)*"
        match = re.fullmatch(pattern, endpoint, re.ASCII)
        if not match or int(match[1] or 0) > 65535:
            raise ValueError("an endpoint is https://HOST[:PORT] or http://, without credentials")
        return endpoint

    @staticmethod
    def parse_region(text: str) -> str:
        if not re.fullmatch(r"[\w-]+", text, re.ASCII):
            raise ValueError("a region is a name such as eu-west-1")
        return text

    def get_directory(self) -> Path | None:
        """Return the path of a file:// archive, or None for S3."""
        return Path(self.url.removeprefix("file://")) if self.url.startswith("file:") else None


@dataclass(frozen=True)
class ArchiveSettings:
    """The continuous backup of a node's group."""

    location: ArchiveLocation
    retention_ms: int = 7 * _DAY_MS
    snapshot_interval_ms: int = _DAY_MS
    interval_ms: int = 2000


@dataclass(frozen=True)
class Settings:
    """The options of `tidelog serve`, and a few sizes that only tests change."""

    data_directory: Path
    node_id: int = 1
    # The peer address of each initial member, including this node.
    peers: dict[int, Address] = field(default_factory=lambda: {1: Address("127.0.0.1", 9379)})
    # The address to listen on for peers, if it is not this node's address in `peers`.
    peer_listen: Address | None = None
    # The shard that this node's group becomes, or 0. Once it is a shard, this has no effect.
    shard_id: int = 0
    # Peer addresses of shard 1.
    join_addresses: tuple[Address, ...] = ()
    resp: Address = _DEFAULT_RESP_ADDRESS
    grpc: Address = _DEFAULT_GRPC_ADDRESS
    http: Address = _DEFAULT_HTTP_ADDRESS
    sentinel: Address | None = None
    # The addresses advertised to clients, by front end ("resp", "grpc", "http", "sentinel").
    advertised_addresses: dict[str, Address] = field(default_factory=dict)
    # Additional host names that the HTTP port accepts.
    http_hosts: tuple[str, ...] = ()

    password: str = field(default="", repr=False)
    peer_secret: str = field(default="", repr=False)
    # Used when no `peer_secret` is configured, which is allowed on loopback only.
    local_peer_secret: str = field(default="", repr=False)
    # Also accepted from peers, while the peer secret is rotated.
    second_peer_secret: str = field(default="", repr=False)
    tls: TlsSettings | None = None
    archive: ArchiveSettings | None = None
    log_level: str = "info"
    max_clients: int = 20_000
    # The cluster is not raised above this version, so that an upgrade can still be rolled back.
    max_cluster_version: int = MAX_CLUSTER_VERSION

    # How often the replicas' digests are compared. 0 is never.
    digest_interval_ms: int = 24 * 3600 * 1000
    slowlog_threshold_ms: int = 25

    # A command that runs longer than this is suspended, so that Raft messages are handled.
    time_slice_us: int = 10_000
    segment_bytes: int = 64 * 1024
    cache_bytes: int = DEFAULT_CACHE_BYTES
    checkpoint_bytes: int = 32 * MIB
    # The maximum log kept for a slow follower or archive. Beyond that, it needs a snapshot.
    log_keep_bytes: int = 1024 * MIB
    # New entries are rejected while a voter has less free disk space than this.
    disk_reserve_bytes: int = 256 * MIB

    @property
    def front_end_addresses(self) -> dict[str, Address]:
        """The addresses on which this node listens for clients, by front end."""
        required = {"resp": self.resp, "grpc": self.grpc, "http": self.http}
        return required | ({"sentinel": self.sentinel} if self.sentinel else {})

    @property
    def peer_secrets(self) -> tuple[str, str]:
        """The secret with which this node dials, and another that it accepts or ""."""
        return self.peer_secret or self.local_peer_secret, self.second_peer_secret

    @property
    def has_peers(self) -> bool:
        return len(self.peers) > 1 or self.shard_id != 0

    @property
    def peer_listen_address(self) -> Address:
        return self.peer_listen or self.peers[self.node_id]
