"""A program written against `import tprank`."""

import ast
import asyncio
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import tprank

from .checkpoints import (
    ANSWER,
    ANSWER_LOGPROBS,
    BOS,
    CHAT_ANSWER,
    COMMIT,
    DECODER,
    EMBEDDING_START,
    EOS,
    GREEDY,
    IMAGE_ANSWER,
    IMAGE_PROMPT,
    LABELS,
    MESSAGES,
    PROMPT,
    PROMPT_IDS,
    RED_PNG,
    RED_URL,
    SCORES,
    WIDTH,
)
from .harness import PATIENCE, assert_matches, dead_address, read_json, run
from .messages import ENCODER_INFO, ERROR_NAMES, INFO, PARAMETERS, PARAMETERS_ANSWER, STATS

CHOICE = {
    "text": ANSWER,
    "token_ids": list(ANSWER.encode()),
    "finish_reason": "length",
    "logprobs": ANSWER_LOGPROBS,
    "top_logprobs": [[(token, logprob)] for token, logprob in zip(ANSWER.encode(), ANSWER_LOGPROBS, strict=True)],
}
USAGE = {"prompt_tokens": 5, "completion_tokens": 6, "cached_tokens": 0, "seed": 7}


def assert_has(result, kind, fields):
    assert isinstance(result, kind)
    assert_matches({name: getattr(result, name) for name in fields}, fields)


@pytest.fixture
def client(decoder):
    with tprank.Client(target=decoder, timeout=PATIENCE) as client:
        yield client


@pytest.fixture
def encoder_client(encoder):
    with tprank.Client(encoder.endpoint_file) as client:
        yield client


def test_this_suite_imports_nothing_that_users_lack():
    sources = [ast.parse(path.read_bytes()) for path in Path(__file__).parent.glob("*.py")]
    nodes = [node for source in sources for node in ast.walk(source)]
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [f"{node.module}.*" for node in nodes if isinstance(node, ast.ImportFrom) and node.level != 1]
    assert {name for name in modules if name.startswith(("tprank", "tests"))} == {"tprank"}


def test_the_package_exports_its_names_without_torch_or_mpi():
    names = {"AsyncClient", "Choice", "Chunk", "Client", "Completion", "Score", "Server", "StartupError", "serve"}
    exported = run(sys.executable, "-c", "from tprank import *; import sys; print(*dir(), *sys.modules)").stdout.split()
    assert {"__version__", *names, *ERROR_NAMES} <= set(exported)
    assert not {"torch", "mpi4py"} & set(exported)


def test_generate(client):
    completion = client.generate(prompt=PROMPT, **GREEDY, logprobs=1, seed=7)
    assert_has(completion, tprank.Completion, CHOICE | USAGE)
    (choice,) = completion.choices
    assert_has(choice, tprank.Choice, CHOICE | {"index": 0})
    assert pickle.loads(pickle.dumps(completion)) == completion
    assert_has(client.generate(PROMPT_IDS, **GREEDY), tprank.Completion, {"text": ANSWER, "logprobs": None})


@pytest.mark.parametrize(
    ("params", "texts", "finish_reason"),
    [
        (PARAMETERS, [PARAMETERS_ANSWER], "length"),
        ({"temperature": 0, "max_new_tokens": 3, "min_new_tokens": 3, "logit_bias": {EOS: 100}}, ["wlp"], "length"),
        ({"temperature": 1.5, "top_k": 1, "max_tokens": 3, "n": 2}, ["wlp", "wlp"], "length"),
        ({"do_sample": False, "num_beams": 2, "n": 2, "max_tokens": 4}, ["wbqb", "wlpd"], "length"),
        (GREEDY | {"stop": "pd"}, ["wl"], "stop"),
        (GREEDY | {"stop_token_ids": [ord("p")]}, ["wl"], "stop"),
        (GREEDY | {"json_schema": {"const": 1}}, ["1"], "stop"),
    ],
    ids=["all", "aliases", "sampling", "beams", "stop", "stop ids", "schema"],
)
def test_parameters(client, params, texts, finish_reason):
    completion = client.generate(PROMPT, **params)
    assert ([choice.text for choice in completion.choices], completion.finish_reason) == (texts, finish_reason)


