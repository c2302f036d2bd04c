"""What a chat template writes between turns: the tokens that end the model's turn, and marks that are ordinary text."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

LONGEST_GAP = 256
"""More text than this between two turns is the template's own instructions, whose brackets mark nothing."""

_BRACKETED = re.compile(r"[<\[]+[^\s<>\[\]]*\w[^\s<>\[\]]*[>\]]+")


class Gaps(NamedTuple):
    """What the template writes after the text of each kind of turn, up to the next turn's text."""

    start: str  # before a system message, which opens the conversation
    system: str
    user: str
    answer: str
    last_answer: str  # when no turn follows
    calls: str  # after the arguments


@dataclass(frozen=True)
class TurnMarks:
    closers: tuple[str, ...] = ()  # the tokens that follow an answer when the conversation goes on
    answer_end: str | None = None  # the token with which the model ends an answer
    calls_end: str | None = None  # and a turn with calls
    end_text: str | None = None  # what follows an answer, if that is ordinary text
    text_marks: tuple[str, ...] = ()  # such as Llama 2's [INST]

    @classmethod
    def of(cls, gaps: Gaps, vocabulary: Iterable[str], inner: str) -> Self:
        """`vocabulary` has the added tokens. `inner` has what stands inside a turn, and so marks none."""
        written = "".join(gaps)
        names = sorted((name for name in vocabulary if name in written and _is_mark(name)), key=len, reverse=True)
        token = re.compile("|".join(map(re.escape, names)) or "(?!)")

        def first_outer(found: Iterable[str]) -> str | None:
            return next((name for name in found if name not in inner), None)

        def marks(gap: str) -> list[str]:
            """Beside a token, a role's bare name marks nothing: it can't be forged without that token."""
            texts = token.split(gap if len(gap) <= LONGEST_GAP else "")
            bracketed = [mark for text in texts for mark in _BRACKETED.findall(text) if mark not in inner]
            if bracketed or len(texts) > 1:
                return bracketed
            return [line for line in map(str.strip, texts[0].splitlines()) if _is_mark(line) and line not in inner]

        closers, following = _leading(token, gaps.answer), marks(gaps.answer)
        of_system = marks(f"{gaps.answer}\n{gaps.start}") + marks(gaps.system)  # as if it came after an answer
        return cls(
            closers=closers,
            answer_end=first_outer([*_leading(token, gaps.last_answer), *closers, *token.findall(gaps.last_answer)]),
            calls_end=first_outer(token.findall(gaps.calls)),
            end_text="".join(gaps.answer.partition(following[0])[:2]) if following and not closers else None,
            text_marks=tuple(dict.fromkeys(of_system + marks(gaps.user) + following)),
        )

    def end_tokens(self, eos_names: Collection[str]) -> list[str]:
        """The tokens that must end a turn beside these, which do so already."""
        is_known = any(name in eos_names for name in self.closers)
        return [name for name in (None if is_known else self.answer_end, self.calls_end) if name]

    def defused(self, text: str, before: str = "") -> str:
        """The text with a space inside each mark, and in front if it would complete a mark that `before` begins."""
        for mark in self.text_marks:
            while mark in text:  # a mark may overlap itself
                text = text.replace(mark, f"{mark[:-1]}{'  ' if mark[-2].isspace() else ' '}{mark[-1]}")
        completes = any(mark in before[1 - len(mark) :] + text[: len(mark) - 1] for mark in self.text_marks)
        return f" {text}" if completes else text


def _is_mark(name: str) -> bool:
    """Whether the text is more than a word, white space or punctuation."""
    return bool(re.search(r"\w", name) and re.search(r"[^\w\s]", name))


def _leading(token: re.Pattern[str], text: str) -> tuple[str, ...]:
    """The tokens that open the text, with nothing but white space between them."""
    found = []
    while match := token.match(text := text.lstrip()):
        found.append(match[0])
        text = text[match.end() :]
    return tuple(found)
