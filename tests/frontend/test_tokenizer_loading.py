"""The disk cache gives a tokenizer only where it is the same as `AutoTokenizer`'s."""

import pytest
from transformers import AutoTokenizer, BertTokenizer, GPT2Tokenizer, TokenizersBackend

from tests.support import SMOLLM
from tests.tiny import make_checkpoint
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.weights.hub import fetch

TEXT = "In 2027, naïve <|im_end|>  cafés cost 12345€.\n"
CHAT = [{"role": "user", "content": TEXT}]


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TPRANK_CACHE_DIR", str(tmp_path / "cache"))


def test_a_cached_tokenizer_is_the_one_that_its_class_built():
    """That class splits digits in another way than this model's tokenizer.json says."""
    folder = fetch(SMOLLM, weights=False)
    expected, first, cached = AutoTokenizer.from_pretrained(folder), load_tokenizer(folder), load_tokenizer(folder)
    assert (type(first), type(cached)) == (GPT2Tokenizer, TokenizersBackend)
    assert cached.backend_tokenizer.to_str() == expected.backend_tokenizer.to_str()
    assert cached(TEXT, TEXT) == expected(TEXT, TEXT)
    assert cached.apply_chat_template(CHAT) == expected.apply_chat_template(CHAT)
    assert cached.name_or_path == expected.name_or_path


@pytest.mark.parametrize(("name", "value"), [("get_vocab", lambda self: {}), ("backend_tokenizer", None)])
def test_a_class_with_behaviour_of_its_own_is_never_replaced(monkeypatch, name, value):
    own = value or property(TokenizersBackend.backend_tokenizer.fget)
    monkeypatch.setattr(GPT2Tokenizer, name, own, raising=False)
    folder = fetch(SMOLLM, weights=False)
    assert [type(load_tokenizer(folder)) for _ in range(2)] == [GPT2Tokenizer] * 2


def test_a_class_whose_state_is_not_saved_is_never_replaced(monkeypatch):
    monkeypatch.setattr(GPT2Tokenizer, "SPECIAL_TOKENS_ATTRIBUTES", ["bos_token", "eos_token"], raising=False)
    folder = fetch(SMOLLM, weights=False)
    assert [type(load_tokenizer(folder)) for _ in range(2)] == [GPT2Tokenizer] * 2


def test_a_cached_tokenizer_keeps_what_its_class_sets():
    folder = fetch("sentence-transformers/all-MiniLM-L6-v2", weights=False)
    first, cached = load_tokenizer(folder), load_tokenizer(folder)
    assert (type(first), type(cached), cached.do_lower_case) == (BertTokenizer, TokenizersBackend, True)
    assert cached.truncation_side == first.truncation_side
    assert cached(TEXT, TEXT) == first(TEXT, TEXT)
    assert "token_type_ids" in cached(TEXT, TEXT)


def test_a_changed_file_or_a_damaged_entry_is_not_served(tmp_path):
    folder = make_checkpoint(tmp_path / "model", "llama")
    load_tokenizer(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    assert load_tokenizer(folder).apply_chat_template(CHAT, tokenize=False) == f"{TEXT}!"
    saved = list(tmp_path.glob("cache/*/*/*"))
    assert any(path.name == "chat_template.jinja" for path in saved)
    for path in saved:
        path.write_text("{")
    assert load_tokenizer(folder).apply_chat_template(CHAT, tokenize=False) == f"{TEXT}!"


def test_an_entry_that_lost_a_file_is_made_again(tmp_path):
    folder = fetch(SMOLLM, weights=False)
    load_tokenizer(folder)
    (config,) = tmp_path.glob("cache/*/*/tokenizer_config.json")
    config.unlink()
    loaded = [load_tokenizer(folder) for _ in range(2)]
    assert [(type(each), each.eos_token) for each in loaded] == [
        (GPT2Tokenizer, "<|im_end|>"),
        (TokenizersBackend, "<|im_end|>"),
    ]


def test_a_cache_that_cannot_be_read_is_passed_over(tmp_path, monkeypatch):
    """A name that is too long fails as another user's folder does, and for root too."""
    monkeypatch.setenv("TPRANK_CACHE_DIR", str(tmp_path / ("x" * 300)))
    assert load_tokenizer(fetch(SMOLLM, weights=False)).eos_token == "<|im_end|>"
