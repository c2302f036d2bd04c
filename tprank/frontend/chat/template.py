"""OpenAI-style messages to a prompt, through the model's chat template."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tprank.errors import InvalidRequest, StartupError
from tprank.frontend.chat.layout import AnswerLayout
from tprank.frontend.chat.probe import Message, TemplateTraits, effort_variables
from tprank.frontend.chat.turn_marks import LONGEST_GAP
from tprank.frontend.chat.turns import Preambles, adapted, described
from tprank.frontend.escapes import EscapedText, Escapes
from tprank.protocol.chat import ChatMessage
from tprank.protocol.faults import quote
from tprank.protocol.requests import TOOL_CALL_TAGS, Generate

_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}
_PLAINLY = {"tokenize": False, "add_generation_prompt": False}  # a tokenizer's own code may have other defaults
# The turns of any other role hold text from users and tools, which must forge no turn.
_MODEL_ROLES = ("assistant", "model")
_TRUSTED_ROLES = ("system", *_MODEL_ROLES)
_PROBED_ROLES = ("system", "user", "assistant", "tool")
_TRIAL_TEXT = "trial text"
_MARKER = re.compile(r"\w.*[^\w\s]\s*$")  # an added token that is not just a word, white space or punctuation
_INNER_TAGS = ("<think>", "</think>", *TOOL_CALL_TAGS)  # these open no turn, and users' instructions quote them


def read_chat_template(path: Path) -> str:
    """The Jinja in a user's file. Other text would render too, as a prompt with more in it, or without the messages."""
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(f"can't read the chat template {path}: {error}") from None
    if path.suffix.lower() == ".json":
        raise StartupError(f"the chat template {path} is JSON; save the text of its chat_template as a .jinja file")
    if "messages" not in source:
        raise StartupError(f"the chat template {path} never reads messages; it should be a Jinja template that does")
    return source


