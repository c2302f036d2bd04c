"""One commit of a hub repository, in the local cache."""

import contextlib
import glob
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Self

from huggingface_hub import errors, get_cached_repo_tree, snapshot_download, try_to_load_from_cache

from tprank.errors import StartupError
from tprank.weights.files import ADAPTER_CONFIG, CONFIG, names_in


@dataclass(frozen=True)
class Snapshot:
    """A commit's folder, and the names of its files, downloaded or not.

    The hub's client keeps that list. transformers may not, and then, offline, `names` are only those that are there.
    """

    model: str
    folder: Path  # its name is the commit
    names: list[str]
    is_listed: bool

    @classmethod
    def open(cls, model: str, revision: str) -> Self:
        """The cached commit of this revision, or else the hub's. The hub is asked only for a list that isn't cached."""
        with contextlib.suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError):
            folder = Path(snapshot_download(model, revision=revision, allow_patterns=[], local_files_only=True))
            revision = folder.name
            return cls(model, folder, _listing(model, folder), is_listed=True)
        folder = Path(snapshot_download(model, revision=revision, allow_patterns=[CONFIG, ADAPTER_CONFIG]))
        try:
            return cls(model, folder, _listing(model, folder), is_listed=True)
        except errors.CachedRepoTreeNotFoundError:
            return cls(model, folder, names_in(folder), is_listed=False)

    def fetch(self, names: list[str]) -> None:
        """Downloads those of the files that the commit has and the cache lacks."""
        missing = [name for name in names if name in self.names and not (self.folder / name).exists()]
        if not missing:
            return
        try:
            snapshot_download(self.model, revision=self.folder.name, allow_patterns=list(map(glob.escape, missing)))
        except errors.LocalEntryNotFoundError:
            raise StartupError(f"the cache of {self.model} lacks {missing[0]}, {self._cure}") from None

    def fetch_matching(self, patterns: list[str]) -> None:
        self.fetch([name for name in self.names if any(fnmatch(name, pattern) for pattern in patterns)])

    def require_known(self, name: str) -> None:
        """Refuses a cache that neither has this file nor records that the commit is without it."""
        if not self.is_listed and try_to_load_from_cache(self.model, name, revision=self.folder.name) is None:
            raise StartupError(
                f"another program cached {self.model}, perhaps without its {name}, which would change its answers, "
                f"{self._cure}. If the model has no such file, serve the folder {self.folder}"
            )

    @property
    def _cure(self) -> str:
        return (
            f"and the hub is out of reach: run `tprank download {self.model}` on a host with a network and share its "
            "HF_HOME"
        )


def _listing(model: str, folder: Path) -> list[str]:
    return [file.path for file in get_cached_repo_tree(model, revision=folder.name)]
