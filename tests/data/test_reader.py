import bz2
import csv
import gzip
import io
import itertools
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from jaxkv.data import formats
from jaxkv.data.reader import DataReader
from jaxkv.errors import JaxkvError

TEXTS = ["the cat sat", "on the mat, the café; sat", 'the "cat"\nsat', "007"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
CHAT_RECORDS = [{"prompt": "two and two:", "completion": " four"}]


def serialize(records, suffix, **csv_options):
    if suffix == ".json":
        return json.dumps(records, indent=1).encode()
    if suffix == ".jsonl":
        return "".join(json.dumps(record) + "\n" for record in records).encode()
    if suffix in (".csv", ".tsv"):
        options = {"delimiter": "," if suffix == ".csv" else "\t"} | csv_options
        csv.writer(file := io.StringIO(), **options).writerows([records[0], *map(dict.values, records)])
        return file.getvalue().encode()
    table, stream = pyarrow.Table.from_pylist(records), io.BytesIO()
    if suffix == ".parquet":
        pyarrow.parquet.write_table(table, stream)
    else:
        with pyarrow.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
    return stream.getvalue()


def read_items(data, **options):
    return [item for batch in DataReader(**options).read_batches(data) for item in batch.items]


@pytest.fixture
def write_file(tmp_path):
    def write_file(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
        return path

    return write_file


@pytest.fixture
def write_directory(tmp_path, write_file):
    """Each file's text is its own name."""

    def write_directory(names):
        for name in names.split():
            suffix = name[name.rindex(".") :]
            is_records = suffix in (".json", ".jsonl", ".csv", ".parquet", ".arrow")
            write_file(name, serialize([{"text": name}], suffix) if is_records else name.encode())
        return tmp_path

    return write_directory


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".tsv", ".parquet", ".arrow"])
def test_every_format_gives_the_same_records(write_file, suffix):
    assert read_items(write_file(f"a{suffix.upper()}", serialize(RECORDS, suffix))) == TEXTS
    path = write_file(f"b{suffix}", serialize([{"body": "yes", "text": "no"}], suffix))
    assert read_items(path, text_field="body") == ["yes"]
    (record,) = read_items(path := write_file(f"chat{suffix}", serialize(CHAT_RECORDS, suffix)))
    assert record == CHAT_RECORDS[0] and record.location.startswith(str(path))
    with pytest.raises(JaxkvError, match=r"'content'.*body.*set text_field"):
        read_items(path.with_stem("b"), text_field="content")


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [(".gz", gzip.compress), (".bz2", bz2.compress), (".zst", lambda x: pyarrow.compress(x, "zstd", True))],
)
def test_compressed_files_are_read(write_file, suffix, compress):
    for inner_suffix in (".json", ".jsonl", ".csv"):
        content = compress(b"\xef\xbb\xbf" + serialize(RECORDS, inner_suffix))
        assert read_items(write_file(f"a{inner_suffix}{suffix}", content)) == TEXTS
    assert read_items(write_file(f"a.txt{suffix}", compress(b"a\r\n") + compress(b"b"))) == ["a\nb"]


@pytest.mark.parametrize(
    "content",
    [
        serialize(RECORDS, ".csv", delimiter=";", lineterminator="\n"),
        serialize(RECORDS, ".csv", delimiter="\t", quoting=csv.QUOTE_ALL).replace(b"\r\n", b"\r"),
        b"\xef\xbb\xbf" + serialize(RECORDS, ".csv").replace(b"id,text", b"ID ,Text ") + b",\r\n\r\n  \r\n",
        b"sep=;\r\n" + serialize(RECORDS, ".csv", delimiter=";"),
        b"Quarterly report,\n,\n" + serialize(RECORDS, ".csv").replace(b"\r\n", b",\r\n"),
        serialize([{"text": text} for text in TEXTS], ".csv"),
        serialize([{"text": text} for text in TEXTS], ".tsv"),  # one column, with an unquoted comma
        'id, text\n0, the cat sat \n1, "on the mat, the café; sat"\n2,"the ""cat""\nsat"\n3, 007'.encode(),
    ],
)
def test_spreadsheet_dialects_give_the_same_texts(write_file, content):
    assert read_items(write_file("a.csv", content)) == TEXTS


