"""What a call costs when it is encrypted, transferred through the bridge, or listened to."""

import copy
import sys
from functools import partial

import uvloop

from bridge.server.live_api import MAX_LISTENERS

from . import compare, joined, listening
from .bridge import HERE

SIP_SCENES = {
    "sip": partial(compare.measure, "sip"),
    "sips": partial(compare.measure, "sips"),
    "joined": joined.measure,
}
SCENES = (*SIP_SCENES, "listeners")
AUDIENCES = (1, 0), (1, 1), (1, MAX_LISTENERS), (10, MAX_LISTENERS)  # calls, and listeners to each


def add_arguments(parser):
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument(
        "--calls", type=int, nargs="+", default=[10, 100], help="listeners get only the last"
    )
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--warmup", type=float, default=6.5, help="until every caller has spoken")
    parser.set_defaults(audio="auto", speech=HERE / "caller.wav", room=False)
    compare.add_config_argument(parser)


def plans(options):
    """Each column's name, its calls, and what measures it."""
    for count in options.calls:
        for scene in filter(options.scenes.__contains__, SIP_SCENES):
            yield f"{scene} {count}", count, SIP_SCENES[scene]
    for calls, each in AUDIENCES if "listeners" in options.scenes else ():
        measure = partial(listening.measure, heard_calls=min(calls, count), listeners_each=each)
        yield f"listeners {calls}x{each}", count, measure


def run(options):
    results = {}
    for name, count, measure in plans(options):
        print(f"measuring {name}", file=sys.stderr)
        plan = copy.copy(options)
        plan.calls = count
        results[name] = uvloop.run(measure(plan))
    return results
