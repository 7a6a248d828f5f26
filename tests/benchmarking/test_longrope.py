"""Commands whose own `context` selects LongRoPE's long factors."""

from jaxkv.benchmarking import api
from jaxkv.comparison import speed
from jaxkv.comparison.variants import Variant
from jaxkv.config.layer_spec import RopeConfig
from jaxkv.data.tokenizers import ByteTokenizer
from jaxkv.training.job import prepare_job
from tests.helpers import create_tiny_config, create_tiny_lm

FACTORS = {"short_factors": [1] * 4, "long_factors": [2] * 4}
CONFIG = create_tiny_config(
    vocab_size=256, rope=RopeConfig(scaling="longrope", factor=8, original_context=16, **FACTORS)
)


def test_bench_and_compare_time_contexts_above_the_original(monkeypatch):
    monkeypatch.setattr(api, "_measure_cases", lambda lm, cases, steps: [lm.max_length])
    assert min(api.run_cases(create_tiny_lm(CONFIG), [1], [40], 4)) > 44
    monkeypatch.setattr(speed, "measure_decode_speeds", lambda lm, *arguments: [lm.max_length] * 2)
    assert speed.measure_speeds(Variant({}, CONFIG, {}, None), [40], 1, False)[0].tokens_per_second >= 40


def test_a_teacher_takes_the_training_context():
    teacher = create_tiny_lm(CONFIG, ByteTokenizer())
    job = prepare_job(create_tiny_config(), ["key value " * 200], teacher=teacher, context=32)
    assert (teacher.config.max_context, job.teacher.config.max_context) == (16, 128)
