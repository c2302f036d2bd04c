"""Runs the probe where `serve` would put its ranks."""

import os
import subprocess

from tprank.errors import StartupError
from tprank.launcher import environment, events
from tprank.launcher.plan import plan
from tprank.planner.costs import Cluster, Link, Seat, Shape
from tprank.settings import Settings

_PROBE_SECONDS = 600
_BARRIER = Link(latency=1e-6, bytes_a_second=float("inf"))  # within a host, when only the network was measured


def survey(settings: Settings, shape: Shape) -> tuple[Cluster, str]:
    """The cluster as measured, and the name of its kernels."""
    (launch,) = plan(settings)
    if launch.ranks == 1 and not settings.ranks and launch.host is None and (os.cpu_count() or 1) > 1:
        (launch,) = plan(settings.model_copy(update={"ranks": 2}))  # one rank would leave replicas out of the question
    arguments = [settings.model_dump_json(), shape.weights, str(shape.width)]
    try:
        run = subprocess.run(
            [*launch.command, *environment.python_command("tprank.planner.probe"), *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            env=environment.launcher_environment() | launch.variables,
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"can't measure the hosts: {type(error).__name__} from {launch.command[0]}") from None
    report = next(filter(None, map(events.parse, run.stdout.splitlines())), {})
    if report.get("event") != "measured":
        raise StartupError(f"can't measure the hosts: {report.get('cause') or f'exit status {run.returncode}'}")
    seats = [Seat(**seat) for seat in report["seats"]]
    link = Link(report["link"][0], report["link"][1], len(seats)) if report["link"] else None
    one_host = len({seat.host for seat in seats}) == 1
    return Cluster(seats, link, None) if one_host else Cluster(seats, _BARRIER, link), report["kernels"]
