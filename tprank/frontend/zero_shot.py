"""Zero-shot classification: an NLI model judges whether a text entails a hypothesis about each label."""

from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from tprank.engine.sequence import Output, Task
from tprank.errors import InvalidRequest, TprankError
from tprank.frontend.replies import Reply
from tprank.models.pooling.classifier import Classifier
from tprank.models.pooling.pooler import sigmoid, softmax
from tprank.protocol.faults import quote
from tprank.protocol.requests import Choose
from tprank.protocol.wire import Body, error_body

_HYPOTHESIS = "This example is {}."
_PLACE = "{}"


@dataclass(frozen=True)
class Entailment:
    """A classifier for natural language inference, and which of its labels say yes and no."""

    classifier: Classifier
    entails: int
    contradicts: int

    @classmethod
    def of(cls, classifier: Classifier) -> Self | None:
        """As in transformers, the label for entailment is known by its name. Its opposite may have any."""

        def named(start: str) -> int | None:
            return next((at for at, label in enumerate(classifier.labels) if label.lower().startswith(start)), None)

        entails, contradicts = named("entail"), named("contradict")
        if entails is None or len(classifier.labels) < 2:
            return None
        return cls(classifier, entails, (-1 if entails == 0 else 0) if contradicts is None else contradicts)


def premise_and_hypotheses(request: Choose) -> tuple[str, list[str]]:
    for field in ("messages", "images", "chat_template_kwargs", "parse_special_tokens"):
        if getattr(request, field):
            raise InvalidRequest("this is for a model that generates; an NLI model chooses for a plain text", field)
    if not isinstance(request.prompt, str):
        raise InvalidRequest("the text should be a string", "prompt")
    if not request.prompt:
        raise InvalidRequest("the text is empty", "prompt")
    label, count = Counter(request.labels).most_common(1)[0]
    if count > 1:
        raise InvalidRequest(f"{quote(label)} is given {count} times", "labels")
    template = _HYPOTHESIS if request.hypothesis is None else request.hypothesis
    if template.count(_PLACE) != 1:
        raise InvalidRequest(f"it needs exactly one {_PLACE} for the label, as in {_HYPOTHESIS!r}", "hypothesis")
    return request.prompt, [template.replace(_PLACE, label) for label in request.labels]


class ZeroShotReply(Reply):
    """The task has a sequence for each of the request's labels."""

    def __init__(self, task: Task, model: Entailment, request: Choose) -> None:
        super().__init__(task)
        self._model, self._labels = model, request.labels
        self._are_independent = request.multi_label or len(request.labels) == 1
        self._logits = np.zeros((len(request.labels), len(model.classifier.labels)))

    def result(self, earlier: list[Body]) -> Body:
        if not np.isfinite(self._logits).all():
            return error_body(TprankError("the model's output for this text is not finite"))
        yes, no = self._logits[:, self._model.entails], self._logits[:, self._model.contradicts]
        scores = sigmoid(yes - no) if self._are_independent else softmax(yes)
        usage = {"prompt_tokens": self.task.prompt_tokens, "cached_tokens": self.cached_tokens}
        return {"type": "result", "scores": dict(zip(self._labels, scores.tolist(), strict=True)), **usage}

    def _add(self, output: Output) -> None:
        assert output.states is not None
        with np.errstate(all="ignore"):
            self._logits[output.number] = self._model.classifier.logits(output.states, 0)
