"""Fits LoRA adapters to a declared model: what is applied at run time, what is merged, and what is refused."""

import hashlib
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from tprank.errors import StartupError
from tprank.kernels.interface import STORAGE
from tprank.layers.lora import LoraSet
from tprank.models.blueprint import Blueprint
from tprank.models.conversion import loaded_names
from tprank.models.pooling import tagger
from tprank.models.pooling.classifier import classifies
from tprank.models.resolved import ResolvedModel, table
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.lora import Lora
from tprank.weights.matrix import Matrix
from tprank.weights.merged import Factors, MergedTensor
from tprank.weights.tensors import Tensor

_TABLE = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
_LANGUAGE_MODEL = re.compile(r"(?<=^model\.)language_model\.|^language_model\.")
_HEAD = "lm_head.weight"
_CONV1D = ("gpt2", "gpt-sw3")


def adapted(
    checkpoint: Checkpoint,
    blueprint: Blueprint,
    declare: Callable[[Checkpoint], Blueprint],
    folders: Path | Mapping[str, Path],
    resolved: ResolvedModel | None,
) -> tuple[Checkpoint, Blueprint]:
    """The model with its adapters. Of a plain one, what can't be applied at run time is merged into the weights."""
    if classifies(checkpoint.source.fields.get("architectures")):
        raise StartupError("an adapter can't be applied to a classifier: use PEFT's merge_and_unload()", "lora")
    if not isinstance(folders, Path):
        if blueprint.path != "native":
            cure = "serve one with a plain --lora PATH"
            raise StartupError(f"adapters by name need a native family, which this model is not of: {cure}", "lora")
        each = [_Fitting(Lora(folder), checkpoint, blueprint, resolved).by_request() for folder in folders.values()]
        return checkpoint, _with_lora(blueprint, tuple(folders), each)
    fitting = _Fitting(Lora(folders), checkpoint, blueprint, resolved)
    factors = fitting.at_run_time()
    if changed := fitting.merged():
        _refuse_changed_tagger(checkpoint.source.fields, changed)
        blueprint = declare(checkpoint := Checkpoint(checkpoint.source, checkpoint.scheme, changed))
    return checkpoint, _with_lora(blueprint, (), [factors])


def _refuse_changed_tagger(fields: dict[str, Any], changed: Iterable[str]) -> None:
    """Rank 0 reads a token classifier's head from the base model's own files."""
    family = fields["model_type"]
    head = tagger.modules(family) if tagger.tags_tokens(family, fields.get("architectures")) else []
    if any(name.partition(".")[0] in head for name in changed):
        raise StartupError("an adapter can't change a token classifier's head: use PEFT's merge_and_unload()", "lora")


def _with_lora(blueprint: Blueprint, names: tuple[str, ...], adapters: list[dict[str, Factors]]) -> Blueprint:
    """A tied head has its table's name, which layers know it by."""
    head = blueprint.lm_head.weight.name if blueprint.lm_head else _HEAD
    weights = {name for factors in adapters for name in factors}
    lora = LoraSet(names, {head if name == _HEAD else name: [each.get(name) for each in adapters] for name in weights})
    size = sum(each.rank * (each.a.shape[1] + each.b.shape[0]) for own in adapters for each in own.values())

    def attach(part: Blueprint) -> Blueprint:
        return replace(
            part,
            lora=lora,
            fit=lambda capacity: replace(part.fit(capacity), adapters=len(names)),
            other_weights=part.other_weights + size * part.layers // blueprint.layers,
        )

    if (staging := blueprint.staging) is None:
        return attach(blueprint)
    return replace(attach(blueprint), staging=staging._replace(cut=lambda layers: attach(staging.cut(layers))))


