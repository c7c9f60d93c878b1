"""The CPU that a call takes in a worker and in a lone process, at equal calls for each."""

import copy

from . import compare


def add_arguments(parser):
    compare.add_call_arguments(parser)
    parser.add_argument("--calls", type=int, default=100, help="for each process")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--runs", type=int, default=3, help="print the median of this many")


def run(options):
    plans = {}
    for target in options.targets:
        for workers in (1, options.workers):
            plan = copy.copy(options)
            plan.calls = options.calls * workers
            plan.set = [*options.set, {"server": {"workers": workers}}]
            plans[f"{target} x{workers}"] = target, plan
    results = compare.medians(plans, options.runs)
    for target in options.targets:
        lone, node = (results[f"{target} x{workers}"] for workers in (1, options.workers))
        cost = "cpu_ms_per_call_second"
        node["share_of_lone_capacity"] = round(lone[cost] / node[cost], 2)
    return results
