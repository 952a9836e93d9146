"""OpenTelemetry spans, made with the process's own tracer provider. Nothing here installs one.

A process that has not imported OpenTelemetry has no provider, so it is never imported for one.
Attributes must never hold tokens, keys, salts or sessions.
"""

import functools
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

from kvatlas_proto.v1.router_pb2 import PlaceResponse, Query

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer

Attributes = Mapping[str, str | int | float | bool]

_UNTRACED = nullcontext()


def start_span(name: str, attributes: Attributes) -> "Span | None":
    """A span under the current one, for the caller to end. None if it would not be recorded."""
    if tracer := _tracer():
        span = tracer.start_span(name, attributes=attributes)
        return span if span.is_recording() else None
    return None


@contextmanager
def spanning(name: str, attributes: Attributes) -> Iterator[None]:
    """A span around a block, which is the parent of those that start inside it."""
    if span := start_span(name, attributes):
        from opentelemetry.trace import use_span

        with use_span(span, record_exception=False, set_status_on_exception=False), _ending(span):
            yield
    else:
        yield


def asking(name: str, model: str, query: Query) -> "AbstractContextManager[Span | None]":
    """The caller's span of a query. It becomes the parent of the server's."""
    if not (tracer := _tracer()):
        return _UNTRACED
    from opentelemetry.trace import SpanKind, get_current_span

    parent = get_current_span().get_span_context()
    if parent.is_valid and not parent.trace_flags.sampled:
        return _UNTRACED
    span = tracer.start_span(name, kind=SpanKind.CLIENT, attributes={"kvatlas.model": model})
    if not span.is_recording():
        return _UNTRACED
    query.traceparent = _traceparent(span)
    return _ending(span)


def answering(name: str, query: Query) -> "Span | None":
    """A server's span of a sampled query. It becomes the parent wherever the query goes next."""
    if not (tracer := _tracer()):
        return None
    from opentelemetry.trace import SpanKind, get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract({"traceparent": query.traceparent[:256]})
    if not get_current_span(context).get_span_context().trace_flags.sampled:
        return None
    span = tracer.start_span(name, context, SpanKind.SERVER)
    if not span.is_recording():
        return None
    query.traceparent = _traceparent(span)
    return span


def describe_placement(span: "Span", prompt_tokens: int, response: PlaceResponse) -> None:
    span.set_attribute("kvatlas.prompt_tokens", prompt_tokens)
    span.set_attribute("kvatlas.degraded", response.degraded)
    span.set_attribute("kvatlas.node", response.target.node)
    span.set_attribute("kvatlas.cached_tokens", response.target.cached_tokens)
    span.set_attribute("kvatlas.partial", response.partial)


def mark_failed(span: "Span", kind: str) -> None:
    """Only the kind of error is kept, since a message may quote the request."""
    from opentelemetry.trace import StatusCode

    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)


@contextmanager
def _ending(span: "Span") -> Iterator["Span"]:
    try:
        yield span
    except Exception as error:
        mark_failed(span, type(error).__name__)
        raise
    finally:
        span.end()


def _tracer() -> "Tracer | None":
    # Another thread may be in the middle of importing it.
    trace = sys.modules.get("opentelemetry.trace")
    if not trace or not hasattr(trace, "get_tracer_provider"):
        return None
    return _tracer_of(trace.get_tracer_provider())


@functools.lru_cache(maxsize=1)
def _tracer_of(provider: object) -> "Tracer | None":
    from opentelemetry import trace

    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    return trace.get_tracer("kvatlas")


def _traceparent(span: "Span") -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"
