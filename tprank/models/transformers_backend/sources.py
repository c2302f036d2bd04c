"""Where in a checkpoint a module's weights lie, by transformers' own rules for older names and layouts."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from tprank.errors import StartupError
from tprank.kernels.tensors import as_tensor
from tprank.layers.moe import Experts
from tprank.models.builder import unstack
from tprank.models.transformers_backend.stock import Unfit
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.formats.scaled import UNNEEDED
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import Tensor

_CODES = ("qweight", "weight_packed")
_QUANTISED_PARTS = (
    *_CODES,
    "qzeros",
    "scales",
    "g_idx",
    "weight_scale",
    "weight_scale_inv",
    "weight_zero_point",
    "weight_g_idx",
    *UNNEEDED,
)
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Sources:
    def __init__(self, model: Any, stored: Checkpoint) -> None:
        rules, self._wanted = get_model_conversion_mapping(model), model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        names, self._stored = {}, stored
        self._pieces: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        self._converters: dict[str, Any] = {}
        for name in sorted(stored.names(), key=dot_natural_key):
            module, _, part = name.rpartition(".")
            quantised = part in _QUANTISED_PARTS and stored.scheme is not None
            if quantised and not stored.is_quantised(module):
                raise Unfit(f"its quantisation rescales an activation ({name})")
            key = f"{module}.weight" if quantised else name
            target, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, self._wanted)
            if target not in self._wanted and key in self._wanted:
                target, pattern = key, None
            if pattern is None:
                names[name] = target.removesuffix("weight") + part if quantised else target
            else:
                self._converters[target] = next(rule for rule in converters if pattern in rule.source_patterns)
                if not quantised or part in _CODES:
                    self._pieces[target][pattern].append(key)
        self._checkpoint = stored.renamed(lambda name: names.get(name, name))
        ties = dict(getattr(model, "all_tied_weights_keys", None) or {})
        self._partners = {source: target for target, source in ties.items()} | ties

    def matrix(self, name: str, outputs: int, inputs: int, *, bias: bool = False, transposed: bool = False) -> Matrix:
        weight = self._resolve(f"{name}.weight").removesuffix(".weight")
        found = Matrix.find(self._checkpoint, weight, outputs, inputs, transposed=transposed)
        return replace(found, bias=self._checkpoint.tensor(self._resolve(f"{name}.bias"), outputs) if bias else None)

    def are_tied(self, first: str, second: str) -> bool:
        return self._partners.get(f"{first}.weight") == f"{second}.weight"

    def experts(self, name: str, count: int, inner: int, width: int) -> Experts:
        if f"{name}.gate_up_proj" not in self._pieces:
            return unstack(self._checkpoint, name, count, inner, width)
        both, second = self._stacks(f"{name}.gate_up_proj", count), self._stacks(f"{name}.down_proj", count)
        if (len(both), len(second)) != (2, 1):
            raise Unfit(f"the experts of {name} are stored in a layout of their own")

        def find(keys: list[str], outputs: int, inputs: int) -> list[Matrix]:
            return [Matrix.find(self._stored, key.removesuffix(".weight"), outputs, inputs) for key in keys]

        return Experts(find(both[0], inner, width), find(both[1], inner, width), find(second[0], width, inner))

    def whole(self, name: str, *, required: bool) -> list[list[Tensor]] | None:
        """What `read` makes a parameter of: one tensor, or runs of tensors to stack and join."""
        shape = tuple(self._wanted[name].shape)
        if name in self._pieces:
            return [[_plain(self._stored, key) for key in keys] for keys in self._stacks(name, shape[0])]
        if not (required or self._checkpoint.find(self._resolve(name))):
            return None
        return [[_plain(self._checkpoint, self._resolve(name), shape)]]

    def read(self, name: str, runs: list[list[Tensor]]) -> torch.Tensor:
        like = self._wanted[name]
        if name not in self._pieces:
            return as_tensor(runs[0][0].read()).to(like.dtype)
        values = torch.cat(
            [torch.stack([as_tensor(tensor.read()).to(like.dtype) for tensor in run]) for run in runs], 1
        )
        if values.shape != like.shape:
            raise StartupError(f"{name} has the shape {list(values.shape)}, but the model calls for {list(like.shape)}")
        return values

    def _resolve(self, name: str) -> str:
        """A tied tensor may be stored under its partner's name."""
        if name in self._pieces:
            raise self._rearranged(name)
        stored = self._checkpoint.find(name) or self._checkpoint.is_quantised(name.removesuffix(".weight"))
        return name if stored else self._partners.get(name, name)

    def _stacks(self, name: str, count: int) -> list[list[str]]:
        converter = self._converters.get(name)
        if converter is None:
            raise StartupError(f"{self._stored.source.path} lacks the tensors of {name}")
        steps = [type(step).__name__ for step in converter.operations]
        if steps not in _STACKING or [step.dim for step in converter.operations] != [0, 1][: len(steps)]:
            raise self._rearranged(name)
        runs = [self._pieces[name][pattern] for pattern in converter.source_patterns]
        if any(len(run) != count for run in runs):
            raise StartupError(f"{self._stored.source.path} doesn't have {count} experts for {name}")
        return runs

    def _rearranged(self, name: str) -> Unfit:
        steps = ", ".join(type(step).__name__ for step in self._converters[name].operations)
        return Unfit(f"transformers rearranges {name} as it loads it ({steps})")


def _plain(checkpoint: Checkpoint, name: str, shape: tuple[int, ...] | None = None) -> Tensor:
    """A tensor that transformers' own code will compute with. Codes would mean nothing to that."""
    if checkpoint.find(f"{name}_scale_inv") or checkpoint.is_quantised(name.removesuffix(".weight")):
        raise Unfit(f"{name} is quantised, and the model's own code reads it")
    return checkpoint.readable(name, shape)
