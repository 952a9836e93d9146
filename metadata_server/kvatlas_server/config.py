"""How a server is set up, and the limits that it enforces."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kvatlas.policy import DefaultPolicy, Policy
from kvatlas_core.admission.queue import MAX_QUEUED
from kvatlas_serving.tls import TlsFiles


@dataclass(frozen=True, kw_only=True)
class Limits:
    nodes: int = 16_384
    nodes_per_agent: int = 2_048
    keys_per_node: int = 32_000_000
    index_bytes: int = 16 << 30
    bookings: int = 200_000  # in a pool; one router may hold a quarter of them
    queued: int = MAX_QUEUED  # in a pool; one tenant may have a quarter of them
    forget_after_s: float = 600.0  # a node is forgotten once its agent is silent this long


@dataclass(frozen=True, kw_only=True)
class Tls(TlsFiles):
    ca: Path | None = None  # to check other servers; by default `client_ca`
    server_name: str | None = None  # expected in other servers' certificates


@dataclass(frozen=True, kw_only=True)
class Etcd:
    urls: list[str]
    prefix: str = "/kvatlas"
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None


@dataclass(frozen=True, kw_only=True)
class ServerConfig:
    listen: str
    http: str | None
    data_dir: Path
    advertise: str | None = None
    etcd: Etcd | None = None
    tls: Tls | None = None
    http_tls: TlsFiles | None = None
    tokens: dict[str, Path | str] = field(default_factory=dict, repr=False)  # by role
    secret: bytes = field(default=b"", repr=False)
    insecure: bool = False
    policy: Callable[[], Policy] = DefaultPolicy
    limits: Limits = Limits()
