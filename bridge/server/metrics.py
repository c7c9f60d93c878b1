"""Prometheus metrics. No label holds anything that a caller or a model chose."""

import asyncio
from collections import Counter as Tally
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bridge import output
from bridge.call import events
from bridge.call.call import Call
from bridge.legs.model import Usage
from bridge.switchboard import Switchboard
from bridge.switchboard.dialler import Dialler

_DELAY_BUCKETS_S = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 8, 15)
_BARGE_IN_BUCKETS_S = (0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1)


class Families(Collector):
    """Metrics that have been collected already."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class Metrics(Collector):
    def __init__(self, switchboard: Switchboard, dialler: Dialler) -> None:
        self._switchboard, self._dialler = switchboard, dialler
        self.registry = CollectorRegistry()
        self._skipped_by_ended_calls: Tally[tuple[str, str]] = Tally()
        self.skipped_by_carrier: dict[str, Tally[str]] = {}
        self._calls = self._counter("calls", "Calls that ended", "carrier", "agent", "reason")
        self._barge_ins = self._counter("barge_ins", "Replies that were cut off", "cause")
        self._false_pauses = self._counter("false_pauses", "Pauses that were a false alarm")
        self._underruns = self._counter("underruns", "Times that a line ran dry in a reply")
        self._faults = self._counter("model_faults", "Sessions that failed", "model", "fault")
        self._recoveries = self._counter("recoveries", "Sessions that took a call over", "model")
        self._transfers = self._counter("transfers", "Transfers", "outcome")
        self._usage = self._counter("usage", "Tokens, seconds and dollars used", "agent", "kind")
        self._reply_delay = self._histogram(
            "reply_delay", "From the caller's last word to the agent's first", _DELAY_BUCKETS_S
        )
        self._barge_in_delay = self._histogram(
            "barge_in_delay", "From the caller's first sound to silence", _BARGE_IN_BUCKETS_S
        )
        self._setup = self._histogram("model_setup", "Opening a session", _DELAY_BUCKETS_S, "model")
        self._tool = self._histogram("tool", "Running a tool", _DELAY_BUCKETS_S, "tool", "outcome")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def observe(self, call: Call, event: events.CallEvent) -> None:
        match event:
            case events.Answered(delay_ms):
                self._reply_delay.observe(delay_ms / 1000)
            case Usage():
                for kind, amount in vars(event).items():
                    if amount > 0:
                        self._usage.labels(call.facts.agent, kind).inc(amount)
            case events.BargedIn(cause, _, delay_ms):
                self._barge_ins.labels(cause).inc()
                if delay_ms is not None:
                    self._barge_in_delay.observe(delay_ms / 1000)
            case events.Resumed("noise"):
                self._false_pauses.inc()
            case events.Underrun():
                self._underruns.inc()
            case events.ModelReady(model=model):
                self._setup.labels(model).observe(event.setup_ms / 1000)
                self._recoveries.labels(model).inc(event.recovered)
            case events.ModelFailed(model, fault):
                self._faults.labels(model, fault).inc()
            case events.ToolFinished(name, outcome, duration_ms):
                self._tool.labels(name, outcome).observe(duration_ms / 1000)
            case events.TransferFinished(_, outcome):
                self._transfers.labels(outcome).inc()
            case events.CallEnded(reason):
                self._calls.labels(call.facts.carrier, call.facts.agent, reason).inc()
                self._skipped_by_ended_calls.update(call.skipped)

    @property
    def skipped(self) -> Tally[tuple[str, str]]:
        tally = self._skipped_by_ended_calls.copy()
        for call in self._switchboard.calls.values():
            tally.update(call.skipped)
        for carrier, skipped in self.skipped_by_carrier.items():
            tally.update({(carrier, why): count for why, count in skipped.items()})
        return tally

    def collect(self) -> Iterator[Metric]:
        board = self._switchboard
        yield GaugeMetricFamily("callbridge_live_calls", "Calls now", board.call_count)
        yield GaugeMetricFamily("callbridge_max_calls", "The limit", board.config.server.max_calls)
        yield GaugeMetricFamily("callbridge_loop_lag_seconds", "Event loop lag", board.lag.lag_s)
        yield GaugeMetricFamily("callbridge_tasks", "asyncio tasks", len(asyncio.all_tasks()))
        yield CounterMetricFamily(
            "callbridge_dropped_log_lines",
            "Lines that could not be written",
            output.dropped_lines(),
        )
        dialler = self._dialler
        yield GaugeMetricFamily(
            "callbridge_open_dials", "Queued or calling, in the fleet", dialler.open_dials
        )
        yield GaugeMetricFamily(
            "callbridge_dial_failures_in_a_row", "The latest dials", dialler.failures_in_a_row
        )
        yield CounterMetricFamily(
            "callbridge_expired_dials", "Dials whose time ran out", dialler.expired_dials
        )
        up = GaugeMetricFamily("callbridge_model_up", "0 while it is skipped", labels=["model"])
        for label, state in board.models.summary().items():
            up.add_metric([label], state == "up")
        refused = CounterMetricFamily("callbridge_refused_calls", "Calls refused", labels=["why"])
        for why, count in board.refusals.items():
            refused.add_metric([why], count)
        skipped = CounterMetricFamily(
            "callbridge_skipped_messages", "Messages that were of no use", labels=["leg", "why"]
        )
        for labels, count in self.skipped.items():
            skipped.add_metric(labels, count)
        yield from (up, refused, skipped)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"callbridge_{name}", meaning, labels, registry=self.registry)

    def _histogram(
        self, name: str, meaning: str, buckets_s: tuple[float, ...], *labels: str
    ) -> Histogram:
        full_name = f"callbridge_{name}_seconds"
        return Histogram(full_name, meaning, labels, registry=self.registry, buckets=buckets_s)
