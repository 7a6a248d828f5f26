import pytest

import jaxkv
from jaxkv.config.generation import Settings
from jaxkv.errors import JaxkvError
from jaxkv.training.job import prepare_job
from tests.data.chat_fixtures import SYMBOLS, create_record, create_tokenizer
from tests.helpers import create_tiny_config, create_tiny_lm

RECORDS = [create_record("a", "yes"), create_record("b", "no")] * 10


@pytest.fixture
def create_lm(tmp_path):
    def create_lm(**changes):
        config = create_tiny_config(
            **{"num_layers": 1, "vocab_size": len(SYMBOLS), "max_context": 16} | changes
        )
        return create_tiny_lm(config, create_tokenizer(tmp_path / "tokenizer"), Settings(eos_ids=(5,)))

    return create_lm


@pytest.mark.slow
def test_fine_tuned_model_stops_at_the_end_of_its_turn(create_lm, tmp_path):
    result = jaxkv.train(create_lm(), RECORDS, tmp_path / "run", epochs=20, batch=6, learning_rate=0.02)
    assert (result.steps, result.epochs) == (60, 20)
    completion = result.load().generate("a", chat=True, temperature=0, max_new_tokens=8)
    assert (completion.text, completion.finish_reason) == ("yes", "stop")


def test_separator_joins_eos_ids_without_changing_the_identity(create_lm, tmp_path):
    lm, documents = create_lm(), ["some text"] * 9
    job = prepare_job(lm, documents)
    assert job.defaults.eos_ids == (5, 1)
    assert job.identity["generation"] == prepare_job(lm, ["some text" * 9]).identity["generation"]
    (config := tmp_path / "config.toml").write_text("[generation]\neos_ids = []")
    assert prepare_job(config, documents, model=lm).defaults.eos_ids == ()


@pytest.mark.parametrize(
    ("length", "max_context", "expected"), [(300, 999, 384), (300, 99, 99), (3000, 9999, 2048)]
)
def test_default_context_fits_the_longest_record(create_lm, length, max_context, expected):
    job = prepare_job(create_lm(max_context=max_context), [*RECORDS, create_record("a", "b" * length)])
    assert job.train.context == job.corpus.train.context == expected


def test_epochs_replace_the_steps_of_a_config(config_file):
    records = [{"input_ids": [1, 2, 3]}] * 100
    job = prepare_job(config_file, iter(records), epochs=2)
    assert job.train.steps == 23  # 2 epochs of 90 records, in batches of 8
    assert job.identity == prepare_job(config_file, records, steps=23).identity
    with pytest.raises(JaxkvError, match="steps and epochs"):
        prepare_job(config_file, records, epochs=2, steps=5)


def test_teacher_may_pad_its_vocabulary_differently(create_lm):
    student, teacher = create_lm(vocab_size=128), create_lm(vocab_size=112)
    assert prepare_job(student, RECORDS, teacher=teacher).config.vocab_size == 128
    assert prepare_job(teacher, RECORDS, teacher=student).config.vocab_size == 112
    with pytest.raises(JaxkvError, match="token id 120 is out of range"):
        prepare_job(student, [{"input_ids": [1, 120]}] * 9, teacher=teacher)
