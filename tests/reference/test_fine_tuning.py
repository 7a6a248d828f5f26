"""The masked loss on a chat file, against transformers with the labels of a `{% generation %}` template."""

import json

import pytest

import jaxkv
from tests.data.chat_fixtures import SYMBOLS, create_record, create_tokenizer
from tests.reference.test_families import LLAMA, create_model_pair

pytestmark = pytest.mark.reference

TAGGED_TEMPLATE = (
    "<s>{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<end>{% endgeneration %}"
    "{% else %}{{ m.content }}<end>{% endif %} {% endfor %}"
)
RECORDS = [
    create_record("Hi", "Hello."),
    create_record("2+2?", "4", "Sure?", "Yes"),
    create_record("a", "", "b"),
]


def test_masked_loss_matches_transformers(tmp_path):
    directory, path = tmp_path / "model", tmp_path / "chat.jsonl"
    tokenizer = create_tokenizer(directory).pretrained
    model, lm = create_model_pair(directory, "llama", LLAMA | {"vocab_size": len(SYMBOLS)})
    path.write_text("\n".join(map(json.dumps, RECORDS)))
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer.apply_chat_template(
        [record["messages"] for record in RECORDS],
        chat_template=TAGGED_TEMPLATE,
        return_assistant_tokens_mask=True,
        return_dict=True,
        return_tensors="pt",
        padding=True,
    )
    labels = batch["input_ids"].masked_fill(batch["assistant_masks"] == 0, -100)
    expected = pytest.approx(model(batch["input_ids"], labels=labels).loss.item(), abs=1e-4)
    result = jaxkv.train(
        lm, path, tmp_path / "run", val_data=path, epochs=1, batch=3, accumulate=2, learning_rate=1e-12
    )
    (metrics,) = result.metrics()
    assert metrics["tokens"] == (labels != -100).sum()
    assert metrics["loss"] == expected and result.val_loss == expected
    assert jaxkv.evaluate(lm, path).loss == expected
