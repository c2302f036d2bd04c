"""Decoders that embed or classify, against transformers."""

import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.models.encoders import LABELS, logits, mean_states, tokenised, write_modules
from tests.models.oracle import SCORES, assert_near, load, scores
from tests.models.served import classify, embed, generate, rows
from tests.models.test_omissions import warnings
from tests.tiny import CONFIGS, make_checkpoint, make_tokenizer, randomised

TEXTS = ["A", "The quick brown fox.</s>", "0123456789," * 13, "0123456789," * 9 + "and on"]


def make_headless(folder, family, kind, **fields):
    config = AutoConfig.for_model(family, vocab_size=301, **CONFIGS[family] | fields)
    randomised(kind.from_config(config), config.hidden_size).save_pretrained(folder)
    make_tokenizer(301).save_pretrained(folder)
    return folder


def write_pooling(folder, mode, *further):
    write_modules(folder, ("Pooling", {"embedding_dimension": 0, "pooling_mode": mode}), *further)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text"])
def test_one_with_its_head_embeds_by_its_last_token_and_still_writes(ranks, tmp_path, family):
    write_pooling(make_checkpoint(tmp_path, family), "lasttoken", ("Normalize", None))
    model, requests = load(tmp_path), [*SCORES, embed(TEXTS)]
    served = ranks.alike(tmp_path, requests, max_batch_tokens=40)
    assert served.replies == ranks.on(2, tmp_path, requests, stages=2, kv_cache_tokens=160).replies
    assert (served.info["serves"], warnings(tmp_path)) == (["generate", "score", "embed"], [])
    with torch.no_grad():
        last = torch.cat([model.base_model(**text).last_hidden_state[:, -1] for text in tokenised(tmp_path, TEXTS)])
    assert_near(rows(served.replies.pop()), normalize(last), 1e-5)
    assert_near(served.logprobs, scores(model))


def test_one_without_a_head_pools_every_token_however_it_is_chunked_or_preempted(ranks, tmp_path):
    write_pooling(make_headless(tmp_path, "mistral", AutoModel), "mean")
    requests = [embed(TEXTS), embed(TEXTS[::-1]), generate("a")]
    served = ranks.alike(tmp_path, requests, requests, max_batch_tokens=23)
    assert served.replies == ranks.on(3, tmp_path, requests, requests, stages=2, kv_cache_tokens=160).replies
    assert_near(rows(served.replies[0]), mean_states(tmp_path, TEXTS))
    assert_near(rows(ranks.on(2, tmp_path, requests, kernels="torch").replies[0]), mean_states(tmp_path, TEXTS))
    assert "has no LM head, and writes no text; it can embed" in served.errors[2]
    assert (
        "don't fit the context of 64"
        in ranks.on(1, tmp_path, requests, kv_cache_tokens=64).replies[0]["results"][2]["message"]
    )


@pytest.mark.parametrize(("family", "padding"), [("llama", None), ("qwen3", 1), ("gpt2", 1)])
def test_a_classifier_reads_the_last_token_that_is_not_padding(ranks, tmp_path, family, padding):
    make_headless(tmp_path, family, AutoModelForSequenceClassification, id2label=LABELS, pad_token_id=padding)
    texts = [*TEXTS, ["a question", "an answer"]]
    served = ranks.alike(tmp_path, [classify(texts, logits=True)], max_batch_tokens=40)
    assert (served.info["labels"], warnings(tmp_path)) == (list(LABELS.values()), [])
    assert_near(rows(served.replies[0]), logits(tmp_path, texts))


def test_one_whose_modules_are_refused_only_writes_and_says_why(ranks, tmp_path):
    write_pooling(make_checkpoint(tmp_path, "llama"), "median")
    assert ranks.on(1, tmp_path, SCORES).info["serves"] == ["generate", "score"]
    (warning,) = warnings(tmp_path)
    assert "only writes text" in warning
    assert "pooling_mode = 'median'" in warning
