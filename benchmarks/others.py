"""transformers and CTranslate2 on 2 threads, turn about with tprank. Needs `pip install ctranslate2`.

python -m benchmarks.others [ROUNDS]
"""

import statistics
import sys
import tempfile
import time
from functools import partial

import ctranslate2
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tprank
from benchmarks.report import MODEL, alternate
from tprank.client import measure
from tprank.weights.hub import fetch

WORKS = {"decode": (1, 1, 64), "prefill": (1, 256, 1), "job": (16, 128, 64)}  # prompts, their length, new tokens


def transformers_generate(dtype):
    model = AutoModelForCausalLM.from_pretrained(fetch(MODEL), dtype=dtype)

    def generate(prompts, new):
        ids = torch.tensor(prompts)
        model.generate(
            ids, attention_mask=torch.ones_like(ids), do_sample=False, min_new_tokens=new, max_new_tokens=new
        )

    return generate


def ctranslate2_generate(folder):
    ctranslate2.converters.TransformersConverter(str(fetch(MODEL))).convert(folder, quantization="int8", force=True)
    generator = ctranslate2.Generator(folder, compute_type="int8", intra_threads=2)
    pieces = AutoTokenizer.from_pretrained(fetch(MODEL)).convert_ids_to_tokens

    def generate(prompts, new):
        tokens = [pieces(prompt) for prompt in prompts]
        results = generator.generate_batch(tokens, min_length=new, max_length=new, include_prompt_in_result=False)
        assert all(len(result.sequences_ids[0]) == new for result in results)

    return generate


def speed(generate, work):
    count, length, new = WORKS[work]
    prompts = [measure.random_prompt(49152, length) for _ in range(count)]
    start = time.perf_counter()
    generate(prompts, new)
    return {"decode": new, "prefill": length, "job": count * (length + new)}[work] / (time.perf_counter() - start)


if __name__ == "__main__":
    torch.set_num_threads(2)
    serve = partial(tprank.serve, MODEL, no_prefix_cache=True, no_speculation=True, quiet=True)
    with tempfile.TemporaryDirectory() as folder, serve(weights="bfloat16") as wide, serve(weights="int8") as narrow:

        def ours(server):
            client = server.client()
            return lambda prompts, new: client.generate(prompts, max_tokens=new, ignore_eos=True)

        engines = {
            "tprank, bfloat16": ours(wide),
            "transformers, float32": transformers_generate(torch.float32),
            "transformers, bfloat16": transformers_generate(torch.bfloat16),
            "tprank, int8": ours(narrow),
            "CTranslate2, int8": ctranslate2_generate(folder),
        }
        for generate in engines.values():
            generate([[1, 2, 3]], 2)
        rounds, medians = int(sys.argv[1]) if sys.argv[1:] else 3, {}
        for work in WORKS:
            got = alternate({name: partial(speed, generate, work) for name, generate in engines.items()}, rounds)
            medians |= {(name, work): statistics.median(speeds) for name, speeds in got.items()}
            # Without bfloat16 instructions, transformers prefills so slowly in that type that it can't win the job.
            if (
                work == "prefill"
                and 3 * medians["transformers, bfloat16", work] < medians["transformers, float32", work]
            ):
                del engines["transformers, bfloat16"]
    for (name, work), value in sorted(medians.items()):
        print(f"{name}: {work} {value:.1f} tokens/s")
