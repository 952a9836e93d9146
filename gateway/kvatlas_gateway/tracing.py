"""The gateway's span of a request, between the caller's and the engine's."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.trace import (
    ProxyTracerProvider,
    SpanKind,
    get_tracer,
    get_tracer_provider,
    use_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvatlas.transport.tracing import mark_failed
from kvatlas_gateway.access_log import RequestFacts
from kvatlas_routing.request import ApiRequest

_TRACER = get_tracer("kvatlas")
_W3C = TraceContextTextMapPropagator()


@contextmanager
def traced(request: ApiRequest, facts: RequestFacts) -> Iterator[None]:
    """Makes the span the parent in `request.headers`. With tracing off they stay the caller's."""
    if isinstance(get_tracer_provider(), ProxyTracerProvider):
        yield
        return
    parent, attributes = _W3C.extract(request.headers), facts.attributes()
    span = _TRACER.start_span("kvatlas.gateway", parent, SpanKind.SERVER, attributes)
    # An exception's message may quote the prompt, so only its kind is recorded.
    with use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        _W3C.inject(request.headers)
        try:
            yield
        except Exception as error:
            mark_failed(span, type(error).__name__)
            raise
        finally:
            span.set_attributes(facts.attributes())
