"""Who may call what: bearer tokens by role."""

import hashlib
from collections.abc import Mapping
from enum import StrEnum
from pathlib import Path

from kvatlas import Credentials, PermissionDeniedError, SetupError, UnauthenticatedError
from kvatlas.transport.channels import is_loopback, split_address
from kvatlas.transport.credentials import parse_bearer_tokens, split_bearer_tokens
from kvatlas_server.config import ServerConfig
from kvatlas_serving.key_files import KeyFile
from kvatlas_serving.tls import TlsFiles


class AccessRole(StrEnum):
    AGENT = "agent"
    ROUTER = "router"
    VIEWER = "viewer"
    ADMIN = "admin"


class Access:
    """If no role was given tokens at the start, everyone may do everything.

    A role whose file loses its last token admits nobody.
    """

    def __init__(self, sources: Mapping[str, Path | str]) -> None:
        """Each role's source is a file of tokens, or the tokens themselves."""
        self._files: dict[str, KeyFile[set[bytes]]] = {}
        self._fingerprints: dict[str, set[bytes]] = {}
        for role, source in sources.items():
            if isinstance(source, Path):
                file = self._files[role] = KeyFile(source, _parse_fingerprints)
                self._fingerprints[role] = file.keys
            else:
                tokens = parse_bearer_tokens(source, f"the {role} token")
                self._fingerprints[role] = set(map(_fingerprint, tokens))

    def check(self, authorization: str, *roles: AccessRole) -> None:
        """Raises unless the value of an `authorization` header has one of these roles."""
        if not self._fingerprints:
            return
        scheme, _, token = authorization.partition(" ")
        wanted = " or ".join(roles)
        if scheme.lower() != "bearer":
            raise UnauthenticatedError(f"this call needs a bearer token of the {wanted} role")
        fingerprint = _fingerprint(token.strip())
        granted = {role for role, known in self._fingerprints.items() if fingerprint in known}
        if not granted:
            raise UnauthenticatedError("the server does not know this token")
        if granted.isdisjoint(roles):
            raise PermissionDeniedError(f"this call needs the {wanted} role, not {min(granted)}")

    def reload(self) -> bool:
        """Read the files again. True if a token was withdrawn."""
        withdrawn = False
        for role, file in self._files.items():
            file.reload()
            withdrawn |= not self._fingerprints[role] <= file.keys
            self._fingerprints[role] = file.keys
        return withdrawn

    def bad_lines(self) -> dict[str, int]:
        """Each file's first bad line, by role: 0 if it is sound, -1 if empty or unreadable."""
        return {
            role: (min(file.faults) or -1) if file.faults else 0
            for role, file in self._files.items()
        }


def _parse_fingerprints(text: str) -> tuple[set[bytes], dict[int, str]]:
    tokens, faults = split_bearer_tokens(text)
    return set(map(_fingerprint, tokens.values())), faults


def _fingerprint(token: str) -> bytes:
    """Tokens are looked up by their hash, so that the time of a lookup cannot reveal them."""
    return hashlib.sha256(token.encode(errors="replace")).digest()


def refuse_unprotected_ports(config: ServerConfig) -> None:
    mutual_tls = bool(config.tls and config.tls.client_ca)
    ports = [
        ("--listen", config.listen, config.tls, mutual_tls, "--tls-cert and --tls-key"),
        ("--http", config.http, http_tls(config), False, "--http-cert and --http-key"),
    ]
    for flag, address, tls, guarded, tls_flags in ports:
        if config.insecure or not _beyond_loopback(address):
            continue
        if not (config.tokens or guarded):
            raise SetupError(
                f"{flag} {address} is not a loopback address and would be open to anyone: "
                "set tokens (--agent-token-file, --router-token-file, --admin-token-file), "
                "or pass --insecure"
            )
        if not tls:
            raise SetupError(
                f"{flag} {address} is not a loopback address, and tokens would reach it "
                f"unencrypted: set {tls_flags}, or pass --insecure"
            )
    if config.etcd and config.tokens and AccessRole.ADMIN not in config.tokens:
        raise SetupError("servers call one another with the admin token: set --admin-token-file")


def http_tls(config: ServerConfig) -> TlsFiles | None:
    """Beyond loopback, the HTTP port borrows the gRPC port's certificate if it has none.

    It never demands a certificate from callers, since probes have none.
    """
    if not config.http_tls and config.tls and _beyond_loopback(config.http):
        return TlsFiles(cert=config.tls.cert, key=config.tls.key)
    return config.http_tls


def _beyond_loopback(address: str | None) -> bool:
    return address is not None and not is_loopback(split_address(address)[0])


def cluster_credentials(config: ServerConfig) -> Credentials:
    """What a server presents to the others: the admin token and its own certificate."""
    token, tls = config.tokens.get(AccessRole.ADMIN), config.tls
    return Credentials(
        token=token if isinstance(token, str) else None,
        token_file=token if isinstance(token, Path) else None,
        tls_ca=(tls.ca or tls.client_ca) if tls else None,
        tls_cert=tls.cert if tls else None,
        tls_key=tls.key if tls else None,
        tls_server_name=tls.server_name if tls else None,
    )
