"""The weights that one stream's decode reads a second, through the client, over a bare loop's bytes on the same cores.

python -m benchmarks.bandwidth [dense] [mixtures]
"""

import ctypes
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import tprank
from benchmarks.report import LARGE_MODEL, Report, alternate, per_second
from benchmarks.shapes import GPT_OSS_20B, LLAMA_3_8B, QWEN_3_30B_A3B, random_llama, random_model
from tprank.client import measure
from tprank.models.registry import declare
from tprank.weights.formats.registry import format_of
from tprank.weights.hub import fetch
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
CORE_BYTES, PASSES = 1 << 30, 8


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


def bytes_a_token(model, weights):
    """Of the matrices that a step multiplies by: no untied embedding, and only the experts that are visited."""
    blueprint = declare(fetch(str(model)))[2]
    return sum(
        format_of(each, weights).packed_bytes(each.outputs, each.inputs) * blueprint.read_shares.get(each, 1)
        for each in blueprint.matrices
    )


def compare(report, bare, name, model, weights, target, tokens=12):
    with tprank.serve(model, weights=weights, no_speculation=True, quiet=True) as server:
        client, gigabytes = server.client(), bytes_a_token(model, weights) / 1e9
        got = alternate({"tprank": lambda: gigabytes * measure.decode_speed(client, [5], tokens), "bare": bare}, 7)
        name = f"{name}, {client.info()['weights']}: decode over a bare loop"
    report.add_ratio(name, got["tprank"], got["bare"], ">=", target, "GB/s")


def dense(report, bare):
    with tempfile.TemporaryDirectory() as folder:
        layers = random_llama(folder, **LLAMA_3_8B, num_hidden_layers=4, vocab_size=128_256)
        for name, model in {"1.7B": LARGE_MODEL, "four layers of Llama 3 8B": layers}.items():
            for weights in ("bfloat16", "int8", "int4"):
                compare(report, bare, name, model, weights, 0.9)


def mixtures(report, bare):
    """The vocabulary is small, or the LM head, which is in bfloat16, would be most of what so few layers read."""
    for name, fields, layers in (("gpt-oss-20b", GPT_OSS_20B, 6), ("Qwen3-30B-A3B", QWEN_3_30B_A3B, 8)):
        with tempfile.TemporaryDirectory() as folder:
            random_model(folder, fields | {"num_hidden_layers": layers, "vocab_size": 4096})
            compare(report, bare, f"{layers} layers of {name}", folder, "auto", 0.8, tokens=32)


if __name__ == "__main__":
    report, sections = Report(), {"dense": dense, "mixtures": mixtures}
    with tempfile.TemporaryDirectory() as folder:
        bare = bare_loop(folder)
        for name in sys.argv[1:] or sections:
            sections[name](report, bare)
    report.exit()
