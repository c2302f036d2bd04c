"""How the CPU's kernels scale with cores, as threads and as ranks, at the shapes of Llama 3.2 1B in bfloat16.

Needs no network.

python -m tests.benchmarks.cores
"""

import contextlib
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil

import tprank
from tests.benchmarks.report import alternate, print_table, processor
from tests.benchmarks.shapes import LLAMA_3_1B, random_llama
from tprank.client import measure

VOCABULARY = 128_256
MOST_RANKS = 16


def layouts(cores):
    """Ranks, and threads a rank."""
    threaded = [(1, max(1, cores // part)) for part in (16, 4, 2, 1)]
    return list(dict.fromkeys(threaded + [(ranks, cores // ranks) for ranks in (2, 4, MOST_RANKS) if ranks <= cores]))


def speeds(client):
    prompt = measure.random_prompt(VOCABULARY, 256)
    return measure.decode_speed(client, prompt[:1], 16), measure.prefill_speed(client, prompt)


def main():
    cores = len(psutil.Process().cpu_affinity())
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack, ThreadPoolExecutor(3) as pool:
        random_llama(folder, **LLAMA_3_1B, num_hidden_layers=16, vocab_size=VOCABULARY)

        def start(layout):
            options = {"kv_cache_tokens": 1024, "no_prefix_cache": True, "no_speculation": True, "quiet": True}
            return stack.enter_context(tprank.serve(folder, ranks=layout[0], threads=layout[1], **options)).client()

        clients = dict(zip(layouts(cores), pool.map(start, layouts(cores)), strict=True))
        results = alternate({layout: partial(speeds, client) for layout, client in clients.items()}, 3)
        info = clients[1, cores].info()
    print(f"{processor()}, {cores} cores, {info['kernels']}, {info['activations']} activations. Tokens a second:\n")
    medians = {layout: [statistics.median(work) for work in zip(*got, strict=True)] for layout, got in results.items()}
    rows = [[*map(str, layout), *(f"{speed:.1f}" for speed in own)] for layout, own in medians.items()]
    print_table(["ranks", "threads a rank", "decode", "prefill of 256"], rows)


if __name__ == "__main__":
    main()
