"""The adapter's proof: a miniature of the model goes the whole way, and must give stock transformers' logits.

Random weights show faults that trained ones may hide until some rare input, and a miniature costs the same few seconds
whatever the model's size and `--weights`.
"""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

from tprank.backends.device import DeviceBackend
from tprank.batch import Batch, Floats
from tprank.errors import StartupError
from tprank.kernels import twins
from tprank.models import configs
from tprank.models.adapter import miniature, stock
from tprank.models.adapter.attention import Window
from tprank.models.adapter.model import declare
from tprank.models.adapter.stock import Unfit
from tprank.models.options import Config
from tprank.models.solo import Solo
from tprank.terminal import one_line
from tprank.weights.checkpoint import Checkpoint

TOLERANCE = 1e-3
"""Of the spread of the logits."""

_LENGTHS = (47, 29)
_CHUNKS = (13, 1, 1, 17, 2, 64)
_MOST_WEIGHTS = 200_000_000
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "attention"}


def prove(config: Config, trust_remote_code: bool) -> set[str]:
    """Returns the kinds of module that a forward calls."""
    try:
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not (
            trust_remote_code and configs.brings_code(config.to_dict())
        ):
            raise Unfit("transformers has no causal language model of this type")
        if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _ATTENTION_LAYERS:
            raise Unfit(f"it has layers of the kind {', '.join(sorted(map(str, others)))}")
        with stock.quiet(), torch.no_grad():
            model, called = _miniature(config, trust_remote_code)
            try:
                _compare(model, trust_remote_code, called)
            except _Differs:  # two experts may be so nearly tied that rounding decides
                miniature.randomise(model, seed=1)
                _compare(model, trust_remote_code, called)
    except Exception as error:  # a model's code fails in its own ways
        raise stock.refusal(config, _cause(error)) from error
    return called


def _cause(error: Exception) -> str:
    if isinstance(error, Unfit):
        return error.message
    if isinstance(error, StartupError):  # of the miniature's checkpoint
        return "its weights are stored in a layout of their own"
    if repr(Window.__name__) in str(error):
        return "its attention applies the mask itself, not through transformers' AttentionInterface"
    return f"it fails on the adapter ({_brief(error)})"


class _Differs(Unfit):
    pass


def _miniature(config: Config, trust_remote_code: bool) -> tuple[Any, set[str]]:
    """The smallest that transformers itself can run."""
    fault = "it stays too large"
    for heads in (2, 4, None):
        try:
            small = miniature.miniature(config, heads)
            if stock.build(small, trust_remote_code, empty=True).num_parameters() <= _MOST_WEIGHTS:
                model = stock.build(small, trust_remote_code)
                miniature.randomise(model, seed=0)
                return model, _called(model)
        except Exception as error:
            fault = _brief(error)
    raise Unfit(f"no miniature of it can be built, to prove the adapter on ({fault})")


def _called(model: Any) -> set[str]:
    called: set[str] = set()
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: called.add(stock.kind_of(name)))
        for name, module in model.named_modules()
    ]
    _stock_logits(model, _probes(model)[0])
    for hook in hooks:
        hook.remove()
    return called


def _compare(model: Any, trust_remote_code: bool, called: set[str]) -> None:
    probes = _probes(model)
    expected = [_stock_logits(model, probe) for probe in probes]
    limit = TOLERANCE * float(expected[0].std())

    def require(got: Floats, wanted: Floats, cause: str) -> None:
        if got.shape != wanted.shape or not np.abs(got - wanted).max() <= limit:
            raise _Differs(cause)

    if any(
        isinstance(module, torch.nn.Conv1d) and stock.kind_of(name) in called for name, module in model.named_modules()
    ):
        raise Unfit("it has recurrent or convolutional layers, whose state the KV cache can't hold")
    half = len(probes[0]) // 2
    require(_stock_logits(model, probes[0][:half]), expected[0][:half], "its attention is not causal")

    with tempfile.TemporaryDirectory(prefix="tprank-") as folder:
        model.save_pretrained(folder)
        blueprint = declare(model.config, Checkpoint(Path(folder)), trust_remote_code, called)
        solo = Solo(blueprint, DeviceBackend(torch.device("cpu"), torch.float32, "float32", twins), "float32", 8)
    expected = [logits[:, : blueprint.vocab_size] for logits in expected]
    require(
        solo.run(_batch([(0, probes[0], 0)])), expected[0], "its layers are not the plain ones that the adapter has"
    )
    done = [0, 0]
    for chunk in _CHUNKS:
        pieces = [(index, probe[done[index] :][: chunk + index], done[index]) for index, probe in enumerate(probes)]
        pieces = [piece for piece in pieces if piece[1]]
        if pieces:
            wanted = np.concatenate([expected[index][start : start + len(tokens)] for index, tokens, start in pieces])
            require(solo.run(_batch(pieces)), wanted, "it takes positions or state from elsewhere than the KV cache")
        done = [start + chunk + index for index, start in enumerate(done)]

    far = _stock_logits(model, probes[0], last_position=blueprint.max_context - 1)[:-1, : blueprint.vocab_size]
    require(far, expected[0][:-1], "its positions change with the longest sequence of a batch")


def _probes(model: Any) -> list[list[int]]:
    vocabulary, context = model.config.get_text_config().vocab_size, stock.max_context(model.config)
    return [
        np.random.default_rng(length).integers(vocabulary, size=min(length, context)).tolist() for length in _LENGTHS
    ]


def _stock_logits(model: Any, tokens: list[int], last_position: int | None = None) -> Floats:
    ids, options = torch.tensor([tokens]), {}
    if last_position is not None:
        options["position_ids"] = torch.tensor([[*range(len(tokens) - 1), last_position]])
    logits: Floats = (
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options).logits[0].numpy()
    )
    return logits


def _batch(pieces: list[tuple[int, list[int], int]]) -> Batch:
    """A piece is a sequence's number, some of its tokens, and the first one's position."""
    tokens = [token for _, piece, _ in pieces for token in piece]
    arrays = (
        tokens,
        [start + offset for _, piece, start in pieces for offset in range(len(piece))],
        np.cumsum([0, *(len(piece) for _, piece, _ in pieces)]),
        [range(index, 8, 2) for index, _, _ in pieces],
        np.zeros((0, 2)),
        range(len(tokens)),
    )
    return Batch(*(np.array(array, np.int32) for array in arrays))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(str(error))[:160]}"
