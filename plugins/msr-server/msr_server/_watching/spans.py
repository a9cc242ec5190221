"""OpenTelemetry spans. Only a server that is given an address imports this."""

import importlib.metadata

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from msr_server._watching.record import Record

_TRACES = "/v1/traces"


class Spans:
    """They are made from a request's record once it has ended, so tracing adds nothing to a step."""

    def __init__(self, url: str, replica: str | None) -> None:
        about = {"service.name": "msr", "service.version": importlib.metadata.version("msr-server")}
        about |= {} if replica is None else {"service.instance.id": replica}
        # Not `Resource.create`, in which a variable can start detectors that ask a cloud's metadata address.
        # Nor the process's provider, to which other libraries would send their spans.
        provider = TracerProvider(resource=Resource(about).merge(OTELResourceDetector().detect()))
        endpoint = url.rstrip("/").removesuffix(_TRACES) + _TRACES
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=endpoint)))
        self._tracer = provider.get_tracer("msr_server")

    def __call__(self, record: Record) -> str:
        about = {
            "http.request.method": record.method,
            "http.route": record.route,
            "http.response.status_code": record.status,
            "gen_ai.request.model": record.model,
            "msr.request_id": record.id,
            "msr.outcome": record.outcome,
        }
        span = self._tracer.start_span(
            f"{record.method} {record.route or ''}".strip(),
            TraceContextTextMapPropagator().extract(record.headers, Context()),
            SpanKind.SERVER,
            {key: value for key, value in about.items() if value is not None},
            start_time=_nanoseconds(record.start),
        )
        for stage_id, stage in record.stages.items():
            figures = {"msr.wait": stage.wait, "msr.work": stage.work, "msr.held": stage.held}
            if stage.prompt_tokens or stage.completion_tokens:
                figures["gen_ai.usage.input_tokens"] = stage.prompt_tokens
                figures["gen_ai.usage.output_tokens"] = stage.completion_tokens
            part = self._tracer.start_span(
                stage_id, set_span_in_context(span), attributes=figures, start_time=_nanoseconds(stage.start)
            )
            # With no description: an error's message may quote the request.
            part.set_status(StatusCode.ERROR if stage.failed else StatusCode.UNSET)
            part.end(_nanoseconds(stage.end))
        span.set_status(StatusCode.ERROR if record.outcome == "failed" else StatusCode.UNSET)
        span.end(_nanoseconds(record.start + record.seconds))
        return format_trace_id(span.get_span_context().trace_id)


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
