"""The files that nsys left in the run directory."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

from gpuprof_auto.outside.files import make_private
from gpuprof_auto.rundir.layout import RunDirectory
from gpuprof_auto.rundir.records import Warned

# Where an export keeps each process's environment and arguments, which may hold keys. Lists are split by NUL.
_SECRETS = {
    "TARGET_INFO_SYSTEM_ENV": "name like '%Environment%'",
    "StringIds": "instr(cast(value as blob), x'00') or value like '%GPUPROF_DIR=%'",
    "META_DATA_CAPTURE": "name like '%ENVIRONMENT%' or name like '%ARGUMENT%'",
}


def collect_nsys_reports(run: RunDirectory, warnings: list[Warned]) -> list[str]:
    found = (
        file for suffix in ("nsys-rep", "sqlite") for file in run.path.glob(f"{run.nsys_stem.name}.*{suffix}")
    )
    files = sorted(filter(os.path.isfile, found), key=lambda file: (len(file.stem), file.name))
    for file in files:
        make_private(file)
        if file.suffix == ".sqlite":
            try:
                _scrub(file)
            except sqlite3.DatabaseError as error:
                message = f"{file.name} may still hold the program's arguments and environment ({error})"
                warnings.append(Warned("cannot-write", message))
    return [file.name for file in files]


def _scrub(export: Path) -> None:
    with closing(sqlite3.connect(export, isolation_level=None)) as database:
        tables = {name for (name,) in database.execute("select name from sqlite_master")}
        for table in _SECRETS.keys() & tables:
            database.execute(f"delete from {table} where {_SECRETS[table]}")
        if database.total_changes:
            database.execute("vacuum")  # copies linger in pages that are no longer in use
