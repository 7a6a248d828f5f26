"""The public interface, as a type checker sees it."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxkv
from jaxkv.config.generation import Settings, SettingsKwargs
from jaxkv.config.load_options import LoadOptions, LoadOptionsKwargs
from jaxkv.config.model import ModelConfig
from jaxkv.config.model_kwargs import ModelConfigKwargs

USER_PROGRAM = """\
from typing import assert_type

import jaxkv

lm = jaxkv.load("model", dtype="bfloat16", kv_dtype="int8", mesh={"data": 2})
assert_type(lm.generate("a", temperature=0, draft=lm).text, str)
assert_type(lm.generate([1, 2]), jaxkv.Completion)
assert_type(lm.generate([{"role": "user", "content": "a"}]), jaxkv.Completion)
assert_type(lm.generate(["a", {"prompt": "b", "top_k": 1}], seed=[1, 2]), list[jaxkv.Completion])
assert_type(lm.generate("a", n=2, logprobs=5), list[jaxkv.Completion])
assert_type(lm.score("a", "b").logprob, float)
assert_type(lm.score([1], [2]), jaxkv.Score)
assert_type(lm.score("a", ["b", "c"], chat=True), list[jaxkv.Score])
assert_type(lm.engine().step()[0].text_delta, str)
assert_type(jaxkv.evaluate(lm, "a.txt").loss, float)
lm.generate("a", temprature=0)  # error
lm.generate("a", temperature="0")  # error
lm.stream("a", n=2)  # error
lm.conversation().send("a", top_q=1)  # error
jaxkv.load("model", kv_type="int8")  # error
jaxkv.train("tiny-gqa", "a.txt", out="a", stepz=1)  # error
jaxkv.cache_size("tiny-gqa", contxt=1)  # error
jaxkv.lod("model")  # error
"""


@pytest.mark.parametrize(
    ("settings_class", "kwargs_class"),
    [(Settings, SettingsKwargs), (LoadOptions, LoadOptionsKwargs), (ModelConfig, ModelConfigKwargs)],
)
def test_keyword_types_list_every_field(settings_class, kwargs_class):
    field_names = {field.name for field in dataclasses.fields(settings_class)} - {"unsupported"}
    assert set(kwargs_class.__annotations__) == field_names


@pytest.mark.reference
def test_mypy_types_every_public_name_and_rejects_mistyped_options(tmp_path):
    program = USER_PROGRAM + "".join(f"jaxkv.{name}\n" for name in jaxkv.__all__)
    (tmp_path / "program.py").write_text(program)
    result = subprocess.run(
        [sys.executable, "-m", "mypy", tmp_path / "program.py"],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    expected = {number for number, line in enumerate(program.splitlines(), 1) if line.endswith("# error")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", result.stdout))) == expected, result.stdout
