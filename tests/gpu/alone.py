"""A whole model on one torch device in this process, and a tiny model of every native family to put there."""

from functools import partial

import numpy as np
from transformers import AutoModelForImageTextToText, AutoModelForSeq2SeqLM

from tests.models import encoder_decoders, encoders, oracle, vision
from tests.models.served import embed, rows
from tests.pictures import make_vision_model
from tests.tiny import FAMILIES, make_checkpoint
from tprank.backends.torch.backend import TorchBackend
from tprank.kernels import dispatch
from tprank.models.registry import declare
from tprank.models.runtime.model_runner import ModelRunner

TEXTS = ["A", "The Quick brown fox.", "0123456789," * 13]


def load(folder, device, dtype, weights="auto", blocks=256, rows=64):
    return ModelRunner.alone(
        declare(folder)[2], TorchBackend(device, dtype, weights, dispatch.rounder()), weights, blocks, rows
    )


def _decoder(family, folder):
    make_checkpoint(folder, family)
    return oracle.SCORES, lambda served: served.logprobs - oracle.scores(oracle.load(folder))


def _encoder_decoder(name, folder):
    model = oracle.load(encoder_decoders.make(folder, name), AutoModelForSeq2SeqLM)
    return encoder_decoders.SCORES, lambda served: served.logprobs - encoder_decoders.scores(model)


def _encoder(family, folder):
    encoders.make_encoder(folder, family)
    return [embed(TEXTS)], lambda served: rows(served.replies[0]) - np.asarray(encoders.mean_states(folder, TEXTS))


def _vision(name, folder):
    processor = make_vision_model(folder, **vision.MODELS[name])
    model = oracle.load(folder, AutoModelForImageTextToText)
    return [vision.ask(*turn) for turn in vision.TURNS], partial(vision.errors, model, processor, vision.TURNS)


MODELS = {
    name: partial(make, name)
    for make, names in [
        (_decoder, FAMILIES),
        (_encoder_decoder, encoder_decoders.MODELS),
        (_encoder, encoders.FAMILIES),
        (_vision, vision.MODELS),
    ]
    for name in names
}
"""Each writes a model to a folder. It returns requests, and what tells their answers' errors from transformers'."""
