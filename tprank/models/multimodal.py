"""Multimodal checkpoints of which the language model alone is served. Their towers are left unread."""

import copy

from tprank.models.options import Config

TYPES = ("kimi_k25", "gemma3", "gemma4", "mistral3")

NAMES = {r"^(model\.language_model|language_model\.model)\.": "model.", r"^language_model\.": ""}
"""From their tensors' names to those that the language model has when it is saved alone."""

TOWERS = r"_tower\.|projector|embed_(vision|audio)\."


def language_config(config: Config) -> Config:
    """The language model's config, as the whole model applies it. Any other model's config is its own."""
    if config.model_type not in TYPES:
        return config
    text = copy.copy(config.text_config)
    text.tie_word_embeddings, text.dtype = config.tie_word_embeddings, text.dtype or config.dtype
    if config.model_type == "gemma3":  # whose head doesn't cap
        text.final_logit_softcapping = None
    return text
