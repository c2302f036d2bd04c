"""Reranking, shorter embeddings, and a server that truncates."""

import json

import numpy as np
import pytest

import tprank
from tests.gateway.conftest import Api
from tests.gateway.test_http import fetch
from tests.models.encoders import logits, make_encoder, write_modules
from tests.models.oracle import assert_near
from tests.support import ANY_PORT

DOCUMENTS = ["Berlin is large.", "Paris is old.", "x " * 300, "Cork"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = make_encoder(tmp_path_factory.mktemp("reranker"), id2label={0: "fit"})
    write_modules(folder, ("Pooling", {"embedding_dimension": 60}), ("Normalize", None))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with tprank.serve(folder, ranks=1, truncate=True, http=ANY_PORT, quiet=True) as server:
        yield server


def test_documents_come_best_first(server, folder):
    scores = logits(folder, [["Where?", text] for text in DOCUMENTS], truncation=True, max_length=200).sigmoid()[:, 0]
    with server.client() as client:
        ranked = client.rerank("Where?", DOCUMENTS)
        assert (client.rerank("Where?", DOCUMENTS, top_n=2), client.rerank("Where?", [])) == (ranked[:2], [])
    assert [index for index, _ in ranked] == scores.argsort(descending=True).tolist()
    assert_near([score for _, score in ranked], scores.sort(descending=True).values, 1e-5)
    body = {"query": "Where?", "documents": [*DOCUMENTS[:2], *({"text": text} for text in DOCUMENTS[2:])], "top_n": 3}
    for path in ("/v1/rerank", "/v2/rerank"):
        results = json.loads(fetch(server.base_url, server.api_key, path, body)[1])["results"]
        expected = [
            {"index": at, "relevance_score": score, "document": {"text": DOCUMENTS[at]}} for at, score in ranked
        ]
        assert results == expected[:3]
    status, text = fetch(server.base_url, server.api_key, "/v1/rerank", body | {"truncate": False})
    assert (status, json.loads(text)["error"]["message"][:19]) == (400, "item 2: documents: ")


def test_only_a_cross_encoder_reranks(encoder_server):
    with encoder_server.client() as client, pytest.raises(tprank.InvalidRequest, match="has 3 labels"):
        client.rerank("Where?", DOCUMENTS[:1])


def test_a_shorter_embedding_is_normalised_if_the_whole_is(server, encoder_server):
    with server.client() as normalising, encoder_server.client() as plain:
        start = normalising.embed("Cork")[:8]
        assert_near(short := normalising.embed("Cork", dimensions=8), start / np.linalg.norm(start), 1e-6)
        assert plain.embed("Cork", dimensions=8).tolist() == plain.embed("Cork")[:8].tolist()
        with pytest.raises(tprank.InvalidRequest, match="dimensions: this model's embeddings have only 60"):
            plain.embed("Cork", dimensions=61)
    assert Api(server, False)("embeddings.create", input="Cork", dimensions=8).data[0].embedding == short.tolist()
