"""T5, BART and Marian against transformers' `generate`, tiny and real."""

import json
from io import BytesIO

import numpy as np
import pytest
import sentencepiece
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, MarianTokenizer

from tests.models.encoder_decoders import MODELS, SCORES, make, scores
from tests.models.oracle import PROMPTS, TORCH_PATHS, WITHOUT_ROUNDING, assert_near, generated, load
from tests.models.served import generate, score
from tests.rotation import in_turn
from tests.tiny import edit_json
from tprank.errors import StartupError
from tprank.verify.reference import reference_model
from tprank.weights.hub import fetch

ENDS = [1, *range(100, 130)]  # so many that answers end at different lengths


def random_sources(*seeds):
    """Three of different lengths. Not every seed will do: the oracle must make each choice by a wide margin."""
    pairs = zip(seeds, (75, 32, 9), strict=True)
    return [np.random.default_rng(seed).integers(2, 290, size=length).tolist() for seed, length in pairs]


def answers(model, sources, **options):
    return [generated(model, 1, input_ids=torch.tensor([source]), **options) for source in sources]


def choices(served):
    return [[choice.token_ids for choice in completion.choices] for completion in served.completions]


@pytest.mark.parametrize("name", MODELS)
def test_scores_match_on_any_ranks_and_kernels(ranks, tmp_path, name):
    folder = make(tmp_path, name)
    expected = scores(load(folder, AutoModelForSeq2SeqLM))
    served = ranks.alike(folder, SCORES, max_batch_tokens=16)
    assert (served.info["kind"], served.info["path"]) == ("encoder-decoder", "native")
    assert_near(served.logprobs, expected)
    for served in [*ranks.each(folder, SCORES, **TORCH_PATHS[0]), ranks.on(3, folder, SCORES, **TORCH_PATHS[1])]:
        assert_near(served.logprobs, expected)


@pytest.mark.parametrize(("name", "weights"), in_turn(["flan", "bart", "marian"], ["bfloat16", "int8", "int4"]))
def test_narrow_weights(ranks, tmp_path, name, weights):
    folder = make(tmp_path, name)
    expected = scores(reference_model(folder, weights))
    for kernels in WITHOUT_ROUNDING:
        assert_near(ranks.on(2, folder, SCORES, weights=weights, **kernels).logprobs, expected, 1e-4)


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_greedy_and_beams_share_a_cache_too_small_for_them(ranks, tmp_path, name):
    folder = make(tmp_path, name, eos_token_id=ENDS, max_new_tokens=40, min_new_tokens=18)
    model = load(folder, AutoModelForSeq2SeqLM)
    sources = random_sources(*{"t5": (12, 8, 24), "bart": (0, 1, 5), "marian": (1, 4, 4)}[name])
    expected = answers(model, sources) + answers(model, sources, num_beams=3, num_return_sequences=2)
    requests = [generate(source, **params) for params in ({}, {"num_beams": 3, "n": 2}) for source in sources]
    served = ranks.alike(folder, requests, kv_cache_tokens=256)
    assert choices(served) == expected
    assert served.stats["preemptions"] > 0
    assert served.stats["kv_tokens_used"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"forced_bos_token_id": 7, "forced_eos_token_id": 1, "max_length": 6, "eos_token_id": 1},
        {"min_length": 12, "max_length": 15, "no_repeat_ngram_size": 2, "length_penalty": 2.0, "early_stopping": True},
        {"bad_words_ids": "likely", "renormalize_logits": True},
        {"suppress_tokens": list(range(2, 100)), "begin_suppress_tokens": list(range(100, 200))},
    ],
    ids=lambda settings: next(iter(settings)),
)
@pytest.mark.parametrize("beams", [1, 4])
def test_the_models_generation_settings_are_honoured(ranks, tmp_path, settings, beams):
    folder, sources = make(tmp_path, "bart", eos_token_id=ENDS, max_length=20, num_beams=beams), random_sources(1, 0, 1)
    plain = answers(load(folder, AutoModelForSeq2SeqLM), sources)
    if "bad_words_ids" in settings:
        settings = settings | {"bad_words_ids": [plain[0][0][:1], plain[1][0][:2], plain[2][0][:3]]}
    edit_json(folder / "generation_config.json", **settings)
    expected = answers(load(folder, AutoModelForSeq2SeqLM), sources)
    assert expected != plain
    assert choices(ranks.on(2, folder, [generate(source) for source in sources])) == expected