class ChatTemplate:
    """A model's Jinja template, which renders a request's messages, tools and variables."""

    def __init__(
        self, hf_tokenizer: Any, escapes: Escapes, placeholder: str | None = None, own: AnswerLayout | None = None
    ) -> None:
        """`placeholder` stands for an image, if the model takes any. `own` is the model's response template."""
        self._hf_tokenizer = hf_tokenizer
        self._escapes = Escapes([*escapes.names, *_turn_markers(hf_tokenizer)])
        self._placeholder = placeholder
        # A processor's template reads lists of parts, and some of them drop a plain string.
        part = {"type": "text", "text": _TRIAL_TEXT}
        contents = (_TRIAL_TEXT, [part], [{"type": "image"}, part])
        of_text, of_part, of_image = (_trial(hf_tokenizer, ["user"], content) for content in contents)
        drops_strings = _TRIAL_TEXT in of_part and _TRIAL_TEXT not in of_text
        self._takes_parts = drops_strings or (placeholder is not None and placeholder in of_image)
        self._one_text_roles = _roles_of_one_text(hf_tokenizer) if self._takes_parts else set()
        self._reserved = _renderer_arguments()
        self.traits = TemplateTraits.probe(self._probe, list(hf_tokenizer.get_added_vocab()), own)
        question = [{"role": "user", "content": _TRIAL_TEXT}]
        self._efforts = effort_variables(str(hf_tokenizer.chat_template), partial(self._probe, question))

    @property
    def exists(self) -> bool:
        return bool(self._hf_tokenizer.chat_template)

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        turns = [turn | {"content": [{"type": "text", "text": turn["content"]}]} for turn in messages]
        try:
            return self._apply(turns, {"add_generation_prompt": True} | variables)
        except InvalidRequest:
            return ""

    def _apply(self, messages: list[Message], options: dict[str, Any]) -> str:
        if not self._takes_parts:
            messages = [message | {"content": _joined(message["content"], self._placeholder)} for message in messages]
        messages = [_with_one_text(turn) if turn["role"] in self._one_text_roles else turn for turn in messages]
        try:
            return str(self._hf_tokenizer.apply_chat_template(messages, **_PLAINLY | options))
        except Exception as error:  # a template is a program, and raises whatever its input provokes
            raise InvalidRequest(f"the chat template refused the messages: {str(error)[:200]!r}", "messages") from None

    def as_chat(self, request: Generate) -> Generate:
        """The request, with a raw prompt that has images but no placeholders made into one user turn."""
        if not request.images:
            return request
        if self._placeholder is None:
            raise InvalidRequest("this model takes only text; images need a vision-language model", "images")
        text = request.prompt
        if not text or not isinstance(text, str) or self._placeholder in text or request.messages is not None:
            return request
        if not self.exists:
            raise InvalidRequest(
                f"the prompt needs {self._placeholder} in each image's place: there is no chat template", "prompt"
            )
        return request.model_copy(update={"prompt": None, "messages": [ChatMessage(role="user", content=text)]})

    def render(self, request: Generate) -> str:
        """The prompt, in which the special tokens that must stay text are escaped."""
        if not self.exists:
            raise InvalidRequest(
                "this model has no chat template; send a raw prompt, or serve it with --chat-template", "messages"
            )
        if not request.messages:
            raise InvalidRequest("the conversation is empty", "messages")
        for name in self._reserved.intersection(request.chat_template_kwargs):
            raise InvalidRequest(f"{name} is not a template variable", "chat_template_kwargs")
        messages = [message.for_template() for message in request.messages]
        if self._placeholder is None:
            _require_only_text(messages)
        offered = [] if request.tool_choice == "none" else request.tools or []
        messages = adapted(messages, offered, self.traits)
        for message in messages:
            self._guard_parts(message, request.parse_special_tokens)
        places_are_typed = _place_images(messages, len(request.images), self._placeholder, request.parse_special_tokens)
        tools = described(offered, self.traits) if offered and self.traits.shows_tools else None
        variables = request.chat_template_kwargs
        if not request.parse_special_tokens:
            messages = [self._escaped(message, places_are_typed) for message in messages]
            tools, variables = _map_strings([tools, variables], self._guarded)
        turn = {"continue_final_message": True} if request.continues_message else {"add_generation_prompt": True}
        effort = self._efforts[request.reasoning_effort] if request.reasoning_effort else {}
        options, preambles = {"tools": tools} | turn | effort | variables, Preambles(self.traits)
        messages = list(preambles.taken_from(messages))
        self._require_shown_roles(messages, options)
        text = preambles.put_into(self._apply(messages, options))
        if request.reasoning_effort == "none" and not request.continues_message:
            text += self._without_thinking(text)
        if request.parse_special_tokens:
            return text
        return EscapedText.of(self._escapes.restore_marks(text, request), self._escapes)

    def _require_shown_roles(self, messages: list[Message], options: dict[str, Any]) -> None:
        """Refuse a role of the request's own that the template passes over, as most do with a misspelt one."""
        others = {message["role"] for message in messages}.difference(_PROBED_ROLES)
        if not others:
            return
        stand_ins = {role: f"{_TRIAL_TEXT} {number} end" for number, role in enumerate(sorted(others))}
        trial = [turn | {"content": [{"type": "text", "text": stand_ins.get(turn["role"], ".")}]} for turn in messages]
        shown = set(re.findall(rf"{_TRIAL_TEXT} \d+ end", self._apply(trial, options)))
        for role, text in stand_ins.items():
            if text not in shown:
                cure = f"use one of {', '.join(_PROBED_ROLES)}"
                raise InvalidRequest(f"the chat template leaves out the role {quote(role)}; {cure}", "messages")

    def _without_thinking(self, prompt: str) -> str:
        """What ends the model's thinking before it begins, where the template has no switch that did so."""
        form = self.traits.reasoning
        if form is None or prompt.rstrip().endswith(form.answer or form.closing):
            return ""
        if prompt.rstrip().endswith(form.closing + form.then):
            return form.answer
        ending = form.closing + form.then + form.answer
        if prompt.endswith(f"{form.opening}\n"):  # such models write a blank line on each side
            return f"\n{ending}\n\n"
        if prompt.rstrip().endswith(form.opening.rstrip()):
            return ending
        # Tokens for thinking are no sign of it: a family's other models have them too.
        return form.opening + ending if form.answer or self.traits.asks_for_thinking else ""

    def _guarded(self, text: str) -> str:
        return self._escapes.escape(self.traits.marks.defused(text))

    def _guard_parts(self, message: Message, is_parsed: bool) -> None:
        """Defuse the marks of turns in a user's or a tool's text, and escape the parts that are called untrusted."""
        before = ""  # the text that a template may join to the next part with nothing between them
        for part in message["content"]:
            is_untrusted = part.pop("untrusted", False)
            if "text" in part and not is_parsed:
                if is_untrusted or message["role"] not in _TRUSTED_ROLES:
                    part["text"] = self.traits.marks.defused(part["text"], before)
                before = (before + part["text"])[-LONGEST_GAP:] if self._takes_parts else ""
                if is_untrusted:
                    part["text"] = self._escapes.escape(part["text"])

    def _escaped(self, message: dict[str, Any], places_are_typed: bool) -> Any:
        """A message whose text forges no turn, and calls for no image that isn't there."""
        if message["role"] in _MODEL_ROLES:
            return _map_strings(message, self._escape_placeholder)
        if message["role"] == "system":
            return message if places_are_typed else _map_strings(message, self._escape_placeholder)
        message = _map_strings(message, self.traits.marks.defused)  # a template may show its name, too
        if not (places_are_typed and (placeholder := self._placeholder)):
            return _map_strings(message, self._escapes.escape)
        return _map_strings(message, lambda text: placeholder.join(map(self._escapes.escape, text.split(placeholder))))

    def _escape_placeholder(self, text: str) -> str:
        return self._escapes.escape_name(text, self._placeholder) if self._placeholder else text


