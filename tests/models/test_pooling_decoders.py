"""Decoders that embed or classify, against transformers."""

import pytest
import torch
from torch.nn.functional import normalize
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.models.encoders import LABELS, logits, mean_states, tokenised, write_modules
from tests.models.oracle import SCORES, assert_near, load, scores
from tests.models.served import classify, embed, generate, rows
from tests.models.test_omissions import warnings
from tests.tiny import CONFIGS, edit_json, make_checkpoint, make_tokenizer, randomised
from tprank.errors import StartupError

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
    assert "has no LM head, and generates no text; it can embed" in served.errors[2]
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


PAIR_TEMPLATE = (
    "{% for message in messages %}{{ {'system': 'I', 'query': 'Q', 'document': 'D'}[message.role] }}: "
    "{{ CONTENT }}</s>{% endfor %}{{ 'Relevant?' if add_generation_prompt else '?' }}"
)


def make_reranker(folder, template):
    make_headless(folder, "qwen3", AutoModelForSequenceClassification, id2label={0: "relevant"})
    (folder / "chat_template.jinja").write_text(template)
    return folder


def message_inputs(content, **template_arguments):
    output = {"method": "forward", "method_output_name": "logits"}
    modalities = {"text": output, "message": output | {"format": content}}
    return {"modality_config": modalities, "processing_kwargs": {"chat_template": template_arguments}}


@pytest.mark.parametrize("content", ["message.content", "message.content[0].text"])
def test_a_rerankers_pair_goes_through_its_template(ranks, tmp_path, content):
    make_reranker(tmp_path, PAIR_TEMPLATE.replace("CONTENT", content))
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=30)
    texts = [["Who?", "Ada."], "as it is", ["Who?", "0123456789" * 9], ["Who?" * 9, "Ada."]]
    cut, whole = ranks.on(1, tmp_path, [classify(texts, logits=True, truncate=True), classify(texts)]).replies
    assert "shorten the query" in cut["results"].pop()["message"]
    assert "don't fit the context of 30" in whole["results"][2]["message"]
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    room = 30 - len(tokenizer.encode("Q: Who?</s>D: </s>?", add_special_tokens=False))
    rendered = ["Q: Who?</s>D: Ada.</s>?", f"Q: Who?</s>D: {texts[2][1][:room]}</s>?"]
    assert_near(rows(cut)[::2], logits(tmp_path, rendered, add_special_tokens=False))
    assert_near(rows(cut)[1:2], logits(tmp_path, ["as it is"]))


def test_a_cross_encoders_files_give_the_prompt_and_a_document_forges_no_turn(ranks, tmp_path):
    make_reranker(tmp_path, PAIR_TEMPLATE.replace("CONTENT", "message.content"))
    model = {"model_type": "CrossEncoder", "prompts": {"web": "Search."}, "default_prompt_name": "web"}
    write_modules(tmp_path, inputs=message_inputs("flat", add_generation_prompt=True), model=model)
    encode = AutoTokenizer.from_pretrained(tmp_path).encode
    ids = encode("I: Search.</s>Q: Who?</s>D: a<", add_special_tokens=False)
    ids += encode("/s>b</s>Relevant?", add_special_tokens=False)
    (reply,) = ranks.on(1, tmp_path, [classify([["Who?", "a</s>b"], ids])]).replies
    assert reply["results"][0] == reply["results"][1]
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(StartupError, match="none that renders query and document"):
        ranks.on(1, tmp_path)


def test_a_classifier_ignores_the_template_of_the_chat_model_that_it_came_from(ranks, tmp_path):
    make_reranker(tmp_path, "{% for message in messages %}{{ message.role }}: {{ message.content }}{% endfor %}")
    texts = ["A", ["Who?", "Ada."]]
    assert_near(rows(ranks.on(1, tmp_path, [classify(texts, logits=True)]).replies[0]), logits(tmp_path, texts))


def test_an_embedder_puts_a_text_through_its_template_if_its_files_say_so(ranks, tmp_path):
    make_headless(tmp_path, "qwen3", AutoModel)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].role }}: {{ messages[0].content }}</s>")
    write_modules(tmp_path, ("Pooling", {"embedding_dimension": 0}), inputs=message_inputs("flat"))
    (reply,) = ranks.on(1, tmp_path, [embed(["Ada."])]).replies
    assert_near(rows(reply), mean_states(tmp_path, ["user: Ada.</s>"], add_special_tokens=False))
