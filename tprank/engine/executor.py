"""What runs the engine's batches."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tprank.batch import Batch, Outputs
from tprank.engine.sampler import PlannedDraws, Reducer, Results, RowNeed, Sample, draws_of
from tprank.engine.sequence import pending_result
from tprank.errors import TprankError


class Executor:
    """Runs each batch at once, by calling `forward`. A server's executors, in `tprank.worker`, build on this one."""

    def __init__(self, forward: Callable[[Batch], Outputs], reducer: Reducer) -> None:
        self._forward, self._reducer = forward, reducer
        self._done: deque[Results] = deque()
        self._last: Results = []

    def submit(self, batch: Batch, needs: list[RowNeed]) -> None:
        """Batches run in the order of their submission."""
        self._done.append(self._run(batch, needs, draws_of(needs)))

    def is_done(self) -> bool:
        """Whether `collect` would return without waiting for anyone."""
        return True

    def collect(self) -> Results:
        """The oldest submitted batch's results, one for each need."""
        return self._done.popleft()

    def _run(self, batch: Batch, needs: list[RowNeed], draws: PlannedDraws) -> Results:
        if batch.tokens.min() < 0:
            batch, needs = self._without_pending(batch, needs)
        outputs = self._forward(with_draws(batch, draws))
        self._last = self._reducer.reduce(outputs, needs, draws)
        return self._last

    def _without_pending(self, batch: Batch, needs: list[RowNeed]) -> tuple[Batch, list[RowNeed]]:
        """The same, with the last batch's tokens in place of their placeholders. So only rank 0 sees any."""

        def known(token: int) -> int:
            if token >= 0:
                return token
            result = self._last[pending_result(token)]
            return 0 if isinstance(result, TprankError) else result.tokens[0].id  # a failed sequence's rows go unread

        def with_history(need: RowNeed) -> RowNeed:
            if not (isinstance(sample := need.what, Sample) and sample.params.adjusts_logits(sample.length)):
                return need
            *earlier, last = sample.history()
            return need._replace(what=sample._replace(tokens=[*earlier, known(last)]))

        tokens = np.array([known(token) for token in batch.tokens.tolist()], np.int32)
        return replace(batch, tokens=tokens), [with_history(need) for need in needs]


def with_draws(batch: Batch, draws: PlannedDraws) -> Batch:
    """The batch with as many of these draws as it has rows of logits. The reducer makes any others afterwards."""
    fitting = list(draws.values())[: len(batch.logit_rows)]
    return replace(batch, draws=np.array(fitting, np.float64).view(np.int32)) if fitting else batch
