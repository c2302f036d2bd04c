"""Reasoning, content and calls: parsed alike however an answer is cut, and held to grammars that compose."""

import json

import jsonschema
import pytest

from tests.frontend.chat_formats import (
    FAMILIES,
    Family,
    chunks_of,
    dsml,
    processor_of,
    templated,
    tokenizer_of,
    written,
)
from tests.rotation import every
from tprank.errors import InvalidRequest, StartupError
from tprank.protocol.schemas import types_of

STOPS = {"type": "array", "items": {"$ref": "#/$defs/stop"}, "maxItems": 2}
STOP = {
    "type": "object",
    "properties": {"at": {"enum": ["Åre", "x"]}},
    "required": ["at"],
    "additionalProperties": False,
}
PROPERTIES = {"place": {"type": "string"}, "count": {"enum": [1, 2]}, "stops": STOPS, "by": {"enum": ["bus", "7"]}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["place", "count"], "$defs": {"stop": STOP}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("go", "stay.put")]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
GO = (
    "go",
    {"place": ' 東京 "x</tool_call><tool_call|>[TOOL_CALLS]\n1', "count": 2, "stops": [{"at": "Åre"}], "by": "7"},
)
STAY = ("stay.put", {"place": "12", "count": 1})
VERDICT = {"type": "object", "properties": {"say": {"type": "string"}}, "required": ["say"]}

each_family = pytest.mark.parametrize("name", FAMILIES)
each_thinker = pytest.mark.parametrize("name", [name for name, family in FAMILIES.items() if family.thought])


@pytest.fixture
def load(tiny_model, tmp_path):
    return lambda name, prefill="", **options: processor_of(
        tokenizer_of(FAMILIES[name], prefill), tiny_model, tmp_path, **options
    )


def parts(answer):
    return answer.reasoning, answer.content, [(call.name, call.arguments) for call in answer.tool_calls]


def script(family):
    """An answer with all that the family can have, and its parts."""
    calls, draft = [GO] if family.between is None else [GO, STAY], f"Not {family.calls(STAY)} yet."
    text = (family.thought % draft if family.thought else "") + (family.preamble % "Soon <" if family.preamble else "")
    return text + family.calls(*calls), (draft * bool(family.thought), "Soon <" * bool(family.preamble), calls)


