"""Turns `OWNER/NAME` into the files of one split of a data set on the Hugging Face hub.

`datasets` says which configs and splits there are, and which files each has. Our own readers then read those, so a row
is named by its file and line, a stream can seek, and only the splits in use are downloaded.
"""

import dataclasses
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Self

from etils import epath

from trainer.data.readers.columnar import class_names
from trainer.data.readers.formats import kind_by_extension
from trainer.data.readers.hub_files import IMAGE_FILE, HubAddress, explaining
from trainer.errors import DataError, suggest
from trainer.system import console, files, runtime

if TYPE_CHECKING:
    import datasets

# Otherwise `datasets` sends each name, even a private one, to a fixed address that is neither the hub nor its mirror.
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

VALIDATION = ("validation", "valid", "val", "dev")
"""What a validation split may be called."""
UNSEEN = "(validation, or the only split)"
"""In place of a split's name, for data that is evaluated on or predicted for."""

_NAME = re.compile(
    r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?(:(?P<config>[^:/]*)(:(?P<split>[^:/]*))?)?", re.ASCII
)
_IN_TYPED_COLUMNS = ("parquet", "arrow")
_IN_TEXT = ("json", "csv", "text", "conll")
_LOCATING_KEYS = {"config_name", "data_files", "data_dir", "default", "description", "version"}


@dataclasses.dataclass(frozen=True)
class HubName:
    """The parts of `OWNER/NAME[@REVISION][:CONFIG[:SPLIT]]`."""

    repo: str
    revision: str | None = None
    config: str | None = None
    split: str | None = None

    @classmethod
    def parse(cls, path: object) -> Self | None:
        """Returns None for a local path, and for a likely typo in one, which must not fetch a stranger's data."""
        match = _NAME.fullmatch(os.fspath(path)) if isinstance(path, str | os.PathLike) else None
        if match is None or os.path.lexists(match[0]):
            return None
        is_bare = match[0] == match["repo"]
        is_file = kind_by_extension(match[0]) or IMAGE_FILE.search(match[0])
        if is_bare and (is_file or os.path.isdir(os.path.dirname(match[0]))):
            return None
        return cls(match["repo"], match["revision"], match["config"] or None, match["split"] or None)

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"{self.repo}{revision}:{self.config or ''}:{self.split or ''}".rstrip(":")


