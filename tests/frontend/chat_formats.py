"""Families' ways of writing reasoning and calls, each with a small chat template, and a model that follows a script.

Each is spelled here as a model writes it, independently of tprank's description of it.
"""

import json
import re
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tests.models.served import answer_round
from tests.support import local_executor
from tests.tiny import make_tokenizer
from tprank.batch import Capacity
from tprank.client.results import Completion
from tprank.engine.engine import Engine, TaskUpdate
from tprank.engine.sampler import Token
from tprank.engine.sequence import Output
from tprank.frontend.input_processor import InputProcessor
from tprank.protocol import wire
from tprank.protocol.requests import Generate


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def _bare(value):
    return value if isinstance(value, str) else dumps(value)


def _gemma(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_gemma(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else dumps(value)


def _object(name, arguments, key="arguments"):
    return dumps({"name": name, key: arguments})


def _qwen_xml(name, arguments):
    parameters = "".join(f"<parameter={key}>\n{_bare(value)}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _glm(name, arguments):
    pairs = "".join(
        f"<arg_key>{key}</arg_key><arg_value>{_bare(value)}</arg_value>" for key, value in arguments.items()
    )
    return f"<tool_call>{name}{pairs}</tool_call>"


def _deep(name):
    return f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")


def _kimi(name, arguments):
    return f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>{dumps(arguments)}<|tool_call_end|>"


def _minimax(name, arguments):
    parameters = "".join(f'<parameter name="{key}">{_bare(value)}</parameter>\n' for key, value in arguments.items())
    return f'<invoke name="{name}">\n{parameters}</invoke>\n'


def dsml(section, gap=""):
    """DeepSeek's markup language, whose versions name the section of calls differently."""
    mark = f"\uff5cDSML\uff5c{gap}"

    def call(name, arguments):
        parameters = "".join(
            f'<{mark}parameter name="{key}" string="{dumps(isinstance(value, str))}">{_bare(value)}</{mark}parameter>\n'
            for key, value in arguments.items()
        )
        return f'<{mark}invoke name="{name}">\n{parameters}</{mark}invoke>\n'

    return Family(call, f"<{mark}{section}>\n%s</{mark}{section}>", thought="<think>%s</think>")


def _pythonic(name, arguments):
    return f"{name}({', '.join(f'{key}={dumps(value)}' for key, value in arguments.items())})"


class Family(NamedTuple):
    call: Callable
    joined: str = "%s"
    between: str | None = ""
    thought: str | None = None
    answer: str = "%s"
    preamble: str | None = "%s\n"
    shows_calls: bool = True

    def calls(self, *calls):
        return self.joined % (self.between or "").join(self.call(*call) for call in calls)


_THINK = "<think>\n%s\n</think>\n\n"
_DEEP = f"{_deep('calls begin')}%s{_deep('calls end')}"
FAMILIES = {
    "hermes": Family(lambda *call: f"<tool_call>\n{_object(*call)}\n</tool_call>", between="\n", thought=_THINK),
    "qwen_xml": Family(_qwen_xml, between="\n", thought=_THINK),
    "glm": Family(_glm, thought="<think>%s</think>"),
    "llama3": Family(lambda *call: _object(*call, "parameters"), between=None, preamble=None),
    "granite": Family(_object, "<|tool_call|>[%s]", ", ", shows_calls=False),
    "mistral": Family(lambda name, given: f"[TOOL_CALLS]{name}[ARGS]{dumps(given)}", thought="[THINK]%s[/THINK]"),
    "mistral_list": Family(_object, "[TOOL_CALLS][%s]", ", "),
    "gemma4": Family(
        lambda name, given: f"<|tool_call>call:{name}{_gemma(given)}<tool_call|>",
        thought="<|channel>thought\n%s\n<channel|>",
    ),
    "gpt_oss": Family(
        lambda name, given: f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(given)}",
        between=None,
        thought="<|channel|>analysis<|message|>%s<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>%s",
        preamble="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
    ),
    "deepseek": Family(
        lambda name, given: f"{_deep('call begin')}{name}{_deep('sep')}{dumps(given)}{_deep('call end')}",
        joined=_DEEP,
        thought=_THINK,
    ),
    "deepseek_fenced": Family(
        lambda name, given: (
            f"{_deep('call begin')}function{_deep('sep')}{name}\n```json\n{dumps(given)}\n```{_deep('call end')}"
        ),
        joined=_DEEP,
        between="\n",
    ),
    "kimi": Family(_kimi, "<|tool_calls_section_begin|>%s<|tool_calls_section_end|>"),
    "minimax": Family(_minimax, "<minimax:tool_call>\n%s</minimax:tool_call>", thought=_THINK),
    "minimax_m1": Family(lambda *call: f"{_object(*call)}\n", "<tool_calls>\n%s</tool_calls>"),
    "deepseek_v32": dsml("function_calls"),
    "lfm2": Family(_pythonic, "<|tool_call_start|>[%s]<|tool_call_end|>", ", "),
    "nemotron": Family(_object, "<TOOLCALL>[%s]</TOOLCALL>", ", "),
}

_MARKER = re.compile(
    r"\uff5cDSML\uff5c|<(?!\uff5cDSML)[|\uff5c][^<>]+>|<\w+\|>|</?(?:think|tool_call)>|\[/?[A-Z_]{4,}\]"
)
_LONG_WORDS = ("invoke", "parameter name", "function_calls", "minimax:tool_call")  # a token each, for speed


def tokenizer_of(family, prefill=""):
    """Its markers are special tokens. Its template writes a call by putting the call's values into a sample's text."""
    sample = family.calls(("NAME", {"count": 2, "place": "PLACE"}))
    thought = family.thought or "%s"
    tokenizer = make_tokenizer(301)
    markers = _MARKER.findall(sample + thought + family.answer + (family.preamble or ""))
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(markers))})
    tokenizer.add_tokens([word for word in _LONG_WORDS if word in sample])
    calls = (
        "{% for call in m.tool_calls or [] %}{{ " + dumps(sample) + " | replace('NAME', call.function.name)"
        " | replace('PLACE', call.function.arguments.place) }}{% endfor %}"
    )
    if family.between is None:
        calls = "{{ raise_exception('one call a turn') if m.tool_calls and m.tool_calls | length > 1 }}" + calls
    tokenizer.chat_template = (
        "{% if tools %}{{ tools | tojson }}" + "<|tool_call|>" * (not family.shows_calls) + "</s>{% endif %}"
        "{% for m in messages %}<s>{{ m.role }}: "
        + ("{{ " + dumps(thought) + " % m.reasoning_content if m.reasoning_content }}") * bool(family.thought)
        + "{{ "
        + dumps(family.answer)
        + " % m.content if m.role == 'assistant' and m.content }}"
        + "{{ m.content if m.role != 'assistant' }}"
        + calls * family.shows_calls
        + "</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: " + prefill + "{% endif %}"
    )
    return tokenizer


