"""`choose`: each label's probability as the whole answer, against transformers' summed log-probabilities."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM, AutoTokenizer

from tests.models import encoder_decoders, vision
from tests.models.oracle import PROMPTS, assert_near, chosen, load
from tests.pictures import file_of, make_vision_model, noise
from tests.tiny import edit_json, make_checkpoint

LABELS = ["a", "ab", "abc", "b", "ñ", "c d"]


def choose(labels=LABELS, **fields):
    return {"op": "choose", "labels": labels, **fields}


def log_shares(reply):
    assert list(reply["scores"]) == LABELS
    assert sum(reply["scores"].values()) == pytest.approx(1, abs=1e-12)
    return torch.tensor(list(reply["scores"].values()), dtype=torch.float64).log()


@torch.no_grad()
def expected(folder, logits_after, endings=(1,)):
    """`logits_after(ids)` has a row for each of an answer's tokens, and one more."""
    totals = []
    for ids in AutoTokenizer.from_pretrained(folder)(LABELS, add_special_tokens=False)["input_ids"]:
        logits = logits_after(ids)[0, -len(ids) - 1 :]
        totals.append(chosen(logits[:-1], ids).sum() + logits[-1].log_softmax(-1)[list(endings)].logsumexp(0))
    return torch.stack(totals).log_softmax(0)


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text"])
def test_labels_of_any_length_share_one_pass_over_the_prompt(ranks, tmp_path, family):
    edit_json(make_checkpoint(tmp_path, family) / "generation_config.json", eos_token_id=[1, 7])
    model, requests = load(tmp_path), [choose(prompt=PROMPTS[0])]
    served = ranks.alike(tmp_path, requests, max_batch_tokens=40)
    shares = expected(tmp_path, lambda ids: model(torch.tensor([PROMPTS[0] + ids]), use_cache=False).logits, (1, 7))
    assert_near(log_shares(served.replies[0]), shares)
    lengths = map(len, AutoTokenizer.from_pretrained(tmp_path)(LABELS)["input_ids"])
    assert served.stats["tokens_computed"] == len(PROMPTS[0]) + sum(lengths)
    crowded = ranks.on(2, tmp_path, requests * 2, kv_cache_tokens=96, max_batch_tokens=2, stages=2)
    assert [reply["scores"] for reply in crowded.replies] == [served.replies[0]["scores"]] * 2


def test_a_conversation_with_an_image(ranks, tmp_path):
    processor, messages = make_vision_model(tmp_path, "llava"), vision.conversation("Which?", [noise(0)])
    model, text = load(tmp_path, AutoModelForImageTextToText), processor.apply_chat_template(messages)
    inputs = processor(text=text, images=[noise(0)], return_tensors="pt")

    def logits_after(ids):
        return model(
            torch.cat([inputs["input_ids"], torch.tensor([ids])], 1), pixel_values=inputs["pixel_values"]
        ).logits

    (reply,) = ranks.on(2, tmp_path, [choose(messages=messages, images=[file_of(noise(0))])]).replies
    assert_near(log_shares(reply), expected(tmp_path, logits_after))


def test_an_encoder_decoder(ranks, tmp_path):
    model, source = load(encoder_decoders.make(tmp_path, "t5"), AutoModelForSeq2SeqLM), PROMPTS[2]
    start, end = model.generation_config.decoder_start_token_id, model.generation_config.eos_token_id

    def logits_after(ids):
        return model(torch.tensor([source]), decoder_input_ids=torch.tensor([[start, *ids]])).logits

    (reply,) = ranks.on(2, tmp_path, [choose(prompt=source)]).replies
    assert_near(log_shares(reply), expected(tmp_path, logits_after, (end,)))


def test_bad_labels_are_refused(ranks, tmp_path):
    faults = {
        "has the same tokens as 'a'": choose(["a", "b", "a"], prompt="x"),
        "item 1: the value should have at least 1": choose(["a", ""], prompt="x"),
        "don't fit the context": choose(["0" * 20], prompt=[5] * 500),
        "give either a prompt or messages": choose(),
    }
    errors = ranks.on(1, make_checkpoint(tmp_path, "llama"), list(faults.values())).errors
    assert [words for words, error in zip(faults, errors, strict=True) if words not in error] == []
