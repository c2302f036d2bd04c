"""How a chat model writes its reasoning and tool calls, and from that each request's parser and grammar."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, Self

from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.chat.formats import BARE, HERMES, THINK, CallFormat, bare_heads
from tprank.frontend.chat.grammar import AnswerGrammar, Thinking
from tprank.frontend.chat.layout import AnswerLayout
from tprank.frontend.chat.parser import AnswerParser, ParsedCall
from tprank.frontend.chat.splitter import Splitter
from tprank.frontend.chat.template import ChatTemplate
from tprank.frontend.structured_output import Composed, output_grammar
from tprank.frontend.tokenizer import ModelTokenizer
from tprank.protocol.requests import Generate
from tprank.protocol.schemas import may_have
from tprank.protocol.tools import Function
from tprank.protocol.wire import Body

_layout = cache(AnswerLayout.of)


def read_response_template(hf_tokenizer: Any, path: Path | None) -> AnswerLayout | None:
    """The response template in that file, or else the tokenizer's own."""
    try:
        given = json.loads(path.read_bytes()) if path else getattr(hf_tokenizer, "response_template", None)
        return None if given is None else AnswerLayout.given(given)
    except (OSError, ValueError) as error:
        raise StartupError(f"can't use {path or 'the tokenizer'}'s response template: {error}") from None


class Parsing(NamedTuple):
    """How one request's answers are parsed."""

    new_parser: Callable[[], AnswerParser]
    splitter: Splitter  # as the prompt leaves it
    markers: frozenset[int]  # the special tokens that a parser has to see
    most_calls: int | None
    key: bytes  # of the calls' ids
    text_is_content: bool  # as under a schema, whose promise is about the text

    def identified(self, calls: list[ParsedCall], seed: int, choice: int) -> list[Body]:
        """The calls, with ids that any replica would give. Mistral's templates take nine letters and digits only."""

        def id_of(number: int) -> str:
            return hashlib.sha256(self.key + f"{seed} {choice} {number}".encode()).hexdigest()[:9]

        return [{"id": id_of(number), **call._asdict()} for number, call in enumerate(calls[: self.most_calls])]


