"""What the scheduler works on: sequences, and the tasks that own them."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from tprank.batch import Floats


@dataclass(eq=False)
class Sequence:
    """Tokens known and tokens computed. There is no prefill or decode phase, only the gap between the two."""

    tokens: list[int]
    wanted: int  # the first position whose logits the task still needs; it needs all from there on
    computed: int = 0  # positions whose keys and values are in the cache
    blocks: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)  # prefix-cache keys of the first whole blocks
    last_step: int = 0

    @property
    def gap(self) -> int:
        return len(self.tokens) - self.computed if self.wanted < len(self.tokens) else 0

    def append(self, token: int) -> None:
        self.tokens.append(token)
        self.wanted = len(self.tokens) - 1


class Task:
    """One request inside the engine. It is done when it has no sequences left."""

    def __init__(self, client: Hashable, prompt_length: int) -> None:
        self.client = client
        self.prompt_length = prompt_length  # all of its sequences begin with the same prompt
        self.sequences: tuple[Sequence, ...] = ()
        self.cached_tokens: int | None = None  # prefix-cache hits, known once it has started
        self.generated = 0

    def draft(self, sequence: Sequence, least_chance: float) -> list[int]:
        """A guess at the tokens that will follow the sequence's last."""
        return []

    def advance(self, sequence: Sequence, logits: Floats) -> list[tuple[Sequence, Sequence]]:
        """Take the [vocabulary] logits of position `sequence.wanted - 1`; extend, add or remove sequences.

        Returns (parent, child) for each new sequence that continues an old one's cache.
        """
        raise NotImplementedError
