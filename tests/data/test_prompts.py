import pytest

from jaxkv.data.prompts import read_prompts
from jaxkv.data.reader import list_data_files
from jaxkv.errors import JaxkvError


@pytest.mark.parametrize(
    ("name", "content"), [("a.txt", " one \r\n\r\ntwo"), ("a.JSONL", '"one"\r\n \r\n{"prompt": "two"}\n')]
)
def test_blank_lines_and_byte_order_mark_are_ignored(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode("utf-8-sig"))
    assert read_prompts(tmp_path / name) == [{"prompt": "one"}, {"prompt": "two"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'"a"\n\n{', "line 3, is not one JSON record"),
        (b"{}", "line 1, must be a string"),
        (b"\xff", "is not UTF-8"),
        (b"\n", "holds no prompts"),
    ],
)
def test_invalid_file_error_names_the_cause(tmp_path, content, message):
    (tmp_path / "a.jsonl").write_bytes(content)
    with pytest.raises(JaxkvError, match=message):
        read_prompts(tmp_path / "a.jsonl")


@pytest.mark.parametrize("read", [read_prompts, list_data_files])
def test_mistyped_path_gets_a_suggestion(text_file, read):
    with pytest.raises(JaxkvError, match=r"did you mean 'text\.txt'"):
        read(text_file.with_name("txet.txt"))


def test_table_gives_prompts_ids_and_settings(tmp_path):
    (tmp_path / "a.csv").write_text("id;Question;temperature;answer\n007;Why, then?;0.5;x\n8;12;;y\n")
    assert read_prompts(tmp_path / "a.csv", "question") == [
        {"prompt": "Why, then?", "id": "007", "temperature": 0.5},
        {"prompt": "12", "id": "8"},
    ]


def test_json_array_keeps_unknown_fields_unless_text_field_is_set(tmp_path):
    (tmp_path / "a.json").write_text('[{"prompt": "a", "question": "b", "seed": 1}]')
    assert read_prompts(tmp_path / "a.json") == [{"prompt": "a", "question": "b", "seed": 1}]
    assert read_prompts(tmp_path / "a.json", "question") == [{"prompt": "b", "seed": 1}]


def test_deeply_nested_cell_is_text(tmp_path):
    (tmp_path / "a.csv").write_text(f"prompt,stop\na,{'[' * 10**6}\n")
    assert read_prompts(tmp_path / "a.csv") == [{"prompt": "a", "stop": "[" * 10**6}]
