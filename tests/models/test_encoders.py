"""BERT and its kin against transformers, tiny and real, and what sentence-transformers' files ask for."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoModel, AutoModelForMaskedLM, pipeline

from tests.models.encoders import FAMILIES, logits, make_encoder, mean_states, tokenised, write_modules
from tests.models.oracle import TORCH_PATHS, WITHOUT_ROUNDING, assert_near
from tests.models.served import classify, embed, rows
from tests.tiny import edit_json
from tprank.errors import StartupError
from tprank.verify.reference import reference_model
from tprank.weights.hub import fetch

TEXTS = ["A", "The Quick brown fox.", "0123456789," * 13, "a <pad> [PAD] b"]
PAIRS = [["Who?", "Nobody, really."], ["x" * 50, "y"]]
MEAN = ("Pooling", {"word_embedding_dimension": 60, "pooling_mode_mean_tokens": True})


@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings_and_logits_match_on_any_ranks_and_kernels(ranks, tmp_path, family):
    folder = make_encoder(tmp_path, family)
    rounds = [embed(TEXTS), classify(TEXTS + PAIRS, logits=True)], [embed(TEXTS[1:2])]
    native = ranks.alike(folder, *rounds)
    assert native.replies[2]["results"] == native.replies[0]["results"][1:2]
    expected = mean_states(folder, TEXTS), logits(folder, TEXTS + PAIRS)
    for served in [
        native,
        *ranks.each(folder, *rounds, **TORCH_PATHS[0]),
        ranks.on(3, folder, *rounds, **TORCH_PATHS[1]),
    ]:
        assert_near(rows(served.replies[0]), expected[0], 1e-4)
        assert_near(rows(served.replies[1]), expected[1], 1e-4)


def test_texts_share_a_step_up_to_max_batch_tokens_and_a_longer_one_goes_alone(ranks, tmp_path):
    folder, texts = make_encoder(tmp_path, "modernbert"), [[5] * length for length in (4, 6, 3, 30, 2, 8, 1)]
    packed, whole = (ranks.on(2, folder, [embed(texts)], max_batch_tokens=tokens) for tokens in (10, 256))
    assert (packed.stats["steps"], whole.stats["steps"]) == (5, 1)
    assert packed.replies == whole.replies


def test_modernberts_biases_and_first_token(ranks, tmp_path):
    biases = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
    folder = make_encoder(tmp_path, "modernbert", classifier_pooling="cls", norm_eps=0.01, **biases)
    assert_near(rows(ranks.on(3, folder, [classify(TEXTS, logits=True)]).replies[0]), logits(folder, TEXTS), 1e-4)


@pytest.mark.parametrize("weights", ["float16", "int8", "int4"])
def test_narrow_weights(ranks, tmp_path, weights):
    folder = make_encoder(tmp_path, "mpnet")
    expected = mean_states(folder, TEXTS, reference_model(folder, weights).base_model)
    for kernels in WITHOUT_ROUNDING:
        served = ranks.on(2, folder, [embed(TEXTS)], weights=weights, **kernels)
        assert_near(rows(served.replies[0]), expected, 1e-4)


@pytest.mark.parametrize("kind", [AutoModel, AutoModelForMaskedLM])
def test_a_checkpoint_without_a_classifier_only_embeds(ranks, tmp_path, kind):
    folder = make_encoder(tmp_path, "roberta", kind)
    served = ranks.on(2, folder, [embed(TEXTS), classify(TEXTS), {"op": "generate", "prompt": "a"}])
    assert_near(rows(served.replies[0]), mean_states(folder, TEXTS), 1e-4)
    assert "no sequence-classification head" in served.errors[1]
    assert "is an encoder" in served.errors[2]


@pytest.mark.parametrize(
    "config",
    [{}, {"problem_type": "multi_label_classification"}, {"problem_type": "regression"}, {"id2label": {0: "one"}}],
    ids=str,
)
def test_scores_are_those_of_transformers_pipeline(ranks, tmp_path, config):
    folder = make_encoder(tmp_path, **config)
    (reply,) = ranks.on(1, folder, [classify(TEXTS)]).replies
    for scores, row in zip(pipeline("text-classification", str(folder), top_k=None)(TEXTS), rows(reply), strict=True):
        expected = {each["label"]: each["score"] for each in scores}
        assert dict(zip(reply["labels"], row, strict=True)) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("side", ["right", "left"])
def test_long_texts_are_refused_alone_or_cut_as_the_tokenizer_cuts(ranks, tmp_path, side):
    folder = make_encoder(tmp_path)
    edit_json(folder / "tokenizer_config.json", model_max_length=20, truncation_side=side)
    texts = ["abc", "a,b.c;" * 9, ["a,b.c;" * 9, "xyz"], ["a,b.c;" * 5, "1+2-3*" * 9]]
    cut, whole = ranks.on(2, folder, [classify(texts, truncate=True, logits=True), classify([*texts, "", 5])]).replies
    assert_near(rows(cut), logits(folder, texts, truncation=True), 1e-4)
    assert [isinstance(result, dict) for result in whole["results"]] == [False, *[True] * 5]


def test_poolings_dense_layers_and_prompts(ranks, tmp_path):
    folder, modes = make_encoder(tmp_path, kind=AutoModel), ["cls", "max", "mean", "weightedmean", "lasttoken"]
    weight, bias = torch.randn(30, 300) / 17, torch.randn(30)
    write_modules(
        folder,
        ("Pooling", {"embedding_dimension": 60, "pooling_mode": modes}),
        ("Dense", {"in_features": 300, "out_features": 30}, {"linear.weight": weight, "linear.bias": bias}),
        ("Normalize", None),
        inputs={"max_seq_length": 40, "do_lower_case": True},
        model={"prompts": {"query": "q: ", "text": "t: "}, "default_prompt_name": "text", "truncate_dim": 25},
    )
    requests = [embed(TEXTS[:3], truncate=True, prompt_name=name) for name in (None, "query")]
    model = AutoModel.from_pretrained(folder).requires_grad_(False)
    for prompt, reply in zip(["t: ", "q: "], ranks.on(2, folder, requests).replies, strict=True):
        texts = [prompt + text.lower() for text in TEXTS[:3]]
        for inputs, row in zip(tokenised(folder, texts, truncation=True, max_length=40), rows(reply), strict=True):
            x = model(**inputs).last_hidden_state[0]
            places = torch.arange(1.0, len(x) + 1)
            pooled = torch.cat([x[0], x.amax(0), x.mean(0), places @ x / places.sum(), x[-1]])
            assert_near(row, functional.normalize(torch.tanh(weight @ pooled + bias), dim=0)[:25], 1e-4)


@pytest.mark.parametrize(
    ("modules", "files", "cause"),
    [
        ([MEAN, ("LSTM", {})], {}, "a LSTM module"),
        ([("Pooling", {"embedding_dimension": 60, "pooling_mode": "median"})], {}, "pooling_mode = 'median'"),
        ([MEAN], {"inputs": {"query_length": 32}}, "query_length"),
        ([MEAN], {"model": {"model_type": "SparseEncoder"}}, "SparseEncoder"),
    ],
)
def test_what_the_files_ask_for_and_tprank_lacks_is_refused(ranks, tmp_path, modules, files, cause):
    write_modules(make_encoder(tmp_path, kind=AutoModel), *modules, **files)
    with pytest.raises(StartupError, match=cause):
        ranks.on(1, tmp_path)


SENTENCES = ["I loved every minute of it.", "A dull, lifeless film — 雲 🌤.", "It went on and on. " * 60]


def test_minilm_pools_normalises_and_cuts_as_its_files_say(ranks):
    folder = fetch("sentence-transformers/all-MiniLM-L6-v2")
    (reply,) = ranks.alike(folder, [embed(SENTENCES, truncate=True)]).replies
    assert_near(
        rows(reply), functional.normalize(mean_states(folder, SENTENCES, truncation=True, max_length=256)), 1e-5
    )


def test_modernbert_matches_transformers_past_its_window(ranks):
    folder = fetch("answerdotai/ModernBERT-base")
    (reply,) = ranks.on(2, folder, [embed(SENTENCES)], max_context=512).replies
    assert_near(rows(reply), mean_states(folder, SENTENCES), 2e-4)


def test_distilbert_tells_praise_from_blame(ranks):
    folder = fetch("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    (reply,) = ranks.alike(folder, [classify(SENTENCES[:2])]).replies
    assert_near(rows(reply), logits(folder, SENTENCES[:2]).softmax(1), 1e-5)
    assert [reply["labels"][best] for best in rows(reply).argmax(1)] == ["POSITIVE", "NEGATIVE"]


def test_a_cross_encoder_ranks_pairs(ranks):
    folder = fetch("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [["How many people live in Berlin?", text] for text in ("Berlin has 3.5 million people.", *SENTENCES)]
    raw, scores = ranks.alike(folder, [classify(pairs, logits=True), classify(pairs)]).replies
    assert_near(rows(raw), logits(folder, pairs), 1e-4)
    assert rows(scores)[0] > 0.9 > 0.1 > rows(scores)[1:].max()
