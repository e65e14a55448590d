"""Fetches `hf://datasets/owner/name[@revision]/path` through huggingface_hub and its cache."""

import contextlib
import dataclasses
import glob
import os
import re
import sys
import urllib.parse
from collections.abc import Iterator, Sequence

from etils import epath

from trainer.errors import DataError, UserError, suggest

IMAGE_FILE = re.compile(r"\.(jpe?g|png|gif|bmp|webp|tiff?)$", re.IGNORECASE)

_ADDRESS = re.compile(
    r"hf://datasets/(?P<repo>[^/@]+/[^/@]+)(@(?P<revision>refs/(convert|pr)/[^/]+|[^/]+))?(/(?P<path>.*))?"
)
_CACHED = re.compile(r".*/datasets--([^/]+?)--([^/]+)/snapshots/[0-9a-f]{40}/(.+)")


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
        from huggingface_hub import errors

        with explaining(self.repo, self.revision):
            try:
                return huggingface_hub.list_repo_files(self.repo, repo_type="dataset", revision=self.revision), False
            except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
                raise
            except Exception as error:  # Connection errors have no common base across the client's versions.
                return self._list_cache(error), True

    def download(self, names: Sequence[str], *, cached: bool) -> epath.Path:
        """Downloads these files of the data set, and returns the local folder that holds all of them."""
        import huggingface_hub

        bars = contextlib.nullcontext() if sys.stderr.isatty() else huggingface_hub.utils.disable_progress_bars()
        with explaining(self.repo, self.revision), bars:
            folder = huggingface_hub.snapshot_download(
                self.repo,
                repo_type="dataset",
                revision=self.revision,
                allow_patterns=[glob.escape(name) for name in names],
                local_files_only=cached,
            )
        return epath.Path(folder)

    def lists_configs(self, *, cached: bool) -> bool:
        """Whether the data set's card divides it into configs."""
        import huggingface_hub

        card = self.download(["README.md"], cached=cached) / "README.md"
        with explaining(self.repo, self.revision):
            return "configs" in (huggingface_hub.metadata_load(card) or {})

    def refuse_folders_like_configs(self, data_files: Sequence[str]) -> None:
        """Raises if folders have files of the same name. They may be versions of the same rows."""
        in_folders = [name.split("/", 1) for name in data_files if "/" in name]
        if len({rest for _, rest in in_folders}) < len(in_folders):
            revision = f"@{self.revision}" if self.revision else ""
            raise DataError(
                f"{self.repo} has folders that may be configs. {suggest('', sorted({top for top, _ in in_folders}))} "
                f"Name the files of one, as in hf://datasets/{self.repo}{revision}/{data_files[0]}"
            )

    def _list_cache(self, cause: Exception) -> list[str]:
        import huggingface_hub

        try:
            files = huggingface_hub.get_cached_repo_tree(self.repo, repo_type="dataset", revision=self.revision)
        except huggingface_hub.errors.CachedRepoTreeNotFoundError:
            raise DataError(f"The data set {self.repo} isn't cached, and the hub can't be reached: {cause}") from None
        return [file.path for file in files]


@contextlib.contextmanager
def explaining(repo: str, revision: str | None) -> Iterator[None]:
    """Turns whatever the hub's libraries raise about a data set into a `DataError`."""
    from huggingface_hub import errors

    try:
        yield
    except (UserError, MemoryError):
        raise
    except errors.RevisionNotFoundError:
        raise DataError(f"The data set {repo} has no revision {revision!r}.") from None
    except errors.GatedRepoError:
        raise DataError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/datasets/{repo}, then run `hf auth login`."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise DataError(
            f"There is no data set {repo} that the hub will give you, and no such path in {os.getcwd()}. "
            "Check the spelling; for a private data set, run `hf auth login`."
        ) from None
    except errors.RevisionResolutionError as error:
        raise DataError(
            f"There is no path {repo} in {os.getcwd()}. A data set of that name isn't cached, and the hub can't be "
            f"reached: {error.__cause__}"
        ) from None
    except Exception as error:  # The network and the card, which anyone may have written, fail in many ways.
        raise DataError(f"The data set {repo} can't be downloaded or read: {error.__cause__ or error}") from error


def display_name(file: epath.Path) -> str:
    """Returns a file's path as the user wrote it, instead of its place in the hub's cache."""
    match = _CACHED.fullmatch(file.as_posix())
    return "hf://datasets/{}/{}/{}".format(*match.groups()) if match else str(file)
