"""Integer columns out of SQLite, faster than by rows: each comes as one long text.

The cost is then in the digits. So the first row is subtracted from the others, and a column that was
constant or counted up in the last batch is only checked.
"""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gpuprof_auto.outside.traces.columns import Column


class IntegerReader:
    def __init__(self, fetch: Callable[[str], list[tuple[Any, ...]]], columns: Sequence[str]) -> None:
        self._fetch, self._columns = fetch, columns
        self._careful = [f"ifnull(cast({column} as integer), 0)" for column in columns]
        self._steps: dict[int, int] = {}  # by column: 0 if it is constant, 1 if it rises with the row id

    def read(self, source: str, count: int) -> list[Column] | None:
        """None if the rows are damaged."""
        for first in self._fetch(f"select rowid, {', '.join(self._careful)} {source} limit 1"):
            batch = self._read_from_first(source, count, first, self._steps) if self._steps else None
            batch = batch or self._read_from_first(source, count, first, {})
            batch = batch or self._read_lists(source, count, self._careful)
            if batch and count > 1:
                steps = {index: column[1] - column[0] for index, column in enumerate(batch)}
                self._steps = {
                    i: s for i, s in steps.items() if s in (0, 1) and (np.diff(batch[i]) == s).all()
                }
            return batch
        return None

    def _read_from_first(
        self, source: str, count: int, first: tuple[int, ...], steps: dict[int, int]
    ) -> list[Column] | None:
        rowid, *bases = first
        listed = []
        for index, (column, base) in enumerate(zip(self._columns, bases, strict=True)):
            if index not in steps:
                listed.append(f"{column} - ({base})")
            else:
                source += f" and {column} = {f'rowid + ({base - rowid})' if steps[index] else base}"
        if any(steps.values()):
            source += f" and +rowid < {rowid + count}"
        if (offsets := self._read_lists(source, count, listed)) is None:
            return None
        for index in sorted(steps):
            offsets.insert(index, np.arange(count) * steps[index])
        return [column + base for column, base in zip(offsets, bases, strict=True)]

    def _read_lists(self, source: str, count: int, columns: list[str]) -> list[Column] | None:
        """None unless every row is there, with an integer in every column."""
        lists = [f"group_concat({column})" for column in columns] or ["count(*)"]
        for texts in self._fetch(f"select {', '.join(lists)} {source}"):
            if not columns:
                return [] if texts == (count,) else None
            with suppress(ValueError, DeprecationWarning), warnings.catch_warnings():
                warnings.simplefilter("error")  # older NumPy only warns of what is no integer
                batch = [np.fromstring(text or "", np.int64, sep=",") for text in texts]
                return batch if all(len(column) == count for column in batch) else None
        return None
