"""A name for exactly this model, by which a batch job knows that it resumes on the same one."""

import hashlib
from pathlib import Path

from tprank.weights.checkpoint import Checkpoint
from tprank.weights.files import COMMON_FILES, OTHER_FILES, module_files, weight_files

_WHOLE_BYTES = 64 * 2**20


def fingerprint(folder: Path, chat_template: Path | None) -> str:
    """A digest of the configs, tokenizer, template and weights. Of large weights it reads a sample of each tensor."""
    weights = [folder / name for name in weight_files(folder)]
    paths = [*(folder / name for name in COMMON_FILES), *filter(None, [chat_template])]
    paths += [folder / name for name in OTHER_FILES + module_files(folder)] + sorted(folder.glob("*.py"))
    if sum(path.stat().st_size for path in weights) <= _WHOLE_BYTES:
        paths += weights
    digest = hashlib.sha256(Checkpoint(folder).fingerprint().encode())
    for path in filter(Path.exists, paths):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]
