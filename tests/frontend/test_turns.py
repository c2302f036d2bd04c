"""What a chat template would drop or refuse reaches the model all the same."""

import json

import pytest

from tests.frontend.chat_formats import FAMILIES, tokenizer_of
from tests.tiny import make_tokenizer
from tprank.frontend.chat.template import ChatTemplate
from tprank.frontend.escapes import Escapes
from tprank.protocol.requests import Generate

TOOLS = [
    {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"place": {"type": "string"}}}}}
]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
PLACES = ("Cork", "Oban")
ROUND_TRIP = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Tides?"},
    {
        "role": "assistant",
        "content": None,
        "reasoning": "Ask.",
        "tool_calls": [
            {"id": at, "function": {"name": "tide", "arguments": json.dumps({"place": at})}} for at in PLACES
        ],
    },
    *({"role": "tool", "tool_call_id": place, "content": f"high in {place}"} for place in PLACES[::-1]),
]


def rendered(template, messages=ROUND_TRIP, **fields):
    tokenizer = make_tokenizer(301)
    tokenizer.chat_template = template
    tokenizer = tokenizer_of(FAMILIES[template]) if template in FAMILIES else tokenizer
    return str(ChatTemplate(tokenizer, Escapes(["<s>"])).render(Generate(messages=messages, **fields)))


def test_a_template_that_only_mentions_tools_is_told_of_them_with_a_real_example():
    prompt = rendered(TURNS + "{{ messages[0].tools }}", ROUND_TRIP[1:2], tools=TOOLS)
    assert '<tool_call>\n{"name": "tide", "arguments": {"place": "..."}}\n</tool_call>' in prompt
    assert prompt.endswith("Tides?")


def test_roles_that_must_alternate_do():
    strict = "{{ raise_exception('take turns') if messages | map(attribute='role') | join not in 'userassistant' * 9 }}"
    prompt = rendered(strict + TURNS, [*ROUND_TRIP, {"role": "user", "content": "So?"}], tools=TOOLS)
    first, calls, results = prompt.replace("[assistant]", "[user]").split("[user]")[1:]
    assert first.endswith("Be kind.\n\nTides?")
    assert calls == FAMILIES["hermes"].calls(*(("tide", {"place": place}) for place in PLACES))
    assert results == "<tool_response>high in Oban</tool_response>\n<tool_response>high in Cork</tool_response>\nSo?"


def test_a_template_that_drops_calls_gets_them_in_the_models_own_form():
    calls = FAMILIES["granite"].calls(*(("tide", {"place": place}) for place in PLACES))
    assert f"<s>assistant: {calls}</s><s>tool: high in Oban</s>" in rendered("granite", tools=TOOLS)


def test_a_template_that_takes_one_call_a_turn_gets_each_with_its_result():
    turns = rendered("llama3", tools=TOOLS).split("<s>")[3:-1]
    assert [(turn.partition(":")[0], "Cork" in turn) for turn in turns] == [
        *(("assistant", True), ("tool", True), ("assistant", False), ("tool", False))
    ]


@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_reasoning_goes_under_the_name_that_the_template_reads(key):
    assert "[assistant]Ask." in rendered(TURNS.replace("{{ m.content }}", f"{{{{ m.{key} }}}}{{{{ m.content }}}}"))


def test_arguments_stay_text_for_a_template_that_needs_that():
    calls = "{% for call in m.tool_calls or [] %}{{ '!' + call.function.arguments }}{% endfor %}{% endfor %}"
    assert '!{"place": "Cork"}!{"place": "Oban"}' in rendered(TURNS.removesuffix("{% endfor %}") + calls)


def test_calls_that_no_parser_reads_are_warned_of(caplog):
    rendered("hermes")
    assert not caplog.text
    rendered(TURNS.replace("{{ m.content }}", "{{ m.content }}{{ m.tool_calls }}"))
    assert "can't parse: see --response-template" in caplog.text


@pytest.mark.parametrize(("effort", "shown"), [(None, ""), ("none", "lowFalse"), ("xhigh", "highTrue")])
def test_an_effort_sets_the_templates_switches(effort, shown):
    assert (
        rendered("{{ reasoning_effort }}{{ enable_thinking }}.", ROUND_TRIP[1:2], reasoning_effort=effort)
        == shown + "."
    )


def test_every_system_message_reaches_a_template_that_shows_only_the_first():
    only_first = TURNS.replace("in messages", "in messages if m.role != 'system' or m is sameas messages[0]")
    roles = ["system", "system", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": str(number)} for number, role in enumerate(roles)]
    assert rendered(only_first, messages) == "[system]0\n1[user]2[assistant]3[user]4\n\n5"


def test_a_template_that_needs_a_tools_description_gets_one():
    template = "{% for t in tools or [] %}{{ t.function.name + t.function.description }}{% endfor %}" + TURNS
    assert rendered(template, ROUND_TRIP[1:2], tools=TOOLS) == "tide[user]Tides?"


@pytest.mark.parametrize(("prefill", "ending"), [("", "assistant: "), ("<think>\n", "<think>\n\n</think>\n\n")])
def test_no_effort_ends_only_the_thinking_that_a_prompt_begins(prefill, ending):
    template = ChatTemplate(tokenizer_of(FAMILIES["hermes"], prefill), Escapes(["<s>"]))
    assert str(template.render(Generate(messages=ROUND_TRIP[1:2], reasoning_effort="none"))).endswith(ending)
