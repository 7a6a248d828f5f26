import pytest

from jaxkv.config.files import read_config
from jaxkv.errors import JaxkvError

CASES = {
    "9" * 5000: "has an integer of over",
    "0x" + "f" * 5000: "has an integer of over",
    "[" * 5000: "nested",
}


@pytest.mark.parametrize(("value", "message"), CASES.items(), ids=["decimal", "hexadecimal", "nested"])
def test_value_beyond_python_limits_is_rejected(tmp_path, value, message):
    (tmp_path / "a.toml").write_text(f"format_version = {value}")
    with pytest.raises(JaxkvError, match=message):
        read_config(tmp_path / "a.toml")
