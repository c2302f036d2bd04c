"""`tprank plan`'s predictions beside measurements, and its cost model applied to two large models on assumed hardware.

python -m benchmarks.predictions [WEIGHTS ...]
"""

import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor

import tprank
from benchmarks.report import MODEL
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
QWEN_235B = costs.Shape(
    *("bfloat16", 94, 4096, 8 * 1536, 512),
    body=233_849_000_000,
    head=622_329_856,
    tables=622_329_856,
    table_weights="bfloat16",
    expert_weights=94 * 128 * 3 * 4096 * 1536,
    experts=128,
    top_k=8,
)
LINKS = {"10 Gb Ethernet": costs.Interconnect(50e-6, 1.1e9), "100 Gb InfiniBand": costs.Interconnect(5e-6, 11e9)}
SPEEDS = (
    lambda layout: layout.decode_speed(1),
    lambda layout: layout.decode_speed(256),
    lambda layout: layout.prefill_speed(8192),
)
BYTES_A_SECOND, PRODUCTS_A_SECOND = 150e9, 1e12


def plan(weights):
    return json.loads(cli("plan", MODEL, "--weights", weights, "--json").stdout)


def beside_measured(weights):
    advice = plan(weights)["latency"]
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
    print(f"| {weights} | {' | '.join(cells)} |", flush=True)


def modelled():
    rates = tuple(max(2 / BYTES_A_SECOND, rows / PRODUCTS_A_SECOND) for rows in costs.PROBE_ROWS)
    print("\n| model | hosts | " + " | ".join(f"{name}: one stream | 256 streams | prompt" for name in LINKS) + " |")
    print("|---" * (2 + len(LINKS) * len(SPEEDS)) + "|")
    for name, shape in {"Llama 70B": LLAMA_70B, "Qwen3-235B-A22B": QWEN_235B}.items():
        for hosts in (2, 4, 8, 16, 32, 64):
            slots = [costs.Slot(f"host{index}", 32, 512e9, rates, 1 / PRODUCTS_A_SECOND) for index in range(hosts)]
            cells = []
            for link in LINKS.values():
                layouts = list(costs.layouts(shape, costs.Cluster(slots, None, link), hosts, 1))
                for speed in SPEEDS:
                    best = max(layouts, key=speed)
                    cells.append(f"{speed(best):,.{int(speed(best) < 100)}f} ({best.stages})")
            print(f"| {name} | {hosts} | {' | '.join(cells)} |")


if __name__ == "__main__":
    print("Speeds are tokens/s, predicted / measured.")
    print("| weights | decode, one stream | decode, 16 streams | prefill |")
    for weights in sys.argv[1:] or ("bfloat16", "int8", "int4"):
        beside_measured(weights)
    modelled()
