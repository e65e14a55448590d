"""Uploads an export to a model repository on the Hugging Face hub, in one commit."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from etils import epath

from trainer.errors import ConfigError, TrainingError, UserError
from trainer.export import folders

if TYPE_CHECKING:
    from huggingface_hub import ModelInfo

_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_PART_OF_A_MODEL = re.compile(r"(^|/)(adapter_)?config\.json$|\.(safetensors|bin|pt|h5|msgpack|onnx)$")


@dataclasses.dataclass(frozen=True)
class Repository:
    """Where an export is pushed to. Making one checks the name and that there is a token, without any request."""

    name: str
    public: bool = False

    def __post_init__(self) -> None:
        import huggingface_hub

        if not _NAME.fullmatch(self.name):
            raise ConfigError(f"--push needs OWNER/NAME, not {self.name!r}.")
        if huggingface_hub.get_token() is None:
            raise ConfigError("--push needs a token that may write. Run `hf auth login`, or set HF_TOKEN.")

    def prepare(self) -> None:
        """Creates the repository if it is new, and raises now whatever would later stop `push`."""
        import huggingface_hub

        api = huggingface_hub.HfApi()
        with self._explaining():
            api.create_repo(self.name, private=not self.public, exist_ok=True)
            api.auth_check(self.name, write=True)
            self._earlier_export(self._checked_info())

    def push(self, folder: epath.Path, message: str) -> str:
        """Puts the export in `folder` in the place of any earlier one, and returns the repository's address."""
        import huggingface_hub

        api = huggingface_hub.HfApi()
        names = [*folders.listed_in(folder), folders.LISTING]
        with self._explaining():
            info = self._checked_info()  # A large export takes long, and the repository may have changed meanwhile.
            stale = sorted(self._earlier_export(info) - set(names))
            operations: list[huggingface_hub.CommitOperation] = [
                *(huggingface_hub.CommitOperationDelete(name) for name in stale),
                *(huggingface_hub.CommitOperationAdd(name, str(folder / name)) for name in names),
            ]
            commit = api.create_commit(self.name, operations, commit_message=message, parent_commit=info.sha)
        return str(commit.repo_url)

    def _checked_info(self) -> "ModelInfo":
        """Who may see a repository is never changed here: making one public would also publish its history."""
        import huggingface_hub

        info = huggingface_hub.HfApi().model_info(self.name)
        if not info.private and not self.public:
            raise ConfigError(f"{self.name} exists and is public. Add --public to publish there, or give a new name.")
        if info.private and self.public:
            raise ConfigError(f"{self.name} exists and is private. Leave out --public, or make it public on the hub.")
        return info

    def _earlier_export(self, info: "ModelInfo") -> set[str]:
        """The files that an earlier push left in the repository. Raises if it holds some other model."""
        import huggingface_hub

        present = {file.rfilename for file in info.siblings or ()}
        if folders.LISTING in present:
            listing = huggingface_hub.HfApi().hf_hub_download(self.name, folders.LISTING, revision=info.sha)
            return present & set(json.loads(epath.Path(listing).read_bytes()))
        if theirs := sorted(filter(_PART_OF_A_MODEL.search, present)):
            raise ConfigError(
                f"{self.name} holds a model that is not one of these exports ({theirs[0]}), and their files would mix. "
                "Give a new name."
            )
        return set()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except UserError:
            raise
        except errors.HFValidationError as error:
            raise ConfigError(f"--push: {error}") from None
        except Exception as error:  # The client lets its HTTP library's own exceptions through.
            if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403):
                raise ConfigError(
                    f"the hub won't let your token write to {self.name}: {error.server_message or error}\n"
                    "Check the owner's name, and run `hf auth login` with a token that may write."
                ) from None
            raise TrainingError(f"could not push to {self.name}: {error}\nRun the command again to retry.") from error
