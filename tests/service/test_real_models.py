"""Real models on two ranks, through the client, against transformers in float32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tprank
from tests.models.oracle import assert_near, generated
from tests.support import GPT2, SMOLLM
from tprank.weights.hub import fetch

PROMPTS = ["The capital of France is", "def add(a, b):\n    return", "Über den Wolken 🌤, the pilots said"]


class Reference:
    def __init__(self, name):
        self.model = AutoModelForCausalLM.from_pretrained(fetch(name), dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(fetch(name))

    @torch.no_grad()
    def logprobs(self, ids):
        return self.model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)

    def generate(self, ids, **options):
        inputs = torch.tensor([ids])
        return generated(self.model, len(ids), input_ids=inputs, attention_mask=torch.ones_like(inputs), **options)


@pytest.fixture(scope="module")
def smollm_pair(smollm):
    return smollm, Reference(SMOLLM)


@pytest.fixture(scope="module", params=[SMOLLM, GPT2])
def pair(request):
    if request.param == SMOLLM:
        yield request.getfixturevalue("smollm_pair")
    else:
        with tprank.serve(GPT2, ranks=2, weights="float32", quiet=True) as server:
            yield server.client(), Reference(GPT2)


@pytest.mark.parametrize("prompt", PROMPTS)
def test_greedy_text_and_log_probabilities(pair, prompt):
    client, reference = pair
    ids = reference.tokenizer.encode(prompt)
    answer = client.generate(prompt, max_tokens=16, logprobs=3)
    assert [answer.token_ids] == reference.generate(ids, max_new_tokens=16)
    assert prompt + answer.text == reference.tokenizer.decode(ids + answer.token_ids, skip_special_tokens=True)

    rows = reference.logprobs(ids + answer.token_ids)
    expected = rows.gather(1, torch.tensor(ids + answer.token_ids)[1:, None])[:, 0].tolist()
    assert client.score(prompt).logprobs + answer.logprobs == pytest.approx(expected, abs=1e-3)
    assert client.score(prompt, answer.token_ids).logprobs == answer.logprobs
    # Nearly equal alternatives may come in either order, so each must have its own value and that of its rank.
    for row, alternatives in zip(rows[len(ids) - 1 :], answer.top_logprobs, strict=True):
        tokens, values = map(list, zip(*alternatives, strict=True))
        assert len(set(tokens)) == 3
        assert values == sorted(values, reverse=True)
        assert_near(values, row[tokens])
        assert_near(values, row.topk(3).values)


def test_a_prompt_of_several_chunks(pair):
    client, reference = pair
    ids = reference.tokenizer.encode(" ".join(f"Fact {number} is {number**2}." for number in range(70)))
    assert len(ids) > client.info()["max_batch_tokens"]
    expected = reference.logprobs(ids).gather(1, torch.tensor(ids)[1:, None])[:, 0].tolist()
    assert client.score(ids).logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 1, "repetition_penalty": 1.4, "no_repeat_ngram_size": 2},
        {"num_beams": 2},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 3, "length_penalty": -1.0, "min_new_tokens": 4},
        {"num_beams": 4, "repetition_penalty": 1.3, "early_stopping": "never"},
        {"num_beams": 5, "no_repeat_ngram_size": 2, "length_penalty": 0.5},
    ],
    ids=str,
)
def test_beam_search_gives_the_tokens_of_transformers(pair, options):
    client, reference = pair
    ids = reference.tokenizer.encode("My neighbour told me that")
    # A full stop ends a beam too, so that beams finish at different lengths and the stopping rules matter.
    (full_stop,) = reference.tokenizer.encode(".")
    ends = [reference.model.generation_config.eos_token_id, full_stop]
    n = options["num_beams"]
    expected = reference.generate(ids, max_new_tokens=16, num_return_sequences=n, eos_token_id=ends, **options)
    answer = client.generate(ids, max_tokens=16, n=n, stop_token_ids=[full_stop], **options)
    assert [choice.token_ids for choice in answer.choices] == expected


def test_chat_uses_the_models_template_and_stops_at_its_eos(smollm_pair):
    smollm, reference = smollm_pair
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is the capital of France?"},
    ]
    ids = reference.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    answer = smollm.chat(messages)
    assert [answer.token_ids] == reference.generate(ids, max_new_tokens=50)
    assert (answer.prompt_tokens, answer.finish_reason) == (len(ids), "stop")
    assert answer.text == reference.tokenizer.decode(answer.token_ids, skip_special_tokens=True)
    assert "Paris" in answer.text


def test_a_lora_adapter_is_served_from_its_own_folder_with_its_own_template(tmp_path):
    from tests.models.test_lora import train

    model, tokenizer = (
        train(SMOLLM, tmp_path, target_modules=["q_proj", "v_proj"]),
        AutoTokenizer.from_pretrained(SMOLLM),
    )
    tokenizer.chat_template = "Q: {{ messages[0].content }} A:"
    tokenizer.save_pretrained(tmp_path)
    ids = torch.tensor([tokenizer.encode("Q: Why? A:")])
    with tprank.serve(tmp_path, ranks=2, weights="float32", quiet=True) as server, server.client() as client:
        answer = client.chat([{"role": "user", "content": "Why?"}], max_tokens=8, temperature=0, logprobs=0)
        assert client.info()["lora"] == str(tmp_path)
    with torch.no_grad():
        rows = model(torch.cat([ids, torch.tensor([answer.token_ids])], 1)).logits[0, ids.shape[1] - 1 : -1]
    assert answer.token_ids == rows.argmax(-1).tolist()
    assert_near(answer.logprobs, rows.log_softmax(-1).amax(-1))
