"""`tprank plan`'s predictions beside measurements, and its cost model applied to a 70B model on assumed hardware.

python -m tests.benchmarks.predictions [WEIGHTS ...]
"""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import tprank
from tests.benchmarks.report import MODEL
from tests.support import cli
from tprank.client import measure
from tprank.planner import costs

LLAMA_70B = costs.Shape(
    "bfloat16",
    80,
    8192,
    28672,
    1024,
    body=68_452_000_000,
    head=1_050_673_152,
    tables=1_050_673_152,
    table_weights="bfloat16",
)
LINKS = {"10 Gb Ethernet": costs.Interconnect(50e-6, 1.1e9), "100 Gb InfiniBand": costs.Interconnect(5e-6, 11e9)}
BYTES_A_SECOND, PRODUCTS_A_SECOND = 150e9, 1e12


def plan(weights):
    return json.loads(cli("plan", MODEL, "--weights", weights, "--json").stdout)


def beside_measured(weights, bandwidth):
    report = plan(weights)
    advice = report["latency"]
    options = {"no_prefix_cache": True, "no_speculation": True, "quiet": True}
    with (
        tprank.serve(MODEL, ranks=advice["ranks"], weights=weights, **options) as server,
        ThreadPoolExecutor(16) as pool,
    ):
        client = server.client()
        works = {
            "decode": lambda: measure.decode_speed(client, [1], 64),
            "decode_all_streams": lambda: sum(
                pool.map(lambda first: measure.decode_speed(client, [first], 24), range(16))
            ),
            "prefill": lambda: measure.prefill_speed(client, list(range(256))),
        }
        got = {name: statistics.median(work() for _ in range(3)) for name, work in works.items()}
    cells = [f"{advice[name] / speed:.2f} \N{MULTIPLICATION SIGN}" for name, speed in got.items()]
    read = got["decode"] * report["weight_gb"]
    print(f"| {weights} | {' | '.join(cells)} | {read:.1f} GB/s, {read / bandwidth:.0%} |", flush=True)


def modelled():
    rates = tuple(max(2 / BYTES_A_SECOND, rows / PRODUCTS_A_SECOND) for rows in costs.PROBE_ROWS)
    slots = [costs.Slot(f"host{index}", 32, 256e9, rates, 1 / PRODUCTS_A_SECOND) for index in range(64)]
    print("\n| ranks | " + " | ".join(f"{work}, {name}" for name in LINKS for work in ("decode", "prefill")) + " |")
    for ranks in (2, 4, 8, 16, 32, 64):
        layouts = [costs.Layout(LLAMA_70B, costs.Cluster(slots, None, link), ranks) for link in LINKS.values()]
        print(
            f"| {ranks} | "
            + " | ".join(f"{one.decode_speed():.1f} | {one.prefill_speed():.0f}" for one in layouts)
            + " |"
        )


if __name__ == "__main__":
    bandwidth = plan("float32")["hosts"][0]["gb_per_second"]
    print(f"Memory bandwidth: {bandwidth:.1f} GB/s. Speeds are tokens/s, predicted / measured.")
    print("| weights | decode, one stream | decode, 16 streams | prefill | one stream's share of the bandwidth |")
    for weights in sys.argv[1:] or ("bfloat16", "int8", "int4"):
        beside_measured(weights, bandwidth)
    modelled()
