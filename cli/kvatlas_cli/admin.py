"""What the operators' subcommands share: calling a server, and printing what it says."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import grpc
from google.protobuf.json_format import MessageToJson
from google.protobuf.message import Message

from kvatlas import UnavailableError
from kvatlas.transport.channels import call_error, open_channel
from kvatlas.transport.credentials import call_metadata
from kvatlas_cli.options import Connection
from kvatlas_proto.v1.admin_pb2 import ChangeResponse
from kvatlas_proto.v1.admin_pb2_grpc import AdminStub

_TIMEOUT_S = 40.0  # a change may have to wait for a server's lease to run out
_CONNECT_S = 3.0


def call(
    connection: Connection,
    method: str,
    request: Message,
    stub: Callable[[grpc.Channel], Any] = AdminStub,
) -> Any:
    """The response of the first server that gives one."""
    errors = []
    metadata = call_metadata(connection.credentials)
    for address in connection.addresses:
        with open_channel(address, connection.credentials) as channel:
            try:
                _probe(channel)
                return getattr(stub(channel), method)(
                    request, timeout=_TIMEOUT_S, metadata=metadata
                )
            except grpc.RpcError as failure:
                error = call_error(address, failure)
        if not isinstance(error, UnavailableError):
            raise error
        errors.append(str(error))
    raise UnavailableError("; ".join(errors) + ". Is it running, and is --server right?")


def _probe(channel: grpc.Channel) -> None:
    """Detect a frozen server with a quick health check, since the real call may take long."""
    check: Any = channel.unary_unary("/grpc.health.v1.Health/Check")
    check(b"", timeout=_CONNECT_S)


def print_change(summary: str, change: ChangeResponse, as_json: bool) -> None:
    if as_json:
        print_json(change)
        return
    print(f"{printable(summary)} (registry revision {change.stamp.revision})")
    for server in change.unacknowledged:
        print(f"Server {printable(server)} lost its lease before acknowledging.", file=sys.stderr)


def print_json(message: Message, indent: int | None = 2) -> None:
    text = MessageToJson(
        message,
        indent=indent,
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=True,
    )
    print(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers align right. Nothing is cut or wrapped, so that ids can be copied."""
    body = list(rows)
    cells = [list(header), *([_cell(value) for value in row] for row in body)]
    columns = range(len(header))
    widths = [max(len(row[column]) for row in cells) for column in columns]
    numeric = [any(isinstance(row[column], int | float) for row in body) for column in columns]
    for row in cells:
        padded = (
            row[c].rjust(widths[c]) if numeric[c] else row[c].ljust(widths[c]) for c in columns
        )
        print("  ".join(padded).rstrip())


def printable(text: str) -> str:
    """Escape control characters, so that names from engines cannot steer the terminal."""
    return text if text.isprintable() else text.encode("unicode_escape").decode()


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.1f}"
    return f"{value:,}" if isinstance(value, int) else printable(str(value))
