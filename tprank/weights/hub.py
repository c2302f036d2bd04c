"""From a model's name to a folder on this host. Imports neither MPI nor torch."""

import contextlib
import glob
import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from huggingface_hub import errors, get_cached_repo_tree, list_repo_files, snapshot_download

from tprank.errors import StartupError
from tprank.terminal import first_line
from tprank.weights.files import (
    COMMON_FILES,
    CONFIG,
    OTHER_FILES,
    TORCH_WEIGHTS,
    WEIGHTS,
    foreign_format,
    index_of,
    module_files,
    no_weights,
    require_config,
    weight_files,
)

if TYPE_CHECKING:
    from tprank.parallel.group import Group

log = logging.getLogger(__name__)


def fetch(model: str, revision: str = "main", *, weights: bool = True, code: bool = False) -> Path:
    """The folder that holds `model`, downloaded if need be. A revision that is cached whole is used as it is.

    `code` also brings the repository's Python files; nothing here runs them.
    """
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.is_file() and (error := foreign_format(model, [path.name])):
        raise error
    if path.exists() or model.startswith(("/", ".", "~")):
        raise StartupError(f"{model} is not a folder: give a model's folder or its hub id, such as owner/name")
    try:
        with contextlib.suppress(errors.LocalEntryNotFoundError, StartupError):
            folder = _snapshot(model, revision, weights, code, cached_only=True)
            if _is_whole(model, folder):
                return folder
            revision = folder.name
        folder = _snapshot(model, revision, weights, code, cached_only=False)
        if not _is_whole(model, folder):
            log.warning(
                "the hub is out of reach, and another program cached %s, perhaps without files that change its answers "
                "(pooling, generation settings): run `tprank download %s` on a host with a network",
                *(model, model),
            )
        return folder
    except StartupError:
        raise
    except Exception as fault:  # the hub's client lets its HTTP library's errors through
        raise StartupError(_explain(fault, model, revision)) from fault


def fetch_together(group: "Group", model: str, revision: str = "main", *, code: bool = False) -> Path:
    """`fetch` for a whole job. All ranks get the same commit, or raise the same error.

    Rank 0 goes first, so hosts that share its file system find the model there. Then one rank of each host fetches.
    """

    def in_turn(my_turn: bool, action: Callable[[], Path]) -> list[str]:
        folder, fault = "", ""
        try:
            folder = str(action()) if my_turn else ""
        except StartupError as error:
            fault = error.message if group.rank == 0 else f"on {group.host}: {error.message}"
        folders, faults = zip(*group.exchange([folder, fault]), strict=True)
        if any(faults):
            raise StartupError(next(filter(None, faults)))
        return list(folders)

    hosts = group.exchange(group.host)
    leader = hosts.index(group.host)
    first = Path(in_turn(group.rank == 0, lambda: fetch(model, revision, code=code))[0])
    commit = first.name  # a snapshot's folder is its commit
    return Path(in_turn(group.rank == leader, lambda: fetch(model, commit, code=code))[leader])


def _snapshot(model: str, revision: str, weights: bool, code: bool, *, cached_only: bool) -> Path:
    def download(revision: str, names: list[str], *wildcards: str) -> Path:
        patterns = [*map(glob.escape, names), *wildcards]
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=cached_only))

    # The small files come first: the index names the weights, so other copies of them in the repository stay there.
    folder = download(revision, COMMON_FILES + OTHER_FILES, *(["*.py"] if code else []))
    if not (folder / CONFIG).exists():
        require_config(model, folder, [] if cached_only else _listing(model, revision))
    if not weights:
        return folder
    for name in (WEIGHTS, TORCH_WEIGHTS):
        if not weight_files(folder):
            with contextlib.suppress(errors.LocalEntryNotFoundError) if cached_only else contextlib.nullcontext():
                download(folder.name, [name, index_of(name)])
    if not (names := weight_files(folder)):
        raise no_weights(model, [] if cached_only else _listing(model, revision))
    download(folder.name, names + module_files(folder))
    if missing := [name for name in names if not (folder / name).exists()]:
        raise StartupError(f"{model} has no {missing[0]}, which its index lists")
    return folder


def _is_whole(model: str, folder: Path) -> bool:
    """The hub's client checks a snapshot against the commit's list of files, if cached. transformers keeps none."""
    try:
        get_cached_repo_tree(model, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _listing(model: str, revision: str) -> list[str]:
    """Only to word an error."""
    try:
        return list_repo_files(model, revision=revision)
    except Exception:
        return []


def _explain(error: Exception, model: str, revision: str) -> str:
    match error:
        case errors.GatedRepoError():
            return f"{model} is gated: accept its terms on its hub page, then set HF_TOKEN or run `hf auth login`"
        case errors.RevisionNotFoundError():
            return f"{model} has no revision {revision!r}: give a branch, a tag or a commit"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{model} is neither a folder nor a model on the hub: check the name, or set HF_TOKEN if it is private"
            )
        case errors.LocalEntryNotFoundError() | errors.OfflineModeIsEnabled():
            return (
                f"{model} is not in the cache, and the hub is out of reach or doesn't offer it: check the name, or "
                f"run `tprank download {model}` on a host with a network and share its HF_HOME"
            )
    return f"can't download {model}: {type(error).__name__}: {first_line(error)}"
