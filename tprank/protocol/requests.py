"""The requests, and all of their validation that needs no model."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    Tag,
    ValidationError,
)

from tprank.errors import InvalidRequest
from tprank.protocol import limits, wire
from tprank.protocol.chat import Conversation
from tprank.protocol.faults import explain, quote, suggestion
from tprank.protocol.fields import Message as Message
from tprank.protocol.fields import forms, shallow, type_name
from tprank.protocol.tools import ToolPolicy

TOOL_CALL_TAGS = ("<tool_call>", "</tool_call>")
"""The marks round a call. In the answer to a request with `tools` they stay, even where they are special tokens."""


def _bias_by_id(value: Any) -> dict[int, float]:
    if not isinstance(value, dict):
        raise ValueError("the value should be a map from token ids to numbers")
    for key, bias in value.items():
        if not (isinstance(key, str) and key.isascii() and key.isdigit() and len(key) < 10):
            raise ValueError(f"the key {quote(key)} is not a token id")
        if type(bias) not in (int, float) or not abs(bias) <= 1e4:
            raise ValueError(f"the bias of token {key} should be a number from -10000 to 10000")
    return {int(key): float(bias) for key, bias in value.items()}


def _early_stopping(value: Any) -> Any:
    if not isinstance(value, bool) and value != "never":
        raise ValueError("the value should be true, false or 'never'")
    return value


TokenIds = Annotated[list[int], Field(fail_fast=True)]
Prompt = Annotated[
    Annotated[str, Tag("[str]")] | Annotated[TokenIds, Tag("[list]")],
    forms(type_name, "a string or a list of token ids"),
]
Maps = Annotated[list[dict[str, Any]], Field(fail_fast=True), AfterValidator(shallow)]
StopStrings = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=limits.STOP_STRING_CHARS)]],
    Field(max_length=limits.STOP_STRINGS, fail_fast=True),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
]
Alternatives = Annotated[
    Annotated[int, Field(ge=0, le=limits.TOP_LOGPROBS)] | None,
    BeforeValidator(lambda value: 0 if value is True else None if value is False else value),
]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024)] | None
CacheTokens = Annotated[int, Field(ge=1, le=2**31)] | None
"""The KV cache of the replica that a request was sent to first, which decided its default length and its truncation."""


class Parameters(Message):
    """How to generate. None leaves the choice to the model's generation_config.json."""

    max_tokens: int | None = Field(None, ge=1, description="Generate at most this many tokens.")
    min_tokens: int | None = Field(None, ge=0, description="Ban stop tokens until this many tokens are generated.")
    temperature: float | None = Field(None, ge=0, description="Sample at this temperature; 0 is greedy decoding.")
    top_k: int | None = Field(None, ge=-1, description="Sample from the K likeliest tokens; 0 turns this off.")
    top_p: float | None = Field(None, ge=0, le=1, description="Use nucleus sampling with this probability mass.")
    min_p: float | None = Field(
        None, ge=0, le=1, description="Drop tokens below this fraction of the top token's probability."
    )
    do_sample: bool | None = Field(None, description="Sample or decode greedily, whatever the model's default.")
    seed: int | None = Field(None, description="Seed the sampler. The same seed gives the same output.")
    n: int = Field(1, ge=1, le=limits.CHOICES, description="Generate this many choices.")
    stop: StopStrings = Field([], description="Stop before this string. Repeatable.")
    stop_token_ids: TokenIds = Field([], max_length=limits.STOP_TOKEN_IDS, description="Stop at this id. Repeatable.")
    ignore_eos: bool = Field(False, description="Go on past the model's end-of-sequence tokens.")
    repetition_penalty: float | None = Field(None, ge=1e-3, le=1e3, description="Penalise repeats by this factor.")
    presence_penalty: float = Field(0.0, ge=-100, le=100, description="Subtract this from generated tokens' logits.")
    frequency_penalty: float = Field(
        0.0, ge=-100, le=100, description="Subtract this for each time that a token was generated."
    )
    no_repeat_ngram_size: int | None = Field(
        None, ge=0, le=limits.NGRAM_SIZE, description="Repeat no n-gram of this size."
    )
    logit_bias: Annotated[dict[int, float], BeforeValidator(_bias_by_id)] = Field(
        {}, description='Add to the logits of these token ids: {"13": -100}.'
    )
    logprobs: Alternatives = Field(None, description="Report log-probabilities, with this many alternatives.")
    num_beams: int | None = Field(None, ge=1, le=limits.BEAMS, description="Run beam search with this many beams.")
    length_penalty: float | None = Field(None, ge=-10, le=10, description="Favour longer beams, if above 0.")
    early_stopping: Annotated[bool | Literal["never"], BeforeValidator(_early_stopping)] | None = Field(
        None, description="Decide when beam search ends, as in transformers."
    )
    json_schema: Annotated[dict[str, Any], AfterValidator(shallow)] | None = Field(
        None, description="Answer with JSON that fits this schema."
    )
    regex: str | None = Field(
        None,
        min_length=1,
        max_length=limits.REGEX_CHARS,
        description="Answer with text that matches this regular expression.",
    )
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the answer's text.")
    parse_special_tokens: bool = Field(
        False, description="Take a special token's name in a user's or a tool's message as that token, not as text."
    )
    truncate: bool = Field(False, description="Truncate a prompt that is too long, rather than refuse it.")
    cache_salt: CacheSalt = Field(None, description="Share the prefix cache only with requests that have this salt.")
    lora: str | None = Field(None, description="Apply the server's LoRA adapter of this name.")
    timeout: float | None = Field(None, gt=0, description="Give up after this many seconds.")


