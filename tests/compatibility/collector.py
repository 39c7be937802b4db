"""Receives spans over OTLP."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest


@contextlib.contextmanager
def collector():
    """Its URL, and a list that holds the spans once the block has ended."""
    bodies, spans = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", spans
        finally:
            server.shutdown()
    received = [
        (_values(group.resource.attributes)["service.name"], span)
        for group in ExportTraceServiceRequest.FromString(b"".join(bodies)).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
    ]
    spans += [
        {
            "name": span.name,
            "kind": span.SpanKind.Name(span.kind),
            "service": service,
            "attributes": _values(span.attributes),
            "children": [s.name for _, s in received if s.parent_span_id == span.span_id],
        }
        for service, span in received
    ]


def _values(attributes):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in attributes}
