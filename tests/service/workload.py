"""A mix of every kind of request, for tests that compare each result with its solo result."""

import random

from tests.support import bits


def mixed_calls(count, seed=0):
    """(method, arguments, parameters) for the tiny model. Each fits a cache of 256 tokens alone."""
    rng = random.Random(seed)

    def prompt():
        stem = "the quick brown fox jumps over the lazy dog, "[: rng.choice([1, 20, 45])]
        return stem + "".join(rng.choices("abcdef ", k=rng.randint(1, 20)))

    def call(kind):
        common = {"max_tokens": rng.randint(8, 24), "logprobs": rng.choice([0, 2]), "seed": rng.randrange(1000)}
        match kind:
            case 0:
                return "generate", (prompt(),), common | {"num_beams": rng.randint(2, 4), "n": 2, "length_penalty": 0.7}
            case 1:
                return "generate", (prompt(),), common | {"top_p": 0.9, "n": rng.randint(1, 4), "stop": ["qq"]}
            case 2:
                return "score", (prompt(), prompt()), {}
            case 3:
                return "generate", ([prompt() for _ in range(rng.randint(2, 6))],), common | {"top_k": 30}
            case 4:
                return "chat", ([{"role": "user", "content": prompt()}],), common | {"repetition_penalty": 1.2}
        return "generate", (prompt(),), common | {"max_tokens": 120, "ignore_eos": True}

    return [call(index % 6) for index in range(count)]


def comparable(result):
    return [bits(item) for item in result] if isinstance(result, list) else bits(result)


def run_call(client, call):
    method, arguments, params = call
    return comparable(getattr(client, method)(*arguments, **params))
