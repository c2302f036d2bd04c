"""What a chat template shows of a conversation, as learned by having it render one."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, get_args

from tprank.frontend.chat.formats import CALL_FORMATS, HERMES, REASONING_FORMATS, THINK, CallFormat, ReasoningFormat
from tprank.frontend.chat.layout import AnswerLayout
from tprank.frontend.chat.parser import AnswerParser
from tprank.frontend.chat.turn_marks import Gaps, TurnMarks
from tprank.protocol.chat import REASONING_KEYS
from tprank.protocol.requests import ReasoningEffort
from tprank.protocol.tools import ToolPolicy

Message = dict[str, Any]
Render = Callable[..., str]
"""From messages and template variables to a prompt, or to nothing if the template refuses them."""

_QUESTION, _RESULT, _THOUGHT = "probe question", "probe result", "probe thought"
_PLACE, _ANSWER, _SYSTEM = "probe place", "probe answer", "probe system"
_ARGUMENTS = {"count": 2, "place": _PLACE}
_PROPERTIES = {"count": {"type": "integer", "description": "."}, "place": {"type": "string", "description": "."}}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": list(_PROPERTIES)}
_TOOLS = [{"type": "function", "function": {"name": "probe_tool", "description": ".", "parameters": _PARAMETERS}}]
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _ANSWER}
_THINKING_TAGS = re.compile(rf"(<[^<>]*think[^<>]*>)\s*{_THOUGHT}\s*(<[^<>]*think[^<>]*>)", re.IGNORECASE)
_CALL_TOKEN = re.compile(r"(tool|function)\W?_?call", re.IGNORECASE)
_EFFORTS: tuple[str, ...] = get_args(ReasoningEffort)
_USUAL_EFFORTS = ("low", "medium", "high")
_EFFORT_SPELLINGS = {"none": ("none", "no_think")}


@dataclass(frozen=True)
class TemplateTraits:
    """What a chat template can show of a conversation. The defaults leave a conversation as it is."""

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
    needs_reasoning: bool = False  # in each of those, if only an empty one
    shows_text_beside_calls: bool = True
    reasoning: ReasoningFormat | None = None
    calls: CallFormat | None = None  # None if the model writes them in a form that can't be parsed
    marks: TurnMarks = field(default_factory=TurnMarks)

    @classmethod
    def probe(cls, render: Render, vocabulary: list[str], own: AnswerLayout | None) -> Self:
        """`vocabulary` has the tokenizer's added tokens, and `own` is the model's response template."""
        answered = [_USER, _ASSISTANT, _USER]
        offered = render([_USER], tools=_TOOLS)
        shows_tools = offered not in ("", render([_USER]))
        needs_reasoning = not render(answered) and bool(_with_empty_reasoning(render, answered))
        if needs_reasoning:
            render = partial(_with_empty_reasoning, render)
        if not render(answered):
            render = partial(render, tools=_TOOLS)  # some templates are only for chats with tools
        if not render(answered):
            return cls()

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

        takes_system = _PLACE in render([one_system, *answered])
        beside = one | {"content": _ANSWER} | ({key: _THOUGHT} if key else {})
        with_text = shown(beside, _result(0))
        long_after = shown(beside, _result(0), {"role": "assistant", "content": "."}, _USER) or with_text
        reasoning = _reasoning_format(thought + offered + _thoughtful(render), render(answered), vocabulary)
        reasoning = reasoning or (own.reasoning if own else None)
        if shows_calls:
            calls = _shown_format(shown, arguments, vocabulary)
        else:
            calls = _named_format(offered, vocabulary if shows_tools else [])
        return cls(
            shows_tools=shows_tools,
            shows_calls=shows_calls,
            shows_several_calls=shown(two, *both) not in ("", shown(one, *both)),
            shows_results=_RESULT in round_trip,
            takes_system=takes_system,
            shows_second_system=not takes_system or shows_both(),
            shows_later_system=not takes_system or shows_both(*answered[:2]),
            takes_bare_tools=not shows_tools
            or bool(render([_USER], tools=[{"type": "function", "function": {"name": "f"}}])),
            asks_for_thinking=any(each.opening in offered for each in REASONING_FORMATS if not each.answer),
            takes_parsed_arguments=parsed,
            reasoning_key=key,
            needs_reasoning=needs_reasoning,
            shows_text_beside_calls=_ANSWER in long_after and all(text in with_text for text in (_ANSWER, _PLACE)),
            reasoning=reasoning,
            calls=calls,
            marks=_turn_marks(render, round_trip, with_text, reasoning, calls, vocabulary),
        )


def _calling(count: int, arguments: object) -> Message:
    function = {"name": "probe_tool", "arguments": arguments}
    calls = [{"id": f"probecal{number}", "type": "function", "function": function} for number in range(count)]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _result(number: int) -> Message:
    return {"role": "tool", "tool_call_id": f"probecal{number}", "name": "probe_tool", "content": _RESULT}


def _with_empty_reasoning(render: Render, messages: list[Message], **variables: Any) -> str:
    return render([{REASONING_KEYS[0]: ""} | message for message in messages], **variables)


def _thoughtful(render: Render) -> str:
    """A conversation that ends with an answer and its reasoning."""
    return render([_USER, _ASSISTANT | dict.fromkeys(REASONING_KEYS, _THOUGHT)], add_generation_prompt=False)


def _between(prompt: str, first: str, second: str | None) -> str:
    """What stands between two texts of the prompt, or after the first; nothing if it lacks one."""
    after = prompt.partition(first)[2]
    return after if second is None else after[: max(after.find(second), 0)]


def _reasoning_format(thought: str, answered: str, vocabulary: list[str]) -> ReasoningFormat | None:
    """A known format that the template or the vocabulary has, or else the tags that it puts round a thought."""
    for form in REASONING_FORMATS:
        if form.answer:  # other families have some of its tokens, so they must stand in their places
            is_used = form.opening + _THOUGHT in thought or form.then + form.answer + _ANSWER in answered
        else:
            has_tokens = form.closing in vocabulary and form.opening.strip().removesuffix("thought") in vocabulary
            is_used = has_tokens or form.opening in thought
        if is_used:
            return form
    tags = _THINKING_TAGS.search(thought)
    return ReasoningFormat(tags[1], tags[2]) if tags else None


def _shown_format(shown: Render, arguments: object, vocabulary: list[str]) -> CallFormat | None:
    """The format in which the template writes a call."""

    def written(form: CallFormat) -> str:
        turn = _calling(1, arguments)
        if form.call_id:
            turn["tool_calls"][0]["id"] = form.call_id % ("probe_tool", 0)
        return shown(turn, _result(0)).rpartition(_QUESTION)[2].partition(_RESULT)[0]

    plain = written(HERMES)
    found = (form for form in CALL_FORMATS if _reads_back(form, written(form) if form.call_id else plain, vocabulary))
    return next(found, None)


def _named_format(offered: str, vocabulary: list[str]) -> CallFormat | None:
    """The format that a prompt with tools, or else the vocabulary, names. A model that knows none is given Hermes'."""
    forms = [form for form in CALL_FORMATS if form.openings]
    named = [form for form in forms if form.openings[0] in offered]
    named += [form for form in forms if all(name in vocabulary for name in (form.openings[0], *form.markup))]
    if named:
        return named[0]
    return None if any(map(_CALL_TOKEN.search, vocabulary)) else HERMES


