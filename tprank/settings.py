"""The options of `tprank serve` and `tprank.serve`, validated once."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, PositiveInt

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Weights = Literal["auto", "float32", "bfloat16", "float16"]
KvDtype = Literal["auto", "float32", "float16", "bfloat16"]
Kernels = Literal["auto", "native", "torch"]
Collectives = Literal["auto", "mpi"]


class Settings(BaseModel):
    """One deployment. None means "choose for me"."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str
    revision: str = "main"
    threads: PositiveInt | None = None
    weights: Weights = "auto"
    kv_dtype: KvDtype = "auto"
    max_context: PositiveInt | None = None
    max_batch_tokens: PositiveInt | None = None
    kv_cache_tokens: PositiveInt | None = None
    kernels: Kernels = "auto"
    collectives: Collectives = "auto"
