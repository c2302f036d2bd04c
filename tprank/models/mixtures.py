"""A layer's experts, as checkpoints store them: a module each, or stacked in two tensors."""

from dataclasses import replace

from tprank.layers.mlp import MixtureSpec
from tprank.models import options
from tprank.models.options import Config
from tprank.models.parts import Parts
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix

Experts = tuple[list[Matrix], list[Matrix], list[Matrix]]
"""Gates, ups and downs."""


def mixture(config: Config, parts: Parts, layer: int, count: int, inner: int, normalise: bool) -> MixtureSpec:
    name, active = f"model.layers.{layer}.mlp", config.num_experts_per_tok
    if not 0 < active <= count:
        options.refuse("num_experts_per_tok", active, f"there are {count} experts")
    router = replace(parts.linear(f"{name}.gate", count), precise=True)
    found = experts(parts, f"{name}.experts", count, inner)
    return MixtureSpec(router, *found, options.activation(config, "hidden_act"), active, normalise)


def experts(parts: Parts, name: str, count: int, inner: int) -> Experts:
    checkpoint = parts.checkpoint
    if checkpoint.find(f"{name}.gate_up_proj"):
        return unstack(checkpoint, name, count, inner, parts.width)
    numbered = checkpoint.find(f"{name}.0.w1.weight") or checkpoint.find(f"{name}.0.w1.qweight")
    gate, up, down = ("w1", "w3", "w2") if numbered else ("gate_proj", "up_proj", "down_proj")
    return (
        [parts.linear(f"{name}.{index}.{gate}", outputs=inner) for index in range(count)],
        [parts.linear(f"{name}.{index}.{up}", outputs=inner) for index in range(count)],
        [parts.linear(f"{name}.{index}.{down}", inputs=inner) for index in range(count)],
    )


def unstack(checkpoint: Checkpoint, name: str, count: int, inner: int, width: int) -> Experts:
    first = checkpoint.tensor(f"{name}.gate_up_proj", count, 2 * inner, width)
    second = checkpoint.tensor(f"{name}.down_proj", count, width, inner)
    both, downs = ([Matrix.whole(stack.at(index)) for index in range(count)] for stack in (first, second))
    return [matrix[:inner] for matrix in both], [matrix[inner:] for matrix in both], downs
