"""transformers' answers, in the form in which tprank gives them."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from tests.models.margins import DecisiveRouters, decisive_generate
from tests.models.served import score

PROMPTS = [np.random.default_rng(length).integers(2, 290, size=length).tolist() for length in (75, 32, 9)]
SCORES = [score(prompt) for prompt in PROMPTS]

TORCH_PATHS = [{"kernels": "torch"}, {"kernels": "torch", "collectives": "torch"}]
"""Through shared memory, and through gloo."""

WITHOUT_ROUNDING = [
    {"kv_dtype": "float32", "kernels": "native", "wrapper": "unrounded"},
    {"kv_dtype": "float32", "kernels": "torch"},
]
"""Options under which any weights must match transformers. torch widens them. Each native matmul that rounds is held
to its reference on the same inputs, and its rounding of the activations, which would compound, is then taken out."""


def load(folder, kind=AutoModelForCausalLM, **options):
    """With plain attention: the fused one ignores Gemma's cap."""
    return kind.from_pretrained(folder, **{"dtype": torch.float32, "attn_implementation": "eager", **options})


def chosen(logits, tokens):
    """The log-probability that each row of logits gives its token."""
    return logits.log_softmax(-1).gather(1, torch.tensor(tokens)[:, None])[:, 0].numpy()


@torch.no_grad()
def scores(model):
    """What answers SCORES."""
    with DecisiveRouters():
        logits = [model(input_ids=torch.tensor([prompt]), use_cache=False).logits[0, :-1] for prompt in PROMPTS]
    return np.concatenate([chosen(rows, prompt[1:]) for rows, prompt in zip(logits, PROMPTS, strict=True)])


def generated(model, skip, **options):
    """Each returned sequence's tokens after the first `skip`, without the padding after its EOS."""
    ends = np.ravel(options.get("eos_token_id", model.generation_config.eos_token_id))
    rows = [row[skip:] for row in decisive_generate(model, **options).tolist()]
    return [row[: next((i + 1 for i, token in enumerate(row) if token in ends), len(row))] for row in rows]


def assert_near(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
