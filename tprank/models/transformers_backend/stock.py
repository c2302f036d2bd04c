"""transformers' module for a config."""

import contextlib
import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from tprank.errors import StartupError
from tprank.models.config import importing
from tprank.models.options import Config, rope_context

_CONTEXT_FIELDS = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "seq_length",
    "max_target_positions",
)
_UNSTATED_CONTEXT = 2048
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn)
_LARGE = 1 << 20

PLAIN: dict[str, Any] = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
"""Options for transformers' simplest code. Its faster experts fail on widths that are no multiple of 16 bytes."""


class Unfit(StartupError):
    """This backend would not compute what transformers computes."""


def refusal(config: Config, cause: str) -> StartupError:
    return StartupError(f"tprank can't serve this {config.model_type} model as transformers would: {cause}")


class _OnMeta(TorchFunctionMode):
    """Inside it, new tensors of these shapes take no memory."""

    def __init__(self, shapes: set[torch.Size]) -> None:
        super().__init__()
        self._shapes = shapes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES and (blank := function(*args, **kwargs | {"device": "meta"})).shape in self._shapes:
            return blank
        return function(*args, **kwargs)


def build(config: Config, trust_remote_code: bool, *, empty: bool = False) -> Any:
    """The module. If `empty`, its parameters take no memory, though its buffers are real."""

    def make() -> Any:
        with quiet(), importing(trust_remote_code):
            model = AutoModelForCausalLM.from_config(
                copy.deepcopy(config), trust_remote_code=trust_remote_code, **PLAIN
            )
        return model.eval().requires_grad_(False)

    def on_meta(module: Any, name: str, parameter: torch.nn.Parameter) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), False)

    if not empty:
        return make()
    # A tensor is allocated before it becomes a parameter, so a first build finds the shapes of the large ones.
    with torch.device("meta"):
        outline = make()
    large = {parameter.shape for parameter in outline.parameters() if parameter.numel() >= _LARGE}
    with (
        _OnMeta(large - {buffer.shape for buffer in outline.buffers()}),
        register_module_parameter_registration_hook(on_meta),
    ):
        return make()


def kind_of(name: str) -> str:
    """A module's name without its layer's or expert's number."""
    return re.sub(r"\d+(?=\.|$)", "", name)


def context(model: Any) -> tuple[int, int]:
    """A module's default context, and its longest."""
    text = model.config.get_text_config()
    lengths = (getattr(text, field, None) for field in _CONTEXT_FIELDS)
    stated: int = next((length for length in lengths if isinstance(length, int) and length > 0), _UNSTATED_CONTEXT)
    default, longest = rope_context(text, stated)
    # A model with a table of positions, such as GPT-J, ignores a rope scaling in its config.
    return default, longest if any(hasattr(module, "rope_type") for module in model.modules()) else default


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence transformers, whose advice is about modules that the user never sees."""
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