def _turn_marks(
    render: Render,
    round_trip: str,
    with_text: str,
    reasoning: ReasoningFormat | None,
    calls: CallFormat | None,
    vocabulary: list[str],
) -> TurnMarks:
    """`round_trip` is a prompt with a call and its result, and `with_text` has reasoning and text in that turn too."""
    conversation = render([_USER, _ASSISTANT, _USER])
    last = render([_USER, _ASSISTANT], add_generation_prompt=False)
    instructed = render([{"role": "system", "content": _SYSTEM}, _USER])
    gaps = Gaps(
        start=instructed[: max(instructed.find(_SYSTEM), 0)],
        system=_between(instructed, _SYSTEM, _QUESTION),
        user=_between(conversation, _QUESTION, _ANSWER),
        answer=_between(conversation, _ANSWER, _QUESTION),
        last_answer=_between(last, _ANSWER, None),
        calls=_between(round_trip, _PLACE, _RESULT) if calls else "",
    )
    form, call = reasoning or THINK, calls or HERMES
    inner = [
        _between(_thoughtful(render), _THOUGHT, _ANSWER),
        _between(with_text, _ANSWER, _PLACE),
        form.opening + form.closing + form.then,
        call.spell([("probe_tool", json.dumps(_ARGUMENTS))]),
        *call.markup,
    ]
    return TurnMarks.of(gaps, vocabulary, "".join(inner))


def _reads_back(form: CallFormat, rendered: str, vocabulary: list[str]) -> bool:
    """Whether the format has the template's own call: its parser reads it, and its grammar would begin it alike."""
    head, layout = form.first + form.head("probe_tool"), AnswerLayout.of(None, form)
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
    functions = ToolPolicy.of(_TOOLS, "auto").functions
    for end in sorted({*ends, len(rendered)}):
        parser = AnswerParser(layout.splitter(""), (layout,), functions, takes_bare=True, is_held=False)
        parser.push(rendered[start:end])
        if [(name, json.loads(text)) for name, text in parser.close()] == [("probe_tool", _ARGUMENTS)]:
            return True
    return False


def effort_variables(source: str, accepts: Callable[..., object]) -> dict[str, dict[str, Any]]:
    """For each `reasoning_effort`, the variables that ask for the template's nearest level; of two, the higher.

    It has the usual levels and those that its `source` names, unless it refuses them. `accepts` tries some variables.
    """
    names = {
        level: name
        for level in _EFFORTS
        for name in _EFFORT_SPELLINGS.get(level, (level,))
        if (level in _USUAL_EFFORTS or re.search(f"""['"]{name}['"]""", source)) and accepts(**_asking_for(level, name))
    }

    def nearest(wanted: str) -> str:
        levels = (level for level in reversed(names) if level != "none" or wanted == "none")
        found = min(levels, key=lambda level: abs(_EFFORTS.index(level) - _EFFORTS.index(wanted)), default=wanted)
        return names.get(found, found)

    return {level: _asking_for(level, nearest(level)) for level in _EFFORTS}


def _asking_for(level: str, name: str) -> dict[str, Any]:
    return {"reasoning_effort": name} | dict.fromkeys(("enable_thinking", "thinking"), level != "none")
