"""GGUF files that llama.cpp's tools wrote, in tprank and in llama.cpp.

python -m benchmarks.gguf accuracy PEER_FOLDER HUB_ID FILE ...   files that were made from that hub model
python -m benchmarks.gguf speed PEER_FOLDER IK_FOLDER FILE       tprank against the faster of it and ik_llama.cpp
"""

import argparse
import subprocess
import tempfile
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import tprank
from benchmarks import perplexity
from benchmarks.contenders import LlamaCpp, Tprank
from benchmarks.peers import WORKS, fastest
from benchmarks.ranks import peak_private_bytes
from benchmarks.report import Report, alternate
from tests.gguf_files import AWKWARD, wrong_weights
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.weights.hub import fetch

LAYOUTS = [{"ranks": 1}, {"ranks": 2}, {"ranks": 3}, {"ranks": 2, "stages": 2}]
TARGETS = {"decode": 1.05, "prefill": 1.5, "16 clients": 2.0}


def answer(file, layout):
    with tprank.serve(file, threads=1, kv_cache_tokens=256, quiet=True, **layout) as server:
        return server.client().generate(perplexity.TEXT[:200], max_tokens=4, temperature=0, logprobs=3).choices


def unrounded_losses(options, file):
    """llama-perplexity's on the file's own weights widened to F16, beside which it rounds no activation to 8 bits."""
    with tempfile.TemporaryDirectory() as folder:
        widened = Path(folder, "widened.gguf")
        command = [options.peers / "build/bin/llama-quantize", "--allow-requantize", file, widened, "F16"]
        subprocess.run(command, capture_output=True, check=True)
        return perplexity.theirs(options.peers, widened, options.windows)[0]


def add_gap(report, name, ours, theirs):
    gap, error = perplexity.rise(ours, theirs)
    report.add(name, abs(gap), "<=", 0.5, f"{perplexity.both(ours, theirs)}; standard error {error:.2f}")


def accuracy(report, options):
    hub = Tokenizer.from_file(str(fetch(options.model, weights=False) / "tokenizer.json"))
    for file in options.files:
        tokenizer, name = load_tokenizer(file), file.stem
        unlike = sum(tokenizer.encode(text) != hub.encode(text).ids for text in [*AWKWARD, perplexity.TEXT])
        report.add(f"{name}: texts with other ids than tokenizer.json gives", unlike, "<=", 0)
        report.add(f"{name}: weights that are not the gguf package's", wrong_weights(file), "<=", 0)
        first, *others = (answer(file, layout) for layout in LAYOUTS)
        report.add(f"{name}: layouts without one rank's bits", sum(other != first for other in others), "<=", 0)
        (ours, size), (theirs, stored) = (
            perplexity.ours(options.windows, file, perplexity.their_tokens(options.peers, file)),
            perplexity.theirs(options.peers, file, options.windows),
        )
        add_gap(report, f"{name}: perplexity from llama.cpp's, %", ours, theirs)
        if options.widened:
            add_gap(report, f"{name}: the same, widened for llama.cpp", ours, unrounded_losses(options, file))
        report.add_ratio(f"{name}: bytes held over the file's", [size / 1e6], [stored / 1e6], "<=", 1.1, "MB")


def speed(report, options):
    folders = {False: options.peers, True: options.ik}
    peers = [LlamaCpp(folders[fork], options.file, flash, fork) for flash, fork in product((True, False), folders)]
    plain = {"no_speculation": True, "quiet": True}
    with tprank.serve(options.file, **plain) as server:
        ours, ranks, size = Tprank(server), server.client().info()["ranks"], [options.file.stat().st_size / 1e6]
        held, peak = np.sum([(rank["weight_bytes"], peak_private_bytes(rank["pid"])) for rank in ranks], axis=0) / 1e6
        report.add_ratio(
            "bytes of weights over the file's", [held], size, "<=", 1.1, f"MB; the ranks' peak is {peak:.0f}"
        )
        for work in options.works:
            best, run = fastest(peers, WORKS[work]), WORKS[work]
            run(ours, 4)
            speeds = alternate({each.name: partial(run, each, 1) for each in (ours, best)}, options.rounds)
            report.add_ratio(f"{work}, over {best.name}", *speeds.values(), ">=", TARGETS[work])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    checked, timed = commands.add_parser("accuracy"), commands.add_parser("speed")
    for command, work in ((checked, accuracy), (timed, speed)):
        command.add_argument("peers", type=Path, help="the folder with llama.cpp's build")
        command.set_defaults(work=work)
    checked.add_argument("model", help="the hub id of the original")
    checked.add_argument("files", type=Path, nargs="+")
    checked.add_argument("--windows", type=int, default=10, help=f"of {perplexity.WINDOW} tokens")
    checked.add_argument("--widened", action="store_true", help="also give llama.cpp the same weights in F16")
    timed.add_argument("ik", type=Path, help="the folder with ik_llama.cpp's build")
    timed.add_argument("file", type=Path)
    timed.add_argument("--works", nargs="+", choices=TARGETS, default=list(TARGETS))
    timed.add_argument("--rounds", type=int, default=3)
    options, report = parser.parse_args(), Report()
    options.work(report, options)
    report.exit()
