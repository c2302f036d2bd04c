"""The chat template of an embedder or a reranker, applied as sentence-transformers applies it."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tprank.errors import StartupError
from tprank.frontend.escapes import EscapedText
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.models.pooling.sentence_transformers import MessageFormat, SentenceTransformersConfig
from tprank.weights.files import MODULES

_ROLES = {1: ("user",), 2: ("query", "document")}
"""The roles of one text and of a pair."""

_PROBES = ("zqxj", "7041")  # no template has them, and they share no token


@dataclass(frozen=True)
class InputTemplate:
    """Renders a text as a user's message, and a pair as a query and a document. A prompt is the system's message."""

    hf_tokenizer: Any
    tokenizer: ModelTokenizer
    source: str  # the checkpoint's own, whatever --chat-template gives to chats
    add_generation_prompt: bool
    has_parts: dict[int, bool]  # for each number of texts that it takes, whether their content is a list of parts

    @classmethod
    def load(
        cls,
        folder: Path,
        usage: SentenceTransformersConfig,
        hf_tokenizer: Any,
        tokenizer: ModelTokenizer,
        *,
        classifies: bool,
    ) -> Self | None:
        """The model's template, if its inputs go through it.

        sentence-transformers' files say whether they do. Without those, a classifier's template is for pairs if it
        names their roles: most only keep the template of the chat model that they were trained from.
        """
        given = hf_tokenizer.chat_template
        source = (given.get("default") if isinstance(given, dict) else given) or ""
        names_pair = all(re.search(f"['\"]{role}['\"]", source) for role in _ROLES[2])
        if usage.messages:
            form, counts = usage.messages, [1, 2]
        elif classifies and names_pair and not (folder / MODULES).exists():
            form, counts = MessageFormat(), [2]
        else:
            return None
        template = cls(hf_tokenizer, tokenizer, source, form.add_generation_prompt, {})
        kinds = {"flat": [False], "structured": [True], "auto": [True, False]}[form.content]
        for count in counts:
            for has_parts in kinds:
                if template._carries(count, has_parts):
                    template.has_parts[count] = has_parts
        needed = 2 if classifies else 1
        if not template.takes(needed):
            roles = " and ".join(_ROLES[needed])
            raise StartupError(
                f"the model in {folder} takes its inputs through a chat template, but has none that renders {roles} "
                "messages: restore its chat_template.jinja"
            )
        return template

    def takes(self, count: int) -> bool:
        """Whether so many texts go through the template."""
        return count in self.has_parts

    def encode(self, texts: list[str], prompt: str) -> list[int]:
        """The ids of one text or two, in which a special token's name is plain text. Raises ValueError."""
        escapes = self.tokenizer.escapes
        rendered = self._render([escapes.escape(text) for text in texts], prompt, self.has_parts[len(texts)])
        return self.tokenizer.encode(EscapedText.of(escapes.restore_marks(rendered, texts), escapes), special=False)

    def ending(self, count: int, prompt: str) -> list[int]:
        """The ids that follow the last text."""
        one, other = (self.encode([probe] * count, prompt) for probe in _PROBES)
        length = 0
        while length < min(len(one), len(other)) and one[-1 - length] == other[-1 - length]:
            length += 1
        return one[len(one) - length :]

    def _carries(self, count: int, has_parts: bool) -> bool:
        """Whether each text reaches the prompt, and not as the `repr` of a list of parts."""
        probes = list(_PROBES[:count])
        try:
            rendered = self._render(probes, "", has_parts)
        except ValueError:
            return False
        return all(probe in rendered and f"'text': '{probe}'" not in rendered for probe in probes)

    def _render(self, texts: list[str], prompt: str, has_parts: bool) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(_ROLES[len(texts)], texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text} for role, text in turns
        ]
        options = {"chat_template": self.source, "tokenize": False, "add_generation_prompt": self.add_generation_prompt}
        try:
            return str(self.hf_tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # a template is a program, and raises whatever its input provokes
            raise ValueError(f"the model's chat template refused the text: {str(error)[:200]!r}") from None
