"""The few etcd calls that a server makes, over several endpoints. All of them block."""

import base64
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception

from kvatlas import SetupError, UnavailableError
from kvatlas.transport.credentials import read_pem
from kvatlas_server.config import Etcd

_TIMEOUT_S = 1.5
_QUIET_WATCH_S = 3.0
_DEFAULT_QUOTA_BYTES = 2 << 30
_QUOTA_METRIC = re.compile(r"^etcd_server_quota_backend_bytes (\d[\d.]*(?:e\+\d+)?)$", re.M)


class EtcdEntry(NamedTuple):
    value: bytes
    modified: int  # the revision of its last change


class EtcdClient:
    """Keys are relative to the cluster's prefix. Use one client for each thread."""

    def __init__(self, config: Etcd) -> None:
        if bool(config.cert) != bool(config.key):
            raise SetupError("--etcd-cert and --etcd-key must be given together")
        if not config.prefix.strip("/"):
            raise SetupError("--etcd-prefix is empty; give one such as /kvatlas")
        self._prefix = config.prefix.rstrip("/") + "/"
        self._endpoints = [_connect(url, config) for url in config.urls]

    def read_all(self) -> tuple[int, dict[str, EtcdEntry]]:
        """Every key at one revision, which is no older than any write that has returned."""
        reply = self._post("kv/range", self._whole_range())
        entries = {}
        for pair in reply.get("kvs", ()):
            key = base64.b64decode(pair["key"]).decode(errors="replace").removeprefix(self._prefix)
            value = base64.b64decode(pair.get("value", ""))
            entries[key] = EtcdEntry(value, int(pair["mod_revision"]))
        return int(reply["header"]["revision"]), entries

    def put(self, key: str, value: bytes, lease: int) -> None:
        self._post("kv/put", {"key": self._key(key), "value": _text(value), "lease": lease})

    def lease_of(self, key: str) -> int | None:
        """None if the key is absent."""
        pairs = self._post("kv/range", {"key": self._key(key)}).get("kvs")
        return int(pairs[0].get("lease", 0)) if pairs else None

    def swap(
        self, key: str, value: bytes, modified: int, also: Mapping[str, bytes] | None = None
    ) -> bool:
        """Write only if the key is as it was at `modified`; 0 stands for a key that is absent.

        The keys in `also` are written in the same step.
        """
        unchanged = {"key": self._key(key), "target": "MOD", "mod_revision": modified}
        writes = [
            {"request_put": {"key": self._key(name), "value": _text(content)}}
            for name, content in {key: value, **(also or {})}.items()
        ]
        reply = self._post("kv/txn", {"compare": [unchanged], "success": writes})
        return bool(reply.get("succeeded"))

    def compact(self, revision: int) -> None:
        """Drop the history before `revision`. etcd can do so only for all of its keys at once."""
        try:
            self._post("kv/compaction", {"revision": revision})
        except UnavailableError as error:
            if "has been compacted" not in str(error):  # else someone has already done it
                raise

    def quota_bytes(self) -> int:
        """The size at which etcd refuses writes. Before 3.6, only its metrics tell."""
        endpoint = self._endpoints[0]
        try:
            page = endpoint.session.get(f"{endpoint.base_url}/metrics", timeout=_TIMEOUT_S).text
        except requests.RequestException:
            page = ""
        found = _QUOTA_METRIC.search(page)
        return (found and int(float(found[1]))) or _DEFAULT_QUOTA_BYTES

    def grant(self, ttl_s: int) -> int:
        return int(self._post("lease/grant", {"TTL": ttl_s})["ID"])

    def renew(self, lease: int) -> bool:
        """False if the lease has run out."""
        reply = self._post("lease/keepalive", {"ID": lease})
        return int(reply.get("TTL", 0)) > 0

    def revoke(self, lease: int) -> None:
        self._post("lease/revoke", {"ID": lease})

    def wait_for_change(self, revision: int) -> None:
        """Return once a key may have changed after `revision`, and after a few seconds at most.

        The watch is only a signal, after which callers read everything again. So nothing is lost by
        a compaction, a dead connection or an endpoint without a leader. etcd3gw's own watcher would
        report none of the three.
        """
        endpoint = self._endpoints[0]
        watch = {"create_request": self._whole_range() | {"start_revision": revision + 1}}
        try:
            with endpoint.session.post(
                endpoint.get_url("watch"), json=watch, stream=True, timeout=_QUIET_WATCH_S
            ) as response:
                for line in filter(None, response.iter_lines(chunk_size=None)):
                    result = json.loads(line).get("result", {})
                    if result.get("canceled") or not result.get("created"):
                        return
        except (requests.RequestException, ValueError):
            return

    def _post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Try each endpoint once, and keep the one that works in front."""
        failures = []
        for _ in range(len(self._endpoints)):
            endpoint = self._endpoints[0]
            try:
                return _unwrap(endpoint.post(endpoint.get_url(path), json=body))
            except (Etcd3Exception, OSError) as error:
                failures.append(f"{endpoint.base_url}: {_cause(error)}")
                self._endpoints.append(self._endpoints.pop(0))
        raise UnavailableError(f"etcd does not answer ({'; '.join(sorted(failures))})")

    def _key(self, key: str) -> str:
        return _text((self._prefix + key).encode())

    def _whole_range(self) -> dict[str, Any]:
        end = self._prefix[:-1] + chr(ord("/") + 1)
        return {"key": self._key(""), "range_end": _text(end.encode())}


def _connect(url: str, config: Etcd) -> Etcd3Client:
    if "@" in url:
        raise SetupError("--etcd takes no user or password; use --etcd-cert and --etcd-key")
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, parts.port or 2379
    except ValueError:
        host = None
    if not host or parts.scheme not in ("http", "https"):
        raise SetupError(f"--etcd {url!r} is not a URL such as http://127.0.0.1:2379")
    if parts.scheme == "http" and (config.ca or config.cert):
        raise SetupError(f"--etcd {url!r} must be https to use --etcd-ca or --etcd-cert")
    for file in filter(None, (config.ca, config.cert, config.key)):
        read_pem(file)
    client = Etcd3Client(
        host=host,
        port=port,
        protocol=parts.scheme,
        ca_cert=str(config.ca) if config.ca else None,
        cert_cert=str(config.cert) if config.cert else None,
        cert_key=str(config.key) if config.key else None,
        timeout=_TIMEOUT_S,
        api_path="/v3/",
    )
    client.session.trust_env = False  # or REQUESTS_CA_BUNDLE would override --etcd-ca
    return client


def _unwrap(reply: Any) -> dict[str, Any]:
    """A streaming call's reply is under `result`, and its failure may come with status 200."""
    message = reply.get("result", reply) if isinstance(reply, dict) else None
    if not (isinstance(message, dict) and "header" in message):
        raise Etcd3Exception(f"it replied {json.dumps(reply)}")
    return message


def _cause(error: BaseException) -> str:
    """The innermost reason, without the wrappers that `requests` puts around it."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    cause = str(getattr(error, "detail_text", None) or error).strip()[:200]
    if cause.startswith("404"):
        return f"{cause}; it must be etcd's client port, with enable-grpc-gateway on"
    return cause


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()
