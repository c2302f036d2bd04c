"""An encoder on 1,000 sentences of mixed length: 2 ranks against sentence-transformers on 2 threads, both in float32.

Needs `pip install sentence-transformers`.

python -m tests.benchmarks.embeddings [--model MODEL] [--rounds N]
"""

import argparse
import sys
from functools import partial

import numpy as np
import torch
from sentence_transformers import SentenceTransformer

import tprank
from tests.benchmarks.report import Report, alternate, fastest, per_second
from tests.benchmarks.sentences import sentences

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
BATCH_SIZES = (8, 16, 32, 64, 128)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--model", default=MINILM)
    rounds, model = (arguments := parser.parse_args()).rounds, arguments.model
    torch.set_num_threads(2)
    texts, peer, report = sentences(1000, 3, 80), SentenceTransformer(model, device="cpu"), Report()
    with tprank.serve(model, ranks=2, threads=1, weights="float32", quiet=True) as server, server.client() as client:
        vectors, tokens = client.embed(texts, truncate=True, return_usage=True)
        difference = np.abs(vectors - peer.encode(texts)).max()
        print(f"  {tokens:,} tokens", file=sys.stderr)
        peers = {size: partial(per_second, 1000, partial(peer.encode, batch_size=size), texts) for size in BATCH_SIZES}
        best = fastest(peers)
        got = alternate(
            {
                "tprank": partial(per_second, 1000, partial(client.embed, truncate=True), texts),
                "sentence-transformers": peers[best],
            },
            rounds,
        )
    name = f"{model}: embeddings of 1,000 sentences, over sentence-transformers in batches of {best}"
    report.add_ratio(name, got["tprank"], got["sentence-transformers"], ">=", 1, "sentences/s")
    report.add("the largest difference between their values", difference, "<", 1e-5)
    report.exit()
