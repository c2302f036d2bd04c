"""A draft model beside the target, on real ranks."""

import pytest

from tests.models import encoder_decoders
from tests.models.encoders import make_encoder
from tests.models.oracle import PROMPTS
from tests.models.served import generate
from tests.tiny import make_checkpoint, make_target_and_draft
from tprank.errors import StartupError
from tprank.frontend.tokenizer_loading import require_same_tokens
from tprank.settings import Settings

COMMON = {"max_tokens": 50, "min_tokens": 50, "logprobs": 1}
ROUNDS = [
    [generate(PROMPTS[0], **COMMON)],
    [generate([300, 299], temperature=0.7, n=2, logit_bias={"300": 2}, **COMMON)],
    [generate(PROMPTS[2], regex="[a-f ]{90}", temperature=1, max_tokens=50)],
]


@pytest.mark.parametrize(
    ("family", "draft", "options"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"kernels": "torch", "kv_dtype": "float32"}),
        ("gemma2", {}, {"collectives": "mpi"}),
        ("llama", {"family": "gemma2", "vocab_size": 280}, {"max_batch_tokens": 32}),
        ("llama", {"family": "gpt2", "vocab_size": 320, "n_positions": 40}, {}),
    ],
    ids=str,
)
def test_a_draft_model_changes_no_token(ranks, tmp_path, family, draft, options):
    """Without a config of its own the draft computes what the target does, in 8 bits, and so is mostly right."""
    folder, other = make_target_and_draft(tmp_path, family)
    other = make_checkpoint(tmp_path / "other", **draft) if draft else other
    plain, drafted = (ranks.on(2, folder, *ROUNDS, **options, **more) for more in ({}, {"draft": str(other)}))
    if "kernels" in options:
        assert [each.token_ids for each in drafted.completions] == [each.token_ids for each in plain.completions]
    else:
        assert drafted.completions == plain.completions
    assert drafted.stats["draft_steps"] > plain.stats["draft_steps"] == 0
    assert drafted.stats["steps"] < 0.8 * plain.stats["steps"] or draft


def test_a_model_drafts_for_itself_at_narrower_weights(ranks, tmp_path):
    folder, _ = make_target_and_draft(tmp_path, "llama")
    plain, wide, narrow = (
        ranks.on(2, folder, *ROUNDS, **more)
        for more in ({}, {"draft": str(folder)}, {"draft": str(folder), "draft_weights": "int4"})
    )
    assert narrow.completions == plain.completions
    assert plain.stats["tokens_accepted"] < narrow.stats["tokens_accepted"] != wide.stats["tokens_accepted"]
    with pytest.raises(StartupError, match="no use without --draft"):
        Settings.from_options(folder, draft_weights="int4")


def test_models_that_can_not_draft_or_be_drafted_for_are_refused(ranks, tmp_path):
    llama, t5 = make_checkpoint(tmp_path / "llama", "llama"), encoder_decoders.make(tmp_path / "t5", "t5")
    for target, draft, cause in [
        (llama, t5, "must be a decoder of text alone"),
        (llama, make_encoder(tmp_path / "bert"), "must be a decoder of text alone"),
        (llama, tmp_path, "config.json"),
        (t5, llama, "this model is an encoder-decoder"),
        (make_checkpoint(tmp_path / "windowed", "mistral", sliding_window=9), llama, "use --max-context 9 or less"),
    ]:
        with pytest.raises(StartupError, match=f"^draft: .*{cause}"):
            ranks.on(1, target, [], draft=str(draft))
    with pytest.raises(StartupError, match="no use with --no-speculation"):
        Settings.from_options(llama, draft=llama, no_speculation=True)


def test_a_draft_model_needs_the_targets_tokens(tmp_path):
    llama = make_checkpoint(tmp_path / "llama", "llama")
    require_same_tokens(llama, make_checkpoint(tmp_path / "wider", "llama", vocab_size=320), False)
    with pytest.raises(StartupError, match=r"shares only \d+ of the model's 301 tokens"):
        require_same_tokens(llama, make_encoder(tmp_path / "bert"), False)
