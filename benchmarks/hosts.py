"""Two hosts of a core each against one, over links of several speeds. Needs root.

python -m benchmarks.hosts [--rounds N] [layouts] [encryption] [gathers] [balance] [plan]
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import tprank
from benchmarks.report import MODEL, Report, alternate
from tests.cluster.beds import ADDRESSES, output, two_hosts
from tests.launcher.harness import serving
from tests.support import TPRANK
from tprank.client import measure
from tprank.planner.costs import LONG_PROMPT

CORES = tuple(sorted(os.sched_getaffinity(0))[:2])
COMMON = ["--weights", "int8", "--no-prefix-cache", "--no-speculation"]
LAYOUTS = {
    "one host": ["-n", "1"],
    "2 replicas": ["-n", "1", "--replicas", "2"],
    "2 stages": ["-n", "2", "--stages", "2"],
    "tensor parallel": ["-n", "2"],
}
TARGETS = {
    ("2 stages", "1gbit"): {"prefill": 1.6, "64 clients": 1.6, "decode": 0.9},
    ("2 stages", "100mbit"): {"prefill": 1.5, "64 clients": 1.5, "decode": 0.85},
    ("tensor parallel", "1gbit"): {"prefill": 0.95, "decode": 0},
}
UNROUNDED_BYTES = 4 * (3 * 960 + 2560) * 32  # of a token's gathers, in float32
prompt = partial(measure.random_prompt, 49152)


def streams_speed(client, count=16):
    with ThreadPoolExecutor(count) as pool:
        return sum(pool.map(lambda _: measure.decode_speed(client, prompt(1), 24), range(count)))


WORKS = {
    "prefill": lambda client: measure.prefill_speed(client, prompt(LONG_PROMPT)),
    "64 clients": lambda client: measure.job_speed([client] * 64, [prompt(32) for _ in range(64)], 32),
    "decode": lambda client: measure.decode_speed(client, prompt(1), 48),
    "16 streams": streams_speed,
}


class Bed(contextlib.ExitStack):
    """The hosts, with a server of each layout that is asked for. Idle ones take next to nothing."""

    def __init__(self):
        super().__init__()
        self.hosts, self._clients = self.enter_context(two_hosts(CORES)), {}
        self._environment = os.environ | self.hosts.environment

    def _folder(self, slots=1):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        (folder / "hosts").write_text("".join(f"{address}:{slots}\n" for address in ADDRESSES))
        return folder

    def client(self, layout, slots=1):
        """`layout` is one of LAYOUTS, or the options of another."""
        if (layout, slots) not in self._clients:
            folder, options = self._folder(slots), LAYOUTS.get(layout, layout.split()) if slots == 1 else []
            options = [*options, *COMMON, "--hostfile", folder / "hosts", "--bind", f"ipc://{folder}/socket"]
            server = self.enter_context(
                serving(folder, MODEL, *options, launcher=self.hosts.shell(0), env=self._environment)
            )
            self._clients[layout, slots] = client = server.wait_ready().client
            streams_speed(client, 2)
        return self._clients[layout, slots]

    def run(self, work, layout, rate):
        client = self.client(layout)
        self.hosts.set_rate(rate)
        return WORKS[work](client)

    def plan(self, rate):
        self.hosts.set_rate(rate)
        command = [*TPRANK, "plan", MODEL, "--weights", "int8", "--hostfile", self._folder() / "hosts", "--json"]
        return json.loads(output(*self.hosts.shell(0), *command, env=self._environment))


def layouts(bed, report, rounds):
    for work in ("prefill", "64 clients", "decode"):
        pairs = 3 * rounds if work == "decode" else rounds  # it is short, and the noisiest
        cases = [case for case, targets in TARGETS.items() if work in targets]
        got = alternate({case: partial(bed.run, work, *case) for case in [("one host", None), *cases]}, pairs)
        for case in cases:
            name = f"{work}, {case[0]} on {case[1]} over one host"
            report.add_ratio(name, got[case], got["one host", None], ">=", TARGETS[case][work])
            print(f"  {name}: {bed.client(case[0]).stats()['explanation']}", file=sys.stderr)


def encryption(bed, report, rounds):
    ways = {"encrypted": "2 stages", "trusted": " ".join([*LAYOUTS["2 stages"], "--trusted-network"])}
    assert [bed.client(layout).info()["encrypted_between_hosts"] for layout in ways.values()] == [True, False]
    for work in ("prefill", "64 clients", "decode"):
        pairs = 3 * rounds if work == "decode" else rounds
        got = alternate({way: partial(bed.run, work, layout, "1gbit") for way, layout in ways.items()}, pairs)
        name = f"{work}, 2 stages on 1gbit, encrypted over --trusted-network"
        report.add_ratio(name, got["encrypted"], got["trusted"], ">=", 0.97)


def gathers(bed, report, rounds):
    def carried(client):
        before = bed.hosts.bytes_carried()
        measure.prefill_speed(client, prompt(256))
        return bed.hosts.bytes_carried() - before

    bed.hosts.set_rate("1gbit")
    two, four = (carried(bed.client("tensor parallel", slots)) for slots in (1, 2))
    report.add("bytes on the cable over those of float32 gathers", two / (256 * UNROUNDED_BYTES), "<=", 0.6, f"{two:,}")
    report.add("bytes on the cable, 4 ranks over 2", four / two, "<=", 1.01, f"{four:,}")


def balance(bed, report, rounds):
    """A busy process shares the second rank's core."""
    rival = ["taskset", "--cpu-list", str(CORES[1]), sys.executable, "-c", "while True: pass"]
    serve = partial(tprank.serve, MODEL, ranks=2, weights="int8", no_prefix_cache=True, quiet=True)
    for stages in (1, 2):
        with subprocess.Popen(rival) as busy, contextlib.ExitStack() as servers:
            servers.callback(busy.kill)
            clients = {
                way: servers.enter_context(serve(stages=stages, balance=way)).client() for way in ("even", "speed")
            }
            got = alternate({way: partial(WORKS["prefill"], client) for way, client in clients.items()}, rounds)
            for way, client in clients.items():
                shares = [round(rank["share"], 2) for rank in client.info()["ranks"]]
                print(f"  {way} {shares}: {client.stats()['explanation']}", file=sys.stderr)
        report.add_ratio(f"prefill in {stages} stages, --balance speed over even", got["speed"], got["even"], ">=", 1.3)


