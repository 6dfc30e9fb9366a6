"""Where probe tables come from: our engines, other packages, and the user's options."""

import importlib.util
from pathlib import Path

import importlib_metadata

from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.settings.options import Settings
from gpuprof_auto.settings.probe_table import ProbeTable, read_table

ENTRY_POINT_GROUP = "gpuprof_auto.engines"
_BUILT_IN = Path(__file__).parent.parent / "engines"


def built_in_tables() -> list[ProbeTable]:
    return [read_table(path) for path in sorted(_BUILT_IN.glob("*.toml"))]


def plug_in_tables() -> list[ProbeTable]:
    entries = Fuse("the search for engines", "plug-in-failed").call(
        importlib_metadata.entry_points, group=ENTRY_POINT_GROUP
    )
    tables = (
        Fuse(f"engine {entry.name}", "plug-in-failed").call(_read_plug_in, entry) for entry in entries or ()
    )
    return [table for table in tables if table]


def user_tables(settings: Settings) -> list[ProbeTable]:
    # Step functions first: a --span of the same function is then already there.
    from_flags = ProbeTable(settings.step_functions + settings.spans)
    return [table for table in (from_flags, settings.probe_table) if table and table.probes]


def _read_plug_in(entry: importlib_metadata.EntryPoint) -> ProbeTable:
    """`package:file.toml`, found without importing the package, which might import torch."""
    package, *folders = entry.module.split(".")
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations or not entry.attr:
        raise LookupError(f"{entry.value!r} is not PACKAGE:FILE.toml")
    return read_table(Path(spec.submodule_search_locations[0], *folders, entry.attr))
