"""Downloads files from the Hugging Face Hub, and imports transformers."""

import contextlib
import importlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxkv.config.sources import list_presets, split_revision, suggest_path
from jaxkv.errors import JaxkvError


def download_files(source: str, patterns: Sequence[str]) -> Path:
    """The local snapshot directory with the repository's files that match `patterns`.

    A revision stays at the commit at which it was cached, and no request is made if the files are there.

    Args:
        source: A Hub id, optionally followed by "@" and a branch, a tag or a commit hash.
    """
    # Lazy imports: local models and presets do not need them.
    import huggingface_hub

    from jaxkv.huggingface.hub_cache import find_cached_snapshot

    repo_id, revision = split_revision(source)
    snapshot = None
    try:
        snapshot = find_cached_snapshot(repo_id, revision)
        if snapshot and snapshot.is_complete(patterns):
            return snapshot.directory
        with _set_default_timeout():
            if snapshot:
                revision = snapshot.commit
                # If the Hub is unreachable, this raises, and `snapshot_download` returns a partial snapshot.
                huggingface_hub.model_info(repo_id, revision=revision)
            directory = Path(
                huggingface_hub.snapshot_download(repo_id, revision=revision, allow_patterns=list(patterns))
            )
        snapshot = find_cached_snapshot(repo_id, directory.name)
        if snapshot and snapshot.list_missing_essential_files(patterns):
            raise ConnectionError("the repository's files could not be listed")
        return directory
    except Exception as error:  # HTTP errors propagate, and the HTTP library depends on the version
        message = _describe_download_error(error, repo_id, revision)
    if snapshot is None:
        raise JaxkvError(message)
    if missing_files := snapshot.list_missing_essential_files(patterns):
        raise JaxkvError(f"{message}; {missing_files[0]} is not in the cached copy, {snapshot.directory}")
    return snapshot.directory


@contextlib.contextmanager
def _set_default_timeout() -> Iterator[None]:
    """Apply HF_HUB_ETAG_TIMEOUT to the client's API requests, which have no timeout of their own."""
    from huggingface_hub import constants, get_session

    def set_timeout(request: Any) -> None:  # of httpx or httpx2, depending on the version
        request.extensions["timeout"] = {
            phase: constants.HF_HUB_ETAG_TIMEOUT if seconds is None else seconds
            for phase, seconds in request.extensions["timeout"].items()
        }

    hooks = get_session().event_hooks["request"]
    hooks.append(set_timeout)
    try:
        yield
    finally:
        hooks.remove(set_timeout)


def _describe_download_error(error: Exception, repo_id: str, revision: str | None) -> str:
    from huggingface_hub import errors

    hint = suggest_path(repo_id, tuple(list_presets()))
    match error:
        case errors.GatedRepoError():
            return f"{repo_id} is gated: accept its license on huggingface.co, then run `hf auth login`"
        case errors.RevisionNotFoundError():
            return f"{repo_id} has no revision {revision!r} on the Hub"
        case errors.HFValidationError():
            return f"no such model: {repo_id} is neither a local path nor a Hub id{hint}"
        case errors.RepositoryNotFoundError():
            return (
                f"no such model: {repo_id} is neither a local path nor on the Hub "
                f"(for a private model, run `hf auth login`){hint}"
            )
    reason = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
    reason = reason.removesuffix(".").removesuffix(": None")
    return f"{repo_id} is not a local path, and could not be downloaded from the Hub: {reason}{hint}"


def import_transformers() -> ModuleType:
    """Import transformers on demand, since it is slow, and suppress its warning about missing PyTorch."""
    logger = logging.getLogger("transformers")
    disabled, logger.disabled = logger.disabled, True
    try:
        return importlib.import_module("transformers")
    finally:
        logger.disabled = disabled
