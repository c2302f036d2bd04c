"""A PEFT LoRA adapter, merged into its base model's tensors as slices of them are read."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any, NoReturn

import numpy as np

from tprank.batch import Floats
from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import PANEL, STORAGE, Activation
from tprank.weights.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from tprank.weights.tensors import Tensor, read_tensors

_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": (None, "CAUSAL_LM", "SEQ_2_SEQ_LM", "FEATURE_EXTRACTION"),
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),  # the others also change the base
}
_HONOURED = ("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "fan_in_fan_out")
_SHOWN_BY_TENSORS = (
    "target_modules",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "modules_to_save",
    "ensure_weight_tying",
)
_NOT_OF_ANSWERS = (
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode", "runtime_config"),
    *("bias", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
)
"""A field that is in none of these lists must be empty."""

_WRAPPERS = re.compile(
    r"\b(base_layer|modules_to_save|default|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
"""What PEFT's own layers, torch.compile, FSDP and activation checkpointing leave in the names of saved tensors."""

_FACTOR = re.compile(r"(.*)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_TABLE = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings)\.weight$")
_HEAD = "lm_head.weight"
_CONV1D = ("gpt2", "gpt-sw3")

_kernels = cache(dispatch.rounder)


@dataclass(frozen=True)
class MergedTensor(Tensor):
    """base + scale * left @ right, read in float32. With `magnitudes` (DoRA), each row is then given its length."""

    base: Tensor = field(repr=False)
    factors: tuple[Tensor, Tensor] = field(repr=False)  # A and B
    scale: float
    by_input: bool  # the base is stored as [inputs, outputs]
    magnitudes: Tensor | None = field(repr=False)

    def read(self, rows: range | None = None) -> Floats:
        rows = range(self.shape[0]) if rows is None else rows
        merged = widen(self.base.read(rows)) + self._change(rows, range(self.shape[1]))
        if self.magnitudes:
            lengths = np.sqrt(np.square(merged, dtype=np.float64).sum(1))
            merged *= (widen(self.magnitudes.read(rows)) / lengths).astype(np.float32)[:, None]
        return merged

    def read_columns(self, columns: range) -> Floats:
        return widen(self.base.read_columns(columns)) + self._change(range(self.shape[0]), columns)

    def sample(self) -> bytes:
        parts = (self.base, *self.factors, *filter(None, [self.magnitudes]))
        return repr(self.scale).encode() + b"".join(part.sample() for part in parts)

    def _change(self, rows: range, columns: range) -> Floats:
        """A slice of the adapter's change, by tprank's own matmul, whose bits don't depend on the slice."""
        a, b = self.factors
        left, right = (a.read().T[rows.start : rows.stop], b.read().T) if self.by_input else (b.read(rows), a.read())
        padded = np.pad(widen(right)[:, columns.start : columns.stop], [(0, 0), (0, -len(columns) % PANEL)])
        panels = np.ascontiguousarray(padded.reshape(len(padded), -1, PANEL).swapaxes(0, 1))
        change = np.empty((len(rows), len(columns)), np.float32)
        _kernels().matmul(change, np.ascontiguousarray(widen(left)), panels, None, Activation.IDENTITY, False)
        return change * np.float32(self.scale)


def merged(stored: dict[str, Tensor], family: str, folder: Path) -> dict[str, Tensor]:
    """A model's tensors, by their stored names, with the adapter in `folder` applied."""
    config, (replacements, modules) = _read_config(folder), _read_weights(folder)
    if config.get("fan_in_fan_out") and family not in _CONV1D:
        _refuse(folder, f"it has fan_in_fan_out = True, and {family} models are not known to have Conv1D layers")
    config["fan_in_fan_out"] = family in _CONV1D  # PEFT goes by a layer's class, and saves the last one's
    base, changed = _Base(stored, folder), {}
    for name, tensor in replacements.items():
        if tensor.shape != (old := base.find(name)).shape:
            _refuse(folder, f"its {name} has the shape {list(tensor.shape)}, and the base model's {list(old.shape)}")
        changed[old.name] = replace(tensor, name=old.name)
    for module, factors in modules.items():
        old = base.find(f"{module}.weight")
        changed[old.name] = _merge(changed.get(old.name, old), module, factors, config, folder)
    if base.head and any(_TABLE.search(name) for name in changed):  # the adapter leaves a tied head as it was
        changed.setdefault(_HEAD, base.head)
    return stored | changed


