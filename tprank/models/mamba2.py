"""Finds a Mamba2 mixer's tensors, which its families name alike though their configs differ."""

import math
from dataclasses import replace
from typing import NamedTuple

from tprank.kernels.interface import Activation
from tprank.layers.recurrent import Mamba2Spec
from tprank.models.builder import SpecBuilder, interleaved


class Mamba2Sizes(NamedTuple):
    heads: int
    groups: int  # of heads that share B and C
    head_dim: int
    state_dim: int
    taps: int
    activation: Activation
    projection_bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float] | None


def mamba2(builder: SpecBuilder, name: str, sizes: Mamba2Sizes) -> Mamba2Spec:
    modules, heads = replace(builder, bias=sizes.projection_bias), sizes.heads
    values, keys = heads * sizes.head_dim, sizes.groups * sizes.state_dim
    widths = values, values, keys, keys, heads
    gate, value, key, query, step = interleaved(modules.linear(f"{name}.in_proj", sum(widths)), 1, *widths)
    log_rates, step_biases, skips = (
        modules.checkpoint.tensor(f"{name}.{part}", heads) for part in ("A_log", "dt_bias", "D")
    )
    return Mamba2Spec(
        query=query,
        key=key,
        value=value,
        gate=gate,
        step=replace(step, precise=True),
        key_dim=sizes.state_dim,
        convolution=modules.convolution(
            f"{name}.conv1d", values + 2 * keys, sizes.taps, sizes.activation, bias=sizes.convolution_bias
        ),
        first_channels=(values + keys, values, 0),
        log_rates=log_rates,
        step_biases=step_biases,
        skips=skips,
        step_limits=sizes.step_limits or (0.0, math.inf),
        norm=modules.norm(f"{name}.norm", values),
        output=modules.linear(f"{name}.out_proj", inputs=values),
    )
