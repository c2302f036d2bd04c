"""`embed` and `classify` through the client. tests/models holds their values to transformers'."""

import asyncio

import numpy as np
import pytest

import tprank


@pytest.fixture
def client(encoder_server):
    with encoder_server.client() as client:
        yield client


def test_a_long_list_keeps_its_order_and_each_texts_bits(client, encoder_server):
    texts = [f"text {number}" + "." * (number % 50) for number in range(500)]
    vectors, tokens = client.embed(texts, return_usage=True)
    assert (vectors.shape, vectors.dtype, tokens) == ((500, 60), np.float32, sum(len(text) + 1 for text in texts))
    for index in (0, 137, 499):
        assert vectors[index].tobytes() == client.embed(texts[index]).tobytes()
        assert vectors[index].tobytes() == client.embed(client.tokenize(texts[index])).tobytes()
    assert client.embed(list(np.array(texts[:2]))).tobytes() == vectors[:2].tobytes()
    assert client.embed([]).shape == (0, 60)

    async def embed():
        async with tprank.AsyncClient(encoder_server.endpoint_file) as other:
            return await other.embed(texts[:20])

    assert asyncio.run(embed()).tobytes() == vectors[:20].tobytes()


def test_a_tuple_is_a_pair_and_a_list_is_several(client):
    pair, several = client.classify(("a", "b")), client.classify(["a", "b", ("a", "b")])
    assert list(pair) == ["bad", "fair", "good"]
    assert sum(pair.values()) == pytest.approx(1)
    assert several == [client.classify("a"), client.classify("b"), pair]


def test_a_bad_text_is_named_by_its_place(client):
    texts = ["fine"] * 40 + ["." * 300, "", None, "fine"]
    results = client.embed(texts, return_exceptions=True)
    assert [result.index for result in results if isinstance(result, tprank.InvalidRequest)] == [40, 41, 42]
    with pytest.raises(tprank.InvalidRequest, match="pass truncate") as caught:
        client.embed(texts)
    assert caught.value.index == 40


def test_each_kind_of_model_refuses_the_others_requests(client, tiny_server):
    with pytest.raises(tprank.InvalidRequest, match="it can embed and classify"):
        client.generate("a")
    with tiny_server.client() as other, pytest.raises(tprank.InvalidRequest, match="serve an encoder"):
        other.embed("a")
