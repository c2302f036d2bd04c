"""Kernels for checking a model whose activations or KV cache are rounded.

Rounding turns a difference in a value's last bit into one of a whole step, and later layers amplify that. No tight
bound therefore holds between such a model's output and an oracle's. Two hold in its place: every kernel call agrees
with its reference on the same inputs, and the model agrees with the oracle once the rounding is taken out.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import numpy as np

from tprank.batch import Floats, Ints
from tprank.kernels import reference
from tprank.kernels.attention_reference import index_scores
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import STORAGE, ExpertRouting, Kernels, ScaledPages, Stored
from tprank.kernels.reference import relative_error

MATMULS = ("matmul", "matmul_bfloat16", "matmul_float8", "matmul_quantised")
RECURRENT = ("convolve", "scan")
FORWARD_KERNELS = (
    *MATMULS,
    "norm",
    "scale_add",
    "gate",
    *RECURRENT,
    "route",
    "weighted_sum",
    "add_lora",
    "rotation",
    "rotate_and_store",
    "attend",
    "select_positions",
    "attend_selected",
)

TOLERANCE = 1e-3
"""The most `relative_error` between a kernel and its reference, which differ only in the order of float32 sums."""

_NEAR_A_TIE = 1e-4  # as a share of a softmax weight: more than the order of a score's sum can move it


class Audit:
    """Checks kernels: its `kernels` give the `audited` ones' results, and compare each with the reference."""

    def __init__(self, audited: Kernels) -> None:
        self.calls = 0
        self.errors: dict[str, float] = {}  # each kernel's largest `relative_error`
        self._audited = audited
        calls: dict[str, Callable[..., object]] = {name: partial(self._call, name) for name in FORWARD_KERNELS}
        calls["rotate_and_store"], calls["route"] = self._rotate_and_store, self._route
        calls["select_positions"] = self._select_positions
        calls |= {name: partial(self._step_states, name) for name in RECURRENT}
        calls |= {name: partial(self._attend, name) for name in ("attend", "attend_selected")}
        self.kernels = replaced(audited, **calls)

    def _call(self, name: str, out: Floats, *arguments: Any) -> None:
        expected = out.copy()
        getattr(reference, name)(expected, *arguments)  # first, as `out` may be an input too
        getattr(self._audited, name)(out, *arguments)
        if isinstance(visits := arguments[-1], ExpertRouting):  # other ranks may be writing the other columns
            bounds, columns = visits.columns[visits.chosen], np.arange(out.shape[1])
            own = (bounds[:, :1] <= columns) & (columns < bounds[:, 1:])
            out, expected = np.where(own, out, 0), np.where(own, expected, 0)
        self._record(name, relative_error(out, expected))

    def _attend(self, name: str, out: Floats, *arguments: Any) -> None:
        """Beside bfloat16 values, a weight that is near a tie may round either way. That much of an error is none."""
        if not (isinstance(values := arguments[2], np.ndarray) and values.dtype == STORAGE["bfloat16"]):
            self._call(name, out, *arguments)
            return
        low, expected, high = results = np.empty((3, *out.shape), np.float32)
        for result, nudge in zip(results, (1 - _NEAR_A_TIE, 1, 1 + _NEAR_A_TIE), strict=True):
            getattr(reference, name)(result, *arguments, nudge=nudge)
        getattr(self._audited, name)(out, *arguments)
        slack = np.abs(high - expected) + np.abs(low - expected)
        self._record(name, relative_error(out - (out - expected).clip(-slack, slack), expected))

    def _step_states(self, name: str, out: Floats, *arguments: Any) -> None:
        """The reference gets a copy of the states that the rows have."""
        *inputs, states, positions, slots, saves = arguments
        used = np.union1d(slots, saves[saves >= 0])
        expected, copies = out.copy(), states[used]
        renumbered = np.searchsorted(used, slots), np.where(saves < 0, -1, np.searchsorted(used, saves))
        getattr(reference, name)(expected, *inputs, copies, positions, *renumbered)
        getattr(self._audited, name)(out, *arguments)
        flat = (each.reshape(len(used), -1) for each in (states[used], copies))
        self._record(name, max(relative_error(out, expected), relative_error(*flat)))

    def _route(self, weights: Floats, chosen: Ints, *arguments: Any) -> None:
        expected, experts = weights.copy(), chosen.copy()
        reference.route(expected, experts, *arguments)
        self._audited.route(weights, chosen, *arguments)
        self._record("route", relative_error(weights, expected) if np.array_equal(chosen, experts) else np.inf)

    def _select_positions(self, selection: Floats, *arguments: Any) -> None:
        """Of nearly equal scores either may be selected, so the scores are compared, and not their positions."""
        self._audited.select_positions(selection, *arguments)
        error, first, wanted = 0.0, arguments[-2], selection.shape[1]
        for own, scores in zip(selection, index_scores(*arguments), strict=True):
            if len(scores) > wanted:
                selected, best = np.sort(scores.numpy()[own.astype(int) - first]), np.sort(scores.numpy())[-wanted:]
                error = max(error, relative_error(selected, best))
        self._record("select_positions", error)

    def _rotate_and_store(self, qkv: Floats, rotation: Floats | None, slots: Ints, *cache: Any) -> bool:
        expected: list[Any] = [None if half is None else half.copy() for half in cache]
        turned = qkv.copy()
        reference.rotate_and_store(turned, rotation, slots, *expected)
        overflowed = self._audited.rotate_and_store(qkv, rotation, slots, *cache)
        # The cache rounds, so the reference must store the very keys that the kernel turned.
        reference.rotate_and_store(qkv.copy(), None, slots, *expected)
        halves = zip(cache, expected, strict=True)
        pairs = [(qkv, turned)]
        for own, other in halves:
            if isinstance(own, ScaledPages):
                pairs += [(widen(own.codes), widen(other.codes)), (own.scales, other.scales)]
            elif own is not None:
                pairs.append((widen(own), widen(other)))
        self._record("rotate_and_store", max(relative_error(*pair) for pair in pairs))
        return overflowed

    def _record(self, name: str, error: float) -> None:
        self.calls += 1
        self.errors[name] = max(error, self.errors.get(name, 0.0))


def unrounded(kernels: Kernels) -> Kernels:
    """The same kernels, but that all weights multiply the activations as they are."""

    def matmul_float8(out: Floats, x: Floats, pairs: Stored, scales: Floats, span: int, _: bool, *rest: Any) -> None:
        kernels.matmul_float8(out, x, pairs, scales, span, False, *rest)

    return replaced(
        kernels,
        matmul_bfloat16=lambda out, x, pairs, _, *rest: kernels.matmul_bfloat16(out, x, pairs, False, *rest),
        matmul_float8=matmul_float8,
        matmul_quantised=partial(reference.matmul_quantised, rounds=False),
    )


def replaced(kernels: Kernels, **others: Callable[..., object]) -> Kernels:
    """The same kernels, but for `others`."""
    return cast(Kernels, SimpleNamespace(**vars(kernels) | others))