class _Fitting:
    """One adapter, with the base model's stored name for each tensor that it changes."""

    def __init__(
        self, lora: Lora, checkpoint: Checkpoint, blueprint: Blueprint, resolved: ResolvedModel | None
    ) -> None:
        self._lora, self._family = lora, checkpoint.source.fields["model_type"]
        if lora.config.get("fan_in_fan_out") and self._family not in _CONV1D:
            lora.refuse(f"it has fan_in_fan_out = True, and {self._family} models are not known to have Conv1D layers")
        self._served = {matrix.weight.name for matrix in blueprint.matrices}
        self._adaptable = {matrix.weight.name: matrix for matrix in blueprint.adaptable}
        if head := blueprint.lm_head:
            self._adaptable |= {_HEAD: head, head.weight.name: head}
        self._tensors = dict(checkpoint.stored)
        tables = [tensor for name, tensor in self._tensors.items() if _TABLE.search(name)]
        self._is_tied = not any(name.endswith(_HEAD) for name in (*self._tensors, *self._served)) and len(tables) == 1
        if self._is_tied:
            self._tensors[_HEAD] = replace(tables[0], name=_HEAD)

        stored = sorted({*self._tensors, *self._served})  # a quantised matrix is named as if it were not
        self._names = _match(lora.names, stored, {})
        if len(self._names) < len(set(lora.names)):
            self._names = _match(lora.names, stored, _renamings(checkpoint, resolved, [*stored, *lora.names]))
        for name in lora.names:
            if name not in self._names and name != _HEAD:
                lora.refuse(f"the base model's files have no tensor {name}")

    def at_run_time(self) -> dict[str, Factors]:
        """The factors that layers can apply, by their weight's stored name."""
        factors = {}
        for module in filter(self._is_adaptable, self._lora.modules):
            matrix = self._adaptable[name := self._name_of(module)]
            factors[name] = self._lora.factors(module, *matrix.weight.shape[:: -1 if matrix.transposed else 1])
        return factors

    def by_request(self) -> dict[str, Factors]:
        """`at_run_time`, for an adapter that must leave the weights alone. What tprank doesn't serve is left out."""
        lora = self._lora
        if lora.config.get("use_dora"):
            self._refuse_by_name("it has use_dora")
        for name, tensor in lora.replacements.items():
            old = self._float_tensor(name)
            is_copy = tensor.shape == old.shape and len(old.shape) == 2  # PEFT saves a targeted head's own weights
            if not (is_copy and Matrix.whole(tensor).equals(Matrix.whole(old))):
                self._refuse_by_name(f"it replaces {name}")
        for module in lora.modules:
            if not self._is_adaptable(module) and (lora.is_table(module) or self._name_of(module) in self._served):
                self._refuse_by_name(f"it changes {module}")
        if not (factors := self.at_run_time()):
            lora.refuse("it changes no layer that tprank runs")
        return factors

    def merged(self) -> dict[str, Tensor]:
        """The tensors that the rest of the adapter changes."""
        lora, changed = self._lora, {}
        for name, tensor in lora.replacements.items():
            if tensor.shape != (old := self._float_tensor(name)).shape:
                lora.refuse(f"its {name} has the shape {list(tensor.shape)}, and the base model's {list(old.shape)}")
            changed[old.name] = replace(tensor, name=old.name)
        for module in lora.modules:
            if not self._is_adaptable(module):
                old = self._float_tensor(f"{module}.weight")
                changed[old.name] = self._merge(changed.get(old.name, old), module)
        if self._is_tied and any(_TABLE.search(name) for name in changed):  # the adapter leaves a tied head as it was
            changed.setdefault(_HEAD, self._tensors[_HEAD])
        return changed

    def _name_of(self, module: str) -> str:
        return _HEAD if f"{module}.weight" == _HEAD else self._names[f"{module}.weight"]

    def _is_adaptable(self, module: str) -> bool:
        is_plain = not (self._lora.is_table(module) or self._lora.config.get("use_dora"))
        return is_plain and self._name_of(module) in self._adaptable

    def _float_tensor(self, name: str) -> Tensor:
        found = self._tensors.get(self._names.get(name, name))
        if found is None or found.dtype not in STORAGE:
            self._lora.refuse(f"its change of {name} has to be merged, and the base model's files have no such floats")
        if found.name.endswith("shared.weight"):
            self._lora.refuse(f"it changes {name}, which the encoder and the decoder share")
        return found

    def _merge(self, base: Tensor, module: str) -> MergedTensor:
        # PEFT goes by a layer's class, and saves the last one's as fan_in_fan_out.
        by_input = self._lora.is_table(module) or (self._family in _CONV1D and base.name != _HEAD)
        if len(base.shape) != 2:
            self._lora.refuse(f"{module} is neither a linear layer nor an embedding")
        if self._lora.config.get("use_dora") and by_input:
            self._lora.refuse(f"use_dora is set, and {module} is an embedding or a Conv1D")
        return MergedTensor.of(base, self._lora.factors(module, *base.shape[:: -1 if by_input else 1]), by_input)

    def _refuse_by_name(self, reason: str) -> NoReturn:
        raise StartupError(
            f"requests can't choose the adapter {self._lora.folder}: {reason}, which takes merging it into the "
            "weights. Serve it alone, with a plain --lora PATH"
        )


def _renamings(checkpoint: Checkpoint, resolved: ResolvedModel | None, names: list[str]) -> dict[str, str]:
    """transformers' names. Of a native model rank 0 alone computes them, and they travel with its config."""
    compute = partial(loaded_names, checkpoint.source, names)
    key = f"names {hashlib.sha256(repr(sorted(names)).encode()).hexdigest()}"
    return table(resolved.config, key, compute) if resolved else compute()


def _match(wanted: list[str], stored: list[str], renamings: Mapping[str, str]) -> dict[str, str]:
    """The stored name of each wanted one that has any.

    A trainer may have loaded the model without its head, or its language model alone. So a name may have a first part
    more or less.
    """

    def plain(name: str) -> str:
        return _LANGUAGE_MODEL.sub("", renamings.get(name, name))

    whole = {plain(name): name for name in stored}
    # A multi-token prediction head has `layers.0` too, so the model's own come last and win.
    bare = {name.partition(".")[2]: whole[name] for name in sorted(whole, key=lambda name: name.startswith("model."))}
    found = {
        name: whole.get(own := plain(name)) or bare.get(own) or whole.get(own.partition(".")[2]) for name in wanted
    }
    return {name: match for name, match in found.items() if match}
