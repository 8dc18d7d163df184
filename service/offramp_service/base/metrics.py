"""Prometheus metrics, and the HTTP port that serves them beside a health check."""

from __future__ import annotations

import socket
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from prometheus_client import REGISTRY, Counter, Histogram, make_wsgi_app, start_wsgi_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.settings import HostPort, spell

CALLS = Counter("offramp_calls", "gRPC calls that were answered.", ["method", "code"])
RECEIVED_BYTES = Counter("offramp_received_bytes", "Bytes of chunks that were stored.")
SENT_BYTES = Counter("offramp_sent_bytes", "Bytes of artifacts that were downloaded.")
PUBLISHED_BYTES = Counter("offramp_published_bytes", "Bytes of artifacts that were stored.")
CONVERSIONS = Counter(
    "offramp_conversions", "Models that were converted, by whether a graph was reused.", ["graph"]
)
WEBHOOKS = Counter("offramp_webhooks", "Attempts to deliver an event.", ["outcome"])
_FINISHED = Counter("offramp_finished_jobs", "Jobs that became final.", ["state", "code"])
_STAGE_SECONDS = Histogram(
    "offramp_stage_seconds",
    "Time that final jobs spent in each stage.",
    ["stage"],
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3000),
)

Backlog = Callable[[], tuple[Mapping[str, int], float]]

_MAX_CODES = 100
_codes: set[str] = set()


def count_finished(state: str, code: str, timings: Mapping[str, float]) -> None:
    if len(_codes) < _MAX_CODES:  # A job's process chooses the code, and each one is a new series.
        _codes.add(code)
    _FINISHED.labels(state, code if code in _codes else "other").inc()
    for stage, seconds in timings.items():
        _STAGE_SECONDS.labels(stage).observe(seconds)


class _QueueCollector(Collector):
    def __init__(self, backlog: Backlog) -> None:
        self._backlog = backlog

    def collect(self) -> Iterable[GaugeMetricFamily]:
        try:
            counts, waited = self._backlog()
        except Outage:
            return
        jobs = GaugeMetricFamily("offramp_jobs", "Jobs that are not final.", labels=["state"])
        for state, count in counts.items():
            jobs.add_metric([state], count)
        yield jobs
        yield GaugeMetricFamily("offramp_queue_age_seconds", "The longest wait so far.", waited)


@contextmanager
def serving(address: HostPort, backlog: Backlog, healthy: Callable[[], bool]) -> Iterator[HostPort]:
    """Yields the address that was bound."""
    exposition = make_wsgi_app()

    def application(environ: dict[str, Any], respond: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] == "/metrics":
            body: Iterable[bytes] = exposition(environ, respond)
            return body
        status = "404 Not Found"
        if environ["PATH_INFO"] == "/health":
            status = "200 OK" if healthy() else "503 Service Unavailable"
        respond(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    try:
        host = address.host if ":" in address.host else socket.gethostbyname(address.host)
        server, _ = start_wsgi_server(address.port, host)
    except OSError as error:
        raise BadSetting(
            f"{spell('metrics_listen')}: cannot listen on {address}: {error.strerror}."
        ) from None
    server.RequestHandlerClass.timeout = 10  # type: ignore[attr-defined]
    server.set_app(application)
    REGISTRY.register(_QueueCollector(backlog))
    with server:
        yield HostPort(address.host, server.server_port)
        server.shutdown()