class Generate(Parameters):
    prompt: Prompt | None = None
    messages: Conversation | None = None
    tools: Maps | None = None
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(shallow)] = Field({})
    images: list[bytes] = Field([], fail_fast=True)  # image files, in the order of their places in the prompt
    content_logprobs: bool = False  # the tokens that are no part of the content have None as their logprob
    clip_max_tokens: bool = False  # a `max_tokens` that doesn't fit is lowered, and not refused
    stream: bool = False
    resume: list[TokenIds] = Field([], max_length=limits.CHOICES, fail_fast=True)
    first_cache_tokens: CacheTokens = None

    @property
    def tool_policy(self) -> ToolPolicy:
        return ToolPolicy.of(self.tools, self.tool_choice)

    @property
    def has_schema(self) -> bool:
        """Whether the answer must fit a schema or a regular expression."""
        return self.json_schema is not None or self.regex is not None

    @property
    def has_grammar(self) -> bool:
        return self.has_schema or self.tool_policy.needs_grammar

    @property
    def continues_message(self) -> bool:
        """Whether the answer continues the last message, rather than beginning a new turn."""
        return bool(self.continue_final_message or self.chat_template_kwargs.get("continue_final_message"))


class Render(Generate):
    """Asks only for the ids that the model would read."""


class Score(Message):
    prompt: Prompt
    continuation: Prompt | None = None
    logprobs: Alternatives = None
    first_cache_tokens: CacheTokens = None
    cache_salt: CacheSalt = None
    lora: str | None = None
    truncate: bool = False
    timeout: float | None = Field(None, gt=0)


class Choose(Message):
    labels: list[Annotated[str, Field(min_length=1)]] = Field(min_length=1, max_length=limits.LABELS, fail_fast=True)
    prompt: Prompt | None = None
    messages: Conversation | None = None
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(shallow)] = Field({})
    images: list[bytes] = Field([], fail_fast=True)
    parse_special_tokens: bool = False
    hypothesis: str | None = None  # for an NLI model: a sentence with {} in a label's place
    multi_label: bool = False  # for an NLI model: each label is judged alone
    first_cache_tokens: CacheTokens = None
    cache_salt: CacheSalt = None
    lora: str | None = None
    truncate: bool = False
    timeout: float | None = Field(None, gt=0)

    def as_generation(self) -> Generate:
        """The request for an answer to the same prompt, with no thinking before it."""
        if self.hypothesis is not None or self.multi_label:
            fault = "this parameter is for an NLI model, and this model generates; put the question in the prompt"
            raise InvalidRequest(fault, "multi_label" if self.multi_label else "hypothesis")
        given = {name: getattr(self, name) for name in self.model_fields_set - {"labels", "hypothesis", "multi_label"}}
        return Generate(**given) if self.messages is None else Generate(**given, reasoning_effort="none")


