"""The srun command line: a replica is one step of the job."""

import os
import re
import subprocess

from tprank.errors import StartupError
from tprank.launcher import environment, events, slurm
from tprank.terminal import one_line

_PLUGINS = ("pmi2", "pmix", "cray_shasta")
_PROBE_SECONDS = 120
_GRES_FLAG = re.compile(r"-G|--gpus|--ntasks-per-gpu|--tres-per-task|--gres(=|$)")


def command(nodes: list[str], cpus: int, *, overlap: bool) -> list[str]:
    """What goes before the program, to start a rank with `cpus` CPUs on each of `nodes`.

    A step takes only its own CPUs, and counts no memory against the job's other steps, so that replicas run side by
    side. With `overlap` it shares CPUs and GPUs too.
    """
    return [
        "srun",
        f"--ntasks={len(nodes)}",
        f"--nodelist={','.join(nodes)}",  # this gives the number of nodes too; Slurm 23.11 refuses --nodes beside it
        "--distribution=arbitrary",
        f"--cpus-per-task={cpus}",  # some releases don't inherit the job's
        *(["--overlap", "--overcommit"] if overlap else ["--exact"]),
        "--mem=0",
        "--kill-on-bad-exit=1",
        "--input=0",
        "--export=ALL",
        "--job-name=tprank",
    ]


def gres_flags(gpus: dict[str, int], job: slurm.Allocation, extra: list[str], *, overlap: bool) -> list[str]:
    """The flags that give a step so many of the job's `gpus` on each of its nodes, unless the user has chosen.

    A step that names no GRES inherits the whole job's request, which fewer nodes can't meet, or which leaves none for
    the node's other steps. One that names any inherits none. srun takes no count for each node, so uneven nodes give
    the smallest, unless a total can mean nothing but all that they have. Slurm refuses that to a step that overlaps.
    One node gets a total too, as Slurm 22.05 holds a count a node against the job's other nodes as well.
    """
    if not any(gpus.values()) or any(_GRES_FLAG.match(word) for word in extra):
        return []
    others = [f"--gres={','.join(job.other_gres)}"] if job.other_gres else []
    if len(gpus) == 1 or (len(set(gpus.values())) > 1 and gpus.items() <= job.gpus.items() and not overlap):
        return [f"--gpus={sum(gpus.values())}", *others]
    return [f"--gpus-per-node={min(gpus.values())}", *others]


def gpu_variables(gpus: dict[str, int]) -> dict[str, str]:
    """A request for GPUs that reaches the srun with which mpirun starts its daemons, on any of the replica's nodes."""
    name = "SLURM_GPUS" if len(gpus) == 1 else "SLURM_GPUS_PER_NODE"
    return {name: str(min(gpus.values()))} if any(gpus.values()) else {}


def plugin(nodes: list[str], job: slurm.Allocation, extra: list[str]) -> list[str]:
    """The flag for a PMI plugin under which MPI joins tasks on `nodes` into one job, unless the user has chosen.

    Only a trial can tell: srun lists plugins that it can't load, and an MPI library doesn't say which it speaks.
    """
    if "SLURM_MPI_TYPE" in os.environ or any(re.match(r"--mpi(=|$)", word) for word in extra):
        return []
    listed = re.findall(r"\w+", slurm.ask("srun", "--mpi=list"))
    pair, faults = nodes[:2], []
    gpus = {node: job.gpus.get(node, 0) for node in pair}
    trial = command(pair, 1, overlap=True) + gres_flags(gpus, job, extra, overlap=True)
    for name in filter(listed.__contains__, _PLUGINS):
        if not (fault := _try([*trial, f"--mpi={name}", *extra], len(pair))):
            return [f"--mpi={name}"]
        faults.append(f"{name}: {fault}")
    raise StartupError(f"none of srun's PMI plugins works with this MPI library ({'; '.join(faults) or 'it has none'})")


def _try(launcher: list[str], tasks: int) -> str | None:
    """What is wrong with a launcher, if anything."""
    try:
        result = subprocess.run(
            [*launcher, *environment.python_command("tprank.rank.probe")],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment.launcher_environment(),
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_SECONDS} s"
    for event in filter(None, map(events.parse, result.stdout.splitlines())):
        if event["event"] == "failed":
            return str(event["cause"])
        return None if event["size"] == tasks else "each task is a job of its own"
    lines = (line.strip("-= ") for line in result.stderr.decode(errors="replace").splitlines())
    return one_line(next(filter(None, lines), f"srun ended with status {result.returncode}"))[:200]
