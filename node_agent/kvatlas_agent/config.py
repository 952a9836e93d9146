"""An agent's settings and their defaults."""

import ipaddress
import os
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from kvatlas import Credentials, SetupError
from kvatlas.transport.channels import is_loopback, split_address
from kvatlas.transport.credentials import parse_bearer_tokens, read_bearer_tokens
from kvatlas_engines import ADAPTERS
from kvatlas_serving.tls import EngineTls, TlsFiles

TIER_TTL_S = 3600.0


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    """One engine. Whatever is left out is discovered at `url`."""

    url: str | None = None
    advertise_url: str | None = None
    node: str | None = None
    events: str | None = None
    bind: bool = False
    replay: str | None = None
    # Of an engine that a source of --discover has listed.
    identity: str = ""
    address: str = ""

    def __post_init__(self) -> None:
        for name in ("url", "advertise_url"):
            object.__setattr__(self, name, _with_brackets(getattr(self, name)))
        if not (self.url or self.events):
            raise SetupError("give --engine-url, or --events and --model")
        for url in filter(None, (self.url, self.advertise_url)):
            _check_url(url)
        for endpoint in filter(None, (self.events, self.replay)):
            # ZeroMQ would wrap a larger port around, and so reach some other socket.
            form = re.fullmatch(r"tcp://.+:([0-9]{1,5})|ipc://.+", endpoint)
            if not form or not 0 < int(form[1] or 1) <= 65535:
                raise SetupError(f"{endpoint!r} is not of the form tcp://HOST:PORT or ipc://PATH")

    @property
    def node_id(self) -> str:
        """The id of rank 0: by default the engine's host and port, so that restarts keep it."""
        if self.node:
            return self.node
        place = self.url or self.events or ""
        if place.startswith("ipc://"):
            return f"{socket.gethostname()}:{place.removeprefix('ipc://')}"
        if self.url:
            parts = urlsplit(place)
            host = parts.hostname or ""
            port = parts.port or (443 if parts.scheme == "https" else 80)
            return f"{unique_host(host)}:{port}{parts.path.rstrip('/').removesuffix('/v1')}"
        host, port = split_address(place.removeprefix("tcp://"))
        return f"{unique_host(host)}:{port}"


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    servers: list[str]
    engines: list[EngineConfig]
    discover: tuple[str, ...] = ()  # sources of engines
    # The event sockets of those engines, if they do not tell. The host `*` stands for each one's.
    discovered_events: str | None = None
    discovered_replay: str | None = None
    pod_deletion_cost: bool = False
    credentials: Credentials = field(default_factory=Credentials)
    model: str | None = None
    model_version: str | None = None
    role: str | None = None  # "both", "prefill" or "decode"
    zone: str = ""
    data_dir: Path | None = None
    secret: bytes = field(default=b"", repr=False)
    engine_api_key: str | None = field(default=None, repr=False)
    engine_api_key_file: Path | None = None
    engine_admin_key: str | None = field(default=None, repr=False)
    engine_admin_key_file: Path | None = None
    engine_kind: str | None = None  # overrides the kind that is discovered
    engine_tls: EngineTls = field(default_factory=EngineTls)
    flush_on_change: bool = False
    allow_no_events: bool = False
    is_audit: bool = False  # there is no server, and the engines must be left as they are
    http: str | None = None
    http_tls: TlsFiles | None = None
    shared_store: str | None = None
    shared_media: tuple[str, ...] = ()
    tier_ttl_s: float = TIER_TTL_S
    rank_hosts: tuple[str, ...] = ()  # the hosts that share an engine's ranks evenly, in order

    def __post_init__(self) -> None:
        if not (self.engines or self.discover):
            raise SetupError("give --engine-url or --discover, or --events and --model")
        if self.pod_deletion_cost and not any(text.startswith("k8s:") for text in self.discover):
            raise SetupError("--pod-deletion-cost needs --discover k8s:NAMESPACE/SELECTOR:PORT")
        for endpoint in filter(None, (self.discovered_events, self.discovered_replay)):
            if not (self.discovered_events and re.fullmatch(r"tcp://\*:[0-9]{1,5}", endpoint)):
                raise SetupError("with --discover, give --events and any --replay as tcp://*:PORT")
        if not self.model and not all(engine.url for engine in self.engines):
            raise SetupError("give --model: without --engine-url it cannot be discovered")
        if self.flush_on_change and not all(engine.url for engine in self.engines):
            raise SetupError("--flush-on-change needs --engine-url")
        if self.http_tls and not self.http:
            raise SetupError("--http-cert needs --http")
        if self.shared_media and not self.shared_store:
            raise SetupError("--shared-medium needs --shared-store")
        if "GPU" in self.shared_media:
            raise SetupError("--shared-medium cannot be GPU")
        if not 1 <= self.tier_ttl_s <= 1e9:
            raise SetupError(f"--tier-ttl-s is {self.tier_ttl_s:g}; it must be from 1 to 1e9")
        if self.rank_hosts and (self.discover or len(self.engines) > 1 or self.engines[0].events):
            raise SetupError("--rank-host goes with one --engine-url, and without --events")
        for host in self.rank_hosts:
            if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", host):
                raise SetupError(f"--rank-host takes a host's name or address, not {host!r}")
        ids = [engine.node_id for engine in self.engines]
        if repeated := next((name for name in ids if ids.count(name) > 1), None):
            raise SetupError(f"two engines would have the node id {repeated}")
        for name in filter(
            None, (*ids, self.model, self.model_version, self.zone, self.shared_store)
        ):
            if not name.isprintable():
                raise SetupError(f"{name!r} is not printable text")
        for engine in self.engines:
            self.check_endpoint(engine)
        if self.engine_kind and self.engine_kind not in ADAPTERS:
            raise SetupError(f"--engine-kind must be one of {', '.join(ADAPTERS)}")
        self.engine_headers()
        self.engine_headers(admin=True)

    @property
    def data_path(self) -> Path:
        name = self.engines[0].node_id if self.engines else self.discover[0][-200:]
        return self.data_dir or default_data_dir(name)

    def engine_headers(self, admin: bool = False) -> dict[str, str]:
        """With the API key as it is now. With `admin`, the admin key instead, if there is one."""
        key, file = self.engine_api_key, self.engine_api_key_file
        if admin and (self.engine_admin_key or self.engine_admin_key_file):
            key, file = self.engine_admin_key, self.engine_admin_key_file
        if file:
            return {"Authorization": f"Bearer {read_bearer_tokens(file)[0]}"}
        if key:
            return {"Authorization": f"Bearer {parse_bearer_tokens(key, 'the engine key')[0]}"}
        return {}

    def check_endpoint(self, engine: EngineConfig) -> None:
        """Reject a loopback engine URL if a server is remote.

        A router on another host would send prompts to whatever listens on that port there.
        """
        url = None if engine.advertise_url else engine.url
        is_remote = not all(is_this_host(split_address(server)[0]) for server in self.servers)
        if url and is_remote and is_local(urlsplit(url).hostname or ""):
            where = "its source" if engine.identity else "--engine-url or --advertise-url"
            raise SetupError(
                f"the server is on another host, where {url} means something else: give "
                f"the engine's URL as routers reach it, in {where}"
            )


