"""Turns generate and score requests into engine tasks. Whatever passes here can be run, on every rank."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from tprank.batch import BLOCK_TOKENS, SPARE_STATES, Capacity
from tprank.engine.kv_cache import blocks_for
from tprank.engine.sampler import Rules, SamplingParams
from tprank.engine.sequence import Limit, Source, Task
from tprank.engine.tasks.beam_search import BeamSearchTask
from tprank.engine.tasks.generate import GenerateTask
from tprank.engine.tasks.score import ScoreTask
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.chat_template import ChatTemplate
from tprank.frontend.detokenizer import Detokenizer, StopStringGuide
from tprank.frontend.generation_config import GenerationConfig
from tprank.frontend.images import ImageProcessor
from tprank.frontend.pooling_input import PoolingInputProcessor
from tprank.frontend.replies import GenerateReply, Reply, ScoreReply
from tprank.frontend.structured_output import GrammarCompiler, Guide
from tprank.frontend.tokenizer import ModelTokenizer, blaming
from tprank.protocol.requests import TOOL_CALL_TAGS, Generate, Score, Texts
from tprank.protocol.wire import Body
from tprank.settings import Settings


@dataclass(frozen=True)
class LengthLimits:
    """The lengths that one request may have. Beams share only the prompt's whole blocks, and a source."""

    capacity: Capacity
    beams: int = 1
    source_length: int = 0

    def after(self, prompt_length: int) -> int:
        """How many new tokens fit."""
        shared = (prompt_length - 1) // BLOCK_TOKENS
        blocks_a_beam = shared + (self.capacity.kv_blocks - blocks_for(self.source_length) - shared) // self.beams
        return min(self.capacity.max_context, blocks_a_beam * BLOCK_TOKENS) - prompt_length

    def as_first(self, request: Generate | Score) -> Self:
        """The limits of the replica that first had the request, so that it ends here as it would have there."""
        if request.first_cache_tokens is None:
            return self
        return replace(self, capacity=replace(self.capacity, kv_blocks=blocks_for(request.first_cache_tokens)))

    def outgrown(self, length: int) -> InvalidRequest:
        return InvalidRequest(
            f"this request was accepted for up to {length:,} tokens, and has outgrown the KV cache of "
            f"{self.capacity.kv_blocks * BLOCK_TOKENS:,} tokens of the replica that resumed it"
        )

    def truncated(self, prompt: list[int], new_tokens: int, bos_id: int | None) -> list[int]:
        """The prompt's end that leaves room for `new_tokens`, keeping its BOS; all of it if no end does."""
        longest = min(len(prompt), self.capacity.max_context - new_tokens)
        length = next((n for n in range(longest, 0, -1) if self.after(n) >= new_tokens), len(prompt))
        head = prompt[:1] if prompt[0] == bos_id and length > 1 else []
        return head + prompt[len(prompt) - length + len(head) :]

    def too_long(self, prompt_length: int, new_tokens: int, field: str) -> InvalidRequest:
        needs = f"{prompt_length:,} tokens of input" + (f" and {new_tokens:,} new ones" if new_tokens else "")
        if self.source_length:
            needs = f"{prompt_length + new_tokens:,} tokens of the decoder"
        if prompt_length + new_tokens > self.capacity.max_context:
            limit = f"the context of {self.capacity.max_context:,} tokens"
        else:
            needs += f" in each of {self.beams} beams" if self.beams > 1 else ""
            needs += f" and a source of {self.source_length:,}" if self.source_length else ""
            limit = f"the KV cache of {self.capacity.kv_blocks * BLOCK_TOKENS:,} tokens (--kv-cache-tokens)"
        cure = "shorten it, or pass truncate" if field in ("prompt", "messages") else "ask for fewer"
        return InvalidRequest(f"{needs} don't fit {limit}; {cure}", field)


Given = str | list[int]


@dataclass(frozen=True)
class PromptEncoder:
    tokenizer: ModelTokenizer
    max_context: int

    def prompt(self, given: Given, field: str, truncate: bool, special: bool) -> list[int]:
        """A prompt's ids; with `truncate`, at least as much of its end as the context holds."""
        return self._ids(given, field, partial(self.tokenizer.encode, special=special), "end" if truncate else None)

    def source(self, given: Given, field: str, truncate: bool) -> list[int]:
        """What an encoder reads. As in transformers, `truncate` keeps its start and its closing special token."""
        ids = self._ids(given, field, partial(self.tokenizer.encode, special=True), "start" if truncate else None)
        if len(ids) <= self.max_context:
            return ids
        if not truncate:
            raise self._too_long(f"{len(ids):,} tokens of input", field)
        closing = [] if ids[-1] in self.tokenizer.visible else ids[-1:]
        return ids[: self.max_context - len(closing)] + closing

    def continuation(self, given: Given, before: str | None) -> list[int]:
        """The ids that follow the text `before`; without one, an encoder-decoder's whole target."""
        if before is None:
            return self._ids(given, "continuation", self.tokenizer.encode_target)
        end = self.tokenizer.clip(before, 0, keep_end=True)
        return self._ids(given, "continuation", partial(self.tokenizer.encode_after, end))

    def _ids(
        self, given: Given, field: str, encode: Callable[[str], list[int]], keep: Literal["start", "end"] | None = None
    ) -> list[int]:
        """A text's checked ids. One that is far too long is refused, unless `keep` names the part to take."""
        ids = given
        if isinstance(ids, str):
            if len(ids) > self.max_context * self.tokenizer.longest_token and keep is None:
                raise self._too_long(f"{len(ids):,} characters", field)
            with blaming(field):
                text = self.tokenizer.clip(ids, self.max_context, keep_end=keep == "end")
                if len(text) < len(ids) and keep is None:
                    raise self._too_long(f"{len(ids):,} characters", field)
                ids = encode(text)
        if not given or not ids:
            raise InvalidRequest("is empty", field)
        self.tokenizer.check(ids, field)
        return ids

    def _too_long(self, size: str, field: str) -> InvalidRequest:
        return InvalidRequest(
            f"{size} don't fit the context of {self.max_context:,} tokens; shorten it, or pass truncate", field
        )


