"""`--kernels torch` on 2 ranks with 16 clients, against transformers' batched `generate` on 2 threads, in float32.

python -m benchmarks.torch_kernels
"""

from functools import partial

import torch
from transformers import AutoModelForCausalLM

import tprank
from benchmarks.report import MODEL, Report, alternate, per_second
from tprank.client import measure
from tprank.weights.hub import fetch

CLIENTS, PROMPT, NEW = 16, 128, 64


def prompts():
    return [measure.random_prompt(49152, PROMPT) for _ in range(CLIENTS)]


def theirs(model):
    ids = torch.tensor(prompts())
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "min_new_tokens": NEW, "max_new_tokens": NEW}
    return per_second(CLIENTS * (PROMPT + NEW), partial(model.generate, ids, **options))


if __name__ == "__main__":
    torch.set_num_threads(2)
    model = AutoModelForCausalLM.from_pretrained(fetch(MODEL), dtype=torch.float32)
    options = {"kernels": "torch", "weights": "float32", "no_prefix_cache": True, "no_speculation": True}
    with tprank.serve(MODEL, ranks=2, threads=1, quiet=True, **options) as server:
        crowd = [server.client() for _ in range(CLIENTS)]
        got = alternate(
            {"tprank": lambda: measure.job_speed(crowd, prompts(), NEW), "transformers": partial(theirs, model)}
        )
    report = Report()
    report.add_ratio("16 clients on the torch kernels, over transformers", *got.values(), ">=", 1)
    report.exit()
