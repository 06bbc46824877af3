"""Exports spans over OTLP, if the standard `OTEL_` variables name a place for them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from fanline import tracing
from fanline.errors import UsageError

_PROTOCOL = "http/protobuf"


def are_wanted() -> bool:
    """Raises for variables that ask for what it cannot do."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower()
    endpoint = _otlp_variable("ENDPOINT")
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if disabled or exporter == "none" or not (exporter or endpoint):
        return False
    if exporter not in ("", "otlp") or _otlp_variable("PROTOCOL") not in ("", _PROTOCOL):
        raise UsageError(
            "fanline exports traces by OTLP over HTTP only. Set OTEL_TRACES_EXPORTER to otlp or "
            f"none, and OTEL_EXPORTER_OTLP_PROTOCOL to {_PROTOCOL}."
        )
    if endpoint and not re.match(r"https?://[^/:?#]", endpoint, re.IGNORECASE):
        raise UsageError("OTEL_EXPORTER_OTLP_ENDPOINT must look like http://collector:4318.")
    return True


@contextmanager
def exporting(process: str) -> Iterator[None]:
    """Sends what is left when the block ends."""
    try:
        from opentelemetry import trace
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        raise UsageError(
            "The OTEL_ variables ask for traces, but the exporter is not installed. Run "
            "`pip install '.[otel]'` in fanline's checkout, or set OTEL_SDK_DISABLED=true."
        ) from error

    provider = None
    # A module of FANLINE_APP, or `opentelemetry-instrument`, may have set up its own.
    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        ours = Resource.create({"service.name": f"fanline-{process}", "fanline.process": process})
        try:
            resource = ours.merge(OTELResourceDetector().detect())
            provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        except ValueError as error:
            raise UsageError(f"Check the OTEL_ variables: {error}") from error
        trace.set_tracer_provider(provider)
    tracing.tracer = trace.get_tracer("fanline", version("fanline"))
    try:
        yield
    finally:
        tracing.tracer = None
        if provider:
            provider.shutdown()


def _otlp_variable(name: str) -> str:
    specific, general = f"OTEL_EXPORTER_OTLP_TRACES_{name}", f"OTEL_EXPORTER_OTLP_{name}"
    return (os.environ.get(specific) or os.environ.get(general, "")).strip()
