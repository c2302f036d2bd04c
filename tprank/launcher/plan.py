"""From settings to the mpirun or srun command that starts each replica."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path

from tprank.errors import StartupError
from tprank.launcher import environment, hostfile, slurm
from tprank.launcher.forwarding import Forwarding
from tprank.parallel.placement import allowed_cores, numa_nodes
from tprank.settings import Settings
from tprank.terminal import say

Placement = list[list[str]]  # the host of each rank of each replica


@dataclass(frozen=True)
class Launch:
    """How to start one replica."""

    command: list[str]  # what goes before the program
    hosts: list[str]  # of each rank
    on: "Callable[[list[str]], Launch]"  # the same replica on some of those
    core_share: tuple[int, int]  # it is the i-th of n replicas that must share out the same cores
    host: str | None  # rank 0's host, if we know a name for it that others can dial
    forwarding: Forwarding
    cpus: int | None = None  # a rank's share of a Slurm job
    variables: dict[str, str] = field(default_factory=dict)  # for the launcher's environment

    @property
    def ranks(self) -> int:
        return len(self.hosts)

    @property
    def environment(self) -> dict[str, str]:
        """The launcher's whole environment."""
        return self.forwarding.environment | self.variables


def plan(settings: Settings) -> list[Launch]:
    launches = _launches(settings)
    if settings.advertise and len({launch.host for launch in launches}) > 1:
        raise StartupError("--advertise names one host, but the replicas are on several; leave it out")
    return launches


def _launches(settings: Settings) -> list[Launch]:
    extra = shlex.split(settings.launcher_args)
    if settings.launcher == "srun" and not environment.in_slurm_job():
        raise StartupError("--launcher srun needs a Slurm job: use `sbatch launch/serve.sbatch`, or salloc")
    if settings.launcher == "srun" and settings.hostfile:
        raise StartupError("--launcher srun takes its hosts from the Slurm job; leave --hostfile out")
    if settings.hostfile:
        placement = _placed(hostfile.read(settings.hostfile), settings, spread=False)
    elif environment.in_slurm_job() and (settings.launcher == "srun" or not environment.in_slurm_step()):
        return _plan_job(settings, extra)
    else:  # a task that wants a server of its own keeps to its own CPUs
        placement = _placed({"localhost": numa_nodes(allowed_cores())}, settings, spread=False)
    forwarding = Forwarding.to(chain(*placement), settings)
    return [_on_hosts(hosts, extra, _core_share(placement, index), forwarding) for index, hosts in enumerate(placement)]


def _placed(slots: dict[str, int], settings: Settings, *, spread: bool) -> Placement:
    ranks = settings.ranks or len(settings.shares or ())
    return place_ranks(slots, ranks, settings.replicas, spread=spread, least=settings.stages)


def _on_hosts(hosts: list[str], extra: list[str], core_share: tuple[int, int], forwarding: Forwarding) -> Launch:
    first = None if hosts[0] == "localhost" else hosts[0].rpartition("@")[2]
    again = partial(_on_hosts, extra=extra, core_share=core_share, forwarding=forwarding)
    return Launch(_mpirun_command(hosts, forwarding.names) + extra, hosts, again, core_share, first, forwarding)