def test_a_reported_seed_gives_the_same_sample(client):
    first = client.generate(PROMPT, temperature=5, max_tokens=12)
    assert client.generate(PROMPT, temperature=5, max_tokens=12, seed=first.seed).text == first.text


def test_chat(client):
    plain = client.chat(messages=MESSAGES, **GREEDY)
    assert (plain.text, plain.prompt_tokens) == (CHAT_ANSWER, 20)
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    offered = client.chat(MESSAGES, **GREEDY, tools=tools, chat_template_kwargs={"preface": "pre"})
    assert offered.prompt_tokens == 20 + len("pre[f]")


def test_streams(client):
    with client.stream(prompt=PROMPT, **GREEDY, logprobs=1, seed=7) as stream:
        chunks = list(stream)
    assert "".join(chunk.text for chunk in chunks) == ANSWER
    for name in ("token_ids", "logprobs", "top_logprobs"):
        assert_matches([item for chunk in chunks for item in getattr(chunk, name)], CHOICE[name])
    assert_has(chunks[-1], tprank.Chunk, USAGE | {"index": 0, "finish_reason": "length"})

    stream = client.stream_chat(messages=MESSAGES, **GREEDY)
    assert CHAT_ANSWER.startswith(next(stream).text)
    stream.close()
    assert list(stream) == []


def test_score(client):
    score = client.score(prompt=PROMPT, continuation=ANSWER, logprobs=1, truncate=True, timeout=PATIENCE)
    fields = {name: CHOICE[name] for name in ("token_ids", "logprobs", "top_logprobs")}
    assert_has(score, tprank.Score, fields | {"total": sum(ANSWER_LOGPROBS)})
    assert_has(client.score(PROMPT), tprank.Score, {"token_ids": PROMPT_IDS[1:], "top_logprobs": None})


def test_lists_keep_their_order_and_place_their_errors(client):
    good, bad = client.generate([PROMPT, [10**6]], **GREEDY, return_exceptions=True)
    assert (good.text, type(bad)) == (ANSWER, tprank.InvalidRequest)
    with pytest.raises(tprank.InvalidRequest) as raised:
        client.generate([PROMPT, [10**6]], **GREEDY)
    assert (raised.value.index, raised.value.field) == (1, "prompt")
    assert [one.text for one in client.chat([MESSAGES] * 2, **GREEDY, return_exceptions=True)] == [CHAT_ANSWER] * 2
    assert [one.token_ids for one in client.score(PROMPT, ["a", "b"], return_exceptions=True)] == [[97], [98]]


def test_tokens(client):
    assert client.tokenize(text=PROMPT) == PROMPT_IDS
    assert client.detokenize(ids=PROMPT_IDS) == PROMPT
    assert client.pieces(ids=[BOS, 0xC3]) == ["<s>", b"\xc3"]


def test_info_and_stats(client):
    sampling = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.1}
    known = {
        "model": DECODER,
        "revision": COMMIT,
        "fingerprint": "843bdff8e384a441",
        "family": "llama",
        "kind": "decoder",
        "path": "native",
        "device": "cpu",
        "weights": "float32",
        "kv_dtype": "float32",
        "max_context": 512,
        "vocab_size": 259,
        "kv_cache_tokens": 8192,
        "max_batch_tokens": 128,
        "chat_template": True,
        "tools": True,
        "images": None,
        "defaults": sampling | {"eos_token_ids": [EOS]},
    }
    info = client.info()
    assert_matches(info, INFO | known)
    assert {"generate", "score"} <= set(info["serves"])
    assert_matches(info["ranks"], [{"rank": 0, "threads": 1, "heads": [0, 2]}, {"rank": 1, "heads": [2, 4]}])
    assert_matches(client.stats(), STATS | {"kv_tokens_total": 8192, "draining": False})