def test_csv_cell_may_exceed_the_csv_modules_limit(write_file):
    assert read_items(write_file("a.csv", b"text\n" + b"a" * 200_000)) == ["a" * 200_000]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,text\n1,a\n2,b, c\n", "line 3, has 3 cells, and the header has 2"),
        ("a.csv", b"id,text\n1,a\nb\n", "line 3, has 1 cells"),
        ("a.csv", b'id,text\n1,"a\n2,b\n', "line 2, is not valid CSV"),
        ("a.csv", b"text,Text ,text\na,b,c\n", "2 columns named 'text'"),
        ("a.csv", b",type,body\n1,text,a\n2,image,b\n", "no header with a column 'text'"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "is not UTF-8"),
        ("a.json", b'[{"text": "a"}, {"te', "record 2, is not valid in a JSON array"),
        ("a.json", b'["a"]\n["b"]', "not valid in a JSON array"),
        ("a.json", b'["a", 5]', "record 2, has no text"),
        ("a.json", b'["\xff"]', "is not UTF-8"),
        ("a.json", b'["a", ' + b"9" * 5000 + b"]", "integer overflow"),
        ("a.json", b'{\n"data": []\n}', "one record per line, or one array of records"),
        ("a.jsonl", b'{"text": "a", "id": ' + b"9" * 5000 + b"}", "line 1, has an integer of over"),
        ("a.jsonl.gz", gzip.compress(serialize(RECORDS, ".jsonl"))[:-20], "not a valid gzip file"),
        ("a.txt.gz", b"plain text", "not a valid gzip file"),
        ("a.parquet", serialize(RECORDS, ".parquet")[:-20], "not a valid Parquet file"),
        ("a.tar.gz", gzip.compress(b"a.txt\0"), "is a .tar file"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_file_error_names_the_file_and_the_cause(write_file, name, content, message):
    with pytest.raises(JaxkvError, match=f"{name}.*{message}"):
        read_items(write_file(name, content))


def test_line_over_the_limit_is_rejected(write_file, monkeypatch):
    monkeypatch.setattr(formats, "MAX_LINE_LENGTH", 8)
    with pytest.raises(JaxkvError, match="line 2, is over the limit of 8"):
        read_items(write_file("a.jsonl", b'"short"\n"too long"'))


@pytest.mark.parametrize("suffix", [".json", ".jsonl", ".csv", ".parquet"])
def test_memory_does_not_grow_with_the_file(write_file, suffix):
    path = write_file(f"a{suffix}", serialize([{"text": "word " * 400}] * 5000, suffix))
    read_items(write_file(f"b{suffix}", serialize(RECORDS, suffix)))  # imports the parser
    tracemalloc.start()
    record_count = sum(len(batch.items) for batch in DataReader().read_batches(path))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert record_count == 5000 and peak < 3_000_000


HUB_FILES = "README.md data/train-00-of-02.parquet data/train-01-of-02.parquet data/test-00-of-01.parquet"


@pytest.mark.parametrize(
    ("names", "split", "expected"),
    [
        (HUB_FILES, "train", "data/train-00-of-02.parquet data/train-01-of-02.parquet"),
        (HUB_FILES, "validation", "data/test-00-of-01.parquet"),
        ("README.md LICENSE.txt dataset_infos.json train.json", "test", "train.json"),
        ("wiki.train.txt wiki.valid.txt wiki.test.txt", "validation", "wiki.valid.txt"),
        ("dataset_dict.json train/data.arrow train/state.json dev/data.arrow", "test", "dev/data.arrow"),
        ("a.md b.txt c.jsonl training.md testing.md", "train", "a.md b.txt c.jsonl testing.md training.md"),
        ("contest.csv latest.csv", "train", "contest.csv latest.csv"),
        ("a.parquet notes.txt", "train", "a.parquet"),
    ],
)
def test_directory_gives_one_split_without_metadata(write_directory, names, split, expected):
    assert read_items(write_directory(names), split=split) == expected.split()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("README.md a.png", r"contains no data file .* only .*README\.md"),
        ("a.csv a.jsonl", r"several formats .*a\.csv, .*a\.jsonl"),
        ("train.csv train.json test.csv", "several formats"),
        ("a.jsonl b.jsonl test.jsonl", r"test\.jsonl is named as a test split, and .*a\.jsonl as none"),
        ("val.csv test.csv", "no train split, only test, validation"),
        ("en/train.csv en/test.csv fr/train.csv fr/test.csv", "several subsets"),
    ],
)
def test_ambiguous_directory_is_rejected(write_directory, names, message):
    with pytest.raises(JaxkvError, match=message):
        read_items(write_directory(names))


