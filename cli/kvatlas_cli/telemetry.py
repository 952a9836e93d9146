"""Sets up the export of traces from the standard OTEL_* variables."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread
from typing import TYPE_CHECKING

from kvatlas import SetupError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace.export import SpanExporter

# The longest wait for spans at exit. An exporter would retry an unreachable collector for much
# longer.
_FLUSH_S = 3.0

log = logging.getLogger(__name__)


@contextmanager
def exporting_traces(service: str) -> Iterator[None]:
    """Does nothing, and imports nothing, unless an endpoint or an exporter is set."""
    names = _exporter_names()
    if not names:
        yield
        return
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import set_tracer_provider

    resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
    try:
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        for name in names:
            provider.add_span_processor(BatchSpanProcessor(_exporter(name)))
    except (ValueError, OSError) as error:
        raise SetupError(f"an OTEL_* variable is unusable: {error}") from None
    set_tracer_provider(provider)
    try:
        yield
    finally:
        flush = Thread(target=provider.shutdown, daemon=True)
        flush.start()
        flush.join(_FLUSH_S)
        if flush.is_alive():
            log.warning("stopping before the last spans were exported")


def _exporter_names() -> list[str]:
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return []
    names = os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "")
    return [name for name in map(str.strip, names.lower().split(",")) if name not in ("", "none")]


def _exporter(name: str) -> "SpanExporter":
    if name == "console":
        from opentelemetry.sdk.trace.export import ConsoleSpanExporter

        return ConsoleSpanExporter()
    if name != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER is {name!r}; use otlp, console or none")
    protocol = _otlp("PROTOCOL") or "http/protobuf"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use http/protobuf or grpc")


def _otlp(setting: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{setting}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{setting}") or general).strip()