@dataclasses.dataclass(frozen=True)
class HubSplit:
    """The split that a name was found to mean.

    Attributes:
        asked: The name as it was given.
        name: The name with its commit, config and split.
        others: The config's other splits.
    """

    asked: HubName
    name: HubName
    others: Sequence[str]

    @property
    def validation(self) -> HubName | None:
        """The split that is meant for choosing among models trained on this one, such as `dev_sft` for `train_sft`."""
        split = _validation_for(str(self.name.split), self.others)
        return dataclasses.replace(self.name, split=split) if split else None

    def is_named_by(self, name: HubName) -> bool:
        """Whether a name with a commit and a config means this split, as `validation` may mean `dev`."""
        split = _validation_for("train", [*self.others, str(self.name.split)]) if name.split == "validation" else None
        return dataclasses.replace(name, split=split or name.split) == self.name

    @property
    def note(self) -> str:
        name, others = self.name, f" (it also has {', '.join(self.others)})" if self.others else ""
        return (
            f"from the hub: {name.repo} at {str(name.revision)[:8]}, config {name.config}, split {name.split}{others}"
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class HubConfig:
    """One config of a data set at one commit.

    Attributes:
        name: Its name.
        splits: The files of each split, by their paths in the repository.
        images: The images that rows of JSON or CSV may name.
        class_names: The names that the card gives to the classes of each column.
        needs_converting: Whether only `datasets` can read the files as the card means them, as for folders of images.
    """

    name: str
    splits: Mapping[str, Sequence[str]]
    images: Sequence[str]
    class_names: Mapping[str, Sequence[str]]
    needs_converting: bool


def hub_names(path: object) -> list[HubName]:
    """The hub's data sets in a pipeline's `path`, which may be a list, or a mixture of lists."""
    if isinstance(path, list | tuple):
        return [name for each in path for name in hub_names(each)]
    return [name] if (name := HubName.parse(path)) else []


def absolute_unless_hub_name(path: epath.PathLike) -> epath.Path:
    """Returns a path to data that means the same after a change of directory."""
    return epath.Path(path) if HubName.parse(path) else files.absolute(path)


def with_unseen_split(path: str) -> str:
    """Has a hub name without a split mean the one to evaluate on, even where a pipeline would train on it."""
    name = HubName.parse(path)
    return str(dataclasses.replace(name, split=name.split or UNSEEN)) if name else path


def fetch_split(
    asked: HubName, config: str | None, split: str | None
) -> tuple[HubSplit, list[epath.Path], Mapping[str, Sequence[str]]]:
    """Returns the split, its local files and its class names. `config` and `split` count where the name has none."""
    name = dataclasses.replace(asked, revision=commit_of(asked))
    found = config_of(dataclasses.replace(name, config=asked.config or config))
    chosen = _choose_split(asked, asked.split or split, list(found.splits))
    name = dataclasses.replace(name, config=found.name, split=chosen)
    if found.needs_converting:
        paths = _converted(name)
    else:
        folder = _address_of(name).download([*found.splits[chosen], *found.images], cached=False)
        paths = [folder / file for file in found.splits[chosen]]
    return HubSplit(asked, name, [other for other in found.splits if other != chosen]), paths, found.class_names


def commit_of(name: HubName) -> str:
    """The commit that a name stands for now or, if the hub can't be reached, when it last could."""
    import huggingface_hub

    with explaining(name.repo, name.revision):
        return huggingface_hub.HfApi().resolve_revision(name.repo, repo_type="dataset", revision=name.revision).resolved


def config_of(name: HubName) -> HubConfig:
    """Describes the config of a name that has a commit. The answer is kept, so later launches need no network."""
    memo = _cache_of(name) / "config.json"
    if not memo.exists():
        with explaining(name.repo, name.revision):
            found = _describe(name)
        # The default config's validation split is asked for by the config's name.
        for each in {name, dataclasses.replace(name, config=found.name)}:
            files.write_atomically(_cache_of(each) / memo.name, json.dumps(dataclasses.asdict(found)).encode())
    return HubConfig(**json.loads(files.read(memo)))


def _cache_of(name: HubName) -> epath.Path:
    return epath.Path(runtime.cache_folder()) / "hub" / files.digest(name.repo, name.revision, name.config)


def _describe(name: HubName) -> HubConfig:
    import huggingface_hub

    info = huggingface_hub.HfApi().dataset_info(name.repo, revision=name.revision)
    in_repo = [file.rfilename for file in info.siblings or ()]
    if f"{name.repo.partition('/')[2]}.py" in in_repo:
        raise DataError(
            f"{name.repo} is made by a script, which is never run. If the hub has converted it, give "
            f"{name.repo}@refs/convert/parquet. Otherwise name its files, as hf://datasets/{name.repo}/PATH."
        )
    builder = _builder(name)
    root = f"hf://datasets/{name.repo}@{name.revision}/"
    splits = {str(split): [url.removeprefix(root) for url in urls] for split, urls in builder.config.data_files.items()}
    classes = class_names(builder.info.features.to_dict()) if builder.info.features else {}
    listed = (info.card_data and info.card_data.get("configs")) or ()
    if not listed and builder.name in (*_IN_TYPED_COLUMNS, *_IN_TEXT):
        for paths in splits.values():
            _address_of(name).refuse_folders_like_configs(paths)
    keys = {key for entry in listed if str(entry["config_name"]) == builder.config.name for key in entry}
    # In a file of text, a class may be written as its name or as its number.
    is_plain = builder.name in _IN_TYPED_COLUMNS or (builder.name in _IN_TEXT and not classes)
    return HubConfig(
        name=builder.config.name,
        splits=splits,
        images=[file for file in in_repo if IMAGE_FILE.search(file)] if builder.name in ("json", "csv") else [],
        class_names=classes,
        needs_converting=not is_plain or not keys <= _LOCATING_KEYS,
    )


def _address_of(name: HubName) -> HubAddress:
    return HubAddress(repo=name.repo, revision=name.revision, path="")


def _builder(name: HubName) -> "datasets.DatasetBuilder":
    import datasets

    address, cache = f"hf://datasets/{name.repo}", str(_cache_of(name))
    try:
        return datasets.load_dataset_builder(address, name.config, revision=name.revision, cache_dir=cache)
    except datasets.exceptions.DatasetNotFoundError as error:
        raise DataError(f"{error} Run `hf auth login` with an account that has access.") from None
    except ValueError:
        configs = datasets.get_dataset_config_names(address, revision=name.revision, cache_dir=cache)
        if name.config is None and len(configs) > 1:
            raise DataError(
                f"{name.repo} has several configs and no default. {suggest('', configs)} "
                f"Set config={configs[0]}, or give {name.repo}:{configs[0]}"
            ) from None
        if name.config is not None and name.config not in configs:
            raise DataError(
                f"{name.repo} has no config {name.config!r}. {suggest(name.config, configs)} "
                f"A split is named as in {name.repo}::SPLIT or {name.repo}:CONFIG:SPLIT."
            ) from None
        raise


def _converted(name: HubName) -> list[epath.Path]:
    """Has `datasets` write all splits of a config as Parquet, with any images inside. Returns the files of one."""
    folder = _cache_of(name) / "parquet"
    if not folder.exists():  # It appears only once it is whole.
        console.say(f"Converting {name.repo} to Parquet, for this launch and later ones.")
        with explaining(name.repo, name.revision):
            _builder(name).download_and_prepare(str(folder), file_format="parquet")
    of_the_split = re.compile(rf".*-{re.escape(str(name.split))}(-\d+-of-\d+)?\.parquet")
    return [folder / file for file in files.names_in(folder) if of_the_split.fullmatch(file)]


def _choose_split(name: HubName, wanted: str | None, splits: Sequence[str]) -> str:
    """A test split is never chosen for training, and for evaluation only if it is all that the data set has."""
    if wanted == UNSEEN and len(splits) == 1:
        return splits[0]
    if wanted in (UNSEEN, "validation"):
        wanted = _validation_for("train", splits) or "validation"
    wanted = wanted or "train"
    if wanted not in splits:
        example = dataclasses.replace(name, split="SPLIT")
        raise DataError(
            f"{name.repo} has no split {wanted!r}. It has {', '.join(splits)}. Set split, or give {example}"
        )
    return wanted


def _validation_for(split: str, splits: Sequence[str]) -> str | None:
    candidates = [split.replace("train", word) for word in VALIDATION] + list(VALIDATION)
    return next((each for each in candidates if each in splits), None) if "train" in split else None
