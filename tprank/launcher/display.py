"""What start-up shows: progress, then the ranks and how to connect."""

import math
import shlex
import sys
from itertools import groupby
from typing import TYPE_CHECKING, Any

from tprank.terminal import say

if TYPE_CHECKING:
    from rich.progress import Progress


class Display:
    """A server's notes on stderr.

    A `private` server ends with the program that started it, whose own client is the way to it, so it gives no hints.
    Only one in the `foreground` gets Ctrl-C.
    """

    def __init__(self, quiet: bool, *, private: bool = False, foreground: bool = False) -> None:
        self._quiet = quiet
        self._private = private
        self._foreground = foreground
        self._bar: Progress | None = None
        self._quarter = 0

    def note(self, text: str) -> None:
        if not self._quiet:
            say(f"tprank: {text}")

    def progress(self, done: int, total: int) -> None:
        if self._quiet:
            return
        if not sys.stderr.isatty():
            if (quarter := 4 * done // total) > self._quarter:
                self._quarter = quarter
                self.note(f"loading weights: {25 * quarter}%")
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

            columns = TextColumn("loading weights"), BarColumn(), TaskProgressColumn()
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
            self._bar.add_task("")
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=done, total=total)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def ready(
        self, infos: list[dict[str, Any]], target: str, addresses: list[str], seconds: float, http: str | None
    ) -> None:
        self.close()
        access = f"  OpenAI API at {http}\n" if http else ""
        if not self._private:
            access = (
                f"  listening on {', '.join(addresses)}\n{access}{_examples(infos[0], target)}"
                f"  stop    tprank stop {shlex.quote(target)}\n"
            )
        ranks = [rank for info in infos for rank in info["ranks"]]
        self.note(f"ready in {seconds:.1f} s\n\n{describe(infos[0], ranks)}\n" + (access and f"\n{access}"))

    def replaced(self) -> None:
        self.note("another deployment has taken over; stopping once the open requests are done")

    def stopping(self) -> None:
        if not self._private:
            hint = "; Ctrl-C twice stops at once" if self._foreground else ""
            self.note(f"stopping once the open requests are done{hint}")


_EXAMPLE_ARGUMENTS = {
    "choose": "'We won the cup!', ['sport', 'music']",
    "entities": "'Ada lives in London.'",
    "transcribe": "'recording.wav'",
}


def _examples(info: dict[str, Any], target: str) -> str:
    if "generate" not in info["serves"]:
        operation = info["serves"][-1]
        arguments = _EXAMPLE_ARGUMENTS.get(operation, "'Hello!'")
        return f"  try     tprank.Client({target!r}).{operation}({arguments})\n"
    return (
        f"  try     tprank generate --connect {shlex.quote(target)} 'Hello!'\n"
        f"  or      tprank.Client({target!r}).generate('Once upon a time')\n"
    )


def describe(info: dict[str, Any], ranks: list[dict[str, Any]]) -> str:
    rows = [["replica", "rank", "host", "pid", "cores", "threads", "heads", "weights", "KV cache, full"]]
    for rank in ranks:
        where = [rank["replica"], rank["rank"], rank["host"], rank["pid"], _ranges(rank["cores"]), rank["threads"]]
        full = rank["kv_bytes_per_token"] * info["kv_cache_tokens"]
        rows.append([*map(str, where), _ranges(list(range(*rank["heads"]))), _size(rank["weight_bytes"]), _size(full)])
    if info["stages"] > 1:
        staged = [["stage", "layers"], *([str(rank["stage"]), _ranges(list(range(*rank["layers"])))] for rank in ranks)]
        rows = [[*row[:6], *more, *row[6:]] for row, more in zip(rows, staged, strict=True)]
    sharded = math.floor(1000 * info["sharded_share"]) / 10
    cache = (
        f"KV cache of {info['kv_cache_tokens']:,} tokens in {info['kv_dtype']}"
        if info["kv_cache_tokens"]
        else "no KV cache"
    )
    draft = f"  draft model {info['draft']}, which the sizes below include\n" if info["draft"] else ""
    if info["mtp"]:
        draft = "  drafts with its multi-token prediction head, which the sizes below include\n"
    adapters = f"  LoRA adapters by request: {', '.join(info['adapters'])}\n" if info.get("adapters") else ""
    lost = f"  running without {', '.join(info['lost_hosts'])}: out of reach\n" if info["lost_hosts"] else ""
    weights = f"{info['weights']} weights" + (" and activations" if info["activations"] == "bfloat16" else "")
    code = "native" if info["path"] == "native" else "on the transformers backend"
    link = ""
    if len({rank["host"] for rank in ranks if rank["replica"] == ranks[0]["replica"]}) > 1:
        link = f"; traffic between hosts is {'encrypted' if info['encrypted_between_hosts'] else 'not encrypted'}"
    name = info["model"] + (f" as {info['served_model_name']}" if info["served_model_name"] != info["model"] else "")
    return (
        f"  {name}: {info['family']}, {weights}, context {info['max_context']:,}\n"
        f"  {info['kind']}, {code}; {sharded:g}% of its weights are sharded\n"
        f"{adapters}{draft}  {cache}; kernels {info['kernels']} on {info['device']}\n"
        f"  {info['mpi']}; all-gathers: {info['collectives']}{link}\n{lost}\n" + table(rows, indent="  ")
    )


def table(rows: list[list[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
