"""Tiny random encoder-decoders of every family, and transformers' scores."""

import numpy as np
import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from tests.models.oracle import PROMPTS, chosen
from tests.models.served import score
from tests.tiny import edit_json, make_tokenizer, randomised

_BART = {
    "d_model": 60,
    "max_position_embeddings": 128,
    "forced_eos_token_id": None,
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 70,
    "decoder_layers": 3,
    "decoder_attention_heads": 5,
    "decoder_ffn_dim": 90,
}
_T5 = {"d_model": 56, "d_kv": 6, "d_ff": 70, "num_heads": 5, "num_layers": 2, "relative_attention_max_distance": 40}
MODELS = {
    "t5": ("t5", _T5),
    "flan": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 3}),
    "bart": ("bart", _BART),
    "marian": ("marian", _BART | {"scale_embedding": True, "activation_function": "swish"}),
    "marian, two tables": ("marian", _BART | {"share_encoder_decoder_embeddings": False}),
}
TARGETS = [prompt[::-1][:length] for prompt, length in zip(PROMPTS, (5, 30, 9), strict=True)]
SCORES = [score(source, target) for source, target in zip(PROMPTS, TARGETS, strict=True)]


def make(folder, name, **generation):
    family, fields = MODELS[name]
    tokens = {"vocab_size": 301, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 0, "decoder_start_token_id": 0}
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(family, **tokens, **fields))
    sinusoids = {name: value.clone() for name, value in model.state_dict().items() if "embed_positions" in name}
    randomised(model, 60).load_state_dict(sinusoids if family == "marian" else {}, strict=False)
    if family == "t5":  # it doesn't scale its scores, so trained queries are small
        for name, parameter in model.named_parameters():
            parameter.data /= 3 if name.endswith(".q.weight") else 1
    else:
        model.final_logits_bias.normal_(generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    tokenizer = make_tokenizer(301)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save_pretrained(folder)
    edit_json(folder / "generation_config.json", **generation)
    return folder


@torch.no_grad()
def scores(model, sources=PROMPTS, targets=TARGETS):
    pairs = zip(sources, targets, strict=True)
    outputs = ((model(input_ids=torch.tensor([a]), labels=torch.tensor([b])).logits[0], b) for a, b in pairs)
    return np.concatenate([chosen(logits, target) for logits, target in outputs])
