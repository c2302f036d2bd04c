"""Turns embed and classify requests into pooling tasks. Whatever passes here can be run, on every rank."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from tokenizers import normalizers

from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.tasks.pooling import PoolingSequence, PoolingTask
from tprank.errors import InvalidRequest, StartupError, TprankError
from tprank.frontend.pooling_template import InputTemplate
from tprank.frontend.prompts import beyond_context
from tprank.frontend.replies import PoolingReply
from tprank.frontend.tokenizer import ModelTokenizer, blaming
from tprank.models import registry
from tprank.models.omissions import unserved_head
from tprank.models.pooling.classifier import Classifier, read_classifier
from tprank.models.pooling.sentence_transformers import SentenceTransformersConfig
from tprank.protocol.requests import Choose, Classify, Embed, Generate, Score, Texts, quote
from tprank.protocol.wire import Body
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.source import open_source

_NO_PAIRS = "a text should be a string or a list of token ids; only classify takes pairs"
_WHOLE_CHARS = 2**16  # up to this, a text may fit however long it is for its tokens: normalisers drop characters


@dataclass(frozen=True)
class Frame:
    """What a tokenizer puts round one text or two. A slot is a special token's id, or None for a text, and a type."""

    slots: tuple[tuple[int | None, int], ...]

    @classmethod
    def learn(cls, hf_tokenizer: Any, *texts: str) -> Self:
        """The frame of an example. That suits every kind of tokenizer, and sets no truncation on a fast one."""
        typed = "token_type_ids" in hf_tokenizer.model_input_names
        example = hf_tokenizer(*texts, return_special_tokens_mask=True, return_token_type_ids=typed)
        ids = example["input_ids"]
        kinds, owners = example.get("token_type_ids"), example.sequence_ids() if example.is_fast else None
        blank = [0] * len(ids)
        marked = zip(ids, example["special_tokens_mask"], kinds or blank, owners or blank, strict=True)
        slots: list[tuple[int | None, int]] = []
        for (special, kind, _), run in groupby(marked, lambda entry: entry[1:]):
            slots += [(token, kind) for token, *_ in run] if special else [(None, kind)]
        return cls(tuple(slots))

    @property
    def texts(self) -> int:
        return sum(token is None for token, _ in self.slots)

    @property
    def specials(self) -> int:
        return len(self.slots) - self.texts

    def fill(self, parts: list[list[int]]) -> PoolingSequence:
        text, waiting = PoolingSequence([]), iter(parts)
        for token, kind in self.slots:
            ids = next(waiting) if token is None else [token]
            text.tokens += ids
            text.types += [kind] * len(ids)
        return text


