"""Turns generate, score and choose requests into engine tasks. Whatever passes here can be run, on every rank."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from tprank.batch import SPARE_STATES, Capacity
from tprank.engine.sampler import Rules, SamplingParams
from tprank.engine.sequence import Placements, Source, Task
from tprank.engine.tasks.beam_search import BeamSearchTask
from tprank.engine.tasks.choose import ChooseTask
from tprank.engine.tasks.generate import GenerateTask
from tprank.engine.tasks.score import ScoreTask
from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.chat.formats import THINK
from tprank.frontend.chat.output_format import ChatOutputFormat, Parsing, read_response_template
from tprank.frontend.chat.template import ChatTemplate, read_chat_template
from tprank.frontend.detokenizer import Detokenizer, StopStringGuide, ThinkingLookahead
from tprank.frontend.generation_config import GenerationConfig
from tprank.frontend.images import ImageProcessor
from tprank.frontend.pooling_input import PoolingInputProcessor
from tprank.frontend.prompts import Given, LengthLimits, ModelInput, PromptEncoder
from tprank.frontend.replies import ChooseReply, GenerateReply, Reply, ScoreReply
from tprank.frontend.speech import SpeechProcessor
from tprank.frontend.structured_output import GrammarCompiler, Guide
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.protocol.faults import quote
from tprank.protocol.requests import TOOL_CALL_TAGS, Choose, Generate, Score, Texts, abilities
from tprank.protocol.wire import Body
from tprank.settings import Settings

_OF_A_CHAT = {"tools", "tool_choice", "reasoning_effort", "continue_final_message", "chat_template_kwargs"}


@dataclass(frozen=True)
class InputProcessor:
    """Makes the tasks of a model that writes text. It is immutable, so other threads can prepare slow requests."""

    tokenizer: ModelTokenizer
    template: ChatTemplate
    output_format: ChatOutputFormat
    defaults: GenerationConfig
    capacity: Capacity
    prompts: PromptEncoder
    grammars: GrammarCompiler
    images: ImageProcessor | None = None
    pooling: PoolingInputProcessor | None = None  # if the model embeds too

    @classmethod
    def load(
        cls,
        folder: Path,
        capacity: Capacity,
        hf_tokenizer: Any,
        chat_template: Path | None = None,
        response_template: Path | None = None,
    ) -> Self:
        tokenizer = ModelTokenizer.of(
            hf_tokenizer, capacity.vocab_size, capacity.tiles.placeholder if capacity.tiles else None
        )
        images = ImageProcessor(folder, hf_tokenizer, tokenizer, capacity) if capacity.tiles else None
        if images and images.chat_template:
            hf_tokenizer.chat_template = images.chat_template
        if chat_template:
            hf_tokenizer.chat_template = read_chat_template(chat_template)
        defaults = GenerationConfig.load(folder, capacity, hf_tokenizer.eos_token_id)
        own = read_response_template(hf_tokenizer, response_template)
        template = ChatTemplate(hf_tokenizer, tokenizer.escapes, images.placeholder if images else None, own)
        if template.exists and not capacity.max_source_tokens:  # an encoder-decoder's template is of its source
            defaults = defaults.ending_at(_turn_ends(template, hf_tokenizer, tokenizer, defaults.eos_ids))
        output_format = ChatOutputFormat.of(template, own, tokenizer)
        return cls(
            tokenizer,
            template,
            output_format,
            defaults,
            capacity,
            PromptEncoder(tokenizer, capacity.max_context),
            GrammarCompiler(tokenizer, defaults.eos_ids, output_format.grammar),
            images,
        )

    def describe(self) -> Body:
        """The input processor's part of `info`."""
        return {
            "serves": ["generate", "score", *(self.pooling.serves if self.pooling else ())],
            "chat_template": self.template.exists,
            **self.output_format.describe(),
            "images": self.images.describe() if self.images else None,
            "defaults": self.defaults.describe(),
            **(self.pooling.describe_results() if self.pooling else {}),
        }

    def process(self, client: Hashable, request: Generate | Score | Choose | Texts) -> Reply:
        if isinstance(request, Texts):
            if self.pooling:
                return self.pooling.process(client, request)
            wanted = abilities([type(request).__name__.lower()])
            raise InvalidRequest(f"this model generates; to {wanted}, serve an encoder", "op")
        if isinstance(request, Choose):
            return self.choosing(client, request)
        return self.generation(client, request) if isinstance(request, Generate) else self.scoring(client, request)

    def generation(self, client: Hashable, request: Generate, guide: Guide | None = None) -> GenerateReply:
        """A generate request's task and reply. `guide` is its grammar, if that has been compiled already."""
        beams = self.defaults.beams(request)
        self._check(request, beams)
        request = self.template.as_chat(request)
        given = self._input(request)
        parsing = None if request.messages is None else self.output_format.parsing(request, str(given.content))
        lengths = given.limits(self.capacity, beams)
        prompt, tiles, max_tokens = self._fit(request, given, lengths.as_first(request))
        guide = guide or self.grammars.compile(request)
        params, text = self._sampling(request, prompt, max_tokens, guided=guide is not None)
        text.lookahead = parsing and self._lookahead(request, text, parsing)
        guide = guide and guide.for_request(params.stop_ids, max(params.n, params.num_beams))
        task: Task
        if params.num_beams > 1:
            task = BeamSearchTask(client, prompt, params, StopStringGuide(text, guide) if text.stops else guide)
        else:
            task = GenerateTask(client, prompt, params, request.resume, guide)
        lengths.enforce(task, len(prompt), max_tokens)
        return GenerateReply(task.given(tiles, given.source), params, text, request, parsing)

    def rendered(self, request: Generate) -> list[int]:
        """The ids that a generation would read. Unless it truncates them, they need not fit the context."""
        given = self._input(request := self.template.as_chat(request))
        if given.source:
            return list(given.source.tokens)
        if not request.truncate:
            return given.ids
        return self._fit(request, given, given.limits(self.capacity, self.defaults.beams(request)))[0]

    def _check(self, request: Generate, beams: int) -> None:
        """Refuse token ids and beams that this model or this server can't take."""
        self.tokenizer.check(request.stop_token_ids, "stop_token_ids")
        self.tokenizer.check(list(request.logit_bias), "logit_bias")
        for ids in request.resume:
            self.tokenizer.check(ids, "resume")
        if request.resume and (beams > 1 or len(request.resume) > request.n):
            raise InvalidRequest("resuming takes at most one list of ids for each choice, and no beams", "resume")
        needed, slots = beams + SPARE_STATES, self.capacity.state_slots
        if beams > 1 and 0 < slots < needed:
            raise InvalidRequest(f"the beams need {needed} recurrent states; this server has {slots}", "num_beams")

    def _fit(self, request: Generate, given: ModelInput, lengths: LengthLimits) -> tuple[list[int], Placements, int]:
        """The prompt as far as it fits, its images' tiles, and the most new tokens."""
        firm = request.max_tokens
        if firm and request.clip_max_tokens and not (request.truncate and firm <= lengths.after(1)):
            firm = None
        prompt, least = given.ids, firm or request.min_tokens or 1
        if request.truncate:
            # With no limit stated, leave the answer what it would get by default, up to half of the room.
            wanted = firm or max(least, self.defaults.max_tokens(request, 0, (1 + lengths.after(1)) // 2))
            prompt = lengths.truncated(prompt, wanted, self.tokenizer.bos_id)
        prompt, tiles = given.with_tiles(prompt)
        left = lengths.after(len(prompt))
        if least > left:
            field = given.field if left < 1 else "max_tokens" if firm else "min_tokens"
            raise lengths.too_long(len(prompt), least, field)
        return prompt, tiles, min(left, request.max_tokens or self.defaults.max_tokens(request, len(prompt), left))

    def _sampling(
        self, request: Generate, prompt: list[int], max_tokens: int, guided: bool
    ) -> tuple[SamplingParams, Detokenizer]:
        params = self.defaults.params(request, len(prompt), max_tokens)
        if request.resume and params.temperature and request.seed is None:
            raise InvalidRequest("a seed is needed to resume a sample", "seed")
        stops, kept = self.defaults.stops(request), self._kept_special_tokens(request)
        named = {self.tokenizer.special[stop] for stop in stops if stop in self.tokenizer.special}
        if guided and not request.skip_special_tokens:
            named &= self.defaults.eos_ids  # the grammar may call for the others, and would ban them as stop tokens
        params = replace(params, stop_ids=params.stop_ids | named)
        if not guided:
            stops += self._turn_end_text(request)
            return params, Detokenizer(self.tokenizer, stops, self._continues_text(request, prompt), kept=kept)
        # The text is exactly what the grammar saw, and the model's own habits must not break it.
        least, ngram = request.min_tokens or 0, request.no_repeat_ngram_size or 0
        params = replace(params, rules=Rules(), min_tokens=least, no_repeat_ngram_size=ngram)
        stops = (*request.stop, *self._turn_end_text(request))
        return params, Detokenizer(self.tokenizer, stops, continues=True, verbatim=True, kept=kept)

    def _turn_end_text(self, request: Generate) -> tuple[str, ...]:
        """The ordinary text with which the template ends a turn, as a stop string, unless a grammar ends the answer."""
        end_text = self.template.traits.marks.end_text
        is_free = not (request.has_schema or request.tool_policy.is_required or request.ignore_eos)
        return (end_text,) if end_text and request.messages and is_free and not self.capacity.max_source_tokens else ()

    def _lookahead(self, request: Generate, text: Detokenizer, parsing: Parsing) -> ThinkingLookahead | None:
        """What keeps the request's stop strings out of the thinking, unless they name its end or a special token."""
        marks = [*self.tokenizer.special, (self.template.traits.reasoning or THINK).closing]
        stops = frozenset(stop for stop in request.stop if not any(mark in stop for mark in marks))
        if not stops:
            return None
        return ThinkingLookahead(stops, replace(text, stops=()).showing(parsing.markers), parsing.splitter.fork())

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
            return request.continues_message
        return not (request.skip_special_tokens and self.tokenizer.visible.isdisjoint(prompt))

    def scoring(self, client: Hashable, request: Score) -> ScoreReply:
        given = self._read(request.prompt, "prompt", request.truncate, special=True)
        context, source, lengths, bos_id = given.ids, given.source, given.limits(self.capacity), self.tokenizer.bos_id
        if request.continuation is None:
            if source:
                raise InvalidRequest("an encoder-decoder needs a continuation: the target to score", "continuation")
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

    def choosing(self, client: Hashable, choice: Choose) -> ChooseReply:
        if not (endings := sorted(self.defaults.eos_ids)):
            raise InvalidRequest("this model has no end-of-sequence token to end a label with; use score", "op")
        request = self.template.as_chat(choice.as_generation())
        given = self._input(request)
        prompt, source = given.ids, given.source
        before = request.prompt if isinstance(request.prompt, str) and not source else None
        if request.messages is not None and not source and str(given.content)[-1:].isspace():
            before = "\n"  # so that SentencePiece puts no space in front of a label
        labels: dict[tuple[int, ...], str] = {}
        for label in choice.labels:
            if (ids := tuple(self.prompts.label(label, before))) in labels:
                raise InvalidRequest(f"{quote(label)} has the same tokens as {quote(labels[ids])}", "labels")
            labels[ids] = label
        lengths, longest = given.limits(self.capacity), max(map(len, labels))
        if request.truncate:
            prompt = lengths.as_first(request).truncated(prompt, longest, self.tokenizer.bos_id)
        prompt, tiles = given.with_tiles(prompt)
        if longest > (left := lengths.after(len(prompt))):
            raise lengths.too_long(len(prompt) + longest, 0, given.field if left < 1 else "labels")
        task = ChooseTask(client, prompt, list(map(list, labels)), endings).given(tiles, source)
        return ChooseReply(task, {label: len(ids) for ids, label in labels.items()})

    def _input(self, request: Generate) -> ModelInput:
        """The raw prompt or the rendered messages, with a run of tokens in each image's place."""
        truncate = request.truncate and not request.images
        if request.prompt is not None and request.messages is None:
            for name in request.model_fields_set & _OF_A_CHAT:
                raise InvalidRequest("this parameter goes with messages, not with a raw prompt", name)
            if "parse_special_tokens" in request.model_fields_set and not request.parse_special_tokens:
                raise InvalidRequest("a raw prompt's special tokens are always parsed", "parse_special_tokens")
            given = self._read(request.prompt, "prompt", truncate, special=True)
        elif request.prompt is None and request.messages is not None:
            # A processor's template leaves BOS to the tokenizer, and an encoder needs its EOS.
            special = bool(self.images or self.capacity.max_source_tokens)
            given = self._read(self.template.render(request), "messages", truncate, special)
        else:
            raise InvalidRequest("give either a prompt or messages", "prompt")
        if not (self.images and request.images):
            return given
        expanded = self.images.expand(given.ids, request.images, request.truncate)
        return replace(given, ids=expanded.ids, images=expanded)

    def _read(self, given: Given, field: str, truncate: bool, special: bool) -> ModelInput:
        """Tokenise a prompt. `special` says whether the tokenizer is to add its special tokens."""
        if self.defaults.start_id is None:
            return ModelInput(field, given, self.prompts.prompt(given, field, truncate, special), None)
        source = Source(tuple(self.prompts.source(given, field, truncate)))
        return ModelInput(field, given, [self.defaults.start_id], source)


def _turn_ends(
    template: ChatTemplate, hf_tokenizer: Any, tokenizer: ModelTokenizer, eos_ids: frozenset[int]
) -> list[int]:
    """The tokens with which the tokenizer and the chat template end a turn. A model's config may name only others."""
    ends = [] if hf_tokenizer.eos_token_id is None else [hf_tokenizer.eos_token_id]
    known = [tokenizer.names.get(token, "") for token in (*eos_ids, *ends)]
    added = hf_tokenizer.get_added_vocab()
    ends += [added[name] for name in template.traits.marks.end_tokens(known)]
    return [token for token in ends if token < tokenizer.size]


def load_processor(
    folder: Path, capacity: Capacity, hf_tokenizer: Any, settings: Settings, *, writes: bool, pools: bool
) -> InputProcessor | PoolingInputProcessor | SpeechProcessor:
    """The processor of a model that transcribes; or that writes text, pools, or does both."""
    if capacity.audio:
        return SpeechProcessor.load(folder, capacity, hf_tokenizer, settings)
    if settings.truncate and not pools:
        raise StartupError("this option is for models that embed or classify; set it on each request", "truncate")
    pooling = PoolingInputProcessor.load(folder, capacity, hf_tokenizer, settings.max_context) if pools else None
    pooling = pooling and replace(pooling, truncates=settings.truncate)
    if pooling and not writes:
        return pooling
    templates = settings.chat_template, settings.response_template
    return replace(InputProcessor.load(folder, capacity, hf_tokenizer, *templates), pooling=pooling)
