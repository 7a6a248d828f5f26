"""Plain-text tables."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

_UNLIMITED_WIDTH = 10**4


def format_table(
    rows: Iterable[Sequence[object]], header: Sequence[object] = (), left_aligned_columns: int = 1
) -> str:
    """Aligned columns with no markup and no wrapping. All but the first few are right-aligned."""
    cells = [[Text(str(value)) for value in row] for row in [*([header] if header else []), *rows]]
    table = Table.grid(padding=(0, 2))
    for index in range(max(map(len, cells), default=0)):
        table.add_column(justify="left" if index < left_aligned_columns else "right", no_wrap=True)
    for row in cells:
        table.add_row(*row)
    output = io.StringIO()
    Console(file=output, width=_UNLIMITED_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())