@each_family
def test_an_answer_is_parsed_the_same_whole_and_resumed_at_any_token(load, name):
    processor, (text, expected) = load(name), script(FAMILIES[name])
    assert processor.describe()["tool_format"] == name
    whole = written(processor, text, tools=TOOLS)
    assert (parts(whole), whole.finish_reason) == (expected, "stop")
    assert len({call.id for call in whole.tool_calls}) == len(expected[2])

    def chunks(done):
        return chunks_of(processor, whole.token_ids, done=done, tools=TOOLS)

    streamed = list(chunks(0))
    joined = tuple("".join(chunk[part] for chunk in streamed) for part in ("reasoning", "content", "text"))
    assert joined == (*expected[:2], whole.text)
    assert [call["id"] for call in streamed[-1]["tool_calls"]] == [call.id for call in whole.tool_calls]
    for done in every(3, range(1, len(streamed)), list(FAMILIES).index(name)):
        assert next(chunks(done)) == streamed[done]
    assert list(chunks(len(streamed) // 2)) == streamed[len(streamed) // 2 :]


@each_family
def test_a_call_that_is_cut_short_is_no_call(load, name):
    processor, family = load(name), FAMILIES[name]
    text = family.calls(GO)
    length = len(processor.tokenizer.encode(text[: text.rindex("7")], special=False))
    for most in range(1, length + 1, 4):
        answer = written(processor, text, tools=TOOLS, max_tokens=most)
        assert (answer.tool_calls, answer.finish_reason) == ([], "length")
    if family.between is not None and family.joined == "%s":
        both = family.calls(STAY, GO)
        most = len(processor.tokenizer.encode(both[: both.rindex("count")], special=False))
        _, content, calls = parts(written(processor, both, tools=TOOLS, max_tokens=most))
        assert (calls, "go" in content, "stay" in content) == ([STAY], True, False)


@each_family
def test_what_calls_no_known_function_stays_content(load, name):
    processor, family = load(name), FAMILIES[name]
    unknown = family.calls(("leave", {"count": 1}))
    assert parts(written(processor, unknown, tools=TOOLS)) == ("", unknown, [])
    assert parts(written(processor, family.answer % " [1] <to ", tools=TOOLS)) == ("", " [1] <to ", [])
    assert written(processor, family.calls(GO), tools=TOOLS, tool_choice="none").tool_calls == []


@each_family
def test_strict_tools_allow_what_is_valid_and_nothing_else(load, name):
    processor, family = load(name), FAMILIES[name]
    text, expected = script(family)
    if name != "gemma4":  # a grammar has it quote as JSON does
        assert parts(written(processor, text, tools=STRICT)) == expected
    assert parts(written(processor, family.answer % "No need.", tools=STRICT)) == ("", "No need.", [])
    wrong = family.calls(("go", {"count": 3}))
    for seed, choice in enumerate(["auto", "required"]):
        answer = written(processor, wrong, tools=STRICT, tool_choice=choice, seed=seed, max_tokens=2000)
        assert answer.tool_calls
        for call in answer.tool_calls:
            jsonschema.validate(call.arguments, PARAMETERS)


@pytest.mark.parametrize("name", ["qwen_xml", "glm"])
def test_arguments_that_tags_can_not_hold_are_json(load, name):
    parameters = {"properties": {"code": {"type": "string", "pattern": "^[0-9]{3}$"}}, "required": ["code"]}
    tools = [{"type": "function", "function": {"name": "dial", "parameters": parameters}}]
    (call,) = written(load(name), "", tools=tools, tool_choice="required").tool_calls
    jsonschema.validate(call.arguments, parameters)


@each_family
def test_tools_beside_a_schema_allow_a_call_or_an_answer_that_fits(load, name):
    processor, family, options = load(name), FAMILIES[name], {"tools": TOOLS, "json_schema": VERDICT}
    fitting = json.dumps({"say": "<think><tool_call>[TOOL_CALLS][ "})
    assert parts(written(processor, family.answer % fitting, **options)) == ("", fitting, [])
    call = family.calls(STAY if name != "gemma4" else ("go", {}))
    assert len(written(processor, call, **options).tool_calls) == 1


@each_thinker
@pytest.mark.parametrize("is_prefilled", [False, True])
def test_a_schema_applies_after_the_thinking(load, name, is_prefilled):
    family = FAMILIES[name]
    prefill = family.thought.partition("%s")[0] * is_prefilled
    text = (family.thought % "Hm, {x}." + family.answer % '{"say": "no"}').removeprefix(prefill)
    processor = load(name, prefill)
    for options in ({"json_schema": VERDICT}, {"regex": r'\{"say": "[a-z]+"\}'}, {}):
        answer = written(processor, text, **options)
        assert parts(answer) == ("Hm, {x}.", '{"say": "no"}', [])
        assert (answer.text == answer.content) == bool(options)
        assert 5 < answer.reasoning_tokens < 14
    unthinking = written(processor, text, regex="[0-9]", reasoning_effort="none")
    assert (unthinking.reasoning, len(unthinking.text)) == ("", 1)


def test_allowed_tools_and_single_calls(load):
    processor, family = load("hermes"), FAMILIES["hermes"]
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS[1:]}}
    answer = written(processor, family.calls(GO), tools=TOOLS, tool_choice=only, max_tokens=3000)
    assert {call.name for call in answer.tool_calls} == {"stay.put"}
    assert parts(written(processor, family.calls(GO, STAY), tools=TOOLS, parallel_tool_calls=False))[2] == [GO]
    for choice in ("any", {"type": "function", "function": {"name": "other"}}):
        with pytest.raises(InvalidRequest, match=r"^tool_choice"):
            written(processor, "", tools=TOOLS, tool_choice=choice)


def test_a_final_message_goes_on_even_in_its_thinking(load):
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So"}]
    answer = written(load("hermes"), " far</think>Good", messages=messages, continue_final_message=True)
    assert parts(answer) == ("far", "Good", [])


def test_a_response_template_of_the_users_own(load, tmp_path):
    call = {"open_pattern": r"@(?P<name>\w+)", "close": ";", "content": "json", "repeats": True}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"thinking": {"open": "((", "close": "))"}, "tool_calls": call, "content": {}}
    (path := tmp_path / "own.json").write_text(json.dumps({"start_anchor": "<s>assistant: ", "fields": fields}))
    processor = load("llama3", "((", response_template=path)
    answer = written(processor, 'or @go{};)) Well @go{"count": 1};', tools=TOOLS)
    assert parts(answer) == ("or @go{};", "Well", [("go", {"count": 1})])
    assert len(written(processor, "So))", tools=TOOLS, tool_choice="required", max_tokens=2000).tool_calls) == 1
    with pytest.raises(InvalidRequest, match="no grammar can constrain"):
        written(processor, "", tools=STRICT)
    path.write_text('{"fields": {}}')
    with pytest.raises(StartupError, match=r"own\.json.*non-empty"):
        load("llama3", response_template=path)


