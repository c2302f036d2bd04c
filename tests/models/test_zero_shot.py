"""Zero-shot classification with NLI models, and BART's classifiers, against transformers."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from tests.models.encoders import NLI, logits, make_encoder, make_nli
from tests.models.oracle import WITHOUT_ROUNDING, assert_near
from tests.models.served import classify, embed, rows
from tests.models.test_pooling_decoders import make_headless
from tests.rotation import WHOLE_PRODUCT
from tests.tiny import edit_json, make_checkpoint
from tprank.verify.reference import reference_model
from tprank.weights.hub import fetch

TEXT = "Zoë's café in São Paulo 😀 sells {cakes} and {}."
LABELS = ["food", "voyages à l'étranger ✈️", "{0} and {}"]


def choose(text, labels=LABELS, **params):
    return {"op": "choose", "prompt": text, "labels": labels, **params}


def assert_as_pipeline(folder, requests, replies):
    classifier = pipeline("zero-shot-classification", str(folder))
    for request, reply in zip(requests, replies, strict=True):
        options = {"hypothesis_template": request.get("hypothesis"), "multi_label": request.get("multi_label")}
        expected = classifier(request["prompt"], request["labels"], **{key: it for key, it in options.items() if it})
        assert list(reply["scores"]) == request["labels"]
        by_label = dict(zip(expected["labels"], expected["scores"], strict=True))
        assert reply["scores"] == pytest.approx(by_label, abs=2e-5)


REQUESTS = [choose(TEXT), choose(TEXT, hypothesis="C'est {} !", multi_label=True), choose("Hi", ["one"])]


@pytest.mark.parametrize(
    ("family", "labels"),
    [("bart", NLI), ("bert", {0: "entailment", 1: "not_entailment"}), ("roberta", NLI), ("modernbert", NLI)],
)
def test_scores_are_the_pipelines_on_any_ranks_in_any_batch_and_when_cached(ranks, tmp_path, family, labels):
    folder = make_nli(tmp_path, family, labels)
    served = ranks.alike(folder, REQUESTS, REQUESTS[:1])
    assert served.info["serves"] == [*["embed"] * (family != "bart"), "classify", "choose"]
    assert served.replies[3]["scores"] == served.replies[0]["scores"]
    assert_as_pipeline(folder, REQUESTS, served.replies[:3])


def test_a_decoder_with_an_nli_head_and_bart_on_torch_give_the_pipelines_scores(ranks, tmp_path):
    labels = {"id2label": NLI, "label2id": {label: index for index, label in NLI.items()}}
    make_headless(decoder := tmp_path / "decoder", "qwen3", AutoModelForSequenceClassification, **labels)
    for folder, options in [(decoder, {}), (make_nli(tmp_path / "bart", "bart"), WITHOUT_ROUNDING[1])]:
        assert_as_pipeline(folder, REQUESTS, ranks.on(2, folder, REQUESTS, **options).replies)


@pytest.mark.parametrize("family", ["bart", "bert"])
def test_only_the_premise_is_truncated_and_only_if_asked(ranks, tmp_path, family):
    folder = make_nli(tmp_path, family)
    edit_json(folder / "tokenizer_config.json", model_max_length=64)
    requests = [choose("a,b.c;" * 30, ["x", "y" * 35], truncate=cuts) for cuts in (True, False)]
    served = ranks.on(2, folder, [*requests, choose("a", ["y" * 70], truncate=True)], kv_cache_tokens=128)
    assert_as_pipeline(folder, requests[:1], served.replies[:1])
    assert "pass truncate" in served.errors[1]
    assert "leaves no room" in served.errors[2]


@torch.no_grad()
def test_special_tokens_names_and_other_braces_stay_text(ranks, tmp_path):
    folder, text, labels = make_nli(tmp_path, "bart"), "a </s></s> b <s> <mask>", ["</s>", "c"]
    (reply,) = ranks.on(1, folder, [choose(text, labels, hypothesis="{x} {} {{")]).replies
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    pairs = [tokenizer(text, f"{{x}} {label} {{{{", return_tensors="pt") for label in labels]
    assert [int((pair.input_ids == tokenizer.eos_token_id).sum()) for pair in pairs] == [3, 3]
    expected = torch.stack([model(**pair).logits[0, 2] for pair in pairs]).softmax(0)
    assert list(reply["scores"].values()) == pytest.approx(expected.tolist(), abs=2e-5)


@pytest.mark.parametrize(
    ("weights", "is_tied"), [("float32", False), ("bfloat16", True), ("int8", True), ("int4", True)]
)
def test_bart_classifies_texts_and_pairs_at_their_last_eos(ranks, tmp_path, weights, is_tied):
    folder = make_nli(tmp_path, "bart", tie_word_embeddings=is_tied)
    texts, ids = ["A", "0123456789," * 10, ["Who?", "Nobody."]], [0, 50, 2, 60, 2, 70, 80]
    model = reference_model(folder, weights).requires_grad_(False)
    expected = torch.cat([logits(folder, texts, model), model(torch.tensor([ids])).logits])
    requests = [classify([*texts, ids], logits=True), classify([[0, 50]]), embed(["a"])]
    served = ranks.on(2, folder, requests, weights=weights, max_batch_tokens=48, **WITHOUT_ROUNDING[0])
    assert_near(rows(served.replies[0]), expected, 1e-4)
    assert "which the text lacks" in served.replies[1]["results"][0]["message"]
    assert "can't embed; it can classify and choose" in served.errors[2]


def test_what_an_nli_model_cannot_take_is_refused_with_its_cause(ranks, tmp_path):
    faults = {
        "exactly one {}": choose("a", hypothesis="It is {label}."),
        "'x' is given 2 times": choose("a", ["x", "y", "x"]),
        "the text is empty": choose(""),
        "should be a string": choose([5, 6]),
        "plain text": choose(None, messages=[{"role": "user", "content": "a"}]),
    }
    errors = ranks.on(1, make_nli(tmp_path, "bert"), list(faults.values())).errors
    assert [cause for cause, error in zip(faults, errors, strict=True) if cause not in str(error)] == []


def test_other_models_refuse_zero_shot_classification(ranks, tmp_path):
    served = ranks.on(1, make_encoder(tmp_path / "sentiment"), [choose("a")])
    assert "has the labels 'bad', 'fair', 'good', but to choose it needs an NLI head" in served.errors[0]
    requests = [choose("a", hypothesis="It is {}."), choose("a", multi_label=True)]
    errors = ranks.on(1, make_checkpoint(tmp_path / "llama", "llama"), requests).errors
    assert all("is for an NLI model" in error for error in errors)


if WHOLE_PRODUCT:  # its weights are 1.6 GB

    def test_bart_large_mnli_gives_the_pipelines_scores(ranks):
        folder = fetch("facebook/bart-large-mnli")
        requests = [*REQUESTS, choose("Un jour, je verrai le monde 🌍 à vélo.", ["travel", "cooking", "dancing"])]
        replies = ranks.alike(folder, requests).replies
        assert_as_pipeline(folder, requests, replies)
        assert max(replies[-1]["scores"], key=replies[-1]["scores"].get) == "travel"
