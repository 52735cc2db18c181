"""`python -m benchmarks [CASE...]`. All the cases take about half an hour."""

import os
import platform
import sys
from importlib.metadata import version

from benchmarks import interfaces, targets

CASES = {
    case.__name__: case
    for case in (
        targets.cpu,
        targets.latency,
        targets.slow,
        targets.limited,
        targets.server,
        targets.ask,
        targets.apply,
        interfaces.ways,
        interfaces.formats,
    )
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"No such case: {', '.join(unknown)}. The cases are {', '.join(CASES)}.")
    software = f"Python {platform.python_version()}, Prefect {version('prefect')}"
    print(f"{os.cpu_count()} cores, {platform.machine()}, {software}")
    for name in sys.argv[1:] or CASES:
        print(f"\n{name}: {CASES[name].__doc__}", flush=True)
        for line in CASES[name]():
            print(f"  {line}", flush=True)
