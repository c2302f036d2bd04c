"""What the Slurm job around this process has been given."""

import os
import re
import subprocess
from dataclasses import dataclass
from typing import Self

from tprank.errors import StartupError
from tprank.terminal import one_line

_ANSWER_SECONDS = 60
_GPU_REQUEST = re.compile(r"^ +(TresPer\w+=\S*gres[:/]gpu\b|NtasksPerTRES=)", re.MULTILINE)
_GPU_COUNT = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)\(")  # in gpu:4(IDX:0-3), or gpu:a100:1(IDX:0),gpu:t4:1(IDX:1)


@dataclass(frozen=True)
class Allocation:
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
    """A variable such as `4(x2),1`, which stands for 4, 4 and 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", _variable(name))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    if len(counts) != len(nodes):
        raise StartupError(f"{name} is {os.environ[name]!r}, which doesn't fit the job's {len(nodes)} nodes")
    return dict(zip(nodes, counts, strict=True))
