"""`tprank status --watch` and `--wait`. A watch is a screen on a terminal, and a line a reading anywhere else."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from datetime import timedelta

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from tprank.cli import output
from tprank.cli.readings import QUANTILES, UNAVAILABLE, RankTime, Reading, Recent, readings
from tprank.client import discovery
from tprank.client.run_monitor import RunMonitor
from tprank.client.session import Session
from tprank.errors import ServerUnavailable
from tprank.protocol.endpoint import READY
from tprank.protocol.wire import Body
from tprank.terminal import counted, one_line, say

Show = Callable[[Reading], None]

LATENCY_LABELS = {"first_token_seconds": "first token", "token_seconds": "next token", "request_seconds": "request"}

_LABEL = 13
_LONGEST_BAR = 60
_COLUMNS = ("running", "waiting", "tokens/s", "prompt/s", "KV used", "KV hits", "1st token", "next token", "restarts")

_HEADER = "  ".join(["time    ", "state      ", *_COLUMNS, "ranks computing+waiting"])


def watch(
    target: str | None, wait: bool, job: str | None, seconds: float | None, interval: float, as_json: bool
) -> bool:
    """Show readings until Ctrl-C, which returns True, or for `seconds`, which does if the deployment is then ready."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    found = wait
    try:
        if wait and discovery.locate(target) is None:
            wait_ready(None, seconds, job)
        location = discovery.find(target)
        monitor = RunMonitor(location, job) if wait else None
        with _display(as_json) as show, contextlib.closing(readings(location, interval)) as source:
            for reading in source:
                if reading.state == UNAVAILABLE and not found:  # a mistyped name, rather than a stopped server
                    raise ServerUnavailable(reading.note)
                if reading.state == READY:  # the wait is over, and the watch outlasts restarts and stops
                    monitor = None
                elif monitor and (ending := monitor.ending()):
                    raise ServerUnavailable(ending)
                found = found or reading.state not in ("connecting", "silent")
                show(reading)
                if time.monotonic() >= deadline:
                    return reading.state == READY
    except KeyboardInterrupt:
        pass
    return True


def wait_ready(target: str | None, timeout: float | None, job: str | None) -> None:
    """`tprank status --wait`: the client's wait, which also tells how an earlier run ended."""

    def tell(ending: str) -> None:
        say(f"tprank: waiting for a new start; at the last one, {one_line(ending)}")

    with contextlib.closing(Session(target, None)) as session:
        session.wait_ready(timeout, job, tell).result()


@contextlib.contextmanager
def _display(as_json: bool) -> Iterator[Show]:
    console = Console(highlight=False)
    if as_json:
        yield lambda reading: output.write_json({"time": time.time()} | asdict(reading))
    elif sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
        with _screen(console) as show:
            yield show
    else:
        header = iter([_HEADER])  # not before the first reading, which may be an error
        yield lambda reading: output.write("\n".join([*header, _line(reading)]))


@contextlib.contextmanager
def _screen(console: Console) -> Iterator[Show]:
    view = Dashboard()

    def show(reading: Reading) -> None:
        view.reading = reading
        live.refresh()

    def suspend(*_: object) -> None:
        live.stop()
        os.kill(os.getpid(), signal.SIGSTOP)
        live.start(refresh=True)

    with Live(view, console=console, screen=True, refresh_per_second=2) as live:  # between readings, for resizes
        before = signal.signal(signal.SIGTSTP, suspend)
        try:
            yield show
        finally:
            signal.signal(signal.SIGTSTP, before)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    if seconds < 0.9995:
        return f"{1000 * seconds:.{1 if seconds < 0.00995 else 0}f} ms"
    return f"{seconds:.1f} s"


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _cache_share(stats: Body) -> float:
    return float(stats["kv_tokens_used"] / (stats["kv_tokens_total"] or 1))


def _line(reading: Reading) -> str:
    """A row under the header. Its latencies are medians."""
    cells, tail = ["-"] * (len(_COLUMNS) - 1), []
    if (stats := reading.stats) and (recent := reading.recent):
        cells = [
            *(str(stats[key]) for key in ("running", "waiting")),
            *(_number(rate, ".1f") for rate in (recent.generated_per_second, recent.prompt_per_second)),
            *(_number(share, ".0%") for share in (_cache_share(stats), recent.cache_hit_share)),
            *(duration(recent.latencies[name]["median"]) for name in ("first_token_seconds", "token_seconds")),
        ]
        tail = [f"{rank.computing:.0%}+{rank.waiting:.0%}" for rank in recent.ranks]
    cells = [cell.rjust(len(name)) for cell, name in zip([*cells, str(reading.restarts)], _COLUMNS, strict=True)]
    return "  ".join([time.strftime("%H:%M:%S"), f"{reading.state:11}", *cells, *tail, one_line(reading.note)]).rstrip()


@dataclass
class Dashboard:
    """A reading as a screen, laid out anew at each drawing for the terminal's size. The ranks are cut last."""

    reading: Reading | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        if self.reading is None:
            return
        width, height = options.max_width, options.height or options.size.height
        lines = _Screen(console, width, "#=." if options.ascii_only else "█▒·").screen(self.reading, height)
        for text in lines:
            text.truncate(width, overflow="crop" if options.ascii_only else "ellipsis")
        yield Text("\n", no_wrap=True).join(lines[:height])


