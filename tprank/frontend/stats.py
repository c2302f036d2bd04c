"""What `stats` reports of the requests: their outcomes and times."""

import logging
import time
from collections import Counter
from typing import Literal

from tprank.errors import TprankError
from tprank.frontend.request_table import RequestState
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
