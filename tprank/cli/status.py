"""`tprank status`."""

import textwrap
from typing import Annotated, Any

import typer

from tprank.cli import output
from tprank.cli.options import Connect, Name, target_of
from tprank.cli.readings import ANSWER_SECONDS, QUANTILES, UNAVAILABLE, quantiles
from tprank.cli.watch import LATENCY_LABELS, duration, wait_ready, watch
from tprank.client import discovery
from tprank.client.blocking import Client
from tprank.errors import TprankError, UsageError
from tprank.launcher.display import describe, table
from tprank.protocol.endpoint import READY


def status(
    name: Name = None,
    connect: Connect = None,
    wait: Annotated[bool, typer.Option("--wait", help="Wait until it is ready, or has failed.")] = False,
    job: Annotated[
        int | None, typer.Option(min=1, metavar="ID", help="End --wait when this Slurm job, which starts it, ends.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(min=0, help="Wait or watch for at most this many seconds.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    watching: Annotated[bool, typer.Option("--watch", help="Keep showing its load, until Ctrl-C.")] = False,
    interval: Annotated[float | None, typer.Option(help="Refresh --watch every N seconds. Default: 1.")] = None,
) -> None:
    """Show a deployment's model, ranks and load. Exits 0 only when it is ready."""
    target, job_id = target_of(name, connect), None if job is None else str(job)
    if job is not None and not wait:
        raise UsageError("this option needs --wait", "job")
    if interval is not None and not watching:
        raise UsageError("this option needs --watch", "interval")
    if interval is not None and not 0.05 <= interval <= 3600:
        raise UsageError("the interval should be from 0.05 to 3600 seconds", "interval")
    if watching:
        raise typer.Exit(0 if watch(target, wait, job_id, timeout, interval or 1.0, as_json) else 1)
    try:
        if wait:
            wait_ready(target, timeout, job_id)
        report = _report(target, wait, timeout)
    except TprankError as error:
        if not as_json:
            raise
        report = {"state": UNAVAILABLE, "error": str(error)}
    if as_json:
        output.write_json(report)
    else:
        output.write(_text(report))
    raise typer.Exit(0 if report["state"] == READY else 1)


def _report(connect: str | None, wait: bool, timeout: float | None) -> dict[str, Any]:
    with Client(connect, timeout or ANSWER_SECONDS) as client:
        endpoint = discovery.read(discovery.find(connect))
        states = [replica.state for replica in endpoint.replicas]
        known = {"replicas": states, "restarts": endpoint.restarts, "http": endpoint.http}
        if not wait and READY not in states and discovery.are_alive([endpoint])[0]:
            return {"state": states[0], **known}
        info, stats = client.info(), client.stats()
    discovery.require_release(info["version"])
    return {"state": "draining" if stats["draining"] else READY, **known, "info": info, "stats": stats}


def _text(report: dict[str, Any]) -> str:
    text = str(report["state"])
    if len(report["replicas"]) > 1:
        text += f" (replicas: {', '.join(report['replicas'])})"
    if report["restarts"]:
        text += f"; restarts: {report['restarts']}"
    if report["http"]:
        text += f"; HTTP at {report['http']}"
    if "info" not in report:
        return text
    info, stats = report["info"], report["stats"]
    speeds = map(_speed, stats["replicas"] if stats["steps"] else ())
    return (
        f"{text}\n\n{describe(info, info['ranks'])}\n\n"
        f"  requests  {stats['running']:,} running, {stats['waiting']:,} waiting, {stats['requests_done']:,} done, "
        f"{stats['requests_failed']:,} failed, {stats['requests_cancelled']:,} cancelled\n"
        f"  tokens    {stats['tokens_generated']:,} generated, {stats['tokens_from_cache']:,} from the prefix cache\n"
        f"  KV cache  {stats['kv_tokens_used']:,} of {stats['kv_tokens_total']:,} tokens in use, "
        f"{stats['preemptions']:,} preemptions\n"
        f"  drafts    {stats['tokens_accepted']:,} of {stats['tokens_drafted']:,} tokens accepted\n"
        f"  steps     {stats['steps']:,}\n\n" + "\n\n".join([*_latencies(stats), *speeds])
    ).rstrip()


def _latencies(stats: dict[str, Any]) -> list[str]:
    rows = [
        [label, *map(duration, quantiles(stats[name]).values())]
        for name, label in LATENCY_LABELS.items()
        if any(stats[name]["counts"])
    ]
    return [table([["time to", *QUANTILES], *rows], indent="  ")] if rows else []


def _speed(replica: dict[str, Any]) -> str:
    rows = [["replica", "rank", "computing", "waiting", "recent waiting", "recent GB/s"]]
    for rank in replica["ranks"]:
        times = [f"{rank[name]:,.1f} s" for name in ("compute_seconds", "wait_seconds")]
        recent = [f"{rank['wait_share']:.0%}", f"{rank['gb_per_second']:.1f}"]
        rows.append([str(rank["replica"]), str(rank["rank"]), *times, *recent])
    shares = [rank["busy_share"] for rank in replica["ranks"]]
    if min(shares) < 1:
        busy = ["stage busy", *(f"{share:.0%}" for share in shares)]
        rows = [[*row, cell] for row, cell in zip(rows, busy, strict=True)]
    sentence = f"Mean batch size {replica['mean_batch_size']:.1f}. {replica['explanation']}"
    return table(rows, indent="  ") + "\n" + textwrap.indent(textwrap.fill(sentence, 100), "  ")