def test_log_names_files_field_count_and_skipped_files(write_directory, write_file, caplog):
    directory = write_directory("README.md test.jsonl")
    path = write_file("train.jsonl", serialize([*RECORDS, {"text": None}], ".jsonl"))
    assert read_items(directory) == TEXTS
    assert caplog.messages == [
        f"read 4 records (field 'text') and 1 empty record from {path}; "
        f"skipped {directory / 'README.md'}, {directory / 'test.jsonl'}"
    ]


def test_log_of_partial_read_names_only_opened_files(write_directory, caplog):
    batches = DataReader().read_batches(directory := write_directory("a.txt b.txt"))
    next(batches)
    batches.close()
    assert caplog.messages == [f"read 5 characters from {directory / 'a.txt'}, and stopped there"]


def test_tables_and_splits_in_memory_are_read():
    splits = {"train": pyarrow.Table.from_pylist(RECORDS), "dev": itertools.islice(RECORDS, 1)}
    assert read_items(splits) == TEXTS
    assert read_items(splits, split="test") == TEXTS[:1]
    with pytest.raises(JaxkvError, match="several train splits"):
        read_items({"train_sft": RECORDS, "train_gen": RECORDS})


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_text_field_selects_a_list_of_messages(tmp_path, caplog, suffix):
    question, reply = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
    record = {"prompt": "a", "messages": [question], "chosen": [question, reply], "rejected": [reply]}
    (path := tmp_path / f"data{suffix}").write_bytes(serialize([record], suffix))
    assert read_items(path, text_field="chosen") == [{"messages": [question, reply]}]
    assert "(field 'chosen')" in caplog.text
    assert read_items(path, text_field="rejected") == [{"prompt": "a", "completion": [reply]}]
    with pytest.raises(JaxkvError, match="no text under 'chosn'"):
        read_items(path, text_field="chosn")


def test_chat_format_of_a_record_with_text_is_selected_by_name(caplog):
    record = {"instruction": "a", "output": "b", "text": "a b"}
    assert read_items([record]) == ["a b"] and "text_field='chat'" in caplog.text
    assert read_items([record], text_field="chat") == [record]


@pytest.mark.parametrize(
    ("name", "content", "field"),
    [
        ("shard", '{"text": "a"}', "text"),
        ("a.txt", '{"body": "a"}', "body"),
        ("a.txt", "id\tBody\n1\ta", "body"),
    ],
)
def test_records_in_a_file_named_as_text_are_rejected(tmp_path, name, content, field):
    (path := tmp_path / name).write_text(content)
    with pytest.raises(JaxkvError, match="its name makes it plain text"):
        read_items(path, text_field=field)
    path.write_text("The body of a text.")
    assert "".join(read_items(path, text_field=field)) == "The body of a text."
