"""Refusing a hub model from its small files, before its weights are downloaded."""

import subprocess

from tprank.errors import StartupError
from tprank.launcher import environment
from tprank.weights.hub import fetch_preview

REFUSED = 3
"""The exit status of `tprank.rank.preflight` when the last line of its output is a refusal."""


def require_servable(model: str, revision: str, trust_remote_code: bool) -> None:
    """Raises the error that the ranks would raise about the model's config or tokenizer, if weights are yet to come.

    The check needs torch and transformers, which the supervisor does without, so it has a process of its own. Should
    that fail in another way, the ranks still make every check.
    """
    if (folder := fetch_preview(model, revision, code=trust_remote_code)) is None:
        return
    command = [*environment.python_command("tprank.rank.preflight"), str(folder)]
    command += ["--trust-remote-code"] if trust_remote_code else []
    check = subprocess.run(
        command, env=environment.child_environment(), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True
    )
    if check.returncode == REFUSED:
        raise StartupError(check.stdout.splitlines()[-1])
