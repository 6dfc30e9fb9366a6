"""A table of results for the terminal."""

import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Cell = str | int | float | None

_WIDEST_TEXT = 70
_WIDTH = 100
COMMAND = re.compile(r"(gpuprof-run --capture \S+|gpuprof (?:capture|ranks|report|status) .*?(?= \(add |$))")
# A command must be pasted whole, and a number stays with its unit.
_UNBROKEN = re.compile(rf"{COMMAND.pattern}|\d m?s\b")
_NO_BREAK = "\N{NO-BREAK SPACE}"


@dataclass(frozen=True)
class Table:
    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    is_whole: bool = False  # its rows are in another order than that of importance

    def without_empty_columns(self) -> "Table":
        kept = [n for n in range(len(self.headers)) if any(row[n] not in (None, "") for row in self.rows)]
        return Table(
            self.title, [self.headers[n] for n in kept], [[row[n] for n in kept] for row in self.rows]
        )

    def is_text(self, column: int) -> bool:
        return any(isinstance(row[column], str) for row in self.rows)

    def as_text(self, most_rows: int) -> str:
        from tabulate import tabulate

        table, most_rows = self.without_empty_columns(), most_rows * (4 if self.is_whole else 1)
        align = ["left" if table.is_text(column) else "right" for column in range(len(table.headers))]
        cells = [[_on_one_line(format_cell(cell)) for cell in row] for row in table.rows[:most_rows]]
        headers = list(map(_on_one_line, table.headers))
        more = f"\n... and {len(self.rows) - most_rows:,} more" if len(self.rows) > most_rows else ""
        return f"{self.title}\n{tabulate(cells, headers, disable_numparse=True, colalign=align)}{more}"


def bullet(sentence: str, next_step: str | None = None) -> Iterator[str]:
    for mark, text in (("* ", sentence), ("  ", next_step and f"Next: {next_step}")):
        if text:
            yield textwrap.fill(
                _UNBROKEN.sub(lambda found: found[0].replace(" ", _NO_BREAK), text),
                _WIDTH,
                initial_indent=mark,
                subsequent_indent="  ",
                break_long_words=False,
                break_on_hyphens=False,
            ).replace(_NO_BREAK, " ")


def format_cell(cell: Cell) -> str:
    if isinstance(cell, float):
        return (
            f"{cell:,.{0 if abs(cell) >= 1000 else 1 if abs(cell) >= 100 else 2 if abs(cell) >= 1 else 3}f}"
        )
    return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else cell


def _on_one_line(text: str) -> str:
    text = text.replace("\n", "\\n").replace("\r", "\\r")
    if len(text) <= _WIDEST_TEXT:
        return text
    return f"...{text[3 - _WIDEST_TEXT :]}" if "/" in text else f"{text[: _WIDEST_TEXT - 3]}..."