@dataclass(frozen=True)
class _Screen:
    console: Console
    width: int
    glyphs: str  # busy, waiting and free; they differ without colour too

    def screen(self, reading: Reading, height: int) -> list[Text]:
        head = self._head(reading)
        if not (reading.stats and reading.recent):
            return head
        ranks = self._ranks(reading.recent.ranks, len(reading.replicas) > 1)
        load, latencies = self._load(reading.stats, reading.recent), self._latencies(reading.recent)
        advice = self._prose(reading.stats["explanation"], "dim") if reading.stats["running"] else []
        for parts in ([load, latencies, ranks, advice], [load, latencies, ranks], [load, ranks]):
            lines = head + [text for part in parts if part for text in (Text(), *part)]
            if len(lines) <= height:
                return lines
        lines = head + load[: max(1, (height - len(head)) // 3)]
        if (spare := height - len(lines)) < len(ranks):
            shown = max(1, spare - 1)
            ranks = [*ranks[:shown], Text(f"and {len(ranks) - shown} more", "dim")]
        return lines + ranks

    def _head(self, reading: Reading) -> list[Text]:
        colour = {READY: "green", UNAVAILABLE: "red"}.get(reading.state, "yellow")
        facts = [counted(reading.restarts, "restart")]
        if reading.stats:
            uptime = max(replica["uptime"] for replica in reading.stats["replicas"])
            facts.insert(0, f"up {timedelta(seconds=int(uptime))}")
        if len(reading.replicas) > 1:
            facts.append(f"{reading.replicas.count(READY)} of {len(reading.replicas)} replicas ready")
            facts += [f"replica {index} {state}" for index, state in enumerate(reading.replicas) if state != READY]
        state = self._facts(Text(reading.state, f"bold {colour}"), facts)
        return [Text(one_line(reading.model), "bold"), *state, *self._prose(reading.note, colour)]

    def _load(self, stats: Body, recent: Recent) -> list[Text]:
        requests = [f"{stats[key]:,} {key}" for key in ("running", "waiting")]
        requests += [f"{stats[f'requests_{key}']:,} {key}" for key in ("done", "failed", "cancelled")]
        generated, read = (_number(rate, ",.1f") for rate in (recent.generated_per_second, recent.prompt_per_second))
        cache = [
            f"{_cache_share(stats):.0%} of {stats['kv_tokens_total']:,} tokens",
            f"{_number(recent.cache_hit_share, '.0%')} hits",
            f"{stats['preemptions']:,} preemptions",
        ]
        return [
            *self._facts(Text("requests", "cyan"), requests),
            *self._facts(Text("tokens/s", "cyan"), [f"{generated} generated", f"{read} of prompts"]),
            *self._facts(Text("KV cache", "cyan"), cache),
        ]

    def _latencies(self, recent: Recent) -> list[Text]:
        labels = list(QUANTILES)[: max(1, (self.width - _LABEL + 1) // 9)]

        def row(label: str, cells: list[str]) -> Text:
            return Text.assemble((label.ljust(_LABEL), "cyan"), " ".join(cell.ljust(8) for cell in cells).rstrip())

        rows = [row("last minute", labels)]
        rows[0].stylize("dim")
        for name, label in LATENCY_LABELS.items():
            rows.append(row(label, [duration(recent.latencies[name][quantile]) for quantile in labels]))
        return rows

    def _ranks(self, ranks: list[RankTime], replicated: bool) -> list[Text]:
        """A legend, then a line a rank."""
        names = [f"{rank.replica}.{rank.rank}" if replicated else str(rank.rank) for rank in ranks]
        if self.width >= 60:
            names = [f"{name} {one_line(rank.host)[:20]}" for name, rank in zip(names, ranks, strict=True)]
        indent = max(_LABEL if self.width >= 60 else 5, 1 + max(map(len, names)))
        cells = max(4, min(_LONGEST_BAR, self.width - indent - len(" 100% 100%")))
        busy, waiting, free = list(self.glyphs)
        legend = ((busy, "green"), " computing  ", (waiting, "yellow"), " waiting")
        lines = [Text.assemble(("rank".ljust(indent), "dim cyan"), *legend)]
        for name, rank in zip(names, ranks, strict=True):
            computed, used = round(cells * rank.computing), round(cells * (rank.computing + rank.waiting))
            bar = ((busy * computed, "green"), (waiting * (used - computed), "yellow"), (free * (cells - used), "dim"))
            shares = f" {rank.computing:4.0%} {rank.waiting:4.0%}"
            lines.append(Text.assemble((name.ljust(indent), "cyan"), *bar, shares))
        return lines

    def _facts(self, label: Text, facts: list[str]) -> list[Text]:
        """Lines that break only between facts."""
        rows = [facts[0]]
        for fact in facts[1:]:
            if _LABEL + len(rows[-1]) + len(fact) + 2 <= self.width:
                rows[-1] += f", {fact}"
            else:
                rows.append(fact)
        first = Text.assemble(label, " " * (_LABEL - len(label)), rows[0])
        return [first, *(Text(" " * _LABEL + row) for row in rows[1:])]

    def _prose(self, text: str, style: str) -> list[Text]:
        return list(Text(one_line(text), style).wrap(self.console, self.width)) if text else []
