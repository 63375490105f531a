"""Every engine's metrics and the gateway's own, as one page."""

import asyncio
from collections.abc import Iterable

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from kvcached.serve.fleet import Fleet


class _Merged(Collector):
    def __init__(self, own: list[Metric], pages: dict[str, bytes]) -> None:
        self._own, self._pages = own, pages

    def collect(self) -> Iterable[Metric]:
        families = {family.name: family for family in self._own}
        for replica, page in self._pages.items():
            for family in text_string_to_metric_families(page.decode()):
                samples, family.samples = family.samples, []
                families.setdefault(family.name, family).samples += [
                    sample._replace(labels=sample.labels | {"replica": replica})
                    for sample in samples
                ]
        return families.values()


async def page(fleet: Fleet) -> bytes:
    up = [replica for replica in fleet.replicas if replica.is_up]
    bodies = await asyncio.gather(*(replica.get("/metrics") for replica in up))
    pages = {replica.name: body for replica, body in zip(up, bodies, strict=True) if body}
    # Parsing takes tens of milliseconds, which streams should not wait for.
    return await asyncio.to_thread(generate_latest, _Merged(_own(fleet), pages))


def _own(fleet: Fleet) -> list[Metric]:
    prefix, labels = "kvcached_gateway", ["model_name", "replica"]
    queued = GaugeMetricFamily(f"{prefix}_queued", "Requests that wait.", labels=labels[:1])
    state = GaugeMetricFamily(f"{prefix}_state", "An engine's state.", labels=[*labels, "state"])
    in_flight = GaugeMetricFamily(f"{prefix}_in_flight", "Requests in an engine.", labels=labels)
    restarts = CounterMetricFamily(f"{prefix}_restarts", "Restarts of an engine.", labels=labels)
    sleeps = CounterMetricFamily(f"{prefix}_sleeps", "Times an engine slept.", labels=labels)
    for name, model in fleet.models.items():
        queued.add_metric([name], len(model.queue))
        for replica in model.replicas:
            state.add_metric([name, replica.name, replica.state], 1)
            in_flight.add_metric([name, replica.name], replica.in_flight)
            restarts.add_metric([name, replica.name], replica.restarts)
            sleeps.add_metric([name, replica.name], replica.sleeps)
    return [queued, state, in_flight, restarts, sleeps]
