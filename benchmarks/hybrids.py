"""Four random layers with Qwen3.5-27B's shapes, of which three are gated delta nets.

python -m benchmarks.hybrids [--rounds N] [--weights FORMAT ...]
"""

import argparse
import tempfile
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import tprank
from benchmarks.bandwidth import bare_loop, bytes_a_token
from benchmarks.report import Report, alternate, fastest, per_second
from benchmarks.shapes import QWEN_3_5_27B, random_model
from tprank.client import measure

VOCABULARY, PREFILL, CHAT = 4096, 256, 2000
prompt = partial(measure.random_prompt, VOCABULARY)


def transformers_prefill(folder):
    """Its speed in the faster of its two types."""

    @torch.no_grad()
    def speed(model, length):
        return per_second(length, partial(model, logits_to_keep=1), torch.tensor([prompt(length)]))

    models = {dtype: AutoModelForCausalLM.from_pretrained(folder, dtype=dtype) for dtype in ("float32", "bfloat16")}
    return partial(
        speed, models[fastest({dtype: partial(speed, model, 16) for dtype, model in models.items()})], PREFILL
    )


def turns(client):
    """Seconds to a first token, cold and in the next turn, which rewrites the first one's end as templates do."""
    first = prompt(CHAT)
    return [measure.seconds_to_generate(client, tokens, 1) for tokens in (first, first[:-4] + prompt(64))]


def run(report, folder, bare, peer, weights, rounds, *, with_chat):
    with tprank.serve(folder, weights=weights, no_speculation=True, quiet=True) as server:
        client, gigabytes = server.client(), bytes_a_token(folder, weights) / 1e9
        got = alternate({"tprank": lambda: gigabytes * measure.decode_speed(client, [5], 12), "bare": bare}, rounds)
        report.add_ratio(f"{weights}: decode over a bare loop", got["tprank"], got["bare"], ">=", 0.85, "GB/s")
        got = alternate({"tprank": lambda: measure.prefill_speed(client, prompt(PREFILL)), "peer": peer}, rounds)
        report.add_ratio(f"{weights}: prefill over transformers", got["tprank"], got["peer"], ">=", 2)
        if with_chat:
            cold, warm = zip(*alternate({"turns": partial(turns, client)}, rounds)["turns"], strict=True)
            report.add_ratio(f"{weights}: first token, cold over a second turn", cold, warm, ">=", 10, "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--weights", nargs="+", default=["bfloat16", "int8", "int4"], help="the chat runs with the last"
    )
    arguments, report = parser.parse_args(), Report()
    torch.set_num_threads(2)
    with tempfile.TemporaryDirectory() as folder:
        random_model(folder, QWEN_3_5_27B | {"num_hidden_layers": 4, "vocab_size": VOCABULARY})
        bare, peer = bare_loop(folder), transformers_prefill(folder)
        for weights in arguments.weights:
            run(report, folder, bare, peer, weights, arguments.rounds, with_chat=weights == arguments.weights[-1])
    report.exit()
