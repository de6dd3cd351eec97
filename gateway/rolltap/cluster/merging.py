"""The routes that every gateway answers, and how their answers become one."""

from collections.abc import Callable

import msgspec
from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from rolltap.chat import Json

Merge = Callable[[list[bytes]], bytes]


def _json(merge: Callable[[list[Json]], Json]) -> Merge:
    return lambda bodies: msgspec.json.encode(merge([msgspec.json.decode(body) for body in bodies]))


class _ByWorker(Collector):
    """Each keeps its own series. In a sum, one worker's restart would look like a reset of them all."""

    def __init__(self, bodies: list[bytes]) -> None:
        self._bodies = bodies

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        for number, body in enumerate(self._bodies):
            for family in text_string_to_metric_families(body.decode()):
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"worker": str(number)}, sample.value)
        return list(merged.values())


MERGES: dict[str, Merge] = {
    "/flush": _json(lambda each: {"shards": [name for one in each for name in one["shards"]]}),
    "/healthz": _json(lambda each: max(each, key=lambda one: one["paused_seconds"])),
    "/readyz": _json(lambda each: min(each, key=lambda one: one["max_context"])),
    "/metrics": lambda bodies: generate_latest(_ByWorker(bodies)),
}
