"""How the CPU's kernels scale with cores, as threads and as ranks, at the shapes of Llama 3.2 1B.

Needs no network.

python -m benchmarks.cores [--weights FORMAT] [--rehearse]
"""

import argparse
import contextlib
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

import tprank
from benchmarks.report import alternate, print_table, processor
from benchmarks.shapes import LLAMA_3_1B, random_llama
from tests.tiny import CONFIGS
from tprank.client import measure

SIZES = LLAMA_3_1B | {"num_hidden_layers": 16, "vocab_size": 128_256}
REHEARSED_SIZES = CONFIGS["llama"] | {"vocab_size": 301}
MOST_RANKS = 16


def layouts(cores):
    """Ranks, and threads a rank."""
    threaded = [(1, max(1, cores // part)) for part in (16, 4, 2, 1)]
    return list(dict.fromkeys(threaded + [(ranks, cores // ranks) for ranks in (2, 4, MOST_RANKS) if ranks <= cores]))


def speeds(client, prompt):
    return measure.decode_speed(client, prompt[:1], 16), measure.prefill_speed(client, prompt)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="use a tiny model and one core")
    parser.add_argument("--weights", default="int8")
    arguments = parser.parse_args()
    rehearses = arguments.rehearse
    sizes, cores = (REHEARSED_SIZES, 1) if rehearses else (SIZES, len(psutil.Process().cpu_affinity()))
    prompt = measure.random_prompt(sizes["vocab_size"], 256)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        random_llama(folder, **sizes)

        def start(layout):
            options = {"kv_cache_tokens": 1024, "no_prefix_cache": True, "no_speculation": True, "quiet": True}
            options |= {"ranks": layout[0], "threads": layout[1], "weights": arguments.weights, "device": "cpu"}
            return stack.enter_context(tprank.serve(folder, **options)).client()

        clients = dict(zip(layouts(cores), pool.map(start, layouts(cores)), strict=True))
        results = alternate({layout: partial(speeds, client, prompt) for layout, client in clients.items()}, 3)
        info = clients[1, cores].info()
    print(f"{processor()}, {cores} cores, {info['kernels']}, {info['weights']} weights. Tokens a second:\n")
    medians = {layout: [statistics.median(work) for work in zip(*got, strict=True)] for layout, got in results.items()}
    rows = [[*map(str, layout), *(f"{speed:.1f}" for speed in own)] for layout, own in medians.items()]
    print_table(["ranks", "threads a rank", "decode", "prefill of 256"], rows)


if __name__ == "__main__":
    main()
