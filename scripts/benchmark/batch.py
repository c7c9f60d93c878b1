"""Work that comes in bulk: reviews, `callbridge test`, and `callbridge dial` with a list."""

import sys
from collections import defaultdict

import uvloop

from . import cases, lists, reviews

SCENES = ("reviews", "test", "dial")


def add_arguments(parser):
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=SCENES)
    parser.add_argument("--minutes", type=int, nargs="+", default=[1, 60], help="of reviewed calls")
    parser.add_argument("--backlog", type=int, default=2000, help="of reviews")
    parser.add_argument("--model-s", type=float, default=0, help="that the model takes to review")
    parser.add_argument("--seconds", type=float, default=5, help="of reviewing")
    parser.add_argument("--cases", type=int, nargs="+", default=[1, 200])
    parser.add_argument("--jobs", type=int, default=100, help="cases at once")
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000])
    parser.add_argument("--forms", nargs="+", choices=("csv", "xlsx"), default=["csv", "xlsx"])
    parser.add_argument("--again", action="store_true", help="run each list a second time too")


def run(options):
    plans = {
        "reviews": [(reviews, minutes) for minutes in options.minutes],
        "test": [(cases, count) for count in options.cases],
        "dial": [(lists, count, form) for count in options.rows for form in options.forms],
    }
    columns = defaultdict(dict)  # a row for each step, as there are more of those than figures
    for scene in options.scenes:
        for module, *size in plans[scene]:
            print("measuring", scene, *size, file=sys.stderr)
            for step, figures in uvloop.run(module.measure(*size, options)).items():
                for name, value in figures.items():
                    columns[name][step] = value
    return columns
