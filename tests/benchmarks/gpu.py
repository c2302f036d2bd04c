"""One rank on a GPU against transformers' `generate`, on a random Llama of 1.2B weights in bfloat16.

Needs no network, no ZeroMQ and no MPI.

python -m tests.benchmarks.gpu
"""

import random
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.benchmarks.report import Report, alternate
from tests.gpu.alone import load
from tprank.backends.torch import gpus
from tprank.engine.engine import Engine, LocalExecutor
from tprank.engine.sampler import SamplingParams
from tprank.engine.tasks.generate import GenerateTask

CONFIG = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)


def sides(folder, device, dtype):
    """Each takes prompts and the lengths of their answers, and returns the answers' tokens."""
    runner = load(folder, device, dtype, blocks=2048, rows=2048)
    engine = Engine(LocalExecutor(runner.run), runner.capacity, prefix_cache=False, speculation=False)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def ours(prompts, lengths):
        orders = enumerate(zip(prompts, lengths, strict=True))
        answers = {GenerateTask(i, prompt, SamplingParams(length)): [] for i, (prompt, length) in orders}
        for task in answers:
            engine.add(task)
        while engine.busy:
            engine.submit()
            for task, update in engine.collect().items():
                answers[task] += [token.id for output in update.outputs for token in output.tokens]
        return list(answers.values())

    def theirs(prompts, lengths):
        longest = max(map(len, prompts))
        ids = torch.tensor([[-1] * (longest - len(prompt)) + prompt for prompt in prompts], device=device)
        options = {"do_sample": False, "max_new_tokens": max(lengths), "eos_token_id": None, "pad_token_id": 0}
        rows = model.generate(ids.clamp(min=0), attention_mask=ids >= 0, **options)[:, longest:].tolist()
        return [row[:length] for row, length in zip(rows, lengths, strict=True)]

    return {"tprank": ours, "transformers": theirs}


def speed(side, prompts, lengths):
    start = time.perf_counter()
    return sum(map(len, side(prompts, lengths))) / (time.perf_counter() - start)


if __name__ == "__main__":
    device, rng = gpus.take_gpu(0), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with device:
            AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
        engines = sides(Path(folder), device, torch.bfloat16)
    print(f"GPU: {torch.cuda.get_device_name(device)}")
    report = Report()
    works = {
        "one stream, 32 in and 128 out": ([(32, 128)], 2),
        "32 streams, 16 to 512 in and 16 to 256 out": (
            [(rng.randint(16, 512), rng.randint(16, 256)) for _ in range(32)],
            3,
        ),
    }
    for name, (sizes, target) in works.items():
        prompts = [rng.choices(range(CONFIG.vocab_size), k=length) for length, _ in sizes]
        runs = {label: partial(speed, side, prompts, [new for _, new in sizes]) for label, side in engines.items()}
        alternate(runs, 1)
        got = alternate(runs)
        report.add_ratio(f"{name}, over transformers", got["tprank"], got["transformers"], ">=", target)
    report.exit()
