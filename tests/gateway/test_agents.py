"""Reasoning, calls and the Responses API through the whole service, from a checkpoint that writes a chosen answer."""

import base64
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

import tprank
from tests.frontend.chat_formats import FAMILIES, tokenizer_of
from tests.frontend.test_answers import GO, STAY, TOOLS, parts, script
from tests.gateway.conftest import Api
from tests.pictures import file_of, noise
from tests.support import ANY_PORT
from tests.tiny import make_scripted
from tprank.openai_api.input_items import ResponsesBody

HELLO = [{"role": "user", "content": "Hi"}]
FUNCTIONS = [{"type": "function", **tool["function"]} for tool in TOOLS]
TEXT, EXPECTED = script(FAMILIES["qwen_xml"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    tokenizer = tokenizer_of(FAMILIES["qwen_xml"])
    start = len(tokenizer.apply_chat_template(HELLO, tools=TOOLS, add_generation_prompt=True)["input_ids"])
    folder = make_scripted(tmp_path_factory.mktemp("scripted"), tokenizer, TEXT, start)
    with tprank.serve(folder, ranks=1, http=ANY_PORT, quiet=True) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_the_client_and_a_chat_completion_have_the_same_parts(server, stream):
    with server.client() as client:
        assert parts(client.chat(HELLO, tools=TOOLS)) == EXPECTED
        *_, last = chunks = list(client.stream_chat(HELLO, tools=TOOLS))
    assert ("".join(chunk.reasoning for chunk in chunks), parts(last)[2]) == (EXPECTED[0], [GO, STAY])
    reply = Api(server, False)("chat.completions.create", messages=HELLO, tools=TOOLS, stream=stream)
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


def test_a_response_whole_and_streamed(server, api_of):
    api = api_of(server)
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


def test_the_packages_own_accumulator_follows_the_stream(server):
    with openai.OpenAI(base_url=server.base_url, api_key=server.api_key) as client:
        model = client.models.list().data[0].id
        with client.responses.stream(model=model, input="Hi", tools=FUNCTIONS) as stream:
            assert stream.get_final_response().output_text == EXPECTED[1]
        cut = client.responses.create(model=model, input="Hi", tools=FUNCTIONS, max_output_tokens=5)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_output_items_sent_back_are_one_turn(server):
    output = Api(server, False)("responses.create", input="Hi", tools=FUNCTIONS).output
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Done"} for call in output[2:]]
    body = ResponsesBody(instructions="Be kind.", input=[*HELLO, *(item.model_dump() for item in output), *results])
    _, _, turn, *told = messages = body.messages()
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool", "tool"]
    assert (turn["reasoning"], turn["content"]) == (EXPECTED[0], [{"type": "text", "text": EXPECTED[1]}])
    assert [(one["tool_call_id"], one["name"]) for one in told] == [(call.call_id, call.name) for call in output[2:]]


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
        ({"tools": [{"type": "web_search"}]}, "web_search.* is not a tool"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "an item_reference needs stored state"),
        ({"background": True}, "background"),
        ({"max_output_tokens": 10**6, "stream": True}, "max_output_tokens.*fit"),
    ],
)
def test_what_needs_state_or_a_hosted_tool_is_refused_by_name(server, fields, words):
    with pytest.raises(openai.BadRequestError, match=words):
        Api(server, False)("responses.create", **{"input": "Hi"} | fields)
