"""Speculation by n-gram lookup: guess that the text will go on as it did the last time it ended this way.

A guess only adds rows to a step. Every token is still chosen from its own logits, so guesses can't change the output.
"""

MAX_DRAFT = 5
"""The most draft tokens. With the token before them, they fill one register tile of the matmul."""

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 10
_LEARNING_RATE = 0.2

_STEP_IN_ROWS = 2.5
"""A step's fixed cost, reading the weights, over the cost of one more row. It is larger for wider weights."""

MOST_SEQUENCES = 8


def break_even(sequences: int) -> float:
    """The chance that a guess needs to be worth its row, in a step of so many sequences."""
    return sequences / (sequences + _STEP_IN_ROWS) if sequences <= MOST_SEQUENCES else 1.0


class NgramProposer:
    """One sequence's guesses. It learns how often a match of each length is right, also from guesses not run."""

    def __init__(self) -> None:
        self._text = ""  # a character a token, so that str.rfind does the search
        self._chance = [max(0, length - 1) / (length + 2) for length in range(_LONGEST_MATCH + 1)]
        self._guess = ""
        self._match = 0

    def propose(self, tokens: list[int], least_chance: float) -> list[int]:
        """The next tokens, as far as all of them together have at least that chance of being right."""
        fresh = "".join(map(chr, tokens[len(self._text) :]))
        self._learn(fresh)
        self._text += fresh
        self._match, self._guess = self._look_up()
        draft, chance = [], 1.0
        for index, token in enumerate(self._guess):
            chance *= self._chance[min(self._match + index, _LONGEST_MATCH)]
            if chance <= least_chance:
                break
            draft.append(ord(token))
        return draft

    def _learn(self, fresh: str) -> None:
        for index, (guessed, actual) in enumerate(zip(self._guess, fresh, strict=False)):
            length = min(self._match + index, _LONGEST_MATCH)
            self._chance[length] += _LEARNING_RATE * ((guessed == actual) - self._chance[length])
            if guessed != actual:
                break

    def _look_up(self) -> tuple[int, str]:
        """The length of the longest ending that has occurred before, and what followed its latest occurrence."""
        text, match, end = self._text, 0, len(self._text) - 1
        for length in range(_SHORTEST_MATCH, _LONGEST_MATCH + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            match, end = length, start + length
        return match, (text[end : end + MAX_DRAFT] * MAX_DRAFT)[:MAX_DRAFT] if match else ""
