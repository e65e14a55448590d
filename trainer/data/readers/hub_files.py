"""Fetches `hf://datasets/owner/name[@revision]/path` through huggingface_hub and its cache."""

import dataclasses
import glob
import posixpath
import re
import urllib.parse
from collections.abc import Sequence
from typing import Any

from etils import epath

from trainer.errors import DataError

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)
_CACHED = re.compile(r".*/datasets--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}/(.+)")


@dataclasses.dataclass(frozen=True)
class HubConfig:
    """One of the subsets that a data set's card lists, with the globs of each of its splits."""

    name: str
    is_default: bool
    splits: dict[str, list[str]]

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "HubConfig":
        splits: dict[str, list[str]] = {}
        for item in _listed(entry.get("data_files") or "**"):
            split, globs = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
            for pattern in _listed(globs):
                path = posixpath.join(entry.get("data_dir") or "", pattern)
                splits.setdefault(split, []).append(posixpath.normpath(path))
        return cls(str(entry["config_name"]), bool(entry.get("default")) or entry["config_name"] == "default", splits)

    @property
    def globs(self) -> list[str]:
        return [pattern for globs in self.splits.values() for pattern in globs]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@dataclasses.dataclass(frozen=True, kw_only=True)
class HubAddress:
    repo: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, address: str) -> "HubAddress":
        if not (match := _ADDRESS.fullmatch(address)):
            raise DataError(f"{address} should look like hf://datasets/OWNER/NAME[@REVISION]/PATH.")
        revision = match["revision"] and urllib.parse.unquote(match["revision"])
        return cls(repo=match["repo"], revision=revision, path=(match["path"] or "").strip("/"))

    def list_files(self) -> tuple[list[str], bool]:
        """Returns the data set's files, and whether the list came from the cache because the hub is unreachable."""
        import huggingface_hub

        api = huggingface_hub.HfApi()
        try:
            return api.list_repo_files(self.repo, repo_type="dataset", revision=self.revision), False
        except huggingface_hub.errors.RevisionNotFoundError:
            raise DataError(f"The data set {self.repo} has no revision {self.revision!r}.") from None
        except (huggingface_hub.errors.RepositoryNotFoundError, huggingface_hub.errors.HFValidationError):
            raise DataError(f"There is no data set {self.repo}, or it needs access (`hf auth login`).") from None
        except Exception as error:  # Connection errors have no common base across the client's versions.
            return self._list_cache(error), True

    def download(self, names: Sequence[str], *, cached: bool) -> epath.Path:
        """Downloads these files of the data set, and returns the local folder that holds all of them."""
        import huggingface_hub

        try:
            folder = huggingface_hub.snapshot_download(
                self.repo,
                repo_type="dataset",
                revision=self.revision,
                allow_patterns=[glob.escape(name) for name in names],
                local_files_only=cached,
            )
        except Exception as error:
            raise DataError(f"Files of the data set {self.repo} can't be downloaded: {error}") from error
        return epath.Path(folder)

    def configs(self, *, cached: bool) -> list[HubConfig]:
        """Reads the configs from the data set's card."""
        import huggingface_hub

        card = self.download(["README.md"], cached=cached) / "README.md"
        try:
            return [HubConfig.of(entry) for entry in (huggingface_hub.metadata_load(card) or {}).get("configs") or ()]
        except Exception as error:  # Anyone may have written it.
            raise DataError(f"The card of {self.repo} can't be read ({error!r}). Name a file or a glob.") from None

    def _list_cache(self, cause: Exception) -> list[str]:
        import huggingface_hub

        try:
            files = huggingface_hub.get_cached_repo_tree(self.repo, repo_type="dataset", revision=self.revision)
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            raise DataError(f"The data set {self.repo} isn't cached, and the hub can't be reached: {cause}") from None
        return [file.path for file in files]


def display_name(file: epath.Path) -> str:
    """Returns a file's path as the user wrote it, instead of its place in the hub's cache."""
    match = _CACHED.fullmatch(file.as_posix())
    return "hf://datasets/{}/{}/{}".format(*match.groups()) if match else str(file)