@dataclass(frozen=True)
class Framer:
    tokenizer: ModelTokenizer
    single: Frame
    pair: Frame | None  # if the tokenizer and the model can tell two texts apart
    limit: int  # in tokens, special ones included
    keeps_end: bool  # of a text that is too long, rather than its start
    template: InputTemplate | None  # which takes the place of a frame

    def frame(self, given: Any, prompt: str, truncate: bool) -> PoolingSequence:
        """The sequence of a text, of a list of two, or of a list of token ids, which are taken raw."""
        parts: Any = [given] if isinstance(given, str) else given
        kinds = set(map(type, parts)) if isinstance(parts, list) else {None}
        if not (kinds <= {int} or (kinds == {str} and (isinstance(given, str) or len(parts) == 2))):
            raise InvalidRequest(
                "a text should be a string, a list of token ids or, to classify, a pair of strings", "texts"
            )
        if not parts or "" in parts:
            raise InvalidRequest("the text is empty", "texts")
        text = self._of_ids(parts, truncate) if kinds == {int} else self._of_strings(parts, prompt, truncate)
        if not text.tokens:
            raise InvalidRequest("the text is empty", "texts")
        self.tokenizer.check(text.tokens, "texts")
        return text

    def prompt_length(self, prompt: str) -> int:
        """A prompt's length as sentence-transformers counts it: with its special tokens, but for the last."""
        if self.template and self.template.takes(1):  # it pools a template's prompt whatever the files say
            return 0
        closed = self.single.slots[-1][0] is not None
        return len(self.tokenizer.encode(prompt, special=False)) + self.single.specials - closed if prompt else 0

    def _of_ids(self, ids: list[int], truncate: bool) -> PoolingSequence:
        if len(ids) > self.limit:
            if not truncate:
                raise self._too_long(f"{len(ids):,} tokens")
            # The special token at the end that is cut stays, as it does for a string.
            edge = 0 if self.keeps_end else -1
            held = int(ids[edge] == self.single.slots[edge][0])
            head = held if self.keeps_end else self.limit - held
            ids = ids[:head] + ids[len(ids) - (self.limit - head) :]
        return PoolingSequence(ids, types=[0] * len(ids))

    def _of_strings(self, strings: list[str], prompt: str, truncate: bool) -> PoolingSequence:
        characters = sum(map(len, strings))
        if not truncate and characters > max(_WHOLE_CHARS, self.limit * self.tokenizer.longest_token):
            raise self._too_long(f"{characters:,} characters")
        with blaming("texts"):
            if self.template and self.template.takes(len(strings)):
                return self._templated(self.template, strings, prompt, truncate)
            return self._framed(strings, prompt, truncate)

    def _templated(self, template: InputTemplate, strings: list[str], prompt: str, truncate: bool) -> PoolingSequence:
        """As in sentence-transformers, what is cut is the end of the texts, and the template's own end stays."""
        strings = [self._clip(string, truncate, keep_end=False) for string in strings]
        ids = template.encode(strings, prompt)
        if len(ids) > self.limit:
            if not truncate:
                raise self._too_long(f"{len(ids):,} tokens")
            if len(template.encode([*strings[:-1], ""], prompt)) >= self.limit:
                cure = "shorten the query" if len(strings) == 2 else "raise --max-context"
                raise InvalidRequest(
                    f"the context of {self.limit:,} tokens ends before the text begins; {cure}", "texts"
                )
            ending = template.ending(len(strings), prompt)
            ids = ids[: self.limit - len(ending)] + ending
        return PoolingSequence(ids, types=[0] * len(ids))

    def _framed(self, strings: list[str], prompt: str, truncate: bool) -> PoolingSequence:
        frame = self.single if len(strings) == 1 else self.pair
        if frame is None:
            raise InvalidRequest("this model and its tokenizer can't encode a pair of texts", "texts")
        clipped = [
            self._clip(string, truncate, keep_end=self.keeps_end) for string in (prompt + strings[0], *strings[1:])
        ]
        parts = [self.tokenizer.encode(string, special=False) for string in clipped]
        lengths = [len(part) for part in parts]
        budget = self.limit - frame.specials
        if sum(lengths) > budget:
            if not truncate or budget < len(parts):
                raise self._too_long(f"{sum(lengths) + frame.specials:,} tokens")
            kept = zip(parts, _shares(lengths, budget), strict=True)
            parts = [part[len(part) - count :] if self.keeps_end else part[:count] for part, count in kept]
        return frame.fill(parts)

    def _clip(self, string: str, truncate: bool, *, keep_end: bool) -> str:
        """A text, or with `truncate` enough of it."""
        text = self.tokenizer.clip(string, self.limit, keep_end=keep_end)
        if len(text) < len(string) and not truncate:
            raise self._too_long(f"{len(string):,} characters")
        return text

    def _too_long(self, size: str) -> InvalidRequest:
        return beyond_context(size, self.limit, "texts")