def tool(properties, strict=True, **more):
    parameters = {"type": "object", "properties": properties, "required": list(properties), **more}
    return [{"type": "function", "function": {"name": "go", "parameters": parameters, "strict": strict}}]


def test_a_tag_that_an_answer_quotes_opens_no_thinking(load):
    family, quoted = FAMILIES["hermes"], "It opens with a <think> tag."
    answer = written(load("hermes"), family.thought % "x" + quoted + family.calls(STAY), tools=TOOLS)
    assert parts(answer) == ("x", quoted, [STAY])


def test_stop_strings_do_not_match_in_markers_that_the_text_lacks(load):
    family = FAMILIES["gpt_oss"]
    answer = written(load("gpt_oss"), family.thought % "x" + family.answer % "a|b", stop=["|"])
    assert parts(answer) == ("x", "a", [])


def test_a_regex_keeps_its_leading_spaces_after_thinking(load):
    assert written(load("hermes"), FAMILIES["hermes"].thought % "x" + "  - a", regex="  - [a-z]").text == "  - a"


def test_bare_calls_leave_room_for_json_answers_and_are_never_unchecked(load):
    processor = load("llama3")
    for text in ('{"name": "Cork"}', "[1] Cork", '{"parameters": {"count": 3}, "name": "go"}'):
        assert parts(written(processor, text, tools=STRICT)) == ("", text, [])
    typed = '{"type": "function", ' + FAMILIES["llama3"].calls(STAY)[1:]
    assert parts(written(processor, typed, tools=STRICT)) == ("", "", [STAY])
    with pytest.raises(InvalidRequest, match="bare JSON"):
        written(processor, "", tools=STRICT, json_schema={"type": "object"})
    closed = VERDICT | {"additionalProperties": False}
    assert parts(written(processor, FAMILIES["llama3"].calls(STAY), tools=STRICT, json_schema=closed))[2] == [STAY]


@pytest.mark.parametrize("name", ["qwen_xml", "glm"])
@pytest.mark.parametrize(
    ("properties", "arguments"),
    [
        ({"a": {"type": "array", "items": {"type": "string"}}}, {"a": ["x</parameter></arg_value>y"]}),
        ({"a": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}}, {"a": "007"}),
        ({"k": {"enum": [1]}, "b": {"type": "array", "items": {"$ref": "#/properties/k"}}}, {"k": 1, "b": ["x"]}),
    ],
)
def test_tags_let_no_invalid_argument_through(load, name, properties, arguments):
    tools = tool(properties)
    (call,) = written(
        load(name), FAMILIES[name].calls(("go", arguments)), tools=tools, tool_choice="required"
    ).tool_calls
    jsonschema.validate(call.arguments, tools[0]["function"]["parameters"])


@pytest.mark.parametrize("name", ["qwen_xml", "glm", "gemma4"])
def test_arguments_keep_their_keys_and_types(load, name):
    tools = tool({"a": {"allOf": [{"type": "object"}]}, "b": {}}, strict=False)
    call = ("go", {"a": {"Content-Type": "x,a-b:"}, "b": [1, 2]})
    assert parts(written(load(name), FAMILIES[name].calls(call), tools=tools)) == ("", "", [call])


def test_a_union_that_refers_to_itself_is_walked_once():
    own = {"$ref": "#/$defs/A"}
    assert types_of(own, {"$defs": {"A": {"anyOf": [own] * 5000 + [{"type": "integer"}]}}}) == {"integer"}


@pytest.mark.parametrize(
    ("name", "family"), [("deepseek_v4", dsml("tool_calls")), ("deepseek_v41", dsml("calls", " "))]
)
def test_deepseeks_later_formats(tiny_model, tmp_path, name, family):
    processor, (text, expected) = processor_of(tokenizer_of(family), tiny_model, tmp_path), script(family)
    assert processor.describe()["tool_format"] == name
    assert parts(written(processor, text, tools=STRICT)) == expected


def test_tools_are_refused_where_calls_could_not_be_parsed(tiny_model, tmp_path):
    unknown = Family(lambda name, given: f"<|action|>{name} with {json.dumps(given)}")
    processor = processor_of(tokenizer_of(unknown), tiny_model, tmp_path)
    assert processor.describe()["tool_format"] is None
    for tools in (TOOLS, STRICT):
        with pytest.raises(InvalidRequest, match=r"^tools: .*can't parse.*--response-template"):
            written(processor, unknown.calls(STAY), tools=tools)
    assert written(processor, "Fine.", tools=TOOLS, tool_choice="none").content == "Fine."
    assert parts(written(processor, FAMILIES["hermes"].calls(STAY), tools=TOOLS, tool_choice="required"))[2] == [STAY]


