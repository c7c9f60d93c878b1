"""Raises the number of calls until a target's p99 delay passes 20 ms or a reply has a gap."""

import sys

import uvloop

from . import compare

LIMIT_MS = 20
RIG_LIMIT_MS = 5
SHOWN = (
    "cpu_ms_per_call_second",
    "listen_ms_p99",
    "reply_ms_p99",
    "replies_with_gaps",
    "calls_dropped",
    "rig_lag_ms_p99",
    "rig_busy",
)


def add_arguments(parser):
    compare.add_call_arguments(parser)
    parser.add_argument("--steps", type=int, nargs="+", default=[*range(100, 1501, 100)])
    parser.add_argument("--plot", metavar="SVG")


def run(options):
    curves = {target: list(_climb(target, options)) for target in options.targets}
    if options.plot:
        _plot(curves, options.plot)
    return {
        f"{target}@{step['calls']}": {key: step[key] for key in (*SHOWN, "verdict")}
        for target, steps in curves.items()
        for step in steps
    }


def _climb(target, options):
    failures = 0
    for calls in options.steps:
        options.calls = calls
        try:
            step = uvloop.run(compare.measure(target, options))
        except SystemExit as stop:
            print(
                f"{target} at {options.calls} calls: {str(stop).splitlines()[0]}", file=sys.stderr
            )
            return
        clean = not (step["replies_with_gaps"] or step["calls_dropped"])
        held = clean and _delay_ms(step) <= LIMIT_MS
        spoiled = step["rig_lag_ms_p99"] > RIG_LIMIT_MS
        step["verdict"] = "rig late" if spoiled else "held" if held else "not held"
        print(target, {key: step[key] for key in ("calls", *SHOWN, "verdict")}, file=sys.stderr)
        yield step
        failures = 0 if step["verdict"] == "held" else failures + 1
        if failures == 2:  # one could be the machine's noise
            return


def _delay_ms(step):
    return max(step["listen_ms_p99"], step["reply_ms_p99"])


def _plot(curves, path):
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    figure, (cpu, delay) = pyplot.subplots(1, 2, figsize=(9, 3.2), layout="constrained")
    for target, steps in curves.items():
        steps = [step for step in steps if step["verdict"] != "rig late"]
        calls, label = [step["calls"] for step in steps], target.replace("ours", "callbridge")
        shares = [step["cpu_ms_per_call_second"] * step["calls"] / 10 for step in steps]
        cpu.plot(calls, shares, marker="o", label=label)
        delay.plot(calls, [*map(_delay_ms, steps)], marker="o")
    cpu.set(xlabel="calls", ylabel="% of one core", xlim=(0, None), ylim=(0, 100))
    delay.set(xlabel="calls", ylabel="added delay at p99, ms", xlim=(0, None), yscale="log")
    delay.axhline(LIMIT_MS, color="grey", linestyle="dotted")
    cpu.legend()
    figure.savefig(path, metadata={"Date": None, "Creator": None})