def plan(bed, report, rounds):
    aims = {"latency": "decode", "throughput": "16 streams", "long_prompts": "prefill"}
    figures = {"decode": "decode", "16 streams": "decode_all_streams", "prefill": "long_prefill"}
    for rate in (None, "1gbit", "100mbit"):
        advice = bed.plan(rate)
        for aim, work in aims.items():
            options = advice[aim]["command"].partition(MODEL)[2].partition("--hostfile")[0].split()
            chosen = next((name for name in LAYOUTS if LAYOUTS[name] == options), " ".join(options))
            pointless = "one host" if aim == "throughput" else "2 replicas"
            names = dict.fromkeys([*(name for name in LAYOUTS if name != pointless), chosen])
            got = alternate({name: partial(bed.run, work, name, rate) for name in names}, rounds)
            speeds = {name: statistics.median(runs) for name, runs in got.items()}
            label, detail = (
                f"{rate or 'unlimited'}, {work}: {chosen}",
                ", ".join(f"{n} {s:.1f}" for n, s in speeds.items()),
            )
            report.add(f"{label} over the fastest", speeds[chosen] / max(speeds.values()), ">=", 1, detail)
            predicted = advice[aim][figures[work]]
            report.add(
                f"{label}, the prediction's error", abs(predicted / speeds[chosen] - 1), "<=", 0.2, f"{predicted:.1f}"
            )


if __name__ == "__main__":
    sections = {section.__name__: section for section in (layouts, encryption, gathers, balance, plan)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", default=list(sections))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, report = parser.parse_args(), Report()
    subprocess.run([*TPRANK, "download", MODEL], stdout=subprocess.DEVNULL, check=True)  # the hosts are offline
    with Bed() as bed:
        for name in arguments.sections:
            sections[name](bed, report, arguments.rounds)
    report.exit()