def test_embed(encoder_client):
    vector = encoder_client.embed(texts=PROMPT)
    assert (vector.shape, vector.dtype) == ((WIDTH,), np.float32)
    assert_matches(vector[:4].tolist(), EMBEDDING_START)
    vectors, tokens = encoder_client.embed([PROMPT_IDS, "a" * 99], truncate=True, timeout=PATIENCE, return_usage=True)
    assert (vectors.shape, vectors[0].tolist(), tokens) == ((2, WIDTH), vector.tolist(), 5 + 64)
    good, bad = encoder_client.embed([PROMPT, "a" * 99], prompt_name="query", return_exceptions=True)
    assert (good.tolist(), type(bad)) == (encoder_client.embed(f"query: {PROMPT}").tolist(), tprank.InvalidRequest)


def test_classify(encoder_client):
    assert_matches(encoder_client.classify(texts=PROMPT), SCORES)
    found = encoder_client.classify([("a", "b")], logits=True, return_exceptions=True, return_usage=True)
    assert_matches(found, ([{"bad": -1.2260, "fair": 1.1603, "good": -0.1445}], 4))


def test_an_encoders_info(encoder_client):
    known = {"kind": "encoder", "fingerprint": "0c04cc7e990629c7", "max_context": 64, "embedding_dimensions": WIDTH}
    known |= {"pooling": ["mean"], "prompts": {"query": "query: "}, "labels": LABELS}
    info = encoder_client.info()
    assert_matches(info, ENCODER_INFO | known)
    assert {"embed", "classify"} <= set(info["serves"])


