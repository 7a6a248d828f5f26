import os
import subprocess
import sys

import pytest

from jaxkv.errors import JaxkvError
from jaxkv.storage.eviction import lease_cache_entry, trim_cache

TOKENS = [f"tokens/{digit * 24}/train.tokens" for digit in "012"]
PROGRAMS = [f"compiled/jit_step-{digit * 64}-cache" for digit in "01"]


@pytest.fixture
def trim(tmp_path, monkeypatch):
    """Creates 1 MB files in order of last use, trims the cache, and returns the names that remain."""
    monkeypatch.setenv("JAXKV_CACHE", str(tmp_path))

    def trim(names, limit):
        for index, name in enumerate(names):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(bytes(10**6))
            for path in (tmp_path / name, (tmp_path / name).parent):
                os.utime(path, (index, index))
        monkeypatch.setenv("JAXKV_CACHE_LIMIT", limit)
        trim_cache()
        return [name for name in names if (tmp_path / name).exists()]

    return trim


def test_least_recently_used_entries_are_evicted_down_to_the_limit(trim):
    names = [PROGRAMS[0], TOKENS[2], PROGRAMS[1], TOKENS[0], TOKENS[1]]
    assert trim(names, "5MB") == names
    assert trim(names, "3MB") == names[2:]


def test_models_foreign_files_and_the_newest_tokens_are_never_evicted(trim):
    kept = ["models/a/weights", "distilling/a/weights", "notes", "tokens/mine/a", "compiled/mine", TOKENS[1]]
    assert trim([TOKENS[0], *kept, PROGRAMS[0]], "1KB") == kept


def test_leased_entry_is_kept_only_while_its_process_runs(trim, tmp_path):
    lease_cache_entry((tmp_path / TOKENS[0]).parent)
    script = (
        "import os, pathlib, sys; from jaxkv.storage.eviction import lease_cache_entry; "
        "lease_cache_entry(pathlib.Path(sys.argv[1]).parent); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / TOKENS[1]], check=True)
    assert len(os.listdir(tmp_path / "leases")) == 2
    assert trim(TOKENS, "1KB") == [TOKENS[0], TOKENS[2]]
    assert len(os.listdir(tmp_path / "leases")) == 1


def test_killed_tokenization_is_deleted(trim):
    assert trim(["tokens/.writing-abc/train.tokens"], "1GB") == []


def test_invalid_limit_is_rejected(trim):
    with pytest.raises(JaxkvError, match="JAXKV_CACHE_LIMIT must be a size"):
        trim([], "large")
