"""Prometheus metrics and structured JSON logs. Neither contains any content of a request."""

import json
import logging
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import override

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, start_http_server

from stratagem.agent import InvalidInput
from stratagem.services.server.worker_pools import ConcurrencyLimiter

_DURATION_BUCKET_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)
_LOGGED_SECONDS_DECIMALS = 6
_FIELDS_ATTRIBUTE = "fields"  # Of a `LogRecord`.

_logger = logging.getLogger("stratagem")


class Telemetry:
    """The metrics of one server.

    Args:
        limiters: The limiters whose admitted calls the gauge `stratagem_admitted` reports.
    """

    def __init__(self, limiters: Iterable[ConcurrencyLimiter]) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._call_counter = Counter("stratagem_calls", "Completed calls.", ["method", "code"], registry=self._registry)
        self._duration_histogram = Histogram(
            "stratagem_call_seconds",
            "Duration of completed calls.",
            ["method"],
            registry=self._registry,
            buckets=_DURATION_BUCKET_SECONDS,
        )
        admitted_gauge = Gauge("stratagem_admitted", "Running and queued calls.", ["kind"], registry=self._registry)
        for limiter in limiters:
            admitted_gauge.labels(limiter.name).set_function(limiter.get_call_count)

    def record_call(self, method: str, tenant: str, code: str, seconds: float) -> None:
        """Count and log one completed call. `code` is the name of its gRPC status; "OK" is logged at debug level."""
        self._call_counter.labels(method, code).inc()
        self._duration_histogram.labels(method).observe(seconds)
        level = logging.DEBUG if code == "OK" else logging.INFO
        if _logger.isEnabledFor(level):
            seconds = round(seconds, _LOGGED_SECONDS_DECIMALS)
            log_event("call", {"method": method, "tenant": tenant, "code": code, "seconds": seconds}, level)

    @contextmanager
    def serve_metrics(self, host: str, port: int) -> Iterator[None]:
        """Serve the metrics over HTTP for the duration of the block. Port 0 selects a free port, which is logged.

        Raises:
            InvalidInput: The address cannot be bound.
        """
        try:
            server, _ = start_http_server(port, host.strip("[]"), self._registry)
        except OSError as error:
            message = f"cannot listen on {host}:{port} ({error.strerror}); choose another port"
            raise InvalidInput(message, ("metrics",)) from None
        log_event("metrics", {"address": f"{host}:{server.server_port}"})
        with server:
            try:
                yield
            finally:
                server.shutdown()


class _JsonLinesFormatter(logging.Formatter):
    """Formats each record as one JSON object."""

    @override
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage(),
        }
        error_type, _, error_traceback = record.exc_info or (None, None, None)
        if error_type:  # The exception's message is left out, because it may quote a request.
            line["error"] = error_type.__name__
            line["trace"] = "".join(traceback.format_tb(error_traceback))
        return json.dumps(line | getattr(record, _FIELDS_ATTRIBUTE, {}))


def log_event(event: str, fields: dict[str, object], level: int = logging.INFO) -> None:
    """Log `event`, with `fields` as further keys of its JSON object."""
    _logger.log(level, event, extra={_FIELDS_ATTRIBUTE: fields})


def configure_json_logging(level: str) -> None:
    """Write all of the process's logs to standard error as JSON lines, and Stratagem's from `level` up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLinesFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    _logger.setLevel(level.upper())
