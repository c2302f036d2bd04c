"""/v1/embeddings."""

import base64

from tprank.errors import InvalidRequest
from tprank.gateway.bodies import EmbeddingBody, several
from tprank.gateway.replies import Json
from tprank.gateway.upstream import Upstream


async def embed(upstream: Upstream, body: EmbeddingBody) -> Json:
    info = await upstream.info(body.model)
    if body.dimensions not in (None, width := info.get("embedding_dimensions", body.dimensions)):
        raise InvalidRequest(f"this model's embeddings have {width}", "dimensions")
    options = body.model_dump(include={"truncate", "prompt_name"})
    vectors, tokens = await upstream.client.embed(several(body.input), return_usage=True, **options)
    if body.encoding_format == "base64":
        values = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    else:
        values = vectors.tolist()
    return {
        "object": "list",
        "model": info["model"],
        "data": [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
