"""SmolVLM describes 10 distinct pictures in one call: tprank against transformers on 2 threads, both in float32.

python -m benchmarks.images [--longest-edge PIXELS] [--rounds N]
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import tprank
from benchmarks.report import Report, alternate, fastest, per_second
from tests.models.vision import conversation
from tests.pictures import drawing, smolvlm

QUESTION, TOKENS = "Describe this picture.", 32


def pictures(number):
    """No round has another's, whose features the server would still hold."""
    return [drawing((25 * index, 250 - 25 * index, number), (640, 480)) for index in range(10)]


def with_transformers(model, processor, size, images):
    prompt, answers = processor.apply_chat_template(conversation(QUESTION, [None]), add_generation_prompt=True), []
    for start in range(0, len(images), size):
        group = [[image] for image in images[start : start + size]]
        inputs = processor(text=[prompt] * len(group), images=group, return_tensors="pt")
        rows = model.generate(**inputs, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
        answers += rows[:, -TOKENS:].tolist()
    return answers


def with_tprank(client, images):
    answers = client.generate([(QUESTION, image) for image in images], min_tokens=TOKENS, max_tokens=TOKENS)
    return [answer.token_ids for answer in answers]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--longest-edge", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=5)
    arguments, rounds = parser.parse_args(), iter(range(1, 256))
    torch.set_num_threads(2)

    def speed(describe):
        return per_second(600, describe, pictures(next(rounds)))

    with tempfile.TemporaryDirectory() as scratch:
        folder = smolvlm(Path(scratch), arguments.longest_edge)
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        peers = {
            size: partial(with_transformers, model, AutoProcessor.from_pretrained(folder), size) for size in (5, 10)
        }
        best = fastest({size: partial(speed, peer) for size, peer in peers.items()})
        with tprank.serve(folder, weights="float32", no_prefix_cache=True, quiet=True) as server:
            ours = partial(with_tprank, server.client())
            same = sum(a == b for a, b in zip(ours(pictures(0)), peers[best](pictures(0)), strict=True))
            print(f"  {same} of 10 answers are those of transformers", file=sys.stderr)
            got = alternate(
                {"tprank": partial(speed, ours), "transformers": partial(speed, peers[best])}, arguments.rounds
            )
    report = Report()
    report.add_ratio(f"10 images, over transformers in batches of {best}", *got.values(), ">=", 1.3, "images a minute")
    report.exit()
