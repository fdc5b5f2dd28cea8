"""The server's Prometheus metrics. Those that TensorFlow Serving has too keep its names."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from .versions import Versions

PATH = "/monitoring/prometheus/metrics"
_SERVING = ":tensorflow:serving:"
_MICROSECONDS = [10 * 2**power for power in range(23)]


class Metrics:
    def __init__(self, name: str, versions: Versions, in_flight: Callable[[], int]) -> None:
        self._requests: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._name, self._versions, self._in_flight = name, versions, in_flight
        self.registry = prometheus_client.CollectorRegistry()
        self.registry.register(self)
        prometheus_client.ProcessCollector(registry=self.registry)
        whole = self._histogram("request_latency", "A prediction's microseconds.", "entrypoint")
        self.request_latency = {
            "REST": whole.labels(name, "predict", "REST"),
            "GRPC": whole.labels(name, "Predict", "GRPC"),
        }
        own = self._histogram("runtime_latency", "The model's microseconds.", "runtime")
        self.runtime_latency = own.labels(name, "Predict", "tvm-sparse")

    def _histogram(self, name: str, meaning: str, label: str) -> prometheus_client.Histogram:
        labels = "model_name", "API", label
        return prometheus_client.Histogram(
            _SERVING + name, meaning, labels, registry=self.registry, buckets=_MICROSECONDS
        )

    def count(self, status: str) -> None:
        with self._lock:
            self._requests[status] += 1

    def collect(self) -> Iterator[Metric]:
        # Without a type, since a counter's name would have to end in `_total`.
        requests = Metric(f"{_SERVING}request_count", "Requests.", "unknown")
        for status, count in dict(self._requests).items():
            requests.add_sample(requests.name, {"model_name": self._name, "status": status}, count)
        yield requests
        if current := self._versions.current:
            yield GaugeMetricFamily("tvm_sparse_version", "The one being served.", current.number)
        yield GaugeMetricFamily("tvm_sparse_in_flight", "Queued or running.", self._in_flight())
        failed = self._versions.failed_loads
        yield CounterMetricFamily("tvm_sparse_failed_loads", "Of versions.", failed)
