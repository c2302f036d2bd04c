"""`embed` and `classify` requests to tasks, for an encoder. As in intake.py, whatever passes here can be run."""

from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tokenizers import normalizers

from tprank.batch import Capacity
from tprank.engine.encoders import Encoding, Text
from tprank.errors import InvalidRequest, StartupError, TprankError
from tprank.frontend.framing import Frame, Framer
from tprank.frontend.tokenizer import load_tokenizer
from tprank.frontend.vocabulary import Vocabulary
from tprank.models.classifier import Classifier, read_classifier
from tprank.models.families import read_config
from tprank.models.sentences import Usage
from tprank.protocol.requests import Classify, Generate, Score, Texts, quote
from tprank.protocol.wire import Body
from tprank.weights.checkpoint import Checkpoint


@dataclass(frozen=True)
class TextIntake:
    framer: Framer
    usage: Usage
    classifier: Classifier | None
    vocabulary: Vocabulary
    images = None

    @classmethod
    def load(cls, folder: Path, capacity: Capacity, max_context: int | None, trust_remote_code: bool = False) -> Self:
        """The checkpoint may ask for shorter texts than the model can take, and `max_context` overrules it."""
        config, tokenizer = read_config(folder), load_tokenizer(folder, trust_remote_code)
        usage = Usage.read(folder, config.hidden_size)
        if usage.lower_case:
            _lower_case(tokenizer)
        vocabulary = Vocabulary.of(tokenizer, capacity.vocab_size)
        single, pair = Frame.learn(tokenizer, "a"), Frame.learn(tokenizer, "a", "b")
        types = getattr(config, "type_vocab_size", None)  # a family without the field ignores token types

        def fits(frame: Frame, texts: int) -> bool:
            return frame.texts == texts and (types is None or all(kind < types for _, kind in frame.slots))

        if not fits(single, 1):
            raise StartupError(f"the tokenizer in {folder} doesn't suit the model: it gives a text as {single.slots}")
        limit = max_context or min(capacity.max_context, int(usage.max_length or tokenizer.model_max_length))
        if limit <= single.specials:
            raise StartupError(f"a context of {limit} leaves no room beside {single.specials} special tokens")
        framer = Framer(vocabulary, single, pair if fits(pair, 2) else None, limit, tokenizer.truncation_side == "left")
        return cls(framer, usage, read_classifier(config, Checkpoint(folder), usage.score_activation), vocabulary)

    @property
    def serves(self) -> list[str]:
        return ["embed", "classify"] if self.classifier else ["embed"]

    def describe(self) -> Body:
        """An encoder's part of `info`."""
        return {
            "serves": self.serves,
            "chat_template": False,
            "tools": False,
            "images": None,
            "defaults": {},
            "max_context": self.framer.limit,
            "embedding_dimensions": self.usage.embedding.width,
            "pooling": list(self.usage.embedding.poolings),
            "prompts": self.usage.prompts,
            "labels": self.classifier.labels if self.classifier else [],
        }

    def task(self, client: Hashable, request: Generate | Score | Texts) -> Encoding:
        if not isinstance(request, Texts):
            raise InvalidRequest(
                f"this model is an encoder, which writes no text; it can {' and '.join(self.serves)}", "op"
            )
        about: Body
        if not isinstance(request, Classify):
            read, about = self.usage.embedding, {"dimensions": self.usage.embedding.width}
        elif self.classifier:
            read = self.classifier.logits if request.logits else self.classifier.scores
            about = {"labels": self.classifier.labels}
        else:
            raise InvalidRequest(
                "this model has no sequence-classification head, so it can't classify; it can embed", "op"
            )
        prompt = self._prompt(request)
        prompt_length = 0 if read.pools_prompt else self.framer.prompt_length(prompt)

        def accept(given: Any) -> Text | TprankError:
            is_pair = isinstance(given, list) and given and isinstance(given[0], str)
            if is_pair and not isinstance(request, Classify):
                return InvalidRequest("should be a string or a list of token ids; only classify takes pairs", "texts")
            try:
                text = self.framer.frame(given, prompt, request.truncate)
            except InvalidRequest as error:
                return error.with_traceback(None)
            text.prompt_length = prompt_length if isinstance(given, str) else 0
            return text

        return Encoding(client, [accept(given) for given in request.texts], read, about)

    def _prompt(self, request: Texts) -> str:
        applies = self.usage.prompted == ("classify" if isinstance(request, Classify) else "embed")
        prompts = self.usage.prompts if applies else {}
        if request.prompt_name is None:
            return self.usage.default_prompt if applies else ""
        if request.prompt_name not in prompts:
            known = ", ".join(map(quote, prompts)) or "none"
            raise InvalidRequest(f"the model has no prompt {quote(request.prompt_name)}; it has {known}", "prompt_name")
        return prompts[request.prompt_name]


def _lower_case(tokenizer: Any) -> None:
    """Inside the tokenizer, where special tokens in a text have been found already."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    if backend is None:
        raise StartupError(f"tprank can't serve do_lower_case = True with a {type(tokenizer).__name__}")
    steps = [normalizers.Lowercase(), *([] if backend.normalizer is None else [backend.normalizer])]
    backend.normalizer = normalizers.Sequence(steps)
