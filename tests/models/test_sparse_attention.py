"""DeepSeek-V3.2 and GLM-5, whose tiny models select 11 positions from prompts of up to 75."""

import json

import numpy as np
import pytest

from tests.models.oracle import SCORES, WITHOUT_ROUNDING, assert_near, load, scores
from tests.models.test_hybrids import WORK, answers
from tests.models.test_omissions import warnings
from tests.scaled import Fp8
from tests.tiny import edit_json, make_checkpoint
from tprank.errors import StartupError
from tprank.models.registry import check_config

_ROUTING = {"ep_size": 1, "moe_layer_freq": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_YARN = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 32}
_GLM = {"indexer_rope_interleave": True, "rope_interleave": True, "rope_theta": 1000000}
MODELS = {
    "DeepSeek-V3.2": ("deepseek_v32", {}, {"rope_scaling": _YARN, "rope_theta": 10000}),
    "GLM-5": ("glm_moe_dsa", {}, _GLM),
    "shared indexers": ("glm_moe_dsa", {"num_hidden_layers": 4, "indexer_types": ["full", "shared"] * 2}, _GLM),
}
"""Each one's family, its sizes, and the fields that its config.json is published with."""


def published(folder, name):
    """Without the fields that transformers derives and saves."""
    family, sizes, fields = MODELS[name]
    path = make_checkpoint(folder, family, index_topk=11, **sizes) / "config.json"
    derived = {"layer_types", "mlp_layer_types", "indexer_types", "rope_parameters"} - sizes.keys()
    saved = {field: value for field, value in json.loads(path.read_text()).items() if field not in derived}
    path.write_text(json.dumps(saved | _ROUTING | fields | {"num_nextn_predict_layers": 1}))
    return folder


@pytest.mark.parametrize("name", MODELS)
def test_it_matches_transformers_with_the_same_bits_in_chunks_and_on_any_ranks(ranks, tmp_path, name):
    folder = published(tmp_path, name)
    whole, expected = ranks.on(1, folder, SCORES), scores(load(folder))
    assert (whole.info["path"], warnings(folder)) == ("native", [])
    assert_near(whole.logprobs, expected)
    assert np.abs(scores(load(folder, index_topk=100)) - expected).max() > 0.5
    assert_near(ranks.on(2, folder, SCORES, kernels="torch", max_batch_tokens=19).logprobs, expected)
    assert ranks.on(2, folder, SCORES, max_batch_tokens=1, threads=2).replies == whole.replies
    assert ranks.on(3, folder, SCORES, max_batch_tokens=30, wrapper="audited").replies == whole.replies
    assert ranks.on(4, folder, SCORES, max_batch_tokens=17, hosts="aabb").replies == whole.replies
    stages = MODELS[name][1].get("num_hidden_layers", 2)
    assert ranks.on(4, folder, SCORES, max_batch_tokens=16, stages=stages, hosts="abcc").replies == whole.replies


def test_batches_prefixes_forks_and_preemption_change_no_bit(ranks, tmp_path):
    folder = published(tmp_path, "shared indexers")
    alone = answers(ranks.on(1, folder, *([request] for request in WORK), speculation=False, weights="int8"))
    together = ranks.on(3, folder, WORK, WORK, kv_cache_tokens=208, weights="int8")
    assert answers(together) == alone * 2
    assert together.stats["preemptions"] > 0
    assert any(reply["cached_tokens"] for reply in together.replies)


def test_deepseeks_fp8_has_an_indexer_whose_weights_projection_is_not_quantised(ranks, tmp_path):
    Fp8((16, 32))(folder := published(tmp_path / "model", "DeepSeek-V3.2"))
    served = ranks.on(2, folder, SCORES, **WITHOUT_ROUNDING[0])
    assert served.info["weights"] == "fp8"
    assert_near(served.logprobs, scores(load(folder / "dequantised")))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("DeepSeek-V3.2", "index_topk", 0),
        ("DeepSeek-V3.2", "index_topk", 2**17),
        ("DeepSeek-V3.2", "index_head_dim", 24),
        ("DeepSeek-V3.2", "indexer_rope_interleave", True),
        ("DeepSeek-V3.2", "layer_types", ["full_attention"] * 2),
        ("DeepSeek-V3.2", "sliding_window", 5),
        ("GLM-5", "indexer_rope_interleave", False),
        ("GLM-5", "rope_interleave", False),
        ("GLM-5", "indexer_types", ["shared", "full"]),
    ],
)
def test_what_it_can_not_honour_is_refused_before_the_download(tmp_path, name, field, value):
    edit_json(published(tmp_path, name) / "config.json", **{field: value})
    with pytest.raises(StartupError, match=f"config has {field} = "):
        check_config(tmp_path)
