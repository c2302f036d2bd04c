"""The weights that one stream's decode reads a second, through the client, over a bare loop's bytes on the same cores.

python -m tests.benchmarks.bandwidth
"""

import ctypes
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tprank
from tests.benchmarks.report import LARGE_MODEL, Report, alternate, per_second
from tests.benchmarks.shapes import LLAMA_3_8B, random_llama
from tprank.client import measure
from tprank.weights.memory import reserve

BARE_LOOP = """
typedef unsigned long line __attribute__((vector_size(64)));
unsigned long stream(const line *from, long bytes) {
    line even = {0}, odd = {0};
    for (long i = 0; i < bytes / 64; i += 2) even ^= from[i], odd ^= from[i + 1];
    for (int lane = 0; lane < 8; lane++) bytes ^= even[lane] ^ odd[lane];
    return bytes;
}
"""
CORE_BYTES, PASSES, TOKENS = 1 << 30, 8, 12


def bare_loop(folder):
    """A function that has two cores read memory of their own, and returns their GB/s."""
    command = ["cc", "-O2", "-march=native", "-shared", "-fPIC", "-o", f"{folder}/bare.so", "-xc", "-"]
    subprocess.run(command, input=BARE_LOOP, text=True, check=True)
    stream = ctypes.CDLL(f"{folder}/bare.so").stream
    regions = {core: reserve(CORE_BYTES, huge_pages=True) for core in sorted(os.sched_getaffinity(0))[:2]}
    for region in regions.values():
        region.fill(1)

    def read(core):
        os.sched_setaffinity(0, {core})
        for _ in range(PASSES):
            stream(ctypes.c_void_p(regions[core].ctypes.data), ctypes.c_long(CORE_BYTES))

    def both():
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(read, regions))

    return partial(per_second, 2 * PASSES * CORE_BYTES / 1e9, both)


def compare(report, bare, name, model, weights):
    with tprank.serve(model, ranks=2, threads=1, weights=weights, no_speculation=True, quiet=True) as server:
        client = server.client()
        gigabytes = sum(rank["weight_bytes"] for rank in client.info()["ranks"]) / 1e9
        got = alternate({"tprank": lambda: gigabytes * measure.decode_speed(client, [5], TOKENS), "bare": bare}, 7)
    report.add_ratio(f"{name}, {weights}: decode over a bare loop", got["tprank"], got["bare"], ">=", 0.9, "GB/s")


if __name__ == "__main__":
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        bare = bare_loop(folder)
        layers = random_llama(folder, **LLAMA_3_8B, num_hidden_layers=4, vocab_size=128_256)
        for name, model in {"1.7B": LARGE_MODEL, "four layers of Llama 3 8B": layers}.items():
            for weights in ("bfloat16", "int8", "int4"):
                compare(report, bare, name, model, weights)
    report.exit()
