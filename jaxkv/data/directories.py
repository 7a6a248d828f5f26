"""Selects the data files of a directory: one format and one split, without documentation or metadata."""

import collections
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, NamedTuple

from jaxkv.config.sources import MODEL_CONFIG_FILE, Source, create_missing_path_error, expand_path
from jaxkv.data.formats import FORMATS, get_format, get_format_suffix
from jaxkv.errors import JaxkvError
from jaxkv.storage.records import RUN_FILE

type Split = Literal["train", "validation", "test"]

# The Hub's keywords, in a file's or a directory's name.
_SPLIT_PATTERN = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<validation>validation|valid|val|dev)"
    r"|(?P<test>test|testing|eval|evaluation))(?![a-z])",
    re.IGNORECASE,
)
_SUBSTITUTE_SPLITS: dict[Split | None, Split] = {"validation": "test", "test": "validation"}
_METADATA_PATTERN = re.compile(
    r"(readme|licen[cs]e)([._-].*)?|(copying|notice|citation|requirements)\.(txt|md|rst)|metadata\..*"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|croissant)\.json|cache-\w+\.arrow",
    re.IGNORECASE,
)
# A subdirectory with one of these files is a jaxkv run or model, and is not read as data.
_OUTPUT_MARKERS = (RUN_FILE, MODEL_CONFIG_FILE)
_MAIN_FORMAT_SHARE = 0.9  # of the bytes; the files in other formats are then notes or statistics


class FileSelection(NamedTuple):
    files: list[Path]
    skipped: list[Path]


def select_files(paths: Iterable[Source], split: Split | None) -> FileSelection:
    """The files among `paths`, and the data files of the directories. None selects every split."""
    selection = FileSelection([], [])
    for path in map(expand_path, paths):
        if not path.exists():
            raise create_missing_path_error(path)
        files, skipped = _search_directory(path, split) if path.is_dir() else ([path], [])
        selection.files.extend(files)
        selection.skipped.extend(skipped)
    return selection


def find_split(name: str) -> str | None:
    """The split that the last keyword in `name` stands for."""
    return next((match.lastgroup for match in reversed(list(_SPLIT_PATTERN.finditer(name)))), None)


def choose_split(available: Collection[str | None], split: Split, subject: object) -> str | None:
    """The only split, or else `split`. The validation and test splits substitute for each other."""
    if len(available) == 1:
        return next(iter(available))
    for name in (split, _SUBSTITUTE_SPLITS.get(split, split)):
        if name in available:
            return name
    names = ", ".join(sorted(map(str, available)))
    raise JaxkvError(f"{subject} has no {split} split, only {names}: pass the one to read")


def describe_paths(paths: list[Path], max_count: int = 5) -> str:
    names = ", ".join(map(str, paths[:max_count]))
    return names + (f" and {len(paths) - max_count:,} more" if len(paths) > max_count else "")


def _search_directory(directory: Path, split: Split | None) -> FileSelection:
    visible_files = [
        file
        for file in sorted(directory.rglob("*"))
        if not file.is_dir() and not any(part.startswith(".") for part in file.relative_to(directory).parts)
    ]
    output_directories = {file.parent for file in visible_files if file.name in _OUTPUT_MARKERS} - {directory}
    files = [
        file
        for file in visible_files
        if get_format_suffix(file) in FORMATS
        and not _METADATA_PATTERN.fullmatch(file.name)
        and output_directories.isdisjoint(file.parents)
    ]
    if not files:
        others = f", only {describe_paths(visible_files)}" if visible_files else ""
        raise JaxkvError(f"the directory {directory} contains no data file ({', '.join(FORMATS)}){others}")
    if split is not None:
        files = _select_split(directory, files, split)
    return FileSelection(files, sorted(set(visible_files).difference(files)))


def _select_split(directory: Path, files: list[Path], split: Split) -> list[Path]:
    splits = {file: find_split(file.relative_to(directory).as_posix()) for file in files}
    if 2 * sum(map(bool, splits.values())) < len(files):  # as training.md among other documents
        splits |= {file: None for file in files if get_format(file) == "text"}
    if not all(splits.values()):
        splits = {file: splits[file] for file in _select_format(directory, files)}
    available = set(splits.values())
    if None in available and len(available) > 1:
        named, unnamed = (next(x for x in splits if bool(splits[x]) == value) for value in (True, False))
        raise JaxkvError(
            f"{named} is named as a {splits[named]} split, and {unnamed} as none: pass the files to read"
        )
    chosen = choose_split(available, split, directory)
    files = [file for file in splits if splits[file] == chosen]
    subsets = {file.parent for file in files if not find_split(str(file.parent.relative_to(directory)))}
    if len(available) > 1 and len(subsets) > 1:
        raise JaxkvError(f"{directory} has several subsets: pass one of {describe_paths(sorted(subsets))}")
    return _select_format(directory, files)


def _select_format(directory: Path, files: list[Path]) -> list[Path]:
    """Files in two formats are often copies of the same data, so reading both would repeat it."""
    groups = collections.defaultdict(list)
    for file in files:
        groups[get_format(file).replace("JSON Lines", "text")].append(file)  # these two may be combined
    sizes = {name: sum(file.stat().st_size for file in group) for name, group in groups.items()}
    main_format = max(sizes, key=sizes.__getitem__)
    if sizes[main_format] < _MAIN_FORMAT_SHARE * sum(sizes.values()):
        examples = describe_paths([group[0] for group in groups.values()])
        raise JaxkvError(f"{directory} has data in several formats ({examples}): pass the files to read")
    return groups[main_format]
