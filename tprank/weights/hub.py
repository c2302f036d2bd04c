"""From a model's name to a folder on this host. Imports neither MPI nor torch."""

import contextlib
import glob
import logging
from collections.abc import Callable
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from huggingface_hub import errors, get_cached_repo_tree, list_repo_files, snapshot_download

from tprank.errors import StartupError
from tprank.settings import Settings
from tprank.terminal import first_line
from tprank.weights.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    COMMON_FILES,
    OTHER_FILES,
    RARE_FILES,
    TORCH_WEIGHTS,
    VOCABULARY_FILES,
    WEIGHTS,
    foreign_format,
    index_of,
    is_adapter,
    module_files,
    no_weights,
    read_json,
    require_model,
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


class ModelFolders(NamedTuple):
    named: Path  # of `Settings.model`, which is either of the others
    base: Path
    lora: Path | None


def fetch_model(settings: Settings, get: Callable[..., Path] = fetch) -> ModelFolders:
    """The served model, and its LoRA adapter if it has one. `get` stands in for `fetch`."""
    get = partial(get, code=settings.trust_remote_code)
    named = get(settings.model, settings.revision)
    if not holds_adapter(named):
        lora = get(settings.lora, "main") if settings.lora else None
        if lora and not (lora / ADAPTER_CONFIG).exists():
            raise StartupError(f"must be a PEFT adapter, but {settings.lora} has no {ADAPTER_CONFIG}", "lora")
        return ModelFolders(named, named, lora)
    if settings.lora:
        raise StartupError(f"takes one adapter, and {settings.model} is one already", "lora")
    config, cure = read_json(named / ADAPTER_CONFIG), f"name it, and pass --lora {settings.model}"
    if not (base := config.get("base_model_name_or_path")):
        raise StartupError(f"{settings.model} is a PEFT adapter that doesn't say its base model: {cure}")
    try:
        return ModelFolders(named, get(str(base), str(config.get("revision") or "main")), named)
    except StartupError as error:
        raise StartupError(
            f"{settings.model} is an adapter, of a base model that can't be had ({error}): {cure}"
        ) from None


def holds_adapter(folder: Path) -> bool:
    return is_adapter([path.name for path in folder.glob("*")])


def fetch_preview(model: str, revision: str = "main", *, code: bool = False) -> Path | None:
    """A folder with all but the weights of `model`, if `fetch` has weights to download; otherwise None."""
    if Path(model).expanduser().is_dir():
        return None
    folder = fetch(model, revision, weights=False, code=code)
    if holds_adapter(folder):
        return None
    usual = {WEIGHTS, TORCH_WEIGHTS, index_of(TORCH_WEIGHTS)}
    names = weight_files(folder) or usual.intersection(_listing(model, folder, cached_only=False))
    return None if all((folder / name).exists() for name in names) else folder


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
        return _download(model, revision, [*map(glob.escape, names), *wildcards], cached_only=cached_only)

    # The small files come first: the index names the weights, so other copies of them in the repository stay there.
    folder = download(revision, COMMON_FILES + OTHER_FILES, *(["*.py"] if code else []))
    listing = _listing(model, folder, cached_only=cached_only)
    if is_adapter(listing):
        return download(folder.name, [ADAPTER_CONFIG, *[name for name in ADAPTER_WEIGHTS if name in listing][:1]])
    require_model(model, folder, listing)
    _complete(model, folder, listing, RARE_FILES + (VOCABULARY_FILES if code else []))
    if not weights:
        return folder
    for name in (WEIGHTS, TORCH_WEIGHTS):  # a whole file goes before an index, as it does in a folder
        with contextlib.suppress(errors.LocalEntryNotFoundError) if cached_only else contextlib.nullcontext():
            download(folder.name, [name, index_of(name)])
        if names := weight_files(folder):
            break
    else:
        raise no_weights(model, listing)
    download(folder.name, names + module_files(folder))
    if missing := [name for name in names if not (folder / name).exists()]:
        raise StartupError(f"{model} has no {missing[0]}, which its index lists")
    return folder


def _download(model: str, revision: str, patterns: list[str], *, cached_only: bool = False) -> Path:
    return Path(snapshot_download(model, revision=revision, allow_patterns=patterns, local_files_only=cached_only))


def _complete(model: str, folder: Path, listing: list[str], patterns: list[str]) -> None:
    """Adds the files that match `patterns`. A cache from an older tprank lacks them, and must still serve offline."""
    wanted = [name for name in listing if any(fnmatch(name, pattern) for pattern in patterns)]
    if missing := [name for name in wanted if not (folder / name).exists()]:
        try:
            _download(model, folder.name, list(map(glob.escape, missing)))
        except errors.LocalEntryNotFoundError:
            log.warning(
                "the hub is out of reach, and the cache of %s lacks %s, which may change its answers: run "
                "`tprank download %s` on a host with a network",
                *(model, ", ".join(missing), model),
            )


def _is_whole(model: str, folder: Path) -> bool:
    """The hub's client checks a snapshot against the commit's list of files, if cached. transformers keeps none."""
    try:
        get_cached_repo_tree(model, revision=folder.name)
    except errors.CachedRepoTreeNotFoundError:
        return False
    return True


def _listing(model: str, folder: Path, *, cached_only: bool) -> list[str]:
    """The names of a snapshot's files, downloaded or not. Where neither cache nor hub tells, those that are there."""
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        return [file.path for file in get_cached_repo_tree(model, revision=folder.name)]
    if not cached_only:
        with contextlib.suppress(Exception):  # the hub's client lets its HTTP library's errors through
            return list_repo_files(model, revision=folder.name)
    return [path.name for path in folder.glob("*")]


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
