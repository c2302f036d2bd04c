"""Estimates of what a task takes of rank 0's memory, by which requests are admitted.

They cover what grows with a request's parameters. A token that is generated and sent on is left out: its keys and
values take far more, and the KV cache bounds those.
"""

_SEQUENCE_BYTES = 4096  # a sequence's own objects, with its choice's detokenizer and parser
_TOKEN_BYTES = 48  # a Python int, and its place in a list or two
_COPIED_TOKEN_BYTES = 12  # a place in another sequence's list, and a share of its block tables
_RECORD_BYTES = 160  # a token's log-probability, one of its alternatives, or one entry of `logit_bias`
_GRAMMAR_BYTES = 2**18
_GRAMMAR_BYTES_A_CHARACTER = 64
_GRAMMAR_COPY_BYTES = 2**14


def of_tokens(count: int) -> int:
    return count * _TOKEN_BYTES


def of_sequences(count: int, prompt_length: int = 0) -> int:
    """The bytes of sequences that each have a copy of one prompt."""
    return count * (_SEQUENCE_BYTES + prompt_length * _COPIED_TOKEN_BYTES)


def of_records(count: int) -> int:
    return count * _RECORD_BYTES


def of_grammar(characters: int, copies: int) -> int:
    """The bytes of a compiled grammar whose source has so many characters, with a copy for each choice or beam."""
    return _GRAMMAR_BYTES + characters * _GRAMMAR_BYTES_A_CHARACTER + copies * (_GRAMMAR_COPY_BYTES + characters)
