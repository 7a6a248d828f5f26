from jaxkv.reporting.tables import format_table


def test_columns_are_aligned_and_markup_is_literal():
    table = format_table([["[bold]a", 1], ["b", 1000]], header=["name", "n"])
    assert table.splitlines() == ["name        n", "[bold]a     1", "b        1000"]
