"""The transformers backend's proof: a miniature of the model must give stock transformers' logits.

Random weights show faults that trained ones may hide until some rare input, and a miniature costs the same few seconds
whatever the model's width and `--weights`. It keeps every layer, since any one may be the one that differs.
"""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
from transformers.modeling_layers import GradientCheckpointingLayer

from tprank.backends.torch.backend import TorchBackend
from tprank.batch import Batch, Floats
from tprank.errors import StartupError
from tprank.kernels import reference
from tprank.models.config import brings_code
from tprank.models.options import Config
from tprank.models.runtime.model_runner import ModelRunner
from tprank.models.transformers_backend import miniature, stock
from tprank.models.transformers_backend.attention import OWN_MASKING, Window
from tprank.models.transformers_backend.model import declare
from tprank.models.transformers_backend.stock import Unfit
from tprank.terminal import one_line
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.source import open_source

TOLERANCE = 1e-3
"""The most that a logit may differ, as a share of the logits' spread."""

_LENGTHS = (47, 29)
_CHUNKS = (13, 1, 1, 17, 2, 64)
_MOST_WEIGHTS = 200_000_000
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}

_Piece = tuple[int, slice]
"""A probe's number, and some of its tokens."""


def prove(config: Config, trust_remote_code: bool) -> set[str]:
    """Prove the transformers backend on a model, or refuse it. Returns the kinds of module that a forward calls."""
    try:
        own_code = trust_remote_code and brings_code(config.to_dict())
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and not own_code:
            if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
                raise Unfit("it is a vision-language model of no native family, and has no causal language model class")
            raise Unfit("transformers has no causal language model of this type")
        if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _PLAIN_LAYERS:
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
        return OWN_MASKING
    return f"it fails on the transformers backend ({_brief(error)})"


class _Differs(Unfit):
    pass


def _miniature(config: Config, trust_remote_code: bool) -> tuple[Any, set[str]]:
    """The smallest miniature that transformers itself can run."""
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
    raise Unfit(f"no miniature of it can be built, to prove the transformers backend on ({fault})")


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
    convolutions = (name for name, module in model.named_modules() if isinstance(module, nn.Conv1d))
    if called.intersection(map(stock.kind_of, convolutions)):
        raise Unfit("it has recurrent or convolutional layers, whose state the KV cache can't hold")
    probes, expected, traces = _probes(model), [], []
    for probe in probes:
        with recording() as recorded:
            expected.append(_stock_logits(model, probe))
        traces.append(recorded)
    limit, length = TOLERANCE * float(expected[0].std()), len(probes[0])

    def require(forward: Callable[[], Floats], pieces: list[_Piece], cause: str, rows: int | None = None) -> None:
        """`forward` must give the logits of `pieces`, or of their first `rows`. It may leave out a head's padding."""
        with following((traces[index], tokens) for index, tokens in pieces):
            got = forward()[:rows]
        wanted = np.concatenate([expected[index][tokens] for index, tokens in pieces])[:rows, : got.shape[-1]]
        if got.shape != wanted.shape or not np.abs(got - wanted).max() <= limit:
            raise _Differs(cause)

    whole, half = [(0, slice(0, length))], slice(0, length // 2)
    require(partial(_stock_logits, model, probes[0][half]), [(0, half)], "its attention is not causal")

    with tempfile.TemporaryDirectory(prefix="tprank-") as folder:
        model.save_pretrained(folder)
        blueprint = declare(model.config, Checkpoint(open_source(Path(folder))), trust_remote_code, called)
        backend = TorchBackend(torch.device("cpu"), torch.float32, "float32", reference)
        runner = ModelRunner.alone(blueprint, backend, "float32", 8)
    require(partial(_stock_logits, model, probes[0], range(length)), whole, "it doesn't count positions from 0")
    require(
        partial(runner.run, _batch(probes, whole)),
        whole,
        "its layers are not the plain ones that the transformers backend has",
    )
    for pieces in _steps(probes):
        cause = "it takes positions or state from elsewhere than the KV cache"
        require(partial(runner.run, _batch(probes, pieces)), pieces, cause)

    far = [*range(length - 1), blueprint.context_limit - 1]
    cause = "its positions change with the longest sequence of a batch"
    require(partial(_stock_logits, model, probes[0], far), whole, cause, rows=length - 1)


def _steps(probes: list[list[int]]) -> Iterator[list[_Piece]]:
    """The probes side by side, in chunks of unlike sizes."""
    done = [0] * len(probes)
    for chunk in _CHUNKS:
        ends = [min(done[index] + chunk + index, len(probe)) for index, probe in enumerate(probes)]
        if pieces := [(index, slice(done[index], end)) for index, end in enumerate(ends) if end > done[index]]:
            yield pieces
        done = ends


def _probes(model: Any) -> list[list[int]]:
    vocabulary, context = model.config.get_text_config().vocab_size, stock.context(model)[0]
    return [
        np.random.default_rng(length).integers(vocabulary, size=min(length, context)).tolist() for length in _LENGTHS
    ]


def _stock_logits(model: Any, tokens: list[int], positions: Iterable[int] | None = None) -> Floats:
    ids = torch.tensor([tokens])
    options = {} if positions is None else {"position_ids": torch.tensor([list(positions)])}
    output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **options)
    return np.asarray(output.logits[0])


def _batch(probes: list[list[int]], pieces: list[_Piece]) -> Batch:
    tokens = [token for index, piece in pieces for token in probes[index][piece]]
    arrays = (
        tokens,
        [position for _, piece in pieces for position in range(piece.start, piece.stop)],
        np.cumsum([0, *(piece.stop - piece.start for _, piece in pieces)]),
        [range(index, 8, 2) for index, _ in pieces],
        np.zeros((0, 2)),
        range(len(tokens)),
    )
    return Batch(*(np.array(array, np.int32) for array in arrays))


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {one_line(str(error))[:160]}"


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
    """Holds the one forward that runs inside to a reference. Its tokens are those of `pieces`, end to end.

    In a deep model with random weights each layer magnifies the rounding of those before it, until two correct forwards
    share no digit. So wherever a layer's output is the reference's but for rounding, the next layer is given the
    reference's. Any larger difference is left to reach the logits.
    """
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
