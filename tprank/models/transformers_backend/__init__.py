"""The path of causal models that have no native family: transformers' own module, with its heavy parts swapped."""

from tprank.models.blueprint import Blueprint
from tprank.models.options import Config
from tprank.models.transformers_backend.model import declare
from tprank.models.transformers_backend.proof import prove
from tprank.models.transformers_backend.stock import Unfit, refusal
from tprank.weights.checkpoint import Checkpoint

__all__ = ["blueprint", "prove"]


def blueprint(config: Config, checkpoint: Checkpoint, trust_remote_code: bool, called: set[str]) -> Blueprint:
    """A model's blueprint on this backend. `called` is what `prove` returned."""
    try:
        return declare(config, checkpoint, trust_remote_code, called)
    except Unfit as error:
        raise refusal(config, error.message) from error
