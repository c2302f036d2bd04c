"""Token classifiers against transformers, tiny and real."""

import asyncio
from itertools import groupby

import pytest
import torch
from transformers import AutoModelForTokenClassification, AutoTokenizer, pipeline

import tprank
from tests.models.encoders import FAMILIES, TAGS, make_tagger
from tests.models.served import entities
from tprank.protocol import limits

SPACED = ["A", "The Quick brown fox jumps over 2 lazy dogs in Upper Volta", "x y z 1 2 3 ab cd ef gh ij kl mn op"]


def places_of(groups):
    return [(group["entity_group"], group["start"], group["end"]) for group in groups]


def assert_same(found, expected, tolerance=1e-4):
    """`expected` are as transformers' pipeline gives them."""
    assert [(each["label"], each["start"], each["end"]) for each in found] == places_of(expected)
    assert [each["score"] for each in found] == pytest.approx([each["score"] for each in expected], abs=tolerance)


@torch.no_grad()
def by_first_tokens(tagger, text):
    """The entities of a text of words between spaces, with each word's label where training puts it."""
    inputs, words, start = tagger.tokenizer(text, return_tensors="pt"), [], 0
    scores = tagger.model(**inputs).logits[0].softmax(-1)
    for number, word in enumerate(text.split()):
        score, label = scores[inputs.word_ids().index(number)].max(0)
        end = start + len(word)
        words.append({"entity": TAGS[int(label)], "score": float(score), "word": "a", "start": start, "end": end})
        start = end + 1
    return [group for group in tagger.group_entities(words) if group["entity_group"] != "O"]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_tags_as_transformers_does_on_any_ranks_and_in_any_batch(ranks, tmp_path, family):
    folder, texts = make_tagger(tmp_path, family), SPACED
    served = ranks.alike(folder, [entities(texts)], [entities(texts[1:2])])
    assert (served.info["serves"], served.info["entity_labels"]) == (["embed", "entities"], ["PER", "LOC"])
    together, alone = (reply["results"] for reply in served.replies)
    assert alone == together[1:2] != [[]]
    tagger = pipeline("token-classification", str(folder))
    for text, found in zip(texts, together, strict=True):
        assert_same(found, by_first_tokens(tagger, text))


@pytest.mark.parametrize("weights", ["bfloat16", "int8", "int4"])
def test_narrow_weights_give_the_same_bits_on_any_ranks(ranks, tmp_path, weights):
    (reply,) = ranks.alike(make_tagger(tmp_path), [entities(SPACED)], weights=weights).replies
    assert any(reply["results"])


@torch.no_grad()
def test_in_a_long_text_each_word_has_the_label_of_the_window_in_whose_middle_it_lies(ranks, tmp_path):
    folder, labels = make_tagger(tmp_path, labels=dict(enumerate("WXYZ"))), "WXYZ"
    words = [chr(97 + index * index % 23) for index in range(70)]
    model, tokenizer = AutoModelForTokenClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    best = []
    for start, first, end in [(0, 0, 24), (16, 24, 40), (32, 40, 56), (48, 56, 70)]:  # windows of 32 words
        logits = model(**tokenizer(" ".join(words[start : start + 32]), return_tensors="pt")).logits[0, 1:]
        best += [(labels[row.argmax()], float(row.max())) for row in logits[first - start : end - start].softmax(-1)]
    expected, start = [], 0
    for label, run in groupby(best, lambda word: word[0]):
        scores = [score for _, score in run]
        end = start + 2 * len(scores)
        expected.append({"entity_group": label, "start": start, "end": end - 1, "score": sum(scores) / len(scores)})
        start = end
    (reply,) = ranks.alike(folder, [entities([" ".join(words)])], max_context=34).replies
    assert len(expected) > 5
    assert_same(reply["results"][0], expected)


REAL = [
    "My name is Wolfgang and I live in Berlin.",
    "Zoë Müller-Lüdenscheidt 😀 left São Paulo for Médecins Sans Frontières, said José Ñúñez 👩‍👧 of Nestlé.",
    "🇫🇷🎉 Rene\u0301e and Franc\u0327ois flew from 北京 to New York\nwith the U.N.'s António Guterres.",
    "nothing to see here",
]


@pytest.fixture(scope="module")
def ner():
    with tprank.serve("dslim/bert-base-NER", ranks=2, quiet=True) as server, server.client() as client:
        yield server, client


@pytest.fixture(scope="module")
def reference():
    return pipeline("token-classification", "dslim/bert-base-NER", aggregation_strategy="first")


def test_bert_base_ner_gives_the_pipelines_entities(ner, reference):
    found, expected = ner[1].entities(REAL), reference(REAL)
    assert [(each.label, each.text) for each in found[0]] == [("PER", "Wolfgang"), ("LOC", "Berlin")]
    for text, ours, theirs in zip(REAL, found, expected, strict=True):
        assert_same(list(map(vars, ours)), theirs)
        assert all(each.text == text[each.start : each.end] for each in ours)


def test_a_text_longer_than_the_context_has_the_entities_of_the_pipelines_windows(ner, reference):
    people = ["Angela Merkel", "Zoë Baker", "Barack Obama", "José Silva", "Maria Rossi"]
    places = ["São Paulo", "Berlin", "New York", "Tokyo", "Kenya", "Los Angeles", "Paris"]
    text = "".join(f"In {1950 + year} 😀 {people[year % 5]} flew to {places[year % 7]}. " for year in range(60))
    found, tokens = ner[1].entities(text, return_usage=True)
    assert (tokens > 512, len(found)) == (True, 120)
    expected = reference(text, stride=128)
    assert [(each.label, each.start, each.end) for each in found] == places_of(expected)


def test_a_bad_text_fails_alone_and_an_empty_one_has_no_entities(ner):
    server, client = ner

    async def ask():
        async with tprank.AsyncClient(server.endpoint_file) as other:
            texts = [REAL[0], "", " \n", [101, 102], "a" * (limits.ENTITY_CHARS + 1)]
            return await other.entities(texts, return_exceptions=True)

    good, empty, blank, ids, huge = asyncio.run(ask())
    assert (good, empty, blank) == (client.entities(REAL[0]), [], [])
    assert isinstance(good[0], tprank.Entity)
    assert "should be a string" in str(ids)
    assert "the limit is 1,048,576" in str(huge)
    with pytest.raises(tprank.InvalidRequest, match="it can embed and find entities"):
        client.classify("Ada")
