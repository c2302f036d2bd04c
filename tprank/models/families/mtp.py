"""Multi-token prediction (MTP) heads, in the two layouts that they are published in.

`layers` declares a head's one layer from a builder that has only that layer's name. Of several heads the first is used.
"""

import copy
import re
from collections.abc import Callable

from tprank.errors import StartupError
from tprank.models.families.llama import LlamaBuilder
from tprank.models.spec import LayerSpec, MtpSpec, TransformerSpec

Layers = Callable[[LlamaBuilder], list[LayerSpec]]

PROJECTIONS = ("eh_proj", "mtp.fc")
"""The module by which a head is found, in each layout."""


def as_last_layer(builder: LlamaBuilder, layers: Layers) -> MtpSpec | None:
    """DeepSeek's and GLM's layout. As in transformers, its copies of the embeddings and the LM head go unread."""
    name = f"model.layers.{len(builder.names)}"
    head = _head(
        builder, layers, name, *(f"{name}.{part}" for part in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    )
    if head:
        builder.modules.checkpoint.dismiss(rf"{re.escape(name)}\.(embed_tokens|shared_head\.head)\.")
    return head


def under_mtp(builder: LlamaBuilder, layers: Layers) -> MtpSpec | None:
    """Qwen's layout."""
    if getattr(builder.config, "mtp_use_dedicated_embeddings", False):
        return None
    parts = "layers.0", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"
    return _head(builder, layers, *(f"mtp.{part}" for part in parts))


def _head(builder: LlamaBuilder, layers: Layers, *names: str) -> MtpSpec | None:
    """A head changes no answer. So one that is missing, or in a form that tprank can't read, is no reason to refuse."""
    modules, own = builder.modules, copy.copy(builder)
    layer, embedding_norm, state_norm, projection, norm = names
    if not modules.checkpoint.has_weight(projection):
        return None
    own.names = [layer]
    try:
        transformer = TransformerSpec(layers(own), modules.norm(norm))
        norms = modules.norm(embedding_norm), modules.norm(state_norm)
        # The projection comes last. After any fault it is therefore unused, and start-up warns of that.
        return MtpSpec(*norms, modules.linear(projection, inputs=2 * modules.width), transformer)
    except StartupError:
        return None
