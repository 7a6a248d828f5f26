import numpy as np
import pytest
from tokenizers import normalizers

from jaxkv.config.training import TrainConfig
from jaxkv.data import reader
from jaxkv.data.corpus import read_corpus
from jaxkv.data.tokenization import SEPARATOR, BatchTokenizer
from jaxkv.data.tokenizers import CharTokenizer
from tests.data.chat_fixtures import create_tokenizer


def encode_data(tokenizer, data):
    batches = BatchTokenizer(tokenizer, tokenizer.vocab_size).encode_masked(
        reader.DataReader().read_batches(data)
    )
    return np.concatenate([batch.ids for batch in batches]).tolist()


@pytest.mark.parametrize("space", [" ", "", "<end>"])
def test_chunks_give_the_ids_of_the_whole_text(tmp_path, text, monkeypatch, space):
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    merges = [("t", "h"), ("th", "e"), ("▁", "the"), ("k", "e"), ("ke", "y"), ("e", "▁"), ("a", "c")]
    tokenizer = create_tokenizer(tmp_path / "tokenizer", merges=merges, normalizer=normalizer)
    (path := tmp_path / "data.txt").write_text(text := text.replace(" ", space))
    monkeypatch.setattr(reader, "_CHUNK_SIZE", 37)
    monkeypatch.setattr(reader, "_BATCH_SIZE", 500)
    assert encode_data(tokenizer, path) == tokenizer.encode(text, special=False)


def test_bos_and_eos_in_the_data_are_not_duplicated(tmp_path):
    tokenizer = create_tokenizer(tmp_path / "tokenizer")
    documents = ["<s>a</s>", "</s>", "b</s>\n", "<s>c</s>d"]
    assert encode_data(tokenizer, documents) == [7, SEPARATOR, 8, SEPARATOR, 9, 1, 10]
    (path := tmp_path / "data.txt").write_text("<s>ab")
    assert encode_data(tokenizer, path) == [7, 8]


def test_damaged_token_cache_is_rebuilt(text_file, tmp_path):
    def read_contents():
        corpus = read_corpus(text_file, None, TrainConfig(lines=True), CharTokenizer(""), 256)
        return (
            corpus.tokenizer,
            corpus.fingerprint,
            corpus.train.tokens.tolist(),
            corpus.train.offsets.tolist(),
        )

    expected = read_contents()
    paths = [path for path in tmp_path.glob("cache/tokens/*/*") if path.stat().st_size]
    assert len(paths) == 4
    for path in paths:
        original = path.read_bytes()
        flipped = bytearray(original)
        flipped[len(original) // 2] ^= 1
        for damaged in (flipped, original[: len(original) // 2], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert read_contents() == expected and path.read_bytes() == original
