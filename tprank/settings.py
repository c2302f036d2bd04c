"""The options of `tprank serve` and `tprank.serve`, validated once. The descriptions are the command line's help."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tprank.errors import StartupError
from tprank.option_types import (
    ApiKey,
    Balance,
    BindAddress,
    File,
    Host,
    HttpAddress,
    Loras,
    Name,
    Origins,
    ShellWords,
    Variables,
    anchored,
    split_lora,
)
from tprank.protocol.faults import explain, suggestion

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_ADAPTERS = 256

Weights = Literal["auto", "float32", "bfloat16", "float16", "int8", "int4"]
Activations = Literal["auto", "float32", "bfloat16"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16", "int8"]
Device = Literal["auto", "cpu", "cuda"]
Kernels = Literal["auto", "native", "triton", "torch"]
Collectives = Literal["auto", "mpi", "torch"]
Launcher = Literal["auto", "mpirun", "srun", "external"]

_ALIASES = {"tensor_parallel_size": "ranks", "pipeline_parallel_size": "stages"}

API_KEY_VARIABLE = "TPRANK_API_KEY"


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
    revision: str = Field("main", description="The model's branch, tag or commit on the Hugging Face Hub.")
    lora: Loras = Field(
        [],
        title="[NAME=]PATH",
        max_length=MOST_ADAPTERS,
        description="A PEFT LoRA adapter's folder or hub id. With a NAME, requests choose it, and the option is "
        "repeatable; without one, every request has it.",
    )
    trust_remote_code: bool = Field(False, description="Run the Python code that comes with the model.")
    chat_template: File | None = Field(None, description="A Jinja file to use in place of the model's chat template.")
    response_template: File | None = Field(
        None, description="A JSON file that says how to parse reasoning and tool calls."
    )
    truncate: bool = Field(
        False, description="Truncate over-long texts to embed, classify or rerank, unless a request says otherwise."
    )

    ranks: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="MPI ranks per replica: the tensor-parallel size times --stages. Any number works. Default: the "
        "hostfile's slots or the Slurm job's tasks, else one per NUMA node that it may run on.",
    )
    replicas: int = Field(
        1, ge=1, le=1024, description="The number of independent copies of the model (data parallelism)."
    )
    stages: int = Field(
        1, ge=1, le=4096, description="The number of pipeline stages, which divide a replica's ranks among them."
    )
    balance: Balance = Field(
        "even",
        description="Each rank's share of the model: even, speed (measured at start-up), or a number per rank, such "
        "as 3,1.",
    )
    threads: int | None = Field(
        None, ge=1, le=256, description="Threads per rank. Default: the rank's share of the host's cores."
    )
    hostfile: File | None = Field(
        None, description="A file that lists the hosts to run on, in MPICH's or Open MPI's syntax."
    )
    launcher: Launcher = Field(
        "auto", description="The program that starts the ranks. With external, this process is itself one rank."
    )
    launcher_args: ShellWords = Field("", description="Extra arguments for mpirun or srun.")
    forward_env: Variables = Field(
        [], description="The name of one more environment variable to pass to ranks on other hosts. Repeatable."
    )
    trusted_network: bool = Field(
        False, description="Don't encrypt traffic between hosts, and allow NCCL and gloo there."
    )

    weights: Weights = Field(
        "auto", description="The weights' dtype. int8 and int4 quantise them at load, and auto keeps the checkpoint's."
    )
    activations: Activations = Field(
        "auto", description="The activations' dtype in matmuls with bfloat16 or FP8 weights; auto is bfloat16."
    )
    kv_dtype: KvDtype = Field(
        "auto",
        description="The KV cache's dtype. auto is bfloat16 where activations are rounded, float32 with float32 "
        "weights, and otherwise float16.",
    )
    max_context: int | None = Field(
        None,
        ge=2,
        description="The most tokens in a prompt and its answer together. Default: the model's context length.",
    )
    max_batch_tokens: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="The most tokens in one step; longer prompts use chunked prefill. "
        "Default: 256, or 2048 on a GPU; for an encoder, 256 to 1024 for each thread of a single rank.",
    )
    max_image_pixels: int | None = Field(
        None,
        ge=1,
        le=2**26,
        description="Scale larger images down to this many pixels. Default: the model's limit, and at most 2097152 "
        "for Qwen.",
    )
    kv_cache_tokens: int | None = Field(
        None, ge=1, description="The KV cache's size in tokens. Default: up to a quarter of the available memory."
    )
    prefix_cache: bool = Field(
        True, description="Prefix caching: reuse the KV cache of earlier prompts that start the same way."
    )
    speculation: bool = Field(True, description="N-gram speculative decoding. It never changes the output.")
    mtp: bool = Field(
        True,
        description="Draft with the checkpoint's multi-token prediction head, if it has one and there is no --draft.",
    )
    draft: str | None = Field(
        None, min_length=1, description="A smaller draft model for speculative decoding. It never changes the output."
    )
    draft_weights: Weights | None = Field(
        None, description="The dtype of the draft model's weights. Default: int8 on the native kernels, else as stored."
    )
    device: Device = Field(
        "auto", description="The device that the ranks compute on; auto is the CPU. cuda is experimental."
    )
    kernels: Kernels = Field(
        "auto",
        description="The kernels to use. native (C, on CPUs) and triton (on GPUs) are deterministic; torch is not.",
    )
    async_scheduling: Literal["auto", "on", "off"] = Field(
        "auto",
        description="Schedule the next step while one runs. It never changes the output. auto is on for a GPU, and "
        "where rank 0 has a spare logical CPU or runs an encoder on several threads.",
    )
    collectives: Collectives = Field(
        "auto",
        description="The all-gather transport: MPI or torch.distributed. On CPUs, auto uses shared memory within a "
        "host.",
    )

    bind: BindAddress | None = Field(
        None, description="The address for tprank's clients, as tcp://HOST:PORT or ipc://PATH. Default: a free port."
    )
    advertise: Host | None = Field(None, description="The host name or address that clients should connect to.")
    name: Name | None = Field(
        None, description="The deployment's name, which clients connect to. Default: default, or job-JOBID under Slurm."
    )
    replace: bool = Field(
        False, description="Take over the name of a running deployment once ready, and let that one drain."
    )
    endpoint_file: File | None = Field(
        None, description="Where to write the address and keys for clients. Default: NAME.json in the state directory."
    )
    key_file: File | None = Field(None, description="Keep the keys in this file, and reuse them at the next start.")
    auth: bool = Field(
        True, description="Encrypt clients' traffic, and admit only clients that have the endpoint file."
    )
    max_requests: int = Field(
        8192, ge=1, description="The most open requests per replica; further ones get an Overloaded error."
    )

    http: HttpAddress | None = Field(None, description="Serve OpenAI's and Anthropic's APIs on HOST:PORT.")
    # Settings travel as the arguments of child processes, which anyone on the host can read.
    api_key: ApiKey | None = Field(
        None,
        exclude=True,
        repr=False,
        description="The API key for HTTP. Default: TPRANK_API_KEY, else a new key in the endpoint file.",
    )
    http_no_auth: bool = Field(
        False, description="Ask for no API key, so that anyone who reaches the HTTP port can use the model."
    )
    users: bool = Field(False, description="Admit the keys of `tprank user` too, and count each user's tokens.")
    tls_cert: File | None = Field(None, description="Serve HTTPS with this PEM certificate, followed by its chain.")
    tls_key: File | None = Field(None, description="The certificate's PEM key, with no passphrase.")
    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the HTTP API, at every gateway. Default: MODEL."
    )
    cors_origin: Origins = Field(
        [], description="A web origin that may call the HTTP API, such as https://example.org. Repeatable."
    )

    restarts: int = Field(
        3, ge=0, description="How many times in a row to restart a failed replica. A healthy minute resets the count."
    )
    stall_timeout: float = Field(20, ge=3, description="Seconds without progress after which a rank counts as dead.")
    drain_timeout: float = Field(
        30, ge=0, description="Seconds that open requests get to finish when the server is stopped."
    )
    log_requests: bool = Field(
        False, description="Log each request's id, outcome, sizes and times, but never its text."
    )
    quiet: bool = Field(False, description="Show only warnings and errors.")

    @property
    def plain_lora(self) -> str | None:
        """The adapter of every request."""
        return next((path for name, path in map(split_lora, self.lora) if not name), None)

    @property
    def adapters(self) -> dict[str, str]:
        """The path of each adapter that requests choose by name."""
        return {name: path for name, path in map(split_lora, self.lora) if name}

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
                raise StartupError(f"this option means the same as {_ALIASES[name]}; give one of them", name)
            name = _ALIASES.get(name, name)
            if name not in cls.model_fields:
                raise StartupError(f"this is not an option of serve{suggestion(name, cls.model_fields)}", name)
            if value is not None:
                fields[name] = value
        for name in ("model", "draft"):
            if isinstance(given := fields.get(name), str | os.PathLike) and given:
                fields[name] = anchored(given)
        try:
            settings = cls.model_validate(fields)
        except ValidationError as error:
            raise StartupError(*explain(error)) from None
        if settings.ranks and settings.stages > settings.ranks:
            raise StartupError(
                f"there are {settings.stages} stages, but each stage needs a rank, and -n is {settings.ranks}", "stages"
            )
        if settings.ranks and settings.shares and len(settings.shares) != settings.ranks:
            raise StartupError(f"there are {len(settings.shares)} shares for {settings.ranks} ranks", "balance")
        if (settings.served_model_name or settings.model) in settings.adapters:
            raise StartupError("an adapter can't have the name of the model, since both are models over HTTP", "lora")
        if settings.draft and not settings.speculation:
            raise StartupError("this option has no use with --no-speculation", "draft")
        if settings.draft_weights and not settings.draft:
            raise StartupError("this option has no use without --draft", "draft_weights")
        if settings.activations != "auto" and settings.device == "cuda":
            raise StartupError("this option has no use with --device cuda, where --weights decides", "activations")
        if settings.key_file and not settings.auth:
            raise StartupError("this option has no use without authentication", "key_file")
        for name in ("api_key", "http_no_auth", "cors_origin", "users", "tls_cert", "tls_key"):
            if getattr(settings, name) and not settings.http:
                raise StartupError("this option has no use without --http", name)
        for name in ("api_key", "users"):
            if getattr(settings, name) and settings.http_no_auth:
                raise StartupError("this option has no use with --http-no-auth", name)
        if bool(settings.tls_cert) != bool(settings.tls_key):
            raise StartupError("give both --tls-cert and --tls-key", "tls_key" if settings.tls_cert else "tls_cert")
        if settings.device == "cuda" and settings.kernels == "native":
            raise StartupError("the native kernels run only on CPUs; leave this out with --device cuda", "kernels")
        if settings.kernels == "triton" and settings.device != "cuda" and not os.environ.get("TRITON_INTERPRET"):
            raise StartupError("triton needs --device cuda, or TRITON_INTERPRET=1 to run on the CPU", "kernels")
        if settings.collectives == "torch" and not settings.uses_torch:
            raise StartupError("torch needs --kernels torch or --device cuda", "collectives")
        return settings
