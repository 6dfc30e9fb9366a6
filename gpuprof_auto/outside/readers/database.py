"""Reading an SQLite file's columns quickly, without ever changing the file."""

import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.readers.decompress import is_packed, read_blocks
from gpuprof_auto.outside.readers.integer_reader import IntegerReader
from gpuprof_auto.outside.traces.columns import Codes, Column, look_up

_BATCH_ROWS = 1 << 15
_BEFORE_ALL_ROWS = 1 - 2**63


@contextmanager
def open_database(path: Path, repairs: Counter[str]) -> Iterator["Database"]:
    with ExitStack() as stack:
        # A killed writer leaves its last rows in a journal, and SQLite reads those only by writing.
        journals = [
            file for end in ("-wal", "-journal") if (file := Path(f"{path.resolve()}{end}")).is_file()
        ]
        if journals or is_packed(path):
            copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpuprof-")), "copy")
            with copy.open("wb") as expanded:
                expanded.writelines(read_blocks(path, repairs))
            for journal in journals:
                shutil.copyfile(journal, f"{copy}-{journal.name.rpartition('-')[2]}")
            address = copy.as_uri()
        else:
            address = f"{path.absolute().as_uri()}?immutable=1"
        try:
            yield Database(stack.enter_context(closing(sqlite3.connect(address, uri=True))), repairs)
        except sqlite3.DatabaseError as error:
            raise InputError(f"SQLite cannot read it ({error}): copy or export it again") from None


class Database:
    """A table that is absent has no rows. One that is damaged has those before the damage."""

    def __init__(self, connection: sqlite3.Connection, repairs: Counter[str]) -> None:
        self._connection, self.repairs = connection, repairs
        connection.text_factory = lambda text: text.decode(errors="replace")
        connection.execute("pragma writable_schema = on")  # or SQLite refuses a file that is cut short
        listed = connection.execute("select lower(name), type from sqlite_master").fetchall()
        self._tables = {name for name, kind in listed if kind == "table"}
        self.names = {name for name, _ in listed}

    def has(self, table: str) -> bool:
        return table.lower() in self._tables

    def column_or(self, table: str, column: str, default: str = "0") -> str:
        """For a column that only some versions have."""
        query = "select 1 from pragma_table_info(?) where name = ? collate nocase"
        return column if self._connection.execute(query, [table, column]).fetchone() else default

    def rows(self, table: str, *columns: str, where: str = "1") -> Iterator[list[tuple[Any, ...]]]:
        for source, _ in self._batches(table):
            if rows := self._fetch(table, f"select {', '.join(columns)} {source} and {where}"):
                yield rows

    def all_rows(self, table: str, *columns: str, where: str = "1") -> list[tuple[Any, ...]]:
        return [row for batch in self.rows(table, *columns, where=where) for row in batch]

    def view_rows(self, view: str, *columns: str) -> Iterator[list[tuple[Any, ...]]]:
        """A view has no row ids, so what follows any damage is lost."""
        if view not in self.names:
            return
        try:
            cursor = self._connection.execute(f"select {', '.join(columns)} from {view}")
            yield from iter(lambda: cursor.fetchmany(_BATCH_ROWS), [])
        except sqlite3.OperationalError:  # a column is missing: this is some other format
            raise
        except sqlite3.DatabaseError:
            self._report_damage(view)

    def integers(self, table: str, *columns: str) -> Iterator[list[Column]]:
        """Batches of columns, with 0 for what is no number."""
        reader = IntegerReader(partial(self._fetch, table), columns)
        return filter(None, starmap(reader.read, self._batches(table)))

    def _batches(self, table: str) -> Iterator[tuple[str, int]]:
        """A `from ... where ...` and its number of rows. Row ids are sparse, so the edges are looked up."""
        if not self.has(table):
            return
        try:
            total, final = self._connection.execute(
                f"select (select count(*) from {table}), (select max(rowid) from {table})"
            ).fetchone()
        except sqlite3.DatabaseError:
            total, final = self._rows_before_damage(table)
        last = _BEFORE_ALL_ROWS
        for done in range(0, total, _BATCH_ROWS):
            progress.report(f"reading {table}", done, total)
            first, count = last, min(total - done, _BATCH_ROWS)
            query = (
                f"select rowid from {table} where rowid > {first} order by rowid limit 1 offset {count - 1}"
            )
            last = final if done + count == total else self._connection.execute(query).fetchone()[0]
            yield f"from {table} where rowid > {first} and rowid <= {last}", count

    def _rows_before_damage(self, table: str) -> tuple[int, int]:
        """Their number, and the last one's id."""
        self._report_damage(table)
        total = final = 0
        with suppress(sqlite3.DatabaseError):
            for (rowid,) in self._connection.execute(f"select rowid from {table} order by rowid"):
                total, final = total + 1, rowid
        return total, final

    def _fetch(self, table: str, query: str) -> list[tuple[Any, ...]]:
        try:
            return self._connection.execute(query).fetchall()
        except sqlite3.OperationalError:  # a column is missing: this is some other format
            raise
        except sqlite3.DatabaseError:
            self._report_damage(table)
            return []

    def _report_damage(self, table: str) -> None:
        self.repairs[f"its table {table} is cut short or damaged; only part of it was read"] = 1


class StringTable:
    """A table of ids and texts, whose texts may repeat. An id that is not there stands for ""."""

    def __init__(self, database: Database, table: str, column: str) -> None:
        texts, id_batches, code_batches = Codes([""]), [np.empty(0, np.int64)], [np.empty(0, np.int32)]
        for rows in database.rows(
            table, "cast(id as integer)", f"cast({column} as text)", where=f"{column} != ''"
        ):
            id_batches.append(np.array([row[0] or 0 for row in rows], np.int64))
            code_batches.append(np.array([texts[row[1]] for row in rows], np.int32))
        ids = np.concatenate(id_batches)
        order = np.argsort(ids, kind="stable")
        self._ids, self._codes = ids[order], np.concatenate(code_batches)[order]
        self.texts = texts.all
        database.repairs["bytes that are not text replaced: {}"] += sum(t.count("\ufffd") for t in self.texts)

    def codes(self, ids: Column) -> Column:
        """Indexes into `texts`."""
        return look_up(self._ids, ids, self._codes, default=0)

    def text(self, id_: int | None) -> str:
        return self.texts[int(self.codes(np.array([id_ or 0]))[0])]
