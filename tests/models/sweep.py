"""Causal models built tiny and served on 1, 2 and 3 ranks. Each must match transformers, past its windows too, or be
refused. A model is a published config.json, or a type with its default config; by default, every type there is.

python -m tests.models.sweep [CONFIG_FILE | MODEL_TYPE ...]
"""

import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.parallel.jobs import run_job
from tprank.errors import StartupError
from tprank.models import transformers_backend
from tprank.models.config import parse
from tprank.models.registry import check_config, declare
from tprank.models.transformers_backend import miniature, stock
from tprank.weights.source import open_source

PROMPTS = [np.random.default_rng(length).integers(3, 290, size=length).tolist() for length in (75, 32, 9)]
TOLERANCE = 1e-3
LAYERS = 6
LAYER_FIELDS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers")

_HEADS = {"head_dim": 16}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
_MAMBA = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "mamba_n_heads": 4}
MISSING = {
    **dict.fromkeys(["hunyuan_v1_dense", "hunyuan_v1_moe", "ministral"], _HEADS),
    **dict.fromkeys(["deepseek_v2", "dots1"], _EXPERTS),
    **dict.fromkeys(["bamba", "granitemoehybrid"], _MAMBA),
    # With unscaled scores, transformers' float32 is further from its own float64 than the tolerance.
    **{family: {"attention_multiplier": 0.1} for family in ("granitemoe", "granitemoeshared")},
    "gemma4_text": {"head_dim": 32, "global_head_dim": 64},  # unscaled too, and wide heads magnify rounding
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "mamba2": {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "n_groups": 1},
    "nemotron": {"num_key_value_heads": 8},
    "reformer": {"hidden_size": 256, "num_attention_heads": 4},
    "rwkv": {"hidden_size": 64},
    "xlm": {"emb_dim": 64},
    "xlstm": {"hidden_size": 256, "num_heads": 4, "num_hidden_layers": 2},
    "xmod": {"default_language": "en_XX"},
}
"""What some default configs lack, to run at all, in small, or stably."""

_SHARED_KV = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
}
_GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 2,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
PUBLISHED = {
    "gemma3n_text": _SHARED_KV,
    "gemma4": {"text_config": _GEMMA4_MOE, "vision_config": {}},
    "gemma4_text": _SHARED_KV | {"use_double_wide_mlp": True},
    "glm4_moe": {"head_dim": 128, "attention_bias": True, "use_qk_norm": True},
    "lfm2": {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "num_hidden_layers": 16},
}
"""The kinds of layer that published checkpoints have, and default configs don't."""


def shallow(fields):
    depths = {fields[name] for name in LAYER_FIELDS if type(fields.get(name)) is int and fields[name] > LAYERS}
    cut = {}
    for name, value in fields.items():
        if name == "per_layer_config" and value:
            value = {layer: own for layer, own in value.items() if int(layer) < LAYERS}
        elif isinstance(value, dict):
            value = shallow(value)
        elif name in LAYER_FIELDS and value in depths:
            value = LAYERS
        elif isinstance(value, list) and len(value) in depths:
            value = value[:LAYERS]
        elif name == "original_max_position_embeddings" and "llama_4_scaling_beta" in fields:
            value = 16
        cut[name] = value
    return cut


@torch.no_grad()
def build(config, folder):
    """Save a tiny model, and transformers' answers after loading it again."""
    fields = shallow(config.to_dict())
    fields |= {name: value for name, value in (("is_decoder", True), ("is_encoder_decoder", False)) if name in fields}
    config = type(config).from_dict(miniature.shrunk(fields, heads=4))
    if stock.build(config, False, empty=True).num_parameters() > 2e8:
        raise ValueError("too large")
    model = stock.build(config, False)
    miniature.randomise(model, seed=7)
    model.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, **stock.PLAIN)
    logits = torch.cat([model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0] for prompt in PROMPTS])
    assert logits.isfinite().all()
    np.save(folder / "expected.npy", logits.log_softmax(-1).numpy())


def job(root):
    """One rank. The proofs have been done, and would take most of the time."""
    from tests.worker import job as lockstep
    from tprank.parallel.group import Group

    group, errors = Group(), {}
    for family, called in json.loads((root / "plan.json").read_text()).items():
        transformers_backend.prove = lambda *_, called=called: set(called)
        worker = lockstep.start(root / family)
        if group.rank:
            worker.follow()
            continue
        got = torch.as_tensor(lockstep.chunked(worker, PROMPTS, 1)).log_softmax(-1).numpy()
        errors[family] = float(np.nan_to_num(np.abs(got - np.load(root / family / "expected.npy")), nan=np.inf).max())
        worker.stop()
    if not group.rank:
        (root / f"{group.size}.json").write_text(json.dumps(errors))


def config_of(model, root):
    """A published config must pass as it is, quantisation and all."""
    if not model.endswith(".json"):
        return AutoConfig.for_model(model, **MISSING.get(model, {}) | PUBLISHED.get(model, {}))
    shutil.copy(model, root / "config.json")
    check_config(root)
    return parse(open_source(root), trust_remote_code=False)


def sweep(models, root):
    """The largest error of each model that is served."""
    plan, prove = {}, transformers_backend.prove
    for model in models:
        name, called = Path(model).name.removesuffix(".json"), []
        transformers_backend.prove = lambda *given, called=called: called.extend(prove(*given)) or set(called)
        try:
            with stock.quiet():
                build(config_of(model, root), root / name)
            outcome, plan[name] = declare(root / name)[2].path, called
        except StartupError as error:
            outcome = f"refused: {str(error).rpartition('would: ')[2]}"
        except Exception as error:
            outcome = f"can't be built tiny: {str(error).strip()[:100]!r}"
        print(f"{name}: {outcome}", flush=True)
    (root / "plan.json").write_text(json.dumps(plan))
    errors = defaultdict(float)
    for ranks in (1, 2, 3):
        run_job(ranks, "tests.models.sweep", "--job", root, timeout=1800)
        for family, error in json.loads((root / f"{ranks}.json").read_text()).items():
            errors[family] = max(errors[family], error)
    return errors


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        sys.exit(job(Path(sys.argv[2])))
    with tempfile.TemporaryDirectory() as folder:
        errors = sweep(sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), Path(folder))
    for name, error in errors.items():
        print(f"{name}: {'within' if error <= TOLERANCE else 'WRONG by'} {error:.1e}")
    sys.exit(max(errors.values(), default=0) > TOLERANCE)