class Texts(Message):
    """Texts for an encoder. Each is checked and answered on its own, so a bad one doesn't fail the others."""

    texts: list[Any] = Field(max_length=limits.TEXTS)
    prompt_name: str | None = None
    cache_salt: CacheSalt = None  # a decoder that pools has a prefix cache
    lora: str | None = None
    truncate: bool | None = None
    timeout: float | None = Field(None, gt=0)


class Embed(Texts):
    dimensions: int | None = Field(None, ge=1)


class Classify(Texts):
    logits: bool = False


class Entities(Texts):
    """No text is truncated: a long one is read in overlapping windows."""


class Transcribe(Message):
    """One window of a recording."""

    features: bytes  # its log-mel features [frames, mels], as little-endian float32
    language: str | None = Field(None, max_length=64)
    translate: bool = False
    prompt: str | None = Field(None, max_length=2**16)
    num_beams: int | None = Field(None, ge=1, le=limits.BEAMS)
    temperature: float | None = Field(None, ge=0)
    seed: int = 0
    cache_salt: CacheSalt = None
    lora: str | None = None
    timeout: float | None = Field(None, gt=0)


class Tokenize(Message):
    text: str


class Detokenize(Message):
    ids: TokenIds
    pieces: bool = False
    skip_special_tokens: bool = True


class Shutdown(Message):
    token: str = ""
    replaced: bool = False  # another deployment has taken over its name


class Hello(Message):
    stay: bool = False  # a deployment that was replaced is to go on taking this connection's requests


class Info(Message):
    pass


class Stats(Message):
    pass


class Cancel(Message):
    pass


_OPERATIONS = {
    kind.__name__.lower(): kind
    for kind in (
        *(Generate, Score, Choose, Embed, Classify, Entities, Transcribe),
        *(Render, Tokenize, Detokenize, Shutdown, Hello, Info, Stats, Cancel),
    )
}
ALIASES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
"""transformers' spellings of two parameters."""


def abilities(operations: Iterable[str]) -> str:
    """The operations as verbs, to follow "it can"."""
    *others, last = ("find entities" if name == "entities" else name for name in operations)
    return f"{', '.join(others)} and {last}" if others else last


def adapter_number(name: str | None, adapters: Sequence[str]) -> int:
    """The place of a request's `lora` among a server's adapters, counted from 1; or 0 for none."""
    if name is None:
        return 0
    if name not in adapters:
        known = f"it has {', '.join(map(repr, adapters))}" if adapters else "serve it with --lora NAME=PATH"
        raise InvalidRequest(f"this server has no adapter named {quote(name)}; {known}", "lora")
    return adapters.index(name) + 1


def decode(data: bytes) -> Message:
    """The request in a body from the network. Raises only InvalidRequest."""
    return parse(wire.unpack_request(data))


def parse(body: wire.Body) -> Message:
    fields = {name: value for name, value in body.items() if value is not None}
    operation = fields.pop("op", None)
    kind = _OPERATIONS.get(operation) if isinstance(operation, str) else None
    if kind is None:
        raise InvalidRequest(f"the operation should be one of {', '.join(_OPERATIONS)}", "op")
    for alias, name in ALIASES.items():
        if issubclass(kind, Generate) and alias in fields:
            if name in fields:
                raise InvalidRequest(f"this parameter means the same as {name}; give one of them", alias)
            fields[name] = fields.pop(alias)
    known = kind.model_fields
    for name in fields:
        if name not in known:
            field = quote(name).strip("'") if isinstance(name, str) else None
            raise InvalidRequest(f"this is not a parameter of {operation}{suggestion(name, known)}", field)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise InvalidRequest(*explain(error)) from None
