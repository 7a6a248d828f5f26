"""Runs the Python examples of README.md and docs/. The examples of a page share one namespace."""

import ast
import functools
import json
import re
import shutil
import string
import textwrap
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors import safe_open
from safetensors.flax import save_file

import jaxkv
from jaxkv.config.conversion import ConversionConfig
from jaxkv.config.generation import Settings
from jaxkv.config.training import TrainConfig

ROOT = Path(__file__).parents[1]
EXAMPLE_PATTERN = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# An example that matches requires several hosts or an accelerator. It is only checked for syntax.
SKIP_PATTERN = re.compile(r"jax\.distributed|attention=\"(?!auto|xla)")
# A page that matches downloads a model or trains one.
SLOW_PATTERN = re.compile(r"jaxkv\.(load|train|convert|compare|evaluate|evaluate_recall|export|bench)\(")
# Compile time is proportional to the layer count, so the examples load a copy of this model's first layer.
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Upper bounds on the fields that determine an example's run time. They also replace None.
FIELD_LIMITS = {
    Settings: {"max_new_tokens": 4},
    TrainConfig: {"steps": 2, "batch": 2, "context": 16, "val_tokens": 64},
    ConversionConfig: {"steps": 1, "batch": 1, "context": 32, "max_tokens": 64},
}
TEXT = string.printable * 50  # so that a character tokenizer can encode any example's prompt


def read_examples(page):
    """The page's examples, each padded with newlines so that a traceback has the page's line numbers."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(1)) + textwrap.dedent(match[1])
        for match in EXAMPLE_PATTERN.finditer(text)
    ]


def list_pages():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        if examples := read_examples(page):
            is_slow = any(SLOW_PATTERN.search(example) for example in examples)
            yield pytest.param(page, id=page.name, marks=[pytest.mark.notebook] if is_slow else [])


def limit_fields(monkeypatch, settings_class, limits):
    """Clamp the fields after the original validation, so that an invalid example still fails."""
    validate = settings_class.__post_init__

    def validate_and_clamp(settings):
        validate(settings)
        for name, limit in limits.items():
            value = getattr(settings, name)
            object.__setattr__(settings, name, limit if value is None else min(value, limit))

    monkeypatch.setattr(settings_class, "__post_init__", validate_and_clamp)


@pytest.fixture(scope="module")
def truncated_model(tmp_path_factory):
    """`HUB_MODEL`'s tokenizer, config and weights, without the layers after the first."""
    source = Path(
        snapshot_download(HUB_MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*")
    )
    directory = tmp_path_factory.mktemp("model")
    for path in source.glob("*.json"):
        shutil.copyfile(path, directory / path.name)
    hf_config = json.loads((source / "config.json").read_text(encoding="utf-8")) | {"num_hidden_layers": 1}
    (directory / "config.json").write_text(json.dumps(hf_config), encoding="utf-8")
    with safe_open(source / "model.safetensors", "flax") as file:
        names = [name for name in list(file.keys()) if not re.search(r"layers\.[1-9]", name)]
        save_file({name: file.get_tensor(name) for name in names}, directory / "model.safetensors")
    return directory


@pytest.fixture
def example_environment(tmp_path, monkeypatch):
    """A working directory with the files that the examples read, and small step and token counts."""
    monkeypatch.chdir(tmp_path)
    Path("my.txt").write_text(TEXT, encoding="utf-8")
    for settings_class, limits in FIELD_LIMITS.items():
        limit_fields(monkeypatch, settings_class, limits)
    small_defaults = {
        "compare": {"speed_contexts": [16], "speed_batch": 2},
        "bench": {"batch": [1], "context": [16], "steps": 2},
        "evaluate": {"max_tokens": 64},
    }
    for name, defaults in small_defaults.items():
        monkeypatch.setitem(vars(jaxkv), name, functools.partial(getattr(jaxkv, name), **defaults))


@pytest.mark.parametrize("page", list(list_pages()))
def test_examples_run_in_order(page, example_environment, request):
    examples = read_examples(page)
    if any(HUB_MODEL in example and SLOW_PATTERN.search(example) for example in examples):
        # A local directory takes precedence over the Hub id of the same name.
        Path(HUB_MODEL).parent.mkdir()
        Path(HUB_MODEL).symlink_to(request.getfixturevalue("truncated_model"))
    namespace = {"__name__": "__main__"}
    for example in examples:
        tree = ast.parse(example, page)
        if not SKIP_PATTERN.search(ast.unparse(tree).replace("'", '"')):  # without comments
            exec(compile(tree, page, "exec"), namespace)
