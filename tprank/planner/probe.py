"""The MPI program of `tprank plan`: times the real kernels on weights too large for any cache, and real gathers.

Its arguments are the settings as JSON, the weights' format and the model's width.
"""

import statistics
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tprank.errors import StartupError
from tprank.kernels import dispatch
from tprank.kernels.interface import PANEL, Stored
from tprank.launcher import messages
from tprank.parallel.collectives import connect
from tprank.parallel.group import Group, abort
from tprank.parallel.limits import available_memory
from tprank.parallel.partition import Partition
from tprank.parallel.placement import place
from tprank.planner.costs import BYTES_A_WEIGHT, PROBE_ROWS
from tprank.settings import Settings
from tprank.worker import startup
from tprank.worker.balance import sample_matmul

_BYTES = 256e6
_PRODUCTS_A_THREAD = 2e9  # in one timing, which so takes some hundredths of a second
_GATHERED_BYTES = 1 << 20
_BYTES_BETWEEN_GATHERS = 4e6  # of weights: more than a core's own caches hold
_LINK_ROUNDS, _MATMUL_ROUNDS, _QUICK_ROUNDS = 9, 41, 3


def _seconds(group: Group, works: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """The median time of each work, while every rank does the same.

    The works take turns, so that each is timed over the whole probe, and a busy moment sways none of them.
    """

    def timed(work: Callable[[], object]) -> float:
        group.barrier()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    turns = [[timed(work) for work in works] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _link(
    group: Group, width: int, native: bool, parties: int, rounds: int, matmul: Callable[[], None]
) -> tuple[float, float]:
    """A gather's latency, and its bytes a second, among so many hosts, or ranks of one host.

    The latency is that of a gather after a `matmul`, as in a step, where caches are cold and ranks arrive apart. It is
    the least of the ranks', since the others' includes waiting for a slower one, which the cost model counts itself.
    """
    rows = max(2, min(PROBE_ROWS[-1], _GATHERED_BYTES // (4 * width)))
    collectives, (buffer,) = connect(group, [(rows, width)], native=native)
    columns = Partition.even(width, group.size)

    def gathers(part: Stored, count: int) -> None:
        for _ in range(count):
            collectives.gather(part, columns)

    def after_matmuls(count: int) -> float:
        seconds = 0.0
        for _ in range(count):
            matmul()
            start = time.perf_counter()
            gathers(buffer[:1], 1)
            seconds += time.perf_counter() - start
        return seconds / count

    latency = min(group.exchange(statistics.median(after_matmuls(100) for _ in range(rounds))))
    small, large = _seconds(group, [partial(gathers, buffer[:1], 100), partial(gathers, buffer, 4)], rounds)
    return latency, buffer[1:].nbytes * (parties - 1) / parties / max(large / 4 - small / 100, 1e-9)


def measure(
    group: Group, settings: Settings, threads: int, form: str, width: int, *, quick: bool = False
) -> dict[str, Any]:
    """Every rank's slot, and the link between them. All ranks call it together."""
    name = startup.choose_kernels(group, settings)
    kernels = dispatch.start(name, threads)
    in_bfloat16 = startup.choose_activations(settings.activations, name, form) == "bfloat16"
    memory = available_memory()

    def matmul_of(form: str, rows: int, weights: float) -> tuple[Callable[[], None], int]:
        """A matmul of about so many weights, and how many it has."""
        panels = max(1, int(weights / width / PANEL))
        return sample_matmul(kernels, form, in_bfloat16, rows, width, panels), panels * PANEL * width

    def weights_for(form: str, rows: int) -> float:
        return min(min(_BYTES, memory / 8 / group.size) / BYTES_A_WEIGHT[form], _PRODUCTS_A_THREAD * threads / rows)

    cases = [*((form, rows) for rows in PROBE_ROWS), ("float32", PROBE_ROWS[-1])]
    works, sizes = zip(*(matmul_of(*case, weights_for(*case)) for case in cases), strict=True)
    seconds = _seconds(group, works, _QUICK_ROUNDS if quick else _MATMUL_ROUNDS)
    *seconds_a_weight, float_seconds = (own / size for own, size in zip(seconds, sizes, strict=True))
    slots = group.exchange(
        {
            "host": group.host,
            "cores": threads,
            "host_memory": memory,
            "seconds_a_weight": seconds_a_weight,
            "seconds_a_float_product": float_seconds / PROBE_ROWS[-1],
        }
    )
    hosts = len({slot["host"] for slot in slots})
    parties = hosts if hosts > 1 else group.size
    link = None
    if parties > 1:
        matmul, _ = matmul_of(form, 1, _BYTES_BETWEEN_GATHERS / BYTES_A_WEIGHT[form])
        rounds = _QUICK_ROUNDS if quick else _LINK_ROUNDS
        link = (*_link(group, width, name != dispatch.TORCH, parties, rounds, matmul), parties)
    return {"slots": slots, "link": link, "kernels": name}


def main(group: Group, settings: Settings, form: str, width: int) -> None:
    report = measure(group, settings, place(group, settings.threads).threads, form, width)
    if group.rank == 0:
        messages.emit("measured", **report)


if __name__ == "__main__":
    try:
        given = Settings.model_validate_json(sys.argv[1])
        main(Group(trusted_network=given.trusted_network).by_host(), given, sys.argv[2], int(sys.argv[3]))
    except Exception as error:
        messages.emit("failed", cause=str(error) if isinstance(error, StartupError) else repr(error))
        abort(1)
