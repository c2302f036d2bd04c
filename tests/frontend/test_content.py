"""Stop strings and a chat's log-probabilities are about the answer, and not about the thinking before it."""

import pytest

from tests.frontend.chat_formats import FAMILIES, chunks_of, processor_of, tokenizer_of, written

TOOLS = [{"type": "function", "function": {"name": "now"}}]
THOUGHT = "Question: a sum.\n\nIt is 7."


@pytest.fixture
def load(tiny_model, tmp_path):
    return lambda name, prefill="": processor_of(tokenizer_of(FAMILIES[name], prefill), tiny_model, tmp_path)


def ids_of(processor, text):
    return [*processor.tokenizer.encode(text, special=False), 1]


@pytest.mark.parametrize("name", ["hermes", "glm", "mistral", "gemma4", "gpt_oss"])
@pytest.mark.parametrize("is_prefilled", [False, True])
def test_stop_strings_end_the_answer_and_not_the_thinking(load, name, is_prefilled):
    family = FAMILIES[name]
    prefill = family.thought.partition("%s")[0] * is_prefilled
    processor = load(name, prefill)
    text = (family.thought % THOUGHT + family.answer % "Séven.\n\nQuestion: next").removeprefix(prefill)
    for stop, content in (("Question:", "Séven.\n\n"), ("\n\n", "Séven."), ("\n", "Séven."), ("S", "")):
        whole = written(processor, text, stop=[stop])
        assert (whole.reasoning, whole.content, whole.finish_reason) == (THOUGHT, content, "stop")
        chunks = list(chunks_of(processor, ids_of(processor, text), stop=[stop]))
        assert "".join(chunk["content"] for chunk in chunks) == content
        for done in range(1, len(chunks), 5):
            assert list(chunks_of(processor, whole.token_ids, done=done, stop=[stop])) == chunks[done:]


def test_stop_strings_apply_at_once_without_thinking_and_may_name_its_end(load):
    processor = load("hermes")
    assert written(processor, "One\n\nTwo", stop=["\n\n"]).content == "One"
    assert written(processor, "\n\nOne", stop=["\n\n"]).content == ""
    answer = written(processor, FAMILIES["hermes"].thought % THOUGHT + "Seven.", stop=["</think>"])
    assert (answer.reasoning, answer.content) == (THOUGHT, "")


def test_beams_are_not_stopped_while_thinking(load):
    processor = load("hermes")
    answer = written(processor, FAMILIES["hermes"].thought % THOUGHT + "Seven.\n\nMore", num_beams=2, stop=["\n\n"])
    assert (answer.reasoning, answer.content) == (THOUGHT, "Seven.")


@pytest.mark.parametrize(
    ("name", "text", "options", "content"),
    [
        ("llama3", "Où 東京?", {}, "Où 東京?"),
        ("llama3", "ab;;c", {"stop": [";;"]}, "ab"),
        ("llama3", "a;b;", {"stop": [";;"]}, "a;b;"),
        ("llama3", "a<s>b", {}, "ab"),
        ("llama3", "a<s>b", {"skip_special_tokens": False}, "a<s>b"),
        ("llama3", '{"a": 1}', {"tools": TOOLS}, '{"a": 1}'),
        ("llama3", FAMILIES["llama3"].calls(("now", {})), {"tools": TOOLS}, ""),
        ("hermes", "<think>\nHm;\n</think>\n\n東 <\nb;c", {"stop": [";"]}, "東 <\nb"),
        ("hermes", "Soon.\n" + FAMILIES["hermes"].calls(("now", {})), {"tools": TOOLS}, "Soon."),
        ("gpt_oss", FAMILIES["gpt_oss"].thought % "Hm" + FAMILIES["gpt_oss"].answer % "42", {"regex": "4[0-9]+"}, "42"),
    ],
)
def test_only_the_contents_tokens_have_logprobs_whole_streamed_and_resumed(load, name, text, options, content):
    processor, options = load(name), options | {"logprobs": 0, "content_logprobs": True}

    def spelled(ids, logprobs):
        return processor.tokenizer.decode(
            [token for token, value in zip(ids, logprobs, strict=True) if value is not None]
        )

    whole = written(processor, text, **options)
    assert (whole.content, spelled(whole.token_ids, whole.logprobs)) == (content, content)
    chunks = list(chunks_of(processor, ids_of(processor, text), **options))
    ids, logprobs = ([each for chunk in chunks for each in chunk[key]] for key in ("token_ids", "logprobs"))
    assert (ids, spelled(ids, logprobs)) == (whole.token_ids, content)
    for count in range(1, len(chunks)):
        done = sum(len(chunk["token_ids"]) for chunk in chunks[:count])
        assert list(chunks_of(processor, ids, done=done, **options)) == chunks[count:]
