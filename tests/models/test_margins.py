"""The oracle refuses to answer where rounding could sway it."""

import pytest
import torch

from tests.models.oracle import PROMPTS, generated, load, scores
from tests.tiny import make_checkpoint


@pytest.mark.parametrize("beams", [1, 3])
def test_a_near_tie_between_tokens_is_refused(tmp_path, beams):
    model, prompt = load(make_checkpoint(tmp_path, "llama")).requires_grad_(False), PROMPTS[1]
    options = {"input_ids": torch.tensor([prompt]), "max_new_tokens": 5, "num_beams": beams}
    (tokens,) = generated(model, len(prompt), **options)
    model.lm_head.weight[300] = model.lm_head.weight[tokens[-1]] * (1 - 1e-6)
    with pytest.raises(AssertionError, match="rounding may sway"):
        generated(model, len(prompt), **options)


def test_a_near_tie_between_experts_is_refused(tmp_path):
    model = load(make_checkpoint(tmp_path, "mixtral")).requires_grad_(False)
    router = model.model.layers[1].mlp.gate.weight
    router[0] = router[1] * (1 - 1e-6)
    with pytest.raises(AssertionError, match="rounding may sway"):
        scores(model)
