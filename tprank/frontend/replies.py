"""Turns the engine's outputs into replies: tokens into text, and final states into embeddings or scores."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.engine.engine import TaskUpdate
from tprank.engine.sampler import SamplingParams, Token
from tprank.engine.sequence import Output, Task
from tprank.errors import InvalidRequest, TprankError
from tprank.frontend.chat.output_format import Parsing
from tprank.frontend.chat.parser import AnswerParser, Stretch, text_of
from tprank.frontend.detokenizer import Detokenizer
from tprank.models.pooling.pooler import softmax
from tprank.protocol.requests import Generate
from tprank.protocol.wire import Body, error_body


class Reply:
    """The frontend's half of a request. The engine gets the `task`, and this gets the task's updates."""

    def __init__(self, task: Task) -> None:
        self.task, self.done = task, not task.sequences
        self.cached_tokens = self.generated = 0
        self.streamed_length = 0  # of its longest choice; a beam's tokens are final only at the end

    def update(self, update: TaskUpdate) -> list[int]:
        """Take a step's outputs. Returns the choices that a stop string has ended, which the engine doesn't know."""
        self.cached_tokens, self.done = update.cached_tokens, update.done
        for output in update.outputs:
            self._add(output)
        return []

    def progress(self) -> list[Body]:
        """Chunks of the tokens that have come since the last call."""
        return []

    def result(self, earlier: list[Body]) -> Body:
        """The last reply. `earlier` are chunks that were taken but not sent."""
        raise NotImplementedError

    def _add(self, output: Output) -> None:
        raise NotImplementedError


class ContentTokens:
    """Tells which of a choice's unsent tokens wrote its content, and not reasoning, calls, markup or a stop string."""

    def __init__(self) -> None:
        self._places: list[range] = []  # in the choice's text
        self._length = 0

    def add(self, length: int, has_text: bool) -> None:
        """Note a token, after which the text has this length. One that completes no character is of the next."""
        self._places.append(range(self._length, max(length, self._length + 1) if has_text else self._length))
        self._length = max(self._length, length)

    def are_known(self, decided: int, content_end: int) -> bool:
        """Whether each token has text that is known to be content, or only text that is known not to be."""
        last = next((place for place in reversed(self._places) if place), None)
        return last is None or last.stop <= decided or last.start < content_end

    def take(self, content: list[Stretch]) -> list[bool]:
        """For each token since the last call, whether it wrote any of this content."""
        places, self._places = self._places, []
        waiting, flags = [stretch for stretch in reversed(content) if stretch.text], []
        for place in places:
            while waiting and waiting[-1].end <= place.start:
                waiting.pop()
            flags.append(bool(place and waiting and waiting[-1].start < place.stop))
        return flags


@dataclass
class _Choice:
    text: Detokenizer
    length: int = 0
    unsent: list[Token] = field(default_factory=list)
    finish_reason: str | None = None
    parser: AnswerParser | None = None
    marked: Detokenizer | None = None  # the text with the special tokens that the parser needs, if it lacks any
    written: str = ""  # since the last chunk
    sent: int = 0  # characters of text in the earlier chunks
    content_tokens: ContentTokens | None = None  # if only those are to have logprobs
    is_whole: bool = False  # the model ended it, and no limit or stop string did

    @property
    def is_ready(self) -> bool:
        """Whether it has tokens to send. They wait while it isn't known which of them are of the content."""
        if not self.unsent or self.content_tokens is None or self.finish_reason:
            return bool(self.unsent)
        if self.parser:
            return self.content_tokens.are_known(self.parser.decided, self.parser.content_end)
        released = self.sent + len(self.written)
        return self.content_tokens.are_known(released, released)

    def parse(self) -> None:
        """Take the text that has been released."""
        self.written += (text := self.text.take())
        if self.parser:
            self.parser.push(self.marked.take() if self.marked else text)


