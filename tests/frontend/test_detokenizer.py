import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from tests.support import SMOLLM
from tests.tiny import make_tokenizer
from tprank.frontend.detokenizer import Detokenizer
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.weights.hub import fetch


def sentencepiece(metaspace):
    """The two layouts in which Llama's and Mistral's SentencePiece models are published, with byte fallback."""
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁", "▁"), ("▁a", "b")]
    pieces = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "é", *map("".join, merges)]
    hf_tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True))
    hf_tokenizer.add_special_tokens(["<unk>", "<s>"])
    hf_tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    if metaspace:
        hf_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        hf_tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace(prepend_scheme="first")])
    else:
        hf_tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
        hf_tokenizer.decoder = decoders.Sequence(steps)
    return hf_tokenizer


TOKENIZERS = {
    "byte-level": lambda: make_tokenizer(301).backend_tokenizer,
    "smollm": lambda: AutoTokenizer.from_pretrained(fetch(SMOLLM)).backend_tokenizer,
    "sentencepiece": lambda: sentencepiece(False),
    "metaspace": lambda: sentencepiece(True),
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def pair(request):
    hf_tokenizer = TOKENIZERS[request.param]()
    return hf_tokenizer, ModelTokenizer(
        hf_tokenizer, hf_tokenizer.get_vocab_size() + 3, hf_tokenizer.token_to_id("<s>")
    )


def run(detokenizer, ids):
    """The chunks, and whether a stop string ended them."""
    chunks, stopped = [], False
    for token in ids:
        stopped = detokenizer.push(token)
        chunks.append(detokenizer.take())
        if stopped:
            break
    detokenizer.close()
    return [*chunks, detokenizer.take()], stopped


def draw_ids(data, tokenizer):
    """Random ids, mixed with the tokens of characters that span several."""
    anything = st.integers(0, tokenizer.size - 1) | st.integers(tokenizer.size - 12, tokenizer.size - 1)
    text = st.text("ab é🌤雲\n", max_size=4).map(lambda text: tokenizer.encode(text, special=False))
    return [token for part in data.draw(st.lists(st.lists(anything, max_size=3) | text, max_size=12)) for token in part]


@settings(max_examples=300)
@given(st.data())
def test_chunks_join_to_the_full_decode(pair, data):
    hf_tokenizer, tokenizer = pair
    ids = draw_ids(data, tokenizer)
    assert "".join(run(Detokenizer(tokenizer), ids)[0]) == hf_tokenizer.decode(ids)
    prompt = tokenizer.encode("ab", special=True)
    assert "ab" + "".join(run(Detokenizer(tokenizer, continues=True), ids)[0]) == hf_tokenizer.decode(prompt + ids)
    kept = Detokenizer(tokenizer, kept=frozenset(tokenizer.special.values()))
    assert "".join(run(kept, ids)[0]) == hf_tokenizer.decode(ids, skip_special_tokens=False)


@settings(max_examples=300)
@given(data=st.data(), stops=st.lists(st.text("ab é🌤\n", min_size=1, max_size=3), min_size=1, max_size=3))
def test_text_ends_before_the_first_stop_string(pair, data, stops):
    hf_tokenizer, tokenizer = pair
    ids = draw_ids(data, tokenizer)
    expected = hf_tokenizer.decode(ids)
    for count in range(len(ids) + 1):
        text = hf_tokenizer.decode(ids[:count])
        if starts := [text.index(stop) for stop in stops if stop in text]:
            expected = text[: min(starts)]
            break
    chunks, stopped = run(Detokenizer(tokenizer, tuple(stops)), ids)
    assert "".join(chunks) == expected
    assert stopped == bool(starts)


def test_a_near_miss_is_held_and_then_released(pair):
    _, tokenizer = pair
    chunks, stopped = run(Detokenizer(tokenizer, ("ab ab",)), tokenizer.encode("b ab a", special=False))
    assert ("".join(chunks[:-1]), chunks[-1], stopped) == ("b ", "ab a", False)


def test_an_emoji_arrives_whole(pair):
    _, tokenizer = pair
    chunks, _ = run(Detokenizer(tokenizer), tokenizer.encode("a🌤b", special=False))
    assert "".join(chunks) == "a🌤b"


def test_a_continuation_gets_no_space_of_its_own(pair):
    hf_tokenizer, tokenizer = pair
    for before, text in [("a", "b"), ("a", " b"), ("b a", "ab")]:
        assert (
            hf_tokenizer.decode(tokenizer.encode(before, special=True) + tokenizer.encode_after(before, text))
            == before + text
        )


def test_a_prompt_that_holds_bos_gets_no_second():
    tokenizer = ModelTokenizer(sentencepiece(False), 300, bos_id=1)
    assert tokenizer.encode("<s>a", special=True).count(1) == tokenizer.encode("a", special=True).count(1) == 1


def test_a_run_of_invalid_bytes_costs_linear_work(pair, monkeypatch):
    hf_tokenizer, tokenizer = pair
    ids = tokenizer.encode("a雲🌤", special=False)[-1:] * 2000
    decoded, decode = [], tokenizer.decode
    monkeypatch.setattr(tokenizer, "decode", lambda part: decoded.append(len(part)) or decode(part))
    assert "".join(run(Detokenizer(tokenizer, ("stop",)), ids)[0]) == hf_tokenizer.decode(ids) == "\ufffd" * 2000
    assert sum(decoded) < 20 * len(ids)
