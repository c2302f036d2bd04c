"""A server on one GPU, through the Python client, beside transformers' `generate`. Needs no network.

The model is a random Llama in bfloat16: 8B, or 1B on a GPU of under 70 GB, which couldn't hold every side's copy.

python -m benchmarks.gpu [--compile] [--torch] [--rehearse]
"""

import argparse
import contextlib
import random
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

import tprank
from benchmarks.report import alternate, median_ratio, per_second, print_table
from benchmarks.shapes import LLAMA_3_1B, LLAMA_3_8B, random_model
from tests.tiny import CONFIGS

_LLAMA_3 = {"model_type": "llama", "vocab_size": 128_256, "max_position_embeddings": 16_384}
MODELS = {
    "Llama 3.1 8B": _LLAMA_3 | LLAMA_3_8B | {"num_hidden_layers": 32},
    "Llama 3.2 1B": _LLAMA_3 | LLAMA_3_1B | {"num_hidden_layers": 16, "tie_word_embeddings": True},
    "a tiny Llama": _LLAMA_3 | CONFIGS["llama"] | {"vocab_size": 301, "num_hidden_layers": 1},
}


class Work(NamedTuple):
    """Requests that are sent together. Its speed counts their new tokens, or if they have only one, their prompts'."""

    requests: int
    prompt: int
    new: int
    top_p: float | None = None  # greedy without it

    @property
    def name(self):
        sampling = f", top_p {self.top_p}" if self.top_p else ""
        return f"{self.requests} of {self.prompt:,} in and {self.new} out{sampling}"

    @property
    def tokens(self):
        return self.requests * (self.new if self.new > 1 else self.prompt)


WORKS = [Work(1, 32, 128), Work(64, 32, 128), Work(64, 32, 64, top_p=0.9), Work(8, 2048, 1), Work(1, 8192, 64)]
REHEARSED_WORKS = [Work(2, 3, 2, top_p=0.9), Work(1, 5, 1)]


def ask_tprank(client, work, prompts):
    sampling = {"temperature": 1.0, "top_p": work.top_p} if work.top_p else {"temperature": 0}
    answers = client.generate(prompts, max_tokens=work.new, ignore_eos=True, **sampling)
    assert [len(answer.token_ids) for answer in answers] == [work.new] * work.requests


def ask_transformers(model, cache, work, prompts):
    """With a static cache, `generate` compiles its decode step, and replays that as a CUDA graph."""
    ids = torch.tensor(prompts, device=model.device)
    sampling = {"do_sample": True, "top_p": work.top_p, "top_k": 0} if work.top_p else {"do_sample": False}
    options = {"max_new_tokens": work.new, "eos_token_id": None, "pad_token_id": 0, "cache_implementation": cache}
    answers = model.generate(ids, attention_mask=torch.ones_like(ids), **options, **sampling).cpu()
    assert answers.shape == (work.requests, work.prompt + work.new)


def start_sides(stack, folder, device, compiles, with_torch):
    def start(kernels):
        options = {"kv_cache_tokens": 32_768, "no_prefix_cache": True, "no_speculation": True, "quiet": True}
        return stack.enter_context(tprank.serve(folder, ranks=1, device=device, kernels=kernels, **options)).client()

    pool = stack.enter_context(ThreadPoolExecutor())
    ours = {"tprank": pool.submit(start, "triton")}
    ours |= {"tprank --kernels torch": pool.submit(start, "torch")} if with_torch else {}
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    sides = {name: partial(ask_tprank, client.result()) for name, client in ours.items()}
    sides["transformers"] = partial(ask_transformers, model, None)
    return sides | ({"transformers, compiled": partial(ask_transformers, model, "static")} if compiles else {})


def table_row(sides, work, vocab_size):
    rng = random.Random(0)
    prompts = [rng.choices(range(vocab_size), k=work.prompt) for _ in range(work.requests)]
    runs = {name: partial(per_second, work.tokens, side, work, prompts) for name, side in sides.items()}
    alternate(runs, 1)
    speeds = alternate(runs, 3)
    medians = {name: statistics.median(own) for name, own in speeds.items()}
    peer = max((name for name in sides if name.startswith("transformers")), key=medians.get)
    ratio = median_ratio(speeds["tprank"], speeds[peer])
    return [work.name, *(f"{speed:,.0f}" for speed in medians.values()), f"{ratio:.2f}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compile", action="store_true", help="also compile transformers' model; takes minutes more")
    parser.add_argument("--torch", action="store_true", help="also time --kernels torch; takes two minutes more")
    parser.add_argument(
        "--rehearse", action="store_true", help="use the CPU and a tiny model; needs TRITON_INTERPRET=1"
    )
    arguments = parser.parse_args()
    if arguments.rehearse:
        device, machine, name, works = "cpu", "No GPU", "a tiny Llama", REHEARSED_WORKS
    else:
        gpu = torch.cuda.get_device_properties(0)
        device, machine, name, works = (
            "cuda",
            gpu.name,
            "Llama 3.1 8B" if gpu.total_memory > 70e9 else "Llama 3.2 1B",
            WORKS,
        )
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        with_torch = arguments.torch or arguments.rehearse
        sides = start_sides(stack, random_model(folder, MODELS[name]), device, arguments.compile, with_torch)
        print(f"{machine}, at the shapes of {name}. Tokens a second:\n")
        rows = (table_row(sides, work, MODELS[name]["vocab_size"]) for work in works)
        print_table(["requests", *sides, "over transformers"], rows)


if __name__ == "__main__":
    main()
