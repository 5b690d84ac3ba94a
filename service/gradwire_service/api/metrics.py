"""Prometheus metrics: this process's requests, and each worker's figures from its last heartbeat."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_REGISTRY = CollectorRegistry()
_REQUESTS = Counter("gradwire_requests", "Requests answered.", ["route", "status"], registry=_REGISTRY)
_SECONDS = Histogram(
    "gradwire_request_seconds",
    "From a request's headers to its reply's last byte.",
    ["route"],
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
    registry=_REGISTRY,
)
_GAUGES = {
    "memory_bytes": "A worker's limit for resident sessions.",
    "resident_bytes": "Bytes of the sessions in a worker's memory.",
    "sessions": "Sessions in a worker's memory.",
    "queue_depth": "Commands running or waiting in a worker.",
    "batch_size": "Mean writes a launch since the worker started.",
}
_STORAGE = {
    "redis_used_bytes": "Redis's memory.",
    "redis_free_bytes": "Room below maxmemory, on the fullest master.",
    "disk_free_bytes": "Room on the disk of the blob folder and of the built-in Redis.",
}
_COUNTS = {
    "writes": "Writes committed.",
    "repeats": "Repeated writes that were answered and not applied.",
    "batches": "Launches.",
    "batched_writes": "Writes in launches.",
    "loads": "Sessions rebuilt from Redis.",
    "replayed_entries": "Log entries replayed to rebuild sessions.",
    "snapshots": "Snapshots installed.",
    "evictions": "Sessions dropped from memory to make room.",
}


@cache
def _series(route: str, status: int) -> tuple[Counter, Histogram]:
    return _REQUESTS.labels(route, status), _SECONDS.labels(route)


def observe(route: str, status: int, seconds: float) -> None:
    requests, durations = _series(route, status)
    requests.inc()
    durations.observe(seconds)


class _Fleet(Collector):
    def __init__(self, workers: list[dict[str, Any]], storage: dict[str, Any]) -> None:
        self._storage = storage
        self._workers = workers

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("gradwire_workers", "Live workers.", len(self._workers))
        for name, text in _STORAGE.items():
            if self._storage.get(name) is not None:
                yield GaugeMetricFamily(f"gradwire_{name}", text, self._storage[name])
        for name, text in _GAUGES.items():
            gauge = GaugeMetricFamily(f"gradwire_{name}", text, labels=["worker"])
            for worker in self._workers:
                gauge.add_metric([worker["id"]], worker[name])
            yield gauge
        for name, text in _COUNTS.items():
            counter = CounterMetricFamily(f"gradwire_{name}", text, labels=["worker"])
            for worker in self._workers:
                counter.add_metric([worker["id"]], worker["counts"].get(name, 0))
            yield counter
        stages = CounterMetricFamily(
            "gradwire_stage_seconds", "Time of writes by stage.", labels=["worker", "stage"]
        )
        for worker in self._workers:
            for stage, seconds in worker["seconds"].items():
                stages.add_metric([worker["id"], stage], seconds)
        yield stages


def exposition(workers: list[dict[str, Any]], storage: dict[str, Any]) -> Response:
    registry = CollectorRegistry()
    registry.register(_Fleet(workers, storage))
    return Response(generate_latest(_REGISTRY) + generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
