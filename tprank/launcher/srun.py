"""The srun command line: a replica is one step of the job."""

import os
import re
import subprocess

from tprank.errors import StartupError
from tprank.launcher import environment, events, slurm
from tprank.terminal import one_line

_PLUGINS = ("pmi2", "pmix", "cray_shasta")
_PROBE_SECONDS = 120


def command(nodes: list[str], cpus: int, *, overlap: bool) -> list[str]:
    """What goes before the program, to start a rank with `cpus` CPUs on each of `nodes`.

    A step takes only its own CPUs, and counts no memory against the job's other steps, so that replicas run side by
    side. With `overlap` it shares CPUs too.
    """
    return [
        "srun",
        f"--nodes={len(set(nodes))}",
        f"--ntasks={len(nodes)}",
        f"--nodelist={','.join(nodes)}",
        "--distribution=arbitrary",
        f"--cpus-per-task={cpus}",  # some releases don't inherit the job's
        *(["--overlap", "--overcommit"] if overlap else ["--exact"]),
        "--mem=0",
        "--kill-on-bad-exit=1",
        "--input=0",
        "--export=ALL",
        "--job-name=tprank",
    ]


def plugin(nodes: list[str], extra: list[str]) -> list[str]:
    """The flag for a PMI plugin under which MPI joins tasks on `nodes` into one job, unless the user has chosen.

    Only a trial can tell: srun lists plugins that it can't load, and an MPI library doesn't say which it speaks.
    """
    if "SLURM_MPI_TYPE" in os.environ or any(re.match(r"--mpi(=|$)", word) for word in extra):
        return []
    listed = re.findall(r"\w+", slurm.ask("srun", "--mpi=list"))
    faults = []
    for name in filter(listed.__contains__, _PLUGINS):
        if not (fault := _try([*command(nodes[:2], 1, overlap=True), f"--mpi={name}", *extra], len(nodes[:2]))):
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
