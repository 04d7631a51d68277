"""`status` in Prometheus's text format. A figure that is not known is left out."""

from collections.abc import Iterator, Sequence

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from qmigrate.cli.output import plain
from qmigrate.runtime.phase import Phase
from qmigrate.runtime.status import Status

_HEALTH = {
    "oldest_ready_seconds": "How long the oldest ready job has waited.",
    "leases": "Jobs that a worker holds.",
    "expired_leases": "Running jobs that wait for the reaper.",
    "near_attempt_limit": "Jobs that were tried before and have one attempt left.",
    "claim_uses_index": "Whether an index serves the claim.",
}
_STORAGE = {
    "data_bytes": "The documents' size, uncompressed.",
    "storage_bytes": "The collection's size on disk.",
    "free_bytes": "Reusable space inside the collection's file.",
    "index_bytes": "The indexes' size on disk.",
}


class Metrics:
    def __init__(self, status: Status) -> None:
        self._status = status

    def __str__(self) -> str:
        return generate_latest(self).decode()

    def collect(self) -> Iterator[Metric]:
        status, queues = self._status, self._status.queues.items()
        phases = [([phase.value], phase == status.phase) for phase in Phase]
        yield _gauge("phase", "1 for the migration's phase.", ["phase"], phases)
        if feed := status.following:
            yield _gauge(
                "lag_seconds", "How far the target is behind.", [], [([], feed.lag_seconds)]
            )
            retained: list[tuple[list[str], float | None]] = [([], feed.retained_wal_bytes)]
            yield _gauge(
                "retained_wal_bytes", "WAL that the source keeps for the feed.", [], retained
            )
        if status.write_conflicts is not None:
            yield CounterMetricFamily(
                "qmigrate_write_conflicts", "On the whole server.", status.write_conflicts
            )
        depths = [
            ([name, state], n) for name, health in queues for state, n in health.depth.items()
        ]
        yield _gauge("jobs", "Jobs by state.", ["queue", "state"], depths)
        latencies = [([name], health.claim_milliseconds / 1000) for name, health in queues]
        yield _gauge("claim_seconds", "The time to find the next job.", ["queue"], latencies)
        for figure, text in _HEALTH.items():
            values = [([name], getattr(health, figure)) for name, health in queues]
            yield _gauge(figure, text, ["queue"], values)
        for figure, text in _STORAGE.items():
            sizes = [([name], getattr(health.storage, figure, None)) for name, health in queues]
            yield _gauge(figure, text, ["queue"], sizes)


def _gauge(
    name: str, text: str, labels: list[str], samples: Sequence[tuple[Sequence[str], float | None]]
) -> Metric:
    family = GaugeMetricFamily(f"qmigrate_{name}", text, labels=labels)
    for values, value in samples:
        if value is not None:
            family.add_metric([plain(each).plain for each in values], value)
    return family
