"""`tprank plan`."""

import shlex
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tprank.cli import output
from tprank.cli.options import Options, checked_settings, flag_of, server_flags
from tprank.errors import TprankError
from tprank.launcher.display import table
from tprank.launcher.environment import in_slurm_job
from tprank.settings import Settings
from tprank.terminal import say

if TYPE_CHECKING:  # the planner asks the weight formats, which import torch
    from tprank.planner.costs import Cluster, Layout

_OPTIONS = (
    *("revision", "weights", "activations", "kernels", "mtp"),
    *("hostfile", "launcher", "launcher_args", "forward_env", "trusted_network"),
)


@server_flags(*(name for name in Settings.model_fields if name not in _OPTIONS))
def plan(
    model: Annotated[str, typer.Argument(help="Plan for this hub id, folder or GGUF file.")],
    options: Options,
    streams: Annotated[int, typer.Option(min=1, help="Plan throughput for this many concurrent requests.")] = 16,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Measure the hosts, check that the model fits, and print the fastest layout for each kind of load."""
    settings = checked_settings(model, options)
    from tprank.planner import costs
    from tprank.planner.survey import shape_of, survey

    shape = shape_of(settings)
    say("tprank: measuring; other work on the hosts would spoil the figures")
    cluster, kernels = survey(settings, shape)
    latency, throughput = costs.for_latency(shape, cluster), costs.for_throughput(shape, cluster, streams)
    hosts = _hosts(cluster, costs.BYTES_A_WEIGHT[shape.weights])
    prompts = costs.for_long_prompts(shape, cluster)
    if latency is None or throughput is None or prompts is None:
        needed = costs.hosts_needed(shape, cluster)
        raise TprankError(
            f"{model} doesn't fit: in {shape.weights} it needs {shape.memory / 1e9:.1f} GB, and 0.5 GB more for each "
            f"rank, and the hosts have {sum(host['free_gb'] for host in hosts):.1f} GB free; "
            f"{f'use {needed} hosts like the first' if needed else 'add hosts'}"
            f"{', or use smaller --weights' if costs.BYTES_A_WEIGHT[shape.weights] > 5 / 8 else ''}"
        )
    link = cluster.across_hosts or cluster.within_host
    report = {
        "weights": shape.weights,
        "weight_gb": shape.weight_bytes / 1e9,
        "kernels": kernels,
        "hosts": hosts,
        "gather_microseconds": link and link.latency * 1e6,
        "network_gb_per_second": cluster.across_hosts and cluster.across_hosts.bytes_a_second / 1e9,
        "latency": _advice(model, options, latency, streams),
        "throughput": _advice(model, options, throughput, streams),
    }
    if not shape.is_encoder:
        report["long_prompts"] = _advice(model, options, prompts, streams)
    if as_json:
        output.write_json(report)
    else:
        output.write(_text(report, streams))


def _hosts(cluster: "Cluster", bytes_a_weight: float) -> list[dict[str, Any]]:
    return [
        {
            "host": host,
            "cores": sum(slot.cores for slot in slots),
            "free_gb": min(slot.host_memory for slot in slots) / 1e9,
            "gb_per_second": sum(bytes_a_weight / slot.seconds_a_weight[0] for slot in slots) / 1e9,
            "gflops": sum(2 / slot.seconds_a_float_product for slot in slots) / 1e9,
        }
        for host, group in groupby(cluster.slots, lambda slot: slot.host)
        if (slots := list(group))
    ]


def _advice(model: str, options: Options, layout: "Layout", streams: int) -> dict[str, Any]:
    from tprank.planner.costs import LONG_PROMPT

    words = ["tprank", "serve", model, *layout.options]
    for name, value in options.items():
        flag, values = flag_of(f"no_{name}" if value is False else name), value if isinstance(value, list) else [value]
        words += [flag if isinstance(one, bool) else f"{flag}={one}" for one in values]
    return {
        "command": shlex.join(words),
        "ranks": layout.ranks,
        "replicas": layout.replicas,
        "stages": layout.stages,
        "hosts": layout.hosts,
        "shares": layout.shares,
        "decode": layout.decode_speed(),
        "decode_all_streams": layout.decode_speed(streams),
        "prefill": layout.prefill_speed(),
        "long_prefill": layout.prefill_speed(LONG_PROMPT),
    }


def _text(report: dict[str, Any], streams: int) -> str:
    rows = [["host", "cores", "free GB", "weights read, GB/s", "GFLOP/s"]]
    for host in report["hosts"]:
        figures = [f"{host[name]:.1f}" for name in ("free_gb", "gb_per_second", "gflops")]
        rows.append([host["host"], str(host["cores"]), *figures])
    lines = [f"Measured with {report['kernels']} kernels:", table(rows, indent="  ")]
    if report["gather_microseconds"]:
        network = report["network_gb_per_second"]
        way = f"across hosts, which exchange {network:.2f} GB/s" if network else "within the host"
        lines.append(f"  An all-gather takes {report['gather_microseconds']:.1f} µs {way}.")
    lines.append(f"\nThe model fits: {report['weight_gb']:.2f} GB in {report['weights']}.")
    for aim in filter(report.__contains__, ("latency", "throughput", "long_prompts")):
        advice, unit = report[aim], "stream" if "long_prompts" in report else "text"
        speeds = f"{advice['decode']:.1f} for one {unit}, {advice['decode_all_streams']:.1f} for {streams} {unit}s"
        speeds += f" together, {advice['long_prefill']:.1f} in a long prompt" if unit == "stream" else " together"
        is_spread = in_slurm_job() and advice["hosts"] < len(report["hosts"])  # serve would use all of the job's nodes
        where = f", in a job of its own with --nodes={advice['hosts']}" if is_spread else ""
        lines += [f"\nFor {aim.replace('_', ' ')}{where}:\n  {advice['command']}", f"  predicted tokens/s: {speeds}"]
    return "\n".join(lines)
