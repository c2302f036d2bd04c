"""Tokenizers that do more than join their pieces: streamed text is what transformers decodes."""

import io
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, BartTokenizer, MarianTokenizer, PreTrainedTokenizerFast

from tests.frontend.test_detokenizer import run
from tests.tiny import make_tokenizer
from tprank.frontend.detokenizer import Detokenizer
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.weights.hub import fetch

ENGLISH = ["I do n't know , they 've gone .", "We 're here ! It 's a ' test ' , is it ?", "the cat sat on the mat"]
GERMAN = ["Ich weiß es nicht , sie sind fort .", "Wir sind hier ! Über die Straße ?", "die Katze saß auf der Matte"]
FRAGMENTS = [" ", " ", "  ", ".", " .", " ,", "?", "'", " '", " ' ", " n", "t", "s", "ve", " r", "e", "a", "ß", "🌤"]

pytestmark = pytest.mark.filterwarnings("ignore:Recommended")


def marian(folder, separate):
    """Two SentencePiece models, with one vocabulary for both or one for each."""
    sides = []
    for name, sentences in (("source", ENGLISH), ("target", GERMAN)):
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences), model_writer=model, vocab_size=48, hard_vocab_limit=False, minloglevel=2
        )
        (folder / f"{name}.spm").write_bytes(model.getvalue())
        pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
        sides.append([pieces.id_to_piece(token) for token in range(3, len(pieces))])
    source, target = sides if separate else [sorted({*sides[0], *sides[1]})] * 2
    for name, side in (("vocab", source), ("target_vocab", target)):
        ids = {piece: token for token, piece in enumerate(["</s>", "<unk>", "<pad>", *side])}
        (folder / f"{name}.json").write_text(json.dumps(ids))
    files = [str(folder / name) for name in ("source.spm", "target.spm", "vocab.json", "target_vocab.json")]
    hf_tokenizer = MarianTokenizer(*files, separate_vocabs=separate, clean_up_tokenization_spaces=not separate)
    return hf_tokenizer, 3 + len(target)


def bart(_):
    model = json.loads(make_tokenizer(400).backend_tokenizer.to_str())["model"]
    hf_tokenizer = BartTokenizer(model["vocab"], list(map(tuple, model["merges"])), clean_up_tokenization_spaces=True)
    return hf_tokenizer, len(hf_tokenizer)


def word_ends(_):
    """As in the first GPT, a word's last piece stands for the space, unless it ends the text."""
    hf_tokenizer = Tokenizer(models.BPE())
    hf_tokenizer.pre_tokenizer, hf_tokenizer.decoder = pre_tokenizers.Whitespace(), decoders.BPEDecoder()
    hf_tokenizer.train_from_iterator(ENGLISH, trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=hf_tokenizer), hf_tokenizer.get_vocab_size()


TOKENIZERS = {
    "t5": lambda _: (AutoTokenizer.from_pretrained(fetch("google-t5/t5-small", weights=False)), 32100),
    "bart": bart,
    "marian": lambda folder: marian(folder, False),
    "marian-separate": lambda folder: marian(folder, True),
    "word-ends": word_ends,
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def pair(request, tmp_path_factory):
    hf_tokenizer, size = TOKENIZERS[request.param](tmp_path_factory.mktemp("tokenizer"))
    tokenizer = ModelTokenizer.of(hf_tokenizer, size)
    assert tokenizer.piecewise == (request.param != "word-ends")
    return hf_tokenizer, tokenizer


def answers(tokenizer):
    """Random tokens, among those that transformers' tidying looks for."""
    texts = {token: tokenizer.decode_continuation([token]) for token in range(tokenizer.size)}
    tricky = [token for token, text in texts.items() if text in FRAGMENTS] + sorted(tokenizer.open_ids)
    rng = random.Random(0)
    for _ in range(400):
        yield [rng.choice(tricky if rng.random() < 0.8 else range(tokenizer.size)) for _ in range(rng.randrange(12))]


def test_chunks_join_to_what_transformers_decodes(pair):
    hf_tokenizer, tokenizer = pair
    for ids in answers(tokenizer):
        expected = hf_tokenizer.decode(ids, skip_special_tokens=True)
        assert "".join(run(Detokenizer(tokenizer), ids)[0]) == tokenizer.decode_long(ids) == expected


def test_kept_special_tokens_are_decoded_as_in_transformers(pair):
    hf_tokenizer, tokenizer = pair
    special, rng = frozenset(tokenizer.special.values()), random.Random(0)
    for ids in answers(tokenizer):
        ids = [rng.choice(sorted(special)) if special and rng.random() < 0.3 else token for token in ids]
        chunks, _ = run(Detokenizer(tokenizer, kept=special), ids)
        assert "".join(chunks) == tokenizer.decode_long(ids, skip_special_tokens=False) == hf_tokenizer.decode(ids)


def test_stop_strings_are_found_in_the_text_as_transformers_decodes_it(pair):
    hf_tokenizer, tokenizer = pair
    for ids in answers(tokenizer):
        texts = [hf_tokenizer.decode(ids[:count], skip_special_tokens=True) for count in range(len(ids) + 1)]
        expected = next((text.partition("t.")[0] for text in texts if "t." in text), texts[-1])
        assert "".join(run(Detokenizer(tokenizer, ("t.",)), ids)[0]) == expected


def test_text_is_released_as_it_comes(pair):
    _, tokenizer = pair
    chunks, _ = run(Detokenizer(tokenizer), tokenizer.encode_target("die Katze die Matte"))
    assert chunks[-1] == ("" if tokenizer.piecewise else "".join(chunks))


def test_sources_and_targets_are_encoded_as_in_transformers_also_at_once(pair):
    hf_tokenizer, tokenizer = pair
    texts = (ENGLISH + GERMAN) * 20
    with ThreadPoolExecutor(2) as threads:
        targets = threads.submit(lambda: [tokenizer.encode_target(text) for text in texts])
        sources = threads.submit(lambda: [tokenizer.encode(text, special=True) for text in texts])
    assert targets.result() == hf_tokenizer(text_target=texts)["input_ids"]
    assert sources.result() == hf_tokenizer(texts)["input_ids"]


@pytest.mark.parametrize(
    ("control", "config", "words"),
    [
        ("<SPECIAL_20>", {}, ["i", "Phone"]),
        ("<SPECIAL_20>", {"fix_mistral_regex": False}, ["iPhone"]),
        ("<other>", {}, ["iPhone"]),
    ],
)
def test_only_mistrals_own_tokenizer_gets_the_fix_of_its_pattern(tmp_path, control, config, words):
    """Mistral's splits a word where its case changes. transformers looks only at vocabularies of over 100,000."""
    pieces = ["i", "Phone", "iPhone", control, *map(str, range(100_000))]
    core = Tokenizer(models.WordLevel({piece: token for token, piece in enumerate(pieces)}, control))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit()])
    core.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"} | config))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral", "transformers_version": "4.50.0"}))
    assert load_tokenizer(tmp_path).tokenize("iPhone") == words
