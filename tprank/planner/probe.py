"""The MPI program of `tprank plan`: times the real kernels on weights too large for any cache, and real gathers.

Its arguments are the settings as JSON, the weights' format and the model's width.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.interface import GROUP, PANEL, STORAGE, Activation, Kernels, Stored, groups_for
from tprank.launcher import messages
from tprank.parallel.collectives import connect
from tprank.parallel.group import Group
from tprank.parallel.limits import available_memory
from tprank.parallel.partition import Partition
from tprank.parallel.placement import place
from tprank.planner.costs import BYTES_A_WEIGHT, PROBE_ROWS
from tprank.settings import Settings
from tprank.weights.memory import Arena
from tprank.worker import startup

_BYTES = 256e6
_PRODUCTS_A_THREAD = 2e9  # in one timing, which so takes some hundredths of a second
_ROUNDS = 9


def _seconds(group: Group, work: Callable[[], object]) -> float:
    """The median time of `work`, while every rank does the same."""
    times = []
    for _ in range(_ROUNDS):
        group.barrier()
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _seconds_a_weight(
    group: Group, kernels: Kernels, threads: int, rounds: bool, form: str, width: int, rows: int
) -> float:
    weights = min(_BYTES / BYTES_A_WEIGHT[form], _PRODUCTS_A_THREAD * threads / rows)
    panels, groups, arena = max(1, int(weights / width / PANEL)), groups_for(width), Arena()

    def ones(dtype: Any, *shape: int) -> Stored:
        array = arena.allocate((panels, *shape), np.dtype(dtype))
        array.fill(0x3F803F80 if dtype == np.uint32 else 1)  # untouched pages would all be one page of zeros
        return array

    matmul: Callable[..., None]
    held: tuple[object, ...]
    if form == "bfloat16":
        matmul, held = kernels.matmul_bfloat16, (ones(np.uint32, -(-width // 2), PANEL), rounds)
    elif form in STORAGE:
        matmul, held = kernels.matmul, (ones(STORAGE[form], width, PANEL),)
    else:
        nibbles = form == "int4"
        codes = ones(np.uint8 if nibbles else np.int8, groups * GROUP // (8 if nibbles else 4), PANEL, 4)
        zeros = ones(np.uint8, groups, PANEL) if nibbles else None
        matmul, held = kernels.matmul_quantised, (codes, ones(np.float16, groups, PANEL), zeros, 1, None)
    out, x = np.empty((rows, panels * PANEL), np.float32), np.ones((rows, width), np.float32)
    arguments: tuple[Any, ...] = (out, x, *held, None, Activation.IDENTITY, False)
    return _seconds(group, lambda: matmul(*arguments)) / (panels * PANEL * width)


def _link(group: Group, width: int, native: bool) -> tuple[float, float]:
    """A gather's latency, and its bytes a second."""
    rows = PROBE_ROWS[-1]
    collectives, (buffer,) = connect(group, [(rows, width)], native=native)
    columns = Partition.even(width, group.size)

    def gathers(part: Stored, count: int) -> None:
        for _ in range(count):
            collectives.gather(part, columns)

    small = _seconds(group, partial(gathers, buffer[:1], 100)) / 100
    large = _seconds(group, partial(gathers, buffer, 4)) / 4
    return small, buffer[1:].nbytes * (group.size - 1) / group.size / max(large - small, 1e-9)


def main(group: Group, settings: Settings, form: str, width: int) -> None:
    placement = place(group, settings.threads)
    name = startup.choose_kernels(group, settings)
    rounds = startup.choose_activations(group, settings.activations, name, form) == "bfloat16"
    measure = partial(_seconds_a_weight, group, dispatch.start(name, placement.threads), placement.threads, rounds)
    slots = group.exchange(
        {
            "host": group.host,
            "cores": placement.threads,
            "host_memory": available_memory(),
            "seconds_a_weight": [measure(form, width, rows) for rows in PROBE_ROWS],
            "seconds_a_float_product": measure("float32", width, PROBE_ROWS[-1]) / PROBE_ROWS[-1],
        }
    )
    link = _link(group, width, name != dispatch.TORCH) if group.size > 1 else None
    if group.rank == 0:
        messages.emit("measured", slots=slots, link=link, kernels=name)


if __name__ == "__main__":
    world = Group()
    try:
        main(world, Settings.model_validate_json(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
    except Exception as error:
        messages.emit("failed", cause=str(error) if isinstance(error, StartupError) else repr(error))
        world.abort(1)
