"""The workers' health reports and metrics, as those of one node."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prometheus_client.core import Metric

from bridge.server.status import status_of

_GAUGE_MERGERS: dict[str, Callable[[Iterable[float]], float]] = {  # any other is added up
    "callbridge_max_calls": max,
    "callbridge_loop_lag_seconds": max,
    "callbridge_open_dials": max,
    "callbridge_dial_failures_in_a_row": max,
    "callbridge_model_up": min,
    "process_start_time_seconds": min,
    "process_open_fds": max,  # the limit is for each process
    "process_max_fds": min,
}


def merged_metrics(families: Iterable[Metric]) -> list[Metric]:
    merged: dict[str, Metric] = {}
    values: dict[tuple[str, str, tuple[tuple[str, str], ...]], list[float]] = {}
    for family in families:
        if family.name not in merged:
            merged[family.name] = Metric(family.name, family.documentation, family.type)
        for sample in family.samples:
            series = (family.name, sample.name, tuple(sample.labels.items()))
            values.setdefault(series, []).append(sample.value)
    for (family_name, name, labels), each in values.items():
        merge = min if name.endswith("_created") else _GAUGE_MERGERS.get(name, sum)
        merged[family_name].add_sample(name, dict(labels), merge(each))
    return list(merged.values())


def without_gauges(families: Iterable[Metric]) -> list[Metric]:
    """Counters and histograms, which stay in the totals when their worker has died."""
    return [family for family in families if family.type != "gauge"]


def merged_health(reports: Sequence[dict[str, Any]], problem: str = "") -> dict[str, Any]:
    """A part is well only if it is in every report. `problem` is about the workers themselves."""
    merged: dict[str, Any] = {}
    for key in dict.fromkeys(key for report in reports for key in report):
        each = [report[key] for report in reports if key in report]
        if key in ("calls", "skipped_messages"):
            merged[key] = sum(each)
        elif key == "models":
            states = sorted((x for models in each for x in models.items()), key=_is_down)
            merged[key] = dict(states)
        elif isinstance(each[0], str):
            parts = dict.fromkeys(part for text in each for part in text.split("; "))
            merged[key] = "; ".join(part for part in parts if part != "ok") or "ok"
        else:
            merged[key] = max(each)
    is_draining = all(report["status"] == "draining" for report in reports)
    merged["workers"] = problem or "ok"
    return merged | {"status": status_of(merged, is_draining)}


def _is_down(model_and_state: tuple[str, str]) -> bool:
    return model_and_state[1] != "up"
