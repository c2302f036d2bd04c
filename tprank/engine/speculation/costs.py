"""What speculation costs on this machine, as measured while it serves."""

_LEARNING_RATE = 0.05
_RECOVERY = 0.002  # toward the estimate, in each step of the target, so that a draft model is tried again now and then
_MOST_SURPRISE = 1.5  # a step that takes longer than this many of the usual ones was probably interrupted
_DEAREST_DRAFT = 1.5  # of the target's step: beyond that it is never asked, and would only take longer to recover
_ESTIMATE_WEIGHT = 0.05  # of the estimated cost of a row, beside the variance of the rows that were timed
_ROW_ESTIMATE = 0.1  # on the low side, since only guesses that are made can show what they cost
_LEAST_ROW = 0.02


class StepCosts:
    """Costs in steps of the target for one token. They start from estimates, and follow the timed steps of one stream.

    They only decide how many tokens are guessed, so the output doesn't depend on them.
    """

    def __init__(self, draft_estimate: float) -> None:
        self.draft = self._estimate = draft_estimate  # a step of the draft model
        self.row = _ROW_ESTIMATE  # one more row in a step of the target
        # Moving averages over the target's steps. Their extra rows are those of the guesses.
        self._seconds = self._extra = self._variance = self._covariance = 0.0

    def note_target(self, rows: int, seconds: float) -> None:
        self._seconds = self._seconds or seconds
        extra, longer = rows - 1 - self._extra, min(seconds, _MOST_SURPRISE * rows * self._seconds) - self._seconds
        self._extra += _LEARNING_RATE * extra
        self._seconds += _LEARNING_RATE * longer
        self._variance += _LEARNING_RATE * (extra * extra - self._variance)
        self._covariance += _LEARNING_RATE * (extra * longer - self._covariance)
        slope = self._covariance / self._one_row_seconds + _ESTIMATE_WEIGHT * _ROW_ESTIMATE
        self.row = min(max(slope / (self._variance + _ESTIMATE_WEIGHT), _LEAST_ROW), 1.0)
        self.draft += _RECOVERY * (self._estimate - self.draft)

    def note_draft(self, seconds: float) -> None:
        if self._seconds:
            self.draft += _LEARNING_RATE * (min(seconds / self._one_row_seconds, _DEAREST_DRAFT) - self.draft)

    @property
    def _one_row_seconds(self) -> float:
        return self._seconds / (1 + self.row * self._extra)
