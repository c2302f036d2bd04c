"""Turns the requests of a model that pools into tasks. Whatever passes here can be run, on every rank."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import normalizers

from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.sequence import Sequence
from tprank.engine.tasks.pooling import PoolingTask
from tprank.errors import InvalidRequest, StartupError, TprankError
from tprank.frontend.entities import EntityFinder
from tprank.frontend.framing import Frame, Framer, for_classifier
from tprank.frontend.pooling_template import InputTemplate
from tprank.frontend.replies import PoolingReply, Reply
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.frontend.zero_shot import Entailment, ZeroShotReply, premise_and_hypotheses
from tprank.models import registry
from tprank.models.omissions import unserved_head
from tprank.models.pooling.classifier import Classifier, read_classifier
from tprank.models.pooling.sentence_transformers import SentenceTransformersConfig
from tprank.models.pooling.tagger import read_tagger
from tprank.protocol.faults import quote
from tprank.protocol.requests import Choose, Classify, Embed, Entities, Generate, Score, Texts, abilities
from tprank.protocol.wire import Body
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.source import open_source

_NO_PAIRS = "a text should be a string or a list of token ids; only classify takes pairs"
_LABELS_SHOWN = 5


@dataclass(frozen=True)
class PoolingInputProcessor:
    framer: Framer
    usage: SentenceTransformersConfig
    classifier: Classifier | None
    tokenizer: ModelTokenizer
    width: int
    is_causal: bool
    unserved_head: str | None  # what the checkpoint was trained for, if tprank can't do that
    embeds: bool  # unless it is an encoder-decoder, whose states nobody pools
    entailment: Entailment | None
    entity_finder: EntityFinder | None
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
        copies = 2 if capacity.max_source_tokens else 1  # an encoder-decoder caches a text as its source too
        if is_causal := bool(capacity.cache_groups):
            limit = min(limit, capacity.kv_blocks // copies * BLOCK_TOKENS)
        if limit <= single.specials:
            raise StartupError(f"a context of {limit} leaves no room beside {single.specials} special tokens")
        checkpoint = Checkpoint(open_source(folder))
        classifier = read_classifier(config, checkpoint, usage.score_activation)
        template = InputTemplate.load(folder, usage, hf_tokenizer, tokenizer, classifies=classifier is not None)
        keeps_end = hf_tokenizer.truncation_side == "left"
        framer = Framer(tokenizer, single, pair if fits(pair, 2) else None, limit, keeps_end, template)
        head = None if is_causal else unserved_head(*registry.redeclare(folder)[1:])
        tagger = None if head else read_tagger(config, checkpoint)  # a larger head, as with a CRF, tags otherwise
        finder = EntityFinder.of(tagger, framer, config.hidden_size) if tagger else None
        if tagger and not finder:
            head = f"token classification with a {type(hf_tokenizer).__name__}, which gives no offsets"
        return cls(
            framer,
            usage,
            classifier,
            tokenizer,
            config.hidden_size,
            is_causal,
            unserved_head=head,
            embeds=not capacity.max_source_tokens,
            entailment=Entailment.of(classifier) if classifier else None,
            entity_finder=finder,
        )

    @property
    def serves(self) -> list[str]:
        parts = {
            "embed": self.embeds,
            "classify": self.classifier,
            "choose": self.entailment,
            "entities": self.entity_finder,
        }
        return [operation for operation, part in parts.items() if part]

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
            "entity_labels": self.entity_finder.tagger.entity_labels if self.entity_finder else [],
            "unserved_head": self.unserved_head,
        }

    def process(self, client: Hashable, request: Generate | Score | Choose | Texts) -> Reply:
        if isinstance(request, Entities):
            if not self.entity_finder:
                raise self._cannot("has no token-classification head, so it can't find entities")
            self._prompt(request)
            return self.entity_finder.process(client, request.texts)
        if isinstance(request, Texts):
            return self._pooling(client, request)
        if isinstance(request, Choose) and self.classifier:
            return self._zero_shot(client, request, self.classifier)
        cause = "has no LM head, and" if self.is_causal else "is an encoder, which"
        raise self._cannot(f"{cause} generates no text")

    def _cannot(self, fault: str) -> InvalidRequest:
        cause = f"; tprank doesn't serve {self.unserved_head}" if self.unserved_head else ""
        return InvalidRequest(f"this model {fault}; it can {abilities(self.serves)}{cause}", "op")

    def _zero_shot(self, client: Hashable, request: Choose, classifier: Classifier) -> ZeroShotReply:
        if not self.entailment:
            labels = ", ".join(map(quote, classifier.labels[:_LABELS_SHOWN]))
            more = " and more" if len(classifier.labels) > _LABELS_SHOWN else ""
            raise self._cannot(
                f"has the labels {labels}{more}, but to choose it needs an NLI head: 'entailment' and an opposite"
            )
        truncate = request.truncate if "truncate" in request.model_fields_set else self.truncates
        pairs = self.framer.premise_pairs(*premise_and_hypotheses(request), truncate)
        sequences = (for_classifier(pair, classifier, is_causal=self.is_causal) for pair in pairs)
        return ZeroShotReply(PoolingTask(client, dict(enumerate(sequences)), self.width), self.entailment, request)

    def _pooling(self, client: Hashable, request: Texts) -> PoolingReply:
        about: Body
        if isinstance(request, Embed):
            if not self.embeds:
                raise self._cannot("is an encoder-decoder, so it can't embed")
            read = self.usage.embedding
            if (request.dimensions or 0) > read.width:
                raise InvalidRequest(f"this model's embeddings have only {read.width} dimensions", "dimensions")
            read = read.cut(request.dimensions or read.width)
            about = {"dimensions": read.width}
        elif self.classifier and isinstance(request, Classify):
            read = self.classifier.logits if request.logits else self.classifier.scores
            about = {"labels": self.classifier.labels}
        else:
            raise self._cannot("has no sequence-classification head, so it can't classify")
        prompt = self._prompt(request)
        prompt_length = 0 if read.pools_prompt else self.framer.prompt_length(prompt)
        truncate = self.truncates if request.truncate is None else request.truncate
        texts: dict[int, Sequence] = {}
        refused: dict[int, TprankError] = {}
        for number, given in enumerate(request.texts):
            is_pair = isinstance(given, list) and given and isinstance(given[0], str)
            try:
                if is_pair and not isinstance(request, Classify):
                    raise InvalidRequest(_NO_PAIRS, "texts")
                text = self.framer.frame(given, prompt, truncate)
                if self.classifier and isinstance(request, Classify):
                    texts[number] = for_classifier(text, self.classifier, is_causal=self.is_causal)
                    continue
                if self.is_causal:
                    text.types, text.wanted = [], len(text.tokens) - 1 if read.poolings == ("lasttoken",) else 0
                texts[number] = text
            except InvalidRequest as error:
                refused[number] = error.with_traceback(None)
        skipped = [prompt_length if isinstance(given, str) else 0 for given in request.texts]
        task = PoolingTask(client, texts, self.width)
        return PoolingReply(task, lambda number, states: read(states, skipped[number]), about, refused)

    def _prompt(self, request: Texts) -> str:
        applies = self.usage.prompted == type(request).__name__.lower()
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
