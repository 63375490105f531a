"""An engine's figures on its own /metrics, read from the ledger at each scrape."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from itertools import accumulate, chain
from typing import Any

import msgspec
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector, CollectorRegistry
from prometheus_client.utils import floatToGoString

from kvcached.engine import seams
from kvcached.engine.peers import engine_id
from kvcached.sharing.control import open_ledger, read_rows
from kvcached.sharing.histogram import BOUNDS
from kvcached.sharing.row import Row

_LABELS = ["tenant", "device", "pid"]
_KINDS = ("used", "live", "cached", "fixed", "floor", "limit")
_LATENCIES = {
    "map": "Time to back and zero one chunk.",
    "reclaim": "Time from being asked for memory to having given it back.",
}

_engines: set[str] = set()


class EngineCollector(Collector):
    def describe(self) -> Iterator[Metric]:
        return _families([])

    def collect(self) -> Iterator[Metric]:
        with closing(open_ledger()) as reader:
            rows = read_rows(reader)
        return _families([row for row in rows if row.engine in _engines and row.metrics])


def _families(rows: list[Row]) -> Iterator[Metric]:
    sizes = GaugeMetricFamily("kvcached_bytes", "Memory by kind.", labels=[*_LABELS, "kind"])
    starved = CounterMetricFamily(
        "kvcached_starved_seconds", "Time with requests but no memory to run any.", labels=_LABELS
    )
    latencies = {
        key: HistogramMetricFamily(f"kvcached_{key}_seconds", text, labels=_LABELS)
        for key, text in _LATENCIES.items()
    }
    for row in rows:
        labels = [row.name, row.device, str(row.pid)]
        for kind in _KINDS:
            if (size := getattr(row, kind)) is not None:
                sizes.add_metric([*labels, kind], size)
        starved.add_metric(labels, row.metrics["starved"])
        for key, family in latencies.items():
            counts = accumulate(row.metrics[key]["counts"])
            buckets = list(zip(map(floatToGoString, BOUNDS), counts, strict=True))
            family.add_metric(labels, buckets, row.metrics[key]["sum"])
    yield from (sizes, starved, *latencies.values())


@functools.cache
def export() -> None:
    """Add our metrics to this front end's /metrics."""
    collector = EngineCollector()
    if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
        # With several front ends, each scrape makes a registry of its own with only this in it.
        seams.ALL_METRICS.wrap(lambda collect, self: chain(collect(self), collector.collect()))
        return

    def with_ours(original: Callable[[], CollectorRegistry]) -> Any:
        registry = original()
        with suppress(ValueError):  # It is there already.
            registry.register(collector)
        return registry

    seams.check([seams.METRICS_REGISTRY])
    seams.METRICS_REGISTRY.wrap(with_ours)


def follow(ready_response: bytes) -> None:
    """Take note of an engine that this front end serves.

    Its own config does not tell: each of several front ends makes up another id.
    """
    if ready_response:
        _engines.add(engine_id(msgspec.msgpack.decode(ready_response)["instance_id"]))
