"""How the outputs and manifests of release 0.1.0 are read. They have format 1, like today's, but mean it otherwise."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

GUESSED_CODE_PAGE = "cp1252"
GUESSED_ENCODINGS = ("UTF-8", GUESSED_CODE_PAGE, "utf_16", "utf_32", "utf_16_le", "utf_16_be")
"""What 0.1.0 chose among, without recording its choice. The right one gives the digest that the manifest has."""

_MOST_END_TOKENS = 8


def as_openai_row(row_id: Any, fields: dict[str, Any]) -> tuple[Any, dict[str, Any]] | None:
    """The id and fields that are digested of a JSON row which 0.1.0 took for OpenAI's. None for any other row."""
    if "body" not in fields and "custom_id" not in fields:
        return None
    fields = fields | ({} if row_id is None else {"id": row_id})
    return fields.pop("custom_id", None), fields


def recorded_server(stored: dict[str, Any], weights: dict[str, Any], current: dict[str, Any]) -> dict[str, Any]:
    """A manifest's `server`, with what the first manifests lack. Their releases never rounded to bfloat16."""
    unrecorded = current | ({"activations": "float32"} if current["activations"] == "bfloat16" else {})
    return unrecorded | {"kv_dtype": weights.get("kv_dtype")} | stored


def earlier_weights(current: dict[str, Any], stored: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    """A model's `current` weights, and then what an earlier release may have recorded for them.

    Releases differ in which tokens they take to end a turn. The fingerprint covers the files that name those tokens,
    so other end tokens under the same fingerprint are no other model. Without a manifest, any fewer of them are tried.
    0.1.0's default KV cache was float16 where it is now bfloat16.
    """
    now = current["defaults"].get("eos_token_ids", [])
    guesses = [list(ids) for size in range(len(now)) for ids in combinations(now[:_MOST_END_TOKENS], size)]
    for form in (current, *([current | {"kv_dtype": "float16"}] if current["kv_dtype"] == "bfloat16" else [])):
        yield form
        for ids in [stored.get("defaults", {}).get("eos_token_ids")] if stored else guesses:
            yield form | {"defaults": form["defaults"] | {"eos_token_ids": ids}}