def default_data_dir(node_id: str) -> Path:
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return state / "kvatlas/agent" / re.sub(r"[^\w.-]", "_", node_id)


def is_local(host: str) -> bool:
    """Whether `host` is a loopback or wildcard address, which is useless to other machines."""
    return is_loopback(host) or host in ("*", "0.0.0.0", "::")


def is_this_host(host: str) -> bool:
    """Whether `host` is loopback, our own name or one of our addresses. DNS is not asked."""
    if is_local(host):
        return True
    try:
        family = socket.AF_INET6 if ipaddress.ip_address(host).version == 6 else socket.AF_INET
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except ValueError:
        return host.partition(".")[0] == socket.gethostname().partition(".")[0].lower()
    except OSError:
        return False
    return True


def unique_host(host: str) -> str:
    return socket.gethostname() if is_local(host) else host


def _with_brackets(url: str | None) -> str | None:
    """A pod's `http://$(POD_IP):8000` has none around an IPv6 address."""
    bare = r"^(https?://)([0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:]*)(:[0-9]+)(?=/|$)"
    return url and re.sub(bare, r"\1[\2]\3", url)


def _check_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if usable and parts.username is not None:
        raise SetupError("an engine's URL is shown to routers, so it cannot hold a password")
    if not usable or not url.isprintable():
        raise SetupError(f"{url!r} is not a URL of the form http://HOST:PORT")
