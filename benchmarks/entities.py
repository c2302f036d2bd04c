"""Named entities in sentences of mixed length: the default layout against transformers' pipeline, on two cores.

python -m benchmarks.entities [--model MODEL] [--rounds N] [--sentences N] [--batch-sizes N ...] [--types TYPE ...]

The pipeline gets the sentences sorted by length, and its best batch size in each of float32, bfloat16 and torch's
dynamic int8 quantisation. tprank gets them as they come.
"""

import argparse
import random
import statistics
from contextlib import ExitStack
from functools import partial

import torch
from transformers import pipeline

import tprank
from benchmarks.report import Report, alternate, fastest, per_second
from benchmarks.sentences import sentences

TYPES = ("float32", "bfloat16", "int8")
PEOPLE = ("Ada Lovelace", "Grace Hopper", "Kurt Gödel", "Alan Turing", "Emmy Noether", "Srinivasa Ramanujan")
BODIES = ("the Royal Society", "UNESCO", "Oxford University", "the World Bank", "NASA")
PLACES = ("São Paulo", "London", "New Delhi", "Zürich", "Kenya", "Los Angeles", "Kyoto")


def with_names(count):
    pick = random.Random(0).choice
    return [f"{pick(PEOPLE)} told {pick(BODIES)} in {pick(PLACES)}: {text}" for text in sentences(count, 3, 80)]


def load_pipeline(model, dtype):
    floats = "float32" if dtype == "int8" else dtype
    tagger = pipeline("token-classification", model, aggregation_strategy="first", dtype=floats, device="cpu")
    if dtype == "int8":
        torch.ao.quantization.quantize_dynamic(tagger.model, {torch.nn.Linear}, inplace=True)
    return tagger


def theirs(tagger, batch_size, texts):
    ordered = sorted(texts, key=len)
    found = zip(ordered, tagger(ordered, batch_size=batch_size), strict=True)
    return {(text, each["entity_group"], each["start"], each["end"]) for text, own in found for each in own}


def ours(client, texts):
    found = zip(texts, client.entities(texts), strict=True)
    return {(text, each.label, each.start, each.end) for text, own in found for each in own}


def at_best_batch_size(tagger, sizes, texts):
    runs = {size: partial(per_second, len(texts), theirs, tagger, size, texts) for size in sizes}
    return partial(theirs, tagger, fastest(runs))


def f1(found, expected):
    return 2 * len(found & expected) / (len(found) + len(expected))


def compare(options):
    texts, types, report, found = with_names(options.sentences), options.types, Report(), {}

    def timed(name, find):
        return per_second(len(texts), lambda: found.update({name: find(texts)}))

    finders = {
        ("pipeline", dtype): at_best_batch_size(load_pipeline(options.model, dtype), options.batch_sizes, texts)
        for dtype in types
    }
    with ExitStack() as servers:
        for dtype in types:
            server = servers.enter_context(tprank.serve(options.model, weights=dtype, quiet=True))
            finders["tprank", dtype] = partial(ours, server.client())
            finders["tprank", dtype](texts[:64])
        speeds = alternate({name: partial(timed, name, find) for name, find in finders.items()}, options.rounds)
    best = max(types, key=lambda dtype: statistics.median(speeds["pipeline", dtype]))
    for own, peer in dict.fromkeys([*zip(types, types, strict=True), (types[-1], best)]):
        figure = f"{own} over the pipeline in {peer}{', its fastest' * (peer == best)}"
        report.add_ratio(figure, speeds["tprank", own], speeds["pipeline", peer], ">=", 2, "sentences/s")
    expected = found.get(("pipeline", "float32")) or theirs(load_pipeline(options.model, "float32"), 8, texts)
    for dtype in types:
        detail = f"of {len(expected)}; the pipeline in {dtype} has {f1(found['pipeline', dtype], expected):.3f}"
        figure, least = f"{dtype}: F1 against the float32 pipeline's entities", 1 if dtype == "float32" else 0.98
        report.add(figure, f1(found["tprank", dtype], expected), ">=", least, detail)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="dslim/bert-base-NER")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--sentences", type=int, default=200)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=(2, 4, 8, 16))
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    torch.set_num_threads(2)
    compare(parser.parse_args()).exit()
