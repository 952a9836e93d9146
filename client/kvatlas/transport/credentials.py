"""Tokens, certificates and the fleet secret, read from files or the environment."""

import os
from dataclasses import dataclass, field, fields
from typing import Self

import grpc

from kvatlas.transport.errors import SetupError
from kvatlas.transport.files import File, decode_text, read_file


@dataclass(frozen=True, kw_only=True)
class Credentials:
    """How to prove oneself to a server, and how to check the server.

    Files are read again for every connection, so they can be rotated without a restart.
    """

    token: str | None = field(default=None, repr=False)
    token_file: File | None = None  # its first token is presented
    tls: bool = False  # use TLS with the system's authorities; implied by the files below
    tls_ca: File | None = None
    tls_cert: File | None = None  # with `tls_key`, for mutual TLS
    tls_key: File | None = None
    tls_server_name: str | None = None  # expected in the certificate instead of the address

    def __post_init__(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise SetupError("a TLS certificate and its key must be given together")

    @classmethod
    def from_env(cls) -> Self:
        """Read each field from `KVATLAS_<FIELD>`."""
        given = {f.name: os.environ.get(f"KVATLAS_{f.name.upper()}") or None for f in fields(cls)}
        tls = (given.pop("tls") or "").lower() in ("1", "true", "yes", "on")
        return cls(tls=tls, **given)


def call_metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    """The headers of one call, with the token as it is now."""
    if credentials.token_file:
        tokens = read_bearer_tokens(credentials.token_file)
    elif credentials.token:
        tokens = parse_bearer_tokens(credentials.token, "the token")
    else:
        return ()
    return (("authorization", f"Bearer {tokens[0]}"),)


def channel_credentials(credentials: Credentials) -> grpc.ChannelCredentials | None:
    """None for plain text."""
    files = credentials.tls_ca, credentials.tls_key, credentials.tls_cert
    if not credentials.tls and not any(files):
        return None
    authorities, key, certificate = (read_pem(file) if file else None for file in files)
    return grpc.ssl_channel_credentials(authorities, key, certificate)


def key_secret(file: File | None = None) -> bytes:
    """The fleet secret: from `file`, KVATLAS_KEY_SECRET_FILE or KVATLAS_KEY_SECRET, else none."""
    if file := file or os.environ.get("KVATLAS_KEY_SECRET_FILE"):
        if not (secret := read_file(file).strip()):
            raise SetupError(f"{os.fspath(file)} is empty, and should hold the fleet secret")
        return secret
    return os.fsencode(os.environ.get("KVATLAS_KEY_SECRET", "")).strip()


def read_bearer_tokens(file: File) -> list[str]:
    return parse_bearer_tokens(decode_text(read_file(file)), os.fspath(file))


def parse_bearer_tokens(text: str, source: str) -> list[str]:
    """Parse a caller's tokens. Only the first is presented, so bad lines after it are ignored."""
    tokens, faults = split_bearer_tokens(text)
    if faults and not (tokens and min(tokens) < min(faults)):
        raise SetupError(f"{source}, line {min(faults)}: {faults[min(faults)]}")
    if not tokens:
        raise SetupError(f"{source} is empty" + " but for comments" * bool(text.strip()))
    return list(tokens.values())


def split_bearer_tokens(text: str) -> tuple[dict[int, str], dict[int, str]]:
    """The tokens, and what is wrong with the other lines, both by line number.

    A line that starts with # is a comment. No message shows a token.
    """
    tokens, faults = {}, {}
    for number, line in enumerate(map(str.strip, text.splitlines()), 1):
        if not line or line.startswith("#"):
            continue
        if line.isascii() and line.isprintable() and " " not in line:
            tokens[number] = line
        else:
            faults[number] = "expected one token a line, of printable ASCII without spaces"
    return tokens, faults


def read_pem(file: File) -> bytes:
    content = read_file(file)
    if b"-----BEGIN " not in content:
        raise SetupError(f"{os.fspath(file)} is not a PEM file")
    return content
