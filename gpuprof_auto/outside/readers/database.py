"""Reading an SQLite file's columns quickly, without ever changing the file."""

import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gpuprof_auto.errors import InputError
from gpuprof_auto.outside import progress
from gpuprof_auto.outside.readers.source import is_gzipped, read_blocks
from gpuprof_auto.outside.traces.columns import Codes, Column, look_up

_BATCH_ROWS = 1 << 15
_LAST_ROWID = 2**63 - 1


@contextmanager
def open_database(path: Path, repairs: Counter[str]) -> Iterator["Database"]:
    with ExitStack() as stack:
        # A killed writer leaves its last rows in a journal, and SQLite reads those only by writing.
        journals = [
            file for end in ("-wal", "-journal") if (file := Path(f"{path.resolve()}{end}")).is_file()
        ]
        if journals or is_gzipped(path):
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
        for in_range in self._ranges(table):
            query = f"select {', '.join(columns)} from {table} where {in_range} and {where}"
            if rows := self._fetch(table, query):
                yield rows

    def all_rows(self, table: str, *columns: str, where: str = "1") -> list[tuple[Any, ...]]:
        return [row for batch in self.rows(table, *columns, where=where) for row in batch]

    def integers(self, table: str, *columns: str) -> Iterator[list[Column]]:
        """Batches of columns, with 0 for what is no number. Each crosses into Python as one long text."""
        careful = [f"ifnull(cast({column} as integer), 0)" for column in columns]
        for in_range in self._ranges(table):
            for expressions in (columns, careful):
                lists = ", ".join(f"group_concat({expression})" for expression in expressions)
                found = self._fetch(table, f"select count(*), {lists} from {table} where {in_range}")
                if not found or not found[0][0]:
                    break
                count, *texts = found[0]
                with suppress(pa.ArrowInvalid):
                    batch = [_parse_integers(text or "") for text in texts]
                    if all(len(column) == count for column in batch):  # else NULLs were skipped
                        yield batch
                        break

    def _ranges(self, table: str) -> Iterator[str]:
        """Conditions that cut the table into batches. Row ids are sparse, so their edges are looked up."""
        if not self.has(table):
            return
        try:
            total = self._connection.execute(f"select count(*) from {table}").fetchone()[0]
        except sqlite3.DatabaseError:
            yield from self._ranges_before_damage(table)
            return
        last = -_LAST_ROWID
        for done in range(0, total, _BATCH_ROWS):
            progress.report(f"reading {table}", done, total)
            query = f"select rowid from {table} where rowid > {last} order by rowid limit 1 offset ?"
            edge = self._connection.execute(query, [_BATCH_ROWS - 1]).fetchone()
            first, last = last, edge[0] if edge else _LAST_ROWID
            yield f"rowid > {first} and rowid <= {last}"

    def _ranges_before_damage(self, table: str) -> Iterator[str]:
        self._report_damage(table)
        rowids = [-_LAST_ROWID]
        with suppress(sqlite3.DatabaseError):
            for (rowid,) in self._connection.execute(f"select rowid from {table} order by rowid"):
                rowids.append(rowid)
        edges = [*rowids[::_BATCH_ROWS], rowids[-1]]
        for first, last in pairwise(edges):
            yield f"rowid > {first} and rowid <= {last}"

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


def _parse_integers(text: str) -> Column:
    return np.asarray(pc.split_pattern(pa.array([text]), ",").values.cast(pa.int64()))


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
