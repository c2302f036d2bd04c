"""How much int8 and int4 raise the perplexity over 16 bits, beside llama.cpp's Q8_0 and Q4_0.

python -m benchmarks.perplexity PEER_FOLDER [--model MODEL]

Both sides get the same tokens in the same windows, and score the second half of each, as llama-perplexity does.
"""

import argparse
import json
import math
import re
import statistics
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import tprank
from benchmarks.report import MODEL, Report

WINDOW = 512
TOPICS = ("objects", "execmodel", "exceptions", "truth", "naming", "comparisons", "import", "types")
TEXT = "\n\n".join(" ".join(paragraph.split()) for topic in TOPICS for paragraph in topics[topic].split("\n\n"))
"""Prose from Python's language reference, with its lines unwrapped."""


def ours(windows, model=MODEL, tokens=None, **options):
    """Each window's mean loss, and the bytes of the weights on one rank, where none are held twice."""
    with tprank.serve(model, ranks=1, quiet=True, **options) as server, server.client() as client:
        tokens = tokens or client.tokenize(TEXT)
        if len(tokens) < windows * WINDOW:
            sys.exit(f"the text fills only {len(tokens) // WINDOW} windows")
        cuts = [(start, start + WINDOW // 2 + 1, start + WINDOW) for start in range(0, windows * WINDOW, WINDOW)]
        scores = [client.score(tokens[start:middle], tokens[middle:stop]) for start, middle, stop in cuts]
        size = client.info()["ranks"][0]["weight_bytes"]
    return -np.array([statistics.fmean(score.logprobs) for score in scores]), size


def llama_cpp(folder, tool, model, *options):
    """What one of llama.cpp's tools prints for the text."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        print(TEXT, file=text, flush=True)
        command = [folder / f"build/bin/llama-{tool}", "-m", model, "-f", text.name, "--no-escape", *options]
        return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stdout


def their_tokens(folder, model):
    """llama.cpp splits Granite's digits otherwise than its tokenizer does, which would shift every later window."""
    return json.loads(llama_cpp(folder, "tokenize", model, "--ids"))


def theirs(folder, model, windows):
    """`ours`, of llama-perplexity, which prints the perplexity so far after each window."""
    printed = llama_cpp(folder, "perplexity", model, "-c", WINDOW, "--chunks", windows)
    so_far = np.array(re.findall(r"\[\d+\]([\d.]+),", printed), float)
    return np.diff(np.log(so_far) * np.arange(1, windows + 1), prepend=0), model.stat().st_size


def rise(losses, base):
    """How far one perplexity is above another, in percent, and the standard error of that over the paired windows."""
    gaps = losses - base
    return 100 * math.expm1(gaps.mean()), 100 * gaps.std(ddof=1) / math.sqrt(len(gaps))


def both(losses, base):
    return f"{math.exp(losses.mean()):.4f} and {math.exp(base.mean()):.4f}"


def compare(measured):
    """`measured` has the losses and the size of each of our formats and of llama.cpp's."""

    def over(name, base):
        return rise(measured[name][0], measured[base][0])[0]

    def detail(name, base):
        return both(measured[name][0], measured[base][0])

    report = Report()
    name = "bfloat16 activations: perplexity over float32's, %"
    report.add(name, over("rounded", "bfloat16"), "<=", 0.1, detail("rounded", "bfloat16"))
    peer = f"; Q8_0 {over('Q8_0', 'F16'):+.2f}%"
    report.add(
        "int8: perplexity over bfloat16, %", over("int8", "bfloat16"), "<=", 0.3, detail("int8", "bfloat16") + peer
    )
    name, limit = "int4: perplexity over bfloat16, %, against Q4_0's over F16", round(over("Q4_0", "F16"), 2)
    report.add(name, over("int4", "bfloat16"), "<", limit, f"{detail('int4', 'bfloat16')}; {detail('Q4_0', 'F16')}")
    report.add_ratio(
        "int4: bytes over Q4_0's", [measured["int4"][1] / 1e6], [measured["Q4_0"][1] / 1e6], "<=", 1.1, "MB"
    )
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", type=Path, help="the folder with llama.cpp's build and its GGUF files")
    parser.add_argument("--windows", type=int, default=32, help=f"of {WINDOW} tokens")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    measure = partial(ours, arguments.windows, arguments.model)
    results = {weights: measure(weights=weights) for weights in ("int8", "int4")}
    results["bfloat16"] = measure(activations="float32")
    results["rounded"] = measure(activations="bfloat16")
    for kind in ("F16", "Q8_0", "Q4_0"):
        file = arguments.peer / f"{arguments.model.rpartition('/')[2]}-{kind}.gguf"
        results[kind] = theirs(arguments.peer, file, arguments.windows)
    compare(results).exit()
