"""How a checkpoint says that it is quantised. What tprank doesn't read is refused by name."""

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from textwrap import shorten
from typing import Any, Literal, NamedTuple, NoReturn

from tprank.errors import StartupError
from tprank.kernels.codes import Coding
from tprank.kernels.interface import GROUP

LAYOUTS = {"awq": ("gemm",), "gptq": ("gptq", "gptq_v2")}
"""The layouts of AWQ and GPTQ. The first is the default."""

LAYOUT_FIELDS = ("version", "checkpoint_format", "format")

FIXED: dict[str, tuple[object, str]] = {
    "bits": (4, "it reads 4-bit codes"),
    "zero_point": (True, "it reads AWQ with zero points"),
    "pack_dtype": ("int32", "it reads codes that are packed in int32"),
    "is_marlin_format": (False, "it doesn't read the marlin layout"),
    "rotation": (None, "it doesn't rotate activations"),
    "adapter": (None, "it doesn't apply adapters"),
}
"""Fields that must have this value if they have one, and why."""


COMPRESSED = "compressed-tensors"

COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
)

_CODINGS = {("int", 4): Coding.INT4, ("int", 8): Coding.INT8, ("float", 8): Coding.FP8, ("float", 4): Coding.FP4}


class Grid(NamedTuple):
    """A kind of codes, and the block of a matrix that shares a scale. A size of 0 is all of that side."""

    coding: Coding
    outputs: int
    inputs: int
    symmetric: bool = True


@dataclass(frozen=True)
class Scheme:
    method: str
    grids: tuple[Grid, ...]  # a module's tensors tell which is its own
    unconverted: tuple[str, ...] = ()  # patterns of modules. Only `plan` heeds them, since it has no tensors to go by
    ordered: bool = False  # the inputs were grouped in activation order, which g_idx must then give
    # GPTQ's first format stores each zero point less one. Where one is 0, it matters from what the one was taken.
    zeros_less_one: Literal["nibble", "word"] | None = None
    quantises_activations: bool = False  # in the engines that it was made for
    claims_symmetry: bool = False  # GPTQ's `sym`, under which every zero point is 8

    def converts(self, module: str) -> bool:
        return not any(
            re.match(pattern[3:], module) if pattern.startswith("re:") else fnmatchcase(f".{module}.", f"*.{pattern}.*")
            for pattern in self.unconverted
        )


@dataclass(frozen=True)
class _Fields:
    """A method's quantization_config, or a part of it."""

    method: str
    values: dict[str, Any]

    def __getitem__(self, field: str) -> Any:
        return self.values.get(field)

    def refuse(self, field: str, reason: str) -> NoReturn:
        shown = shorten(repr(self[field]), 80, placeholder=" ...")
        raise StartupError(f"this {self.method} checkpoint has {field} = {shown}, which tprank can't serve: {reason}")

    def part(self, field: str) -> "_Fields":
        if not isinstance(self[field], dict):
            self.refuse(field, "it must be an object")
        return _Fields(self.method, self[field])

    def group_size(self) -> int:
        size: int = self.values.get("group_size", 128)
        if not isinstance(size, int) or (size != -1 and (size < 1 or size % GROUP)):
            self.refuse("group_size", f"groups are multiples of {GROUP}, or -1 for whole rows")
        return max(0, size)

    def block(self, field: str) -> tuple[int, int]:
        sizes = self[field]
        is_pair = isinstance(sizes, list) and len(sizes) == 2 and all(type(size) is int and size > 0 for size in sizes)
        if not is_pair or sizes[1] % GROUP:
            self.refuse(field, f"a block is some outputs by a multiple of {GROUP} inputs")
        return sizes[0], sizes[1]

    def unconverted(self) -> tuple[str, ...]:
        lists = (self[field] for field in ("modules_to_not_convert", "ignored_layers", "ignore"))
        found = tuple(str(pattern) for patterns in lists if isinstance(patterns, list) for pattern in patterns)
        try:
            for pattern in found:
                re.compile(pattern[3:] if pattern.startswith("re:") else "")
        except re.error as error:
            self.refuse("ignore", f"{error.pattern!r} is no regular expression: {error}")
        return found


def read_scheme(config: dict[str, Any]) -> Scheme | None:
    """The quantisation scheme in the fields of config.json, or None."""
    text = config.get("text_config")
    given = config.get("quantization_config") or config.get("quantization")
    given = given or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not given:
        return None
    fields = _Fields(str(given.get("quant_method")), given) if isinstance(given, dict) else _Fields("", {})
    match fields.method:
        case "awq" | "gptq":
            return _awq_or_gptq(fields)
        case "fp8" | "fbgemm_fp8":
            return _fp8(fields)
        case "mxfp4":
            return Scheme("mxfp4", (Grid(Coding.FP4, 1, GROUP),), fields.unconverted())
        case "compressed-tensors":
            return _compressed(fields)
    name = ", ".join(str(fields[field]) for field in ("quant_method", "quant_algo") if fields[field])
    raise StartupError(
        f"this checkpoint is quantised ({name or 'method not named'}), and tprank reads only AWQ, GPTQ, FP8, MXFP4 and "
        f"{COMPRESSED}: use the model's 16-bit checkpoint, with --weights int8 or int4"
    )


