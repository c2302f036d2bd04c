"""Slurm: what the job around this process has been given, and the srun command that makes a replica one step of it."""

import os
import re
import subprocess
from dataclasses import dataclass
from typing import Self

from tprank.errors import StartupError
from tprank.launcher import environment, messages
from tprank.terminal import one_line

_ANSWER_SECONDS = 60
_GPU_REQUEST = re.compile(r"^ +(TresPer\w+=\S*gres[:/]gpu\b|NtasksPerTRES=)", re.MULTILINE)
_GPU_COUNT = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)\(")  # in gpu:4(IDX:0-3), or gpu:a100:1(IDX:0),gpu:t4:1(IDX:1)

_PLUGINS = ("pmi2", "pmix", "cray_shasta")
_PROBE_SECONDS = 120
_GRES_FLAG = re.compile(r"-G|--gpus|--ntasks-per-gpu|--tres-per-task|--gres(=|$)")


@dataclass(frozen=True)
class Allocation:
    """A Slurm job's tasks, CPUs and GPUs, by node."""

    slots: dict[str, int]  # tasks on each node
    cpus: dict[str, int]  # what those tasks may use together
    gpus: dict[str, int]  # of the nodes that have any, if the job asked for some
    other_gres: list[str]  # what else it asked for on each node, such as nic:1

    @classmethod
    def of_this_job(cls) -> Self:
        nodes = _expand(_variable("SLURM_JOB_NODELIST"))
        cpus = _per_node("SLURM_JOB_CPUS_PER_NODE", nodes)
        # A job that asks for no tasks is told that it has one a CPU, but threads serve a node better than ranks.
        counted = "SLURM_NTASKS" in os.environ or "SLURM_NTASKS_PER_NODE" in os.environ
        slots = _per_node("SLURM_TASKS_PER_NODE", nodes) if counted else dict.fromkeys(nodes, 1)
        if counted and (each := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdigit():
            cpus = {node: min(cpus[node], slots[node] * int(each)) for node in nodes}
        # The variables tell only some of what the job asked for, and what its first node got.
        details = ask("scontrol", "--details", "show", "job", os.environ["SLURM_JOB_ID"])
        return cls(slots, cpus, _gpus(details), _other_gres(details))


def address_of(node: str) -> str | None:
    """Where Slurm itself reaches a node. Its name may be an alias that nothing else resolves."""
    try:
        found = re.search(r"\bNodeAddr=(\S+)", ask("scontrol", "--oneliner", "show", "node", node))
    except StartupError:  # a container may have the job's variables, but not Slurm's programs
        return None
    return found and (f"[{found[1]}]" if ":" in found[1] else found[1])


def own_address() -> str | None:
    node = os.environ.get("SLURMD_NODENAME")
    return address_of(node) if node else None


def ask(*command: str) -> str:
    """What one of Slurm's programs prints. Some releases answer on stderr."""
    try:
        result = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_ANSWER_SECONDS, check=False
        )
    except OSError as error:
        raise StartupError(f"this is a Slurm job, but {command[0]} can't be run: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise StartupError(f"`{' '.join(command)}` gave no answer in {_ANSWER_SECONDS} s") from None
    if result.returncode:
        raise StartupError(f"`{' '.join(command)}` failed: {one_line(result.stderr or result.stdout)}")
    return result.stdout or result.stderr


def _variable(name: str) -> str:
    if not os.environ.get(name):
        raise StartupError(f"SLURM_JOB_ID is set, but {name} is not: run this under sbatch or salloc, or unset it")
    return os.environ[name]


def _expand(nodelist: str) -> list[str]:
    """The names in a list such as `n[1-3]`."""
    return ask("scontrol", "show", "hostnames", nodelist).split()


def _gpus(details: str) -> dict[str, int]:
    if not _GPU_REQUEST.search(details):  # an exclusive job holds its nodes' GPUs without having asked
        return {}
    gpus: dict[str, int] = {}
    for nodelist, gres in re.findall(r"^ +Nodes=(\S+) CPU_IDs=.* GRES=(\S+)", details, re.MULTILINE):
        if count := sum(map(int, _GPU_COUNT.findall(gres))):
            gpus |= dict.fromkeys(_expand(nodelist), count)
    return gpus


def _other_gres(details: str) -> list[str]:
    request = re.search(r"^ +TresPerNode=(\S+)", details, re.MULTILINE)
    return re.findall(r"gres[:/](?!gpu\b)([^,]+)", request[1]) if request else []


def _per_node(name: str, nodes: list[str]) -> dict[str, int]:
    """Each node's count in a variable such as `4(x2),1`, which stands for 4, 4 and 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _variable(name))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if len(counts) != len(nodes):
        raise StartupError(f"{name} is {os.environ[name]!r}, which doesn't fit the job's {len(nodes)} nodes")
    return dict(zip(nodes, counts, strict=True))


def srun_command(nodes: list[str], cpus: int, *, overlap: bool) -> list[str]:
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


def gres_flags(gpus: dict[str, int], job: Allocation, extra: list[str], *, overlap: bool) -> list[str]:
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


def pmi_plugin(nodes: list[str], job: Allocation, extra: list[str], variables: dict[str, str]) -> list[str]:
    """The flag for a PMI plugin under which MPI joins tasks on `nodes` into one job, unless the user has chosen.

    Only a trial can tell: srun lists plugins that it can't load, and an MPI library doesn't say which it speaks.
    `variables` are srun's environment.
    """
    if "SLURM_MPI_TYPE" in os.environ or any(re.match(r"--mpi(=|$)", word) for word in extra):
        return []
    listed = re.findall(r"\w+", ask("srun", "--mpi=list"))
    pair, faults = nodes[:2], []
    gpus = {node: job.gpus.get(node, 0) for node in pair}
    trial = srun_command(pair, 1, overlap=True) + gres_flags(gpus, job, extra, overlap=True)
    for name in filter(listed.__contains__, _PLUGINS):
        if not (fault := _try([*trial, f"--mpi={name}", *extra], len(pair), variables)):
            return [f"--mpi={name}"]
        faults.append(f"{name}: {fault}")
    raise StartupError(f"none of srun's PMI plugins works with this MPI library ({'; '.join(faults) or 'it has none'})")


def _try(launcher: list[str], tasks: int, variables: dict[str, str]) -> str | None:
    """What is wrong with a launcher, if anything."""
    try:
        result = subprocess.run(
            [*launcher, *environment.python_command("tprank.rank.probe")],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=variables,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer in {_PROBE_SECONDS} s"
    if event := messages.first_event(result.stdout.splitlines()):
        return event.get("cause") or (None if event["size"] == tasks else "each task is a job of its own")
    lines = (line.strip("-= ") for line in result.stderr.decode(errors="replace").splitlines())
    return one_line(next(filter(None, lines), f"srun ended with status {result.returncode}"))[:200]
