"""What `stats` reports: the requests' outcomes and times, and what holds the server's speed back."""

import logging
import statistics
import time
from collections import Counter, defaultdict
from typing import Literal

from tprank.engine.speculation.ngram import MAX_DRAFT
from tprank.errors import TprankError
from tprank.frontend.requests import RequestState
from tprank.protocol import histogram
from tprank.protocol.wire import Body

log = logging.getLogger(__name__)

Outcome = Literal["done", "cancelled"] | TprankError

_COUNTS = ("requests_done", "requests_cancelled", "tokens_prompt", "tokens_from_cache", "tokens_generated")
_ERRORS = ("InvalidRequest", "Overloaded", "RequestTimeout", "ServerUnavailable", "TprankError", "Unauthorized")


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


_SLOW_RANK = 1.4  # its computing time a byte, over the other ranks' median
_MUCH_WAITING = 0.25  # of a step, even on the rank that waits least
_NEAR_PEAK = 0.6  # of the best bandwidth that any step has had


def speed_report(info: Body, meters: list[dict[str, float]], steps: int) -> Body:
    """The part of `stats` that explains the speed."""
    ranks = [rank | meter for rank, meter in zip(info["ranks"], meters, strict=True)]
    kind, sentence = _bottleneck(ranks) if steps else ("none", "Nothing has run yet.")
    shown = ("rank", "replica", "host", "compute_seconds", "wait_seconds", "wait_share", "gb_per_second")
    return {
        "ranks": [{name: rank[name] for name in shown} for rank in ranks],
        "mean_batch_size": ranks[0]["mean_batch_size"] if steps else 0.0,
        "gb_per_second": sum(rank["gb_per_second"] for rank in ranks) if steps else 0.0,
        "bottleneck": kind,
        "explanation": sentence,
    }


def _bottleneck(ranks: list[Body]) -> tuple[str, str]:
    if crowded := _crowded_host(ranks):
        return "too few cores", f"Too few cores: {crowded}, so they take turns; use fewer ranks or threads."
    if slow := _slow_rank(ranks):
        return "a slow rank", f"A slow rank: {slow}, and the others wait for it; look for other work on its cores."
    waiting = min(rank["wait_share"] for rank in ranks)
    if waiting > _MUCH_WAITING:
        if len({rank["host"] for rank in ranks}) > 1:
            advice = "use replicas across hosts rather than ranks, or a faster network"
            return (
                "a slow link",
                f"A slow link: every rank waits at least {waiting:.0%} of a step for gathers; {advice}.",
            )
        advice = "other replicas or processes share their cores, or the model is too small for so many ranks"
        return "too few cores", f"Too few cores: every rank waits at least {waiting:.0%} of a step; {advice}."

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


def _crowded_host(ranks: list[Body]) -> str | None:
    threads: Counter[str] = Counter()
    cores = defaultdict(set)
    for rank in ranks:
        threads[rank["host"]] += rank["threads"]
        cores[rank["host"]].update(rank["cores"])
    for host, count in threads.items():
        if count > len(cores[host]):
            return f"{count} threads share {len(cores[host])} on {host}"
    return None


def _slow_rank(ranks: list[Body]) -> str | None:
    if len(ranks) < 2:
        return None
    slowest = min(ranks, key=lambda rank: rank["wait_share"])
    cost = {rank["rank"]: (1 - rank["wait_share"]) / max(1, rank["weight_bytes"]) for rank in ranks}
    factor = cost.pop(slowest["rank"]) / statistics.median(cost.values())
    if factor < _SLOW_RANK:
        return None
    return f"rank {slowest['rank']} on {slowest['host']} takes {factor:.1f} times as long as the rest for its share"
