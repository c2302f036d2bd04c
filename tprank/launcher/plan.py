"""From settings to the command that starts each replica."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from tprank.launcher import environment, hostfile, mpirun
from tprank.settings import Settings


@dataclass(frozen=True)
class Launch:
    command: list[str]  # what goes before the program
    ranks: int
    slot: tuple[int, int]  # it is the i-th of n replicas that must share out the same cores
    host: str | None  # rank 0's host, if we know a name for it that others can dial


def plan(settings: Settings) -> list[Launch]:
    if settings.hostfile:
        placement = hostfile.deal(hostfile.read(settings.hostfile), settings.ranks, settings.replicas)
    else:
        ranks = settings.ranks or max(1, _numa_nodes() // settings.replicas)
        placement = [["localhost"] * ranks] * settings.replicas
    extra = shlex.split(settings.launcher_args)
    return [
        Launch(
            command=mpirun.command(hosts, environment.child_environment()) + extra,
            ranks=len(hosts),
            slot=_slot(placement, index),
            host=None if hosts[0] == "localhost" else hosts[0].rpartition("@")[2],
        )
        for index, hosts in enumerate(placement)
    ]


def _slot(placement: list[list[str]], index: int) -> tuple[int, int]:
    neighbours = [other for other, hosts in enumerate(placement) if set(hosts) & set(placement[index])]
    return neighbours.index(index), len(neighbours)


def _numa_nodes() -> int:
    """One rank a NUMA node keeps each rank's weights in its own memory; threads use the node's cores."""
    lists = Path("/sys/devices/system/node").glob("node[0-9]*/cpulist")
    return sum(1 for cores in lists if cores.read_text().strip()) or 1
