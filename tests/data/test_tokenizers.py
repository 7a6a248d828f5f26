import tomllib

import numpy as np
import pytest
import tomli_w

from jaxkv import JaxkvError
from jaxkv.data.tokenizers import ByteTokenizer, CharTokenizer, HuggingFaceTokenizer, load_tokenizer
from jaxkv.engine.prompts import encode_prompt
from tests.checkpoints.fakes import write_tokenizer
from tests.helpers import create_bigram_lm

TEXT = 'é日🙂 "a\\\r\n\0'
CHARACTERS = "".join(sorted(TEXT))


@pytest.fixture(scope="module")
def word_tokenizer(tmp_path_factory):
    return HuggingFaceTokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def save_and_load(tokenizer, directory):
    return load_tokenizer(directory, tomllib.loads(tomli_w.dumps(tokenizer.save(directory))))


@pytest.mark.parametrize("boundary", [False, True])
@pytest.mark.parametrize(
    "create_tokenizer", [ByteTokenizer, lambda **options: CharTokenizer(CHARACTERS, **options)]
)
def test_symbol_tokenizers_round_trip_text_and_serialization(create_tokenizer, boundary, tmp_path):
    tokenizer = create_tokenizer(boundary=boundary)
    ids = tokenizer.encode(TEXT)
    assert tokenizer.decode(ids) == TEXT
    assert max(ids) < tokenizer.vocab_size
    assert ids == [tokenizer.start_id] * boundary + tokenizer.encode(TEXT, special=False)
    assert save_and_load(tokenizer, tmp_path) == tokenizer


def test_bos_occurs_once_in_plain_and_chat_prompts(word_tokenizer):
    assert encode_prompt("hello world", word_tokenizer, 10).tolist() == [0, 5, 6]
    assert encode_prompt("hello", word_tokenizer, 10, chat=True).tolist() == [0, 3, 5, 4]
    assert encode_prompt("", word_tokenizer, 10).tolist() == [0]


def test_decode_skips_special_and_out_of_vocabulary_ids(word_tokenizer):
    assert word_tokenizer.decode([0, 5, 9, 6, 1]) == "hello world"


def test_special_token_can_be_a_stop_string(word_tokenizer):
    logits = np.zeros((10, 10))
    logits[[5, 6, 1], [6, 1, 5]] = 100
    stop = word_tokenizer.pretrained.convert_ids_to_tokens(1)
    out = create_bigram_lm(logits, word_tokenizer).generate(
        "hello", stop=stop, ignore_eos=True, max_new_tokens=9
    )
    assert (out.tokens, out.finish_reason) == ([6, 1], "stop")
    assert word_tokenizer.bos_id == 0


def test_chat_template_error_is_reported(word_tokenizer):
    with pytest.raises(JaxkvError, match="no system role"):
        word_tokenizer.encode_chat([{"role": "system", "content": "hello"}])


def test_saved_tokenizer_keeps_its_chat_template(word_tokenizer, tmp_path):
    assert save_and_load(word_tokenizer, tmp_path).encode_chat([{"role": "user", "content": "world"}]) == [
        0,
        3,
        6,
        4,
    ]


def test_missing_or_damaged_vocabulary_raises(tmp_path):
    file = write_tokenizer(tmp_path) / "tokenizer.json"
    file.write_text(file.read_text()[:100])
    with pytest.raises(JaxkvError, match="cannot read the tokenizer"):
        HuggingFaceTokenizer(tmp_path)
    file.unlink()
    with pytest.raises(JaxkvError, match=r"tokenizer\.json is missing"):
        HuggingFaceTokenizer(tmp_path)


@pytest.mark.parametrize(
    ("table", "message"),
    [({"kind": "chars"}, "did you mean 'char'"), ({"kind": "char"}, "characters"), ("char", "a table")],
)
def test_invalid_tokenizer_table_is_rejected(table, message, tmp_path):
    with pytest.raises(JaxkvError, match=message):
        load_tokenizer(tmp_path, table)
