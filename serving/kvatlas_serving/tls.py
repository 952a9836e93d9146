"""TLS for the ports that kvatlas opens, and for its calls to engines."""

import asyncio
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import grpc

from kvatlas import SetupError
from kvatlas.transport.credentials import read_pem

_RELOAD_S = 1.0

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class TlsFiles:
    cert: Path
    key: Path
    client_ca: Path | None = None  # demand certificates from callers


def tls_files(
    flag: str, cert: Path | None, key: Path | None, client_ca: Path | None = None
) -> TlsFiles | None:
    """From the flags FLAG-cert, FLAG-key and FLAG-client-ca. None means plain text."""
    if cert and key:
        return TlsFiles(cert=cert, key=key, client_ca=client_ca)
    if cert or key or client_ca:
        raise SetupError(f"TLS on {flag} needs both {flag}-cert and {flag}-key")
    return None


class Certificates(NamedTuple):
    key: bytes
    cert: bytes
    authorities: bytes | None  # the authorities of callers' certificates

    def credentials(self) -> grpc.ServerCredentials:
        mutual = self.authorities is not None
        return grpc.ssl_server_credentials([(self.key, self.cert)], self.authorities, mutual)


def read_certificates(tls: TlsFiles, known: Certificates | None = None) -> Certificates:
    """Read the files, and check that they are usable unless they equal `known`."""
    authorities = read_pem(tls.client_ca) if tls.client_ca else None
    found = Certificates(read_pem(tls.key), read_pem(tls.cert), authorities)
    if found != known:
        _server_context(tls)
    return found


class ServerContext:
    """The TLS context of an HTTP port. New connections get renewed files without a restart."""

    def __init__(self, tls: TlsFiles) -> None:
        self._tls = tls
        self._certificates = read_certificates(tls)
        self.context = self._current = _server_context(tls)
        self.context.sni_callback = self._use_current  # called in every handshake

    async def follow_files(self) -> None:
        complaint = ""
        while True:
            await asyncio.sleep(_RELOAD_S)
            try:
                found = read_certificates(self._tls, self._certificates)
                if found != self._certificates:
                    self._current, self._certificates = _server_context(self._tls), found
                complaint = ""
            except SetupError as error:
                if complaint != str(error):
                    log.warning("keeping the old certificate: %s", error)
                complaint = str(error)

    def _use_current(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        connection.context = self._current


@dataclass(frozen=True, kw_only=True)
class EngineTls:
    """How to check an engine at an https:// URL, and how to prove ourselves to it."""

    ca: Path | None = None  # by default the system's authorities
    cert: Path | None = None
    key: Path | None = None

    def __post_init__(self) -> None:
        if bool(self.cert) != bool(self.key):
            raise SetupError("give --engine-cert and --engine-key together")

    def context(self) -> ssl.SSLContext | bool:
        """The `ssl` argument of an aiohttp connector."""
        if not (self.ca or self.cert):
            return True
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self.ca:
            _trust(context, self.ca)
        else:
            context.load_default_certs()
        if self.cert and self.key:
            _present(context, self.cert, self.key)
        return context


def _server_context(tls: TlsFiles) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _present(context, tls.cert, tls.key)
    if tls.client_ca:
        _trust(context, tls.client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _present(context: ssl.SSLContext, cert: Path, key: Path) -> None:
    try:
        context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise SetupError(f"{key} is not a usable key for {cert}: {error}") from None


def _trust(context: ssl.SSLContext, authority: Path) -> None:
    try:
        context.load_verify_locations(authority)
    except OSError as error:
        raise SetupError(f"{authority} holds no usable certificate: {error}") from None
