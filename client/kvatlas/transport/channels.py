"""Addresses, gRPC channels and reconnection, shared by client, agent and server."""

import ipaddress
import random
import re
from collections.abc import Iterable

import grpc

from kvatlas.transport.credentials import Credentials, channel_credentials
from kvatlas.transport.errors import KvatlasError, SetupError, UnavailableError, error_for

MAX_MESSAGE_BYTES = 64 << 20

# All that a caller sees of a server that wants TLS, or a certificate, and gets none.
_HUNG_UP = re.compile("failed to connect.*(Socket closed|reset by peer|Broken pipe)")
_CHANNEL_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Callers open a new channel for each attempt. With gRPC's shared pool it would inherit the
    # last one's backoff, which grows to two minutes.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_retries", 0),
    ("grpc.enable_http_proxy", 0),
    # Ends a stream whose other host has vanished without closing it.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    ("grpc.http2.ping_timeout_ms", 5_000),  # newer gRPC uses this in place of the keepalive timeout
    ("grpc.http2.max_pings_without_data", 0),
)


def split_address(address: str) -> tuple[str, int]:
    """`HOST:PORT` or `[IPV6]:PORT` as a host without brackets and a port."""
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit()) or int(port) > 65535:
        raise SetupError(f"{address!r} is not an address of the form HOST:PORT")
    return host.strip("[]"), int(port)


def parse_addresses(addresses: str | Iterable[str]) -> list[str]:
    """Checked server addresses, from a list or from one string with commas."""
    parts = addresses.split(",") if isinstance(addresses, str) else addresses
    try:
        parsed = list(dict.fromkeys(filter(None, map(str.strip, parts))))
    except TypeError:
        raise SetupError(f"servers must be strings like 'HOST:PORT', not {addresses!r}") from None
    if not parsed:
        raise SetupError("no server address was given")
    for address in parsed:
        split_address(address)
    return parsed


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    if tls := channel_credentials(credentials):
        return grpc.secure_channel(address, tls, _options(credentials))
    return grpc.insecure_channel(address, _CHANNEL_OPTIONS)


def open_aio_channel(address: str, credentials: Credentials) -> grpc.aio.Channel:
    if tls := channel_credentials(credentials):
        return grpc.aio.secure_channel(address, tls, _options(credentials))
    return grpc.aio.insecure_channel(address, _CHANNEL_OPTIONS)


def call_error(address: str, failure: grpc.RpcError) -> KvatlasError:
    """The typed error for a failed call."""
    error = error_for(failure.code(), failure.details() or failure.code().name)
    if isinstance(error, UnavailableError):
        hint = "; if it uses TLS, check the authority and the client certificate given here"
        hung_up = _HUNG_UP.search(str(error))
        return UnavailableError(f"{address} is unavailable: {error}{hint if hung_up else ''}")
    return error


def retry_delay(failures: int) -> float:
    """Seconds before the next attempt to connect: doubling, with jitter, and never long.

    The cap keeps the time from a server's return to its first whole answer under a second.
    """
    return min(0.025 * 2.0 ** min(failures, 10), 0.6) * random.uniform(0.5, 1.0)


def _options(credentials: Credentials) -> list[tuple[str, object]]:
    options: list[tuple[str, object]] = list(_CHANNEL_OPTIONS)
    if credentials.tls_server_name:
        options.append(("grpc.ssl_target_name_override", credentials.tls_server_name))
    return options
