"""A reference forward's hidden states, which keep rounding from compounding over the layers of another forward.

A deep model with random weights is chaotic: each layer magnifies the rounding of those before it, until two correct
forwards share no digit. So wherever a layer's output is the reference's but for rounding, the next layer is given the
reference's. Any larger difference is left to reach the logits.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from transformers.modeling_layers import GradientCheckpointingLayer

ROUNDING = 1e-4
"""The most that rounding moves one layer's output, as a share of a token's largest value."""

Trace = list[Tensor]
"""Each layer's output [..., tokens, width], in the order of the calls."""


@contextmanager
def recording() -> Iterator[Trace]:
    """The trace of the one forward that runs inside."""
    trace: Trace = []

    def record(module: nn.Module, _: object, output: Any) -> None:
        if (hidden := _hidden_states(module, output)) is not None:
            trace.append(hidden.clone())

    with register_module_forward_hook(record):
        yield trace


@contextmanager
def following(pieces: Iterable[tuple[Trace, slice]]) -> Iterator[None]:
    """Holds the one forward that runs inside to a reference. Its tokens are those of `pieces`, end to end."""
    layers: Iterator[Sequence[Tensor]] = zip(
        *([hidden[..., tokens, :] for hidden in trace] for trace, tokens in pieces), strict=False
    )

    def correct(module: nn.Module, _: object, output: Any) -> None:
        if (hidden := _hidden_states(module, output)) is None or not (parts := next(layers, ())):
            return
        if all(part.shape[:-2] == hidden.shape[:-2] for part in parts):
            wanted = torch.cat(list(parts), dim=-2)
            if wanted.shape == hidden.shape:
                near = (hidden - wanted).abs().amax(-1, True) <= ROUNDING * wanted.abs().amax(-1, True)
                hidden.copy_(torch.where(near, wanted, hidden))

    with register_module_forward_hook(correct):
        yield


def _hidden_states(module: nn.Module, output: Any) -> Tensor | None:
    """A transformer layer's, and None for any other module. transformers derives all its layers from one class."""
    hidden = output[0] if isinstance(output, tuple | list) and output else output
    is_layer = isinstance(module, GradientCheckpointingLayer)
    return hidden if is_layer and isinstance(hidden, Tensor) and hidden.ndim >= 2 else None
