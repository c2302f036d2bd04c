"""What `stats` reports: the requests' outcomes and times, and from the ranks' meters what holds the speed back."""

import logging
import statistics
import time
from collections import Counter, defaultdict
from typing import Literal

from tprank.engine.speculation.ngram import MAX_DRAFT
from tprank.errors import TprankError
from tprank.frontend.request_table import RequestState
from tprank.protocol import histogram
from tprank.protocol.wire import Body

log = logging.getLogger(__name__)

Outcome = Literal["done", "cancelled"] | TprankError

_COUNTS = ("requests_done", "requests_cancelled", "tokens_prompt", "tokens_from_cache", "tokens_generated")
_ERRORS = ("InvalidRequest", "Overloaded", "RequestTimeout", "ServerUnavailable", "TprankError", "Unauthorized")
_SLOW_RANK = 1.4  # its computing time, over the other ranks' median
_MUCH_WAITING = 0.25  # of a step, even on the rank that waits least
_MUCH_ON_A_LINK = 0.15  # the same between hosts, where stages would do without those gathers
_NEAR_PEAK = 0.6  # of the best bandwidth that any step has had

_SHOWN = (
    *("rank", "replica", "host", "compute_seconds", "wait_seconds", "replay_seconds"),
    *("wait_share", "busy_share", "gb_per_second"),
)

Diagnosis = tuple[str, str]
"""A bottleneck's name, and a sentence with its cure."""


class RequestStats:
    def __init__(self, log_requests: bool) -> None:
        log.setLevel(logging.INFO if log_requests else logging.WARNING)
        self._counts = Counter(dict.fromkeys(_COUNTS, 0))
        self._errors = Counter(dict.fromkeys(_ERRORS, 0))  # a rate needs the zero before the first
        self._first_token, self._token, self._request = histogram.empty(), histogram.empty(), histogram.empty()

    def advanced(self, state: RequestState, now: float) -> None:
        """A step has given the request's task logits."""
        reply = state.reply
        assert reply is not None
        if not state.prompt_tokens:
            state.prompt_tokens = reply.task.prompt_tokens
            self._counts["tokens_prompt"] += state.prompt_tokens
            self._counts["tokens_from_cache"] += reply.cached_tokens
        self._counts["tokens_generated"] += reply.generated - state.generated
        state.generated = reply.generated
        if not (reply.generated and (length := reply.streamed_length)):
            return
        if state.first_token_at is None:
            state.first_token_at = now
            histogram.observe(self._first_token, now - state.arrived)
        elif gained := length - state.length:  # several, if guesses were right
            histogram.observe(self._token, (now - state.last_token_at) / gained, gained)
        else:
            return
        state.length, state.last_token_at = length, now

    def closed(self, state: RequestState, outcome: Outcome) -> None:
        seconds = time.monotonic() - state.arrived
        if isinstance(outcome, TprankError):
            self._errors[type(outcome).__name__] += 1
        else:
            self._counts[f"requests_{outcome}"] += 1
        if outcome == "done":
            histogram.observe(self._request, seconds)
        if log.isEnabledFor(logging.INFO):
            log.info("request %s %s", state.name, _account(state, outcome, seconds))

    def read(self) -> Body:
        histograms = dict(zip(histogram.NAMES, (self._first_token, self._token, self._request), strict=True))
        return {**self._counts, "requests_failed": self._errors.total(), "errors": dict(self._errors), **histograms}


def _account(state: RequestState, outcome: Outcome, seconds: float) -> str:
    """A request's line in the log. An error's message and field may quote the request, so only its type is told."""
    text = f"failed ({type(outcome).__name__})" if isinstance(outcome, TprankError) else outcome
    text += f" after {seconds:.3f} s"
    if reply := state.reply:
        text += f": {reply.task.prompt_tokens} prompt tokens, {reply.cached_tokens} cached, {reply.generated} generated"
    if state.first_token_at is not None:
        text += f", the first after {state.first_token_at - state.arrived:.3f} s"
    return text


def speed_report(info: Body, meters: list[dict[str, float]], steps: int) -> Body:
    """The part of `stats` that explains the speed."""
    ranks = [rank | meter for rank, meter in zip(info["ranks"], meters, strict=True)]
    for rank in ranks:  # a stage is at work for only a part of the time in which its pipeline is
        rank["busy_share"] = min(1.0, rank["step_seconds"] / pace) if (pace := ranks[0]["pace_seconds"]) else 1.0
        rank["gb_per_second"] *= rank["busy_share"]
    kind, sentence = _bottleneck(ranks) if steps else ("none", "Nothing has run yet.")
    return {
        "ranks": [{name: rank[name] for name in _SHOWN} for rank in ranks],
        "mean_batch_size": ranks[0]["mean_batch_size"] if steps else 0.0,
        "gb_per_second": sum(rank["gb_per_second"] for rank in ranks) if steps else 0.0,
        "bytes_between_hosts": sum(int(rank["bytes_between_hosts"]) for rank in ranks),
        "bottleneck": kind,
        "explanation": sentence,
    }


