"""tprank against the fastest of llama.cpp, ik_llama.cpp, vLLM, OpenVINO and ONNX Runtime on 2 threads.

python -m benchmarks.peers PEER_FOLDER IK_FOLDER [--models ...] [--weights ...] [--works ...] [--publish]
"""

import argparse
import statistics
import sys
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import tprank
from benchmarks import chart
from benchmarks.contenders import Encoder, LlamaCpp, Resident, Tprank
from benchmarks.report import LARGE_MODEL, MODEL, alternate, median_ratio, processor
from benchmarks.sentences import sentences
from tprank.parallel.placement import allowed_cores, physical_cores
from tprank.weights.hub import fetch

TEXTS = sentences(1000, 3, 80)
WORKS = {  # each with a contender, and a number by which to divide its size
    "decode": lambda engine, part: engine.decode(64 // part),
    "prefill": lambda engine, part: engine.prefill(256 // min(part, 2)),
    "16 clients": lambda engine, part: engine.job(16, 128 // part, 64 // part),
    "long decode": lambda engine, part: engine.decode_after(4096 // part, 64 // part),
    "embed": lambda engine, part: engine.embed(TEXTS[::part]),
}
OTHER_WORKS = {  # which run only if they are asked for, and are not published with the table
    "long prompt": lambda engine, part: engine.prefill(3000 // part),
    "200 clients": lambda engine, part: engine.job(200 // part, 12, 20),
}
GGUF_TYPES = {"bfloat16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
ENCODER_FILES = {"bfloat16": ["float32"], "int8": ["float32", "int8"]}  # a peer's 8 bits can be the slower


class Subject(NamedTuple):
    model: str
    weights: list[str]
    works: list[str]
    precisions: tuple[str, ...] = ("bf16", "f32")  # in which OpenVINO computes


SUBJECTS = {
    "360M": Subject(MODEL, list(GGUF_TYPES), ["decode", "prefill", "16 clients", "long decode", *OTHER_WORKS]),
    "1.7B": Subject(LARGE_MODEL, list(GGUF_TYPES), ["decode", "prefill"]),
    "Granite": Subject(
        "ibm-granite/granite-3.1-1b-a400m-instruct",
        ["bfloat16", "int4"],
        ["decode", "prefill", "16 clients"],
        ("bf16",),  # with f32 beside it, the contenders outgrow 23 GB
    ),
    "MiniLM": Subject("sentence-transformers/all-MiniLM-L6-v2", list(ENCODER_FILES), ["embed"]),
}


def decoders(stack, options, subject, weights):
    """Every setting of every peer that has these weights."""
    model = subject.model
    stem, folders = options.peers / model.rpartition("/")[2], {False: options.peers, True: options.ik}
    settings = product(GGUF_TYPES[weights], (True, False), folders)
    peers = [LlamaCpp(folders[fork], Path(f"{stem}-{kind}.gguf"), flash, fork) for kind, flash, fork in settings]
    residents = [
        partial(
            Resident, "OpenVINO", options.peers / "openvino", "openvino", folder=f"{stem}-{weights}.ov", precision=each
        )
        for each in options.precisions or subject.precisions
    ]
    if weights == "bfloat16":
        preload = f"libtcmalloc_minimal.so.4:{options.peers}/vllm/lib/libiomp5.so"
        cores = ",".join(str(core[0]) for core in physical_cores(allowed_cores())[:2])
        residents.append(partial(Resident, "vLLM", options.peers / "vllm", "vllm", preload, model=model, cores=cores))
    return peers + [stack.enter_context(start()) for start in residents]


def encoders(stack, options, subject, weights):
    model = subject.model
    peers, tokenizer = [], str(fetch(model) / "tokenizer.json")
    runtimes = [("ONNX Runtime", "onnx_encoder", "onnx"), ("OpenVINO", "openvino_encoder", "xml")]
    for (name, function, suffix), kind in product(runtimes, ENCODER_FILES[weights]):
        file, label = f"{options.peers / model.rpartition('/')[2]}-{kind}.{suffix}", name + " int8" * (kind == "int8")
        engine = stack.enter_context(
            Resident(label, options.peers / "openvino", function, tokenizer=tokenizer, file=file)
        )
        peers += [Encoder(engine, size) for size in (8, 16, 32)]
    return peers


def fastest(peers, work):
    """All are tried twice at a quarter of the size. Each engine's best, if it comes near, also runs in full."""
    turns = [[work(peer, 4) for peer in peers] for _ in range(2)]
    trials = dict(zip(peers, map(max, *turns), strict=True))
    print("  " + "; ".join(f"{peer.name} {speed:.1f}" for peer, speed in trials.items()), file=sys.stderr)
    bests = {peer.name.split()[0]: peer for peer in sorted(peers, key=trials.get)}
    near = [peer for peer in bests.values() if trials[peer] > 0.7 * max(trials.values())]
    return max(near, key=lambda peer: work(peer, 1)) if len(near) > 1 else near[0]


def compare(options, name, weights):
    """A row of the table for each work."""
    subject = SUBJECTS[name]
    plain = {"no_speculation": True, "quiet": True}
    with ExitStack() as stack:
        ours = Tprank(stack.enter_context(tprank.serve(subject.model, weights=weights, **plain)))
        peers = (encoders if subject.works == ["embed"] else decoders)(stack, options, subject, weights)
        for work in filter(options.works.__contains__, subject.works):
            run = (WORKS | OTHER_WORKS)[work]
            best = fastest(peers, run)
            run(ours, 4)
            speeds = alternate({each.name: partial(run, each, 1) for each in (ours, best)}, options.rounds).values()
            medians = (f"{statistics.median(each):,.{int(max(each) < 200)}f}" for each in speeds)
            yield [name, work, weights, *medians, best.name, f"{median_ratio(*speeds):.2f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of the peers and their models; see docs/benchmarks.md")
    parser.add_argument("ik", type=Path, help="the folder with ik_llama.cpp's build")
    for flag, choices in {"--models": SUBJECTS, "--weights": GGUF_TYPES}.items():
        parser.add_argument(flag, nargs="+", choices=choices, default=list(choices))
    parser.add_argument("--works", nargs="+", choices=WORKS | OTHER_WORKS, default=list(WORKS))
    parser.add_argument("--precisions", nargs="+", help="in which OpenVINO computes; by default the model's own list")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--publish", action="store_true", help="write the rows and the chart into docs/")
    options, rows = parser.parse_args(), []
    print(f"CPU: {processor()}")
    for name in options.models:
        for weights in filter(options.weights.__contains__, SUBJECTS[name].weights):
            for row in compare(options, name, weights):
                print(f"| {' | '.join(row)} |", flush=True)
                rows.append(row)
    if options.publish:
        chart.publish([row for row in rows if row[1] in WORKS], order=[*SUBJECTS, *WORKS, *GGUF_TYPES])