@dataclass(frozen=True)
class InputProcessor:
    """Makes the tasks of a model that writes text. It is immutable, so other threads can prepare slow requests."""

    tokenizer: ModelTokenizer
    template: ChatTemplate
    defaults: GenerationConfig
    capacity: Capacity
    prompts: PromptEncoder
    grammars: GrammarCompiler
    images: ImageProcessor | None = None
    pooling: PoolingInputProcessor | None = None  # if the model embeds too

    @classmethod
    def load(cls, folder: Path, capacity: Capacity, hf_tokenizer: Any, chat_template: Path | None = None) -> Self:
        tokenizer = ModelTokenizer.of(
            hf_tokenizer, capacity.vocab_size, capacity.tiles.placeholder if capacity.tiles else None
        )
        images = ImageProcessor(folder, hf_tokenizer, tokenizer, capacity) if capacity.tiles else None
        if images and images.chat_template:
            hf_tokenizer.chat_template = images.chat_template
        if chat_template:
            try:
                hf_tokenizer.chat_template = chat_template.read_text(encoding="utf-8-sig")
            except (OSError, UnicodeError) as error:
                raise StartupError(f"can't read the chat template {chat_template}: {error}") from None
        defaults = GenerationConfig.load(folder, capacity, hf_tokenizer.eos_token_id)
        return cls(
            tokenizer,
            ChatTemplate(hf_tokenizer, tokenizer.escapes, images.placeholder if images else None),
            defaults,
            capacity,
            PromptEncoder(tokenizer, capacity.max_context),
            GrammarCompiler(tokenizer, defaults.eos_ids),
            images,
        )

    def describe(self) -> Body:
        """The input processor's part of `info`."""
        return {
            "serves": ["generate", "score", *(self.pooling.serves if self.pooling else ())],
            "chat_template": self.template.exists,
            "tools": self.template.takes_tools,
            "images": self.images.describe() if self.images else None,
            "defaults": self.defaults.describe(),
            **(self.pooling.describe_results() if self.pooling else {}),
        }

    def process(self, client: Hashable, request: Generate | Score | Texts) -> Reply:
        if isinstance(request, Texts):
            if self.pooling:
                return self.pooling.process(client, request)
            raise InvalidRequest(f"this model writes text; to {type(request).__name__.lower()}, serve an encoder", "op")
        return self.generation(client, request) if isinstance(request, Generate) else self.scoring(client, request)

    def generation(self, client: Hashable, request: Generate, guide: Guide | None = None) -> GenerateReply:
        """A generate request's task and reply. `guide` is its grammar, if that has been compiled already."""
        self.tokenizer.check(request.stop_token_ids, "stop_token_ids")
        self.tokenizer.check(list(request.logit_bias), "logit_bias")
        for ids in request.resume:
            self.tokenizer.check(ids, "resume")
        beams = self.defaults.beams(request)
        if request.resume and (beams > 1 or len(request.resume) > request.n):
            raise InvalidRequest("takes at most one list of ids a choice, and no beams", "resume")

        request = self.template.posed(request)
        field, given, special = self._prompt(request)
        prompt, source = self._read(given, field, request.truncate and not request.images, special)
        shown = self.images.expand(prompt, request.images, request.truncate) if self.images and request.images else None
        prompt = shown.ids if shown else prompt
        if beams > 1 and 0 < (states := self.capacity.state_slots) < beams + SPARE_STATES:
            raise InvalidRequest(
                f"needs {beams + SPARE_STATES} recurrent states; this server has {states}", "num_beams"
            )
        here = LengthLimits(self.capacity, beams, len(source.tokens) if source else 0)
        lengths = here.as_first(request)
        least = request.max_tokens or request.min_tokens or 1
        if request.truncate:
            # With no limit stated, leave the answer what it would get by default, up to half of the room.
            wanted = request.max_tokens or max(least, self.defaults.max_tokens(request, 0, (1 + lengths.after(1)) // 2))
            prompt = lengths.truncated(prompt, wanted, self.tokenizer.bos_id)
        prompt, tiles = shown.locate_tiles(prompt) if shown else (prompt, ())
        if least > (left := lengths.after(len(prompt))):
            raise lengths.too_long(
                len(prompt), least, field if left < 1 else "max_tokens" if request.max_tokens else "min_tokens"
            )

        max_tokens = request.max_tokens or self.defaults.max_tokens(request, len(prompt), left)
        guide = guide or self.grammars.compile(request)
        params, text = self._sampling(request, prompt, max_tokens, guided=guide is not None)
        guide = guide and guide.for_request(params.stop_ids, max(params.n, params.num_beams))
        task: Task
        if params.num_beams > 1:
            task = BeamSearchTask(client, prompt, params, StopStringGuide(text, guide) if text.stops else guide)
        else:
            task = GenerateTask(client, prompt, params, request.resume, guide)
        if (room := here.after(len(prompt))) < max_tokens:
            task.limit = Limit(len(prompt) + room, here.outgrown(len(prompt) + max_tokens))
            if room < 1 or any(len(sequence.tokens) > task.limit.length for sequence in task.sequences):
                raise task.limit.error
        return GenerateReply(task.given(tiles, source), params, text, request.resume)

    def _sampling(
        self, request: Generate, prompt: list[int], max_tokens: int, guided: bool
    ) -> tuple[SamplingParams, Detokenizer]:
        params = self.defaults.params(request, len(prompt), max_tokens)
        if request.resume and params.temperature and request.seed is None:
            raise InvalidRequest("is needed to resume a sample", "seed")
        stops, kept = self.defaults.stops(request), self._kept_special_tokens(request)
        named = {self.tokenizer.special[stop] for stop in stops if stop in self.tokenizer.special}
        if guided and not request.skip_special_tokens:
            named &= self.defaults.eos_ids  # the grammar may call for the others, and would ban them as stop tokens
        params = replace(params, stop_ids=params.stop_ids | named)
        if not guided:
            return params, Detokenizer(self.tokenizer, stops, self._continues_text(request, prompt), kept=kept)
        # The text is exactly what the grammar saw, and the model's own habits must not break it.
        least, ngram = request.min_tokens or 0, request.no_repeat_ngram_size or 0
        params = replace(params, rules=Rules(), min_tokens=least, no_repeat_ngram_size=ngram)
        return params, Detokenizer(self.tokenizer, tuple(request.stop), continues=True, verbatim=True, kept=kept)

    def _kept_special_tokens(self, request: Generate) -> frozenset[int]:
        special = self.tokenizer.special
        if not request.skip_special_tokens:
            return frozenset(special.values())
        return frozenset(special[tag] for tag in TOOL_CALL_TAGS if request.tools and tag in special)

    def _continues_text(self, request: Generate, prompt: list[int]) -> bool:
        """Whether the answer joins on to text of the prompt's, and so keeps its leading space."""
        if self.capacity.max_source_tokens:
            return False
        if request.messages is not None:
            return bool(request.chat_template_kwargs.get("continue_final_message"))
        return not (request.skip_special_tokens and self.tokenizer.visible.isdisjoint(prompt))

    def scoring(self, client: Hashable, request: Score) -> ScoreReply:
        context, source = self._read(request.prompt, "prompt", request.truncate, special=True)
        lengths, bos_id = LengthLimits(self.capacity, 1, len(source.tokens) if source else 0), self.tokenizer.bos_id
        if request.continuation is None:
            if source:
                raise InvalidRequest("is required: an encoder-decoder scores a target, given a source", "continuation")
            if request.truncate:
                context = lengths.as_first(request).truncated(context, 0, bos_id)
            context, targets, field = context[:1], context[1:], "prompt"
        else:
            before = None if source else request.prompt if isinstance(request.prompt, str) else ""
            targets, field = self.prompts.continuation(request.continuation, before), "continuation"
            if request.truncate:
                context = lengths.as_first(request).truncated(context, len(targets), bos_id)
        if len(targets) > (left := lengths.after(len(context))):
            raise lengths.too_long(len(context) + len(targets), 0, "prompt" if left < 1 else field)
        task = ScoreTask(client, context, targets, request.logprobs or 0).given(source=source)
        return ScoreReply(task, with_alternatives=request.logprobs is not None)

    def _prompt(self, request: Generate) -> tuple[str, str | list[int], bool]:
        """The prompt's field, its text or ids, and whether the tokenizer is to add its special tokens."""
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


def load_processor(
    folder: Path, capacity: Capacity, hf_tokenizer: Any, settings: Settings, *, writes: bool, pools: bool
) -> InputProcessor | PoolingInputProcessor:
    """The processor of a model that writes text, pools, or does both."""
    pooling = PoolingInputProcessor.load(folder, capacity, hf_tokenizer, settings.max_context) if pools else None
    if pooling and not writes:
        return pooling
    return replace(InputProcessor.load(folder, capacity, hf_tokenizer, settings.chat_template), pooling=pooling)
