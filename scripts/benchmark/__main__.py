import argparse
import json

from . import (
    batch,
    capacity,
    compare,
    crowd,
    faults,
    kills,
    live,
    relay,
    sizes,
    soak,
    strain,
    workers,
    writes,
)

parser = argparse.ArgumentParser("scripts/bench")
commands = parser.add_subparsers(required=True)
MODULES = (compare, capacity, sizes, faults, soak, crowd, strain, workers, relay, kills, writes)
MODULES += (live, batch)
for module in MODULES:
    name = module.__name__.rpartition(".")[2]
    command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
    module.add_arguments(command)
    command.add_argument("--json", action="store_true")
    command.set_defaults(run=module.run)
options = parser.parse_args()
results = options.run(options)
if options.json:
    print(json.dumps(results))
else:
    print(f"{'':28}", *(f"{name:>16}" for name in results))
    for figure in dict.fromkeys(figure for result in results.values() for figure in result):
        cells = (result.get(figure, "") for result in results.values())
        print(f"{figure:28}", *(f"{cell!s:>16}" for cell in cells))
