"""A collector that takes OTLP traces over HTTP and gRPC, on loopback."""

from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as pb
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as pb_grpc


class Span(NamedTuple):
    service: str
    name: str
    trace: str
    id: str
    parent: str
    attributes: dict


class Collector:
    def __init__(self):
        self.spans = []
        collector = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                collector.Export(pb.ExportTraceServiceRequest.FromString(body))
                self.send_response(200)
                self.send_header("Content-Length", "0")
                self.end_headers()

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        pb_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        grpc_port = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        self._ports = {"http/protobuf": self._http.server_port, "grpc": grpc_port}

    def env(self, protocol="http/protobuf", delay_ms=20):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self._ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_BSP_SCHEDULE_DELAY": str(delay_ms),
        }

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def ancestry(self, span):
        """The span and those above it, as far as they have arrived."""
        parent = next((s for s in self.spans if (s.trace, s.id) == (span.trace, span.parent)), None)
        return [span, *self.ancestry(parent)] if parent else [span]

    def Export(self, request, context=None):
        for group in request.resource_spans:
            service = _values(group.resource.attributes)["service.name"]
            for span in (span for scope in group.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                self.spans.append(Span(service, span.name, *ids, _values(span.attributes)))
        return pb.ExportTraceServiceResponse()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0)


def _values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}
