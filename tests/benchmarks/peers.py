"""tprank on 2 ranks, through the client, against the faster of llama.cpp and ik_llama.cpp on 2 threads at its best.

python -m tests.benchmarks.peers PEER_FOLDER [--ik FOLDER] [--model MODEL] [--weights ...] [--works ...]
"""

import argparse
import sys
from functools import partial

import tprank
from tests.benchmarks.llama_cpp import IkLlamaCpp, LlamaCpp, at_its_best
from tests.benchmarks.report import MODEL, Report, alternate
from tprank.client import measure

PEER_FILES = {"bfloat16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
TARGETS = {
    "bfloat16": {"decode": 1.1, "prefill": 1.0, "job": 1.6, "long": 1.1},
    "int8": {"decode": 1.2, "prefill": 1.5, "job": 2.5, "long": 1.3},
    "int4": {"decode": 1.25, "prefill": 1.6, "job": 2.5, "long": 1.3},
}
LABELS = {
    "decode": "decode, one stream, 64 tokens",
    "prefill": "prefill, 256 tokens",
    "job": "16 clients, 128 in and 64 out, whole job",
    "long": "decode at 2,000 tokens of context",
}


def compare(report, peers, model, weights, works, rounds):
    with tprank.serve(
        model, ranks=2, threads=1, weights=weights, no_prefix_cache=True, no_speculation=True, quiet=True
    ) as server:
        crowd = [server.client() for _ in range(16)]
        client = crowd[0]
        prompt = partial(measure.random_prompt, client.info()["vocab_size"])
        pairs = {
            "decode": (lambda: measure.decode_speed(client, prompt(1), 64), lambda peer, *how: peer.decode(*how, 64)),
            "prefill": (lambda: measure.prefill_speed(client, prompt(256)), lambda peer, *how: peer.prefill(*how, 256)),
            "job": (
                lambda: measure.job_speed(crowd, [prompt(128) for _ in crowd], 64),
                lambda peer, *how: peer.job(*how, clients=16, prompt=128, new=64),
            ),
            "long": (
                lambda: measure.decode_speed(client, prompt(2000), 64),
                lambda peer, *how: peer.decode(*how, 64, context=2000),
            ),
        }
        measure.decode_speed(client, prompt(256), 8)  # llama.cpp warms up too
        for work in works:
            print(f"{weights} on {client.info()['kernels']}: {LABELS[work]}", file=sys.stderr)
            ours, theirs = pairs[work]
            theirs, setting = at_its_best(peers, theirs, PEER_FILES[weights])
            got = alternate({"tprank": ours, "peer": theirs}, rounds)
            name = f"{weights}: {LABELS[work]}, over {setting}"
            report.add_ratio(name, got["tprank"], got["peer"], ">=", TARGETS[weights][work])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", help="the folder with llama.cpp's build and its GGUF files")
    parser.add_argument("--ik", help="the folder with ik_llama.cpp's build")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--weights", nargs="+", choices=PEER_FILES, default=list(PEER_FILES))
    parser.add_argument("--works", nargs="+", choices=LABELS, default=list(LABELS))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    report, folders = Report(), {LlamaCpp: arguments.peer, IkLlamaCpp: arguments.ik}
    peers = [kind(folder, arguments.peer, arguments.model) for kind, folder in folders.items() if folder]
    for weights in arguments.weights:
        compare(report, peers, arguments.model, weights, arguments.works, arguments.rounds)
    report.exit()
