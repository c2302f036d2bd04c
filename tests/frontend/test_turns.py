"""What a chat template would drop or refuse reaches the model all the same."""

import json

import pytest

from tests.frontend.chat_formats import FAMILIES, tokenizer_of
from tests.tiny import make_tokenizer
from tprank.errors import InvalidRequest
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


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        (["low", "medium", "high"], "low low low medium high high high"),
        (["low", "medium", "xhigh"], "low low low medium xhigh xhigh xhigh"),
        (["none", "high"], "none high high high high high high"),
        (["no_think", "low", "high", "max"], "no_think low low high high max max"),
    ],
)
def test_an_effort_becomes_the_nearest_that_the_template_takes(levels, expected):
    check = f"raise_exception('unknown') if reasoning_effort is defined and reasoning_effort not in {levels}"
    template = f"{{{{ {check} }}}}{{{{ reasoning_effort }}}}{{{{ messages[0].content[:0] }}}}"
    efforts = ["none", "minimal", "low", "medium", "high", "xhigh", "max"]
    assert [rendered(template, ROUND_TRIP[1:2], reasoning_effort=effort) for effort in efforts] == expected.split()


@pytest.mark.parametrize(
    ("effort", "shown"), [(None, ""), ("none", "lowFalse"), ("xhigh", "highTrue"), ("max", "highTrue")]
)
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


def with_text(text):
    return [turn | {"content": text} if turn["role"] == "assistant" else turn for turn in ROUND_TRIP]


@pytest.mark.parametrize("name", ["hermes", "mistral", "gpt_oss", "llama3"])
def test_text_beside_calls_reaches_a_template_that_drops_it(name):
    family = FAMILIES[name]
    tokenizer = tokenizer_of(family)
    tokenizer.chat_template = tokenizer.chat_template.replace("and m.content }}", "and not m.tool_calls }}")
    messages = [*with_text("Let me look."), {"role": "assistant", "content": "High."}, *with_text("Again.")[1:]]
    template = ChatTemplate(tokenizer, Escapes(["<s>"]))
    prompt, silent = (str(template.render(Generate(messages=each, tools=TOOLS))) for each in (messages, ROUND_TRIP))
    call = family.calls(("tide", {"count": 2, "place": "Cork"}))
    between = {"gpt_oss": "<|end|><|start|>assistant", "llama3": "</s><s>assistant: "}.get(name, "")
    assert call in silent
    assert [prompt.count(text + between + call) for text in ("Let me look.", "Again.")] == [1, 1]
    assert prompt.count("Let me look.") == 1


def test_kimis_template_gets_ids_that_name_the_function():
    calls = (
        "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls %}"
        "<|tool_call_begin|>{{ call.id }}"
        "<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>{% endfor %}"
        "<|tool_calls_section_end|>{% endif %}{{ m.tool_call_id }}{% endfor %}"
    )
    prompt = rendered(TURNS.replace("{% endfor %}", calls))
    assert '<|tool_call_begin|>functions.tide:1<|tool_call_argument_begin|>{"place": "Oban"}' in prompt
    assert prompt.endswith("[tool]high in Obanfunctions.tide:1[tool]high in Corkfunctions.tide:0")


def test_turns_that_a_template_passes_over_become_the_users_or_are_refused():
    template = TURNS.replace("in messages", "in messages if m.role in ['user', 'assistant', 'critic']")
    assert rendered(template, ROUND_TRIP[:2]) == "[user]Be kind.\n\nTides?"
    assert rendered(template, ROUND_TRIP[-1:]) == "[user]<tool_response>high in Cork</tool_response>"
    assert rendered(template, [{"role": "critic", "content": "No."}]) == "[critic]No."
    with pytest.raises(InvalidRequest, match="leaves out the role 'User'"):
        rendered(template, [{"role": "critic", "content": "No."}, {"role": "User", "content": "Hi"}])


def test_a_template_that_reads_only_parts_gets_parts():
    template = "{% for m in messages %}{% for part in m.content %}{{ part['text'] }}{% endfor %}{% endfor %}"
    assert rendered(template, ROUND_TRIP[1:2]) == "Tides?"


def test_a_template_that_reads_only_the_first_part_gets_all_text_in_it():
    template = "{% for m in messages %}[{{ m.content[0]['text'] }}]{% endfor %}"
    parts = [{"type": "text", "text": text} for text in "ab"]
    messages = [{"role": role, "content": parts} for role in ("system", "user", "assistant")]
    assert rendered(template, messages) == "[a\nb]" * 3


def test_a_template_that_needs_reasoning_in_each_answer_gets_an_empty_one():
    template = TURNS.replace("{{ m.content }}", "{{ m.reasoning_content + '.' if m.role != 'user' }}{{ m.content }}")
    assert (
        rendered(template, [ROUND_TRIP[1], {"role": "assistant", "content": "High"}]) == "[user]Tides?[assistant].High"
    )


def test_a_tools_null_fields_do_not_reach_the_template():
    tools = [{"type": "function", "function": {"name": "now", "description": None, "parameters": None}}]
    prompt = rendered("{{ tools[0].function | tojson if tools }}" + TURNS, ROUND_TRIP[1:2], tools=tools)
    assert prompt == '{"name": "now"}[user]Tides?'
