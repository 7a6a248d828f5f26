import pytest

from jaxkv import JaxkvError
from jaxkv.config.units import format_bytes, parse_bytes, parse_count, parse_parameters
from jaxkv.config.validation import TokenCount


@pytest.mark.parametrize(
    "value",
    [
        4096,
        4096.0,
        "4096",
        " 4096\n",
        "4,096",
        "4 096",
        "4\u202f096",
        "4'096",
        "4_096",
        "4k",
        "4 K",
        "4.096e3",
    ],
)
def test_parse_count_accepts_common_notations(value):
    assert parse_count("context", value, TokenCount) == 4096


@pytest.mark.parametrize(
    "value",
    [
        0,
        -1,
        "-4k",
        "0",
        2.5,
        "4.096",
        "4.000",
        "40,96",
        "4kb",
        "",
        "many",
        "nan",
        "1e99",
        "9" * 5000,
        10**30,
        True,
    ],
    ids=lambda value: str(value)[:8],
)
def test_parse_count_error_names_option(value):
    with pytest.raises(JaxkvError, match=r"^context must be"):
        parse_count("context", value, TokenCount)


@pytest.mark.parametrize(
    ("value", "size"),
    [
        ("16GB", 16 * 10**9),
        ("16 gb", 16 * 10**9),
        ("16G", 16 * 10**9),
        ("16e9", 16 * 10**9),
        ("16 GiB", 16 * 2**30),
        ("15,360 MiB", 15 * 2**30),
        ("4.5GB", 4_500_000_000),
        ("4,5 GB", 4_500_000_000),
        ("0.1 KiB", 102),
        (16, 16),
    ],
)
def test_parse_bytes_accepts_decimal_and_binary_units(value, size):
    assert parse_bytes("device", value) == size


def test_small_size_without_unit_is_rejected():
    with pytest.raises(JaxkvError, match="device needs a unit"):
        parse_bytes("device", "24")


def test_parameter_suffixes_are_decimal():
    assert [parse_parameters("parameters", value) for value in ("135M", "6.7b")] == [135e6, 6.7e9]


@pytest.mark.parametrize(
    ("size", "text"),
    [(999, "999 B"), (2**31, "2.15 GB"), (999_700, "1.00 MB"), (9_999, "10.0 kB"), (10**16, "10,000 TB")],
)
def test_format_bytes_has_three_significant_digits(size, text):
    assert format_bytes(size) == text