@pytest.mark.parametrize(
    ("name", "value"), [("encoder_no_repeat_ngram_size", 3), ("num_beam_groups", 2), ("forced_bos_token_id", 999)]
)
def test_other_settings_are_refused_by_name(ranks, tmp_path, name, value):
    with pytest.raises(StartupError, match=name):
        ranks.on(1, make(tmp_path, "bart", **{name: value}))


def test_a_source_is_encoded_once_and_cut_only_on_request(ranks, tmp_path):
    folder, long = make(tmp_path, "bart"), "0123456789" * 20
    first = generate(PROMPTS[0], max_tokens=3, logprobs=0)
    cut = AutoTokenizer.from_pretrained(folder).encode(long, truncation=True, max_length=128)
    served = ranks.on(2, folder, [first], [first, first | {"prompt": long, "truncate": True}, first | {"prompt": cut}])
    cold, warm, truncated, by_hand = served.completions
    assert (cold.cached_tokens, warm.cached_tokens, warm.choices) == (0, 75, cold.choices)
    assert (truncated.prompt_tokens, truncated.choices) == (128, by_hand.choices)

    faults = ranks.on(1, folder, [generate(long), score("a"), generate("a", max_tokens=128)]).errors
    assert [fault.partition(":")[0] for fault in faults] == ["prompt", "continuation", "max_tokens"]


def test_marians_own_tokenizer_reads_one_language_and_writes_another(ranks, tmp_path):
    folder, vocabulary = make(tmp_path / "model", "marian"), {"<pad>": 0, "</s>": 1, "<unk>": 2}
    for side, text in [("source", "the quick brown fox jumps over a lazy dog"), ("target", "zwölf Boxkämpfer jagen")]:
        model = BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([text] * 9), model_writer=model, vocab_size=40, hard_vocab_limit=False, minloglevel=2
        )
        (tmp_path / side).write_bytes(model.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        for piece in pieces.id_to_piece(list(range(3, len(pieces)))):
            vocabulary.setdefault(piece, len(vocabulary))
    vocabulary |= {f"▁w{token}": token for token in range(len(vocabulary), 301)}
    (tmp_path / "vocabulary").write_text(json.dumps(vocabulary))
    (folder / "tokenizer.json").unlink()
    tokenizer = MarianTokenizer(*(str(tmp_path / name) for name in ("source", "target", "vocabulary")))
    tokenizer.save_pretrained(folder)

    model, inputs = load(folder, AutoModelForSeq2SeqLM), tokenizer("the lazy fox", text_target="zwölf jagen")
    ((expected,),) = answers(model, [inputs["input_ids"]], max_new_tokens=9)
    (answer,) = ranks.on(2, folder, [generate("the lazy fox", max_tokens=9)]).completions
    assert (answer.token_ids, answer.text) == (expected, tokenizer.decode(expected, skip_special_tokens=True))
    actual = ranks.on(2, folder, [score("the lazy fox", "zwölf jagen")]).logprobs
    assert_near(actual, scores(model, [inputs["input_ids"]], [inputs["labels"]]))


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_real_model(ranks, name):
    texts = ["translate English to German: The house is wonderful, isn't it?", "Answer the question: who wrote Hamlet?"]
    folder = fetch(name)
    model, tokenizer = load(folder, AutoModelForSeq2SeqLM), AutoTokenizer.from_pretrained(folder)
    sources, target = tokenizer(texts)["input_ids"], "Das Haus ist wunderbar."
    requests = [generate(text, max_tokens=16, num_beams=beams, n=beams) for beams in (1, 4) for text in texts]
    served = ranks.alike(folder, [*requests, score(texts[0], target)])
    assert_near(served.replies.pop()["logprobs"], scores(model, sources[:1], [tokenizer.encode(target)]))
    expected = [
        rows for n in (1, 4) for rows in answers(model, sources, max_new_tokens=16, num_beams=n, num_return_sequences=n)
    ]
    assert choices(served) == expected
    texts = [tokenizer.decode(rows[0], skip_special_tokens=True) for rows in expected]
    assert [completion.text for completion in served.completions] == texts
