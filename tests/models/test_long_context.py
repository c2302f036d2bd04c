"""A rope scaling lets --max-context pass `max_position_embeddings`, as far as the scaling reaches."""

from copy import deepcopy

import pytest

from tests.models.oracle import SCORES, assert_near, load, scores
from tests.tiny import CONFIGS, edit_json, make_checkpoint
from tprank.errors import StartupError
from tprank.models.registry import declare

PLAIN = {"rope_type": "default", "rope_theta": 500.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 24}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 3.0}
OLMO = CONFIGS["llama"] | {"pad_token_id": None}
WINDOWS = {"sliding_window": 13, "layer_types": ["sliding_attention", "full_attention"]}


def by_layer(rope):
    return {"sliding_attention": PLAIN, "full_attention": rope}


@pytest.mark.parametrize(
    ("family", "config", "rope"),
    [
        ("qwen3", {}, YARN),
        ("gpt_neox", {}, LINEAR),
        ("gemma3_text", {}, by_layer(YARN)),
        ("starcoder2", OLMO, LINEAR),
        ("olmo3", OLMO | WINDOWS, by_layer(YARN)),
    ],
)
def test_scores_match_transformers_past_the_stated_length(ranks, tmp_path, family, config, rope):
    own = deepcopy(rope)  # a config writes into it
    folder = make_checkpoint(tmp_path, family, **config | {"max_position_embeddings": 32, "rope_parameters": own})
    served = ranks.on(2, folder, SCORES, max_context=96)
    assert served.info["path"] == ("adapter" if config else "native")
    assert_near(served.logprobs, scores(load(folder)))
    with pytest.raises(StartupError, match="--max-context is 97, but this model's limit is 96"):
        ranks.on(2, folder, max_context=97)


@pytest.mark.parametrize(
    ("stated", "scaling", "limit"),
    [
        (40960, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),  # Qwen3
        (32768, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}, 131072),  # Qwen2.5
        (32768, {"type": "yarn", "factor": 2.0}, 65536),
        (163840, {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}, 163840),
        (32768, {"type": "dynamic", "factor": 4.0}, 32768),
        (32768, None, 32768),
    ],
)
def test_a_scaling_written_into_config_json_raises_the_limit_and_not_the_default(tmp_path, stated, scaling, limit):
    folder = make_checkpoint(tmp_path, "qwen3")
    old_layout = {"rope_parameters": None, "rope_theta": 1e6, "rope_scaling": scaling}
    edit_json(folder / "config.json", max_position_embeddings=stated, **old_layout)
    blueprint = declare(folder)[2]
    assert (blueprint.max_context, blueprint.context_limit) == (stated, limit)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3_text", {"rope_parameters": by_layer(LINEAR)}),
        ("gptj", {"n_embd": 64, "n_head": 4, "n_layer": 1, "rotary_dim": 8, "n_positions": 512}),
    ],
)
def test_a_length_that_is_scaled_already_or_ends_a_table_stays_the_limit(tmp_path, family, config):
    folder = make_checkpoint(tmp_path, family, **deepcopy(config))
    if family == "gptj":
        edit_json(folder / "config.json", rope_parameters=LINEAR)
    assert declare(folder)[2].context_limit == 512