def test_images(vision_model, tmp_path):
    image = Image.new("RGB", (8, 8), "red")
    (path := tmp_path / "red.png").write_bytes(RED_PNG)

    def turn(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": IMAGE_PROMPT}]}]

    with tprank.Client(vision_model) as client:
        images = {"placeholder": "<image>"}
        known = {"fingerprint": "02cbed6ca01be887", "kernels": "native-portable", "images": images}
        assert_matches(client.info(), INFO | known)
        answers = [
            *client.generate([(IMAGE_PROMPT, form) for form in (image, np.array(image), path, RED_PNG)], **GREEDY),
            client.generate(IMAGE_PROMPT, images=[RED_URL], **GREEDY),
            client.chat(turn({"type": "image", "image": image}), **GREEDY),
            client.chat(turn({"type": "image_url", "image_url": {"url": RED_URL}}), **GREEDY),
            client.chat(turn({"type": "image"}), images=[image], **GREEDY),
        ]
    assert [answer.text for answer in answers] == [IMAGE_ANSWER] * 8


def test_the_async_client(decoder):
    async def program():
        async with tprank.AsyncClient(target=decoder, timeout=PATIENCE) as client:
            await client.wait_ready(timeout=PATIENCE)
            assert (await client.generate(prompt=PROMPT, return_exceptions=False, **GREEDY)).text == ANSWER
            assert (await client.chat(messages=MESSAGES, return_exceptions=False, **GREEDY)).text == CHAT_ANSWER
            score = await client.score(prompt=PROMPT, continuation=ANSWER, return_exceptions=False)
            assert_matches(score.logprobs, ANSWER_LOGPROBS)
            async with client.stream(prompt=PROMPT, **GREEDY) as stream:
                assert "".join([chunk.text async for chunk in stream]) == ANSWER
            stream = client.stream_chat(messages=MESSAGES, **GREEDY)
            assert CHAT_ANSWER.startswith((await anext(stream)).text)
            await stream.aclose()
            assert await client.tokenize(text=PROMPT) == PROMPT_IDS
            assert (await client.detokenize(ids=[97]), await client.pieces(ids=[97])) == ("a", [b"a"])
            assert_matches((await client.info(), await client.stats()), (INFO, STATS))
            await client.close()

    asyncio.run(program())


def test_the_async_client_of_an_encoder(encoder):
    async def program():
        options = {"texts": [PROMPT], "return_exceptions": False, "return_usage": True}
        async with tprank.AsyncClient(encoder.endpoint_file) as client:
            vectors, tokens = await client.embed(**options)
            assert_matches((vectors[0, :4].tolist(), tokens), (EMBEDDING_START, 5))
            assert_matches(await client.classify(**options), ([SCORES], 5))

    asyncio.run(program())


def test_a_server(encoder):
    endpoint = read_json(encoder.endpoint_file)
    assert_has(encoder, tprank.Server, {"endpoint_file": Path, "base_url": endpoint["http"]})
    assert (encoder.api_key, endpoint["name"], endpoint["keys"], callable(encoder.stop)) == ("chosen", None, None, True)
    with encoder.client(timeout=PATIENCE) as client:
        assert client.info()["version"] == tprank.__version__


def test_targets(decoder, encoder, monkeypatch):
    def kind(*target):
        with pickle.loads(pickle.dumps(tprank.Client(*target))) as client:
            return client.info()["kind"]

    address = read_json(encoder.endpoint_file)["replicas"][0]["address"]
    assert [kind(), kind("pinned"), kind(decoder), kind(str(decoder)), kind(address)] == ["decoder"] * 4 + ["encoder"]
    monkeypatch.setenv("TPRANK_CONNECT", str(encoder.endpoint_file))
    assert kind() == "encoder"


@pytest.mark.parametrize("name", [*ERROR_NAMES, "StartupError"])
def test_errors_have_one_base_and_can_be_pickled(name):
    error = pickle.loads(pickle.dumps(getattr(tprank, name)("why", field="seed")))
    assert (type(error).__name__, "why" in str(error)) == (name, True)
    assert_has(error, tprank.TprankError, {"message": "why", "field": "seed", "index": None})


def test_a_requests_errors(client):
    with pytest.raises(tprank.InvalidRequest) as raised:
        client.generate(PROMPT, temperature=-1)
    assert raised.value.field == "temperature"
    with pytest.raises(tprank.RequestTimeout):
        client.generate(PROMPT, n=16, max_tokens=500, ignore_eos=True, timeout=0.001)


def test_a_connections_errors(decoder):
    with pytest.raises(tprank.Unauthorized), tprank.Client(read_json(decoder)["replicas"][0]["address"]) as keyless:
        keyless.info()
    with pytest.raises(tprank.ServerUnavailable), dead_address() as address:
        asyncio.run(tprank.AsyncClient(address).shutdown())


def test_serve_takes_every_option(tmp_path):
    """An unknown option, or a bad value, would be named before the hostfile that is missing."""
    (template := tmp_path / "template.jinja").write_text("{{ messages }}")
    options = {
        "revision": COMMIT,
        "trust_remote_code": True,
        "chat_template": template,
        "name": "other",
        "ranks": 2,
        "replicas": 2,
        "threads": 1,
        "launcher": "mpirun",
        "launcher_args": "-v",
        "weights": "int8",
        "kv_dtype": "float16",
        "device": "cpu",
        "kernels": "native",
        "collectives": "mpi",
        "max_context": 64,
        "max_batch_tokens": 64,
        "kv_cache_tokens": 64,
        "max_requests": 64,
        "prefix_cache": True,
        "no_prefix_cache": True,
        "speculation": True,
        "no_speculation": True,
        "auth": True,
        "bind": f"ipc://{tmp_path}/s",
        "advertise": "127.0.0.1",
        "endpoint_file": tmp_path / "endpoint.json",
        "key_file": tmp_path / "keys.json",
        "http": "127.0.0.1:0",
        "http_no_auth": True,
        "served_model_name": "served",
        "restarts": 0,
        "stall_timeout": 5,
        "drain_timeout": 1,
        "log_requests": True,
        "quiet": True,
    }
    with pytest.raises(tprank.StartupError, match="absent-hosts"):
        tprank.serve(DECODER, hostfile=tmp_path / "absent-hosts", **options)
