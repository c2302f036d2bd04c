"""The options of `tprank serve` and `tprank.serve`, validated once. The descriptions are the command line's help."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from tprank.errors import StartupError
from tprank.protocol.address import Address
from tprank.protocol.endpoint import is_name
from tprank.protocol.requests import explain, suggestion

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Weights = Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"]
Activations = Literal["auto", "float32", "bfloat16"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16"]
Device = Literal["auto", "cpu", "cuda"]
Kernels = Literal["auto", "native", "triton", "torch"]
Collectives = Literal["auto", "mpi", "torch"]
Launcher = Literal["auto", "mpirun", "srun", "external"]


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


def _address(text: str) -> str:
    address = Address.parse(text)
    return str(replace(address, path=str(_absolute(Path(address.path)))) if address.path else address)


def _host(text: str) -> str:
    try:
        Address.parse(f"tcp://{text}:1")
    except ValueError:
        raise ValueError(f"{text!r} is not a host name or address") from None
    return text


def _name(text: str) -> str:
    if not is_name(text):
        raise ValueError("should be letters, digits, '_', '-' and '.', and not end in .json")
    return text


def _variable(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise ValueError("should be the name of an environment variable, without its value")
    return text


def _shell_words(text: str) -> str:
    shlex.split(text)
    return text


def _balance(given: object) -> str:
    if isinstance(given, str) and given in ("even", "speed"):
        return given
    words = given if isinstance(given, list | tuple) else str(given).split(",")
    with suppress(TypeError, ValueError):
        if (shares := [float(word) for word in words]) and all(1e-6 <= share <= 1e6 for share in shares):
            return ",".join(f"{share:g}" for share in shares)
    raise ValueError(f"should be even, speed, or a positive number for each rank, such as 3,1; not {given!r}")


def _origin(text: str) -> str:
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^\s/?#*]+/?", text, re.IGNORECASE):
        raise ValueError(f"should be a scheme and a host, such as https://example.org, or *; not {text!r}")
    return text.removesuffix("/").lower()


def _listed(given: object) -> object:
    return [given] if isinstance(given, str) else given


def http_address(text: str) -> str:
    try:
        address = Address.parse(f"tcp://{text}")
    except ValueError:
        raise ValueError(f"should be HOST:PORT, such as 127.0.0.1:8000, not {text!r}") from None
    return f"{address.host}:{address.port}"


def check_api_key(text: str) -> str:
    if not re.fullmatch(r"[!-~]+", text):
        raise ValueError("should be printable ASCII without spaces, as it goes in a header")
    return text


_ALIASES = {"tensor_parallel_size": "ranks", "pipeline_parallel_size": "stages"}

API_KEY_VARIABLE = "TPRANK_API_KEY"

File = Annotated[Path, AfterValidator(_absolute)]


@contextmanager
def about_draft() -> Iterator[None]:
    """Name `--draft` in a refusal that would otherwise seem to be of the served model."""
    try:
        yield
    except StartupError as error:
        raise StartupError(str(error), "draft") from error


class Settings(BaseModel):
    """One deployment. None means "choose for me"."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    model: str = Field(min_length=1)
    revision: str = Field("main", description="The model's branch, tag or commit on the hub.")
    lora: str | None = Field(None, min_length=1, description="A PEFT LoRA adapter, merged as the model loads.")
    trust_remote_code: bool = Field(False, description="Run the Python code that the model's folder brings.")
    chat_template: File | None = Field(None, description="A Jinja file to use in place of the model's template.")
    response_template: File | None = Field(None, description="A JSON file that says how to parse reasoning and calls.")
    truncate: bool = Field(False, description="Cut over-long texts to embed, classify or rerank, by default.")

    ranks: int | None = Field(None, ge=1, le=4096, description="MPI ranks a replica.")
    replicas: int = Field(1, ge=1, le=1024, description="Independent copies of the model.")
    stages: int = Field(1, ge=1, le=4096, description="Pipeline stages, among which a replica's ranks are dealt.")
    balance: Annotated[str, BeforeValidator(_balance)] = Field(
        "even", description="The ranks' shares of the model: even, speed (measured at start-up), or A,B,..."
    )
    threads: int | None = Field(None, ge=1, le=256, description="Threads a rank. Default: its share of the cores.")
    hostfile: File | None = Field(None, description="Hosts to run on, in MPICH's or Open MPI's syntax.")
    launcher: Launcher = Field("auto", description="What starts the ranks; external means this process is one.")
    launcher_args: Annotated[str, AfterValidator(_shell_words)] = Field("", description="Passed to mpirun or srun.")
    forward_env: Annotated[list[Annotated[str, AfterValidator(_variable)]], BeforeValidator(_listed)] = Field(
        [], description="The name of one more environment variable for the ranks. Repeatable."
    )
    trusted_network: bool = Field(False, description="Don't encrypt traffic between hosts; allow NCCL and gloo there.")

    weights: Weights = Field("auto", description="The weights' format; auto is as the checkpoint stores them.")
    activations: Activations = Field(
        "auto", description="The activations' dtype in matmuls with bfloat16 weights; auto is bfloat16."
    )
    kv_dtype: KvDtype = Field("auto", description="The KV cache's format.")
    max_context: int | None = Field(None, ge=2, description="The longest sequence. Default: the model's.")
    max_batch_tokens: int | None = Field(None, ge=1, le=65536, description="The most tokens in one step.")
    max_image_pixels: int | None = Field(None, ge=1, le=2**26, description="Scale larger images down to this.")
    kv_cache_tokens: int | None = Field(None, ge=1, description="Default: up to a quarter of the available memory.")
    prefix_cache: bool = Field(True, description="Reuse the KV of prompts seen before.")
    speculation: bool = Field(True, description="Guess tokens from earlier text; the output is the same.")
    draft: str | None = Field(None, min_length=1, description="A smaller model that guesses; the output is the same.")
    draft_weights: Weights | None = Field(None, description="The draft model's format. Default: int8.")
    device: Device = Field("auto", description="Where the ranks compute; auto is the CPU. cuda is experimental.")
    kernels: Kernels = Field(
        "auto", description="native (C, on CPUs) and triton (on GPUs) are deterministic; torch is not."
    )
    collectives: Collectives = Field("auto", description="Gather through MPI or torch.distributed, never memory.")

    bind: Annotated[str, AfterValidator(_address)] | None = Field(None, description="tcp://HOST:PORT or ipc://PATH.")
    advertise: Annotated[str, AfterValidator(_host)] | None = Field(None, description="The host that clients dial.")
    name: Annotated[str, AfterValidator(_name)] | None = Field(None, description="The name that clients connect to.")
    endpoint_file: File | None = Field(None, description="Default: NAME.json in the state directory.")
    key_file: File | None = Field(None, description="Keep the keys in this file, and reuse them.")
    auth: bool = Field(True, description="Encrypt, and admit only clients that have the endpoint file.")
    max_requests: int = Field(8192, ge=1, description="Open requests a replica; more are answered Overloaded.")

    http: Annotated[str, AfterValidator(http_address)] | None = Field(
        None, description="Serve OpenAI's API on HOST:PORT."
    )
    # Settings travel as the arguments of child processes, which anyone on the host can read.
    api_key: Annotated[str, AfterValidator(check_api_key)] | None = Field(
        None, exclude=True, repr=False, description="For HTTP. Default: TPRANK_API_KEY, else one in the endpoint file."
    )
    http_no_auth: bool = Field(False, description="Let anyone who reaches the HTTP port use the model.")
    served_model_name: str | None = Field(None, min_length=1, description="The model's name at every gateway.")
    cors_origin: Annotated[list[Annotated[str, AfterValidator(_origin)]], BeforeValidator(_listed)] = Field(
        [], description="A web origin that may call the gateway, such as https://example.org. Repeatable."
    )

    restarts: int = Field(3, ge=0, description="Restarts in a row of a failed replica; a healthy minute resets it.")
    stall_timeout: float = Field(20, ge=3, description="Seconds without progress after which a rank counts as dead.")
    drain_timeout: float = Field(30, ge=0, description="Seconds that open requests get to finish at a stop.")
    log_requests: bool = Field(False, description="Log each request's id, outcome, sizes and times; never its text.")
    quiet: bool = Field(False, description="Show only warnings and errors.")

    @property
    def uses_torch(self) -> bool:
        """Whether the activations are torch's tensors."""
        return self.device == "cuda" or self.kernels in ("triton", "torch")

    @property
    def may_use_triton(self) -> bool:
        return self.kernels == "triton" or (self.kernels == "auto" and self.device == "cuda")

    @property
    def shares(self) -> list[float] | None:
        """Each rank's, if `balance` lists them."""
        return None if self.balance in ("even", "speed") else [float(word) for word in self.balance.split(",")]

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], **options: Any) -> Self:
        """Settings from a user's words: `no_auth=True` and `tensor_parallel_size` work as the flags do."""
        fields: dict[str, Any] = {"model": os.fspath(model)}
        for name, value in options.items():
            if name.startswith("no_") and name[3:] in cls.model_fields:
                name, value = name[3:], not value
            if name in _ALIASES and value is not None and options.get(_ALIASES[name]) not in (None, value):
                raise StartupError(f"means the same as {_ALIASES[name]}; give one of them", name)
            name = _ALIASES.get(name, name)
            if name not in cls.model_fields:
                raise StartupError(f"is not an option of serve{suggestion(name, cls.model_fields)}", name)
            if value is not None:
                fields[name] = value
        for name in ("model", "draft", "lora"):
            if isinstance(given := fields.get(name), str | os.PathLike) and given:
                folder = Path(given).expanduser()
                fields[name] = str(folder.absolute()) if folder.is_dir() else os.fspath(given)
        try:
            settings = cls.model_validate(fields)
        except ValidationError as error:
            raise StartupError(*explain(error)) from None
        if settings.ranks and settings.stages > settings.ranks:
            raise StartupError(
                f"is {settings.stages}, but each stage needs a rank, and -n is {settings.ranks}", "stages"
            )
        if settings.ranks and settings.shares and len(settings.shares) != settings.ranks:
            raise StartupError(f"has {len(settings.shares)} shares for {settings.ranks} ranks", "balance")
        if settings.draft and not settings.speculation:
            raise StartupError("has no use with --no-speculation", "draft")
        if settings.draft_weights and not settings.draft:
            raise StartupError("has no use without --draft", "draft_weights")
        if settings.activations != "auto" and settings.device == "cuda":
            raise StartupError("has no use with --device cuda, where --weights decides", "activations")
        if settings.key_file and not settings.auth:
            raise StartupError("has no use without authentication", "key_file")
        for name in ("api_key", "http_no_auth", "cors_origin"):
            if getattr(settings, name) and not settings.http:
                raise StartupError("has no use without --http", name)
        if settings.api_key and settings.http_no_auth:
            raise StartupError("has no use with --http-no-auth", "api_key")
        if settings.device == "cuda" and settings.kernels == "native":
            raise StartupError("the native kernels run only on CPUs; leave this out with --device cuda", "kernels")
        if settings.kernels == "triton" and settings.device != "cuda" and not os.environ.get("TRITON_INTERPRET"):
            raise StartupError("triton needs --device cuda, or TRITON_INTERPRET=1 to run on the CPU", "kernels")
        if settings.collectives == "torch" and not settings.uses_torch:
            raise StartupError("torch needs --kernels torch or --device cuda", "collectives")
        return settings
