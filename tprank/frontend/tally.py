"""What became of the requests, and how long they took: counts for `stats`, and a line of the log for each."""

import logging
import time
from collections import Counter
from typing import Literal

from tprank.engine.choices import Sampling
from tprank.errors import TprankError
from tprank.frontend.ledger import Ticket
from tprank.protocol import histogram
from tprank.protocol.wire import Body

log = logging.getLogger(__name__)

Outcome = Literal["done", "cancelled"] | TprankError

_ERRORS = ("InvalidRequest", "Overloaded", "RequestTimeout", "ServerUnavailable", "TprankError", "Unauthorized")


class Tally:
    def __init__(self, log_requests: bool) -> None:
        log.setLevel(logging.INFO if log_requests else logging.WARNING)
        self._counts = Counter(requests_done=0, requests_cancelled=0, tokens_prompt=0, tokens_from_cache=0)
        self._errors = Counter(dict.fromkeys(_ERRORS, 0))  # a rate needs the zero before the first
        self._first_token, self._token, self._request = histogram.empty(), histogram.empty(), histogram.empty()

    def advanced(self, ticket: Ticket, now: float) -> None:
        """A step has given the request's task logits."""
        task = ticket.task
        assert task is not None
        if not ticket.prompt_tokens:
            ticket.prompt_tokens = task.prompt_tokens
            self._counts["tokens_prompt"] += task.prompt_tokens
            self._counts["tokens_from_cache"] += task.cached_tokens or 0
        if not isinstance(task, Sampling) or not task.generated:  # a beam's tokens are final only at the end
            return
        length = max(choice.length for choice in task.choices)
        if ticket.first_token_at is None:
            ticket.first_token_at = now
            histogram.observe(self._first_token, now - ticket.arrived)
        elif gained := length - ticket.length:  # several, if guesses were right
            histogram.observe(self._token, (now - ticket.last_token_at) / gained, gained)
        else:
            return
        ticket.length, ticket.last_token_at = length, now

    def closed(self, ticket: Ticket, outcome: Outcome) -> None:
        seconds = time.monotonic() - ticket.arrived
        if isinstance(outcome, TprankError):
            self._errors[type(outcome).__name__] += 1
        else:
            self._counts[f"requests_{outcome}"] += 1
        if outcome == "done":
            histogram.observe(self._request, seconds)
        if log.isEnabledFor(logging.INFO):
            log.info("request %s %s", ticket.name, _account(ticket, outcome, seconds))

    def read(self) -> Body:
        histograms = dict(zip(histogram.NAMES, (self._first_token, self._token, self._request), strict=True))
        return {**self._counts, "requests_failed": self._errors.total(), "errors": dict(self._errors), **histograms}


def _account(ticket: Ticket, outcome: Outcome, seconds: float) -> str:
    """An error's message and field may quote the request, so only its type is told."""
    text = f"failed ({type(outcome).__name__})" if isinstance(outcome, TprankError) else outcome
    text += f" after {seconds:.3f} s"
    if task := ticket.task:
        text += f": {task.prompt_tokens} prompt tokens, {task.cached_tokens or 0} cached, {task.generated} generated"
    if ticket.first_token_at is not None:
        text += f", the first after {ticket.first_token_at - ticket.arrived:.3f} s"
    return text