class GenerateReply(Reply):
    def __init__(
        self, task: Task, params: SamplingParams, text: Detokenizer, request: Generate, parsing: Parsing | None
    ) -> None:
        """Resumed tokens are detokenized again, and not reported again."""
        super().__init__(task)
        self._params, self._parsing, self._reasoning_tokens = params, parsing, 0
        self._choices = [_Choice(text.fork()) for _ in range(params.n)]
        for choice in self._choices:
            if parsing:
                choice.parser = parsing.new_parser()
                choice.marked = None if parsing.markers <= text.kept else text.showing(parsing.markers)
            if request.content_logprobs and params.logprobs is not None:
                choice.content_tokens = ContentTokens()
        for number in self.update(TaskUpdate(task.take_outputs(), done=self.done)):
            task.finish_choice(number)
        for number, (choice, ids) in enumerate(zip(self._choices, request.resume, strict=False)):
            if choice.length < len(ids):
                raise InvalidRequest(f"choice {number} ended after {choice.length} of these tokens", "resume")
            if choice.unsent:
                self._chunk(number, choice)
        self.generated = 0

    def update(self, update: TaskUpdate) -> list[int]:
        super().update(update)
        self.done |= all(choice.finish_reason for choice in self._choices)
        going_on = (output.number for output in update.outputs if not output.finish_reason)
        return [number for number in going_on if self._choices[number].finish_reason]

    def progress(self) -> list[Body]:
        return [self._chunk(number, choice) for number, choice in enumerate(self._choices) if choice.is_ready]

    def result(self, earlier: list[Body]) -> Body:
        return {
            "type": "result",
            "chunks": earlier + self.progress(),
            "prompt_tokens": self.task.prompt_tokens,
            "completion_tokens": sum(choice.length for choice in self._choices),
            "cached_tokens": self.cached_tokens,
            "seed": self._params.seed,
        } | ({"reasoning_tokens": self._reasoning_tokens} if self._reasoning_tokens else {})

    def _add(self, output: Output) -> None:
        choice, stop_token = self._choices[output.number], None
        choice.finish_reason, texts = output.finish_reason, [choice.text, *filter(None, [choice.marked])]
        for token in output.tokens:
            choice.unsent.append(token)
            choice.length += 1
            self.generated += 1
            is_stop_token = token.id in self._params.stop_ids
            has_stop_string = not is_stop_token and sum(text.push(token.id) for text in texts)
            if choice.content_tokens:
                choice.content_tokens.add(texts[-1].length, not is_stop_token and texts[-1].shows(token.id))
            if has_stop_string:
                choice.finish_reason = "stop"
                break
            if is_stop_token:
                stop_token, choice.is_whole = token.id, choice.finish_reason == "stop"
            choice.parse()
            self._reasoning_tokens += bool(choice.parser and choice.parser.is_thinking)
        for text in texts if choice.finish_reason else ():
            text.close(stop_token)
        if self._params.num_beams == 1:
            self.streamed_length = max(self.streamed_length, choice.length)

    def _chunk(self, number: int, choice: _Choice) -> Body:
        tokens, choice.unsent = choice.unsent, []
        ids = [token.id for token in tokens]
        choice.parse()
        text, choice.written = choice.written, ""
        chunk: Body = {"index": number, "text": text, "token_ids": ids, "finish_reason": choice.finish_reason}
        content = [Stretch(choice.sent, text)]
        choice.sent += len(text)
        if self._parsing and choice.parser:
            if choice.finish_reason and (calls := choice.parser.close(choice.is_whole)):
                chunk["tool_calls"] = self._parsing.identified(calls, self._params.seed, number)
            content, chunk["reasoning"] = choice.parser.take()
            chunk["content"] = text_of(content)
            chunk["text"] = chunk["content" if self._parsing.text_is_content else "text"]
        if self._params.logprobs is None:
            return chunk
        chunk |= _logprobs(tokens, True)
        for place, is_content in enumerate(choice.content_tokens.take(content) if choice.content_tokens else ()):
            if not is_content:
                chunk["logprobs"][place], chunk["top_logprobs"][place] = None, []
        return chunk


class ScoreReply(Reply):
    def __init__(self, task: Task, with_alternatives: bool) -> None:
        super().__init__(task)
        self._with_alternatives = with_alternatives
        self._tokens: list[Token] = []

    def result(self, earlier: list[Body]) -> Body:
        ids, logprobs = [token.id for token in self._tokens], _logprobs(self._tokens, self._with_alternatives)
        return {"type": "result", "token_ids": ids, "cached_tokens": self.cached_tokens, **logprobs}

    def _add(self, output: Output) -> None:
        self._tokens += output.tokens


class ChooseReply(Reply):
    def __init__(self, task: Task, lengths: dict[str, int]) -> None:
        """`lengths` has each label's number of tokens."""
        super().__init__(task)
        self._labels, self._lengths, self._totals = list(lengths), list(lengths.values()), np.zeros(len(lengths))

    def result(self, earlier: list[Body]) -> Body:
        scores = dict(zip(self._labels, softmax(self._totals).tolist(), strict=True))
        usage = {"prompt_tokens": self.task.prompt_tokens, "cached_tokens": self.cached_tokens}
        return {"type": "result", "scores": scores, **usage}

    def _add(self, output: Output) -> None:
        logprobs, length = np.array([token.logprob for token in output.tokens]), self._lengths[output.number]
        self._totals[output.number] = logprobs[:length].sum() + np.logaddexp.reduce(logprobs[length:])


class PoolingReply(Reply):
    """Embeddings or scores. `pool(number, states)` gives a text's result, and `about` describes all of them."""

    def __init__(
        self, task: Task, pool: Callable[[int, Floats], NDArray[Any]], about: Body, refused: dict[int, TprankError]
    ) -> None:
        super().__init__(task)
        self._pool, self._about = pool, about
        self._results: dict[int, object] = {number: error_body(error) for number, error in refused.items()}

    def result(self, earlier: list[Body]) -> Body:
        results = [self._results[number] for number in range(len(self._results))]
        return {"type": "result", "results": results, "prompt_tokens": self.task.prompt_tokens, **self._about}

    def _add(self, output: Output) -> None:
        number, _, _, states = output
        assert states is not None
        with np.errstate(all="ignore"):
            result = self._pool(number, states)
        if not (np.isfinite(states.sum()) and np.isfinite(result).all()):
            self._results[number] = error_body(TprankError("the model's output for this text is not finite"))
        else:
            self._results[number] = result.tolist() if "labels" in self._about else result.astype("<f4").tobytes()


def _logprobs(tokens: list[Token], with_alternatives: bool) -> Body:
    alternatives = {"top_logprobs": [token.alternatives for token in tokens]} if with_alternatives else {}
    return {"logprobs": [token.logprob for token in tokens], **alternatives}
