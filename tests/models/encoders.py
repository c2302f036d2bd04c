"""Tiny random encoders of every family, each with its family's own kind of tokenizer, and transformers' answers."""

import json
from pathlib import Path
from string import ascii_letters, digits, punctuation

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import pre_tokenizers
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from tests.models import encoder_decoders
from tests.tiny import randomised

_BERT = {"num_hidden_layers": 2, "intermediate_size": 100, "vocab_size": 301, "max_position_embeddings": 200}
CONFIGS = {
    "bert": {**_BERT, "hidden_size": 60, "num_attention_heads": 5, "layer_norm_eps": 1e-2},
    "roberta": {**_BERT, "hidden_size": 72, "num_attention_heads": 2, "type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": {**_BERT, "hidden_size": 64, "num_attention_heads": 4, "type_vocab_size": 1, "hidden_act": "relu"},
    "distilbert": {"dim": 57, "n_heads": 3, "n_layers": 2, "hidden_dim": 90, "max_position_embeddings": 200},
    "mpnet": {**_BERT, "hidden_size": 70, "num_attention_heads": 7},
    "modernbert": {
        **_BERT,
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"), 0),
        "hidden_size": 60,
        "num_attention_heads": 5,
        "local_attention": 18,
        "classifier_pooling": "mean",
    },
}
FAMILIES = tuple(CONFIGS)
LABELS = {0: "bad", 1: "fair", 2: "good"}
TAGS = dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]))
NLI = {0: "contradiction", 1: "neutral", 2: "ENTAILMENT"}

_CHARACTERS = ascii_letters + digits + punctuation
_ROBERTA_SPECIALS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def make_tokenizer(family):
    """A token a character, so a text's length in tokens is plain to see."""

    def numbered(tokens):
        return {token: index for index, token in enumerate(tokens)}

    pieces = [*_CHARACTERS, *(f"##{character}" for character in _CHARACTERS)]
    if family == "roberta":
        vocab = numbered([*_ROBERTA_SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())])
        return transformers.RobertaTokenizer(vocab=vocab, merges=[])
    if family == "xlm-roberta":
        return transformers.XLMRobertaTokenizer(
            vocab=[(piece, -1.0) for piece in [*_ROBERTA_SPECIALS, "▁", *_CHARACTERS]]
        )
    if family == "mpnet":
        return transformers.MPNetTokenizer(vocab=numbered([*_ROBERTA_SPECIALS, "[UNK]", *pieces]))
    kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
    return kind(vocab=numbered(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]), do_lower_case=False)


def make_encoder(folder, family="bert", kind=AutoModelForSequenceClassification, **overrides) -> Path:
    config = AutoConfig.for_model(family, **{"vocab_size": 301, "id2label": LABELS, **CONFIGS[family], **overrides})
    randomised(kind.from_config(config), config.hidden_size).save_pretrained(folder)
    make_tokenizer(family).save_pretrained(folder)
    return Path(folder)


def make_tagger(folder, family="bert", labels=TAGS):
    return make_encoder(folder, family, AutoModelForTokenClassification, id2label=labels)


def make_nli(folder, family, labels=NLI, **fields):
    fields |= {"id2label": labels, "label2id": {label: index for index, label in labels.items()}}
    if family != "bart":
        return make_encoder(folder, family, **fields)
    config = AutoConfig.for_model("bart", vocab_size=301, **encoder_decoders.MODELS["bart"][1], **fields)
    randomised(AutoModelForSequenceClassification.from_config(config), 60).save_pretrained(folder)
    make_tokenizer("roberta").save_pretrained(folder)
    return folder


def write_modules(folder, *modules, inputs=None, model=None):
    """sentence-transformers' files. Each module after the Transformer is (kind, config) or (kind, config, tensors)."""
    listed = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config, *tensors) in enumerate(modules, 1):
        inner = folder / f"{index}_{kind}"
        listed.append(
            {"idx": index, "name": str(index), "path": inner.name, "type": f"sentence_transformers.models.{kind}"}
        )
        if config is not None:
            inner.mkdir()
            (inner / "config.json").write_text(json.dumps(config))
        if tensors:
            save_file(tensors[0], inner / "model.safetensors")
    files = {"modules.json": listed, "sentence_bert_config.json": inputs, "config_sentence_transformers.json": model}
    for name, content in files.items():
        if content is not None:
            (folder / name).write_text(json.dumps(content))


def tokenised(folder, texts, **options):
    """transformers' inputs for each text or pair alone, so without padding."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [tokenizer(*([text] if isinstance(text, str) else text), return_tensors="pt", **options) for text in texts]


@torch.no_grad()
def mean_states(folder, texts, model=None, **options):
    model = model or AutoModel.from_pretrained(folder)
    return torch.cat([model(**inputs).last_hidden_state.mean(1) for inputs in tokenised(folder, texts, **options)])


@torch.no_grad()
def logits(folder, texts, model=None, **options):
    model = model or AutoModelForSequenceClassification.from_pretrained(folder)
    return torch.cat([model(**inputs).logits for inputs in tokenised(folder, texts, **options)])
