"""64 streams that sample from 152,000 tokens at temperature 1, over greedy ones, with the shapes of Qwen2.5-0.5B.

python -m benchmarks.sampling
"""

import tempfile
from functools import partial

import tprank
from benchmarks.report import Report, alternate, per_second
from benchmarks.shapes import QWEN_2_5_500M, random_llama

STREAMS, TOKENS = 64, 8
SETTINGS = {
    "greedy": {"temperature": 0},
    "temperature 1": {"temperature": 1},
    "temperature 1, top_k 50": {"temperature": 1, "top_k": 50},
}

if __name__ == "__main__":
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        model = random_llama(folder, **QWEN_2_5_500M, num_hidden_layers=24, vocab_size=151_936)
        with tprank.serve(model, ranks=2, threads=1, no_speculation=True, quiet=True) as server:
            prompts = [[token] for token in range(STREAMS)]
            generate = partial(server.client().generate, prompts, max_tokens=TOKENS, ignore_eos=True, stop=[])
            generate()
            runs = {name: partial(generate, **params) for name, params in SETTINGS.items()}
            got = alternate({name: partial(per_second, STREAMS * TOKENS, run) for name, run in runs.items()}, 7)
    for name in list(SETTINGS)[1:]:
        report.add_ratio(f"{name}, over greedy", got[name], got["greedy"], ">=", 0.95)
    report.exit()
