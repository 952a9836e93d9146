"""What can be chosen about a gateway."""

import math
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from kvatlas import Credentials, SetupError
from kvatlas.transport.channels import is_loopback, split_address
from kvatlas_core.fleet.request import MAX_WAIT_S, USUAL_WAIT_S
from kvatlas_serving.tls import EngineTls, TlsFiles

MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class SemanticConfig:
    url: str  # the base URL of an OpenAI-compatible API, up to and including /v1
    model: str
    entailment_url: str
    threshold: float = 0.6  # of cosine similarity, from which a stored question is a candidate
    entailment_threshold: float = 0.95
    check_share: float = 0.02
    api_key: str | None = field(default=None, repr=False)
    api_key_file: Path | None = None
    entailment_key_file: Path | None = None

    def __post_init__(self) -> None:
        if not _is_http_url(self.url):
            raise SetupError("--embeddings-url must look like http://HOST:PORT/v1")
        if not 0 < self.threshold <= 1:
            raise SetupError("--semantic-threshold must be above 0 and at most 1")
        if not _is_http_url(self.entailment_url):
            raise SetupError("--entailment-url must look like http://HOST:PORT")
        if not 0.5 <= self.entailment_threshold <= 1:
            raise SetupError("--entailment-threshold must be from 0.5 to 1")
        if not 0 <= self.check_share <= 1:
            raise SetupError("--semantic-check-share must be from 0 to 1")


@dataclass(frozen=True)
class PeerConfig:
    name: str
    url: str
    key_file: Path | None = None

    def __post_init__(self) -> None:
        is_named = re.fullmatch(r"[\w.-]{1,64}", self.name, re.ASCII)
        if not (is_named and _is_http_url(self.url)) or urlsplit(self.url).username is not None:
            raise SetupError(
                "--peer must look like west=https://HOST:PORT, with letters, digits or ._- in the "
                "name. Its key goes in --peer-key-file"
            )


@dataclass(frozen=True, kw_only=True)
class RoutingConfig:
    """What the gateway and the picker both have."""

    servers: list[str]
    credentials: Credentials | None = None
    secret: bytes = field(default=b"", repr=False)
    zone: str | None = None
    models: Sequence[str] = ()  # only these pools; by default all

    tls: TlsFiles | None = None  # of the port for requests
    http: str | None = None  # the port for probes and metrics
    http_tls: TlsFiles | None = None
    shutdown_timeout_s: float = 600

    api_keys_file: Path | None = None
    max_body_mib: float = 16
    max_wait_s: float = USUAL_WAIT_S
    tokenizers: Sequence[str] = ()  # each as [MODEL=]HUB_ID_OR_DIR
    send_own_ids: bool = False

    engine_api_key: str | None = field(default=None, repr=False)
    engine_api_key_file: Path | None = None
    engine_tls: EngineTls = field(default_factory=EngineTls)
    prestage_tokens_per_s: float = 2000

    access_log: Path | None = None  # "-" for standard output
    record: Path | None = None
    record_mib: float = 1024
    # For a recording's ids, if there is no fleet secret. It is never stored.
    run_secret: bytes = field(default_factory=secrets.token_bytes, repr=False)

    def __post_init__(self) -> None:
        _require_positive("--max-body-mib", self.max_body_mib)
        _require_positive("--record-mib", self.record_mib)
        if not 0 <= self.max_wait_s <= MAX_WAIT_S:
            raise SetupError(f"--max-wait-s must be from 0 to {MAX_WAIT_S:.0f}")
        if not 0 <= self.shutdown_timeout_s < math.inf:
            raise SetupError("--shutdown-timeout-s must be 0 or a positive number")
        if self.http_tls and not self.http:
            raise SetupError("--http-cert needs --http")
        if not 0 <= self.prestage_tokens_per_s < math.inf:
            raise SetupError("--prestage-tokens-per-s must be 0 or a positive number")

    @property
    def max_body_bytes(self) -> int:
        return max(int(self.max_body_mib * MIB), 1)


@dataclass(frozen=True, kw_only=True)
class GatewayConfig(RoutingConfig):
    listen: str = "127.0.0.1:7402"
    insecure: bool = False
    allowed_origins: Sequence[str] = ()  # of browsers
    engine_timeout_s: float = 600
    caller_timeout_s: float = 60

    peers: Sequence[PeerConfig] = ()
    peer_ca: Path | None = None

    exact_cache: bool = False
    semantic: SemanticConfig | None = None
    cache_mib: float = 64  # for each of the two
    cache_ttl_s: float = 300
    cache_sampled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        host, _ = split_address(self.listen)
        mutual_tls = self.tls and self.tls.client_ca
        if not (is_loopback(host) or self.api_keys_file or mutual_tls or self.insecure):
            raise SetupError(
                f"anyone who reaches {self.listen} could use the engines: "
                "give --api-keys-file or --listen-client-ca, or --insecure to allow that"
            )
        if len({peer.name for peer in self.peers}) != len(self.peers) or len(self.peers) > 16:
            raise SetupError("give at most 16 of --peer, each with a name of its own")
        _require_positive("--engine-timeout-s", self.engine_timeout_s)
        _require_positive("--caller-timeout-s", self.caller_timeout_s)
        _require_positive("--cache-mib", self.cache_mib)
        _require_positive("--cache-ttl-s", self.cache_ttl_s)
        defaults = GatewayConfig.cache_mib, GatewayConfig.cache_ttl_s
        tuned = self.cache_sampled or (self.cache_mib, self.cache_ttl_s) != defaults
        if tuned and not (self.exact_cache or self.semantic):
            raise SetupError("the --cache-* flags need --exact-cache or --semantic-cache")


def _require_positive(flag: str, amount: float) -> None:
    if not 0 < amount * MIB < math.inf:
        raise SetupError(f"{flag} must be a positive, finite number, not {amount}")


def _is_http_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
