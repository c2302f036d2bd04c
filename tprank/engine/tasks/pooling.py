"""Embedding and classification: each text goes through the model whole, and its final states are pooled."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.engine.sequence import EncoderInput, Sequence, Task
from tprank.errors import TprankError

Result = NDArray[Any] | TprankError


@dataclass(eq=False)
class PoolingSequence(Sequence):
    wanted: int = 0
    prompt_length: int = 0  # the first tokens, which are those of a prompt put before the text

    @property
    def cost(self) -> int:
        return len(self.tokens)

    def encoder_inputs(self, length: int) -> list[tuple[int, EncoderInput]]:
        return [(0, self)]


class PoolingTask(Task):
    """A request's texts. `read(states, prompt_length)` makes a result of each; a refused one has its error already."""

    pools = True
    sequences: tuple[PoolingSequence, ...]

    def __init__(
        self,
        client: Hashable,
        texts: list[PoolingSequence | TprankError],
        read: Callable[[Floats, int], NDArray[Any]],
        about: dict[str, Any],
    ) -> None:
        accepted = tuple(text for text in texts if isinstance(text, PoolingSequence))
        super().__init__(client, sum(len(text.tokens) for text in accepted))
        self.sequences = accepted
        self.about = about  # what its reply says of all results
        self._texts, self._read = texts, read
        self._results: dict[PoolingSequence, Result] = {}

    @property
    def results(self) -> list[Result]:
        return [self._results[text] if isinstance(text, PoolingSequence) else text for text in self._texts]

    def advance(self, text: Sequence, states: Floats, /) -> list[tuple[Sequence, Sequence]]:
        """Take the final states [tokens, width] of its first open text."""
        assert text is self.sequences[0]
        text, self.sequences = self.sequences[0], self.sequences[1:]
        with np.errstate(all="ignore"):
            result = self._read(states, text.prompt_length)
        finite = np.isfinite(states.sum()) and np.isfinite(result).all()
        self._results[text] = result if finite else TprankError("the model's output for this text is not finite")
        return []