def _fp8(fields: _Fields) -> Scheme:
    if fields["fmt"] not in (None, "e4m3", "float8_e4m3fn"):
        fields.refuse("fmt", "it reads e4m3")
    if fields["expert_dtype"] not in (None, "fp8"):
        fields.refuse("expert_dtype", "it reads this method's experts in fp8")
    if fields["weight_block_size"]:
        blocks = [fields.block("weight_block_size")]
    else:  # left out, the size is transformers' default, unless the scales show whole tensors or channels
        blocks = [(0, 0), (1, 0), *([] if "weight_block_size" in fields.values else [(128, 128)])]
    grids = tuple(Grid(Coding.FP8, *block) for block in blocks)
    return Scheme(fields.method, grids, fields.unconverted(), quantises_activations=True)


def _compressed(fields: _Fields) -> Scheme:
    if fields["transform_config"]:
        fields.refuse("transform_config", "it doesn't rotate activations")
    if fields["sparsity_config"] and fields.part("sparsity_config")["format"] not in (None, "dense"):
        fields.part("sparsity_config").refuse("format", "it reads sparse weights only if their zeros are stored")
    groups = [fields.part("config_groups").part(name) for name in fields.part("config_groups").values]
    for part in (fields, *groups):
        if part["format"] not in (None, *COMPRESSED_FORMATS):
            part.refuse("format", f"it reads {', '.join(COMPRESSED_FORMATS[:-1])}")
    if fields["quantization_status"] not in (None, "compressed", "frozen"):
        fields.refuse("quantization_status", "it reads weights that were saved compressed")
    grids = tuple(dict.fromkeys(_compressed_grid(group.part("weights")) for group in groups if group["weights"]))
    activations = any(group["input_activations"] or group["output_activations"] for group in groups)
    return Scheme(
        COMPRESSED, grids, fields.unconverted(), quantises_activations=bool(activations or fields["kv_cache_scheme"])
    )


def _compressed_grid(weights: _Fields) -> Grid:
    bits = weights.values.get("num_bits", 8)
    coding = _CODINGS.get((str(weights["type"] or "int").lower(), bits)) if isinstance(bits, int) else None
    if coding is None:
        weights.refuse("num_bits", "it reads integers and floats of 4 or 8 bits")
    if weights["dynamic"]:
        weights.refuse("dynamic", "it reads weights whose scales are stored")
    symmetric = weights["symmetric"] is not False
    if not symmetric and (coding is not Coding.INT4 or weights["strategy"] in ("tensor", "block")):
        weights.refuse("symmetric", "it reads zero points only of 4-bit integers, by group or by channel")
    match weights["strategy"] or ("tensor" if weights["group_size"] is None else "group"):
        case "tensor":
            block = 0, 0
        case "channel":
            block = 1, 0
        case "group":
            block = 1, weights.group_size()
        case "block":
            block = weights.block("block_structure")
        case _:
            weights.refuse("strategy", "it reads tensor, channel, group and block, and not NVFP4's tensor_group")
    return Grid(coding, *block, symmetric)


def _awq_or_gptq(fields: _Fields) -> Scheme:
    method = fields.method
    layouts = {str(fields[field]).lower(): field for field in LAYOUT_FIELDS if fields[field]}
    for layout, field in layouts.items():
        if layout not in LAYOUTS[method]:
            fields.refuse(field, f"it reads the layout {' or '.join(LAYOUTS[method])}")
    if len(layouts) > 1:
        fields.refuse("format", f"the config names two layouts, {' and '.join(layouts)}")
    if fields["backend"] == "llm-awq":
        fields.refuse("backend", "it reads the layout gemm")
    for field, (value, reason) in FIXED.items():
        if fields[field] not in (None, value):
            fields.refuse(field, reason)
    rules = fields["dynamic"] or {}
    if not isinstance(rules, dict) or any(rule and not pattern.startswith("-:") for pattern, rule in rules.items()):
        fields.refuse("dynamic", "rules may leave modules unconverted, but not give them settings of their own")
    less_one = _subtracts_from(fields.values) if method == "gptq" and "gptq_v2" not in layouts else None
    grid = Grid(Coding.INT4, 1, fields.group_size(), symmetric=False)
    ordered = method == "gptq" and bool(fields["desc_act"])
    symmetric = method == "gptq" and fields["sym"] is not False
    return Scheme(method, (grid,), fields.unconverted(), ordered, less_one, claims_symmetry=symmetric)


def _subtracts_from(fields: dict[str, Any]) -> Literal["nibble", "word"]:
    """GPTQModel subtracts 0x11111111 from each packed word, so a 0 borrows from the next nibble. AutoGPTQ subtracts
    before it packs.

    GPTQModel signs its files "gptqmodel:VERSION": in `meta.quantizer`, alone or in a list, or in `meta.packer`.
    """
    meta = fields.get("meta")
    entries = [meta.get("quantizer"), meta.get("packer")] if isinstance(meta, dict) else []
    tools = [tool for entry in entries for tool in (entry if isinstance(entry, list) else [entry])]
    return "word" if any(str(tool).lower().partition(":")[0] == "gptqmodel" for tool in tools) else "nibble"
