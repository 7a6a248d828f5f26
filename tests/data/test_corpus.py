import itertools
import json
import tracemalloc

import numpy as np
import pytest
from tokenizers import ByteLevelBPETokenizer

from jaxkv.data import corpus, reader
from jaxkv.errors import JaxkvError
from jaxkv.training.job import prepare_job

NAMES = ["".join(letters) + "a" * (i % 4) for i, letters in enumerate(itertools.product("bcdé", repeat=3))]


@pytest.fixture
def read_corpus(config_file, tmp_path):
    """Returns the corpus of `data`. Bytes are first written to a file."""

    def read_corpus(data, name="data.txt", **options):
        if isinstance(data, bytes):
            (tmp_path / name).write_bytes(data)
            data = tmp_path / name
        return prepare_job(config_file, data, **options).corpus

    return read_corpus


def decode_sequences(corpus, dataset):
    """Each sequence's text, with | for a separator."""
    tokens, counts = dataset.get_sequences(dataset.get_evenly_spaced_indices(10**6))
    decoded = [
        [corpus.tokenizer.decode([token]) or "|" for token in sequence] for sequence in tokens.tolist()
    ]
    return ["".join(sequence[: count + 1]) for sequence, count in zip(decoded, counts, strict=True)]


def decode_text(corpus, dataset):
    first, *rest = decode_sequences(corpus, dataset)
    return first + "".join(sequence[1:] for sequence in rest)


@pytest.mark.parametrize("tokenizer", ["char", "byte"])
def test_last_tenth_is_held_out(read_corpus, text, tokenizer):
    actual, end = read_corpus(text.encode(), tokenizer=tokenizer), int(0.9 * len(text))
    assert (decode_text(actual, actual.train), decode_text(actual, actual.val)) == (text[:end], text[end:])
    assert actual.tokenizer.start_id is None


def test_bos_starts_every_sequence(read_corpus, text, monkeypatch):
    without_bos, _ = read_corpus(text.encode(), tokenizer="byte").train.get_shuffled(0, 9, seed=0)
    monkeypatch.setattr("jaxkv.data.tokenizers.ByteTokenizer.bos_id", 7)
    with_bos, _ = read_corpus(text.encode(), tokenizer="byte").train.get_shuffled(0, 9, seed=0)
    assert (with_bos[:, 0] == 7).all() and (with_bos[:, 1:] == without_bos[:, 1:]).all()


def test_run_directory_inside_data_directory_is_skipped(text_file, tmp_path):
    (run := tmp_path / "runs" / "first").mkdir(parents=True)
    for name in ("run.json", "metrics.jsonl"):
        (run / name).write_text("{}")
    (run / "samples").mkdir()
    (run / "samples" / "sample.txt").write_text("generated")
    (tmp_path / "jaxkv.toml").touch()  # it marks only a subdirectory as an output
    assert reader.list_data_files(tmp_path) == [text_file]


def test_tokens_do_not_depend_on_line_endings_or_chunk_size(read_corpus, text, monkeypatch):
    expected = read_corpus(text.encode())
    monkeypatch.setattr(reader, "_CHUNK_SIZE", 7)
    monkeypatch.setattr(reader, "_BATCH_SIZE", 20)
    crlf_text = text.replace("\n", "\r\n")
    for data_source in (
        text.encode("utf-8-sig"),
        crlf_text.encode(),
        crlf_text.encode("utf-8-sig"),
        [crlf_text],
    ):
        actual = read_corpus(data_source)
        assert (actual.fingerprint, actual.tokenizer) == (expected.fingerprint, expected.tokenizer)


def test_lines_are_documents_with_a_shuffled_split(read_corpus):
    actual = read_corpus("\n".join(NAMES).encode(), lines=True)
    train, val = decode_sequences(actual, actual.train), decode_sequences(actual, actual.val)
    assert sorted(train + val) == sorted(f"|{name}|" for name in NAMES)
    assert len(val) == 7 and sorted(val) != sorted(f"|{name}|" for name in NAMES[-7:])
    padded_text = "\r\n" + " \r\n\r\n".join(NAMES) + "\r\n\r\n"
    for data_source in (padded_text.encode("utf-8-sig"), NAMES, [padded_text]):
        assert read_corpus(data_source, lines=True).fingerprint == actual.fingerprint


def test_long_line_is_split_into_sequences(read_corpus):
    actual = read_corpus(["abcdefghij", "k"], lines=True, context=4, val_data=["a"])
    assert decode_sequences(actual, actual.train) == ["|abcd", "defgh", "hij|", "|k|"]


