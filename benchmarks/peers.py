"""tprank on 2 ranks, through the client, against the faster of llama.cpp and ik_llama.cpp on 2 threads at its best.

python -m benchmarks.peers PEER_FOLDER [--ik FOLDER] [--model MODEL] [--weights ...] [--works ...]
"""

import argparse
import sys
import time
from functools import partial

import tprank
from benchmarks.llama_cpp import IkLlamaCpp, LlamaCpp, at_their_best, named
from benchmarks.report import MODEL, Report, alternate
from tprank.client import measure

PEER_FILES = {"bfloat16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
TARGETS = {
    "bfloat16": {"decode": [1.1], "prefill": [1.0], "job": [1.6], "long": [1.1, 1.1]},
    "int8": {"decode": [1.2], "prefill": [1.5], "job": [2.5], "long": [1.3, 1.3]},
    "int4": {"decode": [1.25], "prefill": [1.6], "job": [2.5], "long": [1.3, 1.3]},
}
MIXTURE = "ibm-granite/granite-3.1-1b-a400m-instruct"
MIXTURE_TARGETS = {
    "bfloat16": {"decode": [1.05], "prefill": [1.0], "job": [1.3]},
    "int4": {"decode": [1.15], "prefill": [1.4], "job": [1.8]},
}
LABELS = {
    "decode": ["decode, one stream, 64 tokens"],
    "prefill": ["prefill, 256 tokens"],
    "job": ["16 clients, 128 in and 64 out, whole job"],
    "long": ["prefill, 4,096 tokens", "decode after 4,096 tokens"],
}
THEIRS = {
    "decode": lambda peer, kind, flash, scale: [peer.decode(kind, flash, 64 // scale)],
    "prefill": lambda peer, kind, flash, scale: [peer.prefill(kind, flash, 256 // min(scale, 2))],
    "job": lambda peer, kind, flash, scale: [peer.job(kind, flash, 16, 128 // scale, 64 // scale)],
    "long": lambda peer, kind, flash, scale: peer.long(kind, flash, 4096 // scale, 64 // scale),
}


def long_speeds(client, prompt, tokens):
    """The speed of a prompt, and of the decoding after it."""
    start = time.perf_counter()
    decode = measure.decode_speed(client, prompt, tokens)
    return len(prompt) / (time.perf_counter() - start - tokens / decode), decode


def compare(report, peers, model, weights, works, rounds):
    with tprank.serve(
        model, ranks=2, threads=1, weights=weights, no_prefix_cache=True, no_speculation=True, quiet=True
    ) as server:
        crowd = [server.client() for _ in range(16)]
        client, info = crowd[0], crowd[0].info()
        prompt = partial(measure.random_prompt, info["vocab_size"])
        ours = {
            "decode": lambda: [measure.decode_speed(client, prompt(1), 64)],
            "prefill": lambda: [measure.prefill_speed(client, prompt(256))],
            "job": lambda: [measure.job_speed(crowd, [prompt(128) for _ in crowd], 64)],
            "long": lambda: long_speeds(client, prompt(4096), 64),
        }
        measure.decode_speed(client, prompt(256), 8)  # llama.cpp warms up too
        for work in works:
            print(f"{weights} by {info['activations']} on {info['kernels']}: {work}", file=sys.stderr)
            bests = at_their_best(peers, THEIRS[work], PEER_FILES[weights])
            runs = {"tprank": ours[work]} | {named(best): partial(THEIRS[work], *best, 1) for best in bests}
            got = alternate(runs, rounds)
            targets = TARGETS[weights] | (MIXTURE_TARGETS.get(weights, {}) if model == MIXTURE else {})
            for index, (label, best, target) in enumerate(zip(LABELS[work], bests, targets[work], strict=True)):
                speeds = ([figures[index] for figures in got[name]] for name in ("tprank", named(best)))
                report.add_ratio(f"{weights}: {label}, over {named(best)}", *speeds, ">=", target)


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
