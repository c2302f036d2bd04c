"""tprank on 2 ranks, through the client, against llama.cpp on 2 threads at its best.

python -m tests.benchmarks.peers PEER_FOLDER [--weights ...] [--works ...]
"""

import argparse
import sys
from functools import partial

import tprank
from tests.benchmarks.llama_cpp import LlamaCpp, at_its_best
from tests.benchmarks.report import MODEL, Report, alternate
from tprank.client import measure

PEER_FILES = {"bfloat16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
TARGETS = {
    "bfloat16": {"decode": 1.3, "prefill": 1.25, "job": 1.5, "long": 1.3},
    "int8": {"decode": 1.3, "prefill": 1.3, "job": 1.5, "long": 1.3},
    "int4": {"decode": 1.35, "prefill": 1.45, "job": 1.8, "long": 1.35},
}
LABELS = {
    "decode": "decode, one stream, 64 tokens",
    "prefill": "prefill, 256 tokens",
    "job": "16 clients, 128 in and 64 out, whole job",
    "long": "decode at 2,000 tokens of context",
}


def compare(report, peer, weights, works, rounds):
    with tprank.serve(
        MODEL, ranks=2, threads=1, weights=weights, no_prefix_cache=True, no_speculation=True, quiet=True
    ) as server:
        crowd = [server.client() for _ in range(16)]
        client = crowd[0]
        prompt = partial(measure.random_prompt, client.info()["vocab_size"])
        pairs = {
            "decode": (lambda: measure.decode_speed(client, prompt(1), 64), partial(peer.decode, tokens=64)),
            "prefill": (lambda: measure.prefill_speed(client, prompt(256)), partial(peer.prefill, tokens=256)),
            "job": (
                lambda: measure.job_speed(crowd, [prompt(128) for _ in crowd], 64),
                partial(peer.job, clients=16, prompt=128, new=64),
            ),
            "long": (
                lambda: measure.decode_speed(client, prompt(2000), 64),
                partial(peer.decode, tokens=64, context=2000),
            ),
        }
        measure.decode_speed(client, prompt(256), 8)  # llama.cpp warms up too
        for work in works:
            print(f"{weights} on {client.info()['kernels']}: {LABELS[work]}", file=sys.stderr)
            ours, theirs = pairs[work]
            theirs, setting = at_its_best(theirs, PEER_FILES[weights])
            got = alternate({"tprank": ours, "llama.cpp": theirs}, rounds)
            name = f"{weights}: {LABELS[work]}, over llama.cpp ({setting})"
            report.add_ratio(name, got["tprank"], got["llama.cpp"], ">=", TARGETS[weights][work])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder with llama.cpp's build and its GGUF files")
    parser.add_argument("--weights", nargs="+", choices=PEER_FILES, default=list(PEER_FILES))
    parser.add_argument("--works", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    report = Report()
    for weights in arguments.weights:
        compare(report, LlamaCpp(arguments.peer, MODEL), weights, arguments.works, arguments.rounds)
    report.exit()