def _renderer_arguments() -> set[str]:
    """What a request, which sets the template's variables, must not reach: the template least of all.

    They are those of transformers' own method. One that overrides it, as Kimi's does, passes these on unnamed, and
    may name variables.
    """
    from transformers import PreTrainedTokenizerBase

    arguments = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters)
    return (arguments - _TEMPLATE_OPTIONS) | {"messages", "conversations"}


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _turn_markers(hf_tokenizer: Any) -> list[str]:
    """The added tokens that the template writes. Not all are called special: DeepSeek's for a user's turn isn't."""
    turns = ["user", "assistant", "user"]
    # Trials find the names that a template puts together, as in "<|" + role + "|>".
    trials = [_trial(hf_tokenizer, roles, ".") for roles in (turns, ["system", *turns], ["user", "assistant", "tool"])]
    written = "\n".join([str(hf_tokenizer.chat_template), *trials])
    added = hf_tokenizer.get_added_vocab()
    return [name for name in added if name in written and _MARKER.search(name) and name not in _INNER_TAGS]


def _trial(hf_tokenizer: Any, roles: list[str], content: Any) -> str:
    """What the template makes of a turn of each role; nothing if it refuses them."""
    try:
        turns = [{"role": role, "content": content} for role in roles]
        return str(hf_tokenizer.apply_chat_template(turns, **_PLAINLY))
    except Exception:
        return ""


def _roles_of_one_text(hf_tokenizer: Any) -> set[str]:
    """The roles of whose text parts the template shows only the first, as LLaVA-NeXT's does with a system message."""
    parts = [{"type": "text", "text": f"{_TRIAL_TEXT} {number}"} for number in range(2)]

    def count(*roles: str) -> int:
        return _trial(hf_tokenizer, list(roles), parts).count(parts[1]["text"])

    of_user = count("user")
    others = {"system": count("system", "user") - of_user, "assistant": count("user", "assistant") - of_user}
    return {role for role, shown in ({"user": of_user} | others).items() if shown < 1}


def _with_one_text(message: Message) -> Message:
    """The message with its text parts joined, in the place of the first."""
    parts = message["content"]
    texts = [part for part in parts if "text" in part]
    if len(texts) < 2:
        return message
    first = parts.index(texts[0])
    joined = {"type": "text", "text": _joined(texts, None)}
    return message | {"content": [*parts[:first], joined, *(part for part in parts[first:] if "text" not in part)]}


def _place_images(messages: list[dict[str, Any]], count: int, placeholder: str | None, parse: bool) -> bool:
    """Give each image a place, and say whether the places are placeholders in the text.

    Images that neither parts nor a placeholder each call for go before the text of the last user turn.
    """
    parts = [part for message in messages for part in message["content"]]
    wanted = sum(part["type"] == "image" for part in parts)
    if wanted > count or 0 < wanted < count:
        raise InvalidRequest(f"there are {count} images, but the messages have {wanted} image parts", "images")
    if wanted or not count or placeholder is None:
        return False
    asked = (part for message in messages if message["role"] not in _MODEL_ROLES for part in message["content"])
    typed = sum(part["text"].count(placeholder) for part in (parts if parse else asked))
    if typed == count or (typed and parse):
        return True
    last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
    last["content"] = [{"type": "image"}] * count + last["content"]
    return False


def _joined(parts: list[dict[str, Any]], placeholder: str | None) -> str:
    return "\n".join(part.get("text", placeholder or "") for part in parts)


def _require_only_text(messages: list[Message]) -> None:
    for index, message in enumerate(messages):
        if any(part["type"] == "image" for part in message["content"]):
            raise InvalidRequest(f"item {index}: this model takes only text, and the message has an image", "messages")