@dataclass(frozen=True)
class ChatOutputFormat:
    """A model's output format, as its chat template and its response template describe it."""

    template: ChatTemplate
    own: AnswerLayout | None  # the model's response template
    markers: frozenset[int]

    @classmethod
    def of(cls, template: ChatTemplate, own: AnswerLayout | None, tokenizer: ModelTokenizer) -> Self:
        traits = template.traits
        own = own and own.with_reasoning(traits.reasoning)
        formats = [traits.calls, traits.reasoning or THINK, HERMES, own and (own.fields, own.call_fields)]
        described = repr(formats).replace("\\", "")
        return cls(template, own, frozenset(token for name, token in tokenizer.special.items() if name in described))

    def describe(self) -> Body:
        traits = self.template.traits
        return {
            "tools": self.template.exists and traits.shows_tools,
            "tool_format": "own" if self._own_has_calls else traits.calls and traits.calls.name,
            "reasoning": traits.reasoning is not None,
        }

    def grammar(self, request: Generate) -> Composed | None:
        """The grammar of a chat's whole answer, unless its schema or regular expression is all there is to it."""
        request = self.template.as_chat(request)
        if request.messages is None:
            return None
        policy, thinking = request.tool_policy, self._thinking(request, self.template.render(request))
        if policy.is_required and request.regex is not None:
            raise InvalidRequest("a required tool call can't go with regex", "tool_choice")
        if not self._composes(request, thinking):
            return None
        if not policy.is_required and any(function.is_held for function in policy.functions):
            self._check_strict(request)
        has_content = request.has_schema and not policy.is_required
        content = output_grammar(request.json_schema, request.regex)[1] if has_content else None
        try:
            reasoning, several = self.template.traits.reasoning, request.parallel_tool_calls
            parts = AnswerGrammar().build(reasoning, thinking, self._written_calls, policy, content, several)
        except InvalidRequest as error:
            raise InvalidRequest(error.message, "tools") from None
        return Composed(parts, self.markers)

    def parsing(self, request: Generate, prompt: str) -> Parsing | None:
        """How to parse the request's answers; None if all of an answer is content."""
        traits, policy, thinking = self.template.traits, request.tool_policy, self._thinking(request, prompt)
        is_composed = request.has_grammar and self._composes(request, thinking)
        if policy.functions and not (traits.calls or self._own_has_calls or policy.is_required):
            raise InvalidRequest(
                "tprank can't parse this model's tool calls; serve it with a --response-template that describes "
                'them, or send tool_choice "required", which constrains the call to a format that tprank can parse',
                "tools",
            )
        if request.has_schema and not (is_composed or policy.functions):
            return None
        if not (policy.functions or traits.reasoning or self.own):
            return None
        reasoning = traits.reasoning or (None if is_composed else THINK)
        layouts = [_layout(reasoning, self._calls if policy.functions else None)]
        prefix = reasoning.opening if reasoning and thinking is Thinking.BEGUN else ""
        if self.own:
            # The chat template's format reads what a response template can't, as Gemma 4's can't a name with a hyphen.
            own = self.own if self._own_has_calls or not policy.functions else self.own.with_calls_of(layouts[0])
            layouts, prefix = [own, *layouts], prompt.encode(errors="replace").decode()
        splitter = layouts[0].splitter(prefix)
        heads = (head for function in policy.functions for head in bare_heads(function.name))
        options: dict[str, Any] = {
            "takes_bare": not (is_composed and self._written_calls.openings),
            "heads": tuple(heads) if is_composed else ("",),
            "is_held": is_composed and request.has_schema,
        }
        return Parsing(
            new_parser=partial(AnswerParser, splitter, tuple(layouts), policy.functions, **options),
            splitter=splitter,
            markers=self.markers,
            most_calls=None if request.parallel_tool_calls else 1,
            key=hashlib.sha256(prompt.encode(errors="replace")).digest(),
            text_is_content=is_composed and request.has_schema and not policy.is_required,
        )

    def _check_strict(self, request: Generate) -> None:
        """Refuse strict tools where a call could get past the grammar as content."""
        cure = "send the tools without strict, or require a call"
        if request.json_schema is None:
            if self._own_has_calls and not self._own_reads_calls:
                raise InvalidRequest(f"no grammar can constrain this response template's tool calls; {cure}", "tools")
        elif not self._written_calls.openings and may_have(request.json_schema, "parameters"):
            fault = "this model's calls are bare JSON, which would fit the answer's schema too"
            raise InvalidRequest(f"{fault}; give that schema additionalProperties: false, {cure}", "tools")

    def _composes(self, request: Generate, thinking: Thinking) -> bool:
        """Whether the grammar has more to it than the schema. Beside tools, a regex is of the whole answer."""
        if request.tool_policy.functions:
            return request.regex is None
        return thinking is not Thinking.OVER

    def _thinking(self, request: Generate, prompt: str) -> Thinking:
        form = self.template.traits.reasoning
        if form is None:
            return Thinking.OVER
        if request.continues_message:
            own = str(request.messages[-1].content) if request.messages else ""
            return Thinking.BEGUN if own.rfind(form.opening) > own.rfind(form.closing) else Thinking.OVER
        end = str(prompt)[-100:].rstrip()
        if end.endswith(form.opening.rstrip()):
            return Thinking.BEGUN
        is_over = request.reasoning_effort == "none" or end.endswith((form.closing, form.answer or form.closing))
        return Thinking.OVER if is_over else Thinking.POSSIBLE

    @property
    def _calls(self) -> CallFormat:
        """The template's format. If that can't be parsed, a call that a grammar forces is in Hermes'."""
        return self.template.traits.calls or HERMES

    @property
    def _own_has_calls(self) -> bool:
        return bool(self.own and self.own.call_fields)

    @property
    def _written_calls(self) -> CallFormat:
        """The format that a grammar holds calls to. Bare JSON is read beside any response template."""
        return BARE if self._own_has_calls and not self._own_reads_calls else self._calls

    @cached_property
    def _own_reads_calls(self) -> bool:
        assert self.own
        functions = (Function("f", {}, False),)
        parser = AnswerParser(self.own.splitter(""), (self.own,), functions, takes_bare=False, is_held=False)
        parser.push(self._calls.spell([("f", "{}")]))
        return bool(parser.close())
