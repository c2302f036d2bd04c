"""Requests to tasks. Whatever passes here can be run, so a bad request never reaches another rank."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tprank.batch import Capacity
from tprank.engine.beams import BeamSearch
from tprank.engine.choices import Sampling
from tprank.engine.sampling import Rules
from tprank.engine.scoring import Scoring
from tprank.engine.sequence import Source
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.chat import ChatTemplate
from tprank.frontend.defaults import Defaults
from tprank.frontend.grammar import GrammarCompiler, Guide
from tprank.frontend.images import ImageProcessor
from tprank.frontend.prompts import Prompts
from tprank.frontend.room import Room
from tprank.frontend.tokenizer import load_tokenizer
from tprank.frontend.transcript import Transcript
from tprank.frontend.vocabulary import Vocabulary
from tprank.protocol.requests import TOOL_CALL_TAGS, Generate, Score, Texts
from tprank.protocol.wire import Body


@dataclass(frozen=True)
class Intake:
    """Of a model that writes text. Immutable, so that other threads can prepare the slow requests."""

    vocabulary: Vocabulary
    template: ChatTemplate
    defaults: Defaults
    capacity: Capacity
    prompts: Prompts
    grammars: GrammarCompiler
    images: ImageProcessor | None = None

    @classmethod
    def load(
        cls, folder: Path, capacity: Capacity, chat_template: Path | None = None, trust_remote_code: bool = False
    ) -> Self:
        tokenizer = load_tokenizer(folder, trust_remote_code)
        vocabulary = Vocabulary.of(
            tokenizer, capacity.vocab_size, capacity.tiles.placeholder if capacity.tiles else None
        )
        images = ImageProcessor(folder, tokenizer, vocabulary, capacity) if capacity.tiles else None
        if images and images.chat_template:
            tokenizer.chat_template = images.chat_template
        if chat_template:
            try:
                tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise StartupError(f"can't read the chat template {chat_template}: {error}") from None
        defaults = Defaults.load(folder, capacity, tokenizer.eos_token_id)
        return cls(
            vocabulary,
            ChatTemplate(tokenizer, vocabulary.escapes, images.placeholder if images else None),
            defaults,
            capacity,
            Prompts(vocabulary, capacity.max_context),
            GrammarCompiler(vocabulary, defaults.eos_ids),
            images,
        )

    def describe(self) -> Body:
        """Its part of `info`."""
        return {
            "serves": ["generate", "score"],
            "chat_template": self.template.exists,
            "tools": self.template.takes_tools,
            "images": self.images.describe() if self.images else None,
            "defaults": self.defaults.describe(),
        }

    def task(self, client: Hashable, request: Generate | Score | Texts) -> Sampling | BeamSearch | Scoring:
        if isinstance(request, Texts):
            raise InvalidRequest(f"this model writes text; to {type(request).__name__.lower()}, serve an encoder", "op")
        return self.generation(client, request) if isinstance(request, Generate) else self.scoring(client, request)

    def generation(self, client: Hashable, request: Generate, guide: Guide | None = None) -> Sampling | BeamSearch:
        """`guide` is the request's grammar, if that has been compiled already."""
        self.vocabulary.check(request.stop_token_ids, "stop_token_ids")
        self.vocabulary.check(list(request.logit_bias), "logit_bias")
        for ids in request.resume:
            self.vocabulary.check(ids, "resume")
        beams = self.defaults.beams(request)
        if request.resume and (beams > 1 or len(request.resume) > request.n):
            raise InvalidRequest("takes at most one list of ids a choice, and no beams", "resume")

        request = self.template.posed(request)
        field, given, special = self._prompt(request)
        prompt, source = self._read(given, field, request.truncate and not request.images, special)
        shown = self.images.expand(prompt, request.images, request.truncate) if self.images and request.images else None
        prompt = shown.ids if shown else prompt
        room = Room(self.capacity, beams, len(source.tokens) if source else 0)
        least = request.max_tokens or request.min_tokens or 1
        if request.truncate:
            # With no limit stated, leave the answer what it would get by default, up to half of the room.
            wanted = request.max_tokens or max(least, self.defaults.max_tokens(request, 0, (1 + room.after(1)) // 2))
            prompt = room.truncated(prompt, wanted, self.vocabulary.bos_id)
        prompt, tiles = shown.place(prompt) if shown else (prompt, ())
        if least > (left := room.after(len(prompt))):
            raise room.too_long(
                len(prompt), least, field if left < 1 else "max_tokens" if request.max_tokens else "min_tokens"
            )

        max_tokens = request.max_tokens or self.defaults.max_tokens(request, len(prompt), left)
        guide = guide or self.grammars.compile(request)
        return self._search(client, request, prompt, max_tokens, guide).given(tiles, source)

    def _search(
        self, client: Hashable, request: Generate, prompt: list[int], max_tokens: int, guide: Guide | None
    ) -> Sampling | BeamSearch:
        decoding = self.defaults.decoding(request, len(prompt), max_tokens)
        if request.resume and decoding.temperature and request.seed is None:
            raise InvalidRequest("is needed to resume a sample", "seed")
        stops = self.defaults.stops(request)
        special = {self.vocabulary.special[stop] for stop in stops if stop in self.vocabulary.special}
        decoding = replace(decoding, stop_ids=decoding.stop_ids | special)
        kept = self._kept_special_tokens(request)
        text = Transcript(self.vocabulary, stops, self._continues_text(request, prompt), kept=kept)
        if guide:
            guide = guide.for_request(decoding.stop_ids, max(decoding.n, decoding.num_beams))
            # The text is exactly what the grammar saw, and the model's own habits must not break it.
            text = Transcript(self.vocabulary, tuple(request.stop), continues=True, verbatim=True, kept=kept)
            least, ngram = request.min_tokens or 0, request.no_repeat_ngram_size or 0
            decoding = replace(decoding, rules=Rules(), min_tokens=least, no_repeat_ngram_size=ngram)
        if decoding.num_beams > 1:
            return BeamSearch(client, prompt, decoding, text, guide)
        return Sampling(client, prompt, decoding, text, request.resume, guide)

    def _kept_special_tokens(self, request: Generate) -> frozenset[int]:
        special = self.vocabulary.special
        if not request.skip_special_tokens:
            return frozenset(special.values())
        return frozenset(special[tag] for tag in TOOL_CALL_TAGS if request.tools and tag in special)

    def _continues_text(self, request: Generate, prompt: list[int]) -> bool:
        """Whether the answer joins on to text of the prompt's, and so keeps its leading space."""
        if self.capacity.max_source_tokens:
            return False
        if request.messages is not None:
            return bool(request.chat_template_kwargs.get("continue_final_message"))
        return not (request.skip_special_tokens and self.vocabulary.visible.isdisjoint(prompt))

    def scoring(self, client: Hashable, request: Score) -> Scoring:
        context, source = self._read(request.prompt, "prompt", request.truncate, special=True)
        room, bos_id = Room(self.capacity, 1, len(source.tokens) if source else 0), self.vocabulary.bos_id
        if request.continuation is None:
            if source:
                raise InvalidRequest("is required: an encoder-decoder scores a target, given a source", "continuation")
            if request.truncate:
                context = room.truncated(context, 0, bos_id)
            context, targets, field = context[:1], context[1:], "prompt"
        else:
            before = None if source else request.prompt if isinstance(request.prompt, str) else ""
            targets, field = self.prompts.continuation(request.continuation, before), "continuation"
            if request.truncate:
                context = room.truncated(context, len(targets), bos_id)
        if len(targets) > (left := room.after(len(context))):
            raise room.too_long(len(context) + len(targets), 0, "prompt" if left < 1 else field)
        return Scoring(client, context, targets, request.logprobs).given(source=source)

    def _prompt(self, request: Generate) -> tuple[str, str | list[int], bool]:
        """Its field, its text or ids, and whether the tokenizer is to add its special tokens."""
        if request.prompt is not None and request.messages is None:
            for name in request.model_fields_set & {"tools", "chat_template_kwargs"}:
                raise InvalidRequest("goes with messages, not with a raw prompt", name)
            if "parse_special_tokens" in request.model_fields_set and not request.parse_special_tokens:
                raise InvalidRequest("can be false only with messages; a raw prompt is parsed", "parse_special_tokens")
            return "prompt", request.prompt, True
        if request.prompt is None and request.messages is not None:
            # A processor's template leaves BOS to the tokenizer, and an encoder needs its EOS.
            return "messages", self.template.render(request), bool(self.images or self.capacity.max_source_tokens)
        raise InvalidRequest("give either a prompt or messages", "prompt")

    def _read(
        self, given: str | list[int], field: str, truncate: bool, special: bool
    ) -> tuple[list[int], Source | None]:
        """The decoder's first tokens, and what the encoder reads if there is one."""
        if self.defaults.start_id is None:
            return self.prompts.prompt(given, field, truncate, special), None
        return [self.defaults.start_id], Source(tuple(self.prompts.source(given, field, truncate)))
