"""Activations, routers and views of arrays, in torch. NumPy holds bfloat16 as uint16."""

from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional

from tprank.batch import Floats
from tprank.kernels.interface import Activation, Router, Stored

ACTIVATIONS: dict[Activation, Callable[[torch.Tensor], torch.Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: lambda x: functional.gelu(x, approximate="tanh"),
    Activation.RELU: functional.relu,
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.TANH: torch.tanh,
    Activation.SIGMOID: torch.sigmoid,
    Activation.RELU_SQUARED: lambda x: functional.relu(x).square(),
}


def gated_result(activation: Activation, gates: torch.Tensor, ups: torch.Tensor, limit: float = 0.0) -> torch.Tensor:
    """A gated linear layer's result, with a `limit` as `ExpertRouting` describes it."""
    if limit:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit) + 1
    return ACTIVATIONS[activation](gates) * ups


def expert_chooser(
    router: Router, k: int, put: Callable[[Floats], torch.Tensor]
) -> Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
    """A function from logits to each row's weights and experts [T, k], as in `Kernels.route`.

    `put` makes tensors beside the logits.
    """
    bias, scales = (None if values is None else put(values) for values in (router.bias, router.expert_scales))

    def choose(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(-1)
        ranks = scores + bias if bias is not None else scores if router.sigmoid else logits
        if router.top_groups < router.groups:
            groups = ranks.unflatten(1, (router.groups, -1))
            weak = _best_first(groups.topk(2).values.sum(-1))[:, router.top_groups :]
            ranks = groups.scatter(1, weak[..., None].expand(-1, -1, groups.shape[2]), -torch.inf).flatten(1)
        chosen = _best_first(ranks)[:, :k].sort().values
        weights = scores.gather(1, chosen) + 0 * scores.sum(-1, keepdim=True)  # a NaN, chosen or not, reaches them
        weights = (weights / (weights.sum(-1, keepdim=True) + 1e-20) if router.normalise else weights) * router.scale
        return weights if scales is None else weights * scales[chosen], chosen

    return choose


def _best_first(scores: torch.Tensor) -> torch.Tensor:
    return scores.argsort(dim=-1, descending=True, stable=True)


def as_tensor(array: Stored) -> torch.Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if array.dtype == np.uint16 else tensor


def as_array(tensor: torch.Tensor) -> Stored:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()
