"""The seconds from `tprank.serve` to a first token on 2 ranks, with the files in the page cache: 1.7B over 135M.

python -m benchmarks.start
"""

import time
from functools import partial

import tprank
from benchmarks.report import LARGE_MODEL, Report, alternate
from tprank.settings import DEFAULT_MODEL


def seconds_to_start(model, weights):
    start = time.perf_counter()
    with tprank.serve(model, ranks=2, threads=1, weights=weights, quiet=True) as server, server.client() as client:
        client.generate([5], max_tokens=1)
        return time.perf_counter() - start


if __name__ == "__main__":
    report, large = Report(), {"bfloat16": 1.6, "int4": 3}
    runs = {weights: partial(seconds_to_start, LARGE_MODEL, weights) for weights in large}
    runs["135M"] = partial(seconds_to_start, DEFAULT_MODEL, "bfloat16")
    alternate(runs, 1)
    got = alternate(runs, 3)
    for weights, target in large.items():
        report.add_ratio(f"1.7B in {weights}, over 135M in bfloat16", got[weights], got["135M"], "<=", target, "s")
    report.exit()
