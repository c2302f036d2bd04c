"""How long a start takes on 2 ranks, with the files in the page cache, and what a rank other than 0 holds.

    python -m benchmarks.start [--peer CHECKOUT] [--large]

CHECKOUT is another tprank, with its kernels built in place, that is timed in turn with this one.
"""

import argparse
import compileall
import itertools
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil

import tprank
from benchmarks.report import LARGE_MODEL, Report, alternate
from tprank.settings import DEFAULT_MODEL

HERE = Path(__file__).parents[1]
TPRANK = [sys.executable, "-P", "-m", "tprank"]


def generate(checkout, **variables):
    """The seconds from `tprank generate` to its first token and to its end, and the CPU seconds of its processes."""
    command = [*TPRANK, "generate", "Hi", "--model", DEFAULT_MODEL, "-n", "2"]
    environment = os.environ | {"PYTHONPATH": str(checkout), **variables}
    start, before = time.perf_counter(), os.times()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.read(1)
        first = time.perf_counter() - start
        process.stdout.read()
    end, after = time.perf_counter() - start, os.times()
    if process.returncode:
        sys.exit(f"tprank generate failed in {checkout}")
    return first, end, after.children_user + after.children_system - before.children_user - before.children_system


def first_generate(checkout):
    """`generate` with an empty disk cache, as a model's first start has."""
    with tempfile.TemporaryDirectory() as cache:
        return generate(checkout, TPRANK_CACHE_DIR=cache)


def restart(checkout):
    """A stream's pause when rank 1 is killed, and the bytes that rank 1 held beyond its weights."""
    with tempfile.TemporaryDirectory() as folder:
        endpoint = Path(folder, "endpoint.json")
        command = [*TPRANK, "serve", DEFAULT_MODEL, "-n", "2", "--endpoint-file", endpoint, "--quiet"]
        environment = os.environ | {"PYTHONPATH": str(checkout)}
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as server:
            try:
                subprocess.run(
                    [*TPRANK, "status", endpoint, "--wait"], env=environment, capture_output=True, check=True
                )
                with tprank.Client(endpoint) as client:
                    return killed_in_mid_stream(client)
            finally:
                server.terminate()


def killed_in_mid_stream(client):
    rank, arrivals, held = client.info()["ranks"][1], [], 0
    for _ in client.stream("Once upon a time", max_tokens=100, ignore_eos=True):
        arrivals.append(time.perf_counter())
        if len(arrivals) == 5:
            held = psutil.Process(rank["pid"]).memory_info().rss - rank["weight_bytes"]
            os.kill(rank["pid"], signal.SIGKILL)
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals)), held


def seconds_to_serve(model, weights):
    start = time.perf_counter()
    with tprank.serve(model, ranks=2, threads=1, weights=weights, quiet=True) as server, server.client() as client:
        client.generate([5], max_tokens=1)
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", type=Path, metavar="CHECKOUT")
    parser.add_argument("--large", action="store_true", help="also time a model of 1.7B weights")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    checkouts = {"this": HERE} | ({"peer": options.peer.absolute()} if options.peer else {})
    for checkout in checkouts.values():  # as an installed package is, after its first start
        compileall.compile_dir(checkout / "tprank", quiet=1)
        generate(checkout)

    def measure(figures):
        """Each checkout's values of each figure."""
        results = alternate({name: partial(figures, path) for name, path in checkouts.items()}, options.rounds)
        count = len(results["this"][0])
        return [{name: [run[index] for run in runs] for name, runs in results.items()} for index in range(count)]

    report = Report()
    (first, end, cpu), (cold, _, _), (pause, held) = map(measure, (generate, first_generate, restart))
    halved = {"generate, to its first token": first, "generate, to its end": end, "pause after a killed rank": pause}
    for name, seconds in (halved | {"generate, CPU time": cpu, "a first start, to its first token": cold}).items():
        if options.peer:
            report.add_ratio(f"{name}, over the peer's", *seconds.values(), "<=", 0.5 if name in halved else 1, "s")
        else:
            print(f"| {name} | {statistics.median(seconds['this']):.3g} s | | | |")
    report.add("rank 1's MB beyond its weights", max(held["this"]) / 1e6, "<", 80)
    for weights in ("bfloat16", "int4") if options.large else ():
        seconds = statistics.median(seconds_to_serve(LARGE_MODEL, weights) for _ in range(options.rounds))
        print(f"| tprank.serve of 1.7B in {weights}, to a first token | {seconds:.3g} s | | | |")
    report.exit()


if __name__ == "__main__":
    main()
