"""How texts fall into words and windows, and labelled words into entities."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tprank.frontend.entities import windows_of, words_of
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.models.pooling.tagger import read_tags, spans
from tprank.weights.hub import fetch

FAMILY = "\N{WOMAN}\N{ZERO WIDTH JOINER}\N{GIRL}"
WORDS = {
    "Ada,  of\nLondon. ": "Ada , of London .",
    "Jose\u0301 Mu\u0308ller (Zo\u00eb's \u00c9cole)": "Jose\u0301 Mu\u0308ller ( Zo\u00eb ' s \u00c9cole )",
    f"\U0001f600 Paris {FAMILY} B2B": f"\U0001f600 Paris {FAMILY} B2B",
    "to 北京 दिल्ली": "to 北 京 दिल्ली",
    "[SEP] </s>": "[ SEP ] < / s >",
    " \t": "",
}


@pytest.mark.parametrize(
    "model", ["sentence-transformers/all-MiniLM-L6-v2", "answerdotai/ModernBERT-base", "google-t5/t5-small"]
)
def test_words_are_whole_under_wordpiece_byte_level_bpe_and_sentencepiece(model):
    tokenizer = ModelTokenizer.of(load_tokenizer(fetch(model, weights=False)), 2**16)
    locate = tokenizer.backend.locator(tokenizer.escapes)
    for text, expected in WORDS.items():
        tokens = locate(text)
        words = words_of(text, tokens, is_wordpiece=tokenizer.backend.is_wordpiece)
        edges = {0, *(len("".join(expected.split()[:count])) for count in range(len(expected.split()) + 1))}
        found = [text[start:end] for _, start, end in words]
        # A token may join two words, as "'s" does, but nothing may divide one.
        assert "".join(found) == "".join(text.split())
        assert {len("".join(found[:count])) for count in range(len(found))} <= edges
        if tokenizer.backend.is_wordpiece or text.startswith(("Ada", "\U0001f600")):
            assert found == expected.split()
        assert not {tokenizer.special.get("[SEP]"), tokenizer.special.get("</s>")} & set(tokens.ids)


@given(st.integers(1, 400), st.integers(1, 70), st.sets(st.integers(0, 400)))
def test_windows_fit_overlap_and_cover_the_text(length, size, firsts):
    windows = list(windows_of(length, size, sorted(firsts)))
    assert (windows[0].start, windows[-1].stop) == (0, length)
    assert max(map(len, windows)) <= size
    for earlier, later in pairwise(windows):
        assert earlier.start < later.start <= earlier.stop - size // 2
        assert earlier.stop < later.stop


def test_windows_begin_and_end_at_words():
    assert list(windows_of(60, 32, list(range(0, 60, 5)))) == [range(30), range(10, 40), range(20, 50), range(30, 60)]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ("B-PER I-PER B-PER O I-LOC I-PER", [("PER", 0, 2), ("PER", 2, 3), ("LOC", 4, 5), ("PER", 5, 6)]),
        ("S-PER B-PER I-PER E-PER I-PER S-PER", [("PER", 0, 1), ("PER", 1, 4), ("PER", 4, 5), ("PER", 5, 6)]),
        ("B-ORG L-ORG U-ORG U-ORG O", [("ORG", 0, 2), ("ORG", 2, 3), ("ORG", 3, 4)]),
        ("PER PER O E-MAIL E-MAIL B_CELL", [("PER", 0, 2), ("E-MAIL", 3, 5), ("B_CELL", 5, 6)]),
        ("B_first-name I_first-name B_first-name", [("first-name", 0, 2), ("first-name", 2, 3)]),
    ],
)
def test_each_scheme_of_labels_gives_its_entities(labels, expected):
    known = list(dict.fromkeys(labels.split()))
    tags = dict(zip(known, read_tags(known), strict=True))
    found = spans([tags[label] for label in labels.split()])
    assert [(label, words.start, words.stop) for label, words in found] == expected
