"""gpuprof merge"""

from pathlib import Path

import click

from gpuprof_auto.outside.cli.common import ANY_PATH, GRAPH_CAPTURES, PATHS, Command, long_work, say
from gpuprof_auto.outside.cli.restarts import name_newer_runs
from gpuprof_auto.outside.words import counted


@click.command(cls=Command)
@PATHS
@click.option("-o", "--output", required=True, type=ANY_PATH, help="Gzipped if it ends in .gz.")
@GRAPH_CAPTURES
def merge(paths: tuple[Path, ...], output: Path, graph_captures: tuple[Path, ...]) -> None:
    """Merge the traces of all ranks into one.

    \b
        gpuprof merge node0/ node1/ -o all.trace.json.gz

    A PATH is a run directory, a folder of traces or one trace, from gpuprof, SGLang, vLLM or torch.
    Give one folder per node.
    """
    name_newer_runs(paths)
    with long_work():
        from gpuprof_auto.outside.merge.merge import merge

        merged = merge(paths, output, graph_captures)
    for note in merged.notes + merged.missing:
        say(note)
    contents = f"{counted(len(merged.ranks), 'rank')}, {counted(merged.slices, 'slice')}"
    say(f"wrote {merged.path}: {contents}; open it at https://ui.perfetto.dev")