def test_json_lines_records_and_texts_give_the_same_documents(read_corpus):
    documents = ["first one\nof two lines", "", "the second", "a third, and the last"]
    records = [{"id": 1, "body": text} for text in documents]
    data_source = "\n\n".join(map(json.dumps, records)).encode()
    for data in (data_source, records, iter(documents)):
        actual = read_corpus(data, "data.jsonl", text_field="body", val_data=["an unseen Z"])
        assert decode_text(actual, actual.train) == "|".join(filter(None, documents))
        assert decode_text(actual, actual.val) == "an unseen Z"


def test_directory_is_read_in_sorted_order(read_corpus, tmp_path):
    files = {"b/2.md": "second " * 3, "a.txt": "first " * 3, ".git/x.txt": "hidden", "photo.png": "not text"}
    for name, text in files.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_text(text)
    actual = read_corpus(tmp_path / "docs", val_data=["first"])
    assert decode_text(actual, actual.train) == "first " * 3 + "second " * 3


def test_token_arrays_need_no_tokenizer(read_corpus):
    for data in (np.arange(200), iter([np.arange(150), list(range(150, 200))])):
        actual = read_corpus(data)
        assert actual.tokenizer is None and actual.train.tokens.tolist() == list(range(180))


def test_infinite_stream_is_truncated(read_corpus, monkeypatch):
    monkeypatch.setattr(corpus, "_MIN_STREAM_TOKENS", 1000)
    assert 2560 < len(read_corpus(itertools.repeat("again and " * 100)).train.tokens) < 2**19


def test_tokens_are_cached_until_the_file_changes(read_corpus, text, monkeypatch):
    first, writes, write = read_corpus(text.encode()), [], corpus._write_tokens
    monkeypatch.setattr(corpus, "_write_tokens", lambda *arguments: writes.append(write(*arguments)))
    assert read_corpus(text.encode()).fingerprint == first.fingerprint and not writes
    assert read_corpus(text.replace("key", "yek").encode()).fingerprint != first.fingerprint and writes


def test_memory_does_not_grow_with_the_text(read_corpus, text, tmp_path):
    (tmp_path / "large.txt").write_text(text * (30_000_000 // len(text)))
    tracemalloc.start()
    actual = read_corpus(tmp_path / "large.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(actual.train.tokens) > 26_000_000 > 1.5 * peak


def test_chunking_does_not_change_hugging_face_token_ids(read_corpus, text, tmp_path, monkeypatch):
    text = text.replace("a ", "a  ").replace("of\n", "of \n\n")
    bpe, directory = ByteLevelBPETokenizer(), tmp_path / "bpe"
    bpe.train_from_iterator([text], vocab_size=290, special_tokens=["<end>"], show_progress=False)
    directory.mkdir()
    bpe.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    monkeypatch.setattr(reader, "_CHUNK_SIZE", 100)
    actual = read_corpus(text.encode(), tokenizer=str(directory))
    assert [*actual.train.tokens, *actual.val.tokens] == bpe.encode(text).ids
    actual = read_corpus([text, "the key"], tokenizer=str(directory), val_data=["key", "the"])
    tokens, counts = actual.val.get_sequences(np.arange(1))
    assert tokens[0, : counts[0] + 1].tolist() == bpe.encode("key<end>the").ids


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (b"", {}, "data.txt is empty"),
        (b"\xef\xbb\xbf", {}, "data.txt is empty"),
        (b"\n \n", {"lines": True}, "data.txt is empty"),
        (b"a few words", {}, "data.txt is too short: it has 11 tokens"),
        (b"one name", {"lines": True}, "too short: it has 1 line"),
        (b"long enough " * 9, {"val_data": ["x"]}, "too short to validate"),
        ("café ".encode("latin-1") * 20, {}, "data.txt is not UTF-8"),
        ("text ".encode("utf-16") * 20, {}, "data.txt is not UTF-8"),
        (b'{"text": "a"}\n{"text": ', {"name": "a.jsonl"}, "line 2, is not one JSON record"),
        (b'{"body": "a"}', {"name": "a.jsonl"}, "line 1, has no text under 'text'"),
        (b'{"text": "\\ud800"}', {"name": "a.jsonl"}, "line 1, is not valid UTF-8"),
        ("missing.txt", {}, "no such file or directory: missing.txt"),
        ([[1, 2, 256]], {}, "token id 256 is out of range"),
        ([[0.5, 1.5]], {}, "item 1 of the data is neither text nor"),
        (["some text", [1, 2]], {}, "mixes texts and token arrays"),
        ([[1, 2, 3]], {"lines": True}, "lines applies to text"),
        (5, {}, "data must be a path"),
        (None, {"lines": True}, "one document per line"),
    ],
)
def test_invalid_data_error_names_the_cause(read_corpus, data, options, message):
    with pytest.raises(JaxkvError, match=message):
        read_corpus(data, **options)
