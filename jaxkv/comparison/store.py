"""A comparison's output directory: its identity, its default name and its stored measurements."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from jaxkv.comparison.variants import Variant
from jaxkv.config.validation import Table
from jaxkv.errors import JaxkvError
from jaxkv.storage import records
from jaxkv.storage.filesystem import path_exists
from jaxkv.storage.hashing import hash_json
from jaxkv.storage.locks import lock_directory
from jaxkv.training.resuming import list_sibling_directories

IDENTITY_FILE = "comparison.json"


@dataclasses.dataclass(frozen=True)
class Store:
    """The files of one comparison. What another default directory already holds is used in place."""

    directory: Path
    siblings: Sequence[Path] = ()  # the other default directories of this config or model
    matching_siblings: Sequence[Path] = ()  # those that differ only in their variants

    def locate(self, relative_path: str) -> Path:
        return self._find_path(relative_path, self.matching_siblings)

    def locate_run(self, name: str) -> Path:
        return self._find_path(f"runs/{name}", self.siblings)  # the name has a hash of the run's identity

    def read_or_measure[T](
        self, prefix: str, value_type: type[T], variant: Variant, key: object, measure: Callable[[], list[T]]
    ) -> list[T]:
        """The values that are stored for `variant` and `key`. If there are none, `measure` creates them."""
        path = self.locate(f"measured/{prefix}-{hash_json([variant.fingerprint, key])}.json")
        if not path_exists(path):
            records.write_record(path, {"values": msgspec.to_builtins(measure())})
        try:
            return msgspec.convert((records.read_record(path) or {}).get("values"), list[value_type])  # type: ignore[valid-type]
        except msgspec.ValidationError as error:
            raise JaxkvError(f"{path} is damaged ({error}): delete it to measure again") from None

    def _find_path(self, relative_path: str, others: Sequence[Path]) -> Path:
        paths = [directory / relative_path for directory in (self.directory, *others)]
        return next(filter(path_exists, paths), paths[0])


@contextlib.contextmanager
def open_store(directory: Path, identity: Table, is_default: bool) -> Iterator[Store]:
    """Lock `directory` and write `identity`, or raise an error if it holds another comparison."""
    stored, storage = records.read_record(directory / IDENTITY_FILE) or {}, directory
    # Conversion needs calibration data and splits the text differently, so its losses are kept apart.
    is_same_model = "model" in stored and stored["model"] == identity.get("model")
    if is_same_model and ("method" in stored) != ("method" in identity):
        storage = directory / ("with-conversion" if "method" in identity else "without-conversion")
    _check_identity(storage, identity)
    with lock_directory(directory):
        _check_identity(storage, identity)  # the lock's previous holder may have written to it
        if not path_exists(storage / IDENTITY_FILE):
            records.write_record(storage / IDENTITY_FILE, identity)
        siblings = list_sibling_directories(directory) if is_default else []
        yield Store(storage, siblings, [x for x in siblings if _has_identity(x, identity)])


def _check_identity(directory: Path, identity: Table) -> None:
    # Release 0.1.0 also recorded the variants, which may now change.
    stored = records.read_record(directory / IDENTITY_FILE) or {}
    records.check_identity(directory / IDENTITY_FILE, identity | {"variants": stored.get("variants")})


def _has_identity(directory: Path, identity: Table) -> bool:
    try:
        _check_identity(directory, identity)
    except JaxkvError:
        return False
    return True
