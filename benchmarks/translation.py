"""t5-small translates 32 sentences with 4 beams: tprank against transformers and CTranslate2 on 2 threads.

Needs `pip install ctranslate2`.

python -m benchmarks.translation
"""

import sys
import tempfile
from functools import partial

import ctranslate2
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import tprank
from benchmarks.report import Report, alternate, fastest, per_second
from benchmarks.sentences import sentences
from tprank.weights.hub import fetch

T5 = "google-t5/t5-small"
TEXTS = sorted((f"translate English to German: {text}" for text in sentences(32, 5, 30)), key=len)
MOST_TOKENS = 96
TOKENIZER = AutoTokenizer.from_pretrained(fetch(T5))


def with_transformers(model, size):
    texts = []
    for start in range(0, len(TEXTS), size):
        inputs = TOKENIZER(TEXTS[start : start + size], padding=True, return_tensors="pt")
        rows = model.generate(**inputs, num_beams=4, early_stopping=True, max_new_tokens=MOST_TOKENS)
        texts += TOKENIZER.batch_decode(rows, skip_special_tokens=True)
    return texts


def with_ctranslate2(translator, size):
    tokens = [TOKENIZER.convert_ids_to_tokens(ids) for ids in TOKENIZER(TEXTS)["input_ids"]]
    results = translator.translate_batch(tokens, beam_size=4, max_decoding_length=MOST_TOKENS, max_batch_size=size)
    return TOKENIZER.batch_decode(
        [TOKENIZER.convert_tokens_to_ids(one.hypotheses[0]) for one in results], skip_special_tokens=True
    )


def with_tprank(client):
    return [one.text for one in client.generate(TEXTS, num_beams=4, early_stopping=True, max_tokens=MOST_TOKENS)]


def compare(report, weights, peer, settings, target):
    timed = {name: partial(per_second, len(TEXTS), run) for name, run in settings.items()}
    best = fastest(timed)
    with tprank.serve(T5, weights=weights, no_prefix_cache=True, quiet=True) as server:
        ours = partial(with_tprank, server.client())
        same = sum(a == b for a, b in zip(ours(), settings[best](), strict=True))
        print(f"  {same} of {len(TEXTS)} translations are those of {peer}", file=sys.stderr)
        got = alternate({"tprank": partial(per_second, len(TEXTS), ours), peer: timed[best]})
    report.add_ratio(f"{weights}, over {peer} ({best})", got["tprank"], got[peer], ">=", target, "sentences/s")


if __name__ == "__main__":
    torch.set_num_threads(2)
    report, model = Report(), AutoModelForSeq2SeqLM.from_pretrained(fetch(T5))
    sizes = (4, 8, 16, 32)
    compare(
        report, "float32", "transformers", {f"batches of {n}": partial(with_transformers, model, n) for n in sizes}, 2
    )
    with tempfile.TemporaryDirectory() as folder:
        ctranslate2.converters.TransformersConverter(str(fetch(T5))).convert(folder, force=True)
        for weights in ("float32", "int8"):
            settings = {}
            for workers in (1, 2):
                translator = ctranslate2.Translator(
                    folder, compute_type=weights, inter_threads=workers, intra_threads=2 // workers
                )
                for size in (8, 16, 32)[: 4 - workers]:
                    settings[f"{workers} workers, batches of {size}"] = partial(with_ctranslate2, translator, size)
            compare(report, weights, "CTranslate2", settings, 1.2)
    report.exit()
