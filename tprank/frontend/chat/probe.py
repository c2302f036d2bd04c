"""What a chat template shows of a conversation, as learned by having it render one."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

from tprank.frontend.chat.formats import CALL_FORMATS, HERMES, REASONING_FORMATS, CallFormat, ReasoningFormat
from tprank.frontend.chat.parser import AnswerParser, Layout
from tprank.protocol.tools import ToolPolicy

logger = logging.getLogger(__name__)

Message = dict[str, Any]
Render = Callable[..., str]
"""From messages and template variables to a prompt, or to nothing if the template refuses them."""

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_QUESTION, _RESULT, _THOUGHT = "probe question", "probe result", "probe thought"
_PLACE = "probe place"
_ARGUMENTS = {"count": 2, "place": _PLACE}
_PROPERTIES = {"count": {"type": "integer", "description": "."}, "place": {"type": "string", "description": "."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": ".", "parameters": _PARAMETERS}}]
_USER = {"role": "user", "content": _QUESTION}


@dataclass(frozen=True)
class TemplateTraits:
    """The defaults leave a conversation as it is."""

    shows_tools: bool = True
    shows_calls: bool = True
    shows_several_calls: bool = True  # in one turn
    shows_results: bool = True
    takes_system: bool = True
    shows_second_system: bool = True  # straight after the first
    shows_later_system: bool = True
    takes_bare_tools: bool = True  # with no description or parameters
    asks_for_thinking: bool = False  # its prompts have the opening
    takes_parsed_arguments: bool = True  # rather than their JSON text
    reasoning_key: str | None = None  # of an assistant's message
    takes_reasoning_beside_content: bool = True  # in a turn with a call
    reasoning: ReasoningFormat | None = None
    calls: CallFormat = HERMES

    @classmethod
    def probe(cls, render: Render, vocabulary: list[str], own: Layout | None) -> Self:
        """`vocabulary` has the tokenizer's added tokens, and `own` is the model's response template."""
        answered = [_USER, {"role": "assistant", "content": "."}, _USER]
        if not render(answered):
            return cls()
        offered = render([_USER], tools=_TOOLS)
        shows_tools = offered not in ("", render([_USER]))

        def shown(*turns: Message, **variables: Any) -> str:
            return render([_USER, *turns], tools=_TOOLS if shows_tools else None, **variables)

        parsed = bool(shown(_calling(1, _ARGUMENTS), _result(0)) or not shown(_calling(1, "{}"), _result(0)))
        arguments = _ARGUMENTS if parsed else json.dumps(_ARGUMENTS)
        one, two = _calling(1, arguments), _calling(2, arguments)
        round_trip = shown(one, _result(0))
        shows_calls = round_trip not in ("", shown({"role": "assistant", "content": ""}, _result(0)))
        key = next((key for key in REASONING_KEYS if _THOUGHT in shown(one | {key: _THOUGHT}, _result(0))), None)
        thought = shown(one | {key or "reasoning": _THOUGHT}, _result(0), enable_thinking=True, thinking=True)
        both = [_result(0), _result(1)]
        one_system, other_system = ({"role": "system", "content": text} for text in (_PLACE, _RESULT))

        def shows_both(*between: Message) -> bool:
            prompt = render([one_system, *between, other_system, _USER])
            return _PLACE in prompt and _RESULT in prompt

        takes_system = bool(render([one_system, *answered]))
        used = (each for each in REASONING_FORMATS if _is_used(each, thought + offered, vocabulary))
        traits = cls(
            shows_tools=shows_tools,
            shows_calls=shows_calls,
            shows_several_calls=shown(two, *both) not in ("", shown(one, *both)),
            shows_results=_RESULT in round_trip,
            takes_system=takes_system,
            shows_second_system=not takes_system or shows_both(),
            shows_later_system=not takes_system or shows_both(*answered[:2]),
            takes_bare_tools=not shows_tools
            or bool(render([_USER], tools=[{"type": "function", "function": {"name": "f"}}])),
            asks_for_thinking=any(each.opening in offered for each in REASONING_FORMATS),
            takes_parsed_arguments=parsed,
            reasoning_key=key,
            takes_reasoning_beside_content=not key or bool(shown(one | {key: _THOUGHT, "content": "."}, _result(0))),
            reasoning=next(used, own.reasoning if own else None),
        )
        if shows_calls:
            written = round_trip.rpartition(_QUESTION)[2].partition(_RESULT)[0]
            found = next((each for each in CALL_FORMATS if _reads_back(each, written, vocabulary)), None)
        else:
            found = next((each for each in CALL_FORMATS if each.openings and each.openings[0] in offered), None)
        has_a_form = shows_calls or (shows_tools and any("tool_call" in name for name in vocabulary))
        if has_a_form and not (found or own):
            logger.warning("this model writes tool calls in a form that tprank can't parse: see --response-template")
        return replace(traits, calls=found or HERMES)


def _calling(count: int, arguments: object) -> Message:
    function = {"name": "probe_tool", "arguments": arguments}
    calls = [{"id": f"probecal{number}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Message:
    return {"role": "tool", "tool_call_id": f"probecal{number}", "name": "probe_tool", "content": _RESULT}


def _is_used(form: ReasoningFormat, rendered: str, vocabulary: list[str]) -> bool:
    return form.opening in rendered or (
        form.closing in vocabulary and form.opening.strip().removesuffix("thought") in vocabulary
    )


def _reads_back(form: CallFormat, rendered: str, vocabulary: list[str]) -> bool:
    """Whether the format has the template's own call: its parser reads it, and its grammar would begin it alike."""
    head, layout = form.first + form.head("probe_tool"), Layout.of(None, form)
    if form.openings:
        start = min((at for opening in form.openings if (at := rendered.find(opening)) >= 0), default=-1)
        opened = (opening + head[: head.index("probe_tool")] + "probe_tool" for opening in form.openings)
        if start < 0 or not "".join(rendered[start:].split()).startswith(
            tuple("".join(each.split()) for each in opened)
        ):
            return False
    elif (start := rendered.find(head)) < 0:
        return False
    # Where the answer would end is not known, so try it up to each token that follows.
    ends = {at for name in [*vocabulary, "\n"] if (at := rendered.find(name, rendered.rfind(_PLACE))) > 0}
    for end in sorted({*ends, len(rendered)}):
        parser = AnswerParser(layout, "", ToolPolicy.of(_TOOLS, "auto").functions, takes_bare=True, is_held=False)
        parser.push(rendered[start:end])
        if [(name, json.loads(text)) for name, text in parser.close()] == [("probe_tool", _ARGUMENTS)]:
            return True
    return False
