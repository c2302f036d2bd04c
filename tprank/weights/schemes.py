"""How a checkpoint says that it is quantised. 4-bit AWQ and GPTQ are read; anything else is refused by name."""

from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from tprank.errors import StartupError
from tprank.kernels.interface import GROUP

LAYOUTS = {"awq": ("gemm",), "gptq": ("gptq", "gptq_v2")}
"""The layouts of each method. The first is its default."""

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


@dataclass(frozen=True)
class Scheme:
    method: Literal["awq", "gptq"]
    group_size: int | None  # inputs to a scale; None for whole rows
    ordered: bool  # the inputs were grouped in activation order, which g_idx must then give
    # GPTQ's first format stores each zero point less one. Where one is 0, it matters from what the one was taken.
    zeros_less_one: Literal["nibble", "word"] | None


def read_scheme(config: dict[str, Any]) -> Scheme | None:
    """From the fields of config.json. None if it is not quantised."""
    text = config.get("text_config")
    fields = config.get("quantization_config") or config.get("quantization")
    fields = fields or (text.get("quantization_config") if isinstance(text, dict) else None)
    if not fields:
        return None
    method = fields.get("quant_method") if isinstance(fields, dict) else None
    if method not in ("awq", "gptq"):
        raise StartupError(
            f"this checkpoint is quantised ({method or 'method not named'}), and tprank reads only AWQ and GPTQ: use "
            "the model's 16-bit checkpoint, with --weights int8 or int4"
        )

    def refuse(field: str, reason: str) -> NoReturn:
        raise StartupError(
            f"this {method} checkpoint has {field} = {fields.get(field)!r}, which tprank can't serve: {reason}"
        )

    layouts = {str(fields[field]).lower(): field for field in LAYOUT_FIELDS if fields.get(field)}
    for layout, field in layouts.items():
        if layout not in LAYOUTS[method]:
            refuse(field, f"it reads the layout {' or '.join(LAYOUTS[method])}")
    if len(layouts) > 1:
        refuse("format", f"the config names two layouts, {' and '.join(layouts)}")
    if fields.get("backend") == "llm-awq":
        refuse("backend", "it reads the layout gemm")
    for field, (value, reason) in FIXED.items():
        if fields.get(field) not in (None, value):
            refuse(field, reason)
    rules = fields.get("dynamic") or {}
    if not isinstance(rules, dict) or not all(pattern.startswith("-:") for pattern in rules):
        refuse("dynamic", "rules may leave modules unconverted, but not give them settings of their own")
    size = fields.get("group_size", 128)
    if not isinstance(size, int) or (size != -1 and (size < 1 or size % GROUP)):
        refuse("group_size", f"groups are multiples of {GROUP}, or -1 for whole rows")

    less_one = _subtracts_from(fields) if method == "gptq" and "gptq_v2" not in layouts else None
    ordered = method == "gptq" and bool(fields.get("desc_act"))
    return Scheme(method, None if size == -1 else size, ordered, less_one)


def _subtracts_from(fields: dict[str, Any]) -> Literal["nibble", "word"]:
    """GPTQModel subtracts 0x11111111 from each packed word, so a 0 borrows from the next nibble. AutoGPTQ subtracts
    before it packs.

    GPTQModel signs its files "gptqmodel:VERSION": in `meta.quantizer`, alone or in a list, or in `meta.packer`.
    """
    meta = fields.get("meta")
    entries = [meta.get("quantizer"), meta.get("packer")] if isinstance(meta, dict) else []
    tools = [tool for entry in entries for tool in (entry if isinstance(entry, list) else [entry])]
    return "word" if any(str(tool).lower().partition(":")[0] == "gptqmodel" for tool in tools) else "nibble"