class _Base:
    """Finds a stored tensor from its name in transformers' model, which may have a first part more or less."""

    def __init__(self, stored: dict[str, Tensor], folder: Path) -> None:
        self._folder, self._tensors = folder, {_plain(name): tensor for name, tensor in stored.items()}
        # A multi-token prediction head has `layers.0` too, so the model's own come last and win.
        names = sorted(self._tensors, key=lambda name: name.startswith("model."))
        self._bare = {name.partition(".")[2]: self._tensors[name] for name in names}
        tables = [tensor for name, tensor in stored.items() if _TABLE.search(name)]
        is_tied = _HEAD not in self._tensors and len(tables) == 1
        self.head = replace(tables[0], name=_HEAD) if is_tied else None

    def find(self, name: str) -> Tensor:
        name = _plain(name)
        found = self._tensors.get(name) or self._bare.get(name) or self._tensors.get(name.partition(".")[2])
        if (found := self.head if name == _HEAD and self.head else found) is None or found.dtype not in STORAGE:
            _refuse(self._folder, f"the base model's files have no float tensor {name}")
        if found.name.endswith("shared.weight"):
            _refuse(self._folder, f"it changes {name}, which the encoder and the decoder share")
        return found


def _plain(name: str) -> str:
    """A tensor's name without what differs between a published file and transformers' model."""
    name = re.sub(r"^backbone\.", "model.", name.replace("vision_tower.vision_model.", "vision_tower."))
    return re.sub(
        r"^model\.(?=vision_tower|multi_modal_projector)|(?<=^model\.)language_model\.|^language_model\.", "", name
    )


def _merge(base: Tensor, module: str, factors: dict[str, Tensor], config: dict[str, Any], folder: Path) -> MergedTensor:
    is_table = "embedding_A" in factors
    a, b = (factors.get(f"embedding_{part}" if is_table else part) for part in "AB")
    by_input = is_table or (config["fan_in_fan_out"] and base.name != _HEAD)
    rank, alpha = _setting(config, "r", "rank_pattern", module), _setting(config, "lora_alpha", "alpha_pattern", module)
    if len(base.shape) != 2:
        _refuse(folder, f"{module} is neither a linear layer nor an embedding")
    outputs, inputs = base.shape[:: -1 if by_input else 1]
    if not a or not b or (a.shape, b.shape) != ((rank, inputs), (outputs, rank)):
        _refuse(folder, f"{module} has no factors of rank {rank} for the base model's {outputs} by {inputs}")
    magnitudes = factors.get("magnitude_vector")
    if config.get("use_dora") and by_input:
        _refuse(folder, f"use_dora is set, and {module} is an embedding or a Conv1D")
    if (magnitudes and magnitudes.shape) != ((outputs,) if config.get("use_dora") else None):
        _refuse(folder, f"the magnitudes of {module} are not those that use_dora calls for")
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    place = base.name, base.path, base.offset, base.size, base.dtype, base.shape
    return MergedTensor(*place, base, (a, b), scale, by_input, magnitudes)


def _setting(config: dict[str, Any], name: str, patterns: str, module: str) -> Any:
    """The value for one module: that of the first pattern that ends its name, or the general one."""
    try:
        matches = (
            value for key, value in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module)
        )
        value = next(matches, config.get(name, 8))
        if math.isfinite(value):
            return value
    except (AttributeError, TypeError, re.error):
        pass
    raise StartupError(f"{ADAPTER_CONFIG} gives {module} no valid {name}, in that field or in {patterns}")


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / ADAPTER_CONFIG)
    if "peft_type" not in config:
        raise StartupError(
            f"{folder / ADAPTER_CONFIG} has no peft_type, so it is another library's adapter, such as MLX's: merge it "
            "into its base model with that library, and serve the result"
        )
    for name, value in config.items():
        is_known = name in (*_HONOURED, *_SHOWN_BY_TENSORS, *_NOT_OF_ANSWERS)
        if value not in _CHOICES[name] if name in _CHOICES else value and not is_known:
            _refuse(folder, f"it has {name} = {shorten(repr(value), 60, placeholder=' ...')}")
    return config


def _read_weights(folder: Path) -> tuple[dict[str, Tensor], dict[str, dict[str, Tensor]]]:
    """Whole tensors that take the place of the base model's, and each module's factors."""
    path = next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).exists()), None)
    if not (tensors := read_tensors(path) if path else []):
        raise StartupError(f"the LoRA adapter {folder} has no weights: {ADAPTER_WEIGHTS[0]} is missing or empty")
    replacements, modules = {}, defaultdict[str, dict[str, Tensor]](dict)
    for tensor in tensors:
        if ".original_module." in tensor.name:  # the untrained twin of a module that was saved whole
            continue
        name = _WRAPPERS.sub("", tensor.name).removeprefix("base_model.model.")
        if tensor.dtype not in STORAGE or tensor.size != math.prod(tensor.shape) * tensor.array_type.itemsize:
            _refuse(folder, f"its {name} is damaged, or is stored as {tensor.dtype} and not as floats")
        if factor := _FACTOR.fullmatch(name):
            modules[factor[1]][factor[2]] = tensor
        else:
            replacements[name] = tensor
    return replacements, modules


def _refuse(folder: Path, reason: str) -> NoReturn:
    raise StartupError(
        f"tprank can't merge the adapter {folder}: {reason}. If this is its base model, merge it with PEFT's "
        "merge_and_unload(), and serve the result"
    )
