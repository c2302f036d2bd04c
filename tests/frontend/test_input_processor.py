"""How a request and the model's generation config become a task."""

import json
import math
import shutil

import pytest
from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from tprank.batch import Capacity
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.input_processor import InputProcessor
from tprank.frontend.tokenizer_loading import load_tokenizer
from tprank.protocol import requests

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def load(tiny_model, tmp_path):
    def load(blocks=100, template=None, **config):
        folder = shutil.copytree(tiny_model, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(config))
        if template:
            (tmp_path / "template").write_text(template)
        return InputProcessor.load(
            folder, Capacity(301, 512, blocks, 256, 128), load_tokenizer(folder), template and tmp_path / "template"
        )

    return load


def task(processor, **fields):
    source = {} if "messages" in fields else {"prompt": [5] * 10}
    return processor.generation("client", requests.parse({"op": "generate"} | source | fields)).task


@pytest.mark.parametrize(
    ("config", "given", "expected"),
    [
        ({}, {}, {"temperature": 0, "top_k": 0, "top_p": 1, "max_tokens": 256, "stop_ids": {1}}),
        ({"temperature": 0.6}, {}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.6, "top_k": 20}, {}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": True, "top_k": 20}, {"top_k": 0}, {"temperature": 1, "top_k": 0}),
        ({"do_sample": True}, {"temperature": 0}, {"temperature": 0}),
        ({"do_sample": True}, {"do_sample": False}, {"temperature": 0}),
        ({"do_sample": True}, {"num_beams": 3}, {"temperature": 0, "num_beams": 3}),
        ({"do_sample": False}, {"temperature": 0.5}, {"temperature": 0.5}),
        ({"temperature": 0.6}, {"top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({}, {"min_p": 0.1}, {"temperature": 1}),
        ({"num_beams": 4, "length_penalty": 2.0}, {}, {"num_beams": 4, "length_penalty": 2}),
        ({"num_beams": 4}, {"stream": True}, {"num_beams": 1}),
        ({"repetition_penalty": 1.1}, {}, {"repetition_penalty": 1.1}),
        ({"max_new_tokens": 2048}, {}, {"max_tokens": 502}),
        ({"max_length": 30, "min_length": 14}, {}, {"max_tokens": 20, "min_tokens": 4}),
        ({"max_new_tokens": 9}, {"max_new_tokens": 40}, {"max_tokens": 40}),
        ({"eos_token_id": [1, 7]}, {"stop_token_ids": [9]}, {"stop_ids": {1, 7, 9}}),
        ({"eos_token_id": [1, 7]}, {"stop_token_ids": [9], "ignore_eos": True}, {"stop_ids": {9}}),
        ({"suppress_tokens": [4]}, {"logit_bias": {"5": 1}}, {"logit_bias": {4: -math.inf, 5: 1}}),
    ],
)
def test_the_request_wins_then_the_model_then_neutral_values(load, config, given, expected):
    params = task(load(**config), **given).params
    assert {name: getattr(params, name) for name in expected} == expected


def test_a_setting_that_is_not_computed_is_refused_by_name(load):
    with pytest.raises(StartupError, match="typical_p"):
        load(typical_p=0.5)
    with pytest.raises(StartupError, match="do_sample and num_beams"):
        load(do_sample=True, num_beams=3)


def test_a_chat_gets_the_rest_of_the_context_cut_to_the_cache(load):
    for blocks, room in [(100, 512), (4, 64)]:
        chat = task(load(blocks), messages=HELLO)
        assert chat.prompt_length + chat.params.max_tokens == room
    assert chat.sequences[0].tokens.count(0) == 1  # the template's BOS


@pytest.mark.parametrize(
    ("blocks", "given", "words"),
    [
        (100, {"prompt": [5] * 512}, "prompt: 512 tokens .* context of 512"),
        (100, {"max_tokens": 503}, "max_tokens: 10 tokens of input and 503 new .* context of 512"),
        (4, {"max_tokens": 55}, "10 tokens of input and 55 new .* KV cache of 64"),
        (4, {"max_tokens": 7, "num_beams": 4}, "4 beams .* KV cache of 64"),
        (100, {"prompt": "a" * 10**6}, "1,000,000 characters.* 512 tokens"),
        (100, {"max_tokens": 600, "truncate": True}, "600 new"),
    ],
)
def test_what_can_never_fit_is_refused_with_both_numbers(load, blocks, given, words):
    with pytest.raises(InvalidRequest, match=words):
        task(load(blocks), **given)


def test_truncation_keeps_bos_and_the_end(load):
    prompt = [0, *range(2, 301), *range(2, 301)]
    assert task(load(), prompt=prompt, max_tokens=12, truncate=True).sequences[0].tokens == [0, *prompt[-499:]]
    assert task(load(), prompt="a" * 10**6, truncate=True).prompt_length == 256
    assert task(load(), truncate=True).prompt_length == 10


def test_tools_parts_and_variables_reach_the_template(load):
    processor = load(
        template="{{ tools[0].name }} {{ mood }} {{ messages[0].content }} "
        "{{ messages[1].tool_calls[0].function.arguments.x }}"
    )
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "{{ 1 + 1 }}"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": '{"x": 7}'}}]},
    ]
    options = {"tools": [{"name": "f"}], "tool_choice": "required", "chat_template_kwargs": {"mood": "calm"}}
    chat = task(processor, messages=messages, **options)
    assert processor.tokenizer.decode(chat.sequences[0].tokens) == "f calm {{ 1 + 1 }} 7"


def test_a_template_that_raises_refuses_the_request(load):
    with pytest.raises(InvalidRequest, match="roles must alternate"):
        task(load(template="{{ raise_exception('roles must alternate') if messages }}"), messages=HELLO)


def test_a_folder_without_a_tokenizer_is_refused(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(StartupError, match="tokenizer"):
        InputProcessor.load(tmp_path, Capacity(301, 512, 100, 256, 128), load_tokenizer(tmp_path))


def test_a_stop_string_that_names_a_special_token_stops_at_it(load):
    assert task(load(), stop=["<s>", "x"], ignore_eos=True).params.stop_ids == {0}


def test_only_a_sample_needs_its_seed_to_resume(load):
    assert task(load(), resume=[[7]]).sequences[0].tokens[-1] == 7
    with pytest.raises(InvalidRequest, match=r"^seed"):
        task(load(), resume=[[7]], temperature=1)


def test_a_choice_is_not_resumed_beyond_its_end(load):
    processor = load()
    ids = [processor.tokenizer.encode(letter, special=False)[0] for letter in "abc"]
    for ending in ({"max_tokens": 2}, {"stop_token_ids": ids[1:2]}, {"stop": "ab"}):
        assert not task(processor, resume=[ids[:2]], **ending).sequences
        with pytest.raises(InvalidRequest, match=r"^resume: choice 0 ended after 2"):
            task(processor, resume=[ids], **ending)


def test_truncating_long_text_keeps_the_tokens_of_the_whole(load):
    processor, text = load(), "".join(f"word{number} and " for number in range(5000))
    assert (
        task(processor, prompt=text, max_tokens=1, truncate=True).sequences[0].tokens
        == processor.tokenizer.encode(text, special=True)[-511:]
    )


@pytest.mark.parametrize("truncate", [False, True])
def test_a_text_far_beyond_the_context_is_tokenised_only_as_far_as_the_context(tiny_model, monkeypatch, truncate):
    processor, text = (
        InputProcessor.load(tiny_model, Capacity(301, 100_000, 10_000, 256, 128), load_tokenizer(tiny_model)),
        "12345 " * 66_000,
    )
    read, encode = [], processor.tokenizer.backend.encode
    monkeypatch.setattr(
        processor.tokenizer.backend, "encode", lambda part, **how: read.append(part) or encode(part, **how)
    )
    if truncate:
        tokens = task(processor, prompt=text, max_tokens=1, truncate=True).sequences[0].tokens
        assert tokens == encode(text, special=True, target=False)[-99_999:]
    else:
        with pytest.raises(InvalidRequest, match=r"396,000 characters don't fit the context of 100,000 tokens"):
            task(processor, prompt=text)
    assert max(map(len, read)) <= (2**17 if truncate else 2**15)
    assert sum(map(len, read)) <= (2**18 if truncate else 2**17)


def test_a_text_of_several_windows_that_just_fits_is_taken_whole(tiny_model):
    processor, text = (
        InputProcessor.load(tiny_model, Capacity(301, 70_001, 10_000, 256, 128), load_tokenizer(tiny_model)),
        "1" + " a" * 69_999,
    )
    assert task(processor, prompt=text, max_tokens=1).prompt_length == 70_000


def test_text_that_makes_the_tokenizer_panic_is_refused(load):
    processor = load()
    hf_tokenizer = processor.tokenizer.backend._hf_tokenizer
    hf_tokenizer.pre_tokenizer = Split(Regex(r"(a|aa)+$"), "isolated")  # backtracks until it gives up
    with pytest.raises(InvalidRequest, match=r"^prompt: the model's tokenizer"):
        task(processor, prompt="a" * 60 + "b")
