"""What the benchmarks share: alternating runs, and a table of figures against their targets."""

import operator
import platform
import re
import statistics
import sys
import time
from itertools import chain
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

_SETTLING_SECONDS = 0.5  # OpenMP's threads spin for 0.2 s after their work, on the cores of whoever comes next
_RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


def alternate(runs, rounds=5):
    """Call each of `runs` in turn, `rounds` times, so that all meet the same noise. Returns each one's results."""
    results = {name: [] for name in runs}
    for number in range(rounds):
        for name, run in runs.items():
            time.sleep(_SETTLING_SECONDS)
            results[name].append(run())
        latest = (f"{name} {np.round(got[-1], 3)}" for name, got in results.items())
        print(f"  round {number + 1}: " + "; ".join(latest), file=sys.stderr)
    return results


def per_second(count, work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return count / (time.perf_counter() - start)


def fastest(runs):
    """Of a peer's settings, the name of the best. Each is tried twice, since its first run may be cold."""
    trials = alternate(runs, 2)
    return max(trials, key=lambda name: max(trials[name]))


def median_ratio(numerators, denominators):
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def processor():
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return name[1] if name else platform.machine()


def print_table(header, rows):
    for row in chain([header, ["---"] * len(header)], rows):
        print(f"| {' | '.join(row)} |", flush=True)


class Report:
    def __init__(self):
        self._missed = False
        print(f"CPU: {processor()}\n\n| figure | measured | from | target | |\n|---|---|---|---|---|")

    def add(self, name, value, relation, target, detail=""):
        met = _RELATIONS[relation](value, target)
        self._missed |= not met
        print(f"| {name} | {value:.3g} | {detail} | {relation} {target:g} | {'met' if met else 'MISSED'} |", flush=True)

    def add_ratio(self, name, numerators, denominators, relation, target, unit="tokens/s"):
        detail = f"{statistics.median(numerators):.4g} and {statistics.median(denominators):.4g} {unit}"
        self.add(name, median_ratio(numerators, denominators), relation, target, detail)

    def exit(self):
        sys.exit(int(self._missed))
