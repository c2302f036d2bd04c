"""Flags made from the models that validate them, so that a flag, its help and its Python twin can't drift apart."""

import contextlib
import functools
import inspect
import json
import types
from collections.abc import Callable, Collection, Iterator
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel

from tprank.client import encoding
from tprank.errors import TprankError, UsageError
from tprank.option_values import json_schema
from tprank.protocol import requests
from tprank.settings import Settings

Options = dict[str, Any]
Command = Callable[..., None]

Connect = Annotated[
    str | None,
    typer.Option(
        metavar="TARGET",
        help="The deployment to use: its name, its endpoint file, or its address if it has --no-auth. Default: "
        "TPRANK_CONNECT, or else the only one that is running.",
    ),
]
Name = Annotated[str | None, typer.Argument(metavar="NAME", help="This means --connect NAME.", show_default=False)]
Raw = Annotated[bool, typer.Option("--raw", help="Don't use the model's chat template.")]
System = Annotated[str | None, typer.Option(help="Put this system message first.")]
PrivateModel = Annotated[
    str | None,
    typer.Option("--model", metavar="MODEL", help="Start a private server of this model, for this command alone."),
]

# The groups of --help. Each begins at the field that is named, and goes on in the order of the model's fields.
_SERVER_GROUPS = {
    "model": "Model",
    "ranks": "Ranks and hosts",
    "weights": "Formats and memory",
    "speculation": "Speculative decoding",
    "device": "Compute",
    "bind": "Access",
    "http": "HTTP",
    "restarts": "Supervision and logs",
}
_REQUEST_GROUPS = {
    "max_tokens": "Length and stopping",
    "temperature": "Sampling",
    "stop": "Length and stopping",
    "repetition_penalty": "Penalties",
    "logprobs": "Request",
    "num_beams": "Beam search",
    "json_schema": "Structured output",
    "skip_special_tokens": "Request",
    "truncate": "Request",
}

_OF_A_SERVICE = (
    *("http", "api_key", "http_no_auth", "users", "tls_cert", "tls_key"),
    *("served_model_name", "cors_origin", "replace"),
)

_SPELLINGS = {
    "ranks": ["-n", "--ranks", "--tensor-parallel-size"],
    "stages": ["--stages", "--pipeline-parallel-size"],
    "n": ["--choices"],
    "do_sample": ["--do-sample/--no-do-sample"],
}
_AS_TEXT: dict[str, tuple[Any, Callable[[str], Any]]] = {
    "logit_bias": (str, json.loads),
    "json_schema": (str, json_schema),
    "early_stopping": (Literal["true", "false", "never"], lambda word: {"true": True, "false": False}.get(word, word)),
}


def bare_type(annotation: Any) -> Any:
    """A field's type without its None and its constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Annotated, Union, types.UnionType):
        return bare_type(arguments[0])
    return list[bare_type(arguments[0])] if origin is list else annotation  # type: ignore[misc]


def model_flags(
    argument: str, model: type[BaseModel], groups: dict[str, str], skip: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Add a flag for each of `model`'s described fields. The command gets those that were given in its `argument`."""
    fields = {name: field for name, field in model.model_fields.items() if field.description and name not in skip}
    as_text = {name for name in fields.keys() & _AS_TEXT.keys() if bare_type(fields[name].annotation) is not str}
    title = ""
    group_of = {name: (title := groups.get(name, title)) for name in model.model_fields}
    added = []
    for name, field in fields.items():
        kind = _AS_TEXT[name][0] if name in as_text else bare_type(field.annotation)
        flag = "--" + name.replace("_", "-")
        spellings = _SPELLINGS.get(name, [f"{flag}/--no-{flag[2:]}" if field.default is True else flag])
        default = f" Default: {'on' if field.default is True else field.default}." if field.default else ""
        text = f"{field.description}{default}"
        option = typer.Option(*spellings, help=text, metavar=field.title, rich_help_panel=group_of[name])
        annotation: Any = Annotated[kind | None, option]
        added.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**values: Any) -> None:
            given = {name: value for name in fields if (value := values.pop(name)) not in (None, [])}
            for name in given.keys() & as_text:
                try:
                    given[name] = _AS_TEXT[name][1](given[name])
                except ValueError as error:
                    raise UsageError(f"the value is not JSON: {error}", name) from None
            command(**values, **{argument: given})

        own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != argument]
        signature = inspect.Signature([parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own] + added)
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        return run

    return decorate


def server_flags(*skip: str, http: bool = False, private: bool = False) -> Callable[[Command], Command]:
    """Add the flags of `serve`. `private` is for a client's command, where they go with --model."""
    groups = {name: f"{title}, with --model" if private else title for name, title in _SERVER_GROUPS.items()}
    of_http = () if http else _OF_A_SERVICE
    of_requests = ("truncate",) if private else ()  # a client's command has its own
    return model_flags("options", Settings, groups, {"model", *of_http, *of_requests, *skip})


def request_flags(*skip: str) -> Callable[[Command], Command]:
    return model_flags("params", requests.Parameters, _REQUEST_GROUPS, ("lora", *skip))  # see `choose_adapter`


def choose_adapter(model: str | None, options: Options, params: Options) -> None:
    """--lora names one of a running server's adapters, or loads a private server's. The only one is also chosen."""
    if model is None and "lora" in options:
        name, *others = options.pop("lora")
        if others or "=" in name:
            raise UsageError("without --model, give the name of one of the server's adapters", "lora")
        params["lora"] = name
    elif model and len(names := list(checked_settings(model, options).adapters)) == 1:
        params["lora"] = names[0]


_FLAGS = {"n": "--choices", "OUT": "OUT"}  # any other field is named like its flag


def flag_of(field: str) -> str:
    return _FLAGS.get(field, "--" + field.replace("_", "-"))


@contextlib.contextmanager
def as_usage_error() -> Iterator[None]:
    try:
        yield
    except TprankError as error:
        raise UsageError(error.message, error.field) from None


def target_of(name: str | None, connect: str | None) -> str | None:
    if name is not None and connect is not None:
        raise UsageError("give either NAME or --connect")
    return connect if name is None else name


def checked_settings(model: str, options: Options) -> Settings:
    with as_usage_error():
        return Settings.from_options(model, **options)


def check_params(params: Options) -> None:
    """Find bad flags before a server is started for them."""
    with as_usage_error():
        requests.decode(encoding.generation({"prompt": "."}, params, None).data)


@contextlib.contextmanager
def endpoint_of(connect: str | None, model: str | None, options: Options) -> Iterator[str | None]:
    """The target of a client command: the one given, or a private server that lasts as long as the block."""
    if model is None:
        for name in options:
            raise UsageError("this is an option of a private server, and needs --model", name)
        yield connect
    elif connect is not None:
        raise UsageError("give either --connect or --model")
    else:
        from tprank.launcher.server import Server

        with Server(checked_settings(model, options)) as server:
            yield str(server.endpoint_file)
