"""An encoder on sentences of mixed length: tprank against sentence-transformers on 2 threads in float32.

Needs `pip install sentence-transformers`.

python -m benchmarks.embeddings [--model MODEL] [--rounds N] [--sentences N] [--batch-sizes N ...]
"""

import argparse
from functools import partial

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import tprank
from benchmarks.report import Report, alternate, fastest, per_second
from benchmarks.sentences import sentences

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (8, 16, 32, 64, 128)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=BATCH_SIZES)
    arguments = parser.parse_args()
    model, count = arguments.model, arguments.sentences
    torch.set_num_threads(2)
    texts, peer, report = sentences(count, 3, 80), SentenceTransformer(model, device="cpu"), Report()
    expected = peer.encode(texts[:16])
    peers = {
        size: partial(per_second, count, partial(peer.encode, batch_size=size), texts) for size in arguments.batch_sizes
    }
    best = fastest(peers)
    serve = partial(tprank.serve, model, quiet=True)
    with serve(weights="float32") as wide, serve(weights="int8") as narrow:
        clients = {"float32": wide.client(), "int8": narrow.client()}
        embed = {name: partial(client.embed, truncate=True) for name, client in clients.items()}
        runs = {name: partial(per_second, count, own, texts) for name, own in embed.items()}
        got = alternate(runs | {"peer": peers[best]}, arguments.rounds)
        vectors = {name: own(texts[:16]) for name, own in embed.items()}
    for name in clients:
        figure = f"{model} in {name}: {count:,} sentences, over sentence-transformers in batches of {best}"
        report.add_ratio(figure, got[name], got["peer"], ">=", 1.5, "sentences/s")
    error = np.abs(vectors["float32"] - expected).max() / np.abs(expected).max()
    report.add("float32: the largest difference, over the largest value", error, "<", 1e-5)
    cosines = peer.similarity_pairwise(vectors["int8"], expected)
    report.add("int8: the least cosine with the peer's embedding", cosines.min().item(), ">=", 0.99)
    report.exit()
