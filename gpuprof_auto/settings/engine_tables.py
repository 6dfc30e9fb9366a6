"""The probe tables of engines: ours, and those that other packages point at."""

import importlib.util
from dataclasses import replace
from pathlib import Path

import importlib_metadata

from gpuprof_auto.settings.probe_table import ProbeTable, read_table

_ENTRY_POINT_GROUP = "gpuprof_auto.engines"
_BUILT_IN = Path(__file__).parent.parent / "engines"


def built_in_tables() -> list[ProbeTable]:
    return [read_table(path, "gpuprof_auto.engines") for path in sorted(_BUILT_IN.glob("*.toml"))]


def engine_tables(plug_ins: list[ProbeTable]) -> list[ProbeTable]:
    """Another package's probe takes the place of ours, if it has the same engine and name."""
    taken = {(table.engine, probe.name) for table in plug_ins for probe in table.probes}
    ours = (
        replace(
            table, probes=tuple(probe for probe in table.probes if (table.engine, probe.name) not in taken)
        )
        for table in built_in_tables()
    )
    return [table for table in ours if table.probes] + plug_ins


def plug_in_entries() -> list[importlib_metadata.EntryPoint]:
    return list(importlib_metadata.entry_points(group=_ENTRY_POINT_GROUP))


def read_plug_in(entry: importlib_metadata.EntryPoint) -> ProbeTable:
    """`package:file.toml`, found without importing the package, which might import torch."""
    package, *folders = entry.module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations or not entry.attr:
        raise LookupError(f"{entry.value!r} is not PACKAGE:FILE.toml")
    return read_table(Path(spec.submodule_search_locations[0], *folders, entry.attr), entry.module)


def installed_version(table: ProbeTable) -> str | None:
    found = (d for name in table.distributions for d in importlib_metadata.distributions(name=name))
    return next((distribution.version for distribution in found), None)
