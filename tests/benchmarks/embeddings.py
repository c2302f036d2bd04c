"""MiniLM on 1,000 sentences of mixed length: 2 ranks against sentence-transformers on 2 threads, both in float32.

Needs `pip install sentence-transformers`.

python -m tests.benchmarks.embeddings [--rounds N]
"""

import argparse
import random
import re
import sys
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import tprank
from tests.benchmarks.report import Report, alternate

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (8, 16, 32, 64, 128)


def sentences(count):
    """Distinct sentences of Python's language reference, which comes with the interpreter: 3 to 80 words each."""
    prose = " ".join(" ".join(topics.values()).split())
    found = {text for text in re.split(r"(?<=[a-z][.?]) (?=[A-Z])", prose) if not re.search(r"[=*+|-]{3}|::=", text)}
    return random.Random(0).sample(sorted(text for text in found if 3 <= len(text.split()) <= 80), count)


def speed(embed, texts):
    start = time.perf_counter()
    embed(texts)
    return len(texts) / (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(2)
    texts, peer, report = sentences(1000), SentenceTransformer(MINILM, device="cpu"), Report()
    with tprank.serve(MINILM, ranks=2, threads=1, weights="float32", quiet=True) as server, server.client() as client:
        vectors, tokens = client.embed(texts, return_usage=True)
        difference = np.abs(vectors - peer.encode(texts)).max()
        trials = {size: speed(partial(peer.encode, batch_size=size), texts) for size in BATCH_SIZES}
        print(f"  {tokens:,} tokens; the peer's sentences a second, by batch size: {trials}", file=sys.stderr)
        best = max(trials, key=trials.get)
        runs = {"tprank": client.embed, "sentence-transformers": partial(peer.encode, batch_size=best)}
        got = alternate({name: partial(speed, embed, texts) for name, embed in runs.items()}, rounds)
    name = f"MiniLM embeddings of 1,000 sentences, over sentence-transformers in batches of {best}"
    report.add_ratio(name, got["tprank"], got["sentence-transformers"], ">=", 1, "sentences/s")
    report.add("the largest difference between their values", difference, "<", 1e-5)
    report.exit()
