"""Reasoning, calls and the Responses API through the whole service, from a checkpoint that writes a chosen answer."""

import base64
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.frontend.test_answers import GO, STAY, TOOLS, parts
from tests.gateway.conftest import EXPECTED, HELLO, Api
from tests.pictures import file_of, noise
from tprank.client.results import Chunk, ToolCall
from tprank.openai_api.input_items import ResponsesBody
from tprank.openai_api.output_items import ResponseBuilder
from tprank.protocol.tools import parse_arguments

FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_and_a_chat_completion_have_the_same_parts(scripted_server, stream):
    with scripted_server.client() as client:
        assert parts(client.chat(HELLO, tools=TOOLS)) == EXPECTED
        *_, last = chunks = list(client.stream_chat(HELLO, tools=TOOLS))
    assert ("".join(chunk.reasoning for chunk in chunks), parts(last)[2]) == (EXPECTED[0], [GO, STAY])
    reply = Api(scripted_server, False)("chat.completions.create", messages=HELLO, tools=TOOLS, stream=stream)
    choices = [event.choices[0] for event in reply] if stream else reply.choices
    messages = [(choice.delta if stream else choice.message).model_dump() for choice in choices]
    texts = ["".join(message.get(name) or "" for message in messages) for name in ("reasoning_content", "content")]
    calls = [
        (call["function"]["name"], json.loads(call["function"]["arguments"])) for call in messages[-1]["tool_calls"]
    ]
    assert ((*texts, calls), choices[-1].finish_reason) == (EXPECTED, "tool_calls")


def items_of(response):
    Response.model_validate(response.model_dump(by_alias=True, exclude_unset=True))
    thought, message, *calls = response.output
    return thought.content[0].text, message.content[0].text, [(call.name, json.loads(call.arguments)) for call in calls]


def test_a_response_whole_and_streamed(scripted_server, api_of):
    api = api_of(scripted_server)
    whole = api("responses.create", input="Hi", tools=FUNCTIONS)
    assert (items_of(whole), whole.status, whole.output_text) == (EXPECTED, "completed", EXPECTED[1])
    assert 0 < whole.usage.output_tokens_details.reasoning_tokens < whole.usage.output_tokens
    events = api("responses.create", input=HELLO, tools=FUNCTIONS, stream=True)
    for number, event in enumerate(events):
        checked = pydantic.TypeAdapter(ResponseStreamEvent).validate_python(
            event.model_dump(by_alias=True, exclude_unset=True)
        )
        assert checked.sequence_number == number
    assert items_of(events[-1].response) == EXPECTED
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == EXPECTED[1]


def test_the_packages_own_accumulator_follows_the_stream(scripted_server):
    with openai.OpenAI(base_url=scripted_server.base_url, api_key=scripted_server.api_key) as client:
        model = client.models.list().data[0].id
        with client.responses.stream(model=model, input="Hi", tools=FUNCTIONS) as stream:
            assert stream.get_final_response().output_text == EXPECTED[1]
        cut = client.responses.create(model=model, input="Hi", tools=FUNCTIONS, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_output_items_sent_back_are_one_turn(scripted_server):
    output = Api(scripted_server, False)("responses.create", input="Hi", tools=FUNCTIONS).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in output[2:]]
    body = ResponsesBody(instructions="Be kind.", input=[*HELLO, *(item.model_dump() for item in output), *results])
    _, _, turn, *told = messages = body.messages()
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "tool"]
    assert (turn["reasoning"], turn["content"]) == (EXPECTED[0], [{"type": "text", "text": EXPECTED[1]}])
    assert [(one["tool_call_id"], one["name"]) for one in told] == [(call.call_id, call.name) for call in output[2:]]


PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
READ = {"type": "function", "name": "read", "strict": False, "defer_loading": True, "parameters": {"type": "object"}}
CODEX = {
    "instructions": "Be brief.",
    "tools": [
        PATCH,
        {"type": "namespace", "name": "mcp__files__", "description": "Files.", "tools": [READ]},
        {"type": "web_search", "external_web_access": False},
        {"type": "image_generation", "output_format": "png"},
    ],
    "tool_choice": "auto",
    "parallel_tool_calls": False,
    "reasoning": {"effort": "medium", "summary": "auto", "context": "auto"},
    "text": {"verbosity": "low"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "a thread",
}


def test_codexs_custom_and_namespaced_tools_are_functions_to_the_model_alone(tiny_server):
    body = ResponsesBody(input="Hi", **CODEX)
    patch, read = (tool["function"] for tool in body.params()["tools"])
    assert (patch["name"], read["name"], read["description"]) == ("apply_patch", "mcp__files__read", "Files.")
    assert "start: /.+/" in patch["parameters"]["properties"]["input"]["description"]

    calls = [ToolCall("a", patch["name"], {"input": "*** Begin"}), ToolCall("b", read["name"], {"path": "x"})]
    builder = ResponseBuilder(body, "m")
    for event in builder.push(
        Chunk(0, "", [], "stop", tool_calls=calls, prompt_tokens=1, completion_tokens=1, cached_tokens=0)
    ):
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
    custom, function = output = builder.response["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "apply_patch", "*** Begin")
    assert (function["namespace"], function["name"]) == ("mcp__files__", "read")

    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "Done"} for item in output]
    history = [*HELLO, {"type": "web_search_call", "status": "completed"}, *output, *results]
    _, _, turn, *told = ResponsesBody(input=history, **CODEX).messages()
    called = [(call["function"]["name"], parse_arguments(call["function"]["arguments"])) for call in turn["tool_calls"]]
    assert (called, [one["name"] for one in told]) == (
        [(call.name, call.arguments) for call in calls],
        [call.name for call in calls],
    )

    more = {
        "input": history,
        "stream": True,
        "max_output_tokens": 3,
        "extra_body": {"client_metadata": {"window": "a"}},
    }
    assert Api(tiny_server, False)("responses.create", **CODEX, **more)[-1].response.usage.output_tokens == 3


def test_structured_output_and_images(api, vision_server):
    class Verdict(pydantic.BaseModel):
        guilty: bool

    assert isinstance(api("responses.parse", model=api.model, input="Hi", text_format=Verdict).output_parsed, Verdict)
    url = "data:image/png;base64," + base64.b64encode(file_of(noise(3))).decode()
    content = [{"type": "input_image", "image_url": url, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    reply = Api(vision_server, False)(
        "responses.create", input=[{"role": "user", "content": content}], max_output_tokens=9
    )
    with vision_server.client() as client:
        assert reply.output_text == client.generate(("What?", noise(3)), max_tokens=9).text


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id: this field needs stored state"),
        ({"conversation": "conv_1", "stream": True}, "conversation: this field needs stored state"),
        ({"tools": [{"type": "file_search"}]}, "file_search.* is not a tool"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "tool_choice"),
        ({"tools": FUNCTIONS * 2}, "two tools have the name"),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "an item_reference needs stored state"),
        ({"background": True}, "background"),
        ({"input": "a " * 3000, "max_output_tokens": 10**6, "stream": True}, "input.*fit"),
    ],
)
def test_what_needs_state_or_a_hosted_tool_is_refused_by_name(scripted_server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        Api(scripted_server, False)("responses.create", **{"input": "Hi"} | fields)
