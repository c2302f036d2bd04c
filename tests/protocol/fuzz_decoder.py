"""Coverage-guided fuzzing of the request decoder. Not part of the test suite; it needs `pip install atheris`.

python -m tests.protocol.fuzz_decoder CORPUS_FOLDER -max_total_time=120
"""

import sys
from pathlib import Path

import atheris
import msgpack

from tprank.errors import InvalidRequest
from tprank.protocol import requests, wire

SEEDS = [
    {"op": "generate", "prompt": [1, 2], "stop": ["a"], "logit_bias": {"1": 1.5}, "logprobs": True, "resume": [[1]]},
    {"op": "generate", "messages": [{"role": "user", "content": "a"}], "tools": [{}], "chat_template_kwargs": {"a": 1}},
    {"op": "generate", "prompt": "a", "max_new_tokens": 3, "top_p": 0.5, "num_beams": 2, "early_stopping": "never"},
    {"op": "score", "prompt": "a", "continuation": [3], "timeout": 1.0},
    {"op": "shutdown", "token": "a"},
]


def decode(data):
    try:
        requests.decode(data)
    except InvalidRequest as error:
        if len(wire.pack(wire.error_body(error))) > 1000:
            raise AssertionError("the refusal repeats its input") from None


if __name__ == "__main__":
    corpus = Path(sys.argv[1])
    corpus.mkdir(exist_ok=True)
    for index, seed in enumerate(SEEDS):
        (corpus / f"seed-{index}").write_bytes(msgpack.packb(seed))
    for module in (requests, wire):
        for function in vars(module).values():
            if getattr(function, "__module__", None) == module.__name__ and hasattr(function, "__code__"):
                atheris.instrument_func(function)
    atheris.Setup(sys.argv, decode)
    atheris.Fuzz()
