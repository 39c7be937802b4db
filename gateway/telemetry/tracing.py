"""OpenTelemetry spans. Stage spans are built when a request ends, from its recorded times."""

import os
import time
from typing import Any

from gateway.telemetry.logs import log

Metadata = tuple[tuple[str, str], ...]


class Tracing:
    def __init__(self) -> None:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        named = "service.name" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        service = os.environ.get("OTEL_SERVICE_NAME", "triton-gateway")
        resource = Resource.create({} if named else {"service.name": service})
        self._provider = TracerProvider(resource=resource)
        exporter = ConsoleSpanExporter() if _exporter() == "console" else OTLPSpanExporter()
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("gateway")
        self._propagator = TraceContextTextMapPropagator()

    def start_span(
        self, route: str, trace_headers: Metadata, arrived: float
    ) -> tuple[Any, Metadata]:
        """The request's span, and the headers that put Triton's spans under it.

        `route` is an HTTP path, or gRPC's SERVICE/METHOD.
        """
        from opentelemetry import trace

        span = self._tracer.start_span(
            f"POST {route}" if route.startswith("/") else route,
            self._propagator.extract(dict(trace_headers)),
            trace.SpanKind.SERVER,
            start_time=_wall_ns(arrived),
        )
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, trace.set_span_in_context(span))
        return span, tuple(carrier.items())

    def end_span(
        self, span: Any, stages: list[tuple[str, float]], attributes: dict[str, object]
    ) -> None:
        """Adds a child span for each stage, and ends `span`. `stages` holds their start times."""
        from opentelemetry import trace

        ends = [*(start for _, start in stages[1:]), time.monotonic()]
        parent = trace.set_span_in_context(span)
        for (stage, start), end in zip(stages, ends, strict=True):
            child = self._tracer.start_span(stage, parent, start_time=_wall_ns(start))
            child.end(_wall_ns(end))
        span.set_attributes(attributes)
        if "error.type" in attributes:
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    def close(self) -> None:
        self._provider.shutdown()


def tracing_from_environment() -> Tracing | None:
    if os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true" or _exporter() == "none":
        return None
    protocol = _otlp("PROTOCOL") or "http/protobuf"
    if _exporter() not in ("otlp", "console") or protocol != "http/protobuf":
        log.warning("not tracing: traces go to the console, or over OTLP as http/protobuf")
        return None
    try:
        return Tracing()
    except ImportError:
        log.warning("not tracing: the OTEL_ variables need the `otel` extra to be installed")
        return None


def _otlp(setting: str) -> str:
    names = (f"OTEL_EXPORTER_OTLP_TRACES_{setting}", f"OTEL_EXPORTER_OTLP_{setting}")
    return os.environ.get(names[0]) or os.environ.get(names[1], "")


def _exporter() -> str:
    return os.environ.get("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp("ENDPOINT") else "none")


def _wall_ns(monotonic: float) -> int:
    return time.time_ns() - int((time.monotonic() - monotonic) * 1e9)
