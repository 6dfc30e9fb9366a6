"""The probe tables that other packages bring. A broken one costs a warning."""

from gpuprof_auto.inside.guard import Fuse
from gpuprof_auto.settings.engine_tables import plug_in_entries, read_plug_in
from gpuprof_auto.settings.probe_table import ProbeTable


def plug_in_tables() -> list[ProbeTable]:
    entries = Fuse("the search for engines", "plug-in-failed").call(plug_in_entries) or ()
    tables = (Fuse(f"engine {entry.name}", "plug-in-failed").call(read_plug_in, entry) for entry in entries)
    return [table for table in tables if table]
