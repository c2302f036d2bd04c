"""Messages come to the same form for the template, however they are spelled and whichever way they came."""

import pytest

from tprank.errors import InvalidRequest
from tprank.openai_api.bodies import ChatBody, validate
from tprank.openai_api.input_items import ResponsesBody
from tprank.protocol import requests

NOTHING = [{"type": "text", "text": ""}]
NOW = {"id": "a", "type": "function", "function": {"name": "now", "arguments": {}}}


def from_the_client(messages):
    return [message.for_template() for message in requests.parse({"op": "generate", "messages": messages}).messages]


def over_http(messages):
    return from_the_client(validate(ChatBody, {"messages": messages}).conversation())


each_way = pytest.mark.parametrize("read", [from_the_client, over_http])


@each_way
def test_every_spelling_of_empty(read):
    for content in ({}, {"content": None}, {"content": ""}, {"content": []}):
        assert read([{"role": "tool", **content}]) == [{"role": "tool", "content": NOTHING}]
        for empty in ({"tool_calls": []}, {"tool_calls": None}, {"name": ""}, {"reasoning": "", "thinking": ""}):
            assert read([{"role": "assistant", **content, **empty}]) == [{"role": "assistant", "content": NOTHING}]
    for given in ({}, *({"arguments": each} for each in (None, "", " ", "{}", "null", '""', "[]", {}))):
        (message,) = read([{"role": "assistant", "tool_calls": [NOW | {"function": {"name": "now", **given}}]}])
        assert message["tool_calls"] == [NOW]


@each_way
def test_a_developer_is_the_system_and_a_refusal_is_text(read):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]}
    messages = read([{"role": "developer", "content": "No."}, refusal, {"role": "assistant", "refusal": "No."}])
    assert [message["role"] for message in messages] == ["system", "assistant", "assistant"]
    assert [message["content"] for message in messages] == [[{"type": "text", "text": "No."}]] * 3


def test_empty_items_of_the_responses_api():
    items = [{"type": "function_call", "call_id": "a", "name": "now"}, {"type": "function_call_output", "call_id": "a"}]
    call, result = from_the_client(validate(ResponsesBody, {"input": items}).messages())
    assert (call["tool_calls"], call["content"], result["content"]) == ([NOW], NOTHING, NOTHING)


@pytest.mark.parametrize(
    ("message", "fault"),
    [
        ({"content": "Hi"}, "role: this field is required"),
        ({"role": "user"}, "a user message needs content"),
        ({"role": "user", "content": 7}, "content: the value should be a string or a list of parts"),
        (
            {"role": "user", "content": [{"type": "input_audio"}]},
            "content: item 0: the value should be a map whose type is",
        ),
        ({"role": "user", "content": [{"type": "image", "path": "a.png"}]}, "content: item 0: the server opens no"),
        (
            {"role": "assistant", "tool_calls": [{"function": {}}]},
            "tool_calls: item 0: function: name: this field is required",
        ),
        ({"role": "assistant", "function_call": {"name": "now"}}, "function_call: this field would change the answer"),
    ],
)
def test_a_bad_message_is_refused_with_its_place(message, fault):
    with pytest.raises(InvalidRequest, match=f"^messages: item 0: {fault}"):
        from_the_client([message])


@each_way
def test_a_refusal_beside_a_content_reaches_the_template_too(read):
    (message,) = read([{"role": "assistant", "content": "Here is a part.", "refusal": "The rest is private."}])
    assert [part["text"] for part in message["content"]] == ["Here is a part.", "The rest is private."]