def _bottleneck(ranks: list[Body]) -> Diagnosis:
    stages: defaultdict[int, list[Body]] = defaultdict(list)
    for rank in ranks:
        stages[rank["stage"]].append(rank)
    gathers = next(filter(None, map(_slow_gathers, stages.values())), None)
    pipeline = _idle_stages(list(stages.values())) if len(stages) > 1 else None
    return _crowded_host(ranks) or _slow_rank(ranks) or gathers or pipeline or _at_work(ranks)


def _crowded_host(ranks: list[Body]) -> Diagnosis | None:
    threads: Counter[str] = Counter()
    cores = defaultdict(set)
    for rank in ranks:
        threads[rank["host"]] += rank["threads"]
        cores[rank["host"]].update(rank["cores"])
    for host, count in threads.items():
        if count > len(cores[host]):
            return "too few cores", (
                f"Too few cores: {count} threads share {len(cores[host])} on {host}, so they take turns; use fewer "
                "ranks or threads."
            )
    return None


def _slow_rank(ranks: list[Body]) -> Diagnosis | None:
    """The diagnosis of a rank that takes longer than the others, and not because it was given more to do."""
    slowest = max(ranks, key=lambda rank: rank["layer_seconds"])
    if slowest["tile_share"] > _MUCH_WAITING and any(rank["stage"] for rank in ranks):
        return None  # only the first stage has the vision tower
    elsewhere = [rank for rank in ranks if rank["host"] != slowest["host"]]
    if not (others := elsewhere or [rank for rank in ranks if rank is not slowest]):
        return None
    longer = slowest["layer_seconds"] / statistics.median(rank["layer_seconds"] for rank in others)
    slower = slowest["layer_seconds"] / slowest["share"]
    slower /= statistics.median(rank["layer_seconds"] / rank["share"] for rank in others)
    if min(longer, slower) < _SLOW_RANK:
        return None
    kind = "a slow host" if elsewhere else "a slow rank"
    return kind, (
        f"{kind.capitalize()}: rank {slowest['rank']} on {slowest['host']} takes {slower:.1f} times as long as the "
        "rest for its share, and they wait for it; look for other work on its cores, or give it less with "
        "--balance speed."
    )


def _slow_gathers(stage: list[Body]) -> Diagnosis | None:
    waiting, spans_hosts = min(rank["wait_share"] for rank in stage), len({rank["host"] for rank in stage}) > 1
    if waiting <= (_MUCH_ON_A_LINK if spans_hosts else _MUCH_WAITING):
        return None
    if spans_hosts:
        return "a slow link", (
            f"A slow link: ranks on different hosts wait at least {waiting:.0%} of a step for all-gathers; give each "
            "host a pipeline stage with --stages, or a copy of the model with --replicas."
        )
    return "too few cores", (
        f"Too few cores: every rank waits at least {waiting:.0%} of a step; other replicas or processes share their "
        "cores, or the model is too small for so many ranks."
    )


def _idle_stages(stages: list[list[Body]]) -> Diagnosis | None:
    if (idle := 1 - max(rank["busy_share"] for stage in stages for rank in stage)) <= _MUCH_WAITING:
        return None
    transit = stages[0][0]["transit_seconds"]
    on_links = transit / (transit + sum(stage[0]["step_seconds"] for stage in stages))
    if on_links > _MUCH_WAITING and len({stage[0]["host"] for stage in stages}) > 1:
        return "a slow link", (
            f"A slow link: a step spends {on_links:.0%} of its time between stages; use fewer --stages, or give each "
            "host a copy of the model with --replicas."
        )
    return "pipeline bubbles", (
        f"Pipeline bubbles: even the busiest stage is idle {idle:.0%} of the time, because a stream is in one stage "
        "at a time; send more requests at once, or on a fast link use fewer --stages."
    )


def _at_work(ranks: list[Body]) -> Diagnosis:
    speed, batch = sum(rank["gb_per_second"] for rank in ranks), ranks[0]["mean_batch_size"]
    if batch < 1.5 and ranks[0]["mean_batch_tokens"] <= 1 + MAX_DRAFT:
        return "one request at a time", (
            f"One request at a time: each step reads all of the weights, at {speed:.1f} GB/s, for a single stream; "
            "concurrent requests would share those reads, and smaller --weights would shorten them."
        )
    if speed >= _NEAR_PEAK * sum(rank["peak_gb_per_second"] for rank in ranks):
        return "memory bandwidth", (
            f"Memory bandwidth: steps read {speed:.1f} GB/s, near the most that these ranks have had; smaller "
            "--weights or more hosts would help, and more cores on the same memory would not."
        )
    return "too few cores", (
        f"Too few cores: at {ranks[0]['mean_batch_tokens']:.0f} tokens a step, arithmetic takes longer than reading "
        "the weights; more cores, as ranks, threads or replicas, would help."
    )
