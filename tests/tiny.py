"""Tiny random checkpoints of every family, with a tokenizer, built without the network.

Their sizes are awkward on purpose: heads that don't divide among the ranks, and widths that end inside a panel.
"""

from itertools import product
from pathlib import Path
from string import ascii_lowercase

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

BOS, EOS = "<s>", "</s>"
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
)

_COMMON = {"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 1}
_LLAMA = {"num_hidden_layers": 2, "intermediate_size": 100, "max_position_embeddings": 512}
_GPT = {"n_layer": 2, "n_positions": 512}
CONFIGS = {
    "llama": {**_LLAMA, "hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3},
    "mistral": {**_LLAMA, "hidden_size": 60, "num_attention_heads": 6, "num_key_value_heads": 2, "sliding_window": 21},
    "qwen2": {**_LLAMA, "hidden_size": 84, "num_attention_heads": 7, "num_key_value_heads": 1},
    "qwen3": {**_LLAMA, "hidden_size": 40, "num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 36},
    "gpt2": {**_GPT, "n_embd": 57, "n_head": 3},
    "gpt_bigcode": {**_GPT, "n_embd": 70, "n_head": 5, "n_inner": 90},
}
FAMILIES = tuple(CONFIGS)


def make_checkpoint(folder, family, *, dtype=torch.float32, seed=0, **config_overrides) -> Path:
    """Write a model that transformers and tprank can both load. The same arguments give the same weights."""
    config = AutoConfig.for_model(family, **{**_COMMON, **CONFIGS[family], **config_overrides})
    model = AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim == 2:
                parameter.copy_(noise * 1.5 / config.hidden_size**0.5)
            else:  # a fresh model's zero biases and unit norms would hide faults
                parameter.copy_(noise * 0.2 + (0 if name.endswith("bias") else 1))
    model.to(dtype).save_pretrained(folder)
    make_tokenizer(config.vocab_size).save_pretrained(folder)
    return Path(folder)


def make_tokenizer(vocab_size: int) -> PreTrainedTokenizerFast:
    """Byte-level BPE: BOS, EOS, the 256 bytes, and pairs of letters up to `vocab_size`."""
    tokens = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    merges = list(product("Ġ" + ascii_lowercase, ascii_lowercase))[: vocab_size - len(tokens)]
    tokens += [left + right for left, right in merges]
    assert len(tokens) == vocab_size, "the tokenizer covers vocabularies of 258 to 960 tokens"
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS, chat_template=CHAT_TEMPLATE
    )
