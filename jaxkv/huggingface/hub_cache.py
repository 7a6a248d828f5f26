"""Decides whether a snapshot in the Hugging Face cache has the files that a caller needs.

Other programs fill the same cache and download only what they read, so a file that is missing from a snapshot
may still exist in the repository.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

# Without these, a model would silently load with other settings. Each group lists alternatives.
_ESSENTIAL_FILES = (
    ("config.json",),
    ("generation_config.json",),
    ("tokenizer_config.json",),
    ("tokenizer.json", "tokenizer.model", "vocab.json"),
    ("model.safetensors.index.json", "model.safetensors"),
)
# If it is unknown whether these exist, they are worth a request, but a model loads offline without them.
_OPTIONAL_FILES = ("chat_template.jinja", "hf_quant_config.json")


@dataclasses.dataclass(frozen=True)
class CachedSnapshot:
    repo_id: str
    directory: Path
    repository_files: frozenset[str] | None  # None if the cache has no listing of this commit

    @property
    def commit(self) -> str:
        return self.directory.name

    def is_complete(self, patterns: Sequence[str]) -> bool:
        """Whether a download of `patterns` can be skipped."""
        names = filter_repo_objects(self.repository_files or _OPTIONAL_FILES, allow_patterns=list(patterns))
        return all(self._is_cached(name) or self._is_absent(name) for name in names) and (
            self.repository_files is not None or not self.list_missing_essential_files(patterns)
        )

    def list_missing_essential_files(self, patterns: Sequence[str]) -> list[str]:
        """The essential files among `patterns` that are not cached, and that the repository may have.

        Weights are essential, and so is every config or template that the repository is known to have.
        """
        names = [name for name in patterns if name.endswith(".safetensors")]
        names += [name for name in self.repository_files or () if name.endswith((".json", ".jinja"))]
        groups: dict[str, tuple[str, ...]] = {name: (name,) for name in sorted(names) if name != "vocab.json"}
        groups |= {group[0]: group for group in _ESSENTIAL_FILES}
        return [
            name
            for name in filter_repo_objects(groups, allow_patterns=list(patterns))
            if not any(map(self._is_cached, groups[name]))
            and not all(
                map(self._is_absent, filter_repo_objects(groups[name], allow_patterns=list(patterns)))
            )
        ]

    def _is_cached(self, name: str) -> bool:
        return (self.directory / name).is_file()

    def _is_absent(self, name: str) -> bool:
        """Whether the repository is known not to have this file."""
        if self.repository_files is not None:
            return name not in self.repository_files
        result = huggingface_hub.try_to_load_from_cache(self.repo_id, name, revision=self.commit)
        return result is huggingface_hub._CACHED_NO_EXIST  # exported and documented, despite its name


def find_cached_snapshot(repo_id: str, revision: str | None) -> CachedSnapshot | None:
    """The snapshot that `revision` named when it was last downloaded. No request is made."""
    try:
        directory = Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=[], local_files_only=True
            )
        )
    except errors.LocalEntryNotFoundError:
        return None
    repository_files = None
    with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
        listing = huggingface_hub.get_cached_repo_tree(repo_id, revision=directory.name)
        repository_files = frozenset(file.path for file in listing)
    return CachedSnapshot(repo_id, directory, repository_files)
