"""The probe tables that other packages bring. A broken one costs a warning."""

from gpuprof_auto.inside.guard import Guard
from gpuprof_auto.inside.journal import Journal
from gpuprof_auto.settings.engine_tables import plug_in_entries, read_plug_in
from gpuprof_auto.settings.probe_table import ProbeTable


def plug_in_tables(journal: Journal) -> list[ProbeTable]:
    entries = Guard(journal, "the search for engines", "plug-in-failed").call(plug_in_entries) or ()
    tables = (Guard(journal, f"engine {e.name}", "plug-in-failed").call(read_plug_in, e) for e in entries)
    return [table for table in tables if table]