def test_a_token_for_calls_in_an_unknown_format_is_reason_to_refuse_tools(tiny_model, tmp_path):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% endfor %}"
    with pytest.raises(InvalidRequest, match="can't parse"):
        written(processor_of(templated(template, ["<|function_call|>"]), tiny_model, tmp_path), "", tools=TOOLS)


NOW = [{"type": "function", "function": {"name": "now"}}]


@each_family
def test_a_call_without_arguments(load, name):
    for choice in ("auto", "required"):
        answer = written(load(name), FAMILIES[name].calls(("now", {})), tools=NOW, tool_choice=choice)
        assert parts(answer) == ("", "", [("now", {})])


def test_every_spelling_of_no_arguments_in_an_answer(load):
    hermes, mistral = load("hermes"), load("mistral")
    for given in ("", *(f', "arguments": {each}' for each in ("null", '""', '"{}"', "[]"))):
        answer = written(hermes, f'<tool_call>{{"name": "now"{given}}}</tool_call>', tools=NOW)
        assert parts(answer) == ("", "", [("now", {})])
    text = "[TOOL_CALLS]now[ARGS]"
    assert parts(written(mistral, text, tools=NOW)) == ("", "", [("now", {})])
    most = len(mistral.tokenizer.encode(text, special=False))
    assert written(mistral, text + '{"a": 1}', tools=NOW, max_tokens=most).tool_calls == []
    assert written(hermes, '<tool_call>{"name": "now", "args": {"a": 1}}</tool_call>', tools=NOW).tool_calls == []


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("lfm2", "<|tool_call_start|>[go(a=['x', True], b='[1]\nit\\'s')]<|tool_call_end|>"),
        ("qwen_xml", FAMILIES["qwen_xml"].calls(("go", {"a": "['x', True]", "b": "[1]\nit's"}))),
    ],
)
def test_arguments_in_pythons_spelling(load, name, text):
    tools = tool({"a": {"type": "array"}, "b": {"type": "string"}}, strict=False)
    assert parts(written(load(name), text, tools=tools)) == ("", "", [("go", {"a": ["x", True], "b": "[1]\nit's"})])


def test_a_response_template_that_cannot_read_a_name_gives_way_to_the_chat_templates_format(load, tmp_path):
    call = {"open_pattern": r"<\|tool_call>call:(?P<name>\w+)", "close": "<tool_call|>", "content": "json"}
    call["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    own = {"start_anchor": "<s>assistant: ", "fields": {"tool_calls": call | {"repeats": True}, "content": {}}}
    (path := tmp_path / "own.json").write_text(json.dumps(own))
    answer = written(load("gemma4", response_template=path), FAMILIES["gemma4"].calls(STAY), tools=TOOLS)
    assert parts(answer) == ("", "", [STAY])


@pytest.mark.parametrize("header", [" <|constrain|>json", " <|constrain|>JSON", " json"])
def test_no_header_of_gpt_oss_is_content(load, header):
    text = FAMILIES["gpt_oss"].thought % "Hm." + f"<|channel|>final{header}<|message|>" + '{"a": 1}'
    assert parts(written(load("gpt_oss"), text)) == ("Hm.", '{"a": 1}', [])


@pytest.mark.parametrize(
    ("thought", "answer"),
    [
        (" to=self<|message|>%s<|eom|><|start|>assistant", " to=user<|message|>%s"),
        ("<|think|>%s<|end|><|begin|>assistant", "<|content|>%s<|end|>"),
        ("<|content_thinking|>%s<|end_message|><|message_model|>", "<|content_text|>%s<|end_message|>"),
        ("<|open|>think<|sep|>%s<|close|>think<|sep|>", "<|open|>response<|sep|>%s<|close|>response<|sep|>"),
        ("<own:think>%s</own:think>", "%s"),
    ],
)
def test_other_forms_of_thinking_stay_out_of_the_content(tiny_model, tmp_path, thought, answer):
    family = FAMILIES["hermes"]._replace(thought=thought, answer=answer)
    processor, text = processor_of(tokenizer_of(family), tiny_model, tmp_path), thought % "Hm." + answer % "42"
    for options in ({}, {"regex": "[0-9]{2}"}):
        assert parts(written(processor, text, **options)) == ("Hm.", "42", [])
    assert parts(written(processor, answer % "42")) == ("", "42", [])


def test_thinking_that_is_only_closed_is_no_content(load):
    assert parts(written(load("hermes"), "</think>\n\nIt ends at </think>.")) == ("", "It ends at </think>.", [])
