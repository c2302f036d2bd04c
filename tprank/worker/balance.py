"""Each rank's speed, as `--balance` gives it or has it measured, and the stages that follow from that."""

import time
from collections.abc import Callable

import numpy as np

from tprank.backends.device import Device
from tprank.errors import StartupError
from tprank.kernels.interface import PANEL, STORAGE, Activation, Kernels
from tprank.models.blueprint import Blueprint
from tprank.parallel import topology
from tprank.parallel.group import Group
from tprank.parallel.topology import Stage
from tprank.settings import Settings
from tprank.weights.formats.coded import CodedFormat, CodedPanels
from tprank.weights.formats.floats import FloatPanels, compressed
from tprank.weights.formats.interface import Panels
from tprank.weights.formats.registry import TYPICAL
from tprank.weights.memory import Arena
from tprank.worker import startup

_SECONDS = 0.5  # many time slices, so that a core which is shared with other work shows as slow
_ROWS, _WIDTH, _PANELS = 32, 2048, 512
_ONES = {"uint8": 127, "uint16": 0x3F80}  # in E8M0 and in bfloat16


def stages_of(
    group: Group, settings: Settings, blueprint: Blueprint, kernels: Kernels | None, device: Device
) -> list[Stage]:
    """All ranks call it together, and get the same."""
    cut = blueprint.staging
    if settings.stages > 1:
        if cut is None:
            what = f"an {blueprint.kind}" if blueprint.path == "native" else "on the transformers backend"
            raise StartupError(f"needs a decoder of a native family, and this model is {what}", "stages")
        for count, what in ((group.size, "ranks"), (cut.layers, "layers")):
            if settings.stages > count:
                raise StartupError(f"is {settings.stages}, but there are only {count} {what} to share out", "stages")
        if settings.stages > (most := cut.layers - cut.joined + 1):
            shared = f"the last {cut.joined} layers share keys and values"
            raise StartupError(f"is {settings.stages}, but can be at most {most}, since {shared}", "stages")
    speeds = settings.shares or [1.0] * group.size
    if len(speeds) != group.size:
        raise StartupError(f"has {len(speeds)} shares for {group.size} ranks", "balance")
    if settings.balance == "speed" and group.size > 1:
        speeds = _measured_shares(group, settings, blueprint, kernels, device)
    return topology.deal(group.hosts, speeds, settings.stages, *((cut.layers, cut.head, cut.joined) if cut else (1,)))


def _measured_shares(
    group: Group, settings: Settings, blueprint: Blueprint, kernels: Kernels | None, device: Device
) -> list[float]:
    work: Callable[[], object]
    if kernels:
        form = startup.weights_name(startup.weight_bytes(blueprint, settings.weights), settings.weights)
        work = sample_matmul(kernels, form, settings.activations != "float32", _ROWS, _WIDTH, _PANELS)
    else:
        work = _torch_matmul(device)
    speeds = group.exchange(_calls_a_second(group, work))
    names, free = zip(*startup.free_memories(group, device), strict=True)
    size = startup.weight_bytes(blueprint, settings.weights, packed=bool(kernels)).total()
    return topology.by_speed(names, speeds, dict(zip(names, free, strict=True)), size)


def _calls_a_second(group: Group, work: Callable[[], object]) -> float:
    """While every rank does the same, since they may share memory bandwidth."""
    work()
    group.barrier()
    start, calls = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < _SECONDS:
        work()
        calls += 1
    return calls / seconds


def _torch_matmul(device: Device) -> Callable[[], object]:
    import torch

    x = torch.ones(_ROWS, _WIDTH, device=device.name)
    weights = torch.ones(_WIDTH, _PANELS * PANEL, device=device.name)
    return lambda: (x @ weights)[0, 0].item()


def sample_matmul(kernels: Kernels, form: str, rounds: bool, rows: int, width: int, panels: int) -> Callable[[], None]:
    """A call of the matmul for weights of this format, on made-up ones."""
    arena, held = Arena(), TYPICAL[form]
    made_up: Panels
    if isinstance(held, CodedFormat):
        quantised = held.allocate(arena, panels, width)
        quantised.codes.fill(1)  # untouched pages would all be one page of zeros
        for factors in held.factors:
            getattr(quantised, factors).fill(1)
        quantised.scales.fill(_ONES.get(quantised.scales.dtype.name, 1))
        made_up = CodedPanels(quantised, None)
    elif form == "bfloat16":
        pairs = compressed(panels, -(-width // 2), lambda slab, _: slab.fill(_ONES["uint16"] * 0x10001), arena, kernels)
        made_up = FloatPanels(pairs, None)
    else:
        floats = arena.allocate((panels, width, PANEL), STORAGE[form])
        floats.fill(1)
        made_up = FloatPanels(floats, None)
    matmul, weights = made_up.kernel(kernels, rounds)
    out, x = np.empty((rows, panels * PANEL), np.float32), np.ones((rows, width), np.float32)
    return lambda: matmul(out, x, *weights, Activation.IDENTITY, False)