def _shares(lengths: list[int], budget: int) -> list[int]:
    """The tokens that each text keeps. As in tokenizers, the longer of a pair is cut first, and keeps an odd one."""
    if len(lengths) == 1:
        return [budget]
    shorter = min(*lengths, budget // 2)
    return [budget - shorter, shorter] if lengths[0] > lengths[1] else [shorter, budget - shorter]


@dataclass(frozen=True)
class PoolingInputProcessor:
    framer: Framer
    usage: SentenceTransformersConfig
    classifier: Classifier | None
    tokenizer: ModelTokenizer
    width: int
    is_causal: bool
    unserved_head: str | None  # what the checkpoint was trained for, if that is not to embed or classify
    truncates: bool = False  # unless a request says otherwise
    images = None

    @classmethod
    def load(cls, folder: Path, capacity: Capacity, hf_tokenizer: Any, max_context: int | None) -> Self:
        """The checkpoint may ask for shorter texts than the model can take, and `max_context` overrules it."""
        config = registry.native_config(folder)
        usage = SentenceTransformersConfig.read(folder, config.hidden_size)
        if usage.lower_case:
            _lower_case(hf_tokenizer)
        tokenizer = ModelTokenizer.of(hf_tokenizer, capacity.vocab_size)
        single, pair = Frame.learn(hf_tokenizer, "a"), Frame.learn(hf_tokenizer, "a", "b")
        types = getattr(config, "type_vocab_size", None)  # a family without the field ignores token types

        def fits(frame: Frame, texts: int) -> bool:
            return frame.texts == texts and (types is None or all(kind < types for _, kind in frame.slots))

        if not fits(single, 1):
            raise StartupError(f"the tokenizer in {folder} doesn't suit the model: it gives a text as {single.slots}")
        limit = max_context or min(capacity.max_context, int(usage.max_length or hf_tokenizer.model_max_length))
        if is_causal := bool(capacity.cache_groups):
            limit = min(limit, capacity.kv_blocks * BLOCK_TOKENS)
        if limit <= single.specials:
            raise StartupError(f"a context of {limit} leaves no room beside {single.specials} special tokens")
        classifier = read_classifier(config, Checkpoint(open_source(folder)), usage.score_activation)
        template = InputTemplate.load(folder, usage, hf_tokenizer, tokenizer, classifies=classifier is not None)
        keeps_end = hf_tokenizer.truncation_side == "left"
        framer = Framer(tokenizer, single, pair if fits(pair, 2) else None, limit, keeps_end, template)
        head = None if is_causal else unserved_head(*registry.redeclare(folder)[1:])
        return cls(framer, usage, classifier, tokenizer, config.hidden_size, is_causal, head)

    @property
    def serves(self) -> list[str]:
        return ["embed", "classify"] if self.classifier else ["embed"]

    def describe(self) -> Body:
        """The part of `info` of a model that writes no text."""
        unwritten: Body = {"chat_template": False, "tools": False, "images": None, "defaults": {}}
        return {"serves": self.serves, **unwritten, "max_context": self.framer.limit, **self.describe_results()}

    def describe_results(self) -> Body:
        return {
            "embedding_dimensions": self.usage.embedding.width,
            "pooling": list(self.usage.embedding.poolings),
            "prompts": self.usage.prompts,
            "labels": self.classifier.labels if self.classifier else [],
            "unserved_head": self.unserved_head,
        }

    def process(self, client: Hashable, request: Generate | Score | Choose | Texts) -> PoolingReply:
        if not isinstance(request, Texts):
            cause = "has no LM head, and" if self.is_causal else "is an encoder, which"
            raise InvalidRequest(f"this model {cause} generates no text; it can {' and '.join(self.serves)}", "op")
        about: Body
        if isinstance(request, Embed):
            read = self.usage.embedding
            if (request.dimensions or 0) > read.width:
                raise InvalidRequest(f"this model's embeddings have only {read.width} dimensions", "dimensions")
            read = read.cut(request.dimensions or read.width)
            about = {"dimensions": read.width}
        elif self.classifier and isinstance(request, Classify):
            read = self.classifier.logits if request.logits else self.classifier.scores
            about = {"labels": self.classifier.labels}
        else:
            cause = f"; tprank doesn't serve {self.unserved_head}" if self.unserved_head else ""
            raise InvalidRequest(
                f"this model has no sequence-classification head, so it can't classify; it can embed{cause}", "op"
            )
        prompt = self._prompt(request)
        prompt_length = 0 if read.pools_prompt else self.framer.prompt_length(prompt)
        truncate = self.truncates if request.truncate is None else request.truncate
        texts: dict[int, PoolingSequence] = {}
        refused: dict[int, TprankError] = {}
        for number, given in enumerate(request.texts):
            is_pair = isinstance(given, list) and given and isinstance(given[0], str)
            try:
                if is_pair and not isinstance(request, Classify):
                    raise InvalidRequest(_NO_PAIRS, "texts")
                text = texts[number] = self.framer.frame(given, prompt, truncate)
                if self.classifier and isinstance(request, Classify):
                    del text.tokens[self.classifier.length(text.tokens) :]
                if self.is_causal:
                    text.types, text.wanted = [], len(text.tokens) - 1 if read.poolings == ("lasttoken",) else 0
            except InvalidRequest as error:
                refused[number] = error.with_traceback(None)
        skipped = [prompt_length if isinstance(given, str) else 0 for given in request.texts]
        task = PoolingTask(client, texts, self.width)
        return PoolingReply(task, lambda number, states: read(states, skipped[number]), about, refused)

    def _prompt(self, request: Texts) -> str:
        applies = self.usage.prompted == ("classify" if isinstance(request, Classify) else "embed")
        prompts = self.usage.prompts if applies else {}
        if request.prompt_name is None:
            return self.usage.default_prompt if applies else ""
        if request.prompt_name not in prompts:
            known = ", ".join(map(quote, prompts)) or "none"
            raise InvalidRequest(f"the model has no prompt {quote(request.prompt_name)}; it has {known}", "prompt_name")
        return prompts[request.prompt_name]


def _lower_case(hf_tokenizer: Any) -> None:
    """Inside the tokenizer, where special tokens in a text have been found already."""
    backend = getattr(hf_tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise StartupError(f"tprank can't serve do_lower_case = True with a {type(hf_tokenizer).__name__}")
    steps = [normalizers.Lowercase(), *([] if backend.normalizer is None else [backend.normalizer])]
    backend.normalizer = normalizers.Sequence(steps)
