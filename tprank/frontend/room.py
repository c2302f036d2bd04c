"""What fits the context and the KV cache."""

from dataclasses import dataclass

from tprank.batch import BLOCK_TOKENS, Capacity
from tprank.engine.blocks import blocks_for
from tprank.errors import InvalidRequest


@dataclass(frozen=True)
class Room:
    """For one request. Beams share only the prompt's whole blocks, and an encoder-decoder's source."""

    capacity: Capacity
    beams: int = 1
    source_length: int = 0

    def after(self, prompt_length: int) -> int:
        """How many new tokens fit."""
        shared = (prompt_length - 1) // BLOCK_TOKENS
        blocks_a_beam = shared + (self.capacity.kv_blocks - blocks_for(self.source_length) - shared) // self.beams
        return min(self.capacity.max_context, blocks_a_beam * BLOCK_TOKENS) - prompt_length

    def truncated(self, prompt: list[int], new_tokens: int, bos_id: int | None) -> list[int]:
        """The prompt's end that leaves room for `new_tokens`, keeping its BOS; all of it if no end does."""
        longest = min(len(prompt), self.capacity.max_context - new_tokens)
        length = next((n for n in range(longest, 0, -1) if self.after(n) >= new_tokens), len(prompt))
        head = prompt[:1] if prompt[0] == bos_id and length > 1 else []
        return head + prompt[len(prompt) - length + len(head) :]

    def too_long(self, prompt_length: int, new_tokens: int, field: str) -> InvalidRequest:
        needs = f"{prompt_length:,} tokens of input" + (f" and {new_tokens:,} new ones" if new_tokens else "")
        if self.source_length:
            needs = f"{prompt_length + new_tokens:,} tokens of the decoder"
        if prompt_length + new_tokens > self.capacity.max_context:
            limit = f"the context of {self.capacity.max_context:,} tokens"
        else:
            needs += f" in each of {self.beams} beams" if self.beams > 1 else ""
            needs += f" and a source of {self.source_length:,}" if self.source_length else ""
            limit = f"the KV cache of {self.capacity.kv_blocks * BLOCK_TOKENS:,} tokens (--kv-cache-tokens)"
        cure = "shorten it, or pass truncate" if field in ("prompt", "messages") else "ask for fewer"
        return InvalidRequest(f"{needs} don't fit {limit}; {cure}", field)