def _plan_job(settings: Settings, extra: list[str]) -> list[Launch]:
    allocation = slurm.Allocation.of_this_job()
    placement = _placed(allocation.slots, settings, spread=True)
    ranks_on = Counter(chain(*placement))
    share = {node: allocation.cpus[node] // ranks for node, ranks in ranks_on.items()}
    gpus = [_gpu_shares(nodes, ranks_on, allocation.gpus) for nodes in placement]
    short_of_gpus = any(sum(shares.get(node, 0) for shares in gpus) > held for node, held in allocation.gpus.items())
    overlap = 0 in share.values() or short_of_gpus or environment.step_holds_cpus()
    forwarding = Forwarding.to(chain(*placement), settings)
    plugin = _plugin(settings, placement[0], allocation, extra, forwarding)

    def launch(index: int, nodes: list[str], *, overlap: bool) -> Launch:
        cpus, own_gpus = max(1, min(share[node] for node in nodes)), {node: gpus[index][node] for node in nodes}
        variables = {}
        if plugin is None:
            command, variables = _mpirun_command(nodes, forwarding.names), slurm.gpu_variables(own_gpus)
        else:
            command = slurm.srun_command(nodes, cpus, overlap=overlap) + plugin
            command += slurm.gres_flags(own_gpus, allocation, extra, overlap=overlap)
        host = slurm.address_of(nodes[0])
        again = partial(launch, index, overlap=True)  # a step on a lost node holds its CPUs until Slurm gives that up
        return Launch(command + extra, nodes, again, _core_share(placement, index), host, forwarding, cpus, variables)

    return [launch(index, nodes, overlap=overlap) for index, nodes in enumerate(placement)]


def _gpu_shares(nodes: list[str], ranks_on: Counter[str], held: dict[str, int]) -> dict[str, int]:
    """A replica's GPUs on each of its nodes, in proportion to its ranks there; where that makes none, all of them."""
    return {
        node: held.get(node, 0) * ranks // ranks_on[node] or held.get(node, 0) for node, ranks in Counter(nodes).items()
    }


def _plugin(
    settings: Settings, nodes: list[str], job: slurm.Allocation, extra: list[str], forwarding: Forwarding
) -> list[str] | None:
    """srun's flag for its PMI plugin, or None where mpirun is to start the ranks."""
    if settings.launcher == "mpirun":
        return None
    try:
        return slurm.pmi_plugin(nodes, job, extra, forwarding.environment)
    except StartupError as error:
        if settings.launcher == "srun" or extra:  # the user's words are meant for srun
            raise StartupError(f"{error}; try --launcher mpirun") from None
        say(f"tprank: {error}, so mpirun starts the ranks")
        return None


def place_ranks(slots: dict[str, int], ranks: int | None, replicas: int, *, spread: bool, least: int = 1) -> Placement:
    """Assign the ranks to hosts in order, so that a replica spans as few hosts as it can.

    Spare slots are those at the end, unless `spread` asks that every host be used alike. Ranks beyond the slots are
    always spread.
    """
    hosts = [host for host, count in slots.items() for _ in range(count)]
    ranks = ranks or max(least, len(hosts) // replicas)
    total = ranks * replicas
    if spread or total > len(hosts):
        hosts = [hosts[index * len(hosts) // total] for index in range(total)]
    return [hosts[first : first + ranks] for first in range(0, total, ranks)]


def _core_share(placement: Placement, index: int) -> tuple[int, int]:
    """A replica's part of the cores. Replicas that share a host, directly or through others, divide them alike."""
    hosts = set(placement[index])
    while (reach := {host for other in placement if hosts & set(other) for host in other}) != hosts:
        hosts = reach
    neighbours = [other for other, theirs in enumerate(placement) if theirs[0] in hosts]
    return neighbours.index(index), len(neighbours)


def _find_mpirun() -> str:
    """The mpirun of the library that mpi4py will load: the one beside Python, unless MPI4PY_LIBMPI picks another."""
    if chosen := os.environ.get("TPRANK_MPIRUN"):
        if found := shutil.which(chosen):
            return found
        raise StartupError(f"TPRANK_MPIRUN is {chosen!r}, which is not a program")
    beside = Path(sys.executable).parent
    elsewhere = [folder for folder in os.get_exec_path() if Path(folder) != beside]
    folders = [*elsewhere, str(beside)] if os.environ.get("MPI4PY_LIBMPI") else [str(beside), *elsewhere]
    if found := shutil.which("mpirun", path=os.pathsep.join(folders)):
        return found
    raise StartupError("there is no mpirun: load your site's MPI module, or run `pip install mpich`")


def _mpirun_command(hosts: list[str], forwarded: list[str]) -> list[str]:
    """What goes before the program, to start one rank on each of `hosts` under MPICH, a relative or Open MPI."""
    mpirun = _find_mpirun()
    try:
        version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False).stdout
    except OSError as error:
        raise StartupError(f"can't run {mpirun}: {error.strerror}") from None
    counts = ",".join(f"{host}:{count}" for host, count in Counter(hosts).items())
    words = [mpirun, "-n", str(len(hosts))]
    if "Open MPI" in version or "OpenRTE" in version:
        # Ranks bind themselves, to their whole share of the cores rather than to one.
        words += ["--host", counts, "--oversubscribe", "--bind-to", "none"]
        words += ["--allow-run-as-root"] if os.geteuid() == 0 else []
        return words + [word for name in forwarded for word in ("-x", name)]
    return words + ["-hosts", counts] + (["-launcher", "fork"] if set(hosts) == {"localhost"} else [])
