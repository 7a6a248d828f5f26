"""Decides what a model argument names: a config, a jaxkv directory, a Hugging Face directory or a Hub id."""

import os
import re
from pathlib import Path
from typing import Literal, NamedTuple

from jaxkv.errors import JaxkvError, suggest_name

Source = str | os.PathLike[str]

MODEL_CONFIG_FILE = "jaxkv.toml"
ADAPTER_CONFIG_FILE = "adapter_config.json"
# transformers' short names, which are also the names of presets.
HUB_ALIASES = {"gpt2": "openai-community/gpt2"}
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_REVISION = re.compile(r"\w[\w.+=-]*(/\w[\w.+=-]*)*")
# A wheel has the presets inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


class ResolvedSource(NamedTuple):
    # "config" is a preset or a TOML file, and "file" any other file, such as a config.json.
    kind: Literal["config", "jaxkv", "huggingface", "file", "hub"]
    path: Path  # the file or the directory; for "hub", the id and any "@revision"

    @property
    def has_weights(self) -> bool:
        return self.kind not in ("config", "file")

    @property
    def toml_path(self) -> Path | None:
        return {"config": self.path, "jaxkv": self.path / MODEL_CONFIG_FILE}.get(self.kind)


def resolve_source(source: Source, prefer_weights: bool = False) -> ResolvedSource:
    """Classify `source`, or reject a local path that does not exist.

    Args:
        prefer_weights: Take a name in `HUB_ALIASES` for the Hub's model, not for the preset.
    """
    path = expand_path(source)
    if (path / MODEL_CONFIG_FILE).is_file():
        return ResolvedSource("jaxkv", path)
    if path.is_file():
        return ResolvedSource("config" if path.suffix.lower() == ".toml" else "file", path)
    if (path / "config.json").is_file():
        return ResolvedSource("huggingface", path)
    if prefer_weights and source in HUB_ALIASES:
        return ResolvedSource("hub", Path(HUB_ALIASES[str(source)]))
    preset = list_presets().get(path.name.removesuffix(".toml"))
    if preset and path.parent in (Path(), Path("configs")):
        return ResolvedSource("config", preset)
    if path.is_dir():
        raise create_not_a_model_error(source, path)
    has_config_suffix = path.suffix.lower() in (".toml", ".json")
    if _HUB_ID.fullmatch(os.fspath(source).partition("@")[0]) and not has_config_suffix:
        repo_id, revision = split_revision(os.fspath(source))
        return ResolvedSource(
            "hub", Path(f"{HUB_ALIASES.get(repo_id, repo_id)}@{revision}") if revision else path
        )
    presets = tuple(list_presets())
    preset_hint = f"; the presets are {', '.join(presets)}" if path.suffix == ".toml" else ""
    hint = suggest_path(source, presets) or preset_hint
    raise JaxkvError(f"no such model or config: {source} does not exist{hint}")


def split_revision(source: str) -> tuple[str, str | None]:
    """The id and the revision of a Hub source, which is `ID` or `ID@REVISION`."""
    repo_id, separator, revision = source.partition("@")
    if separator and not _REVISION.fullmatch(revision):
        raise JaxkvError(
            f"the revision of {repo_id} must be a branch, a tag or a commit hash, not {revision!r}"
        )
    return repo_id, revision or None


def add_revision(source: Source, revision: str | None) -> Source:
    """`source` in the form `ID@REVISION`, if there is a `revision`."""
    if revision is None:
        return source
    if resolve_source(source, prefer_weights=True).kind != "hub" or "@" in os.fspath(source):
        raise JaxkvError(f"revision applies only to a Hub id that has no revision yet, not to {source}")
    return f"{source}@{revision}"


def create_not_a_model_error(source: Source, directory: Path) -> JaxkvError:
    if (directory / ADAPTER_CONFIG_FILE).is_file():
        return JaxkvError(
            f"{source} is a PEFT adapter, such as LoRA (it has {ADAPTER_CONFIG_FILE}): merge it into its "
            "base model with PEFT's merge_and_unload(), and save the result in a new directory"
        )
    return JaxkvError(f"{source} is not a model: it has neither {MODEL_CONFIG_FILE} nor config.json")


def expand_path(source: Source) -> Path:
    """Expand `~`. `Path.expanduser` would raise for a typo such as ~models."""
    return Path(os.path.expanduser(source))


def list_presets() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_PRESETS.glob("*.toml"))}


def create_missing_path_error(source: Source) -> JaxkvError:
    return JaxkvError(f"no such file or directory: {source}{suggest_path(source)}")


def suggest_path(source: Source, other_names: tuple[str, ...] = ()) -> str:
    """A clause that offers the closest existing path or one of `other_names`, or "" if none is close."""
    path = expand_path(source)
    missing = next((part for part in reversed((path, *path.parents)) if not part.exists()), path)
    siblings = [x.name for x in missing.parent.glob("*") if x != path] if missing.parent.is_dir() else []
    suggestion = suggest_name(missing.name, [*siblings, *(other_names if missing == path else ())])
    if suggestion and missing.parent != Path():
        suggestion = f"{suggestion.removesuffix('?')} in {missing.parent}?"
    return f"; {suggestion}" if suggestion else ""
