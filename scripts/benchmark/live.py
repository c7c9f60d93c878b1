"""What a call costs when it is encrypted, transferred through the bridge, or listened to."""

import copy
import sys
from functools import partial

import uvloop

from . import compare, joined, listening
from .bridge import HERE

SIP_SCENES = {
    "sip": partial(compare.measure, "sip"),
    "sips": partial(compare.measure, "sips"),
    "joined": joined.measure,
}
SCENES = (*SIP_SCENES, "listeners")


def add_arguments(parser):
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument(
        "--calls", type=int, nargs="+", default=[10, 100], help="listeners get only the last"
    )
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--warmup", type=float, default=6.5, help="until every caller has spoken")
    parser.set_defaults(audio="auto", speech=HERE / "caller.wav", room=False)
    compare.add_config_argument(parser)


def run(options):
    results, plan = {}, copy.copy(options)
    for count in options.calls:
        plan.calls = count
        for scene in filter(options.scenes.__contains__, SIP_SCENES):
            print(f"measuring {scene} with {plan.calls} calls", file=sys.stderr)
            results[f"{scene} {plan.calls}"] = uvloop.run(SIP_SCENES[scene](plan))
    if "listeners" in options.scenes:
        print(f"measuring listeners with {plan.calls} calls", file=sys.stderr)
        results |= uvloop.run(listening.measure(plan))
    return results