def processor_of(tokenizer, model, folder, **options):
    for name in ("config.json", "generation_config.json"):
        shutil.copy(model / name, folder)
    return InputProcessor.load(folder, Capacity(len(tokenizer), 4096, 256, 2048, 128), tokenizer, **options)


def templated(template, special=(), plain=()):
    """A tokenizer with this chat template, and with further tokens that are special or not."""
    tokenizer = make_tokenizer(301)
    tokenizer.add_special_tokens({"extra_special_tokens": list(special)})
    tokenizer.add_tokens(list(plain))
    tokenizer.chat_template = template
    return tokenizer


def chunks_of(processor, ids, *, done=0, **fields):
    """The chunks of a chat whose model writes these tokens, a step for each; the first are resumed."""
    request = Generate(**{"messages": [{"role": "user", "content": "Hi"}], "seed": 0, "resume": [ids[:done]]} | fields)
    reply = processor.generation("client", request)
    for count, token in enumerate(ids[done:], done + 1):
        if not reply.done:
            reason = "stop" if count == len(ids) else None
            reply.update(TaskUpdate([Output(0, [Token(token, -float(count), ())], reason)]))
            yield from reply.progress()


def written(processor, text, *, done=0, seed=0, **fields):
    """A chat's answer from a model that writes `text` and ends, as far as it may; the first tokens are resumed."""
    tokens, size = [*processor.tokenizer.encode(text, special=False), 1], processor.capacity.vocab_size
    script, rng = iter(tokens[done:]), np.random.default_rng(seed)
    closers = [token for token in range(size) if set(processor.tokenizer.decode([token])) & set('"]}<,')]

    def model(batch):
        logits = rng.random((len(batch.logit_rows), size), np.float32)
        logits[:, closers] += 0.05
        logits[:, next(script, 1)] += 9
        return logits

    engine = Engine(local_executor(model), processor.capacity, prefix_cache=False, speculation=False)
    body = {"op": "generate", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "seed": 0}
    (reply,) = answer_round(processor, engine, [body | {"resume": [tokens[:done]] * bool(done)} | fields])
    if reply["type"] == "error":
        raise wire.error_from(reply)
    return Completion.from_reply(reply)
