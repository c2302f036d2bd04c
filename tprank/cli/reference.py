"""Stock transformers, as the oracle of `tprank verify`."""

import torch
from transformers import AutoModelForCausalLM

from tprank.settings import Settings
from tprank.weights.hub import fetch


@torch.no_grad()
def reference_logprobs(settings: Settings, sequences: list[list[int]]) -> list[float]:
    """The log-probability of every token but each sequence's first, in float32 on the weights that tprank holds."""
    model = AutoModelForCausalLM.from_pretrained(fetch(settings.model, settings.revision), dtype=torch.float32)
    if settings.weights != "auto":
        for matrix in model.parameters():
            if matrix.ndim == 2:
                matrix.copy_(matrix.to(getattr(torch, settings.weights)))
    values: list[float] = []
    for tokens in map(torch.tensor, sequences):
        logprobs = model(tokens[None]).logits[0, :-1].log_softmax(-1)
        values += logprobs.gather(1, tokens[1:, None])[:, 0].tolist()
    return values
